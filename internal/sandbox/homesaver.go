package sandbox

import (
	"context"
	"errors"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/poll"
)

// A container or a pod can vanish without warning, so its home folder is saved after the calls that change it. Each
// save stores the whole folder, and these limits keep that cheap.
const (
	// homePause is the least time between two looks at the folder.
	homePause = time.Second
	// homePauseFactor is how many times longer than a look, with its save, the pause after it is.
	homePauseFactor = 20
	// smallHome is the size up to which every change is saved. For each homeRate bytes beyond it, a save puts the next
	// one off by a second.
	smallHome = 4 << 20
	homeRate  = 256 << 10
)

// A homeSaver is the task that saves one connection's home folder.
type homeSaver struct {
	wanted  chan struct{} // holds a value if the folder may have changed since the last look
	leaving chan struct{} // closed to have it take a last look, if one is wanted, and end
	done    chan struct{}
}

func (s *homeSaver) want() {
	select {
	case s.wanted <- struct{}{}:
	default:
	}
}

// SaveHomeSoon has the home folder saved in the background, if it has changed. It returns at once. A home folder on the
// host needs none of this, since it lies beside the store.
func (c *Conn) SaveHomeSoon() {
	m := c.manager
	if m.engines.properties(c.record.Engine).OnHost || c.record.Lifecycle == config.LifecycleOneshot {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.homeSaver == nil {
		saver := &homeSaver{make(chan struct{}, 1), make(chan struct{}), make(chan struct{})}
		if _, err := m.tasks.start(m.tasks.life, func(ctx context.Context) { c.keepHomeSaved(ctx, saver) }); err != nil {
			return // The process is ending.
		}
		c.homeSaver = saver
	}
	c.homeSaver.want()
}

func (c *Conn) keepHomeSaved(ctx context.Context, s *homeSaver) {
	defer close(s.done)
	for pause := time.Duration(0); ; {
		select {
		case <-time.After(pause):
		case <-s.leaving:
		case <-c.Session.Done():
			return
		case <-ctx.Done():
			return
		}
		select {
		case <-s.wanted:
		case <-s.leaving:
			if len(s.wanted) == 0 {
				return
			}
			<-s.wanted
		case <-c.Session.Done():
			return
		case <-ctx.Done():
			return
		}
		began := time.Now()
		retry, err := c.saveHomeIfDue(c.manager.options.Memory.For(ctx, c.Tenant))
		if err != nil && ctx.Err() == nil && !errors.Is(err, wire.ErrLost) && !errors.Is(err, errInterrupted) {
			c.manager.options.Log.Warn("could not save a sandbox's home folder; the next command tries again", "sandbox", c.Name, "error", err)
		}
		if retry > 0 && !poll.Closed(s.leaving) {
			s.want()
		}
		pause = max(retry, homePause, homePauseFactor*time.Since(began))
	}
}

// saveHomeIfDue saves a home folder that has changed. If that has to wait, it says for how long.
func (c *Conn) saveHomeIfDue(ctx context.Context) (retry time.Duration, _ error) {
	m, id := c.manager, c.record.identity
	saved, err := m.homes.table().Get(ctx, id.Tenant, id.id())
	if err != nil {
		return 0, err
	}
	if saved != nil {
		due := saved.At.Add(time.Duration((saved.Size-smallHome)/homeRate) * time.Second)
		if wait := time.Until(due); wait > 0 {
			return wait, nil
		}
	}
	state, err := wire.HomeStat.Call(ctx, c.Session, wire.None{})
	switch {
	case err != nil, saved == nil && state.Stamp == "", saved != nil && !saved.At.IsZero() && state.Stamp == saved.Stamp:
		return 0, err
	case state.Size >= c.record.homeLimit():
		return 0, c.record.errHomeTooLarge()
	}
	unlock, err := m.records.tryLock(ctx, sandboxLock, id)
	if unlock == nil {
		return homePause, err
	}
	defer unlock()
	r, err := c.currentRecord(ctx)
	if err != nil {
		return 0, err
	}
	return 0, m.homes.save(ctx, *r, c.Session)
}

// finishSavingHome waits for the save that the last calls have asked for.
func (c *Conn) finishSavingHome(ctx context.Context) {
	c.mu.Lock()
	saver := c.homeSaver
	c.homeSaver = nil
	c.mu.Unlock()
	if saver == nil {
		return
	}
	close(saver.leaving)
	select {
	case <-saver.done:
	case <-ctx.Done():
	}
}
