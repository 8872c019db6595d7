package tools

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
)

const (
	// maxEvents is how many of the latest events the resource holds.
	maxEvents = 200
	// notifyDelay gathers a burst of events into one notification.
	notifyDelay = 100 * time.Millisecond
)

// feeds keeps one watch on each sandbox whose file events have subscribers.
type feeds struct {
	service *service.Service
	log     *slog.Logger
	workers sync.WaitGroup

	mu     sync.Mutex
	open   map[feedKey]*feed
	closed bool
}

type feedKey struct{ tenant, workDir, sandbox string }

type feed struct {
	stop    context.CancelFunc
	begun   chan struct{} // closed when watching has begun or failed
	changed chan struct{}

	// These are guarded by feeds.mu.
	subscribers map[*subscriber]bool
	state       feedState
}

// A feedState is the content of the resource.
type feedState struct {
	Watching bool            `json:"watching"`
	Error    string          `json:"error,omitempty"`
	Total    int             `json:"total"` // since watching began, so a reader can tell which are new
	Events   []service.Event `json:"events"`
}

type subscriber struct {
	session string // empty if it ends with its request
	uri     string
	notify  func() error
}

func newFeeds(svc *service.Service, log *slog.Logger) *feeds {
	return &feeds{service: svc, log: log, open: map[feedKey]*feed{}}
}

// keyOf returns the key of the target's feed. If the caller has no default sandbox yet, it is assigned one.
func (f *feeds) keyOf(ctx context.Context, caller service.Caller, target service.Target) feedKey {
	name := cmp.Or(target.Sandbox, caller.Sandbox)
	if name == "" {
		name, _ = f.service.TakeSandbox(ctx, caller) // The watch meets the same failure, and reports it.
	}
	return feedKey{caller.Tenant, caller.WorkDir, name}
}

// subscribe returns once watching has begun, so that no later change is missed.
func (f *feeds) subscribe(ctx context.Context, caller service.Caller, target service.Target, sub *subscriber) (leave func()) {
	leave = func() { f.drop(func(other *subscriber) bool { return other == sub }) }
	key := f.keyOf(ctx, caller, target)
	f.mu.Lock()
	if f.closed {
		f.mu.Unlock()
		return leave
	}
	current := f.open[key]
	if current == nil || current.state.Error != "" {
		current = f.start(caller, target, current)
		f.open[key] = current
	}
	current.subscribers[sub] = true
	f.mu.Unlock()
	select {
	case <-current.begun:
	case <-ctx.Done():
	}
	return leave
}

// start begins a new feed. It takes over the subscribers of the failed one, which may be nil.
func (f *feeds) start(caller service.Caller, target service.Target, failed *feed) *feed {
	ctx, stop := context.WithCancel(context.Background())
	current := &feed{stop: stop, begun: make(chan struct{}), changed: make(chan struct{}, 1), subscribers: map[*subscriber]bool{}}
	if failed != nil {
		failed.stop()
		maps.Copy(current.subscribers, failed.subscribers)
	}
	f.workers.Go(func() { f.watch(ctx, caller, target, current) })
	f.workers.Go(func() { f.notifySubscribers(ctx, current) })
	return current
}

func (f *feeds) watch(ctx context.Context, caller service.Caller, target service.Target, current *feed) {
	begin := sync.OnceFunc(func() { close(current.begun) })
	defer begin()
	err := f.service.Watch(ctx, caller, target, func(events []service.Event) error {
		f.mu.Lock()
		state := &current.state
		state.Watching, state.Total = true, state.Total+len(events)
		state.Events = append(state.Events, events...)
		state.Events = state.Events[max(0, len(state.Events)-maxEvents):]
		f.mu.Unlock()
		begin()
		if len(events) > 0 {
			current.wake()
		}
		return nil
	})
	if err != nil {
		f.mu.Lock()
		current.state.Watching, current.state.Error = false, err.Error()
		f.mu.Unlock()
		current.wake()
	}
}

func (current *feed) wake() {
	select {
	case current.changed <- struct{}{}:
	default:
	}
}

func (f *feeds) notifySubscribers(ctx context.Context, current *feed) {
	for {
		select {
		case <-current.changed:
		case <-ctx.Done():
			return
		}
		select {
		case <-time.After(notifyDelay):
		case <-ctx.Done():
			return
		}
		f.mu.Lock()
		subscribers := slices.Collect(maps.Keys(current.subscribers))
		f.mu.Unlock()
		for _, sub := range subscribers {
			if err := sub.notify(); errors.Is(err, server.ErrSessionNotFound) {
				f.unsubscribe(sub.session, "")
			} else if err != nil {
				f.log.Debug("a subscriber missed a notification", "uri", sub.uri, "error", err)
			}
		}
	}
}

func (f *feeds) recent(ctx context.Context, caller service.Caller, target service.Target) feedState {
	key := f.keyOf(ctx, caller, target)
	f.mu.Lock()
	defer f.mu.Unlock()
	var state feedState
	if current := f.open[key]; current != nil {
		state = current.state
	}
	state.Events = append([]service.Event{}, state.Events...)
	return state
}

// unsubscribe ends a session's subscription, or with no uri all of them.
func (f *feeds) unsubscribe(session, uri string) {
	f.drop(func(sub *subscriber) bool {
		return session != "" && sub.session == session && (uri == "" || sub.uri == uri)
	})
}

func (f *feeds) drop(matches func(*subscriber) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for key, current := range f.open {
		maps.DeleteFunc(current.subscribers, func(sub *subscriber, _ bool) bool { return matches(sub) })
		if len(current.subscribers) == 0 {
			current.stop()
			delete(f.open, key)
		}
	}
}

func (f *feeds) close() {
	f.mu.Lock()
	f.closed = true
	f.mu.Unlock()
	f.drop(func(*subscriber) bool { return true })
	f.workers.Wait()
}
