package watch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// mergeDelay is how long events are gathered after the first.
	mergeDelay = 50 * time.Millisecond
	// pollInterval is the least time between scans when polling.
	pollInterval = 500 * time.Millisecond
	// pollRest limits the cost of polling: the pause after a scan lasts at least this many times as long as the
	// scan.
	pollRest = 10
)

// A Type says what happened to a file.
type Type string

// The types.
const (
	Create Type = "create"
	Change Type = "change"
	Delete Type = "delete"
)

// An Event is the net effect on one file or link since the last batch. A file that was replaced has
// changed, and one that came and went has no event.
type Event struct {
	Type Type
	Path string
}

// A Batch holds events in byte order of their paths.
type Batch struct {
	Events []Event
	Rescan bool // the kernel dropped events, so these come from comparing the whole folder
}

// A Skip reports whether to leave out a path, and for a folder all beneath it.
type Skip func(path string, isDir bool) bool

// Options adjust a [Watcher]. The zero value reports every file.
type Options struct {
	// Rules is called before each look at the folder, so that what is skipped can follow its content.
	// A file has no event for merely becoming skipped, or ceasing to be.
	Rules func() Skip
	// RuleFile is a name, such as ".gitignore", whose change makes the watcher judge its folder again.
	RuleFile string
	// PollOnly polls even where inotify could be used.
	PollOnly bool
}

// A Watcher reports what happens to the files below a folder. It follows no link. It is not safe for
// parallel use: to stop one, cancel Next and then call Close.
type Watcher struct {
	options  Options
	state    *state
	tracker  *Tracker // nil when polling
	lastScan time.Duration
}

// New looks at root as it is now. Whatever happens after it returns will be reported.
func New(root string, options Options) (*Watcher, error) {
	w := &Watcher{options: options}
	var err error
	if w.state, err = openState(root, w.enter, w.leave); err != nil {
		return nil, fmt.Errorf("watch %s: %w", root, err)
	}
	if !options.PollOnly {
		// Polling does the same job, whatever stands in the way.
		w.tracker, _ = NewTracker(root)
	}
	w.look(nil, true)
	return w, nil
}

// Polling reports whether the watcher scans at intervals, for lack of dependable events or of watches.
func (w *Watcher) Polling() bool { return w.tracker == nil }

// Next waits for a batch that has events. It fails only when ctx ends, and then loses none.
func (w *Watcher) Next(ctx context.Context) (Batch, error) {
	for {
		if err := w.wait(ctx); err != nil {
			return Batch{}, err
		}
		if batch := w.Flush(); len(batch.Events) > 0 {
			return batch, nil
		}
	}
}

// Flush returns the events so far, without waiting for any.
func (w *Watcher) Flush() Batch {
	var dirty Dirty
	if w.tracker != nil {
		var err error
		if dirty, err = w.tracker.Collect(); err != nil {
			w.poll()
		}
	}
	return Batch{Events: w.look(dirty.Paths, dirty.Rescan || w.Polling()), Rescan: dirty.Rescan}
}

func (w *Watcher) wait(ctx context.Context) error {
	pause := max(pollInterval, pollRest*w.lastScan)
	if w.tracker != nil {
		pause = mergeDelay
		select {
		case <-w.tracker.Wake():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		w.rewake()
		return ctx.Err()
	}
}

func (w *Watcher) rewake() {
	if w.tracker != nil {
		signal(w.tracker.events.wake)
	}
}

// look brings the state up to date for the touched paths, or for all, and returns the events.
func (w *Watcher) look(touched []Touch, all bool) []Event {
	started := time.Now()
	w.state.skip = func(string, bool) bool { return false }
	if w.options.Rules != nil && (all || len(touched) > 0) {
		w.state.skip = w.options.Rules()
	}
	for _, t := range touched {
		w.state.refresh(t.Path, visit{deep: t.Replaced, written: t.Changed && !t.Replaced})
	}
	for _, t := range touched {
		if dir := parent(t.Path); t.Path != "" && t.Path == join(dir, w.options.RuleFile) {
			w.state.refresh(dir, visit{deep: true})
		}
	}
	if all {
		w.state.refresh("", visit{deep: true})
		w.lastScan = time.Since(started)
	}
	if w.tracker != nil && !w.tracker.EndAdding() {
		w.rewake()
	}
	events := w.state.take()
	slices.SortFunc(events, func(a, b Event) int { return strings.Compare(a.Path, b.Path) })
	return events
}

func (w *Watcher) enter(dir string) {
	if w.tracker != nil && w.tracker.Add(dir) != nil {
		w.poll()
	}
}

func (w *Watcher) leave(dir string) {
	if w.tracker != nil {
		w.tracker.Drop(dir)
	}
}

func (w *Watcher) poll() {
	// Nothing depends on the tracker from here on.
	_ = w.tracker.Close()
	w.tracker = nil
}

// Close releases the watches. It can be repeated.
func (w *Watcher) Close() error {
	var err error
	if w.tracker != nil {
		err = w.tracker.Close()
	}
	return errors.Join(err, w.state.close())
}
