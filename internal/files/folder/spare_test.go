package folder

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
)

func TestAFillFromASpareEqualsItsDonor(t *testing.T) {
	for seed := range uint64(25) {
		dir, s, random := foldertest.Temp(t), newShelf(), rand.New(rand.NewPCG(seed, 0))
		x, work, cache := NewOwnIndex(dir), filepath.Join(dir, "work"), filepath.Join(dir, "sub/cache")
		foldertest.Put(t, work, "a", "a")
		foldertest.Put(t, cache, "a", "a")
		stirAndScan := func(changes int) FillOptions {
			foldertest.Stir(random, work, changes)
			foldertest.Stir(random, cache, changes)
			time.Sleep(tick)
			seen := s.scan(t, x, ScanOptions{Rules: Rules{Caches: []string{"/sub/cache/"}}})
			return FillOptions{Root: seen.Root, Objects: s, Caches: []string{"sub/cache"}, Donor: &Donor{Path: dir, Root: seen.Root, Since: seen.Since}}
		}
		spare := Spare(foldertest.Temp(t))
		require.NoError(t, spare.Make(t.Context(), stirAndScan(60)), "seed %d", seed)
		switch seed % 5 {
		case 0:
			foldertest.Stir(random, spare.tree(), 20)
		case 1:
			require.NoError(t, os.Truncate(spare.index(), 10))
		}

		options, usual, patched := stirAndScan(random.IntN(30)), foldertest.Temp(t), foldertest.Temp(t)
		_, err := Fill(t.Context(), usual, options)
		require.NoError(t, err, "seed %d", seed)
		options.Spare = spare
		index, err := Fill(t.Context(), patched, options)
		require.NoError(t, err, "seed %d", seed)
		require.Equal(t, foldertest.List(t, usual, true), foldertest.List(t, patched, true), "seed %d", seed)
		require.Equal(t, foldertest.List(t, work, true), foldertest.List(t, filepath.Join(patched, "work"), true), "seed %d", seed)
		require.Equal(t, options.Root, s.scan(t, index, ScanOptions{Rules: x.rules}).Root, "seed %d", seed)
	}
}

func TestASpareHasNoCacheFileThatIsOpenForWriting(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells of writers")
	}
	dir, spare := t.TempDir(), Spare(t.TempDir())
	foldertest.Put(t, dir, "cache/closed", "a")
	writer, err := os.Create(filepath.Join(dir, "cache/open"))
	require.NoError(t, err)
	defer writer.Close()
	time.Sleep(2 * tick)
	s := newShelf()
	seen := s.scan(t, NewIndex(t.TempDir()), ScanOptions{})
	require.NoError(t, spare.Make(t.Context(), FillOptions{Root: seen.Root, Objects: s, Caches: []string{"cache"}, Donor: &Donor{Path: dir}}))
	copies, err := os.ReadDir(filepath.Join(string(spare), "caches"))
	require.NoError(t, err)
	require.Len(t, copies, 1)
}
