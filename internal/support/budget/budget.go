// Package budget shares something scarce, such as memory or a database's connections, among the tenants of a server.
//
// A [Budget] gives one tenant only its share, so others always find room. Tenants that wait are served in
// turn, so one that asks a thousand times delays another no more than one that asks once.
package budget

import (
	"context"
	"slices"
	"sync"
)

// A Budget is a weighted semaphore with a queue for each tenant. It is safe for parallel use.
type Budget struct {
	total, share int64

	mu      sync.Mutex
	held    int64
	tenants map[string]*tenant // those that hold or wait
	waiting []*tenant
	// served is a clock that counts in amounts. A tenant's next request is due at that time plus its amount, and the
	// earliest is served first. So small requests pass a large one, but only until they add up to it.
	served int64
}

type tenant struct {
	name  string
	held  int64
	queue []*request
	due   int64 // of the first in the queue
}

type request struct {
	amount  int64
	granted chan struct{}
}

// New returns a budget in which a tenant holds at most share, unless it holds a single request that is larger.
func New(total, share int64) *Budget {
	return &Budget{total: total, share: share, tenants: map[string]*tenant{}}
}

// Take waits for the tenant's turn, and until amount is free. An amount above half of the budget counts as half.
// Release can be repeated. A holder must not wait for more of the same budget, nor for anything that does.
func (b *Budget) Take(ctx context.Context, name string, amount int64) (release func(), _ error) {
	r := &request{amount: min(amount, b.total/2), granted: make(chan struct{})}
	b.mu.Lock()
	t := b.tenant(name)
	t.queue = append(t.queue, r)
	if len(t.queue) == 1 {
		t.due, b.waiting = b.served+r.amount, append(b.waiting, t)
	}
	b.grant()
	b.mu.Unlock()

	release = sync.OnceFunc(func() { b.release(t, r) })
	select {
	case <-r.granted:
		return release, nil
	case <-ctx.Done():
		release()
		return nil, ctx.Err()
	}
}

// overdraw is Take without the wait.
func (b *Budget) overdraw(name string, amount int64) (release func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.tenant(name)
	r := &request{amount: max(min(amount, b.total/2-t.held), 0)}
	b.held, t.held = b.held+r.amount, t.held+r.amount
	return sync.OnceFunc(func() { b.release(t, r) })
}

// Held returns how much is given out now.
func (b *Budget) Held() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.held
}

func (b *Budget) tenant(name string) *tenant {
	if b.tenants[name] == nil {
		b.tenants[name] = &tenant{name: name}
	}
	return b.tenants[name]
}

// release gives back what a request holds, or takes it out of its queue.
func (b *Budget) release(t *tenant, r *request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if i := slices.Index(t.queue, r); i >= 0 {
		b.dequeue(t, i)
	} else {
		b.held, t.held = b.held-r.amount, t.held-r.amount
	}
	if t.held == 0 && len(t.queue) == 0 && b.tenants[t.name] == t {
		delete(b.tenants, t.name)
	}
	b.grant()
}

func (b *Budget) dequeue(t *tenant, i int) {
	t.queue = slices.Delete(t.queue, i, i+1)
	if i > 0 {
		return
	}
	b.waiting = slices.DeleteFunc(b.waiting, func(other *tenant) bool { return other == t })
	if len(t.queue) > 0 {
		t.due, b.waiting = b.served+t.queue[0].amount, append(b.waiting, t)
	}
}

// grant serves the waiting requests in order, until one does not fit. It passes over tenants that have their share.
func (b *Budget) grant() {
	for {
		var next *tenant
		for _, t := range b.waiting {
			withinShare := t.held == 0 || t.held+t.queue[0].amount <= b.share
			if withinShare && (next == nil || t.due < next.due) {
				next = t
			}
		}
		if next == nil || b.held+next.queue[0].amount > b.total {
			return
		}
		r := next.queue[0]
		b.held, next.held, b.served = b.held+r.amount, next.held+r.amount, max(b.served, next.due)
		b.dequeue(next, 0)
		close(r.granted)
	}
}
