package folder

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/watch"
)

const (
	// watchFrom is the number of entries from which watching pays. A user has few inotify instances.
	watchFrom = 200
	// watchFor is how long after the last scan the instance is given back.
	watchFor = 5 * time.Minute
	// watchRetry is how long to go without after watching failed.
	watchRetry = time.Minute
)

// marks is a tree of the paths at which something happened.
type marks struct {
	below  map[string]*marks
	renew  bool // it was created, removed or renamed
	reread bool // its stamp proves nothing
}

func (m *marks) child(name string) *marks {
	if m == nil {
		return nil
	}
	return m.below[name]
}

// with adds a touch to a tree, which may be nil.
func (m *marks) with(touch watch.Touch) *marks {
	if m == nil {
		m = &marks{}
	}
	top := m
	if touch.Path != "" {
		for name := range strings.SplitSeq(touch.Path, "/") {
			if m.below == nil {
				m.below = map[string]*marks{}
			}
			if m.below[name] == nil {
				m.below[name] = &marks{}
			}
			m = m.below[name]
		}
	}
	m.renew, m.reread = m.renew || touch.Replaced, m.reread || touch.Closed
	return top
}

// tracking is the part of an index that follows events. Without a tracker every scan is full.
type tracking struct {
	tracker    *watch.Tracker
	generation int // rises whenever every watch is lost
	failed     atomic.Bool
	hardLinks  atomic.Bool // the folder has held a file with several names
	retry      time.Time
	idle       *time.Timer
}

// begin returns what happened since the last scan, and whether that is all of it.
func (t *tracking) begin(x *Index, wanted bool) (marked *marks, complete bool) {
	if t.tracker == nil {
		if wanted && x.root != nil && time.Now().After(t.retry) {
			t.start(x)
		}
		return nil, false
	}
	t.idle.Reset(watchFor)
	dirty, err := t.tracker.Collect()
	if err != nil {
		t.giveUp()
		return nil, false
	}
	if dirty.Rescan {
		t.generation++
		return nil, false
	}
	complete = true
	for _, touch := range dirty.Paths {
		marked = marked.with(touch)
		// A file may have been written through a name that is gone now.
		if _, name := tree.Split(touch.Path); touch.Replaced && t.hardLinks.Load() && !strings.HasPrefix(name, TempPrefix) {
			complete = false
		}
	}
	return marked, complete
}

func (t *tracking) start(x *Index) {
	if _, count := x.root.entries.Totals(); count < watchFrom && !x.unreliableTimes {
		return
	}
	tracker, err := watch.NewTracker(x.path)
	if err != nil {
		t.giveUp()
		return
	}
	t.tracker, t.idle = tracker, time.AfterFunc(watchFor, x.Close)
	t.generation++
}

// add watches a folder, and reports whether there is a tracker.
func (t *tracking) add(path string) bool {
	if t.tracker == nil {
		return false
	}
	if !t.failed.Load() && t.tracker.Add(path) != nil {
		t.failed.Store(true)
	}
	return true
}

// end follows a scan that succeeded.
func (t *tracking) end(added bool) {
	if t.failed.Load() {
		t.giveUp()
	} else if added {
		t.tracker.EndAdding() // If a watch may be wrong, the next Collect asks for a rescan.
	}
}

func (t *tracking) giveUp() {
	t.stop()
	t.retry = time.Now().Add(watchRetry)
}

func (t *tracking) stop() {
	if t.tracker != nil {
		t.idle.Stop()
		_ = t.tracker.Close() // Nothing depends on it any more.
		t.tracker = nil
	}
	t.failed.Store(false)
}

// Close stops watching the folder. The index can still be used.
func (x *Index) Close() {
	_ = x.lock(context.Background()) // It fails only when its context ends.
	defer x.unlock()
	x.tracking.stop()
}

// A mappingCheck records which files processes had mapped at one moment.
//
// A write through a mapping causes no event, and changes the file's times only if it is the first write to a clean
// page. So an unchanged stamp proves that a file is unchanged only if the file was seen unmapped at some moment
// after its last change.
type mappingCheck struct {
	done bool
	at   int64    // on the file system's clock
	held []uint64 // inodes
}

// checkMappings finds the files that processes have mapped now.
func (x *Index) checkMappings(options ScanOptions) mappingCheck {
	at := x.now()
	if options.Processes != nil {
		x.held = watch.HeldFiles(x.path, options.Processes())
		slices.Sort(x.held.Inodes)
	}
	return mappingCheck{done: true, at: at, held: x.held.Inodes}
}

func (c mappingCheck) isMapped(inode uint64) bool {
	_, found := slices.BinarySearch(c.held, inode)
	return found
}

// stamp returns the stamp for a file that is about to be read.
func (c mappingCheck) stamp(st *unix.Stat_t) stamp {
	if !c.done || c.isMapped(st.Ino) {
		return stamp{}
	}
	return stampOf(st).trusted(c.at)
}
