// Package checkpointtest holds a [checkpoint.Store] to its contract.
package checkpointtest

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
)

// Settings are what the suite asks of a store. A zero field stands for the store's default.
type Settings struct {
	Now           func() time.Time
	LeaseDuration time.Duration
	RenewAfter    time.Duration
}

// A Process is one use of the storage. Exit ends it as a kill would, without releasing its leases first.
type Process struct {
	Tenant func(name string) checkpoint.Store
	Exit   func()
}

// A Factory makes storage in which the tenants are empty, and returns a function that opens it as one
// more process would.
type Factory func(t *testing.T) (open func(Settings) Process)

// Run runs the suite.
func Run(t *testing.T, factory Factory) {
	for _, cases := range []map[string]func(*fixture){historyCases(), objectCases(), leaseCases(), pruneCases()} {
		for name, run := range cases {
			t.Run(name, func(t *testing.T) {
				f := &fixture{Assertions: require.New(t), t: t, ctx: t.Context(), open: factory(t), leases: map[string]checkpoint.Lease{}}
				f.process = f.open(Settings{Now: f.now})
				f.store = f.process.Tenant("ann")
				run(f)
			})
		}
	}
}

type fixture struct {
	*require.Assertions
	t       *testing.T
	ctx     context.Context
	open    func(Settings) Process
	process Process
	store   checkpoint.Store
	leases  map[string]checkpoint.Lease
	elapsed atomic.Int64
}

func (f *fixture) now() time.Time {
	return time.Date(2030, 1, 2, 3, 4, 5, 6, time.UTC).Add(time.Duration(f.elapsed.Load()))
}

func (f *fixture) advance(d time.Duration) { f.elapsed.Add(int64(d)) }

// other is the same tenant in a new process.
func (f *fixture) other() checkpoint.Store { return f.open(Settings{Now: f.now}).Tenant("ann") }

// must unwraps a call that has no reason to fail, as in must(call())(f).
func must[T any](value T, err error) func(*fixture) T {
	return func(f *fixture) T {
		f.t.Helper()
		f.NoError(err)
		return value
	}
}

func second[T any](_ T, err error) error { return err }

func (f *fixture) lease(history string) checkpoint.Lease {
	if l := f.leases[history]; l == nil || !l.Terms().Expires.After(f.now()) {
		f.leases[history] = must(f.store.AcquireWriter(f.ctx, history))(f)
	}
	return f.leases[history]
}

func (f *fixture) begin() checkpoint.Batch {
	b := must(f.store.Begin(f.ctx))(f)
	f.t.Cleanup(func() { b.Close() })
	return b
}

type files map[string]string

func (f *fixture) put(b checkpoint.Batch, content files) tree.Hash {
	builder := tree.NewBuilder(b, tree.Empty)
	for path, text := range content {
		hash := must(b.PutBytes(f.ctx, []byte(text)))(f)
		f.NoError(builder.Set(f.ctx, path, tree.Entry{Kind: tree.File, Mode: 0o644, Size: int64(len(text)), Hash: hash}))
	}
	return must(builder.Finish(f.ctx))(f)
}

func (f *fixture) blob(from checkpoint.Objects, hash tree.Hash) []byte {
	r := must(from.OpenBlob(f.ctx, hash))(f)
	defer r.Close()
	return must(io.ReadAll(r))(f)
}

func (f *fixture) read(from checkpoint.Objects, root tree.Hash) files {
	content := files{}
	f.NoError(tree.Walk(f.ctx, from, root, func(path string, e tree.Entry) error {
		if e.Kind == tree.File {
			content[path] = string(f.blob(from, e.Hash))
		}
		return nil
	}))
	return content
}

func (f *fixture) head(history string) string {
	if c := must(f.store.Head(f.ctx, history))(f); c != nil {
		return c.ID
	}
	return ""
}

// next returns an empty checkpoint that can be appended to a history.
func (f *fixture) next(history, id string) checkpoint.Checkpoint {
	return checkpoint.Checkpoint{ID: id, History: history, Parent: f.head(history), CreatedAt: f.now(), Reason: checkpoint.Automatic, Root: tree.Empty}
}

type change func(*checkpoint.Checkpoint)

func (f *fixture) add(history, id string, content files, changes ...change) checkpoint.Checkpoint {
	b := f.begin()
	defer b.Close()
	c := f.next(history, id)
	c.Root = f.put(b, content)
	for _, change := range changes {
		change(&c)
	}
	f.NoError(f.store.Append(f.ctx, c, c.Parent, f.lease(history), b))
	return c
}

func ids(list []checkpoint.Checkpoint) (out []string) {
	for _, c := range list {
		out = append(out, c.ID)
	}
	return out
}

func (f *fixture) ids(history string) []string { return ids(must(f.store.List(f.ctx, history))(f)) }

type state struct {
	heads      [2]string
	lists      [2][]checkpoint.Checkpoint
	references []checkpoint.Reference
}

func (f *fixture) state() (s state) {
	for i, history := range []string{"t", "u"} {
		s.heads[i], s.lists[i] = f.head(history), must(f.store.List(f.ctx, history))(f)
	}
	s.references = must(f.store.BlobReferences(f.ctx))(f)
	return s
}

// refused asserts that a call fails, and changes nothing in the histories t and u.
func (f *fixture) refused(want error, call func() error) {
	f.t.Helper()
	before := f.state()
	f.ErrorIs(call(), want)
	f.Equal(before, f.state())
}
