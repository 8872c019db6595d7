package guest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/files"
	"sandbox-mcp/internal/guest/ports"
	"sandbox-mcp/internal/guest/proc"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/trust"
	"sandbox-mcp/internal/guest/wire"
)

const (
	shutdownDelay       = 20 * time.Millisecond // lets the answer to Shutdown be sent
	acceptRetryInterval = 50 * time.Millisecond
	freeMemoryAfter     = 2 * time.Second // without a call, memory goes back to the system
	windowShare         = 16              // a stream's window may take this part of the sandbox's memory
)

// A guest is the state that all connections share.
type guest struct {
	options     Options
	instance    string
	limits      *cgroup.Group
	table       *proc.Table
	connections *connections
	mux         wire.Mux
	hasGitLFS   func() bool
	unknownPeer atomic.Bool // the runtime does not say which process is at the other end of a socket
}

// Serve is a guest that shares its process, as in a test. It returns when ctx ends or the guest does,
// after ending every command.
func Serve(ctx context.Context, options Options) error {
	return serve(ctx, options, openCgroups(), false)
}

func openCgroups() *cgroup.Group {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	return cgroup.New(cgroup.Find("/sys/fs/cgroup", string(membership)))
}

func serve(ctx context.Context, options Options, limits *cgroup.Group, adopts bool) error {
	defer limits.Close()
	defer options.Listener.Close()
	if err := errors.Join(os.MkdirAll(options.Root, 0o755), os.MkdirAll(options.State, 0o700)); err != nil {
		return err
	}
	table, err := proc.NewTable(proc.Options{Root: options.Root, State: options.State, Limits: limits, PIDs: options.PIDs, Own: options.Own, Adopts: adopts})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	g := &guest{options: options, instance: rand.Text(), limits: limits, table: table, connections: newConnections(options.Linger, stop)}
	defer g.connections.close()
	g.hasGitLFS = sync.OnceValue(func() bool {
		_, err := exec.LookPath("git-lfs")
		return err == nil
	})
	freeMemory := time.AfterFunc(freeMemoryAfter, debug.FreeOSMemory)
	defer freeMemory.Stop()
	g.mux.MaxWindow = options.limitsInForce(limits).Memory / windowShare
	g.mux.OnCall = func(method string) {
		if method != string(wire.Info) {
			g.connections.noteCall()
			freeMemory.Reset(freeMemoryAfter)
		}
	}

	router := ports.NewRouter()
	router.Handle(&g.mux)
	table.Handle(&g.mux)
	files.Handle(&g.mux, options.Root, table.AdmitWrite)
	authorities := &trust.Files{Root: options.Root}
	authorities.Handle(&g.mux)
	defer authorities.Close()
	g.handleControl()
	handleHome(&g.mux, options.Root, options.State)
	handleToolchains(&g.mux, options.Root, options.State)
	// A scan makes the most garbage, and may end long after its call began.
	workspace := newFolderServer(options.Root, options.State, table, g.busy, g.connections.relays, func() { freeMemory.Reset(freeMemoryAfter) })
	workspace.handle(&g.mux)

	var serving sync.WaitGroup
	context.AfterFunc(ctx, func() { _ = options.Listener.Close() })
	g.accept(ctx, &serving)
	time.AfterFunc(shutdownDelay, stop)
	table.Stop()
	<-ctx.Done()
	serving.Wait()
	table.Close()
	router.Close()
	workspace.close()
	return nil
}

// accept serves each connection in a goroutine, until the listener is closed.
func (g *guest) accept(ctx context.Context, serving *sync.WaitGroup) {
	for {
		accepted, err := g.options.Listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // Out of descriptors, for now.
			time.Sleep(acceptRetryInterval)
			continue
		}
		conn := accepted.(*net.UnixConn)
		serving.Go(func() {
			opened := time.Now()
			if err := g.admit(ctx, conn); err != nil {
				_, _ = fmt.Fprintln(conn, err)
				_ = conn.Close()
				return
			}
			closed := func() { g.connections.noteClosed(conn) }
			_ = g.mux.Serve(ctx, notingClose{threads.Polled(conn), closed}) // The host reports a failed handshake.
			g.connections.remove(conn, opened)
		})
	}
}

type notingClose struct {
	io.ReadWriteCloser
	closed func()
}

func (c notingClose) Close() error {
	c.closed()
	return c.ReadWriteCloser.Close()
}

// admit checks that a connection comes from a host, and registers it.
func (g *guest) admit(ctx context.Context, conn *net.UnixConn) (err error) {
	peer := 0
	if g.options.Guarded {
		peer, err = outsidePeer(conn)
		if err != nil && (g.options.Secret == "" || !errors.Is(err, errUnknownPeer)) {
			return err
		} else if err != nil {
			g.unknownPeer.Store(true)
		}
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	if err := awaitSecret(conn, g.options.Secret, g.options.Hashed); err != nil {
		return err
	}
	return g.connections.add(ctx, conn, peer)
}

// busy reports whether any process but the guest and its relays is alive in the sandbox. That includes one that an
// engine started, such as a person's shell. It is cheap.
func (g *guest) busy() bool {
	return g.table.Busy() || hasOtherProcesses(g.connections.relays())
}

func (g *guest) handleControl() {
	wire.Info.Handle(&g.mux, g.info)
	wire.Watch.Handle(&g.mux, (&events{root: g.options.Root}).watch)
	wire.SetLinger.Handle(&g.mux, func(_ context.Context, linger bool) (wire.None, error) {
		g.connections.setLinger(linger)
		return wire.None{}, nil
	})
	wire.Shutdown.Handle(&g.mux, func(context.Context, wire.None) (wire.None, error) {
		g.table.Stop()
		_ = g.options.Listener.Close()
		return wire.None{}, nil
	})
	wire.Getenv.Handle(&g.mux, func(_ context.Context, names []string) (map[string]string, error) {
		values := map[string]string{}
		for _, name := range names {
			if value, ok := os.LookupEnv(name); ok {
				values[name] = value
			}
		}
		return values, nil
	})
}

func (g *guest) info(context.Context, wire.None) (wire.GuestInfo, error) {
	running, lastEnd := g.table.Activity()
	info := wire.GuestInfo{
		Instance: g.instance, Processes: g.table.Count(), Commands: running, Limits: g.options.limitsInForce(g.limits),
		Notes: slices.Concat(g.options.Notes, g.table.QuotaNotes()), Root: g.options.Root, Path: os.Getenv("PATH"), GitLFS: g.hasGitLFS(),
		System: wire.System, Home: os.Getenv("HOME"), HomeInDoubt: homeInDoubt(g.options.State),
	}
	info.Quota = g.table.Quota()
	if g.unknownPeer.Load() {
		info.Notes = append(slices.Clip(info.Notes), unknownPeerNote)
	}
	var lastCall time.Time
	info.Connections, info.Linger, lastCall = g.connections.state()
	if running == 0 {
		info.Idle = min(time.Since(lastCall), time.Since(lastEnd))
	}
	return info, nil
}

const (
	// exitDelay is how long a guest that does not linger outlives its last connection.
	exitDelay = 3 * time.Second
	// firstConnectionTimeout is longer, because an engine has to start a relay first.
	firstConnectionTimeout = time.Minute
)

// connections tracks the connected hosts, and ends the guest when it has been without any for long enough.
type connections struct {
	mu       sync.Mutex
	peers    map[net.Conn]int  // the process at the other end, if it is a relay
	closed   map[net.Conn]bool // their sessions may live on, and wait for a remote host to come back
	linger   bool
	lastCall time.Time
	exitAt   time.Time
	timer    *time.Timer
}

func newConnections(linger bool, exit func()) *connections {
	c := &connections{peers: map[net.Conn]int{}, closed: map[net.Conn]bool{}, linger: linger, lastCall: time.Now(), exitAt: time.Now().Add(firstConnectionTimeout)}
	c.timer = time.AfterFunc(firstConnectionTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.peers)+len(c.closed) == 0 && !c.linger {
			exit()
		}
	})
	return c
}

func (c *connections) close() { c.timer.Stop() }

// add fails if ctx has ended. It checks that under the lock, so that the timer cannot end the guest in between.
func (c *connections) add(ctx context.Context, conn net.Conn, peer int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		return errors.New("the sandbox is stopping")
	}
	c.peers[conn] = peer
	return nil
}

// noteClosed forgets a connection's relay. The guest stays until the connection is removed.
func (c *connections) noteClosed(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, open := c.peers[conn]; open {
		delete(c.peers, conn)
		c.closed[conn] = true
	}
}

// remove postpones the exit only if there was a call since conn was opened. [wire.Info] is no call, so that polling
// a sandbox's status does not keep it running.
func (c *connections) remove(conn net.Conn, opened time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.peers, conn)
	delete(c.closed, conn)
	if end := time.Now().Add(exitDelay); c.lastCall.After(opened) || end.Before(c.exitAt) {
		c.exitAt = end
	}
	c.timer.Reset(time.Until(c.exitAt))
}

func (c *connections) noteCall() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastCall = time.Now()
}

func (c *connections) setLinger(linger bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.linger = linger
}

func (c *connections) state() (count int, linger bool, lastCall time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.peers), c.linger, c.lastCall
}

// relays returns the process ids of the relays.
func (c *connections) relays() map[int]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pids := map[int]bool{}
	for _, pid := range c.peers {
		pids[pid] = true
	}
	return pids
}

const (
	secretTimeout = 30 * time.Second

	unknownPeerNote = "This runtime does not say who connects to the guest, so only a secret keeps commands from it, and gVisor lets them read that."
)

// errUnknownPeer is no reason to refuse a connection that gives the secret.
var errUnknownPeer = errors.New("refused: this runtime does not say which process is connecting")

// readSecretVariable moves [wire.SecretVariable] from the environment, which commands inherit, into the options. The
// state is then in the folder that has the secret as its name. The guest refers to that folder by a descriptor, so that
// no error message reveals the name.
func readSecretVariable(options *Options) error {
	options.Secret = os.Getenv(wire.SecretVariable)
	if options.Secret == "" {
		return nil
	}
	fd, err := unix.Open(filepath.Join(options.State, options.Secret), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the state in %s: %w", options.State, err)
	}
	options.State = fmt.Sprint("/proc/self/fd/", fd)
	return os.Unsetenv(wire.SecretVariable)
}

// awaitSecret reads the bytes with which a host starts its stream, if the guest has a secret.
func awaitSecret(conn net.Conn, secret string, hashed bool) error {
	if secret == "" {
		return nil
	}
	given := make([]byte, len(secret))
	_ = conn.SetReadDeadline(time.Now().Add(secretTimeout))
	_, err := io.ReadFull(conn, given)
	if hashed {
		given = fmt.Appendf(nil, "%x", sha256.Sum256(given))
	}
	if err != nil || subtle.ConstantTimeCompare(given, []byte(secret)) != 1 {
		return errors.New("refused: only the host may connect to the guest")
	}
	return conn.SetReadDeadline(time.Time{})
}
