package review

import (
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/service"
)

// listingLife is longer than a guest waits for another connection before it ends. A list connects to
// each running guest, so more frequent ones would keep those alive that should end.
const listingLife = 5 * time.Second

// A listing is the last list of sandboxes, which all tabs share.
type listing struct {
	mu    sync.Mutex
	last  service.ListResult
	until time.Time
}

func (l *listing) get(list func() (service.ListResult, error)) (_ service.ListResult, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.until) {
		return l.last, nil
	}
	l.last, err = list()
	if slices.ContainsFunc(l.last.Sandboxes, func(s service.Sandbox) bool { return s.Status == service.StatusRunning }) {
		l.until = time.Now().Add(listingLife)
	}
	return l.last, err
}

func (l *listing) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until = time.Time{}
}
