package watch

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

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
	closed // by the last holder of a descriptor or mapping that could write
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
