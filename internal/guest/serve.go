package guest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/files"
	"sandbox-mcp/internal/guest/ports"
	"sandbox-mcp/internal/guest/proc"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
)

const (
	defaultGrace = 3 * time.Second

	// firstGraces is how much longer the first connection may take, since an engine has to start its relay.
	firstGraces = 20

	shutdownPause = 20 * time.Millisecond // for the answer to leave
	acceptPause   = 50 * time.Millisecond
	shrinkAfter   = 2 * time.Second // without a call, memory goes back to the system
)

// A guest is the state that all connections share.
type guest struct {
	options  Options
	instance string
	limits   *cgroup.Group
	table    *proc.Table
	mux      wire.Mux
	stop     func()
	shrink   *time.Timer
	blind    atomic.Bool // the runtime does not name a socket's peer

	mu       sync.Mutex
	peers    map[net.Conn]int // the process at the other end, if it is a relay
	linger   bool
	leaving  *time.Timer
	leaveAt  time.Time
	lastCall time.Time
}

// Serve is a guest that shares its process, as in a test. It returns when ctx ends or the guest does,
// after ending every command.
func Serve(ctx context.Context, options Options) error {
	return serve(ctx, options, openLimits(options), false)
}

func openLimits(options Options) *cgroup.Group {
	if options.Cgroups != nil {
		return cgroup.New(options.Cgroups)
	}
	membership, _ := os.ReadFile("/proc/self/cgroup")
	return cgroup.New(cgroup.Find("/sys/fs/cgroup", string(membership)))
}

func serve(ctx context.Context, options Options, limits *cgroup.Group, adopts bool) error {
	defer limits.Close()
	defer options.Listener.Close()
	if err := errors.Join(os.MkdirAll(options.Root, 0o755), os.MkdirAll(options.State, 0o700)); err != nil {
		return err
	}
	table, err := proc.NewTable(proc.Options{Root: options.Root, State: options.State, Limits: limits, PIDs: options.PIDs, Adopts: adopts})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	options.Grace = cmp.Or(options.Grace, defaultGrace)
	g := &guest{
		options: options, instance: rand.Text(), limits: limits, table: table, stop: stop,
		peers: map[net.Conn]int{}, linger: options.Linger, lastCall: time.Now(),
		shrink: time.AfterFunc(shrinkAfter, debug.FreeOSMemory),
	}
	defer g.shrink.Stop()
	g.leaveAt = time.Now().Add(firstGraces * options.Grace)
	g.leaving = time.AfterFunc(time.Until(g.leaveAt), g.leaveIfAlone)
	defer g.leaving.Stop()

	router := ports.NewRouter()
	router.Handle(&g.mux)
	table.Handle(&g.mux)
	files.Handle(&g.mux, options.Root)
	g.handleControl()
	handleSetAside(&g.mux, options.Root)
	handleHome(&g.mux, options.Root, options.State)
	closeFolder := handleFolder(&g.mux, workspace{root: options.Root, state: options.State, table: table, busy: g.busy})

	var connections sync.WaitGroup
	context.AfterFunc(ctx, func() { _ = options.Listener.Close() })
	g.accept(ctx, &connections)
	table.Stop()
	<-ctx.Done()
	connections.Wait()
	table.Close()
	router.Close()
	return closeFolder()
}

func (g *guest) accept(ctx context.Context, connections *sync.WaitGroup) {
	for {
		conn, err := g.options.Listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			time.AfterFunc(shutdownPause, g.stop)
			return
		} else if err != nil { // Out of descriptors, for now.
			time.Sleep(acceptPause)
			continue
		}
		connections.Go(func() {
			opened := time.Now()
			if err := g.admit(ctx, conn); err != nil {
				_, _ = fmt.Fprintln(conn, err)
				_ = conn.Close()
				return
			}
			_ = g.mux.Serve(ctx, inLane(conn)) // The host reports a failed handshake.
			g.release(conn, opened)
		})
	}
}

// inLane passes over a connection that has no descriptor, as in a test.
func inLane(conn net.Conn) io.ReadWriteCloser {
	if socket, ok := conn.(threads.Pollable); ok {
		return threads.Polled(socket)
	}
	return conn
}

// release starts the grace anew, unless the connection only asked for info: polling must keep nothing alive.
func (g *guest) release(conn net.Conn, opened time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.peers, conn)
	if end := time.Now().Add(g.options.Grace); g.lastCall.After(opened) || end.Before(g.leaveAt) {
		g.leaveAt = end
	}
	g.leaving.Reset(time.Until(g.leaveAt))
}

func (g *guest) admit(ctx context.Context, conn net.Conn) (err error) {
	peer := 0
	if g.options.Guarded {
		peer, err = outsidePeer(conn)
		if err != nil && (g.options.Secret == "" || !errors.Is(err, errUnknownPeer)) {
			return err
		} else if err != nil {
			g.blind.Store(true)
		}
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	if err := awaitSecret(conn, g.options.Secret, g.options.Hashed); err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if ctx.Err() != nil {
		return errors.New("the sandbox is stopping")
	}
	g.peers[conn] = peer
	return nil
}

func (g *guest) leaveIfAlone() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.peers) == 0 && !g.linger {
		g.stop()
	}
}

// busy also counts what an engine started in a sandbox of our own, such as a person's shell.
func (g *guest) busy() bool {
	if g.table.Busy() {
		return true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	relays := map[int]bool{}
	for _, pid := range g.peers {
		relays[pid] = true
	}
	return hasStrangers(relays)
}

func (g *guest) handleControl() {
	g.mux.OnCall = func(method string) {
		if method != string(wire.Info) {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.lastCall = time.Now()
			g.shrink.Reset(shrinkAfter)
		}
	}
	wire.Info.Handle(&g.mux, g.info)
	wire.Watch.Handle(&g.mux, (&events{root: g.options.Root}).watch)
	wire.SetLinger.Handle(&g.mux, func(_ context.Context, linger bool) (wire.None, error) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.linger = linger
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
	_, errLFS := exec.LookPath("git-lfs")
	running, lastEnd := g.table.Activity()
	info := wire.GuestInfo{
		Instance: g.instance, Processes: g.table.Count(), Commands: running, Limits: g.options.inForce(g.limits),
		GitLFS: errLFS == nil,
		Notes:  g.options.Notes, Root: g.options.Root, Shell: g.table.Shell(), Home: os.Getenv("HOME"), Path: os.Getenv("PATH"),
		UID: os.Getuid(), GID: os.Getgid(), OS: runtime.GOOS, Arch: runtime.GOARCH, HomeInDoubt: homeInDoubt(g.options.State),
	}
	if g.blind.Load() {
		info.Notes = append(slices.Clip(info.Notes), blindNote)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	info.Connections, info.Linger = len(g.peers), g.linger
	if running == 0 {
		info.Idle = min(time.Since(g.lastCall), time.Since(lastEnd))
	}
	return info, nil
}
