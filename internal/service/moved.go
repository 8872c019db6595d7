package service

import (
	"context"
	"sync"
	"sync/atomic"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
)

// recognition is what a backend has found out about which project its folder is.
type recognition struct {
	mu      sync.Mutex
	checked atomic.Pointer[config.Loaded] // the last configuration that was looked at
	notice  atomic.Pointer[string]        // until a result has carried it
}

// recognize returns the configuration with the right ids for the project, which may have moved. A folder
// that comes or goes makes a new configuration, so most calls have nothing to do.
func (b *backend) recognize(ctx context.Context, loaded *config.Loaded) (*config.Loaded, error) {
	r := &b.recognition
	if r.checked.Load() == loaded {
		return loaded, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	loaded, err := b.config.Current()
	if err != nil || r.checked.Load() == loaded {
		return loaded, err
	}
	notice, err := b.manager.Recognize(ctx, loaded)
	if err != nil {
		return nil, err
	}
	if loaded, err = b.config.Current(); err != nil {
		return nil, err
	}
	last := r.checked.Load()
	moved := last != nil && last.Places.Project != loaded.Places.Project
	if moved && notice == "" { // Another process has seen to the sandboxes.
		notice = sandbox.MovedNotice(last.Places.Project, loaded.Places.Project)
	}
	if notice != "" {
		r.notice.Store(&notice)
	}
	if last == nil || moved {
		b.manager.Recover(ctx, loaded)
	}
	r.checked.Store(loaded)
	return loaded, nil
}

// noteMove tells a person or their agent, once, what became of the project's folder.
func (c *call) noteMove() {
	if !c.caller.User && !c.caller.Holds {
		return
	}
	if notice := c.backend.recognition.notice.Swap(nil); notice != nil {
		c.note(*notice)
	}
}

// An AdoptResult names the sandboxes that a folder has taken over.
type AdoptResult struct {
	Sandboxes []string `json:"sandboxes"`
}

// Adopt makes the caller's folder the project that was at former, for when that could not be told.
func (s *Service) Adopt(ctx context.Context, caller Caller, former string) (AdoptResult, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return AdoptResult{}, err
	}
	if err := c.loaded.CheckProject(); err != nil {
		return AdoptResult{}, err
	}
	names, err := c.backend.manager.Adopt(ctx, c.loaded, former)
	return AdoptResult{names}, err
}
