package native

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/onhost"
)

// Init is the first process of a sandbox. It builds the file tree, gives up its rights and becomes the
// guest. It returns the exit code.
func Init(args []string) int {
	if len(args) == 1 && args[0] == probeArgument {
		_, _ = io.Copy(io.Discard, os.Stdin)
		if err := rehearse(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	}
	return onhost.Exit(serve())
}

// ownNamespaces keeps a user who types the command from changing the mounts of a real system.
func ownNamespaces() error {
	if os.Getpid() != 1 || len(strings.Fields(read("/proc/self/uid_map"))) != 3 || !strings.HasSuffix(read("/proc/self/uid_map"), " 1\n") {
		return errors.New("only sandbox-mcp itself runs " + InitCommand)
	}
	return nil
}

func rehearse() error {
	if err := ownNamespaces(); err != nil {
		return err
	}
	if _, err := isolate([]mount{{Kind: special, Source: "proc", Target: "/proc"}, {Kind: freeze, Target: "/proc/sys"}}); err != nil {
		return err
	}
	runtime.LockOSThread()
	return confine(thisThread)
}

func serve() error {
	if err := ownNamespaces(); err != nil {
		return err
	}
	var s settings
	if err := onhost.Inherit(&s); err != nil {
		return err
	}
	if s.StateFD == 0 {
		if err := setUp(&s); err != nil {
			return err
		}
	}
	unix.CloseOnExec(s.StateFD)
	os.Clearenv()
	for name, value := range onhost.ParseVariables(s.Environ) {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	listener, err := onhost.Ready()
	if err != nil {
		return err
	}
	return guest.Run(guest.Options{
		Root: s.Root, State: fmt.Sprint("/proc/self/fd/", s.StateFD), Listener: listener,
		Linger: s.Linger, Notes: s.Notes,
	})
}

func setUp(s *settings) error {
	// A mount that is attached nowhere has no path, and nothing above it. The handle must outlast an exec.
	state, err := unix.OpenTree(unix.AT_FDCWD, s.State, unix.OPEN_TREE_CLONE)
	if err != nil {
		return fmt.Errorf("open %s: %w", s.State, err)
	}
	notes, err := isolate(s.Mounts)
	if err != nil {
		return err
	}
	s.Mounts, s.Notes, s.StateFD = nil, append(s.Notes, notes...), state
	if canReachAllThreads() {
		return confine(allThreads)
	}
	// With cgo, only an exec gets rid of the threads that still have rights.
	runtime.LockOSThread()
	if err := confine(thisThread); err != nil {
		return err
	}
	return onhost.Handover(s)
}

func isolate(mounts []mount) (notes []string, err error) {
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return nil, fmt.Errorf("set the host name: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return nil, fmt.Errorf("bring up the loopback interface: %w", err)
	}
	return build(mounts)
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
