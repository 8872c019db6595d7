package strategy

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/mcpclient"
	"sandbox-mcp/internal/support/text"
)

const (
	startWithin = 30 * time.Second
	callWithin  = 10 * time.Minute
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
	check   func() error

	mu   sync.Mutex
	conn *mcpclient.Conn
}

func (p *Program) connect(ctx context.Context) (*mcpclient.Conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil {
		if p.conn.Alive() {
			return p.conn, nil
		}
		p.conn.Close()
	}
	if err := p.check(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startWithin)
	defer cancel()
	var cmd *exec.Cmd
	conn, err := mcpclient.Spawn(ctx, "1", func(life context.Context) (*exec.Cmd, error) {
		cmd = hostcmd.New(life, syscall.SIGKILL, p.command)
		cmd.Dir, cmd.Stderr = p.dir, os.Stderr
		return cmd, nil
	})
	switch {
	case cmd.Process == nil:
		return nil, errs.Unavailable.Errorf("the strategy %q did not start: %w", p.name, err)
	case err != nil:
		err = fmt.Errorf("it does not speak MCP on its standard input and output (%w)", err)
	default:
		if err = checkTools(ctx, conn); err == nil {
			p.conn = conn
			return conn, nil
		}
		conn.Close()
	}
	return nil, errs.InvalidArgument.Errorf("the strategy %q has a protocol mismatch: %w", p.name, err)
}

func checkTools(ctx context.Context, conn *mcpclient.Conn) error {
	tools, err := conn.List(ctx)
	if err != nil {
		return fmt.Errorf("it lists no tools (%w); it must publish %s", err, strings.Join(Operations(), ", "))
	}
	missing := slices.DeleteFunc(Operations(), func(name string) bool {
		return slices.ContainsFunc(tools, func(tool mcp.Tool) bool { return tool.Name == name })
	})
	if len(missing) > 0 {
		return fmt.Errorf("it lacks %s; add that as a tool", strings.Join(missing, ", "))
	}
	return nil
}

// Close ends the program. A later call starts it again.
func (p *Program) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil {
		p.conn.Close()
	}
	return nil
}

// call runs a tool. Unless result is nil, it decodes the tool's text into it.
func (p *Program) call(ctx context.Context, tool string, arguments, result any) error {
	conn, err := p.connect(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callWithin)
	defer cancel()
	reply, err := conn.Call(ctx, tool, arguments)
	if mcpclient.Broken(err) && ctx.Err() == nil {
		conn.Close()
		err = conn.Explain(err)
	}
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
