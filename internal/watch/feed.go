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
	// maxDirty bounds the paths kept between two collections. Past it a scan is as quick.
	maxDirty = 1 << 15
	// barrierPatience is far more than a full queue takes to drain.
	barrierPatience = 5 * time.Second
)

// A mark is all that happened to a path.
type mark uint8

const (
	created mark = 1 << iota // or renamed to
	removed                  // or renamed from
	changed
	closed // by the last holder of a descriptor or mapping that could write
)

func (m mark) gone() bool     { return m&removed != 0 }
func (m mark) replaced() bool { return m&(created|removed) != 0 }

// A feed is one inotify instance and the goroutine that records its events.
type feed struct {
	root    string
	watcher *inotify
	// The barrier is a nameless file in the same queue of events: once a change to it has come through,
	// so has everything before.
	barrier     *os.File
	barrierPath string
	passed      chan struct{}
	wake        chan struct{}
	done        chan struct{}
	closed      bool

	mu    sync.Mutex
	marks map[string]mark
	doubt bool
}

func newFeed(root string, wake chan struct{}) (*feed, error) {
	barrier, err := newBarrier()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	f := &feed{
		root: root, barrier: barrier, barrierPath: "/proc/self/fd/" + strconv.Itoa(int(barrier.Fd())),
		passed: make(chan struct{}, 1), wake: wake, done: make(chan struct{}),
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
	if f.pass(); f.doubted() {
		return nil, errors.Join(ErrUnsupported, f.close())
	}
	return f, nil
}

func (f *feed) run() {
	defer close(f.done)
	defer f.lose()
	f.watcher.read(f.record, f.lose)
}

func (f *feed) record(name string, m mark) {
	if name == f.barrierPath {
		signal(f.passed)
		return
	}
	path := strings.TrimLeft(strings.TrimPrefix(name, f.root), "/")
	f.mu.Lock()
	lost := f.doubt || len(f.marks) >= maxDirty || path == "" && m.gone()
	if !lost {
		if f.marks == nil {
			f.marks = map[string]mark{}
		}
		f.marks[path] |= m
	}
	f.mu.Unlock()
	if lost {
		f.lose()
	}
	signal(f.wake)
}

// lose records that events are missing, which also ends a wait for the barrier.
func (f *feed) lose() {
	f.mu.Lock()
	f.doubt, f.marks = true, nil
	f.mu.Unlock()
	signal(f.passed)
	signal(f.wake)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// pass returns once every earlier event is recorded, or there is doubt.
func (f *feed) pass() {
	if f.doubted() {
		return
	}
	if err := f.barrier.Chmod(0o600); err != nil {
		f.lose()
	}
	patience := time.NewTimer(barrierPatience)
	defer patience.Stop()
	select {
	case <-f.passed:
	case <-patience.C:
		f.lose()
	}
}

func (f *feed) doubted() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.doubt
}

// doubtIfGone raises doubt if a watched folder was removed or renamed.
func (f *feed) doubtIfGone(watched func(path string) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for path, m := range f.marks {
		f.doubt = f.doubt || m.gone() && watched(path)
	}
}

func (f *feed) take() (marks map[string]mark, doubt bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	marks, f.marks = f.marks, nil
	return marks, f.doubt
}

func (f *feed) close() error {
	if f.closed {
		return nil
	}
	f.closed = true
	err := f.watcher.close()
	<-f.done
	return errors.Join(err, f.barrier.Close())
}
