package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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
	shutdownDelay       = 20 * time.Millisecond // lets the answer to Shutdown be sent
	acceptRetryInterval = 50 * time.Millisecond
	freeMemoryAfter     = 2 * time.Second // without a call, memory goes back to the system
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
	table, err := proc.NewTable(proc.Options{Root: options.Root, State: options.State, Limits: limits, PIDs: options.PIDs, Adopts: adopts})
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
	g.mux.OnCall = func(method string) {
		if method != string(wire.Info) {
			g.connections.noteCall()
			freeMemory.Reset(freeMemoryAfter)
		}
	}

	router := ports.NewRouter()
	router.Handle(&g.mux)
	table.Handle(&g.mux)
	files.Handle(&g.mux, options.Root)
	g.handleControl()
	handleHome(&g.mux, options.Root, options.State)
	workspace := newFolderServer(options.Root, options.State, table, g.busy)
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
			_ = g.mux.Serve(ctx, threads.Polled(conn)) // The host reports a failed handshake.
			g.connections.remove(conn, opened)
		})
	}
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
		GitLFS: g.hasGitLFS(),
		Notes:  g.options.Notes, Root: g.options.Root, Shell: g.table.Shell(), Home: os.Getenv("HOME"), Path: os.Getenv("PATH"),
		UID: os.Getuid(), GID: os.Getgid(), OS: runtime.GOOS, Arch: runtime.GOARCH, HomeInDoubt: homeInDoubt(g.options.State),
	}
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
