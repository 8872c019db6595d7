package proc

import (
	"context"
	"errors"
	"io"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/output"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	inputTimeout  = 10 * time.Second      // for a process to take its input
	answerSilence = 50 * time.Millisecond // of silence, after which an answer counts as complete
)

// Handle serves the methods about processes.
func (t *Table) Handle(mux *wire.Mux) {
	wire.Exec.Handle(mux, t.exec)
	wire.Attach.Handle(mux, t.attach)
	wire.ProcessList.Handle(mux, t.list)
	wire.ProcessOutput.Handle(mux, t.output)
	wire.ProcessWait.Handle(mux, t.wait)
	wire.ProcessInput.Handle(mux, t.input)
	wire.ProcessKill.Handle(mux, t.kill)
	wire.ProcessSignal.Handle(mux, t.signal)
	wire.ProcessResize.Handle(mux, t.resize)
	wire.KillOwned.Handle(mux, t.killOwned)
	wire.SetQuota.Handle(mux, t.quota.set)
	wire.Hold.Handle(mux, t.hold)
	wire.Questions.Handle(mux, t.questions.watch)
	wire.Asked.Handle(mux, func(_ context.Context, number uint64) (wire.None, error) {
		t.questions.finish(number)
		return wire.None{}, nil
	})
	wire.PostNotice.Handle(mux, func(_ context.Context, notice wire.Notice) (wire.None, error) {
		t.postNotice(notice)
		return wire.None{}, nil
	})
}

func (t *Table) exec(ctx context.Context, request wire.ExecRequest) (wire.Result, error) {
	beside := t.activity.begin()
	defer t.activity.end()
	defer t.Around(ctx, request)()
	p, err := t.start(ctx, request, request.Background || request.TTY, beside, nil)
	if err != nil {
		return wire.Result{}, err
	}
	if request.Background {
		return wire.Result{Process: p.id, Running: true, Beside: beside}, nil
	}
	// A caller whose timeout is no longer than its wait expects to see the timeout.
	if request.Timeout > 0 && request.Timeout <= request.Wait {
		request.Wait = request.Timeout + killTimeout
	}
	waiting, cancel := p.waitClock.withTimeout(context.Background(), request.Wait)
	defer cancel()
	select {
	case <-p.done:
	case <-waiting.Done():
	case <-ctx.Done():
		p.end(&p.killed)
		return wire.Result{}, ctx.Err()
	}
	result := t.finalResult(p, request.Excerpt)
	if result.Running {
		t.activity.addOverdue(p.id)
	}
	return result, nil
}

// finalResult returns the result of the call that started p, and forgets p if that result says all there is to know.
func (t *Table) finalResult(p *process, excerpt int) wire.Result {
	finished := p.finished()
	result := t.result(p, excerpt)
	if finished && !result.Truncated && !result.TimedOut && !result.Killed {
		t.forget(p)
		result.Process = ""
	}
	return result
}

// attach runs a command with its input and output on the stream.
func (t *Table) attach(ctx context.Context, request wire.ExecRequest, stream *wire.Stream) error {
	beside := t.activity.begin()
	after := t.Around(ctx, request)
	endCall := sync.OnceFunc(func() {
		after()
		t.activity.end()
	})
	defer endCall()
	announced := make(chan struct{})
	p, err := t.start(ctx, request, true, beside, func(from output.Stream, data []byte) {
		<-announced
		event := wire.AttachEvent{Stdout: data}
		if from == output.Stderr {
			event = wire.AttachEvent{Stderr: data}
		}
		_ = stream.Send(event) // It fails only with ctx.
	})
	if err != nil {
		return err
	}
	_ = stream.Send(wire.AttachEvent{Process: p.id})
	close(announced)
	stream.Go(func() { feed(ctx, p.input, stream) })
	select {
	case <-p.done:
		result := t.finalResult(p, request.Excerpt)
		endCall() // The host acts on the result at once.
		return stream.Send(wire.AttachEvent{Result: &result})
	case <-ctx.Done():
		p.end(&p.killed)
		return ctx.Err()
	}
}

// feed copies from to a command's input. What the command does not want is dropped.
func feed(ctx context.Context, in *input, from io.Reader) {
	buffer := make([]byte, pumpBuffer)
	for {
		n, err := from.Read(buffer)
		_, _ = in.write(ctx, buffer[:n], errors.Is(err, io.EOF))
		if err != nil {
			return
		}
	}
}

func (t *Table) list(context.Context, wire.None) ([]wire.ProcessInfo, error) {
	var list []wire.ProcessInfo
	for _, p := range t.all() {
		state, size := t.state(p), p.log.End()
		list = append(list, wire.ProcessInfo{
			Process: p.id, Command: p.title, TTY: p.tty, Started: p.started,
			Running: state.Running, ExitCode: state.ExitCode, TimedOut: state.TimedOut, Duration: state.Duration,
			OutputBytes: size[output.Stdout] + size[output.Stderr],
		})
	}
	return append(list, t.listDaemons()...), nil
}

// findWithPattern gives a nil pattern for an empty one.
func (t *Table) findWithPattern(id, pattern string) (*process, *regexp.Regexp, error) {
	p, err := t.find(id)
	if err != nil || pattern == "" {
		return p, nil, err
	}
	compiled, err := regexp.Compile(pattern)
	if err != nil {
		return nil, nil, errs.InvalidArgument.Errorf("pattern is not an RE2 expression: %w", err)
	}
	return p, compiled, nil
}

func (t *Table) output(ctx context.Context, request wire.OutputRequest) (wire.Result, error) {
	p, pattern, err := t.findWithPattern(request.Process, request.Pattern)
	if err != nil {
		return wire.Result{}, err
	}
	if request.Offset < 0 || request.Limit < 0 {
		return wire.Result{}, errs.InvalidArgument.Errorf("offset and limit count lines, and cannot be negative")
	}
	result := t.state(p)
	query := output.Query{Offset: request.Offset, Limit: request.Limit, Pattern: pattern, Budget: budget(request.Excerpt)}
	query.Budget = min(query.Budget, wire.MaxElements) // Each line has a number in the result.
	stdout, stderr := p.log.Pages(ctx, query)
	result.Stdout, result.StdoutLines = stdout.Text, stdout.Numbers
	result.Stderr, result.StderrLines = stderr.Text, stderr.Numbers
	result.NextOffset = min(stdout.Next, stderr.Next)
	if result.NextOffset == 0 {
		result.NextOffset = max(stdout.Next, stderr.Next)
	}
	result.Truncated = result.NextOffset > 0 || stdout.Cut || stderr.Cut
	return result, ctx.Err()
}

func (t *Table) wait(ctx context.Context, request wire.WaitRequest) (wire.Result, error) {
	p, pattern, err := t.findWithPattern(request.Process, request.Pattern)
	if err != nil {
		return wire.Result{}, err
	}
	ctx, cancel := p.waitClock.withTimeout(ctx, request.Wait)
	defer cancel()
	matched := false
	if pattern != nil {
		matched = p.awaitMatch(ctx, pattern)
	} else {
		select {
		case <-p.done:
		case <-ctx.Done():
		}
	}
	result := t.result(p, wire.DefaultExcerpt)
	result.Matched = matched
	t.activity.refresh()
	return result, nil
}

// awaitMatch waits as long as anything holds the output, such as a server that the shell left behind.
func (p *process) awaitMatch(ctx context.Context, pattern *regexp.Regexp) bool {
	p.mu.Lock()
	mark := p.lastInput
	p.mu.Unlock()
	ends := []<-chan struct{}{p.done}
	for _, pump := range p.pumps {
		ends = append(ends, pump.ended)
	}
	for {
		changed := p.log.Changed()
		// Even the shortest wait looks once.
		if found := p.log.Find(context.WithoutCancel(ctx), &mark, pattern); found || len(ends) == 0 || ctx.Err() != nil {
			return found
		}
		select {
		case <-changed:
		case <-ends[0]:
			ends = ends[1:]
		case <-ctx.Done():
		}
	}
}

func (t *Table) input(ctx context.Context, request wire.InputRequest) (wire.Result, error) {
	p, err := t.find(request.Process)
	if err != nil {
		return wire.Result{}, err
	}
	if p.input == nil {
		return wire.Result{}, errs.Conflict.Errorf("process %s: %w; start a command with background or tty to keep it open", p.id, errInputClosed)
	}
	if len(request.Data) > 0 {
		if p.finished() { // A terminal would still take it, until it is closed a moment later.
			return wire.Result{}, errs.Conflict.Errorf("process %s: %w; it has ended", p.id, errInputClosed)
		}
		p.mu.Lock()
		p.lastInput = p.log.End()
		p.mu.Unlock()
	}
	answered := p.log.Changed()
	writing, cancel := context.WithTimeout(ctx, inputTimeout)
	defer cancel()
	n, err := p.input.write(writing, request.Data, request.Close)
	if errors.Is(err, context.DeadlineExceeded) {
		return wire.Result{}, errs.Unavailable.Errorf("process %s is not reading its input: it took %d of %d bytes; send the rest later", p.id, n, len(request.Data))
	} else if err != nil {
		return wire.Result{}, errs.Conflict.Errorf("process %s: %w; it has ended, or its input was closed before", p.id, err)
	}
	if request.Wait > 0 {
		waiting, cancel := p.waitClock.withTimeout(ctx, request.Wait)
		defer cancel()
		p.awaitAnswer(waiting, answered)
	}
	return t.result(p, wire.DefaultExcerpt), nil
}

func (p *process) awaitAnswer(ctx context.Context, changed <-chan struct{}) {
	var silence <-chan time.Time
	for {
		select {
		case <-changed:
			changed, silence = p.log.Changed(), time.After(answerSilence)
			continue
		case <-silence:
		case <-p.done:
		case <-ctx.Done():
		}
		return
	}
}

func (t *Table) kill(ctx context.Context, request wire.ProcessRequest) (wire.Result, error) {
	if t.isDaemonID(request.Process) {
		defer t.activity.refresh()
		return t.killDaemon(request.Process)
	}
	p, err := t.find(request.Process)
	if err != nil {
		return wire.Result{}, err
	}
	p.end(&p.killed)
	return t.wait(ctx, wire.WaitRequest{Process: p.id, Wait: killTimeout})
}

func (t *Table) killOwned(_ context.Context, owner string) (wire.None, error) {
	t.spawning.Lock()
	mark, known := t.owners[owner]
	t.spawning.Unlock()
	if !known {
		return wire.None{}, nil
	}
	owned := slices.DeleteFunc(t.all(), func(p *process) bool { return p.owner != owner })
	for _, p := range owned {
		p.mu.Lock()
		p.killed = p.killed || !poll.Closed(p.exited)
		p.mu.Unlock()
	}
	f := familyOf(owned...)
	f.owners = []tag{mark}
	f.end()
	return wire.None{}, nil
}

func (t *Table) signal(_ context.Context, request wire.SignalRequest) (wire.None, error) {
	p, err := t.find(request.Process)
	if err != nil {
		return wire.None{}, err
	}
	number := unix.SignalNum(request.Signal)
	if number == 0 {
		return wire.None{}, errs.InvalidArgument.Errorf("%q is not a signal; name one as in SIGINT", request.Signal)
	}
	t.spawning.Lock() // A process id cannot be reused before it is reaped.
	defer t.spawning.Unlock()
	if !poll.Closed(p.exited) {
		_ = syscall.Kill(-p.pid, number)
	}
	return wire.None{}, nil
}

func (t *Table) resize(_ context.Context, request wire.ResizeRequest) (wire.None, error) {
	p, err := t.find(request.Process)
	if err != nil {
		return wire.None{}, err
	}
	if !p.tty {
		return wire.None{}, errs.InvalidArgument.Errorf("process %s has no terminal", p.id)
	}
	if err := resize(p.input.file, request.Size); err != nil && !poll.Closed(p.exited) {
		return wire.None{}, err
	}
	return wire.None{}, nil
}
