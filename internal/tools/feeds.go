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

// feeds watches each sandbox that has subscribers, once.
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
	stop  context.CancelFunc
	begun chan struct{} // closed when watching has begun or failed
	news  chan struct{}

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

// keyOf gives the caller a sandbox if it has none yet.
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

// start takes over the subscribers of a feed that failed.
func (f *feeds) start(caller service.Caller, target service.Target, failed *feed) *feed {
	ctx, stop := context.WithCancel(context.Background())
	current := &feed{stop: stop, begun: make(chan struct{}), news: make(chan struct{}, 1), subscribers: map[*subscriber]bool{}}
	if failed != nil {
		failed.stop()
		maps.Copy(current.subscribers, failed.subscribers)
	}
	f.workers.Go(func() { f.watch(ctx, caller, target, current) })
	f.workers.Go(func() { f.announce(ctx, current) })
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
		if begin(); len(events) > 0 {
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
	case current.news <- struct{}{}:
	default:
	}
}

func (f *feeds) announce(ctx context.Context, current *feed) {
	for {
		select {
		case <-current.news:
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

func (f *feeds) drop(leaves func(*subscriber) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for key, current := range f.open {
		maps.DeleteFunc(current.subscribers, func(sub *subscriber, _ bool) bool { return leaves(sub) })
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
