package service

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// An operation declares one thing that can be done with a sandbox. It has either judge and run, or query.
//
// Only run gets an [allowedCall], which is the one way to the sandbox itself, and only [take] makes one.
type operation[R any] struct {
	tool   string // its name in approvals, checkpoints and the audit log
	target Target
	needs  needs

	// judge checks the arguments, and returns what is about to be done with the policy's verdict on it.
	judge func(*call) (gate.Action, error)
	// run does it, once the gate has allowed it.
	run func(*allowedCall) (R, error)

	// query answers from what is stored, and changes nothing. It is neither judged nor audited.
	query func(*call) (R, error)

	// judgeInPlace, if set, replaces the action where the workspace is the user's own folder.
	judgeInPlace func(*call, workspaceReader) (gate.Action, error)
	// plan is for an operation that writes to the project. It says what to apply, and [take] plans that, approves
	// it and writes it. Run then only reports [allowedCall.applied].
	plan func(*call) (_ workspace.ApplyRequest, subject string, _ error)
	// judgePlan, if set, moves the gate's decision to when the plan shows what would be written. Judge can then only
	// deny the operation outright.
	judgePlan func(*call, *workspace.Plan) (gate.Action, error)
	// ask, if set, holds the call while a person is asked, and reports whether they have answered. Without
	// it, a call that needs approval fails at once, and its caller repeats it later.
	ask func(gate.Approval) bool
	// unaudited keeps an allowed action out of the audit log. It is for one that neither changes the workspace nor
	// shows a file's content, and that a client does so often that it would bury the others.
	unaudited bool
}

// needs are what an operation asks of the path. The zero value suits one that only deals with the manager.
type needs struct {
	// sandbox has the sandbox started, brought up to date with the project and set up before run.
	sandbox bool
	// oneTrip is for a run that starts its work with [callGuest], [callAndScan] or [allowedCall.runAttached], shows
	// nothing of the sandbox before that, and can be repeated up to there.
	oneTrip bool
	// existing is for an operation on earlier work. A name that a person typed for it is more likely
	// mistyped than new, so no sandbox is made for that name.
	existing bool
	// restoreOnly accepts a sandbox that may serve nothing but a restore.
	restoreOnly bool

	setup sandbox.SetupNeed
	// written is the path that a file tool is about to write. One in the home folder needs more of the set-up.
	written string
	// wait is how long the caller waits for the result. Zero is [DefaultWait].
	wait time.Duration

	// changesFiles and storesState both wait for the checkpoints of earlier calls. The second is for an
	// operation that stores the workspace's present state before it does its work.
	changesFiles, storesState bool
	// effect lets the checkpoint tell the operation's own changes from those of background processes.
	effect workspace.Action
	// showsContent is for a result with output or content, in which the secrets of the sandbox's .env files
	// are masked for a person too.
	showsContent bool
}

// A workspaceReader is the part of a workspace that an operation may use before the gate has allowed it.
type workspaceReader interface {
	Recent(ctx context.Context, limit int) ([]checkpoint.Checkpoint, error)
	Find(ctx context.Context, name string) (*checkpoint.Checkpoint, error)
	Diff(ctx context.Context, request workspace.DiffRequest, use func(*workspace.Difference) error) error
	CheckRestore(ctx context.Context, name string) error
}

// perform takes a caller's operation along the path. The result, or the error, carries the call's notices.
// Its twin for what comes from inside a sandbox is [Perform].
func perform[R any](ctx context.Context, s *Service, caller Caller, op operation[R]) (result R, _ error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return result, err
	}
	c.masker = c.recordMasker()
	c.noteConfiguration()
	c.noteDeletion()
	introduction, err := c.chooseSandbox(ctx, op.target)
	c.scope.Sandbox = c.name
	if !caller.User {
		c.masker = c.masker.With(c.envSecrets(c.ref())...)
	}
	if err == nil {
		err = sandbox.CheckName(c.name)
	}
	if err == nil && caller.ClientID != "" {
		if err = c.backend.locks.hold(ctx, clientLock(caller.ClientID)); err != nil {
			err = fmt.Errorf("register the client: %w", err)
		}
	}
	if err == nil {
		result, err = take(ctx, c, op)
	}

	// What is told only once must not go to a result that has no room for it.
	notes, hasNotes := any(&result).(interface{ addNotices([]string) })
	if hasNotes {
		c.noteMove()
		c.introduce(introduction, err)
		c.dropToldNotes(err)
		notes.addNotices(c.notices)
	}
	return masked(c, result, c.blameDeletion(err))
}

// take is the one path of every action: judge, approve, run and audit. Its callers mask what it returns.
func take[R any](ctx context.Context, c *call, op operation[R]) (result R, err error) {
	c.id, c.tool, c.needs = rand.Text(), op.tool, op.needs
	if op.query != nil {
		return op.query(c)
	}
	allowed := &allowedCall{call: c}
	defer allowed.stopAsking()
	defer allowed.releaseMemory()
	defer func() {
		if err != nil && ctx.Err() != nil {
			allowed.keepRecording()
		}
	}()

	// Judge.
	action, err := op.judge(c)
	if err == nil && op.judgeInPlace != nil && c.loaded.Config.Workspace.Strategy == config.StrategyNone {
		// A sandbox that is past a limit still has its former strategy, so the connection has the last word.
		if err = allowed.connect(ctx); err == nil && allowed.conn.InPlace {
			action, err = op.judgeInPlace(c, allowed.conn.Workspace)
		}
	}
	if err != nil {
		return result, err
	}

	// Approve. This comes before the sandbox is prepared, so that a refused call makes and pulls nothing.
	waitsForPlan := op.plan != nil && op.judgePlan != nil && action.Verdict.Decision != policy.Deny
	if !waitsForPlan && (!op.unaudited || action.Verdict.Decision != policy.Allow) {
		if err := allowed.checkWorthAsking(ctx, action); err != nil {
			return result, err
		}
		if err := c.approve(ctx, action, op.ask); err != nil {
			return result, err
		}
	}
	allowed.action = action

	// Run.
	if op.needs.sandbox {
		if err := allowed.prepare(ctx); err != nil {
			return result, err
		}
	}
	if op.needs.changesFiles && allowed.conn != nil {
		var leave func()
		allowed.othersWrote, leave = c.backend.writers.enter(allowed.conn.Ref)
		defer leave()
	}
	if op.plan != nil {
		if allowed.applied, err = op.apply(ctx, allowed); err != nil {
			return result, err
		}
	}
	return runPresuming(ctx, allowed, op.run)
}

// apply is the service's only way to write a sandbox's work to the project: plan, approve and write.
func (op operation[R]) apply(ctx context.Context, c *allowedCall) (none workspace.Applied, _ error) {
	request, subject, err := op.plan(c.call)
	if err != nil {
		return none, err
	}
	pending, err := c.conn.Workspace.PlanApply(ctx, request)
	if err != nil {
		return none, err
	}
	defer pending.Close()

	// Without judgePlan the gate has decided already. A plan without a digest writes nothing.
	if op.judgePlan != nil && pending.Plan.Digest != "" {
		action, err := op.judgePlan(c.call, pending.Plan)
		if err != nil {
			return none, err
		}
		if err := c.approve(ctx, action, nil); err != nil {
			return none, err
		}
	}
	return pending.Write(ctx, c.cause(subject))
}

// checkWorthAsking fails if the action needs approval in a sandbox that neither exists nor may be made, since
// nobody should be asked about a call that cannot run.
func (c *allowedCall) checkWorthAsking(ctx context.Context, action gate.Action) error {
	if action.Verdict.Decision != policy.Ask || c.conn != nil || c.linked {
		return nil
	}
	_, err := c.history(ctx)
	if errors.Is(err, errs.NotFound) && c.mayCreate() {
		return nil
	}
	return err
}

// approve puts an action through the gate, and returns nil if it may run now.
func (c *call) approve(ctx context.Context, action gate.Action, ask func(gate.Approval) bool) error {
	action.Scope, action.Client, action.Tool, action.Masker = c.scope, c.caller.Client, c.tool, c.recordMasker()
	action.Held, action.ByPerson = ask != nil, c.caller.User
	// An equal action that was held beside this one may use the answer up, and this one then asks for its own.
	const maxRounds = 4
	for round := 0; ; round++ {
		err := c.backend.gate.Check(ctx, action)
		waiting, ok := errors.AsType[*gate.ApprovalError](err)
		if !ok || ask == nil || round == maxRounds || !ask(waiting.Approval) {
			return err
		}
	}
}

// auditEnd records how the action ended, even if its caller has gone. The gate has recorded its decision.
func (c *allowedCall) auditEnd(ctx context.Context, entry audit.Entry) {
	masker := c.recordMasker()
	entry.Tenant, entry.Project, entry.Sandbox = c.scope.Tenant, c.scope.Project, c.scope.Sandbox
	entry.Client, entry.Tool = c.caller.Client, c.tool
	entry.Subject, entry.Detail = masker.Mask(c.action.Subject), masker.MaskCut(entry.Detail)
	ctx, cancel := withGrace(ctx)
	defer cancel()
	if err := c.backend.store.Audit().Append(ctx, entry); err != nil {
		c.note(fmt.Sprintf("The audit log lacks the end of this command: %v.", err))
	}
}

// askedByUser is an action that needs no approval, since a person has asked for it themselves.
func askedByUser(subject string) gate.Action {
	return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, "the user asked for it")}
}

// unjudged is an action that the policy has no say in, since it stays within the sandbox. The gate still audits it.
func unjudged(subject string) gate.Action {
	return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, "no rule applies")}
}

// always is the judge of an operation that has no arguments to check, and is [unjudged].
func always(subject string) func(*call) (gate.Action, error) {
	return func(*call) (gate.Action, error) { return unjudged(subject), nil }
}

// digest stands for the exact arguments of a call, and more. Clear the request's Target first: the
// approval's scope binds the sandbox, however the call names it.
func digest(request any, more ...string) string {
	encoded, _ := json.Marshal(request) // a request is plain data
	return gate.Digest(append(more, string(encoded))...)
}
