package service

import (
	"context"
	"sync"

	"sandbox-mcp/internal/store/record"
)

// A lockSet tells other processes what this one is using. It holds a shared lock for each name, which ends
// with the process even after a kill.
type lockSet struct {
	records record.Store

	mu      sync.Mutex
	unlocks map[string]func()
}

func newLockSet(records record.Store) *lockSet {
	return &lockSet{records: records, unlocks: map[string]func(){}}
}

// hold can be repeated.
func (l *lockSet) hold(ctx context.Context, name string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unlocks[name] != nil {
		return nil
	}
	unlock, err := l.records.Lock(ctx, name, record.Shared)
	if err == nil {
		l.unlocks[name] = unlock
	}
	return err
}

// release lets go of the names that match.
func (l *lockSet) release(matches func(name string) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, unlock := range l.unlocks {
		if matches(name) {
			unlock()
			delete(l.unlocks, name)
		}
	}
}

func (l *lockSet) heldHere(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.unlocks[name] != nil
}

// heldAnywhere reports whether any process holds the name, this one included.
func (l *lockSet) heldAnywhere(ctx context.Context, name string) (bool, error) {
	unlock, err := l.records.TryLock(ctx, name, record.Exclusive)
	if unlock != nil {
		unlock()
	}
	return unlock == nil && err == nil, err
}

// clientLock is held while the MCP client with this id is connected.
func clientLock(id string) string { return "client/" + id }
