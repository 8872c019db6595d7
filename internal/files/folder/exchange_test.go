package folder

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A race is a careful edit of the file "f", ready to commit. The test closes it.
type race struct {
	*Editor
	t   *testing.T
	dir string
}

// newRace takes "f" from one content to another, where "" is no file.
func newRace(t *testing.T, before, after string) *race {
	t.Helper()
	r, s, wanted := &race{t: t, dir: t.TempDir()}, newShelf(), t.TempDir()
	for dir, content := range map[string]string{r.dir: before, wanted: after} {
		if content != "" {
			foldertest.Put(t, dir, "f", content)
		}
	}
	x := NewIndex(r.dir)
	from, to := s.scan(t, x, ScanOptions{}), s.scan(t, NewIndex(wanted), ScanOptions{})
	var err error
	r.Editor, err = x.Edit(t.Context())
	require.NoError(t, err)
	require.NoError(t, tree.Diff(t.Context(), s, from.Root, to.Root, func(d tree.Delta) error {
		return r.Add(Op{Path: d.Path, Old: d.Old, New: d.New}, bytes.NewReader(s.blobs[d.New.Hash]))
	}))
	return r
}

func (r *race) saveInPlace(content string) { foldertest.Put(r.t, r.dir, "f", content) }

func (r *race) saveByRename(content string) {
	foldertest.Put(r.t, r.dir, "f~", content)
	require.NoError(r.t, os.Rename(filepath.Join(r.dir, "f~"), filepath.Join(r.dir, "f")))
}

// meddle has before called ahead of each rename with flags, from 0. With plain, the file system knows no flags.
func (r *race) meddle(plain bool, before func(n int)) {
	n := 0
	r.rename = func(from, to location, flags uint) error {
		before(n)
		n++
		if plain {
			return unix.EINVAL
		}
		return renameWith(from, to, flags)
	}
}

func (r *race) contents() map[string]string {
	entries, err := os.ReadDir(r.dir)
	require.NoError(r.t, err)
	found := map[string]string{}
	for _, entry := range entries {
		found[entry.Name()] = foldertest.Get(r.t, r.dir, entry.Name())
	}
	return found
}

func TestASaveAfterTheLastLookIsKept(t *testing.T) {
	for _, plain := range []bool{false, true} {
		for _, before := range []string{"old", ""} {
			for how, save := range map[string]func(*race, string){"in place": (*race).saveInPlace, "by rename": (*race).saveByRename} {
				t.Run(fmt.Sprintf("plain %t, over %q, %s", plain, before, how), func(t *testing.T) {
					r := newRace(t, before, "new")
					r.meddle(plain, func(n int) {
						if n == 0 {
							save(r, "own")
						}
					})
					err := r.Commit()
					r.Close()
					require.ErrorIs(t, err, errs.Conflict)
					require.ErrorAs(t, err, new(*ChangedError))
					assert.Equal(t, map[string]string{"f": "own"}, r.contents())
				})
			}
		}
	}
}

func TestAnEditNeedsNoExchange(t *testing.T) {
	for _, before := range []string{"old", ""} {
		r := newRace(t, before, "new")
		r.meddle(true, func(int) {})
		require.NoError(t, r.Commit())
		r.Close()
		assert.Equal(t, map[string]string{"f": "new"}, r.contents())
	}
}

func TestTwoSavesAreBothKept(t *testing.T) {
	for _, plain := range []bool{false, true} {
		for _, second := range []int{1, 2} {
			r := newRace(t, "old", "new")
			r.meddle(plain, func(n int) {
				switch n {
				case 0:
					r.saveByRename("first")
				case second:
					r.saveByRename("second")
				}
			})
			err := r.Commit()
			r.Close()
			require.ErrorIs(t, err, errs.Conflict)
			found := r.contents()
			assert.Equal(t, "second", found["f"])
			assert.ElementsMatch(t, []string{"first", "second"}, slices.Collect(maps.Values(found)))
			for name := range found {
				assert.ErrorContains(t, err, name)
			}
		}
	}
}

func TestASaveThatIsUnderWayIsKept(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells that a file is open for writing")
	}
	for _, after := range []string{"new", ""} {
		r := newRace(t, "old", after)
		file, err := os.OpenFile(filepath.Join(r.dir, "f"), os.O_WRONLY|os.O_APPEND, 0)
		require.NoError(t, err)
		done := make(chan error, 1)
		go func() { done <- r.Commit() }()
		for len(done) == 0 {
			if content, _ := os.ReadFile(filepath.Join(r.dir, "f")); string(content) != "old" {
				break
			}
			runtime.Gosched()
		}
		_, err = file.WriteString(" and more")
		require.NoError(t, errors.Join(err, file.Close()))
		require.ErrorIs(t, <-done, errs.Conflict)
		r.Close()
		assert.Equal(t, map[string]string{"f": "old and more"}, r.contents())
	}
}

func TestASweepGivesBackWhatAKilledEditMovedOut(t *testing.T) {
	for saved, want := range map[string]string{"own": "own", "old": "new"} {
		r := newRace(t, "old", "new")
		r.rename = func(from, to location, flags uint) error {
			r.saveInPlace(saved)
			require.NoError(t, renameWith(from, to, flags))
			panic("killed")
		}
		require.Panics(t, func() { _ = r.Commit() })
		require.NoError(t, NewIndex(r.dir).Sweep(t.Context()))
		assert.Equal(t, map[string]string{"f": want}, r.contents())
		r.Close()
	}
}
