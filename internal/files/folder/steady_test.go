package folder

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
)

// mapFile maps a file's first page, and keeps no descriptor.
func mapFile(t *testing.T, path string) []byte {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	page, err := unix.Mmap(int(file.Fd()), 0, 2, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	return page
}

func TestWritesThroughAMappingAreSeen(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shows what is mapped")
	}
	for _, parent := range []string{os.TempDir(), "/dev/shm"} {
		for _, own := range []bool{true, false} {
			for _, others := range []int{0, watchFrom} {
				t.Run(fmt.Sprintf("%s, own %t, %d more files", filepath.Base(parent), own, others), func(t *testing.T) {
					dir, err := os.MkdirTemp(parent, "mapped") //nolint:usetesting // The file system matters.
					require.NoError(t, err)
					defer os.RemoveAll(dir)
					for i := range others {
						foldertest.Put(t, dir, fmt.Sprint("rest/", i), "")
					}
					foldertest.Put(t, dir, "my data/db", "v0")
					x := later(NewIndex(dir))
					x.isWorkspace = own
					defer x.Close()
					followMapping(t, x, filepath.Join(dir, "my data/db"))
				})
			}
		}
	}
}

func followMapping(t *testing.T, x *Index, path string) {
	sees := func(want string, depth Depth) {
		t.Helper()
		snapshot, err := x.Scan(t.Context(), ScanOptions{Watch: true, Depth: depth, Processes: func() []int { return []int{os.Getpid()} }})
		require.NoError(t, err)
		assert.Equal(t, tree.Sum([]byte(want)), snapshot.tree("my data").Find("db").Hash, want)
	}
	sees("v0", Full)
	sees("v0", Full)
	// The clock must move on, as [later] claims.
	for st, _ := statAt(unix.AT_FDCWD, path); !stampOf(&st).predates(fileClock()); {
		runtime.Gosched()
	}

	page := mapFile(t, path)
	require.Equal(t, "v0", string(page)) // On a tmpfs, a write after a read moves no time.
	copy(page, "v1")
	require.NoError(t, unix.Munmap(page))
	sees("v1", Events)

	page = mapFile(t, path)
	copy(page, "v2")
	if x.isWorkspace {
		sees("v2", Events)
	} else {
		sees("v2", Full) // In the user's folder, only a full scan looks for new mappings.
	}
	copy(page, "v3")
	sees("v3", Events)
	copy(page, "v4")
	sees("v4", Full)
	x.Close() // No event tells of what follows.
	copy(page, "v5")
	require.NoError(t, unix.Munmap(page))
	sees("v5", Events)
}

func TestAMappedFileIsNotCopiedFromADonor(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shows what is mapped")
	}
	from, to, s := t.TempDir(), t.TempDir(), newShelf()
	foldertest.Put(t, from, "db", "v0")
	page := mapFile(t, filepath.Join(from, "db"))
	defer func() { assert.NoError(t, unix.Munmap(page)) }()
	copy(page, "v1")
	seen := s.scan(t, later(NewIndex(from)), ScanOptions{Depth: Full, Processes: func() []int { return []int{os.Getpid()} }})
	copy(page, "v2")
	_, err := Fill(t.Context(), to, FillOptions{Root: seen.Root, Objects: s, Donor: &Donor{Path: from, Root: seen.Root, Since: seen.Since, Held: seen.Held}})
	require.NoError(t, err)
	assert.Equal(t, "v1", foldertest.Get(t, to, "db"))
}

func TestASteadyScan(t *testing.T) {
	// scan has a writer change two files before each of the first passes.
	scan := func(t *testing.T, writes int, steady Steady) (dir string, _ *Snapshot) {
		dir = t.TempDir()
		version := 0
		snapshot, err := NewOwnIndex(dir).Scan(t.Context(), ScanOptions{Steady: &steady, Processes: func() []int {
			if version < writes {
				version++
				foldertest.Put(t, dir, "db", fmt.Sprint(version))
				foldertest.Put(t, dir, "logs/wal", fmt.Sprint(version))
			}
			return nil
		}})
		require.NoError(t, err)
		return dir, snapshot
	}
	t.Run("reads again what changed", func(t *testing.T) {
		_, snapshot := scan(t, 2, Steady{})
		assert.Empty(t, snapshot.Changing)
		assert.Equal(t, tree.Sum([]byte("2")), snapshot.tree("").Find("db").Hash)
	})
	t.Run("names what never holds still", func(t *testing.T) {
		_, snapshot := scan(t, 100, Steady{})
		assert.Equal(t, []string{"db", "logs/wal"}, snapshot.Changing)
	})
	t.Run("pauses nobody while nothing changes", func(t *testing.T) {
		scan(t, 1, Steady{Pause: func() func() {
			t.Error("paused")
			return func() {}
		}})
	})
	t.Run("keeps what it read during a pause", func(t *testing.T) {
		parent, resumed := t.TempDir(), false
		spool := NewSpool(parent)
		dir, snapshot := scan(t, 2, Steady{Spool: spool, Pause: func() func() { return func() { resumed = true } }})
		assert.True(t, resumed)
		foldertest.Put(t, dir, "db", "later")
		require.NoError(t, os.Remove(filepath.Join(dir, "logs/wal")))
		require.NoError(t, snapshot.Files(t.Context(), []string{"db", "logs/wal"}, func(path string, e tree.Entry, content io.Reader) error {
			require.True(t, e.Exists(), path)
			data, err := io.ReadAll(content)
			assert.Equal(t, "2", string(data), path)
			return err
		}))
		spool.Close()
		assert.Empty(t, foldertest.List(t, parent, false))
	})
}

func TestHolesAreReadAsZeros(t *testing.T) {
	const size = 5*bufferSize + 3
	for _, offsets := range [][]int64{nil, {0}, {size - 4}, {bufferSize - 2, 3 * bufferSize}} {
		file, err := os.Create(filepath.Join(t.TempDir(), "sparse"))
		require.NoError(t, err)
		require.NoError(t, file.Truncate(size))
		want := make([]byte, size)
		for _, offset := range offsets {
			copy(want[offset:], "data")
			_, err := file.WriteAt([]byte("data"), offset)
			require.NoError(t, err)
		}
		got, err := io.ReadAll(&source{fd: int(file.Fd()), left: size + 100, sparse: true})
		require.NoError(t, err)
		assert.True(t, bytes.Equal(want, got), "data at %v", offsets)
		require.NoError(t, file.Close())
	}
}
