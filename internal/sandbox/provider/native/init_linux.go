package native

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/proc"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// Init is the first process of a sandbox. It builds the file tree, gives up its rights and becomes the
// guest. It returns the exit code.
func Init(args []string) int {
	if len(args) == 1 && args[0] == probeArgument {
		_, _ = io.Copy(io.Discard, os.Stdin)
		return onhost.Exit(tryIsolation())
	}
	return onhost.Exit(serve())
}

// ownNamespaces fails outside a sandbox's namespaces, so that a user who types the command does not change the real
// system's mounts.
func ownNamespaces() error {
	if os.Getpid() != 1 || len(strings.Fields(read("/proc/self/uid_map"))) != 3 || !strings.HasSuffix(read("/proc/self/uid_map"), " 1\n") {
		return errors.New("only sandbox-mcp itself runs " + InitCommand)
	}
	return nil
}

// tryIsolation takes the steps that a system may forbid, and starts no guest.
func tryIsolation() error {
	threads, err := prepare()
	if err != nil {
		return err
	}
	if _, err := build([]mount{{Kind: special, Source: "proc", Target: "/proc"}, {Kind: freeze, Target: "/proc/sys"}}, nil); err != nil {
		return err
	}
	return confine(threads)
}

func serve() (err error) {
	var s settings
	if onhost.HandedOver() {
		_, err = onhost.Inherit(&s)
	} else {
		err = setUp(&s)
	}
	if err != nil {
		return err
	}
	unix.CloseOnExec(s.StateFD)
	unix.CloseOnExec(s.FolderFD)
	os.Clearenv()
	for name, value := range onhost.ParseVariables(s.Environ) {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	if err := boundPIDs(s.PIDs); err != nil {
		return err
	}
	listener, err := onhost.Ready()
	if err != nil {
		return err
	}
	return guest.Run(guest.Options{
		Root: s.Root, State: fmt.Sprint("/proc/self/fd/", s.StateFD), Listener: listener,
		Linger: s.Linger, Notes: s.Notes, PIDs: s.PIDs, CloseParents: true,
		Own: proc.OwnFiles{Folder: fmt.Sprint("/proc/self/fd/", s.FolderFD)},
	})
}

// prepare does all that is the same for every sandbox, which a spare process can do ahead of time.
func prepare() (scope, error) {
	if err := ownNamespaces(); err != nil {
		return thisThread, err
	}
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return thisThread, fmt.Errorf("set the host name: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return thisThread, fmt.Errorf("bring up the loopback interface: %w", err)
	}
	threads := allThreads
	if !canReachAllThreads() {
		runtime.LockOSThread()
		threads = thisThread
	}
	return threads, emptyBoundingSet(threads)
}

func setUp(s *settings) error {
	threads, err := prepare()
	if err != nil {
		return err
	}
	guest.Prepare()
	trees, err := onhost.Inherit(s)
	if err != nil {
		return err
	}
	// A mount that is attached nowhere has no path, and nothing above it. The handle must outlast an exec.
	if s.StateFD, err = unix.OpenTree(unix.AT_FDCWD, s.State, unix.OPEN_TREE_CLONE); err != nil {
		return fmt.Errorf("open %s: %w", s.State, err)
	}
	if s.FolderFD, err = unix.OpenTree(unix.AT_FDCWD, filepath.Dir(s.State), unix.OPEN_TREE_CLONE); err != nil {
		return fmt.Errorf("open %s: %w", filepath.Dir(s.State), err)
	}
	notes, err := build(s.Mounts, trees)
	if err != nil {
		return err
	}
	s.Mounts, s.Notes = nil, append(s.Notes, notes...)
	if err := confine(threads); err != nil || threads == allThreads {
		return err
	}
	// With cgo, only an exec gets rid of the threads that still have rights.
	return onhost.Handover(s)
}

func raiseLoopback() error {
	// Nothing else uses this network, and commands have no capability to bind low ports.
	_ = os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0)
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
