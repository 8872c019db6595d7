// Package lock gives named locks that hold across processes and end with their process.
//
// However many locks it holds, a process uses one descriptor or one database connection, and leaves
// nothing behind to clean up.
package lock

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"sync"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	minPause = 250 * time.Microsecond
	maxPause = 25 * time.Millisecond
	// After queueTimeout a waiter ignores the queue between processes, since the one at its head may be suspended.
	queueTimeout = time.Second
)

// A session holds a process's locks against other processes. It is never asked for a key that it holds already.
type session interface {
	try(key int64, mode record.LockMode) (bool, error)
	release(key int64, mode record.LockMode)
	close() error
}

// A Table shares one session among the goroutines of a process.
type Table struct {
	scope   string
	session session

	mu     sync.Mutex
	held   map[int64]*holding
	closed bool

	queuesMu sync.Mutex
	queues   map[string]*waitQueue
}

type holding struct {
	mode    record.LockMode
	holders int
}

// A waitQueue holds the goroutines of this process that wait for one name. Only the first of them polls.
type waitQueue struct {
	turn, wake chan struct{}
	waiters    int
}

func newTable(scope string, s session) *Table {
	return &Table{scope: scope, session: s, held: map[int64]*holding{}, queues: map[string]*waitQueue{}}
}

// Key returns the number that stands for a name. It has 62 bits, so it is also a valid file offset.
func (t *Table) Key(name string) int64 { return Key(t.scope, name) }

// Key is [Table.Key] for the tables of a scope.
func Key(scope, name string) int64 {
	sum := sha256.Sum256([]byte(scope + "\x00" + name))
	return int64(binary.BigEndian.Uint64(sum[:]) >> 2)
}

// Try takes a lock, or returns a nil unlock if it is taken. Unlock can be repeated.
func (t *Table) Try(name string, mode record.LockMode) (unlock func(), err error) {
	key := t.Key(name)
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.held[key]
	switch {
	case t.closed:
		return nil, errs.Unavailable.Errorf("the store is closed")
	case h == nil:
		if ok, err := t.session.try(key, mode); !ok {
			return nil, err
		}
		h = &holding{mode: mode}
		t.held[key] = h
	case h.mode == record.Exclusive || mode == record.Exclusive:
		return nil, nil
	}
	h.holders++
	return sync.OnceFunc(func() {
		t.release(key, h)
		t.Wake(name)
	}), nil
}

func (t *Table) release(key int64, h *holding) {
	t.mu.Lock()
	defer t.mu.Unlock()
	h.holders--
	if h.holders == 0 && !t.closed {
		delete(t.held, key)
		t.session.release(key, h.mode)
	}
}

// Held reports whether any process holds a lock exclusively.
func (t *Table) Held(name string) (bool, error) {
	unlock, err := t.Try(name, record.Shared)
	if unlock != nil {
		unlock()
	}
	return unlock == nil, err
}

// Lock waits for a lock until ctx ends. Exclusive waiters are served in turn. They do not block new shared holders, so
// a process can safely take a shared lock twice.
func (t *Table) Lock(ctx context.Context, name string, mode record.LockMode) (unlock func(), err error) {
	try := func() (bool, error) {
		var err error
		unlock, err = t.Try(name, mode)
		return unlock != nil, err
	}
	if mode == record.Shared {
		err = poll(ctx, nil, try)
	} else {
		err = t.Await(ctx, name, try)
	}
	if err != nil && ctx.Err() != nil {
		err = errs.Conflict.Errorf("gave up waiting for the lock %q: %w; try again when the other operation has ended", name, err)
	}
	return unlock, err
}

// Await calls try until it succeeds or fails, or ctx ends. Those who await one name take turns, so a
// busy process cannot starve another.
func (t *Table) Await(ctx context.Context, name string, try func() (bool, error)) error {
	l := t.join(name)
	defer t.leave(name, l)
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var dequeue func()
	defer func() {
		if dequeue != nil {
			dequeue()
		}
	}()
	start := time.Now()
	return poll(ctx, l.wake, func() (ok bool, err error) {
		if dequeue == nil {
			dequeue, err = t.Try("queue/"+name, record.Exclusive)
		}
		if err != nil || dequeue == nil && time.Since(start) < queueTimeout {
			return false, err
		}
		return try()
	})
}

// Wake makes this process's waiter for a name try at once.
func (t *Table) Wake(name string) {
	t.queuesMu.Lock()
	defer t.queuesMu.Unlock()
	if l := t.queues[name]; l != nil {
		select {
		case l.wake <- struct{}{}:
		default:
		}
	}
}

func (t *Table) join(name string) *waitQueue {
	t.queuesMu.Lock()
	defer t.queuesMu.Unlock()
	l := t.queues[name]
	if l == nil {
		l = &waitQueue{turn: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
		t.queues[name] = l
	}
	l.waiters++
	return l
}

func (t *Table) leave(name string, l *waitQueue) {
	t.queuesMu.Lock()
	defer t.queuesMu.Unlock()
	l.waiters--
	if l.waiters == 0 {
		delete(t.queues, name)
	}
}

// poll pauses for an eighth of the time waited so far, which bounds both the delay and the load.
func poll(ctx context.Context, wake <-chan struct{}, try func() (bool, error)) error {
	for start := time.Now(); ctx.Err() == nil; {
		if ok, err := try(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(min(max(time.Since(start)/8, minPause), maxPause)):
		case <-wake:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Close releases every lock. It can be repeated.
func (t *Table) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return nil
	}
	t.closed = true
	return t.session.close()
}
