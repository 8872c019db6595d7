package folder

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
)

func TestACopySharesTheListingsOfItsDonor(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	foldertest.Put(t, dir, "sub/file", "content")
	seen := s.scan(t, later(NewIndex(dir)), ScanOptions{})
	donor, to := seen.Donor(seen.Root), t.TempDir()
	copied, err := Fill(t.Context(), to, FillOptions{Root: seen.Root, Objects: s, Donor: &donor})
	require.NoError(t, err)
	assert.Equal(t, "content", foldertest.Get(t, to, "sub/file"))
	assert.Same(t, &seen.tree("sub")[0], &copied.Last().tree("sub")[0])
}

func TestStartingToWatchCopiesNoListing(t *testing.T) {
	dir := t.TempDir()
	for i := range watchFrom {
		foldertest.Put(t, dir, fmt.Sprint("sub/", i), "")
	}
	x := later(NewOwnIndex(dir))
	defer x.Close()
	before, err := x.Scan(t.Context(), ScanOptions{})
	require.NoError(t, err)
	// Sealing would drop a copy again, so this looks at what is built.
	x.tracking.generation++
	a, st, err := x.open(toRead)
	require.NoError(t, err)
	defer a.close()
	s := &scanner{Index: x, access: a, ctx: t.Context(), since: x.now(), pool: newWorkerPool(1)}
	built, err := s.list(a.root, place{old: x.root, stamp: stampOf(&st)})
	require.NoError(t, err)
	require.NotSame(t, before.root.sub("sub"), built.sub("sub"))
	assert.Same(t, &before.tree("sub")[0], &built.sub("sub").entries[0])
}
