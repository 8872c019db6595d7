package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// checkpointGrace is how long a call whose time is up, or whose caller has gone, still waits for its checkpoint.
const checkpointGrace = 2 * time.Second

// A recording is a checkpoint that is being taken. It does not end with the call that began it.
type recording struct {
	conn    *sandbox.Conn
	summary string
	done    chan struct{}

	// These are set once it is done.
	outcome workspace.Outcome
	err     error
}

// wait reports whether the recording was done before ctx ended.
func (r *recording) wait(ctx context.Context) bool {
	select {
	case <-r.done:
	case <-ctx.Done():
	}
	return r.isDone()
}

func (r *recording) isDone() bool { return poll.Closed(r.done) }

// lateRecordings are those whose calls have returned, until a later result tells how they ended.
type lateRecordings struct {
	mu   sync.Mutex
	list []*recording
}

func (l *lateRecordings) add(r *recording) {
	const most = 1000 // of those that are done, for sandboxes that nobody calls again
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.list) >= most {
		l.list = slices.DeleteFunc(l.list, (*recording).isDone)
	}
	l.list = append(l.list, r)
}

// running returns those that are not done: of one sandbox, or with nil of all.
func (l *lateRecordings) running(conn *sandbox.Conn) []*recording {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.list), func(r *recording) bool { return r.isDone() || conn != nil && !r.isOf(conn.Info) })
}

// isOf reports whether it is of that sandbox, on whichever connection.
func (r *recording) isOf(info sandbox.Info) bool {
	return r.conn.Tenant == info.Tenant && r.conn.History == info.History
}

// forget drops those of a sandbox that was removed, so that the next of its name is not told of them.
func (l *lateRecordings) forget(info sandbox.Info) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.list = slices.DeleteFunc(l.list, func(r *recording) bool { return r.isOf(info) })
}

// takeDone returns, once, those of a sandbox that are done.
func (l *lateRecordings) takeDone(conn *sandbox.Conn) (done []*recording) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.list = slices.DeleteFunc(l.list, func(r *recording) bool {
		taken := r.isOf(conn.Info) && r.isDone()
		if taken {
			done = append(done, r)
		}
		return taken
	})
	return done
}

// finishRecordings keeps a process that ends from throwing away the checkpoints that it has begun.
func (b *backend) finishRecordings(ctx context.Context) {
	for _, r := range b.late.running(nil) {
		b.service.options.Log.Warn("waiting for a checkpoint to be finished", "sandbox", r.conn.Name)
		r.wait(ctx)
	}
}

// A recorder takes a checkpoint.
type recorder func(context.Context, workspace.Cause) (workspace.Outcome, error)

// startRecording runs work until it is done, the sandbox's connection ends, or the service is closed.
func (c *allowedCall) startRecording(cause workspace.Cause, work recorder) *recording {
	r := &recording{conn: c.conn, summary: text.Shorten(cause.Summary, maxQuoted), done: make(chan struct{})}
	life := c.backend.service.options.Memory.For(c.backend.life, c.caller.Tenant)
	earlier, masker := c.backend.late.running(c.conn), c.recordMasker()
	c.backend.tasks.Go(func() {
		defer close(r.done)
		// In order, so that each change goes to the call that made it.
		for _, before := range earlier {
			<-before.done
		}
		r.outcome, r.err = work(life, cause)
		c.backend.noteUnsaved(life, r.conn, r.err, masker)
	})
	return r
}

// awaitRecording reports whether r is done in time. If not, a later call tells how it ended.
func (c *allowedCall) awaitRecording(ctx context.Context, r *recording) bool {
	if r.wait(ctx) {
		return true
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkpointGrace)
	defer cancel()
	if r.wait(grace) {
		return true
	}
	c.backend.late.add(r)
	return false
}

// writerCounts tells whether calls of this process that change a sandbox's files overlap. The guest can tell only
// of commands, and not of the time between a command's end and its checkpoint.
type writerCounts struct {
	mu     sync.Mutex
	counts map[sandbox.Ref]*writerCount
}

type writerCount struct{ present, ever int }

// enter counts a call until it calls leave. Overlapped reports whether another was counted at any time since.
func (w *writerCounts) enter(ref sandbox.Ref) (overlapped func() bool, leave func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.counts == nil {
		w.counts = map[sandbox.Ref]*writerCount{}
	}
	count := cmp.Or(w.counts[ref], &writerCount{})
	w.counts[ref] = count
	count.present++
	count.ever++
	// The count is dropped when the last call leaves, so it stays at one only for a call that is alone.
	overlapped = func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return count.ever > 1
	}
	return overlapped, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if count.present--; count.present == 0 {
			delete(w.counts, ref)
		}
	}
}

// recordCommand takes the checkpoint after a command, which may have changed or made .env files. It returns
// the checkpoint's id if there was anything to record. Beside is that of [wire.Result].
func (c *allowedCall) recordCommand(ctx context.Context, subject string, beside bool) (_ Changes, checkpoint string) {
	// If the sandbox cannot answer, the checkpoint says so, and all that was known is still masked.
	if c.scan == nil && len(c.envSecrets(c.conn.Ref)) > 0 {
		_ = c.maskSandboxEnv(ctx, envfile.Query{})
	}
	outcome, recorded := c.checkpointWith(ctx, subject, func(ctx context.Context, cause workspace.Cause) (workspace.Outcome, error) {
		if c.othersWrote == nil || cause.Action == workspace.Watches { // The command was at work before this call, or has only just begun.
			outcome, err := c.conn.Workspace.Record(ctx, cause)
			outcome.Shared = beside && outcome.Count > 0
			return outcome, err
		}
		return c.conn.Workspace.RecordCommand(ctx, cause, func() bool { return beside || c.othersWrote() })
	})
	if len(outcome.Earlier) > 0 {
		c.note("Before this command began, others changed: " + some(c.layout.allShown(outcome.Earlier)) + ".")
	}
	// The list of changes cannot tell whether to ask, since the checkpoint of another call may have taken this one's.
	if recorded && c.envFiles != nil && c.envFiles.is(outcome.EnvFiles) {
		c.maskEnvValues(c.envFiles.values) // This adds what other calls have learned meanwhile.
	} else {
		_ = c.maskSandboxEnv(ctx, envfile.Query{Search: !recorded})
	}
	return c.layout.outcome(outcome), outcome.Checkpoint
}

// cause describes the call for a checkpoint.
func (c *allowedCall) cause(subject string) workspace.Cause {
	whole := c.tool
	if subject != "" {
		whole += ": " + c.masker.Mask(subject)
	}
	const maxSummary = 1000 // the workspace shortens it further
	return workspace.Cause{
		Author: c.caller.ClientID, Summary: strings.Join(strings.Fields(text.Head(whole, maxSummary)), " "), Call: whole,
		Action: c.needs.effect, Began: c.began,
	}
}

// checkpoint runs when the call's work is done, so a failure is only a notice. A person's call waits for
// it, since that process may end with the call. Any other returns when it is due.
func (c *allowedCall) checkpoint(ctx context.Context, subject string) (_ workspace.Outcome, recorded bool) {
	return c.checkpointWith(ctx, subject, c.conn.Workspace.Record)
}

func (c *allowedCall) checkpointWith(ctx context.Context, subject string, record recorder) (_ workspace.Outcome, recorded bool) {
	defer c.conn.SaveHomeSoon()
	if c.caller.RecordsLater {
		return workspace.Outcome{}, false
	}
	if !c.caller.User {
		due := c.due
		if len(c.backend.late.running(c.conn)) > 0 {
			due = time.Now() // It has to queue behind a slow one.
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, due)
		defer cancel()
	}
	cause := c.cause(subject)
	cause.Scan, c.scan = c.scan, nil
	r := c.startRecording(cause, record)
	finished := c.awaitRecording(ctx, r)
	c.noteLateRecordings()
	if !finished {
		c.note("The checkpoint of this call is still being taken, in the background, so its changes are not listed yet. A later result will list them.")
		return workspace.Outcome{}, false
	}
	c.noteRecording(r, "this call")
	return r.outcome, r.err == nil
}

func (c *call) noteRecording(r *recording, after string) {
	c.note(r.outcome.Notices...)
	switch {
	case errors.Is(r.err, errs.LimitExceeded):
		c.note(fmt.Sprintf("The workspace is no longer checkpointed, so changes cannot be undone: %v.", r.err))
	case r.err != nil:
		c.note(fmt.Sprintf("No checkpoint was taken after %s (%s): %v. The next call tries again.", after, errs.ClassOf(r.err), r.err))
	}
}

// noteLateRecordings tells how the checkpoints of earlier calls ended.
func (c *allowedCall) noteLateRecordings() {
	for _, r := range c.backend.late.takeDone(c.conn) {
		if errors.Is(r.err, wire.ErrLost) {
			c.note(fmt.Sprintf("The sandbox was stopped before the checkpoint of %q was done. What it still has of those changes goes into a later one.", r.summary))
			continue
		}
		c.noteRecording(r, fmt.Sprintf("%q", r.summary))
		if r.err != nil || r.outcome.Checkpoint == "" {
			continue
		}
		const shown = 10
		var paths []string
		for _, change := range r.outcome.Changed[:min(len(r.outcome.Changed), shown)] {
			paths = append(paths, change.Path)
		}
		notice := fmt.Sprintf("The checkpoint of %q is done: %s, with %s", r.summary, r.outcome.Checkpoint, text.Count(r.outcome.Count, "changed file"))
		if len(paths) > 0 {
			notice += ", such as " + text.Some(c.layout.allShown(paths), shown)
		}
		c.note(notice + ".")
	}
}

// awaitLateRecordings lets the checkpoints of earlier calls finish before this one changes files. It
// returns how long it waited. An agent's call gives them at most half of its own wait, and then goes ahead.
func (c *allowedCall) awaitLateRecordings(ctx context.Context) time.Duration {
	running := c.backend.late.running(c.conn)
	if len(running) == 0 || !c.needs.changesFiles && !c.needs.storesState {
		return 0
	}
	started := time.Now()
	if c.needs.changesFiles && !c.caller.User {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cmp.Or(c.needs.wait, DefaultWait)/2)
		defer cancel()
	}
	overtaken := slices.ContainsFunc(running, func(r *recording) bool { return !r.wait(ctx) })
	if overtaken && c.needs.changesFiles {
		c.note("An earlier call's checkpoint was still being taken when this call began, so it may come to hold this call's changes too.")
	}
	return time.Since(started)
}

// keepRecording follows a call that was cancelled while it may have been storing large files. Without it,
// each retry would start afresh, and time out as well.
func (c *allowedCall) keepRecording() {
	if c.conn != nil && !c.caller.User && c.needs.storesState && len(c.backend.late.running(c.conn)) == 0 {
		cause := workspace.Cause{Summary: "changes since the last call", Action: workspace.Watches}
		c.backend.late.add(c.startRecording(cause, c.conn.Workspace.Record))
	}
}
