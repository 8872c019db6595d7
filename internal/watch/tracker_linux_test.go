package watch

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func tracking(tb testing.TB, dirs ...string) *Tracker {
	tracker, err := NewTracker(tb.TempDir())
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, tracker.Close()) })
	require.NoError(tb, tracker.Add(""))
	for _, dir := range dirs {
		require.NoError(tb, os.Mkdir(tracker.in(dir), 0o755))
	}
	collect(tb, tracker)
	for _, dir := range dirs {
		require.NoError(tb, tracker.Add(dir))
	}
	require.True(tb, tracker.EndAdding())
	return tracker
}

func (t *Tracker) in(path string) string { return filepath.Join(t.root, path) }

func collect(tb testing.TB, tracker *Tracker) Dirty {
	dirty, err := tracker.Collect()
	require.NoError(tb, err)
	return dirty
}

func TestCollect(t *testing.T) {
	tracker := tracking(t, "a", "a/b", "c")
	assert.Equal(t, Dirty{}, collect(t, tracker))

	require.NoError(t, os.WriteFile(tracker.in("a/b/f"), nil, 0o644))
	require.NoError(t, os.WriteFile(tracker.in("c/f"), nil, 0o644))
	require.NoError(t, os.Rename(tracker.in("a"), tracker.in("z")))
	assert.Equal(t, []Touch{{Path: "a", Replaced: true}, {Path: "c/f", Replaced: true, Closed: true}, {Path: "z", Replaced: true}}, collect(t, tracker).Paths)
	assert.Len(t, tracker.events.watcher.watches, 3, "the barrier, the root and c")

	require.NoError(t, os.WriteFile(tracker.in("c/f"), []byte("x"), 0o644))
	assert.Equal(t, []Touch{{Path: "c/f", Changed: true, Closed: true}}, collect(t, tracker).Paths)

	tracker.Drop("c")
	require.NoError(t, os.Remove(tracker.in("c/f")))
	assert.Equal(t, Dirty{}, collect(t, tracker))
}

func TestAddPassesOverWhatIsNoFolder(t *testing.T) {
	tracker := tracking(t)
	require.NoError(t, os.Symlink(t.TempDir(), tracker.in("link")))
	require.NoError(t, tracker.Add("link"))
	require.NoError(t, tracker.Add("missing"))
	assert.Len(t, tracker.folders, 1)
	assert.Error(t, tracker.Add(strings.Repeat("n", 300)))
}

func TestDoubtAsksForARescan(t *testing.T) {
	for name, cause := range map[string]func(*testing.T, *Tracker){
		"a move while adding": func(t *testing.T, tracker *Tracker) {
			require.NoError(t, tracker.Add("a"))
			require.NoError(t, os.Rename(tracker.in("a"), tracker.in("b")))
			assert.False(t, tracker.EndAdding())
		},
		"a new root": func(t *testing.T, tracker *Tracker) {
			require.NoError(t, os.Rename(tracker.root, tracker.root+"-old"))
			require.NoError(t, os.Mkdir(tracker.root, 0o755))
		},
		"an overflow": overflow,
	} {
		t.Run(name, func(t *testing.T) {
			tracker := tracking(t, "a")
			cause(t, tracker)
			assert.Equal(t, Dirty{Rescan: true}, collect(t, tracker))
			require.NoError(t, tracker.Add(""))
			require.NoError(t, os.WriteFile(tracker.in("later"), nil, 0o644))
			assert.Equal(t, Dirty{Paths: []Touch{{Path: "later", Replaced: true, Closed: true}}}, collect(t, tracker))
		})
	}
}

// overflow fills the kernel's queue while the reader is held up.
func overflow(t *testing.T, tracker *Tracker) {
	text, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	require.NoError(t, err)
	queue, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	tracker.events.mu.Lock()
	defer tracker.events.mu.Unlock()
	// The kernel merges an event with an equal one before it, so two files take turns.
	names := []string{tracker.in("x"), tracker.in("y")}
	for _, name := range names {
		require.NoError(t, os.WriteFile(name, nil, 0o644))
	}
	const alreadyRead = 4096
	for i := range queue + alreadyRead {
		require.NoError(t, os.Chmod(names[i%2], 0o644))
	}
}

func TestWatcherRecoversFromAnOverflow(t *testing.T) {
	w, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	defer w.Close()
	overflow(t, w.tracker)
	assert.Equal(t, Batch{Events: []Event{{Create, "x"}, {Create, "y"}}, Rescan: true}, w.Flush())
	assert.False(t, w.Polling())
}

func TestWatcherPollsWhenWatchesRunOut(t *testing.T) {
	root := t.TempDir()
	w, err := New(root, Options{})
	require.NoError(t, err)
	defer w.Close()
	w.tracker.limit = 2
	require.NoError(t, os.MkdirAll(root+"/a/b/c", 0o755))
	assert.Empty(t, w.Flush().Events)
	assert.True(t, w.Polling())
	require.NoError(t, os.WriteFile(root+"/a/b/c/f", nil, 0o644))
	assert.Equal(t, []Event{{Create, "a/b/c/f"}}, w.Flush().Events)
}

func BenchmarkCollectNothing(b *testing.B) {
	dirs := make([]string, 2000)
	for i := range dirs {
		dirs[i] = fmt.Sprint(i)
	}
	tracker := tracking(b, dirs...)
	for b.Loop() {
		collect(b, tracker)
	}
}

func BenchmarkAllowance(b *testing.B) {
	for b.Loop() {
		_, err := watchLimit(".")
		require.NoError(b, err)
	}
}
