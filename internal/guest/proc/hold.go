package proc

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/poll"
)

// A questionRouter passes the questions about held connections to the hosts.
type questionRouter struct {
	mu    sync.Mutex
	hosts []*questionHost // oldest first
	count uint64
	open  map[uint64]context.CancelFunc // ends the wait for a question, by its number
}

type questionHost struct {
	connection uint64
	questions  chan wire.Question
	gone       <-chan struct{}
}

func (r *questionRouter) watch(ctx context.Context, _ wire.None, stream *wire.Stream) error {
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	host := &questionHost{connection: wire.ConnectionOf(ctx), questions: make(chan wire.Question), gone: ctx.Done()}
	r.mu.Lock()
	r.hosts = append(r.hosts, host)
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.hosts = slices.DeleteFunc(r.hosts, func(other *questionHost) bool { return other == host })
	}()
	err := stream.Send(wire.None{})
	for err == nil {
		select {
		case question := <-host.questions:
			err = stream.Send(question)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// ask gives a question to the host on a connection, or else to the newest, and waits until it has finished with it.
func (r *questionRouter) ask(ctx context.Context, connection uint64, question wire.Question) {
	ctx, finish := context.WithCancel(ctx)
	defer finish()
	r.mu.Lock()
	var host *questionHost
	for _, host = range r.hosts {
		if host.connection == connection {
			break
		}
	}
	r.count++
	question.Number = r.count
	r.open[question.Number] = finish
	r.mu.Unlock()
	defer r.finish(question.Number)
	if host == nil {
		return
	}
	for unsent := host.questions; ; {
		select {
		case unsent <- question:
			unsent = nil
		case <-host.gone:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (r *questionRouter) finish(number uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if finish := r.open[number]; finish != nil {
		finish()
		delete(r.open, number)
	}
}

// hold serves [wire.Hold].
func (t *Table) hold(ctx context.Context, request wire.HoldRequest, stream *wire.Stream) error {
	held, known := t.connectedFrom(request.Peer)
	question := wire.Question{Approval: request.Approval}
	var titles []string
	var connection uint64
	for _, p := range held {
		defer p.noteWaiting(request.Text)()
		defer p.timeoutClock.stop()()
		question.Process, question.Call, connection = p.id, p.call, p.connection // The newest is the likeliest.
		titles = append(titles, p.title)
	}
	slices.Reverse(titles)
	question.Command = strings.Join(titles, "  (or)  ")
	if !known && len(held) > 0 {
		question.Command = "(probably) " + question.Command
	}
	if err := stream.Send(question.Command); err != nil {
		return err
	}

	var resumes []func()
	for _, p := range held {
		resumes = append(resumes, p.waitClock.stop())
	}
	t.questions.ask(ctx, connection, question)
	for _, resume := range resumes {
		resume()
	}
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// connectedFrom returns the command that has a connection from a port. If that cannot be told, it returns all that
// are running, oldest first, and false.
func (t *Table) connectedFrom(port int) (_ []*process, known bool) {
	all, sockets, tasks := t.all(), socketsFrom(port), listTasks()
	for _, p := range all {
		if slices.ContainsFunc(familyOf(p).members(tasks), func(m task) bool { return hasOpen(m.pid, sockets) }) {
			return []*process{p}, true
		}
	}
	return slices.DeleteFunc(all, (*process).finished), false
}

// noteWaiting puts a sentence in the command's results until done is called.
func (p *process) noteWaiting(sentence string) (done func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting = append(p.waiting, sentence)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		i := slices.Index(p.waiting, sentence)
		p.waiting = slices.Delete(p.waiting, i, i+1)
	}
}

// stoppedClockPoll is the least time between two looks at a clock that is stopped.
const stoppedClockPoll = 50 * time.Millisecond

// A clock measures time limits, and can be stopped. The zero value is running.
type clock struct {
	mu      sync.Mutex
	stops   int
	stopped time.Time     // when the first of the stops began
	lost    time.Duration // in the stops that have ended
}

// stop stops the clock until every stop has been resumed.
func (c *clock) stop() (resume func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stops == 0 {
		c.stopped = time.Now()
	}
	c.stops++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.stops--
		if c.stops == 0 {
			c.lost += time.Since(c.stopped)
		}
	}
}

func (c *clock) read() (now time.Time, running bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stops > 0 {
		return c.stopped.Add(-c.lost), false
	}
	return time.Now().Add(-c.lost), true
}

// withTimeout is [context.WithTimeout] by this clock. A timeout of zero is never.
func (c *clock) withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if timeout <= 0 {
		return ctx, cancel
	}
	start, _ := c.read()
	go func() {
		defer cancel()
		for left := timeout; left > 0 && poll.Sleep(ctx, left) == nil; {
			now, running := c.read()
			left = timeout - now.Sub(start)
			if !running {
				left = max(left, stoppedClockPoll)
			}
		}
	}()
	return ctx, cancel
}
