// Package watch reports changes below a folder.
//
// A [Tracker] tells a scanner which paths to look at again. It either reports every change that was complete before
// [Tracker.Collect] was called, or asks for a rescan. The kernel imposes two exceptions. A write through a memory
// mapping or by asynchronous I/O is reported only once the file is closed, and until then [HeldFiles] names the file.
// A write through a hard link is reported under that name alone, and [Links] notices it.
//
// A [Watcher] turns this into merged events for files, and polls where no tracker can be had.
//
// Paths are relative to the root, with forward slashes. The root itself is "".
package watch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

var (
	// ErrUnsupported means that this system, or this file system, cannot prove that no event is missing.
	ErrUnsupported = errors.New("file events are not dependable here")
	// ErrExhausted means that the user has too few inotify instances or watches left.
	ErrExhausted = errors.New("too few inotify instances or watches are left")
)

// A Touch is a path at which something happened.
type Touch struct {
	Path string
	// Replaced says that the path was created, removed or renamed. Forget all that was beneath it, and
	// scan and Add it afresh. The time of the folder above it has changed too.
	Replaced bool
	// Changed says that its content or attributes changed.
	Changed bool
	// Closed says that a writer closed it. That writer may have written through a mapping, which causes no other
	// event.
	Closed bool
	// Transient says that it was created, changed and deleted. It may have been a hard link to a file that is still there.
	Transient bool
}

// Held lists the files that processes can change without causing an event.
type Held struct {
	Mapped Files // their times may not change either
	Open   Files // their times change
	Hidden bool  // some process does not show what it holds
}

// Files are some files that are in use.
type Files struct {
	Paths  []string // of those that are used by a name below the root
	Inodes []uint64 // of all, and maybe of a few other files; sorted
}

// Has reports whether an inode is among the files.
func (f Files) Has(inode uint64) bool {
	_, found := slices.BinarySearch(f.Inodes, inode)
	return found
}

// Has reports whether an inode is held in either way.
func (h Held) Has(inode uint64) bool { return h.Mapped.Has(inode) || h.Open.Has(inode) }

// Any reports whether a file is known to be held.
func (h Held) Any() bool { return len(h.Mapped.Inodes)+len(h.Open.Inodes) > 0 }

// Dirty is what happened between two calls of [Tracker.Collect].
type Dirty struct {
	Paths []Touch // in byte order, and none beneath a replaced one
	// Rescan says that events were lost. No folder is watched any more: scan and Add everything.
	Rescan bool
}

// A Tracker records the paths that change in the folders given to it. Add and Drop are safe for
// parallel use. After any error, close it and scan instead.
type Tracker struct {
	root string

	mu      sync.Mutex
	events  *eventLog
	folders map[string]map[string]struct{} // each watched folder, and those directly in it
	limit   int
	adding  bool // watches were added since the last barrier
}

// NewTracker returns a tracker that watches nothing yet, or [ErrUnsupported] or [ErrExhausted]. It uses one inotify
// instance, and fails if that would leave too few for the user's other programs.
func NewTracker(root string) (*Tracker, error) {
	root, err := filepath.Abs(root)
	if err == nil {
		root, err = filepath.EvalSymlinks(root)
	}
	if err != nil {
		return nil, fmt.Errorf("watch: %w", err)
	}
	t := &Tracker{root: root, folders: map[string]map[string]struct{}{}}
	if t.limit, err = watchLimit(root); err != nil {
		return nil, err
	}
	if t.events, err = newEventLog(root, make(chan struct{}, 1)); err != nil {
		return nil, err
	}
	return t, nil
}

// Add watches the entries of one folder. Call it after adding the folder above, and before listing this
// one. A path that is no longer a folder is passed over, since an event will tell of it.
func (t *Tracker) Add(dir string) error {
	full := filepath.Join(t.root, dir)
	info, err := os.Lstat(full)
	if err == nil && !info.IsDir() {
		// The kernel would follow a link.
		err = syscall.ENOTDIR
	}
	if err == nil {
		err = t.add(dir, full)
	}
	switch {
	case err == nil, dir != "" && vanished(err):
		return nil
	case errors.Is(err, syscall.ENOSPC):
		return ErrExhausted
	default:
		return fmt.Errorf("watch %s: %w", full, err)
	}
}

func vanished(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func (t *Tracker) add(dir, full string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	inside, known := t.folders[dir]
	if known {
		// Adding over an old watch would keep its name for another folder's events.
		t.events.watcher.remove(full)
	} else if len(t.folders) >= t.limit {
		return ErrExhausted
	}
	t.adding = true
	if err := t.events.watcher.add(full); err != nil {
		return err
	}
	t.folders[dir] = inside
	if above, ok := t.folders[parent(dir)]; ok && dir != "" {
		if above == nil {
			above = map[string]struct{}{}
			t.folders[parent(dir)] = above
		}
		above[dir] = struct{}{}
	}
	return nil
}

// Drop stops watching a folder and all beneath it. Collect does so itself for replaced paths.
func (t *Tracker) Drop(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop(dir)
}

func (t *Tracker) drop(dir string) {
	inside, ok := t.folders[dir]
	if !ok {
		return
	}
	for child := range inside {
		t.drop(child)
	}
	t.events.watcher.remove(filepath.Join(t.root, dir))
	delete(t.folders, dir)
	delete(t.folders[parent(dir)], dir)
}

// EndAdding ends a round of Add calls. A folder that moves while watches are being added can leave a watch under
// the wrong name. EndAdding reports false if that may have happened, and the next Collect then asks for a rescan.
// If it is not called, the next removal or rename of any folder causes a rescan.
func (t *Tracker) EndAdding() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.adding {
		t.sync()
	}
	return !t.events.isIncomplete()
}

// sync waits until all earlier events are recorded.
func (t *Tracker) sync() {
	t.events.sync()
	if t.adding {
		t.events.invalidateIfGone(func(path string) bool { _, ok := t.folders[path]; return ok })
	}
	t.adding = false
}

// Collect waits for the events of all that has happened so far, and returns what they touched.
func (t *Tracker) Collect() (Dirty, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.events.closed {
		return Dirty{Rescan: true}, fmt.Errorf("watch %s: %w", t.root, fs.ErrClosed)
	}
	t.sync()
	marks, incomplete := t.events.take()
	if incomplete {
		return Dirty{Rescan: true}, t.restart()
	}
	var dirty Dirty
	for path, m := range marks {
		if !beneathReplaced(marks, path) {
			dirty.Paths = append(dirty.Paths, Touch{
				Path: path, Replaced: m.replaced(), Changed: m&changed != 0, Closed: m&closed != 0, Transient: m&transient == transient,
			})
		}
		if m.replaced() {
			t.drop(path)
		}
	}
	slices.SortFunc(dirty.Paths, func(a, b Touch) int { return strings.Compare(a.Path, b.Path) })
	return dirty, nil
}

func beneathReplaced(marks map[string]mark, path string) bool {
	for path = parent(path); path != ""; path = parent(path) {
		if marks[path].replaced() {
			return true
		}
	}
	return false
}

func (t *Tracker) restart() error {
	if err := t.events.close(); err != nil {
		return err
	}
	fresh, err := newEventLog(t.root, t.events.wake)
	if err != nil {
		return err
	}
	t.events, t.folders = fresh, map[string]map[string]struct{}{}
	return nil
}

// Wake returns a channel that is ready when there may be something to collect.
func (t *Tracker) Wake() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.events.wake
}

// Close gives back the watches and the instance. It can be repeated.
func (t *Tracker) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.events.close()
}

func parent(path string) string { return path[:max(strings.LastIndexByte(path, '/'), 0)] }

const (
	// maxDirty limits the paths that are kept between two collections. With more, a full scan is just as quick.
	maxDirty = 1 << 15
	// barrierTimeout is far more than a full queue takes to drain.
	barrierTimeout = 5 * time.Second
)

// A mark is the set of things that happened to a path.
type mark uint8

const (
	created mark = 1 << iota // or renamed to
	removed                  // or renamed from
	changed
	closed  // by the last holder of a descriptor or mapping that could write
	deleted // removed, and not by a rename

	transient = created | changed | deleted
)

func (m mark) gone() bool     { return m&removed != 0 }
func (m mark) replaced() bool { return m&(created|removed) != 0 }

// An eventLog is one inotify instance and the goroutine that records its events.
type eventLog struct {
	root    string
	watcher *inotify
	// The barrier is a file in memory that the same instance watches. Events arrive in order, so once a change to
	// the barrier has been seen, so has every earlier event.
	barrier     *os.File
	barrierPath string
	barrierSeen chan struct{}
	wake        chan struct{}
	done        chan struct{}
	closed      bool

	mu         sync.Mutex
	marks      map[string]mark
	incomplete bool
}

func newEventLog(root string, wake chan struct{}) (*eventLog, error) {
	barrier, err := newBarrier()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	f := &eventLog{
		root: root, barrier: barrier, barrierPath: "/proc/self/fd/" + strconv.Itoa(int(barrier.Fd())),
		barrierSeen: make(chan struct{}, 1), wake: wake, done: make(chan struct{}),
	}
	if f.watcher, err = newInotify(); err != nil {
		return nil, errors.Join(ErrExhausted, err, barrier.Close())
	}
	go f.run()
	if err := f.watcher.add(f.barrierPath); errors.Is(err, syscall.ENOSPC) {
		return nil, errors.Join(ErrExhausted, f.close())
	} else if err != nil {
		return nil, errors.Join(ErrUnsupported, err, f.close())
	}
	f.sync()
	if f.isIncomplete() {
		return nil, errors.Join(ErrUnsupported, f.close())
	}
	return f, nil
}

func (f *eventLog) run() {
	defer close(f.done)
	defer f.invalidate()
	f.watcher.read(f.record, f.invalidate)
}

func (f *eventLog) record(name string, m mark) {
	if name == f.barrierPath {
		signal(f.barrierSeen)
		return
	}
	path := strings.TrimLeft(strings.TrimPrefix(name, f.root), "/")
	f.mu.Lock()
	lost := f.incomplete || len(f.marks) >= maxDirty || path == "" && m.gone()
	if !lost {
		if f.marks == nil {
			f.marks = map[string]mark{}
		}
		f.marks[path] |= m
	}
	f.mu.Unlock()
	if lost {
		f.invalidate()
	}
	signal(f.wake)
}

// invalidate records that events are missing, which also ends a wait for the barrier.
func (f *eventLog) invalidate() {
	f.mu.Lock()
	f.incomplete, f.marks = true, nil
	f.mu.Unlock()
	signal(f.barrierSeen)
	signal(f.wake)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// sync returns once every earlier event is recorded, or events are known to be missing.
func (f *eventLog) sync() {
	if f.isIncomplete() {
		return
	}
	if err := f.barrier.Chmod(0o600); err != nil {
		f.invalidate()
	}
	timeout := time.NewTimer(barrierTimeout)
	defer timeout.Stop()
	select {
	case <-f.barrierSeen:
	case <-timeout.C:
		f.invalidate()
	}
}

func (f *eventLog) isIncomplete() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.incomplete
}

// invalidateIfGone marks the log as incomplete if a watched folder was removed or renamed.
func (f *eventLog) invalidateIfGone(watched func(path string) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for path, m := range f.marks {
		f.incomplete = f.incomplete || m.gone() && watched(path)
	}
}

func (f *eventLog) take() (marks map[string]mark, incomplete bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	marks, f.marks = f.marks, nil
	return marks, f.incomplete
}

func (f *eventLog) close() error {
	if f.closed {
		return nil
	}
	f.closed = true
	err := f.watcher.close()
	<-f.done
	return errors.Join(err, f.barrier.Close())
}

// Stirred reports at once whether some event has been read since the last [Tracker.Collect]. One may still be on its way.
func (t *Tracker) Stirred() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.events.mu.Lock()
	defer t.events.mu.Unlock()
	return len(t.events.marks) > 0
}
