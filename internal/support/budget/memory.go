package budget

import (
	"context"
	"sync"
	"sync/atomic"
)

// A Use is what memory is taken for. Each has its own part of a [Memory], and a call takes them in this order, so calls
// never wait for each other in a circle. A sandbox's lock comes before Result, and a history's lease before Work.
type Use int

// The uses.
const (
	Request Use = iota // the body of a request, until it is answered
	Result             // a result that may be large, until it is sent
	Work               // one heavy step, such as a clone or the comparison of a file; its holder waits for no lock
	uses
)

// Small is the most memory that is taken without being counted, so that ordinary calls never wait.
const Small = 512 << 10

// A Memory is a server's budget of bytes.
type Memory struct{ parts [uses]*Budget }

// NewMemory gives half of the bytes to work, and a quarter each to requests and results. A tenant's share is a quarter
// of each part.
func NewMemory(bytes int64) *Memory {
	part := func(total int64) *Budget { return New(total, total/4) }
	return &Memory{[uses]*Budget{Request: part(bytes / 4), Result: part(bytes / 4), Work: part(bytes / 2)}}
}

// Held returns how many bytes are given out now.
func (m *Memory) Held() (bytes int64) {
	for _, part := range m.parts {
		bytes += part.Held()
	}
	return bytes
}

// An account is one call's use of a Memory.
type account struct {
	memory *Memory
	tenant string
	holds  [uses]atomic.Int64
}

type accountKey struct{}

// For returns the context for one call of a tenant, in which [Take] draws on m. A nil m limits nothing.
func (m *Memory) For(ctx context.Context, tenant string) context.Context {
	if m == nil {
		return ctx
	}
	return context.WithValue(ctx, accountKey{}, &account{memory: m, tenant: tenant})
}

// Take waits until the call may use that many bytes. It returns at once outside a context from [Memory.For]. So it
// does if the call holds memory for the same use already, since two calls that both waited for more would wait for ever.
// Release is never nil, and can be repeated.
func Take(ctx context.Context, use Use, bytes int64) (release func(), err error) {
	a, limited := ctx.Value(accountKey{}).(*account)
	if !limited || bytes <= Small {
		return func() {}, nil
	}
	var giveBack func()
	if part := a.memory.parts[use]; a.holds[use].Load() > 0 {
		giveBack = part.overdraw(a.tenant, bytes)
	} else if giveBack, err = part.Take(ctx, a.tenant, bytes); err != nil {
		return func() {}, err
	}
	a.holds[use].Add(1)
	return sync.OnceFunc(func() {
		a.holds[use].Add(-1)
		giveBack()
	}), nil
}
