package service

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	// maxQuoted is how many characters of a bad value an error repeats.
	maxQuoted = 60
	// graceTimeout is how long a call whose caller has gone may take to record what it did.
	graceTimeout = 10 * time.Second
)

// A call is a request in progress. It may read what is stored, but has no connection to a sandbox: that
// takes an [allowedCall].
type call struct {
	backend *backend
	loaded  *config.Loaded
	caller  Caller
	scope   gate.Scope
	linked  bool // it came over a [Link], from a sandbox that is running here or elsewhere
	onHost  bool // it meets the secrets that stay on the host

	// These are for a call that takes the path.
	id      string // tells which call started a command
	tool    string
	needs   needs
	name    string       // of the sandbox
	masker  *mask.Masker // for the result; it grows as the call meets more secrets
	layout  layout
	notices []string
	lasting []lastingNote // those of the notices that are given once

	commandOver   atomic.Bool // its command can no longer make use of an answer
	releaseResult func()      // set by [allowedCall.reserve]
}

// newCall opens the caller's project. By itself it serves the methods that concern no single sandbox,
// and whose results hold nothing of one.
func (s *Service) newCall(ctx context.Context, caller Caller) (*call, error) {
	p, loaded, err := s.current(caller.WorkDir)
	if err != nil {
		return nil, err
	}
	b, err := s.backendOf(ctx, p, loaded)
	if err != nil {
		return nil, err
	}
	if loaded, err = b.recognize(ctx, loaded); err != nil {
		return nil, err
	}
	return &call{backend: b, loaded: loaded, caller: caller, scope: scopeOf(loaded, sandbox.Ref{Tenant: caller.Tenant})}, nil
}

func (c *call) ref() sandbox.Ref { return sandbox.Ref{Tenant: c.caller.Tenant, Name: c.name} }

// history returns the sandbox's history, even with errs.NotFound, and starts nothing.
func (c *call) history(ctx context.Context) (workspace.History, error) {
	return c.backend.manager.Reader.History(ctx, c.loaded, c.ref())
}

// mayCreate reports whether the sandbox is made if it is unknown. Only the caller's own ever is.
func (c *call) mayCreate() bool {
	if c.name != cmp.Or(c.caller.Sandbox, DefaultSandbox) {
		return false
	}
	return !c.caller.User || c.name == DefaultSandbox || !c.needs.existing
}

func (c *call) needUser(action string) error {
	if !c.caller.User {
		return errs.Denied.Errorf("only a person can %s, on the command line or the review page", action)
	}
	return nil
}

func (c *call) noteConfiguration() {
	if !c.caller.Remote {
		c.noteOnce(c.loaded, c.loaded.Stale)
	} else if c.loaded.Stale != "" { // The cause may quote the operator's file.
		c.noteOnce(c.loaded, "The server's configuration no longer loads, so the last good one stays in force. Tell its operator, whose log says why.")
	}
	if now, opened := c.loaded.Config.Store, c.backend.opened; now.Database != opened.Database || now.Blobs != opened.Blobs {
		c.noteOnce(c.loaded, "The configuration names another store now, which takes effect when this server is restarted.")
	}
	// Nobody reads a server's log.
	if options, warnings := &c.backend.service.options, c.loaded.Warnings; options.Serving && !options.Shared && len(warnings) > 0 {
		c.noteOnce(c.loaded, fmt.Sprintf("Tell the user that `sandbox-mcp config` shows %s. The first: %s.", text.Count(len(warnings), "warning"), shortLine(warnings[0])))
	}
}

// withProgress returns a context in which the manager reports slow steps to the caller.
func (c *call) withProgress(ctx context.Context) context.Context {
	report := c.caller.Progress
	if report == nil {
		return ctx
	}
	masker := c.masker
	return sandbox.WithProgress(ctx, func(step string, done, total int64) { report(Progress{masker.Mask(step), done, total}) })
}

// withGrace returns a context that ends [graceTimeout] after ctx, in which to record what a call did.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(graceTimeout, cancel) })
	return longer, func() {
		stop()
		cancel()
	}
}
