package service

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/harness"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	// harnessCheckpoints is how often the work of a running harness is recorded. Its edits are no calls of ours.
	harnessCheckpoints = 5 * time.Second
	// harnessFinishTimeout leaves room for the last checkpoint of a large workspace.
	harnessFinishTimeout = 2 * time.Minute
	// exitKilled is the exit code after SIGKILL.
	exitKilled = 128 + 9
)

// A HarnessRequest runs a harness. Argv holds its arguments alone, and Command is not used.
type HarnessRequest struct {
	StreamRequest
	Harness      harness.Harness
	ApprovalWait time.Duration
	// Ready gets the notices that the user should see before the harness starts.
	Ready func(notices []string)
}

// A HarnessResult is how a harness ended. Its changes are all that the sandbox has not applied.
type HarnessResult struct {
	ExecResult
	Before string `json:"before,omitempty"` // the checkpoint that the run started from
}

// RunHarness runs a harness to its end, and then ends all that it started. If ctx ends first, the work
// is checkpointed, and the result has Killed set.
func (s *Service) RunHarness(ctx context.Context, caller Caller, request HarnessRequest) (HarnessResult, error) {
	line := text.Join(append([]string{request.Harness.Name}, request.Argv...))
	return perform(ctx, s, caller, operation[HarnessResult]{
		tool: "run", target: request.Target, needs: needs{sandbox: true, setup: sandbox.SetupForCommand},
		judge: func(c *call) (gate.Action, error) {
			if err := c.needUser("run a harness"); err != nil {
				return gate.Action{}, err
			}
			// This checks the folder and variables. The policy judges what a harness does, not that the user starts it.
			_, err := c.judgeCommand(request.Harness.Name, ExecRequest{Cwd: request.Cwd, Env: request.Env})
			return askedByUser(line), err
		},
		run: func(c *allowedCall) (result HarnessResult, _ error) {
			routes, closeRoutes := context.WithCancel(context.WithoutCancel(ctx))
			defer closeRoutes()
			command, err := c.prepareHarness(ctx, request, func(name string, route config.Route) (string, error) {
				if c.link.endpoint == nil {
					return "", errs.Unavailable.Errorf("this sandbox has no bridge, which a route needs")
				}
				return c.link.endpoint.OpenRoute(routes, name, route)
			})
			if err != nil {
				return result, err
			}
			before, _ := c.checkpoint(ctx, "before "+request.Harness.Name)
			result.Before = before.Head
			maskAll(c.masker, reflect.ValueOf(c.notices))
			request.Ready(c.notices)
			c.notices = nil

			state, err := c.superviseHarness(ctx, line, command, request.StreamRequest)
			if err != nil && ctx.Err() != nil {
				state, err = wire.Result{Killed: true, ExitCode: exitKilled}, nil
			}
			if request.Stdout != nil || request.Stderr != nil {
				state.Stdout, state.Stderr, state.Truncated = "", "", false
			}
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), harnessFinishTimeout)
			defer cancel()
			_, errKill := wire.KillOwned.Call(ctx, c.conn.Session, command.Owner)
			err = cmp.Or(err, errKill)
			// These come first, since finishing the command destroys a oneshot sandbox.
			after, _ := c.checkpoint(ctx, line)
			unapplied := c.unappliedChanges(ctx)
			if err := c.conn.SaveHome(ctx); err != nil && !errors.Is(err, wire.ErrLost) {
				c.note(fmt.Sprintf("The home folder, with this conversation, is only in the sandbox's present environment: %v.", err))
			}
			result.ExecResult, err = c.finishCommand(ctx, state, err)
			result.Changes, result.Checkpoint = unapplied, after.Head
			return result, err
		},
	})
}

// prepareHarness projects the user's settings into the sandbox, and returns the command that starts the harness.
func (c *allowedCall) prepareHarness(ctx context.Context, request HarnessRequest, openRoute func(string, config.Route) (string, error)) (wire.ExecRequest, error) {
	command, err := c.newCommand(ctx, request.Cwd, request.Env, request.TTY)
	if err != nil {
		return command, err
	}
	if c.conn.Unisolated {
		return command, errs.InvalidArgument.Errorf("a run of %[2]s needs isolation, since without it a sandbox shares your home folder, and your own settings would change; the provider %[1]s has none, so use another",
			c.conn.Provider, request.Harness.Name)
	}
	unlock, err := c.backend.store.Records().Lock(ctx, "harness/"+c.conn.Key, record.Exclusive)
	if err != nil {
		return command, err
	}
	defer unlock()
	command.Owner = cmp.Or(command.Owner, rand.Text())
	launch, err := request.Harness.Prepare(ctx, harness.Request{
		Session: c.conn.Session, Root: c.conn.Root, Config: c.loaded, Environment: c.conn.CreatedAt.UTC().String(),
		Command: command, Args: request.Argv, ApprovalWait: request.ApprovalWait, OpenRoute: openRoute,
		Progress: func(step string) {
			if c.caller.Progress != nil {
				c.caller.Progress(Progress{Message: c.masker.Mask(step)})
			}
		},
	})
	c.masker, c.notices = c.masker.With(launch.Command.Secrets...), append(c.notices, launch.Notices...)
	launch.Command.Timeout, launch.Command.Size = request.Timeout, request.Size
	return launch.Command, err
}

// superviseHarness checkpoints the harness's work as it goes, and once more before an interruption ends it.
func (c *allowedCall) superviseHarness(ctx context.Context, line string, command wire.ExecRequest, streams StreamRequest) (wire.Result, error) {
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	var recorder sync.WaitGroup
	defer recorder.Wait()
	defer stop()
	recorder.Go(func() {
		defer stop()
		recording, cancel := withGrace(ctx)
		defer cancel()
		for interrupted := false; !interrupted; {
			select {
			case <-running.Done():
				return
			case <-ctx.Done():
				interrupted = true
			case <-time.After(harnessCheckpoints):
			}
			_, _ = c.conn.Workspace.Record(recording, c.cause(line)) // The checkpoint at the end reports a failure that lasts.
		}
	})
	return c.runAttached(running, command, streams)
}

func (c *allowedCall) unappliedChanges(ctx context.Context) (changes Changes) {
	err := c.conn.Workspace.Diff(ctx, workspace.DiffRequest{}, func(d *workspace.Difference) error {
		changes = c.layout.changes(d.Changed, len(d.Changed), MaxChanges)
		return nil
	})
	if err != nil && !errors.Is(err, wire.ErrLost) {
		c.note(fmt.Sprintf("The changes could not be listed: %v.", err))
	}
	return changes
}
