package service

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	typedByUser = "the user asked for it"
	// maxQuoted is how many characters of a bad value an error repeats.
	maxQuoted = 60
	// lastWords is how long a call whose caller has gone may take to record what it did.
	lastWords = 10 * time.Second
)

// A call is one operation in progress.
type call struct {
	service *Service
	backend *backend
	loaded  *config.Loaded
	caller  Caller
	tool    string
	name    string // of the sandbox
	masker  *text.Masker
	notices []string

	// What the call needs of the set-up, unless its tool decides that.
	setupNeed sandbox.SetupNeed
	written   string // the path that a file tool is about to write

	action workspace.Action
	began  time.Time // when the sandbox was ready

	// open sets these.
	conn   *sandbox.Conn
	layout layout

	patience time.Duration // the call's wait_seconds; zero is [DefaultWait]
	due      time.Time     // when that is up; prepare sets it

	unrecorded bool // its checkpoint failed, or was not done in time
}

// administer runs work that concerns no single sandbox, and whose result holds nothing of one.
func administer[R any](ctx context.Context, s *Service, caller Caller, work func(*call) (R, error)) (result R, _ error) {
	p, loaded, err := s.current(caller.WorkDir)
	if err != nil {
		return result, err
	}
	b, err := s.backendOf(ctx, p, loaded)
	if err != nil {
		return result, err
	}
	if loaded, err = b.recognize(ctx, loaded); err != nil {
		return result, err
	}
	return work(&call{service: s, backend: b, loaded: loaded, caller: caller})
}

// perform runs an operation on a sandbox. Whatever comes out is masked, and carries the call's notices.
func perform[R any](ctx context.Context, s *Service, caller Caller, tool string, target Target, work func(*call) (R, error)) (R, error) {
	return administer(ctx, s, caller, func(c *call) (result R, err error) {
		c.tool, c.name, c.masker = tool, target.Sandbox, c.backend.maskerOf(c.loaded)
		c.noteConfiguration()
		c.noteDeletion()
		introduction, err := c.chooseSandbox(ctx, target)
		if err == nil {
			err = sandbox.CheckName(c.name)
		}
		if err == nil {
			err = c.backend.clients.join(ctx, caller.ClientID)
		}
		if !caller.User {
			c.masker = c.masker.With(c.envSecrets()...)
		}
		if err == nil {
			result, err = work(c)
		}
		if err != nil && ctx.Err() != nil {
			c.keepRecording()
		}
		if _, hasNotes := any(result).(interface{ Noticed() []string }); hasNotes {
			c.noteMove()
			c.introduce(introduction, err)
		}
		if c.noteWarnings(err); err != nil {
			return *new(R), c.failure(c.blameDeletion(err))
		}
		if notes, ok := any(&result).(interface{ addNotices([]string) }); ok {
			notes.addNotices(c.notices)
		}
		if c.masker != nil {
			maskAll(c.masker, reflect.ValueOf(&result).Elem())
		}
		return result, nil
	})
}

func (c *call) noteConfiguration() {
	if !c.caller.Remote {
		c.note(c.loaded.Stale)
	} else if c.loaded.Stale != "" { // The cause may quote the operator's file.
		c.note("The server's configuration no longer loads, so the last good one stays in force. Tell its operator, whose log says why.")
	}
	if now, opened := c.loaded.Config.Store, c.backend.opened; now.Database != opened.Database || now.Blobs != opened.Blobs {
		c.note("The configuration names another store now, which takes effect when this server is restarted.")
	}
}

// noteWarnings puts a new configuration's warnings in one result, since nobody reads a server's log. A
// result that asks for approval does not count: the client may be shown a prompt in its place.
func (c *call) noteWarnings(failure error) {
	if options := &c.service.options; !options.Serving || options.Shared || c.backend.told.Load() == c.loaded {
		return
	}
	if !errors.Is(failure, errs.ApprovalRequired) {
		c.backend.told.Store(c.loaded)
	}
	if warnings := c.loaded.Warnings; len(warnings) > 0 {
		c.note(fmt.Sprintf("Tell the user that `sandbox-mcp config` shows %s. The first: %s.", text.Count(len(warnings), "warning"), remark(warnings[0])))
	}
}

func (c *call) failure(err error) error {
	failed := &callError{cause: err, message: c.masker.MaskCut(err.Error())}
	if conflict, ok := errors.AsType[*workspace.ConflictError](err); ok {
		failed.conflicts = c.layout.allShown(conflict.Paths)
		failed.message = c.masker.Mask(strings.Replace(err.Error(), conflict.Error(), conflict.Naming(failed.conflicts), 1))
	}
	if absent, ok := errors.AsType[*workspace.AbsentError](err); ok {
		failed.message = c.masker.Mask(strings.Replace(err.Error(), absent.Error(), absent.Naming(c.layout.shown(absent.Path)), 1))
	}
	if errors.Is(err, wire.ErrLost) {
		c.note("The sandbox was stopped, removed or killed during the call. The next call starts it again.")
	}
	if errs.ClassOf(err) == errs.Internal && (errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)) {
		failed.cause = errs.Unavailable.Errorf("%w", err)
	}
	failed.notices = c.notices
	maskAll(c.masker, reflect.ValueOf(failed.notices))
	maskAll(c.masker, reflect.ValueOf(failed.conflicts))
	return failed
}

func (c *call) note(notice string) {
	if notice != "" && !slices.Contains(c.notices, notice) {
		c.notices = append(c.notices, notice)
	}
}

func (c *call) ref() sandbox.Ref  { return sandbox.Ref{Tenant: c.caller.Tenant, Name: c.name} }
func (c *call) scope() gate.Scope { return scopeOf(c.loaded, c.ref()) }

func (c *call) needUser(action string) error {
	if !c.caller.User {
		return errs.Denied.Errorf("only a person can %s, on the command line or the review page", action)
	}
	return nil
}

// mayCreate reports whether the sandbox is made if it is unknown. A name that a person typed is more
// likely mistyped than new, unless the command is one that starts work.
func (c *call) mayCreate() bool {
	if c.name != cmp.Or(c.caller.Sandbox, DefaultSandbox) {
		return false
	}
	return !c.caller.User || c.name == DefaultSandbox || !slices.Contains([]string{toolApply, "diff", "pull", "restore", "history", "process"}, c.tool)
}

// unjudged is an action that the policy has no say in, since it stays within the sandbox.
func unjudged(subject string) gate.Action {
	return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, "no rule applies")}
}

// digest stands for the exact arguments of a call, and more. Clear the request's Target first: the
// approval's scope binds the sandbox, however the call names it.
func digest(request any, more ...string) string {
	encoded, _ := json.Marshal(request) // a request is plain data
	return gate.Digest(append(more, string(encoded))...)
}

// pass puts an action through the gate.
func (c *call) pass(ctx context.Context, action gate.Action) error {
	// Nobody should be asked about a call that cannot run.
	if action.Verdict.Decision == policy.Ask && c.conn == nil {
		if _, err := c.history(ctx); err != nil && (!errors.Is(err, errs.NotFound) || !c.mayCreate()) {
			return err
		}
	}
	action.Scope, action.Client, action.Tool, action.Masker = c.scope(), c.caller.Client, c.tool, c.backend.maskerOf(c.loaded)
	return c.backend.gate.Check(ctx, action)
}

// enter passes the gate and then prepares the sandbox, so that a refused call makes and pulls nothing.
func (c *call) enter(ctx context.Context, action gate.Action) error {
	if err := c.pass(ctx, action); err != nil {
		return err
	}
	return c.prepare(ctx)
}

// prepare opens the sandbox, lets it follow the project, and sees to its set-up.
func (c *call) prepare(ctx context.Context) error {
	for retry := true; ; retry = false {
		if err := c.open(ctx); err != nil {
			return err
		}
		waited := c.awaitLateRecordings(ctx)
		var (
			notices []string
			err     error
		)
		// Following the project would have to wait for a checkpoint that is being taken.
		if len(c.backend.late.running(c.conn)) == 0 {
			c.noteLateRecordings()
			notices, err = c.conn.Prepare(c.reporting(ctx))
		}
		if retry && errors.Is(err, wire.ErrLost) {
			continue // nothing has run yet
		}
		for _, notice := range notices {
			c.note(notice)
		}
		if err != nil {
			return err
		}
		// The set-up may write .env files, and its error may quote them.
		errSetUp := c.setUp(ctx)
		err = c.maskEnvFiles(ctx)
		c.began = time.Now()
		c.due = c.began.Add(cmp.Or(c.patience, DefaultWait) - waited)
		if !retry || errSetUp != nil || !errors.Is(err, wire.ErrLost) {
			return cmp.Or(errSetUp, err)
		}
	}
}

func (c *call) open(ctx context.Context) error {
	if err := c.loaded.CheckProject(); err != nil {
		return err
	}
	reach := c.backend.manager.Open
	if c.mayCreate() {
		reach = c.backend.manager.Ensure
	}
	conn, err := reach(c.reporting(ctx), c.loaded, c.ref())
	if err != nil {
		return err
	}
	if err := conn.RestoreOnly(); err != nil && c.tool != "restore" {
		for _, notice := range conn.Notices() {
			c.note(notice)
		}
		return err
	}
	c.use(conn)
	return nil
}

func (c *call) use(conn *sandbox.Conn) {
	c.conn, c.layout = conn, layoutIn(c.loaded, conn)
	if conn.Unisolated {
		c.note("No isolation: the provider local runs commands on the host, with the user's files and network.")
	}
}

func (c *call) reporting(ctx context.Context) context.Context {
	report := c.caller.Progress
	if report == nil {
		return ctx
	}
	masker := c.masker
	return sandbox.WithProgress(ctx, func(step string, done, total int64) { report(Progress{masker.Mask(step), done, total}) })
}

// history returns the sandbox's history, even with errs.NotFound, and starts nothing.
func (c *call) history(ctx context.Context) (workspace.History, error) {
	return c.backend.manager.History(ctx, c.loaded, c.ref())
}

// afterwards returns the context in which to record what a call did.
func afterwards(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() == nil {
		return ctx, func() {}
	}
	return context.WithTimeout(context.WithoutCancel(ctx), lastWords)
}

func (c *call) cause(subject string) workspace.Cause {
	whole := c.tool
	if subject != "" {
		whole += ": " + c.masker.Mask(subject)
	}
	const maxSummary = 1000 // the workspace shortens it further
	return workspace.Cause{
		Author: c.caller.ClientID, Summary: strings.Join(strings.Fields(text.Head(whole, maxSummary)), " "), Call: whole,
		Action: c.action, Began: c.began,
	}
}

// audit records something that has already happened.
func (c *call) audit(ctx context.Context, entry audit.Entry) error {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	scope := c.scope()
	entry.Tenant, entry.Project, entry.Sandbox, entry.Client, entry.Tool = scope.Tenant, scope.Project, scope.Sandbox, c.caller.Client, c.tool
	masker := c.backend.maskerOf(c.loaded)
	entry.Subject, entry.Detail = masker.Mask(entry.Subject), masker.MaskCut(entry.Detail)
	return c.backend.store.Audit().Append(ctx, entry)
}
