package workspace_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/workspace"
)

// watchedBox returns a sandbox whose workspace and project are both large enough to be watched, and are.
func watchedBox(t *testing.T) (*world, *box) {
	files := map[string]string{"file": "1\n2\n3\n4\n5\n"}
	for i := range 200 {
		files[fmt.Sprint("rest/", i)] = "text"
	}
	w := newWorld(t, files)
	b := w.box("default", nil)
	for range 5 {
		b.prepare()
		b.write()
	}
	return w, b
}

// writeThroughMapping changes a file's first byte, and keeps it mapped so that there is no event.
func writeThroughMapping(t *testing.T, path string, first byte) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	page, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(page)) })
	page[0] = first
}

func TestApplyMergesAWriteOfTheUsersThatHadNoEvent(t *testing.T) {
	w, b := watchedBox(t)
	b.write("file", "1\n2\n3\n4\nagent\n")
	writeThroughMapping(t, filepath.Join(w.dir, "file"), 'U')
	b.apply()
	assert.Equal(t, "U\n2\n3\n4\nagent\n", w.get("file"))
}

func TestRestoreSavesAWriteThroughALinkOutside(t *testing.T) {
	_, b := watchedBox(t)
	outside := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Link(filepath.Join(b.dir, "rest/0"), outside))
	require.NoError(t, os.WriteFile(outside, []byte("work"), 0o644))
	restored := b.restore(workspace.NameBase)
	assert.Equal(t, "text", b.get("rest/0"))
	b.restore(restored.Undo)
	assert.Equal(t, "work", b.get("rest/0"))
}

// No command started this process, so the guest does not look at what it maps.
func TestRestoreSavesAWriteThatNoScanKnewOf(t *testing.T) {
	_, b := watchedBox(t)
	b.write("file", "agent\n")
	writeThroughMapping(t, filepath.Join(b.dir, "file"), 'A')
	restored := b.restore(workspace.NameBase)
	assert.Equal(t, "1\n2\n3\n4\n5\n", b.get("file"))
	b.restore(restored.Undo)
	assert.Equal(t, "Agent\n", b.get("file"))
}
