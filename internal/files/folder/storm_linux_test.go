package folder

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// A storm changes a watched folder in all the ways that cause no event there.
type storm struct {
	*rand.Rand
	t            *testing.T
	dir, outside string
	index        *Index
	pids         []int
	serial       int

	links []string // further names of files
	open  []*os.File
	pages [][]byte
}

const stormFiles = 8

func newStorm(t *testing.T, parent string, seed uint64) *storm {
	top, err := os.MkdirTemp(parent, "storm") //nolint:usetesting // The file system matters.
	require.NoError(t, err)
	s := &storm{Rand: rand.New(rand.NewPCG(seed, 2)), t: t, dir: top + "/work", outside: top, pids: []int{os.Getpid()}}
	for i := range watchFrom {
		foldertest.Put(t, s.dir, fmt.Sprint("rest/", i), "0000")
	}
	for _, path := range []string{"links/a", "excluded/a", "stirred/first"} {
		foldertest.Put(t, s.dir, path, "")
	}
	s.index = NewOwnIndex(s.dir)
	t.Cleanup(func() {
		s.index.Close()
		for len(s.open)+len(s.pages) > 0 {
			s.release()
		}
		assert.NoError(t, os.RemoveAll(top))
	})
	s.scan(Events)
	s.scan(Events)
	require.NotNil(t, s.index.tracking.tracker)
	return s
}

func (s *storm) rules() Rules { return Rules{Exclude: []string{"/excluded/"}} }

func (s *storm) scan(depth Depth) *Snapshot {
	snapshot, err := s.index.Scan(s.t.Context(), ScanOptions{Rules: s.rules(), Watch: true, Depth: depth, Processes: func() []int { return s.pids }})
	require.NoError(s.t, err)
	return snapshot
}

// check holds a scan equal to a full read.
func (s *storm) check(what string) {
	s.t.Helper()
	watched := s.scan(Events)
	full, err := NewOwnIndex(s.dir).Scan(s.t.Context(), ScanOptions{Rules: s.rules()})
	require.NoError(s.t, err)
	require.Empty(s.t, differing(nil, "", full.root, watched.root), what)
	s.sameFolders(what, "", full.root, watched.root)
	require.Equal(s.t, full.Root, watched.Root, what)
	require.Equal(s.t, full.Hidden(), watched.Hidden(), what)
}

// sameFolders names the deepest folder whose entry differs, which a hash does not.
func (s *storm) sameFolders(what, path string, want, got *node) {
	s.t.Helper()
	for a, b := range tree.Pairs(want.entries, got.entries) {
		below := tree.Join(path, max(a.Name, b.Name))
		if a.Kind == tree.Dir && b.Kind == tree.Dir {
			s.sameFolders(what, below, want.sub(a.Name), got.sub(b.Name))
		}
		require.Equal(s.t, a, b, "%s: %q", what, below)
	}
}

// text returns content of the same length that no file had before.
func (s *storm) text() []byte {
	s.serial++
	return fmt.Appendf(nil, "%04d", s.serial%10000)
}

func (s *storm) file() string { return fmt.Sprint(s.dir, "/rest/", s.IntN(stormFiles)) }

func (s *storm) anyName() string {
	if len(s.links) > 0 && s.IntN(2) == 0 {
		return s.links[s.IntN(len(s.links))]
	}
	return s.file()
}

func (s *storm) openFile(path string) *os.File {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(s.t, err)
	return file
}

func (s *storm) mapOpen(file *os.File) []byte {
	page, err := unix.Mmap(int(file.Fd()), 0, 4, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(s.t, err)
	require.NotZero(s.t, page[0]) // On a tmpfs, a write after a read moves no time.
	return page
}

func (s *storm) write(path string) {
	file := s.openFile(path)
	_, err := file.Write(s.text())
	require.NoError(s.t, err)
	require.NoError(s.t, file.Close())
}

func (s *storm) release() {
	if len(s.open) > 0 && (len(s.pages) == 0 || s.IntN(2) == 0) {
		require.NoError(s.t, s.open[0].Close())
		s.open = s.open[1:]
	} else if len(s.pages) > 0 {
		copy(s.pages[0], s.text())
		require.NoError(s.t, unix.Munmap(s.pages[0]))
		s.pages = s.pages[1:]
	}
}

// link gives a file another name in one of the folders.
func (s *storm) link(folders []string) string {
	s.serial++
	name := fmt.Sprint(folders[s.IntN(len(folders))], "/link", s.serial)
	require.NoError(s.t, os.Link(s.file(), name))
	return name
}

func (s *storm) blow(linkFolders []string) {
	step := s.IntN(16)
	if linkFolders == nil {
		step = 4 + s.IntN(12)
	}
	switch step {
	case 0:
		s.links = append(s.links, s.link(linkFolders))
	case 1:
		name := s.link(linkFolders)
		s.write(name)
		require.NoError(s.t, os.Remove(name))
	case 2, 3:
		if len(s.links) > 0 {
			require.NoError(s.t, os.Remove(s.links[0]))
			s.links = s.links[1:]
		}
	case 4:
		s.write(s.anyName())
	case 5:
		require.NoError(s.t, os.Chmod(s.anyName(), os.FileMode(0o600+s.IntN(8))))
	case 6:
		s.open = append(s.open, s.openFile(s.anyName()))
	case 7:
		file := s.openFile(s.anyName())
		s.pages = append(s.pages, s.mapOpen(file))
		require.NoError(s.t, file.Close())
	case 8, 9:
		if len(s.pages) > 0 {
			copy(s.pages[s.IntN(len(s.pages))], s.text())
		}
	case 10: // A mapping that comes and goes, while its descriptor stays open.
		if len(s.open) > 0 {
			page := s.mapOpen(s.open[s.IntN(len(s.open))])
			copy(page, s.text())
			require.NoError(s.t, unix.Munmap(page))
		}
	case 11, 12, 13:
		s.release()
	case 14:
		require.NoError(s.t, os.WriteFile(s.dir+"/saved", s.text(), 0o644))
		require.NoError(s.t, os.Rename(s.dir+"/saved", s.file()))
	case 15:
		foldertest.Stir(s.Rand, s.dir+"/stirred", 3)
	}
}

// tick waits for the clock of files to move on, so that the next scan trusts the stamps that it reads. Otherwise reading
// recent files again would make up for a missing event.
func (s *storm) tick() {
	var now unix.Timespec
	require.NoError(s.t, unix.ClockGettime(unix.CLOCK_REALTIME, &now))
	for fileClock() <= now.Nano() {
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 1e6}, nil)
	}
}

func TestAStormOfLinksMappingsAndWriters(t *testing.T) {
	testenv.Slow(t)
	for seed, c := range []struct {
		name, parent string
		noFanotify   bool
		linking      bool // links cause many full scans, which would hide other faults
	}{
		{"events", os.TempDir(), false, true},
		{"events with no hard links", os.TempDir(), false, false},
		{"events on a tmpfs", "/dev/shm", false, true},
		{"events without fanotify", os.TempDir(), true, true},
		{"events on a tmpfs without fanotify", "/dev/shm", true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newStorm(t, c.parent, uint64(seed))
			if c.noFanotify {
				s.index.tracking.closeLinks()
			} else if s.index.tracking.links == nil {
				t.Skip("this system does not offer fanotify")
			}
			var linkFolders []string
			if c.linking {
				linkFolders = []string{s.outside, s.dir + "/links", s.dir + "/excluded"}
			}
			for round := range 60 {
				if round%4 == 0 {
					s.scanBesideAWriter()
				}
				for range 1 + s.IntN(3) {
					s.blow(linkFolders)
				}
				s.tick()
				s.check(fmt.Sprint("round ", round))
			}
		})
	}
}

// scanBesideAWriter scans while files change. Nothing is known of those scans, but they must not spoil the next.
func (s *storm) scanBesideAWriter() {
	done, random := make(chan struct{}), rand.New(rand.NewPCG(s.Uint64(), 2))
	go func() {
		defer close(done)
		foldertest.Stir(random, s.dir+"/stirred", 20)
	}()
	s.scan(Events)
	s.scan(Events)
	<-done
}

// A meddler acts when a scan enters its first subfolder. The scan asks for Err in each folder, after it has looked at that
// folder's entry and before it watches it.
type meddler struct {
	context.Context

	asked atomic.Int64
	act   func()
}

func (m *meddler) Err() error {
	if m.asked.Add(1) == 2 {
		m.act()
	}
	return m.Context.Err()
}

func TestAFolderThatChangesJustBeforeItIsWatched(t *testing.T) {
	s := newStorm(t, os.TempDir(), 0)
	require.NoError(t, os.Mkdir(s.dir+"/a", 0o755))
	s.tick()
	ctx := &meddler{Context: t.Context(), act: func() { assert.NoError(t, os.WriteFile(s.dir+"/a/new", nil, 0o644)) }}
	_, err := s.index.Scan(ctx, ScanOptions{Rules: s.rules(), Watch: true})
	require.NoError(t, err)
	require.FileExists(t, s.dir+"/a/new")
	s.check("a file that was made with no event")
}

func TestLinksAreFollowedWithoutFanotify(t *testing.T) {
	s := newStorm(t, os.TempDir(), 0)
	s.index.tracking.closeLinks()
	s.tick()
	s.scan(Full)
	outside := s.link([]string{s.outside})
	s.write(outside)
	s.tick()
	s.check("a write through a new link outside")
	s.write(outside)
	s.check("a write through a link that is known")

	inside := filepath.Join(s.dir, "links/brief")
	require.NoError(t, os.Link(s.dir+"/rest/100", inside))
	s.write(inside)
	require.NoError(t, os.Remove(inside))
	s.tick()
	s.check("a link that came and went")

	excluded := filepath.Join(s.dir, "excluded/brief")
	require.NoError(t, os.Link(s.dir+"/rest/101", excluded))
	s.write(excluded)
	require.NoError(t, os.Remove(excluded))
	s.check("a link that came and went in a folder that is not watched")
}

func TestFanotifyIsUsedOnceItCanBeHad(t *testing.T) {
	s := newStorm(t, os.TempDir(), 0)
	if s.index.tracking.links == nil {
		t.Skip("this system does not offer fanotify")
	}
	s.index.tracking.closeLinks()
	s.index.tracking.refused = true
	s.tick()
	s.scan(Events)
	require.True(t, s.index.tracking.seesNewLinks())
	s.write(s.link([]string{s.outside}))
	s.check("a write through a new link outside")
}

func TestAFileThatStaysOpenIsLookedAt(t *testing.T) {
	s := newStorm(t, os.TempDir(), 0)
	file := s.openFile(s.dir + "/rest/0")
	defer file.Close()
	s.tick()
	page := s.mapOpen(file)
	copy(page, s.text())
	require.NoError(t, unix.Munmap(page))
	s.check("a mapping that came and went")
}

func TestEventsSpareTheOtherFiles(t *testing.T) {
	s := newStorm(t, os.TempDir(), 0)
	if s.index.tracking.links == nil {
		t.Skip("this system does not offer fanotify")
	}
	log := s.openFile(s.dir + "/rest/0")
	defer log.Close()
	// A scan that looked at this file would mend its entry.
	n, i := s.index.root.find("rest/100")
	n.entries[i].Size = 99
	for what, change := range map[string]func() error{
		"a write":  func() error { _, err := log.Write(s.text()); return err },
		"a chmod":  func() error { return os.Chmod(s.dir+"/rest/1", 0o600) },
		"a delete": func() error { return os.Remove(s.dir + "/rest/2") },
		"a rename": func() error { return os.Rename(s.dir+"/rest/3", s.dir+"/rest/4") },
	} {
		before := s.index.root.hash
		require.NoError(t, change())
		snapshot := s.scan(Events)
		assert.NotEqual(t, before, snapshot.Root, what)
		assert.EqualValues(t, 99, snapshot.tree("rest").Find("100").Size, what)
	}
}

const hiddenWriterVariable = "FOLDER_TEST_HIDDEN_WRITER"

func TestAProcessThatHidesItsMappings(t *testing.T) {
	if path := os.Getenv(hiddenWriterVariable); path != "" {
		require.NoError(t, unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
		page := mapFile(t, path)
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			copy(page, lines.Text())
			fmt.Println("written")
		}
		return
	}
	if os.Geteuid() == 0 { // Root may look into any process.
		testenv.AsOrdinaryUser(t, "^TestAProcessThatHidesItsMappings$")
		return
	}
	s := newStorm(t, os.TempDir(), 0)
	writer := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^TestAProcessThatHidesItsMappings$")
	writer.Env = append(os.Environ(), hiddenWriterVariable+"="+s.dir+"/rest/0")
	input, err := writer.StdinPipe()
	require.NoError(t, err)
	output, err := writer.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, writer.Start())
	s.pids = []int{writer.Process.Pid}
	for _, text := range []string{"v1", "v2", "v3"} {
		fmt.Fprintln(input, text)
		_, err := io.ReadFull(output, make([]byte, len("written\n")))
		require.NoError(t, err)
		s.tick()
		s.check(text)
		require.True(t, s.index.held.Hidden)
		assert.Len(t, s.scan(Events).Held, 1, "a copy must not be made from that file")
	}
	require.NoError(t, input.Close())
	require.NoError(t, writer.Wait())
}

func TestACheckedEditKeepsWhatNoScanSaw(t *testing.T) {
	dir, s := t.TempDir(), newShelf()
	foldertest.Put(t, dir, "file", "saved")
	x := later(NewOwnIndex(dir))
	scanned := s.scan(t, x, ScanOptions{}).tree("").Find("file")
	foldertest.Put(t, dir, "new", "not saved")
	require.NoError(t, os.Rename(dir+"/new", dir+"/file"))
	for _, old := range []tree.Entry{scanned, {}} {
		editor, err := x.Edit(t.Context())
		require.NoError(t, err)
		editor.Checked = true
		require.NoError(t, editor.Add(Op{Path: "file", Old: old, New: tree.Entry{Kind: tree.File, Mode: 0o644}}, strings.NewReader("")))
		require.ErrorIs(t, editor.Commit(), errs.Conflict)
		editor.Close()
		assert.Equal(t, "not saved", foldertest.Get(t, dir, "file"))
	}
}
