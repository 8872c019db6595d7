package workspace_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
)

// failing refuses to record checkpoints of one reason, or ends its caller as a crash would.
type failing struct {
	checkpoint.Store
	reason checkpoint.Reason
	crash  bool
}

func (f failing) Append(ctx context.Context, c checkpoint.Checkpoint, head string, lease checkpoint.Lease, batch checkpoint.Batch) error {
	switch {
	case c.Reason != f.reason:
		return f.Store.Append(ctx, c, head, lease, batch)
	case f.crash:
		runtime.Goexit()
	}
	return errs.Unavailable.Errorf("the disk is full")
}

func TestAnEditThatIsNotRecordedIsUndone(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for reason, operation := range map[checkpoint.Reason]func(*box) error{
		checkpoint.Restore: func(b *box) error {
			_, err := b.Restore(t.Context(), workspace.RestoreRequest{Checkpoint: workspace.NameBase}, workspace.Cause{})
			return err
		},
		checkpoint.Pull: func(b *box) error {
			_, err := b.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
			return err
		},
		checkpoint.Apply: func(b *box) error {
			_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
			return err
		},
	} {
		for _, crash := range []bool{false, true} {
			w := newWorld(t, map[string]string{"a": "1", "dir/b": "1", "c": "1"})
			b := w.box("default", nil)
			b.write("a", "2", "dir", "", "dir", "now a file", "new/deep/file", "2")
			w.put("c", "2")
			w.put("theirs/file", "2")
			inside, outside := b.list(), w.list()

			history := w.history("default")
			history.Store = failing{w.checkpoints, reason, crash}
			b.reopen(history)
			var done sync.WaitGroup
			done.Go(func() { assert.ErrorIs(t, operation(b), errs.Unavailable) })
			done.Wait()
			if b.reopen(w.history("default")); crash {
				require.NotEqual(t, []map[string]string{inside, outside}, []map[string]string{b.list(), w.list()}, "it got as far as the edit")
				b.prepare()
			}
			assert.Equal(t, inside, b.list(), "%s, crash %v", reason, crash)
			assert.Equal(t, outside, w.list(), "%s, crash %v", reason, crash)
			require.NoError(t, operation(b))
		}
	}
}

// meddling runs a function when a batch is committed, which a pull does between its scan and its edit.
type meddling struct {
	checkpoint.Store
	meddle func()
}

type meddlingBatch struct {
	checkpoint.Batch
	meddle func()
}

func (m meddling) Begin(ctx context.Context) (checkpoint.Batch, error) {
	batch, err := m.Store.Begin(ctx)
	return meddlingBatch{batch, m.meddle}, err
}

func (m meddlingBatch) Commit(ctx context.Context) error {
	m.meddle()
	return m.Batch.Commit(ctx)
}

func TestAPullNeverOverwritesWhatACommandJustWrote(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "1", "b": "1"})
	b, history := w.box("default", nil), w.history("default")
	w.put("a", "2")
	w.put("b", "2")
	history.Store = meddling{w.checkpoints, func() { foldertest.Put(t, b.dir, "b", "a command's") }}
	b.reopen(history)
	_, err := b.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Conflict)
	assert.Equal(t, "1 a command's", b.get("a")+" "+b.get("b"))
}

// damage overwrites the middle of every pack.
func (w *world) damage() {
	require.NoError(w, filepath.Walk(filepath.Join(w.state, "store"), func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.IsDir() || !strings.Contains(path, "pack") {
			return err
		}
		data, err := os.ReadFile(path)
		data[len(data)/2] ^= 1
		return errors.Join(err, os.Chmod(path, 0o600), os.WriteFile(path, data, 0o600))
	}))
}

func noise() string {
	data := make([]byte, 4<<20)
	rand.Read(data)
	return string(data)
}

func TestDamageIsNeverRestoredOrApplied(t *testing.T) {
	t.Parallel()
	w := newWorld(t, nil)
	b := w.box("default", nil)
	damaged := b.write("data", noise(), "other", "1").Checkpoint
	w.damage()
	b.write("data", "small", "other", "2")
	before := b.list()
	_, err := b.Restore(t.Context(), workspace.RestoreRequest{Checkpoint: damaged}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Corrupt)
	assert.Equal(t, before, b.list())

	b.write("data", noise())
	w.damage()
	_, err = b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Corrupt)
	assert.Empty(t, w.list())
}

func TestTheLastGoodCopyIsSavedBeforeItIsReplaced(t *testing.T) {
	t.Parallel()
	w, data := newWorld(t, nil), noise()
	b := w.box("default", nil)
	b.write("data", data)
	w.damage()
	b.restore(b.restore(workspace.NameBase).Undo)
	assert.Equal(t, tree.Sum([]byte(data)), tree.Sum([]byte(b.get("data"))))
}

// A liar is a guest whose answers to a scan are scripted.
type liar struct {
	tree func(path string) []byte
	file func() (tree.Entry, io.Reader)
}

func (l liar) scan(_ context.Context, _ wire.ScanRequest, stream *wire.Stream) error {
	err, items := stream.Send(wire.ScanResult{Root: tree.Sum([]byte("claimed"))}), wire.ItemWriter{Stream: stream}
	for err == nil {
		var fetch wire.Fetch
		err = stream.Recv(&fetch)
		for _, path := range fetch.Trees {
			err = errors.Join(err, items.Send(folder.Op{}, bytes.NewReader(l.tree(path))))
		}
		for range fetch.Files {
			e, content := l.file()
			err = errors.Join(err, items.Send(folder.Op{New: e}, content))
		}
	}
	return err
}

func TestALyingGuest(t *testing.T) {
	t.Parallel()
	file := tree.Entry{Name: "file", Kind: tree.File, Mode: 0o644, Size: 1 << 40, Hash: tree.Sum([]byte("wrong"))}
	dir := func(name string) tree.Entry {
		return tree.Entry{Name: name, Kind: tree.Dir, Hash: tree.Sum([]byte(name))}
	}
	always := func(entries ...tree.Entry) func(string) []byte {
		return func(string) []byte { return tree.Tree(entries).Encode() }
	}
	gives := func(size int64, content io.Reader) func() (tree.Entry, io.Reader) {
		return func() (tree.Entry, io.Reader) { return tree.Entry{Kind: tree.File, Mode: 0o644, Size: size}, content }
	}
	for name, lie := range map[string]liar{
		"a name that climbs":    {tree: always(dir(".."))},
		"a name with a slash":   {tree: always(dir("a/../../b"))},
		"a link and its folder": {tree: always(tree.Entry{Name: "a", Kind: tree.Link, Target: "/"}, dir("a"))},
		"endless depth":         {tree: always(dir("a"))},
		"endless breadth":       {tree: always(dir("a"), dir("b"))},
		"a huge file":           {tree: always(file), file: gives(1<<40, rand.Reader)},
		"an endless file":       {tree: always(file), file: gives(10, rand.Reader)},
		"a wrong hash and size": {tree: always(file), file: func() (tree.Entry, io.Reader) { return gives(100, strings.NewReader("true"))() }},
	} {
		w := newWorld(t, nil)
		w.rules = folder.Rules{MaxFiles: 2000, MaxSize: 1 << 20}
		b := w.box("default", nil)
		head := b.write().Head

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		var (
			mux     wire.Mux
			serving sync.WaitGroup
			err     error
		)
		wire.FolderScan.Handle(&mux, lie.scan)
		host, guest := net.Pipe()
		serving.Go(func() { _ = mux.Serve(ctx, guest) })
		b.session, err = wire.Connect(ctx, host)
		require.NoError(t, err)
		b.reopen(w.history("default"))
		_, err = b.Record(ctx, workspace.Cause{})
		require.NoError(t, ctx.Err(), name)
		cancel()
		serving.Wait()

		history, errHistory := b.Recent(t.Context(), 1)
		require.NoError(t, errHistory)
		if name != "a wrong hash and size" {
			require.Error(t, err, name)
			assert.Equal(t, head, history[0].ID, name)
			continue
		}
		stored, err := tree.Lookup(t.Context(), w.checkpoints, history[0].Root, "file")
		require.NoError(t, err)
		assert.Equal(t, tree.Sum([]byte("true")), stored.Hash)
		assert.Equal(t, int64(4), stored.Size)
	}
}
