package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// When a [Step] needs an approval, the link that serves it holds it and tells the guest. The guest stops the command's
// clocks, and passes the question to the link that started the command, which may be in another process. That link
// asks through one of its calls, and stores the answer. The first link then takes the step to the gate again.

const (
	// nextCallWait is how long a question from a background process waits for a call through which it can be asked.
	nextCallWait = time.Minute
	// reviewWait is how long a step waits for an answer on the review page.
	reviewWait = 5 * time.Minute
	// askAgainAfter is how old an open question must be before a later call puts it again. A client can drop a
	// form without a word, and its next call is the only sign of that.
	askAgainAfter = 15 * time.Second
	// answerPoll is how often the store is read for an answer that was given somewhere else.
	answerPoll = 250 * time.Millisecond

	// What a guest can make a host keep is bounded. Further questions are not asked.
	maxQuestions = 4 * wire.MaxAccepted
	maxDismissed = 4096
)

// hold keeps a step waiting while a person can answer its approval, and reports whether they have. from is
// [Step.From].
func (l *Link) hold(ctx context.Context, approval gate.Approval, from string) bool {
	peer, _ := netip.ParseAddrPort(from) // Without it, the question names every running command.
	stream, command, err := wire.OpenHold(ctx, l.Conn.Session, wire.HoldRequest{
		Approval: approval.ID, Peer: int(peer.Port()),
		Text: fmt.Sprintf("The user has yet to answer an approval that this command needs (%s). Tell them.", approval.Summary()),
	})
	if err != nil {
		return false
	}
	defer stream.Close()
	_ = l.backend.gate.SetCommand(ctx, approval, l.shownCommand(command)) // It can be answered without.
	if stream.Recv(&wire.None{}) != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, reviewWait)
	defer cancel()
	for {
		_, err := l.backend.gate.Get(ctx, approval.Tenant, approval.ID)
		if err != nil {
			return errors.Is(err, errs.NotFound)
		}
		watched, _ := l.backend.locks.heldAnywhere(ctx, reviewLock(l.scope)) // The next Get meets the same failure.
		if !watched || poll.Sleep(ctx, answerPoll) != nil {
			return false
		}
	}
}

// shownCommand makes the guest's word for a command fit to be stored and shown.
func (l *Link) shownCommand(command string) string {
	return shortLine(l.Secrets.ForRecords(l.Conn.Config()).MaskCut(command))
}

// reviewLock is held while a review page shows a project's approvals.
func reviewLock(scope gate.Scope) string { return "review/" + gate.Digest(scope.Tenant, scope.Project) }

// SetReviewing says whether a person is looking at the approvals of the caller's project. While one is, what a command
// needs approval for is held even if no call can ask.
func (s *Service) SetReviewing(ctx context.Context, caller Caller, looking bool) error {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return err
	}
	if looking {
		return c.backend.locks.hold(ctx, reviewLock(c.scope))
	}
	c.backend.locks.release(func(name string) bool { return name == reviewLock(c.scope) })
	return nil
}

// ReportRefusal puts the failure of a step in the results of the running commands, with its approval if it still needs
// one. what starts a sentence, as "The push to origin" does. Call it before the command is told.
func (l *Link) ReportRefusal(ctx context.Context, what string, refusal error) {
	l.report(ctx, wire.Notice{}, what, refusal)
}

func (l *Link) report(ctx context.Context, notice wire.Notice, what string, refusal error) {
	why := ": " + refusal.Error()
	if waiting, ok := errors.AsType[*gate.ApprovalError](refusal); ok {
		notice.Approval = waiting.ID
		why = fmt.Sprintf(": it needs approval. %s, then try again.", waiting.Advice())
	} else if errors.Is(refusal, gate.ErrRefused) {
		why = " by the user. " + gate.AfterRefusal + "."
	}
	masker := l.Secrets.ForRecords(l.Conn.Config())
	notice.Host, notice.Text = masker.Mask(notice.Host), masker.Mask(what+" was refused"+why)
	_, _ = wire.PostNotice.Call(ctx, l.Conn.Session, notice) // The command is told either way.
}

// An asker is a call whose caller can put questions to a person.
type asker struct {
	call  *call
	ctx   context.Context
	began time.Time
	turn  chan struct{}  // holds a value while a question is in front of the person
	busy  sync.WaitGroup // the questions that it has been given

	// The link's [questions.mu] guards these.
	given     int
	open      int
	completed bool // the call has done its work, and was not cancelled
	notices   []string
}

func newAsker(ctx context.Context, c *call) *asker {
	return &asker{call: c, ctx: ctx, began: time.Now(), turn: make(chan struct{}, 1)}
}

// questions is who can be asked through a link, and what is being asked.
type questions struct {
	mu      sync.Mutex
	changed chan struct{} // closed and replaced when a call arrives or a question ends
	askers  []*asker      // the calls in progress, oldest first
	// last is the latest call. If it could ask, the next one probably can too.
	last      *call
	open      map[string]*openQuestion // by approval
	dismissed map[waiter]bool
}

type openQuestion struct {
	since   time.Time
	waiters map[waiter]bool
}

// A waiter is a command that needs an approval. Once its question is dismissed, it is not put again for that command.
type waiter struct{ approval, process string }

func newQuestions() *questions {
	return &questions{changed: make(chan struct{}), open: map[string]*openQuestion{}, dismissed: map[waiter]bool{}}
}

func (q *questions) signal() {
	close(q.changed)
	q.changed = make(chan struct{})
}

// startAsking offers the call for the questions of its link, until [allowedCall.stopAsking].
func (c *allowedCall) startAsking(ctx context.Context) {
	q := c.link.questions
	q.mu.Lock()
	defer q.mu.Unlock()
	q.last = &call{backend: c.backend, loaded: c.loaded, caller: c.caller}
	if c.caller.Ask != nil {
		c.asker = newAsker(ctx, c.call)
		q.askers = append(q.askers, c.asker)
		q.signal()
	}
}

// stopAsking waits for the questions that the call has put. Except on a terminal, they stay open when their command
// gives up, so that the person's answer is not lost, and the result then tells of it.
func (c *allowedCall) stopAsking() {
	a := c.asker
	if a == nil {
		return
	}
	q := c.link.questions
	q.mu.Lock()
	q.askers = slices.DeleteFunc(q.askers, func(other *asker) bool { return other == a })
	a.completed = a.ctx.Err() == nil
	q.mu.Unlock()
	a.busy.Wait()
	c.note(a.notices...)
	c.asker = nil
}

// asked returns how many questions the call has been given, and how many of them have ended.
func (c *allowedCall) asked() (given, ended int) {
	if c.asker == nil {
		return 0, 0
	}
	c.link.questions.mu.Lock()
	defer c.link.questions.mu.Unlock()
	return c.asker.given, c.asker.given - c.asker.open
}

// watchQuestions serves the guest's questions until the connection's session ends.
func (l *Link) watchQuestions(ctx context.Context) error {
	stream, err := wire.WatchQuestions(ctx, l.Conn.Session)
	if err != nil {
		return fmt.Errorf("listen for the sandbox's questions: %w", err)
	}
	l.Go(func() {
		life, stop := context.WithCancel(l.backend.life)
		defer stop()
		context.AfterFunc(life, func() { _ = stream.Close() })
		slots := make(chan struct{}, maxQuestions)
		for {
			var question wire.Question
			if stream.Recv(&question) != nil {
				return
			}
			done := func() { _, _ = wire.Asked.Call(life, l.Conn.Session, question.Number) } // It fails only with the session.
			select {
			case slots <- struct{}{}:
				l.Go(func() {
					defer func() { <-slots }()
					defer done()
					l.serveQuestion(life, question)
				})
			default:
				done()
			}
		}
	})
	return nil
}

// serveQuestion returns when the question has been answered or dismissed, or if there is nobody to ask.
func (l *Link) serveQuestion(ctx context.Context, question wire.Question) {
	q := l.questions
	own := q.askerOf(question.Call)
	for lastSeen := time.Now(); ; {
		approval, err := l.backend.gate.Get(ctx, l.scope.Tenant, question.Approval)
		if err != nil || approval.Scope != l.scope || !approval.Held { // The guest may name any id.
			return
		}
		next := q.assign(ctx, waiter{approval.ID, question.Process}, own)
		switch {
		case next.asker != nil:
			approval.Command = l.shownCommand(question.Command)
			commandRuns := func(ctx context.Context) error {
				if next.asker == own && own.call.caller.AsksOnTerminal && l.hasEnded(ctx, question.Process) {
					return context.Canceled
				}
				return nil
			}
			q.ask(ctx, next.asker, next.question, approval, commandRuns)
			if commandRuns(ctx) != nil {
				return
			}
			lastSeen = time.Now()
			continue
		case next.question != nil:
			lastSeen = time.Now()
		case next.changed == nil || time.Since(lastSeen) > nextCallWait:
			return
		}
		select {
		case <-next.changed:
		case <-time.After(2 * answerPoll):
		case <-ctx.Done():
			return
		}
	}
}

// hasEnded asks the guest, since the end of an attached command comes after its output, which waits for the question.
func (l *Link) hasEnded(ctx context.Context, process string) bool {
	all, err := wire.ProcessList.Call(ctx, l.Conn.Session, wire.None{})
	return err == nil && !slices.ContainsFunc(all, func(p wire.ProcessInfo) bool { return p.Process == process && p.Running })
}

func (q *questions) askerOf(callID string) *asker {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.IndexFunc(q.askers, func(a *asker) bool { return a.call.id == callID }); i >= 0 {
		return q.askers[i]
	}
	return nil
}

// An assignment says what to do about a waiter. The zero value is to give up.
type assignment struct {
	asker    *asker          // ask through this call
	question *openQuestion   // the question, which without an asker somebody else is putting
	changed  <-chan struct{} // look again after this
}

// assign chooses the call through which to ask: own, which started the command, or else the newest.
func (q *questions) assign(ctx context.Context, w waiter, own *asker) assignment {
	q.mu.Lock()
	defer q.mu.Unlock()
	if own != nil && !own.completed && own.ctx.Err() != nil { // Its command is being killed.
		return assignment{}
	}
	if q.dismissed[w] {
		return assignment{}
	}
	var chosen *asker
	for _, a := range q.askers {
		if a.ctx.Err() == nil && (chosen == nil || chosen != own) {
			chosen = a
		}
	}
	open := q.open[w.approval]
	if open != nil && (chosen == nil || chosen.began.Before(open.since) || time.Since(open.since) < askAgainAfter || q.last.caller.AsksAnyTime) {
		open.waiters[w] = true
		return assignment{question: open, changed: q.changed}
	}
	switch {
	case chosen != nil:
	case q.last == nil || q.last.caller.Ask == nil:
		return assignment{}
	case q.last.caller.AsksAnyTime:
		chosen = newAsker(ctx, q.last)
	default:
		return assignment{changed: q.changed}
	}
	open = &openQuestion{since: time.Now(), waiters: map[waiter]bool{w: true}}
	q.open[w.approval] = open
	chosen.given++
	chosen.open++
	chosen.busy.Add(1)
	return assignment{asker: chosen, question: open}
}

// ask puts a question that [questions.assign] has opened, and stores the answer. It is withdrawn once wanted fails.
func (q *questions) ask(ctx context.Context, a *asker, open *openQuestion, approval gate.Approval, wanted func(context.Context) error) {
	defer a.busy.Done()
	asking, stop := poll.While(ctx, answerPoll, wanted)
	reply, withdrawn := a.put(asking, approval)
	stop()
	dismissed := reply == gate.Dismissed && !withdrawn
	var failure error
	if reply != gate.Dismissed {
		failure = a.call.storeReply(ctx, approval, reply)
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	defer q.signal()
	a.open--
	if q.open[approval.ID] == open {
		delete(q.open, approval.ID)
	}
	if dismissed || failure != nil {
		if len(q.dismissed) > maxDismissed {
			clear(q.dismissed)
		}
		for w := range open.waiters {
			q.dismissed[w] = true
		}
	}
	switch {
	case failure != nil:
		a.notices = append(a.notices, fmt.Sprintf("The user's answer about %s was not stored in full: %v.", approval.Summary(), failure))
	case !a.completed && !a.call.commandOver.Load():
	case dismissed:
		a.notices = append(a.notices, fmt.Sprintf("Nobody answered the approval for %s. %s, then try again.", approval.Summary(), approval.Advice()))
	case reply == gate.No:
		a.notices = append(a.notices, fmt.Sprintf("The user refused %s. Do not try it again.", approval.Summary()))
	case reply != gate.Dismissed:
		a.notices = append(a.notices, fmt.Sprintf("The user approved %s. If a command gave up waiting for that, run it again.", approval.Summary()))
	}
}

// put waits for the asker's turn, and asks. The question is withdrawn if the call is cancelled, or the approval is
// answered somewhere else.
func (a *asker) put(ctx context.Context, approval gate.Approval) (_ gate.Reply, withdrawn bool) {
	waits := func(ctx context.Context) error {
		_, err := a.call.backend.gate.Get(ctx, approval.Tenant, approval.ID)
		return err
	}
	asking, cancel := context.WithCancel(a.ctx)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	asking, stop := poll.While(asking, answerPoll, waits)
	defer stop()
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-asking.Done():
		return gate.Dismissed, true
	}
	if waits(asking) != nil {
		return gate.Dismissed, true
	}
	reply, err := a.call.caller.Ask(asking, approval)
	if err != nil || reply == gate.Dismissed {
		return gate.Dismissed, asking.Err() != nil
	}
	return reply, false
}

// storeReply records a person's answer. A yes holds for the sandbox even if its rule cannot be written.
func (c *call) storeReply(ctx context.Context, approval gate.Approval, reply gate.Reply) error {
	decide := c.backend.gate.Approve
	var errRule error
	switch reply {
	case gate.No:
		decide = c.backend.gate.Deny
	case gate.Always:
		errRule = c.addRule(ctx, approval.ID)
	}
	_, err := decide(ctx, approval.Tenant, approval.ID, c.caller.Client)
	if errors.Is(err, errs.NotFound) { // Another answer came first.
		return nil
	}
	return cmp.Or(err, errRule)
}
