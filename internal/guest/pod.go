package guest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/wire"
)

// probeDialTimeout is long for a packet between two pods, and allows for one retransmission.
const probeDialTimeout = 2 * time.Second

// podCommand runs the parts that only a Kubernetes pod needs.
func podCommand(args []string) error {
	switch {
	case len(args) == 4 && args[0] == "prepare":
		return preparePod(args[1], args[2], args[3])
	case len(args) > 0 && args[0] == "keep":
		return keepCommand(args[1:])
	case len(args) == 2 && args[0] == "dial":
		fmt.Println(reach(args[1]))
		return nil
	}
	return errUsage
}

// preparePod makes the folders and files that the sandbox's container mounts. The workspace cannot be the volume
// itself, which belongs to root, because git refuses to work in another user's folder.
func preparePod(volume, home, size string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if info, err := os.Stat(self); err != nil || strconv.FormatInt(info.Size(), 10) != size {
		return errors.Join(errors.New("the guest did not arrive whole"), err)
	}
	for _, name := range []string{"workspace", "home", "state", "tmp"} {
		if err := os.MkdirAll(filepath.Join(volume, name), 0o755); err != nil {
			return err
		}
	}
	uid, gid := strconv.Itoa(os.Getuid()), strconv.Itoa(os.Getgid())
	return errors.Join(
		os.Chmod(filepath.Join(volume, "tmp"), os.ModeSticky|0o777),
		os.WriteFile(filepath.Join(volume, "ssh_config"), []byte(wire.SSHConfig(self)), 0o644),
		copyAccounts("/etc/passwd", filepath.Join(volume, "passwd"), "sandbox", "x", uid, gid, "", home, "/bin/sh"),
		copyAccounts("/etc/group", filepath.Join(volume, "group"), "sandbox", "x", gid, ""),
	)
}

// copyAccounts copies a list of users or groups, with entry in place of any that has its name or number.
func copyAccounts(from, to string, entry ...string) error {
	const name, number = 0, 2
	existing, _ := os.ReadFile(from) // An image need not have the file.
	var lines []string
	for line := range strings.SplitSeq(string(existing), "\n") {
		if fields := strings.Split(line, ":"); len(fields) > number && fields[name] != entry[name] && fields[number] != entry[number] {
			lines = append(lines, line)
		}
	}
	return os.WriteFile(to, []byte(strings.Join(append(lines, strings.Join(entry, ":"), ""), "\n")), 0o644)
}

func keepCommand(args []string) error {
	options := Options{Guarded: true, Hashed: true}
	flags := newFlags()
	flags.StringVar(&options.Root, "root", "", "")
	flags.StringVar(&options.State, "state", "", "")
	flags.StringVar(&options.Secret, "digest", "", "")
	flags.BoolVar(&options.Linger, "linger", false, "")
	flags.Int64Var(&options.PIDs, "pids", 0, "")
	flags.Func("note", "", func(note string) error {
		options.Notes = append(options.Notes, note)
		return nil
	})
	socket, beacon := flags.String("socket", "", ""), flags.String("beacon", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || !filepath.IsAbs(options.Root) || options.State == "" || *socket == "" || *beacon == "" {
		return errUsage
	}
	// The kubelet gives every pod the API server's address, even with no service links.
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "KUBERNETES_SERVICE_") || strings.HasPrefix(name, "KUBERNETES_PORT") {
			_ = os.Unsetenv(name)
		}
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: *socket})
	if err != nil {
		return err
	}
	defer listener.Close()
	return keep(listener, *beacon, options)
}

// keep runs one guest after another, and starts the next when a host connects. If the container ended with its guest,
// the kubelet would restart it only after a growing delay. The socket stays bound throughout, so that no command can
// take its name.
func keep(listener *net.UnixListener, beacon string, options Options) error {
	socket, err := listener.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	for {
		if options.Listener, err = net.FileListener(socket); err != nil {
			return err
		}
		if err := runWithBeacon(beacon, options); err != nil {
			return err
		}
		if err := awaitConnection(socket); err != nil {
			return err
		}
	}
}

// runWithBeacon accepts and drops TCP connections while the guest runs, which makes the pod Ready.
func runWithBeacon(address string, options Options) error {
	beacon, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	var accepting sync.WaitGroup
	defer accepting.Wait()
	defer beacon.Close()
	accepting.Go(func() {
		for {
			conn, err := beacon.Accept()
			switch {
			case err == nil:
				_ = conn.Close()
			case errors.Is(err, net.ErrClosed):
				return
			default:
				time.Sleep(acceptRetryInterval)
			}
		}
	})
	return Run(options)
}

// awaitConnection returns when a connection is waiting, and leaves it for the next guest to accept.
func awaitConnection(socket *os.File) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	for {
		var failure error
		err := raw.Control(func(fd uintptr) {
			_, failure = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
		})
		if !errors.Is(failure, syscall.EINTR) {
			return errors.Join(err, failure)
		}
	}
}

// reach says whether a TCP address is "open" or "closed" to this pod.
func reach(address string) string {
	conn, err := net.DialTimeout("tcp", address, probeDialTimeout)
	if err != nil {
		return "closed"
	}
	_ = conn.Close()
	return "open"
}
