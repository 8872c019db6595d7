package service

import (
	"context"
	"errors"
	"io"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// restartPoll is how often a watch looks whether its stopped sandbox has been started again.
const restartPoll = 500 * time.Millisecond

// Watch calls each with every batch of file events until ctx ends, which is no error, or each fails.
// A batch that is empty says that watching has begun. A watch waits out a stop, and ends with errs.NotFound
// when the sandbox is removed.
func (s *Service) Watch(ctx context.Context, caller Caller, target Target, each func([]Event) error) error {
	_, err := perform(ctx, s, caller, operation[struct{}]{
		tool: "watch", target: target, needs: needs{sandbox: true},
		judge: func(c *call) (gate.Action, error) {
			if !c.loaded.Config.Workspace.FileEvents {
				return gate.Action{}, errs.Unavailable.Errorf("file events are switched off; set workspace.file_events to true")
			}
			return unjudged(""), nil
		},
		run: func(c *allowedCall) (_ struct{}, err error) {
			for err == nil {
				if err = c.watch(ctx, each); errors.Is(err, wire.ErrLost) || errors.Is(err, io.EOF) {
					err = c.awaitRestart(ctx)
				}
			}
			return struct{}{}, err
		},
	})
	select {
	case <-ctx.Done():
		return nil
	default:
		return err
	}
}

func (c *allowedCall) watch(ctx context.Context, each func([]Event) error) error {
	stream, err := wire.Watch.Open(ctx, c.conn.Session, wire.WatchRequest{Ignore: c.conn.Ignore(), Exclude: c.loaded.Excluded()})
	if err != nil {
		return err
	}
	defer stream.Close()
	for {
		var batch wire.Events
		if err := stream.Recv(&batch); err != nil {
			return err
		}
		if batch.Missed {
			c.backend.service.options.Log.Warn("file events came faster than they were read, and some were dropped", "sandbox", c.name)
		}
		var events []Event
		for _, e := range batch.Events {
			if tree.ValidPath(e.Path) {
				events = append(events, Event{Type: e.Type, Path: c.masker.Mask(e.Path), Sandbox: c.name, Time: e.Time})
			}
		}
		if err := each(events); err != nil {
			return err
		}
	}
}

// awaitRestart does not start the sandbox itself, which would undo a stop.
func (c *allowedCall) awaitRestart(ctx context.Context) (err error) {
	poller := c.backend.manager.Reader.Poller(c.ref())
	for {
		if err := poll.Sleep(ctx, restartPoll); err != nil {
			return err
		}
		if c.loaded, err = c.backend.service.Config(c.caller); err != nil {
			return err
		}
		running, err := poller.Running(ctx, c.loaded)
		if err != nil {
			return err
		}
		if running {
			return c.connect(ctx)
		}
	}
}
