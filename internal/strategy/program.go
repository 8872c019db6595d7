package strategy

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
)

const (
	startWithin = 30 * time.Second
	callWithin  = 10 * time.Minute
	exitWithin  = 2 * time.Second
	maxMessage  = 2000 // bytes of a program's error that are passed on
)

// Operations returns the names of the nine tools that a program must publish.
func Operations() []string {
	return []string{"create", "read", "write", "diff", "commit", "rollback", "checkpoint", "restore_checkpoint", "cleanup"}
}

// Arguments are those of every tool but create. A tool gets the ones that it needs.
type Arguments struct {
	Ref     Ref    `json:"ref"`
	Path    string `json:"path,omitempty"`
	Content []byte `json:"content,omitempty"`
	Name    string `json:"name,omitempty"`
}

// Content is the result of read.
type Content struct {
	Content []byte `json:"content"`
}

// A Failure is the result of a tool that failed. Any other text counts as its message.
type Failure struct {
	Code    errs.Class `json:"code"`
	Message string     `json:"message"`
}

// A Program is a strategy that speaks MCP on its standard input and output. It is started again if it dies.
type Program struct {
	name    string
	command []string
	dir     string
	check   func([]string) error

	mu      sync.Mutex
	process *process
}

type process struct {
	client *client.Client
	cmd    *exec.Cmd
	exited chan struct{}
}

func (p *Program) connect(ctx context.Context) (*process, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.process != nil {
		select {
		case <-p.process.exited:
			p.process.stop()
			p.process = nil
		default:
			return p.process, nil
		}
	}
	if err := p.check(p.command); err != nil {
		return nil, err
	}
	started, err := p.start()
	if err != nil {
		return nil, errs.Unavailable.Errorf("the strategy %q did not start: %w; check strategies.custom.%[1]s.command", p.name, err)
	}
	ctx, cancel := started.until(ctx, startWithin)
	defer cancel()
	if err := p.greet(ctx, started.client); err != nil {
		started.stop()
		return nil, errs.InvalidArgument.Errorf("the strategy %q has a protocol mismatch: %w", p.name, err)
	}
	p.process = started
	return started, nil
}

func (p *Program) start() (*process, error) {
	cmd := exec.Command(p.command[0], p.command[1:]...)
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = p.dir, os.Stderr, &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, written := io.Pipe()
	cmd.Stdout, cmd.WaitDelay = written, exitWithin
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	started := &process{client.NewClient(transport.NewIO(output, input, io.NopCloser(strings.NewReader("")))), cmd, make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Calls report that it is gone.
		_ = written.Close()
		close(started.exited)
	}()
	return started, nil
}

func (p *Program) greet(ctx context.Context, c *client.Client) error {
	var hello mcp.InitializeRequest
	hello.Params.ProtocolVersion, hello.Params.ClientInfo = "2025-06-18", mcp.Implementation{Name: "sandbox-mcp", Version: "1"}
	if err := c.Start(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	if _, err := c.Initialize(ctx, hello); err != nil {
		return fmt.Errorf("it does not speak MCP on its standard input and output (%w)", err)
	}
	listed, err := c.ListTools(ctx, mcp.ListToolsRequest{})
	if err != nil {
		return fmt.Errorf("it lists no tools (%w); it must publish %s", err, strings.Join(Operations(), ", "))
	}
	missing := slices.DeleteFunc(Operations(), func(name string) bool {
		return slices.ContainsFunc(listed.Tools, func(tool mcp.Tool) bool { return tool.Name == name })
	})
	if len(missing) > 0 {
		return fmt.Errorf("it lacks %s; add that as a tool", strings.Join(missing, ", "))
	}
	return nil
}

// until returns a context that ends after a time, or when the process does.
func (p *process) until(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	go func() {
		select {
		case <-p.exited:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func (p *process) stop() {
	_ = p.client.Close() // That ends its input, which tells it to go.
	select {
	case <-p.exited:
	case <-time.After(exitWithin):
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL) // It may have gone just now.
		<-p.exited
	}
}

// Close ends the program. A later call starts it again.
func (p *Program) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.process != nil {
		p.process.stop()
		p.process = nil
	}
	return nil
}

// call runs a tool. Unless result is nil, it decodes the tool's text into it.
func (p *Program) call(ctx context.Context, tool string, arguments, result any) error {
	running, err := p.connect(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := running.until(ctx, callWithin)
	defer cancel()
	reply, err := running.client.CallTool(ctx, mcp.CallToolRequest{Params: mcp.CallToolParams{Name: tool, Arguments: arguments}})
	if err != nil {
		return errs.Unavailable.Errorf("the strategy %q did not answer %s: %w; see the server's log, and try again", p.name, tool, err)
	}
	var said string
	if len(reply.Content) > 0 {
		if block, ok := mcp.AsTextContent(reply.Content[0]); ok {
			said = block.Text
		}
	}
	if reply.IsError {
		var failure Failure
		if json.Unmarshal([]byte(said), &failure) != nil || !slices.Contains([]errs.Class{errs.InvalidArgument, errs.NotFound, errs.Conflict}, failure.Code) {
			failure = Failure{errs.Unavailable, said}
		}
		return failure.Code.Errorf("%s in the strategy %q failed: %s", tool, p.name, text.Head(failure.Message, maxMessage))
	}
	if result != nil && json.Unmarshal([]byte(said), result) != nil {
		return p.malformed(tool, "it is not the JSON object that docs/strategies.md describes")
	}
	return nil
}

func (p *Program) malformed(tool, why string) error {
	return errs.Unavailable.Errorf("the strategy %q gave a bad result for %s: %s", p.name, tool, why)
}

// Create implements [Strategy].
func (p *Program) Create(ctx context.Context, request CreateRequest) (Ref, error) {
	ref := NewRef(request.SandboxID, request.PlanID, "", nil)
	if err := p.call(ctx, "create", request, &ref.fields); err != nil {
		return Ref{}, err
	}
	if folder := ref.Folder(); folder != "" {
		if info, err := os.Stat(folder); err != nil || !info.IsDir() || !filepath.IsAbs(folder) {
			return Ref{}, p.malformed("create", fmt.Sprintf("%q is not the absolute path of a folder", folder))
		}
	}
	return ref, nil
}

// Read implements [Strategy].
func (p *Program) Read(ctx context.Context, ref Ref, path string) ([]byte, error) {
	var result Content
	err := p.call(ctx, "read", Arguments{Ref: ref, Path: path}, &result)
	return result.Content, err
}

// Write implements [Strategy].
func (p *Program) Write(ctx context.Context, ref Ref, path string, content []byte) (change tree.Change, err error) {
	if err = p.call(ctx, "write", Arguments{Ref: ref, Path: path, Content: content}, &change); err == nil {
		err = p.checkChanges("write", change)
	}
	return change, err
}

// Diff implements [Strategy].
func (p *Program) Diff(ctx context.Context, ref Ref) (diff Diff, err error) {
	if err = p.call(ctx, "diff", Arguments{Ref: ref}, &diff); err == nil {
		err = p.checkChanges("diff", diff.Entries...)
	}
	return diff, err
}

func (p *Program) checkChanges(tool string, changes ...tree.Change) error {
	for _, c := range changes {
		if c.Path == "" || c.Operation != tree.Added && c.Operation != tree.Modified && c.Operation != tree.Deleted {
			return p.malformed(tool, "an entry needs a path, and added, modified or deleted as its operation")
		}
	}
	return nil
}

// Commit implements [Strategy].
func (p *Program) Commit(ctx context.Context, ref Ref) error {
	return p.call(ctx, "commit", Arguments{Ref: ref}, nil)
}

// Rollback implements [Strategy].
func (p *Program) Rollback(ctx context.Context, ref Ref) error {
	return p.call(ctx, "rollback", Arguments{Ref: ref}, nil)
}

// Checkpoint implements [Strategy].
func (p *Program) Checkpoint(ctx context.Context, ref Ref, name string) error {
	return p.call(ctx, "checkpoint", Arguments{Ref: ref, Name: name}, nil)
}

// RestoreCheckpoint implements [Strategy].
func (p *Program) RestoreCheckpoint(ctx context.Context, ref Ref, name string) error {
	return p.call(ctx, "restore_checkpoint", Arguments{Ref: ref, Name: name}, nil)
}

// Cleanup implements [Strategy].
func (p *Program) Cleanup(ctx context.Context, ref Ref) error {
	return p.call(ctx, "cleanup", Arguments{Ref: ref}, nil)
}
