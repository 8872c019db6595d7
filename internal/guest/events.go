package guest

import (
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/watch"
)

const (
	eventsPerMessage  = 1000
	maxQueuedMessages = 128 // for one subscriber
)

// events serves [wire.Watch]. All subscribers share one watcher, which exists only while there is a subscriber.
type events struct {
	root string

	// control is held to start, stop or flush the watcher.
	control sync.Mutex
	opened  *os.Root
	watcher *watch.Watcher
	pause   func()

	mu          sync.Mutex
	subscribers []*subscriber
}

type subscriber struct {
	connection uint64
	hooks      bool
	queue      chan []wire.Event
	missed     atomic.Bool
}

func (e *events) watch(ctx context.Context, request wire.WatchRequest, stream *wire.Stream) error {
	s := &subscriber{connection: wire.ConnectionOf(ctx), hooks: request.Hooks, queue: make(chan []wire.Event, maxQueuedMessages)}
	if err := e.subscribe(s, request); err != nil {
		return errs.Unavailable.Errorf("watch the workspace: %w", err)
	}
	defer e.unsubscribe(s)
	finishing := make(chan struct{})
	stream.Go(func() {
		if errors.Is(stream.Recv(&wire.None{}), io.EOF) {
			close(finishing)
		}
	})
	send := func(batch []wire.Event) error {
		return stream.Send(wire.Events{Events: batch, Missed: s.missed.Swap(false)})
	}
	err := send(nil)
	for err == nil {
		select {
		case batch := <-s.queue:
			err = send(batch)
		case <-ctx.Done():
			err = ctx.Err()
		case <-finishing:
			e.flush()
			e.unsubscribe(s)
			for err == nil && len(s.queue) > 0 {
				err = send(<-s.queue)
			}
			return err
		}
	}
	return err
}

func (e *events) subscribe(s *subscriber, request wire.WatchRequest) error {
	e.control.Lock()
	defer e.control.Unlock()
	if e.watcher == nil {
		opened, err := os.OpenRoot(e.root)
		if err != nil {
			return err
		}
		watcher, err := watch.New(e.root, watch.Options{Rules: skipRules(opened, request), RuleFile: ".gitignore"})
		if err != nil {
			return errors.Join(err, opened.Close())
		}
		e.opened, e.watcher = opened, watcher
		defer e.resume()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.subscribers = append(e.subscribers, s)
	return nil
}

func skipRules(opened *os.Root, request wire.WatchRequest) func() watch.Skip {
	excluded, cache := ignore.Compile(request.Exclude), new(ignore.Cache)
	return func() watch.Skip {
		repo := ignore.NewRepo(ignore.Folder(opened), ignore.Options{Global: request.Ignore, Cache: cache})
		return func(name string, isDir bool) bool {
			return tree.InGit(name) || strings.HasPrefix(path.Base(name), folder.TempPrefix) ||
				excluded.Match(name, isDir) || repo.Ignored(name, isDir)
		}
	}
}

// unsubscribe can be repeated.
func (e *events) unsubscribe(s *subscriber) {
	e.control.Lock()
	defer e.control.Unlock()
	e.mu.Lock()
	e.subscribers = slices.DeleteFunc(e.subscribers, func(other *subscriber) bool { return other == s })
	last := len(e.subscribers) == 0
	e.mu.Unlock()
	if last && e.watcher != nil {
		e.pause()
		_, _ = e.watcher.Close(), e.opened.Close()
		e.watcher = nil
	}
}

// resume publishes batches until pause is called.
func (e *events) resume() {
	ctx, cancel := context.WithCancel(context.Background())
	var worker sync.WaitGroup
	worker.Go(func() {
		for ctx.Err() == nil {
			batch, _ := e.watcher.Next(ctx)
			e.publish(batch)
		}
	})
	e.pause = func() {
		cancel()
		worker.Wait()
	}
}

func (e *events) flush() {
	e.control.Lock()
	defer e.control.Unlock()
	e.pause()
	e.publish(e.watcher.Flush())
	e.resume()
}

// publish gives a batch to every subscriber, except that only the oldest of those that run hooks gets it.
func (e *events) publish(batch watch.Batch) {
	now, list := time.Now(), make([]wire.Event, len(batch.Events))
	for i, event := range batch.Events {
		list[i] = wire.Event{Type: string(event.Type), Path: event.Path, Time: now}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	var hooks *subscriber
	for _, s := range e.subscribers {
		if s.hooks && (hooks == nil || s.connection < hooks.connection) {
			hooks = s
		}
	}
	for _, s := range e.subscribers {
		if !s.hooks || s == hooks {
			s.offer(list)
		}
	}
}

// offer never waits: one slow host must not hold up the others.
func (s *subscriber) offer(list []wire.Event) {
	for message := range slices.Chunk(list, eventsPerMessage) {
		select {
		case s.queue <- message:
		default:
			s.missed.Store(true)
		}
	}
}
