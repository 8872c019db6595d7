package folder

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// shelf keeps what scans read, and counts it.
type shelf struct {
	mu           sync.Mutex
	blobs        map[tree.Hash][]byte
	trees        map[tree.Hash]tree.Tree
	read, opened int
}

func newShelf() *shelf {
	return &shelf{blobs: map[tree.Hash][]byte{}, trees: map[tree.Hash]tree.Tree{}}
}

func (s *shelf) PutBytes(_ context.Context, data []byte) (tree.Hash, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.read++
	s.blobs[tree.Sum(data)] = bytes.Clone(data)
	return tree.Sum(data), nil
}

func (s *shelf) put(ctx context.Context, r io.Reader, _ int64) (tree.Hash, int64, error) {
	data, err := io.ReadAll(r)
	hash, _ := s.PutBytes(ctx, data)
	return hash, int64(len(data)), err
}

func (s *shelf) OpenBlob(_ context.Context, hash tree.Hash) (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened++
	return io.NopCloser(bytes.NewReader(s.blobs[hash])), nil
}

func (s *shelf) Tree(_ context.Context, hash tree.Hash) (tree.Tree, error) { return s.trees[hash], nil }

func (s *shelf) scan(t *testing.T, x *Index, options ScanOptions) *Snapshot {
	t.Helper()
	options.Blobs, s.read = s.put, 0
	snapshot, err := x.Scan(t.Context(), options)
	require.NoError(t, err)
	var keep func(n *node)
	keep = func(n *node) {
		s.trees[n.hash] = n.entries
		for _, slot := range n.slots {
			if slot.dir != nil {
				keep(slot.dir)
			}
		}
	}
	keep(snapshot.root)
	return snapshot
}

func (s *shelf) paths(t *testing.T, root tree.Hash) (paths []string) {
	t.Helper()
	require.NoError(t, tree.Walk(t.Context(), s, root, func(path string, _ tree.Entry) error {
		paths = append(paths, path)
		return nil
	}))
	return paths
}

// later makes an index believe that every change is long past.
func later(x *Index) *Index {
	x.now = func() int64 { return time.Now().Add(time.Hour).UnixNano() }
	return x
}

func TestScanReadsOnlyWhatChanged(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	foldertest.Put(t, dir, "a/one", "1")
	foldertest.Put(t, dir, "two", strings.Repeat("2", 3*bufferSize))
	x := later(NewIndex(dir))
	first := s.scan(t, x, ScanOptions{})
	assert.Equal(t, 2, s.read)
	assert.Equal(t, first.Root, s.scan(t, x, ScanOptions{}).Root)
	assert.Zero(t, s.read)

	unstored, err := NewIndex(dir).Scan(t.Context(), ScanOptions{})
	require.NoError(t, err)
	assert.Equal(t, first.Root, unstored.Root, "hashing alone gives the same state")

	foldertest.Put(t, dir, "a/one", "11")
	second := s.scan(t, x, ScanOptions{})
	assert.NotEqual(t, first.Root, second.Root)
	assert.Equal(t, map[string][]byte{"": second.tree("").Encode(), "a": second.tree("a").Encode()}, second.Changed(1000))
	assert.Empty(t, second.Changed(100))
	assert.Equal(t, 1, s.read)
}

func TestAFileAsNewAsTheScanIsReadAgain(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	foldertest.Put(t, dir, "file", "1")
	st, err := statAt(unix.AT_FDCWD, filepath.Join(dir, "file"))
	require.NoError(t, err)
	x, now := NewIndex(dir), stampOf(&st).ctime
	x.now = func() int64 { return now }
	for range 2 {
		s.scan(t, x, ScanOptions{})
		assert.Equal(t, 1, s.read)
	}
	now += int64(3 * time.Second)
	s.scan(t, x, ScanOptions{})
	s.scan(t, x, ScanOptions{})
	assert.Zero(t, s.read)

	whole := stamp{ctime: int64(100 * time.Second)}
	assert.False(t, whole.predates(int64(101*time.Second)), "a file system with whole seconds may round")
	assert.True(t, whole.predates(int64(103*time.Second)))
}

func TestRules(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	for _, path := range []string{"src/a", "data/big", "src/data/kept.log", ".gradle/x", "target/" + CacheTag, "target/out", CacheTag, TempPrefix + "1"} {
		foldertest.Put(t, dir, path, "x")
	}
	x := NewIndex(dir)
	snapshot := s.scan(t, x, ScanOptions{Rules: Rules{Exclude: []string{"/data/"}, Caches: []string{".gradle/"}}})
	assert.Equal(t, []string{CacheTag, "src", "src/a", "src/data", "src/data/kept.log"}, s.paths(t, snapshot.Root))
	assert.Equal(t, []Hidden{{".gradle", Cached}, {"target", Tagged}}, snapshot.Hidden())

	var exported []string
	require.NoError(t, x.Export(t.Context(), []string{"target", "absent"}, func(path string, _ tree.Entry, _ io.Reader) error {
		exported = append(exported, path)
		return nil
	}))
	assert.Equal(t, []string{"target", "target/" + CacheTag, "target/out"}, exported)

	require.NoError(t, os.Remove(filepath.Join(dir, "target", CacheTag)))
	assert.Subset(t, s.paths(t, s.scan(t, x, ScanOptions{}).Root), []string{"data/big", ".gradle/x", "target/out"})
}

func TestLimitsNameTheLargestFoldersAndReadNothing(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	for i := range 30 {
		foldertest.Put(t, dir, fmt.Sprintf("web/node_modules/%d", i), "")
	}
	foldertest.Put(t, dir, "small", "of no account")
	foldertest.Put(t, dir, "data/sparse", "")
	require.NoError(t, os.Truncate(filepath.Join(dir, "data/sparse"), 1<<40))
	for rules, want := range map[*Rules]string{{MaxFiles: 20}: "web/node_modules/", {MaxSize: 1 << 30}: "data/ (1 TiB)"} {
		_, err := NewIndex(dir).Scan(t.Context(), ScanOptions{Rules: *rules, Blobs: s.put})
		require.ErrorIs(t, err, errs.LimitExceeded)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "small")
	}
	assert.Zero(t, s.read)

	deep := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(deep, "top", strings.Repeat("d/", tree.MaxDepth)), 0o755))
	_, err := NewIndex(deep).Scan(t.Context(), ScanOptions{})
	require.ErrorIs(t, err, errs.LimitExceeded)
	assert.ErrorContains(t, err, `"top"`)
}

func TestEventsGiveTheSameStateAsAFullScan(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux proves that no event is missing")
	}
	dir := foldertest.Temp(t)
	for i := range watchFrom {
		foldertest.Put(t, dir, fmt.Sprintf("rest/%d", i), "")
	}
	x, random := NewOwnIndex(dir), rand.New(rand.NewPCG(1, 2))
	defer x.Close()
	same := func(what string) {
		t.Helper()
		watched, err := x.Scan(t.Context(), ScanOptions{Watch: true, Depth: Depth(random.IntN(20)/19) * Full})
		require.NoError(t, err)
		full, err := NewOwnIndex(dir).Scan(t.Context(), ScanOptions{})
		require.NoError(t, err)
		require.Equal(t, full.Root, watched.Root, what)
	}
	for round := range 120 {
		foldertest.Stir(random, dir, 1+random.IntN(12))
		same(fmt.Sprint("round ", round))
	}
	require.NotNil(t, x.tracking.tracker)

	// More events than the kernel queues, while nothing collects them.
	for i := range 20_000 {
		require.NoError(t, os.Chmod(filepath.Join(dir, "rest", fmt.Sprint(i%watchFrom)), os.FileMode(0o600+i%7)))
	}
	foldertest.Stir(random, dir, 20)
	same("a flood")

	first, second := filepath.Join(dir, "rest/0"), filepath.Join(dir, "second name")
	require.NoError(t, os.Link(first, second))
	require.NoError(t, os.WriteFile(second, []byte("through the other name"), 0o644))
	same("a hard link")
	require.NoError(t, os.WriteFile(second, []byte("and then gone"), 0o644))
	require.NoError(t, os.Remove(second))
	same("a hard link that was removed")
}

func TestAsAnOrdinaryUser(t *testing.T) {
	testenv.AsOrdinaryUser(t, "^(TestWhatHasNoPermissions|TestFillAndEditMatchAnIndependentWalk)$")
}

func TestWhatHasNoPermissions(t *testing.T) {
	if os.Geteuid() == 0 {
		t.Skip("root may read anything; TestAsAnOrdinaryUser runs this")
	}
	dir, s := foldertest.Temp(t), newShelf()
	foldertest.Put(t, dir, "open", "")
	foldertest.Put(t, dir, "locked/inner/file", "content")
	x := NewOwnIndex(dir)
	before, listed := s.scan(t, x, ScanOptions{}), foldertest.List(t, dir, false)
	for _, path := range []string{"open", "locked/inner/file", "locked/inner", "locked"} {
		require.NoError(t, os.Chmod(filepath.Join(dir, path), 0))
	}

	assert.ElementsMatch(t, []Hidden{{"locked", Unreadable}, {"open", Unreadable}}, s.scan(t, NewIndex(dir), ScanOptions{}).Hidden())

	locked := s.scan(t, x, ScanOptions{})
	file, err := tree.Lookup(t.Context(), s, locked.Root, "locked/inner/file")
	require.NoError(t, err)
	assert.Equal(t, tree.Sum([]byte("content")), file.Hash)
	assert.Equal(t, locked.Root, s.scan(t, x, ScanOptions{}).Root, "the modes were put back")

	require.NoError(t, s.edit(t, x, locked.Root, before.Root))
	assert.Equal(t, listed, foldertest.List(t, dir, false))
	require.NoError(t, s.edit(t, x, before.Root, locked.Root))
	assert.Equal(t, locked.Root, s.scan(t, x, ScanOptions{}).Root)
}

func TestASavedIndexSparesReading(t *testing.T) {
	dir, s, file := t.TempDir(), newShelf(), filepath.Join(t.TempDir(), IndexFile)
	foldertest.Put(t, dir, "a/b/c", "1")
	x := later(NewIndex(dir))
	want := s.scan(t, x, ScanOptions{}).Root
	require.NoError(t, x.Save(t.Context(), file))
	saved, err := os.ReadFile(file)
	require.NoError(t, err)

	flipped := bytes.Clone(saved)
	flipped[len(flipped)/2] ^= 1
	for reads, contents := range [][][]byte{{saved}, {flipped, saved[:len(saved)-1], nil}} {
		for _, content := range contents {
			require.NoError(t, os.WriteFile(file, content, 0o600))
			loaded := later(NewIndex(dir))
			loaded.Load(file)
			assert.Equal(t, want, s.scan(t, loaded, ScanOptions{}).Root)
			assert.Equal(t, reads, s.read)
		}
	}
}
