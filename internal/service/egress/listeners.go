package egress

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/listening"
)

// listenersFolder holds a file for each of our listeners, named PORT-RANDOM and locked by its process.
// A lock ends with its process, so a crash leaves no port closed for ever.
const listenersFolder = "listeners"

// Listen is [net.Listen] on TCP for every listener that sandbox-mcp opens on the host: the HTTP server,
// the bridge, the review page, previews. While it is open, no proxy of any process on this state
// folder connects to it.
func Listen(stateDir, address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	release, err := register(filepath.Join(stateDir, listenersFolder), listener.Addr().(*net.TCPAddr).Port)
	if err != nil {
		listener.Close()
		return nil, errs.Unavailable.Errorf("record the listener on %s: %w; check that the state folder is writable", address, err)
	}
	return &registered{Listener: listener, release: sync.OnceFunc(release)}, nil
}

type registered struct {
	net.Listener
	release func()
}

func (r *registered) Close() error {
	defer r.release()
	return r.Listener.Close()
}

func register(folder string, port int) (release func(), err error) {
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return nil, err
	}
	// The file gets its real name only once it is locked, or it could be taken for a leftover.
	file, err := os.CreateTemp(folder, "."+strconv.Itoa(port)+"-*")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(folder, filepath.Base(file.Name())[1:])
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		file.Close()
		return nil, errors.Join(err, os.Remove(file.Name()))
	}
	return func() {
		os.Remove(path)
		file.Close()
	}, nil
}

// HostServices returns where something listens on the host's loopback, apart from our own listeners.
func HostServices(ctx context.Context, stateDir string) []netip.AddrPort {
	return slices.DeleteFunc(listening.OnLoopback(ctx), func(a netip.AddrPort) bool { return ownListener(stateDir, a.Addr(), int(a.Port())) != "" })
}

// ownListener says why an address is, or may be, one of our own listeners, or returns "".
func ownListener(stateDir string, addr netip.Addr, port int) string {
	taken, err := isRegistered(filepath.Join(stateDir, listenersFolder), port)
	switch {
	case (err == nil && !taken) || !isThisMachine(addr):
		return ""
	case err != nil:
		return "it may be a listener of sandbox-mcp itself, whose list cannot be read: " + err.Error()
	}
	return "it is a listener of sandbox-mcp itself, which no rule can open to a sandbox"
}

func isRegistered(folder string, port int) (bool, error) {
	entries, err := os.ReadDir(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		return strings.HasPrefix(entry.Name(), strconv.Itoa(port)+"-") && isHeld(filepath.Join(folder, entry.Name()))
	}), err
}

// isHeld reports whether a registration's process is alive, and removes it if not.
func isHeld(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer file.Close()
	if unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil {
		return true
	}
	os.Remove(path)
	return false
}

func isThisMachine(addr netip.Addr) bool {
	if addr.IsLoopback() || addr.IsUnspecified() {
		return true
	}
	interfaces, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(interfaces, func(own net.Addr) bool {
		network, ok := own.(*net.IPNet)
		return ok && network.IP.Equal(addr.AsSlice())
	})
}
