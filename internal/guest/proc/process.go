package proc

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/output"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

const (
	// outputGrace lets a helper such as the tee in `cmd > >(tee log)` finish after the shell.
	outputGrace = 25 * time.Millisecond
	maxTitle    = 200
	minExcerpt  = 256
)

// A process is a command: its first process and all of that one's descendants.
type process struct {
	id, owner string
	serial    int  // how many commands had been started, with this one
	beside    bool // see [activityLog.begin]
	title     string
	tty       bool
	awaited   bool // not started in the background
	pid       int
	tag       tag
	tagged    bool
	started   time.Time
	hits      cgroup.Hits
	log       *output.Log
	input     *input // nil if it has none
	pumps     []*pump

	call       string // see [wire.ExecRequest.Call]
	connection uint64 // of the host that started it
	// These measure its timeout and the waits for it. See [wire.OpenHold] for when they stop.
	timeoutClock, waitClock clock

	exited chan struct{} // closed once status is set
	status syscall.WaitStatus
	done   chan struct{} // closed once its output is in, and ended and limits are set
	ended  time.Time
	limits []string

	oomKills int64 // of the machine, at the start; set before done is closed

	ending sync.Mutex // held while its processes are being killed

	mu          sync.Mutex
	timedOut    bool
	killed      bool
	notices     []wire.Notice
	waiting     []string // see [wire.Result.Waiting]
	stopReasons []string // why the watchdog stopped it
	lastInput   output.Mark
}

// A sink gets a copy of a command's output, until the command is done.
type sink func(output.Stream, []byte)

func (t *Table) start(ctx context.Context, request wire.ExecRequest, keepInput, beside bool, also sink) (*process, error) {
	program, err := t.prepare(request)
	if err != nil {
		return nil, err
	}
	t.trim()
	t.quota.refresh()
	var files stdio
	var p *process
	if err = files.open(request, t.null, keepInput); err != nil {
		err = explainStart("the command's input and output", err)
	} else {
		p = t.newProcess(request, files, also)
		p.beside, p.call, p.connection = beside, request.Call, wire.ConnectionOf(ctx)
		err = t.launch(p, request.Owner, program, files.child)
	}
	closeAll(files.theirs...)
	if err != nil {
		closeAll(append(files.outputs, files.input)...)
		return nil, err
	}
	t.watchdog.commandStarted(request)
	t.quota.wake()
	go func() {
		defer t.workers.Done()
		t.supervise(p, request, keepInput)
	}()
	return p, nil
}

func (t *Table) newProcess(request wire.ExecRequest, files stdio, also sink) *process {
	masker := mask.New(request.Secrets...)
	t.masker.Store(masker)
	p := &process{
		title:   text.Shorten(masker.Mask(cmp.Or(request.Title, request.Command, text.Join(request.Argv))), maxTitle),
		tty:     request.TTY,
		awaited: !request.Background,
		started: time.Now(),
		hits:    t.options.Limits.Hits(),
		log:     t.logs.NewLog(),
		exited:  make(chan struct{}),
		done:    make(chan struct{}),
	}
	if files.input != nil {
		p.input = &input{file: files.input, tty: request.TTY, lock: make(chan struct{}, 1)}
		p.input.lock <- struct{}{} // The request's own input goes first.
	}
	for i, file := range files.outputs {
		pump := &pump{file: file, masker: masker, drained: make(chan struct{}), ended: make(chan struct{})}
		pump.deliver = func(data []byte) {
			p.log.Append(output.Stream(i), data)
			if also != nil && !poll.Closed(pump.drained) {
				also(output.Stream(i), data)
			}
		}
		p.pumps = append(p.pumps, pump)
	}
	return p
}

// supervise owns a command's goroutines and files, until its output ends or the table closes.
func (t *Table) supervise(p *process, request wire.ExecRequest, keepInput bool) {
	var workers sync.WaitGroup
	defer workers.Wait()
	for _, pump := range p.pumps {
		defer pump.file.Close()
		workers.Go(pump.run)
	}
	if p.input != nil {
		defer p.input.file.Close()
		workers.Go(func() { _, _ = p.input.writeLocked(context.Background(), request.Stdin, !keepInput) })
	}
	p.oomKills = oomKills()
	timeout, cancel := p.timeoutClock.withTimeout(context.Background(), request.Timeout)
	defer cancel()
	select {
	case <-p.exited:
	case <-timeout.Done():
		p.end(&p.timedOut)
	case <-t.stopped:
	}
	if !t.await(p.exited) {
		return
	}
	t.finish(p)
	for _, pump := range p.pumps {
		t.await(pump.ended)
	}
}

// await reports whether c was closed or signalled before the table was closed.
func (t *Table) await(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	case <-t.stopped:
		return false
	}
}

func (t *Table) finish(p *process) {
	p.ending.Lock() // Whoever sees the command done must find its descendants gone.
	p.ended = time.Now()
	p.ending.Unlock()
	grace, cancel := context.WithTimeout(context.Background(), outputGrace)
	defer cancel()
	for _, pump := range p.pumps {
		select {
		case <-pump.ended:
		case <-grace.Done():
			pump.drain()
			<-pump.drained
		}
	}
	t.quota.refresh()
	p.limits = slices.Concat(t.options.Limits.HitSince(p.hits), t.watchdog.takeUnreported(), t.quota.sentences(p.started))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastEnd = p.ended
	close(p.done)
}

// end kills the command's processes. If it was still running, it sets the flag that gives the reason.
func (p *process) end(reason *bool) {
	p.ending.Lock()
	defer p.ending.Unlock()
	p.mu.Lock()
	*reason = *reason || !poll.Closed(p.exited)
	p.mu.Unlock()
	familyOf(p).end()
}

// finished reports whether the command is done and no process has its output open any more.
func (p *process) finished() bool {
	return poll.Closed(p.done) && !slices.ContainsFunc(p.pumps, func(pump *pump) bool { return !poll.Closed(pump.ended) })
}

func (p *process) exitCode() int {
	if p.status.Signaled() {
		return 128 + int(p.status.Signal())
	}
	return p.status.ExitStatus()
}

// state is a result without output.
func (t *Table) state(p *process) wire.Result {
	result := wire.Result{Process: p.id, Running: !poll.Closed(p.done), Beside: p.beside || t.Started() > p.serial}
	result.Masked = slices.ContainsFunc(p.pumps, func(pump *pump) bool { return pump.masked.Load() })
	if result.Running {
		result.Duration, result.Limits = time.Since(p.started), append(t.options.Limits.HitSince(p.hits), t.quota.sentences(p.started)...)
	} else {
		result.Duration, result.Limits, result.ExitCode = p.ended.Sub(p.started), p.limits, p.exitCode()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	result.TimedOut, result.Killed, result.Notices = p.timedOut, p.killed, slices.Clone(p.notices)
	result.Waiting = slices.Compact(slices.Sorted(slices.Values(p.waiting)))
	result.Limits = slices.Concat(p.stopReasons, result.Limits)
	return result
}

func (t *Table) result(p *process, excerpt int) wire.Result {
	result := t.state(p)
	result.Stdout, result.Stderr, result.Truncated = p.log.Excerpt(budget(excerpt), result.Running)
	result.Limits = append(result.Limits, t.watchdog.explain(p, result)...)
	return result
}

func budget(excerpt int) int {
	return min(max(cmp.Or(excerpt, wire.DefaultExcerpt), minExcerpt), wire.MaxExcerpt)
}
