package folder

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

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
	// everyFileUpTo is the number of entries up to which each file of the user's folder is watched for new links. The
	// user's marks are limited, and a workspace has more need of them.
	everyFileUpTo = 50_000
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
	// A long write sets the file's times when it begins, and causes its event when it ends.
	m.renew, m.reread = m.renew || touch.Replaced, m.reread || touch.Closed || touch.Changed
	return top
}

// withHeld adds the files that processes hold. Those that are only open need no more than a look at their stamps.
func (m *marks) withHeld(held watch.Held) *marks {
	for _, path := range held.Mapped.Paths {
		m = m.with(watch.Touch{Path: path, Changed: true})
	}
	for _, path := range held.Open.Paths {
		m = m.with(watch.Touch{Path: path})
	}
	return m
}

// markShared marks the files that may have changed through another name without any event: those that are held, or were
// until now, and without [watch.Links] all that have several names.
func (x *Index) markShared(marked *marks, heldBefore watch.Held) *marks {
	all := x.tracking.links == nil
	if !all && !x.held.Any() && !heldBefore.Any() {
		return marked
	}
	var visit func(path string, n *node)
	visit = func(path string, n *node) {
		for i := 0; n.shares && i < len(n.slots); i++ {
			switch s := &n.slots[i]; {
			case s.dir != nil && s.dir.shares:
				visit(tree.Join(path, n.entries[i].Name), s.dir)
			case s.held, s.linked && (all || s.stamp == stamp{} || x.held.Has(s.inode)):
				marked = marked.with(watch.Touch{Path: tree.Join(path, n.entries[i].Name)})
			}
		}
	}
	visit("", x.root)
	return marked
}

// tracking is the part of an index that follows events. Without a tracker every scan is full.
type tracking struct {
	tracker    *watch.Tracker
	generation int // rises whenever every watch is lost
	failed     atomic.Bool
	retry      time.Time
	idle       *time.Timer

	links       *watch.Links // may be nil beside a tracker
	everyFile   bool         // links watches every file, and not only those with several names
	refused     bool         // links could not be made
	linksFailed atomic.Bool
}

func (t *tracking) seesNewLinks() bool { return t.links != nil && t.everyFile }

// fileEvents is what happened since the last scan.
type fileEvents struct {
	marked   *marks
	complete bool // no event was lost
	linked   bool // some file may have changed through another of its names
}

// begin returns what happened since the last scan.
func (t *tracking) begin(x *Index, wanted bool) (events fileEvents) {
	// A user has few fanotify groups, and one may have become free. Until then each scan of a workspace is full.
	if t.tracker != nil && t.refused && x.isWorkspace {
		if t.links, _ = watch.NewLinks(); t.links != nil {
			t.stop()
		}
	}
	if t.tracker == nil {
		if wanted && x.root != nil && time.Now().After(t.retry) {
			t.start(x)
		}
		return events
	}
	t.idle.Reset(watchFor)
	events.linked = t.links != nil && t.links.Changed()
	dirty, err := t.tracker.Collect()
	if err != nil {
		t.giveUp()
		return events
	}
	if dirty.Rescan {
		t.generation++
		return events
	}
	events.complete = true
	for _, touch := range dirty.Paths {
		events.marked = events.marked.with(touch)
		if _, name := tree.Split(touch.Path); touch.Transient && !t.seesNewLinks() && !strings.HasPrefix(name, TempPrefix) {
			events.linked = true
		}
	}
	return events
}

func (t *tracking) start(x *Index) {
	_, count := x.root.entries.Totals()
	if count < watchFrom && !x.unreliableTimes {
		return
	}
	tracker, err := watch.NewTracker(x.path)
	if err != nil {
		t.giveUp()
		return
	}
	t.tracker, t.idle = tracker, time.AfterFunc(watchFor, x.Close)
	t.generation++
	t.links, err = watch.NewLinks()
	t.refused = err != nil
	t.everyFile = x.isWorkspace || count <= everyFileUpTo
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
	if t.linksFailed.Load() {
		t.closeLinks()
	}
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
	t.closeLinks()
}

func (t *tracking) closeLinks() {
	if t.links != nil {
		_ = t.links.Close() // Nothing depends on it any more.
		t.links = nil
	}
	t.linksFailed.Store(false)
}

// Stirred is a quick guess at whether the next scan will find a change.
func (x *Index) Stirred() bool {
	select {
	case x.busy <- struct{}{}:
		defer x.unlock()
		return x.tracking.tracker != nil && x.tracking.tracker.Stirred()
	default:
		return false
	}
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
	at   int64 // on the file system's clock
	held watch.Held
}

// checkMappings finds the files that processes have mapped now.
func (x *Index) checkMappings(options ScanOptions) mappingCheck {
	at := x.now()
	if options.Processes != nil {
		x.held = watch.HeldFiles(x.path, options.Processes(), x.isWorkspace)
	}
	return mappingCheck{done: true, at: at, held: x.held}
}
