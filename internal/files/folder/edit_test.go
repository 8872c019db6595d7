package folder

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

func (s *shelf) edit(t *testing.T, x *Index, from, to tree.Hash) error {
	t.Helper()
	editor, err := x.Edit(t.Context())
	require.NoError(t, err)
	defer editor.Close()
	require.NoError(t, tree.Diff(t.Context(), s, from, to, func(d tree.Delta) error {
		return editor.Add(Op{Path: d.Path, Old: d.Old, New: d.New}, bytes.NewReader(s.blobs[d.New.Hash]))
	}))
	return editor.Commit()
}

func TestFillAndEditMatchAnIndependentWalk(t *testing.T) {
	for seed := range uint64(25) {
		dir, s, random := foldertest.Temp(t), newShelf(), rand.New(rand.NewPCG(seed, 0))
		x := NewOwnIndex(dir)
		foldertest.Stir(random, dir, 60)
		saved, want := s.scan(t, x, ScanOptions{}), foldertest.List(t, dir, true)
		donor := &Donor{Path: dir, Root: saved.Root, Since: saved.Since}
		foldertest.Stir(random, dir, random.IntN(40))

		copied := foldertest.Temp(t)
		index, err := Fill(t.Context(), copied, FillOptions{Root: saved.Root, Objects: s, Donor: donor})
		require.NoError(t, err, "seed %d", seed)
		require.Equal(t, want, foldertest.List(t, copied, true), "seed %d", seed)
		require.Equal(t, saved.Root, s.scan(t, index, ScanOptions{}).Root, "seed %d", seed)

		require.NoError(t, s.edit(t, x, s.scan(t, x, ScanOptions{}).Root, saved.Root), "seed %d", seed)
		require.Equal(t, foldertest.List(t, copied, false), foldertest.List(t, dir, false), "seed %d", seed)
	}
}

func TestAFirstCopyLeavesAnIndex(t *testing.T) {
	for seed := range uint64(10) {
		dir, copied, s := foldertest.Temp(t), foldertest.Temp(t), newShelf()
		foldertest.Stir(rand.New(rand.NewPCG(seed, 0)), dir, 60)
		foldertest.Put(t, dir, "in the image", "ours")
		foldertest.Put(t, copied, "in the image", "theirs")
		saved, x := s.scan(t, NewOwnIndex(dir), ScanOptions{}), later(NewOwnIndex(copied))
		editor, err := x.Edit(t.Context())
		require.NoError(t, err)
		editor.FirstCopy()
		require.NoError(t, tree.Diff(t.Context(), s, tree.Empty, saved.Root, func(d tree.Delta) error {
			return editor.Add(Op{Path: d.Path, New: d.New}, bytes.NewReader(s.blobs[d.New.Hash]))
		}))
		require.NoError(t, editor.Commit())
		editor.Close()

		var read atomic.Int64
		found, err := x.Scan(t.Context(), ScanOptions{Blobs: func(_ context.Context, r io.Reader, _ int64) (tree.Hash, int64, error) {
			read.Add(1)
			content, err := io.ReadAll(r)
			return tree.Sum(content), int64(len(content)), err
		}})
		require.NoError(t, err)
		assert.Equal(t, saved.Root, found.Root, "seed %d", seed)
		assert.EqualValues(t, 1, read.Load(), "seed %d", seed)
		assert.Equal(t, foldertest.List(t, dir, true), foldertest.List(t, copied, true), "seed %d", seed)
	}
}

func TestFillCopiesFromTheDonorAndKeepsHoles(t *testing.T) {
	dir, s, copied := t.TempDir(), newShelf(), t.TempDir()
	foldertest.Put(t, dir, "sub/file", "content")
	foldertest.Put(t, dir, "sparse", "start")
	require.NoError(t, os.Truncate(filepath.Join(dir, "sparse"), 16<<20))
	saved := s.scan(t, later(NewIndex(dir)), ScanOptions{})
	_, err := Fill(t.Context(), copied, FillOptions{Root: saved.Root, Objects: s, Donor: &Donor{Path: dir, Root: saved.Root, Since: saved.Since}})
	require.NoError(t, err)
	assert.Zero(t, s.opened)
	assert.Equal(t, foldertest.List(t, dir, true), foldertest.List(t, copied, true))
	var st syscall.Stat_t
	require.NoError(t, syscall.Stat(filepath.Join(copied, "sparse"), &st))
	assert.Less(t, st.Blocks*512, int64(1<<20))
}

func TestAnEditThatCannotBeStagedChangesNothing(t *testing.T) {
	dir := t.TempDir()
	foldertest.Put(t, dir, "a", "old")
	before := foldertest.List(t, dir, false)
	editor, err := NewOwnIndex(dir).Edit(t.Context())
	require.NoError(t, err)
	file := tree.Entry{Kind: tree.File, Mode: 0o644}
	require.NoError(t, editor.Add(Op{Path: "a", New: file}, strings.NewReader("new")))
	require.ErrorIs(t, editor.Add(Op{Path: "b", New: file}, iotest.ErrReader(io.ErrUnexpectedEOF)), io.ErrUnexpectedEOF)
	require.ErrorIs(t, editor.Add(Op{Path: "../out", New: file}, strings.NewReader("")), errs.InvalidArgument)
	editor.Close()
	assert.Equal(t, before, foldertest.List(t, dir, false))

	foldertest.Put(t, dir, stagingPrefix+"dead/0", "left over")
	require.NoError(t, NewIndex(dir).Sweep(t.Context()))
	assert.Equal(t, before, foldertest.List(t, dir, false))
}

func TestAUsersFolderIsLookedAtAgain(t *testing.T) {
	outside := t.TempDir()
	for name, meddle := range map[string]func(dir string){
		"edited":  func(dir string) { foldertest.Put(t, dir, "sub/changed", "the user's") },
		"created": func(dir string) { foldertest.Put(t, dir, "added", "the user's") },
		"removed": func(dir string) { require.NoError(t, os.Remove(filepath.Join(dir, "sub/changed"))) },
		"linked": func(dir string) {
			require.NoError(t, os.Rename(filepath.Join(dir, "sub/changed"), filepath.Join(outside, "changed")))
			require.NoError(t, errors.Join(os.Remove(filepath.Join(dir, "sub")), os.Symlink(outside, filepath.Join(dir, "sub"))))
		},
	} {
		dir, wanted, s := t.TempDir(), t.TempDir(), newShelf()
		foldertest.Put(t, dir, "sub/changed", "old")
		foldertest.Put(t, wanted, "sub/changed", "new")
		foldertest.Put(t, wanted, "added", "new")
		x := NewIndex(dir)
		from, to := s.scan(t, x, ScanOptions{}), s.scan(t, NewIndex(wanted), ScanOptions{})
		meddle(dir)
		before := foldertest.List(t, dir, false)
		err := s.edit(t, x, from.Root, to.Root)
		require.ErrorIs(t, err, errs.Conflict, name)
		assert.Equal(t, before, foldertest.List(t, dir, false), name)
	}
	assert.Equal(t, "old", foldertest.Get(t, outside, "changed"))
}

func TestAnEditLeavesWhatScansDoNotSee(t *testing.T) {
	dir, s, rules := t.TempDir(), newShelf(), Rules{Exclude: []string{"*.bin"}}
	x := NewOwnIndex(dir)
	foldertest.Put(t, dir, "thing", "a file")
	asFile := s.scan(t, x, ScanOptions{Rules: rules}).Root
	require.NoError(t, os.Remove(filepath.Join(dir, "thing")))
	foldertest.Put(t, dir, "thing/data.bin", "precious")
	asFolder := s.scan(t, x, ScanOptions{Rules: rules}).Root

	require.NoError(t, s.edit(t, x, asFolder, tree.Empty))
	require.ErrorIs(t, s.edit(t, x, asFolder, asFile), errs.Conflict)
	assert.Equal(t, "precious", foldertest.Get(t, dir, "thing/data.bin"))
}

func TestTouchGivesTheCurrentTime(t *testing.T) {
	dir, start := t.TempDir(), time.Now()
	editor, err := NewOwnIndex(dir).Edit(t.Context())
	require.NoError(t, err)
	defer editor.Close()
	for name, touch := range map[string]bool{"touched": true, "kept": false} {
		require.NoError(t, editor.Add(Op{Path: name, New: tree.Entry{Kind: tree.File, Mode: 0o644, MTime: 1e18}, Touch: touch}, strings.NewReader("")))
	}
	require.NoError(t, editor.Commit())
	touched, errTouched := os.Stat(filepath.Join(dir, "touched"))
	kept, errKept := os.Stat(filepath.Join(dir, "kept"))
	require.NoError(t, errors.Join(errTouched, errKept))
	assert.False(t, touched.ModTime().Before(start))
	assert.Equal(t, int64(1e18), kept.ModTime().UnixNano())
}
