package codex

import (
	"context"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/support/errs"
)

const (
	// exitNotRun is the exit code of a command that was refused or lost, as on our command line.
	exitNotRun = 125
	// maxRetained is how many bytes of a process's latest output Codex can ask for again.
	maxRetained = 1 << 20
	// retention is how long Codex can still ask about a process that has ended.
	retention = 30 * time.Second
)

// A process is the protocol's view of a command: a numbered run of chunks of output, then its exit, then its close.
// Each is sent as a notification, and Codex calls process/read if it has missed one.
type process struct {
	id      string
	send    func(message)
	stop    context.CancelFunc
	signals chan string

	ready chan struct{} // closed once it has started, or has ended without
	input func(context.Context, []byte) error

	mu       sync.Mutex
	seq      int // of the latest notification
	chunks   []chunk
	retained int
	exitCode *int
	changed  chan struct{} // closed and replaced by each notification
}

type chunk struct {
	ProcessID string `json:"processId"`
	Seq       int    `json:"seq"`
	Stream    string `json:"stream"`
	Data      []byte `json:"chunk"`
}

type ending struct {
	ProcessID     string `json:"processId"`
	Seq           int    `json:"seq"`
	ExitCode      int    `json:"exitCode"`
	SandboxDenied bool   `json:"sandboxDenied"` // by Codex's own sandbox, so never
}

type startResult struct {
	ProcessID   string `json:"processId"`
	SandboxType string `json:"sandboxType"`
}

// startProcess answers once the command has started, so the model waits while the user is asked. A refusal is given as
// the command's output, which Codex shows in full to both of them.
func (c *connection) startProcess(ctx context.Context, r startRequest) (startResult, error) {
	if len(r.Argv) == 0 {
		return startResult{}, errs.InvalidArgument.Errorf("argv must not be empty")
	}
	ctx, stop := context.WithCancel(ctx)
	p := &process{id: r.ProcessID, send: c.send, stop: stop, signals: make(chan string, 1), ready: make(chan struct{}), changed: make(chan struct{})}
	c.processesMu.Lock()
	taken := c.processes[p.id] != nil
	if !taken {
		c.processes[p.id] = p
	}
	c.processesMu.Unlock()
	if taken {
		stop()
		return startResult{}, errs.InvalidArgument.Errorf("process %s already exists", p.id)
	}

	c.work.Go(func() {
		defer stop()
		var code int
		var err error
		if server := c.servers.requested(r); server != nil {
			code, err = server.run(ctx, p)
		} else {
			code, err = c.runCommand(ctx, r, p)
		}
		if err != nil {
			code = exitNotRun
			if ctx.Err() == nil {
				p.tell(err.Error())
			}
		}
		p.end(code)
		time.AfterFunc(retention, func() {
			c.processesMu.Lock()
			defer c.processesMu.Unlock()
			delete(c.processes, p.id)
		})
	})
	<-p.ready
	return startResult{p.id, "none"}, nil
}

// started gives the way to the process's input.
func (p *process) started(input func(context.Context, []byte) error) {
	p.input = input
	close(p.ready)
}

// writer returns one of the streams stdout, stderr and pty.
func (p *process) writer(stream string) io.Writer { return output{p, stream} }

type output struct {
	*process
	stream string
}

func (o output) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	next := chunk{o.id, o.seq + 1, o.stream, slices.Clone(data)}
	o.chunks, o.retained = append(o.chunks, next), o.retained+len(data)
	for o.retained > maxRetained {
		o.chunks, o.retained = o.chunks[1:], o.retained-len(o.chunks[0].Data)
	}
	o.notify("process/output", next)
	return len(data), nil
}

// tell adds lines of ours to the output.
func (p *process) tell(lines ...string) {
	if len(lines) > 0 {
		const start = "\nsandbox-mcp: "
		_, _ = io.WriteString(p.writer("stderr"), start+strings.Join(lines, start)+"\n") // It cannot fail.
	}
}

func (p *process) end(code int) {
	if p.input == nil {
		defer close(p.ready)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.exitCode = &code
	for _, method := range []string{"process/exited", "process/closed"} {
		p.notify(method, ending{ProcessID: p.id, Seq: p.seq + 1, ExitCode: code})
	}
}

// notify sends the next notification. The caller holds the lock, which keeps them in order.
func (p *process) notify(method string, params any) {
	p.seq++
	p.send(message{Method: method, Params: params})
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *process) ended() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.exitCode != nil
}

// A processRequest has the parameters of any method about a process that was started.
type processRequest struct {
	ProcessID string `json:"processId"`
	Data      []byte `json:"chunk"`
	AfterSeq  int    `json:"afterSeq"`
	WaitMS    int    `json:"waitMs"`
}

// find returns nil for an unknown process.
func (c *connection) find(r processRequest) *process {
	c.processesMu.Lock()
	defer c.processesMu.Unlock()
	return c.processes[r.ProcessID]
}

type readResult struct {
	Chunks   []chunk `json:"chunks"`
	NextSeq  int     `json:"nextSeq"`
	Exited   bool    `json:"exited"`
	ExitCode *int    `json:"exitCode"`
	Closed   bool    `json:"closed"`
}

func (c *connection) readProcess(ctx context.Context, r processRequest) (readResult, error) {
	p := c.find(r)
	if p == nil {
		return readResult{}, errs.InvalidArgument.Errorf("unknown process id %s", r.ProcessID)
	}
	p.mu.Lock()
	changed, waits := p.changed, p.seq <= r.AfterSeq && p.exitCode == nil
	p.mu.Unlock()
	if waits {
		select {
		case <-changed:
		case <-time.After(time.Duration(r.WaitMS) * time.Millisecond):
		case <-ctx.Done():
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	result := readResult{Chunks: []chunk{}, NextSeq: p.seq + 1, Exited: p.exitCode != nil, ExitCode: p.exitCode, Closed: p.exitCode != nil}
	for _, retained := range p.chunks {
		if retained.Seq > r.AfterSeq {
			result.Chunks = append(result.Chunks, retained)
		}
	}
	return result, nil
}

func (c *connection) writeProcess(ctx context.Context, r processRequest) (status, error) {
	p := c.find(r)
	if p == nil {
		return status{"unknownProcess"}, nil
	}
	<-p.ready
	if p.ended() {
		return status{"stdinClosed"}, nil
	}
	err := p.input(ctx, r.Data)
	if errs.ClassOf(err) == errs.Conflict {
		return status{"stdinClosed"}, nil
	}
	return status{"accepted"}, err
}

// interruptProcess sends the protocol's only signal.
func (c *connection) interruptProcess(_ context.Context, r processRequest) (empty, error) {
	if p := c.find(r); p != nil {
		select {
		case p.signals <- "SIGINT":
		default: // One is on its way already.
		}
	}
	return empty{}, nil
}

type terminateResult struct {
	Running bool `json:"running"`
}

func (c *connection) terminateProcess(_ context.Context, r processRequest) (terminateResult, error) {
	p := c.find(r)
	if p == nil || p.ended() {
		return terminateResult{}, nil
	}
	p.stop()
	return terminateResult{true}, nil
}
