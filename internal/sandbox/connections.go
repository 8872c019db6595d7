package sandbox

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
)

// connections keeps this process's connections: at most one for each sandbox.
type connections struct {
	tasks *tasks

	mu      sync.Mutex
	live    map[identity]*Conn
	used    map[identity]*Conn // in a run, the latest connection to each sandbox, also after it has ended
	opening map[identity]*opening
	aliases map[identity]identity // the names that this run uses for those that another run has
}

// An opening is a request that is being carried out. It goes on when its caller gives up, so that a first
// copy which takes longer than a client waits is there for the next call.
type opening struct {
	done chan struct{}
	conn *Conn
	err  error
}

func newConnections(tasks *tasks) *connections {
	return &connections{
		tasks: tasks, live: map[identity]*Conn{}, used: map[identity]*Conn{},
		opening: map[identity]*opening{}, aliases: map[identity]identity{},
	}
}

// get returns the connection to a sandbox, or nil. While the sandbox is being opened, it may be about to close.
func (cs *connections) get(id identity) (conn *Conn, beingOpened bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cs.live[id], cs.opening[id] != nil
}

// startOpening runs open as a task, unless the sandbox is being opened already. It then returns that opening.
func (cs *connections) startOpening(ctx context.Context, id identity, open func(context.Context) (*Conn, error)) (o *opening, started bool, _ error) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if other := cs.opening[id]; other != nil {
		return other, false, nil
	}
	o = &opening{done: make(chan struct{})}
	_, err := cs.tasks.start(ctx, func(ctx context.Context) {
		defer close(o.done)
		o.conn, o.err = open(ctx)
		cs.mu.Lock()
		defer cs.mu.Unlock()
		delete(cs.opening, id)
	})
	if err != nil {
		return nil, false, err
	}
	cs.opening[id] = o
	return o, true, nil
}

// add makes a connection the one that calls get, until its session or the manager ends.
func (cs *connections) add(conn *Conn, isRun bool) error {
	id := conn.record.identity
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.live[id] == conn {
		return nil
	}
	_, err := cs.tasks.start(context.Background(), func(ctx context.Context) {
		select {
		case <-conn.Session.Done():
		case <-ctx.Done():
		}
		conn.close()
	})
	if err != nil {
		return err
	}
	cs.live[id] = conn
	if isRun {
		cs.used[id] = conn
	}
	return nil
}

func (cs *connections) remove(conn *Conn) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.live[conn.record.identity] == conn {
		delete(cs.live, conn.record.identity)
	}
}

// disconnect delivers a sandbox's last file events and closes the connection, if there is one.
func (cs *connections) disconnect(id identity) {
	if conn, _ := cs.get(id); conn != nil {
		conn.flushFileHooks()
		conn.close()
	}
}

// forget drops a destroyed sandbox from those that the end of the run acts on.
func (cs *connections) forget(id identity) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	delete(cs.used, id)
}

// all returns the live connections, and in a run the last one to each other sandbox that it has used.
func (cs *connections) all() []*Conn {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	all := maps.Clone(cs.used)
	maps.Copy(all, cs.live)
	return slices.Collect(maps.Values(all))
}

func (cs *connections) setAlias(id, alias identity) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.aliases[id] = alias
}

func (cs *connections) resolve(id identity) identity {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cmp.Or(cs.aliases[id], id)
}
