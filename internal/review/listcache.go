package review

import (
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/service"
)

// listCacheTime is longer than an unused guest waits for a connection before it exits. Listing connects to each
// running guest, so listing more often would keep alive guests that should exit.
const listCacheTime = 5 * time.Second

// A listCache holds the last list of sandboxes, which all tabs share.
type listCache struct {
	mu    sync.Mutex
	last  service.ListResult
	until time.Time
}

func (l *listCache) get(list func() (service.ListResult, error)) (_ service.ListResult, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.until) {
		return l.last, nil
	}
	l.last, err = list()
	if slices.ContainsFunc(l.last.Sandboxes, func(s service.Sandbox) bool { return s.Status == service.StatusRunning }) {
		l.until = time.Now().Add(listCacheTime)
	}
	return l.last, err
}

func (l *listCache) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until = time.Time{}
}
