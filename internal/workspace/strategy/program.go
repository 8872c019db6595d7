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
	startTimeout = 30 * time.Second
	callTimeout  = 10 * time.Minute
	maxMessage   = 2000 // bytes of a program's error that are passed on
)

// requiredTools are the tools that a program must publish. Read and write are for the program's other clients: an
// agent's reads and writes happen inside the sandbox.
var requiredTools = []string{"create", "read", "write", "diff", "commit", "rollback", "checkpoint", "restore_checkpoint", "cleanup"}

// toolArguments are the arguments of the tools that take a view.
type toolArguments struct {
	Ref  Ref    `json:"ref"`
	Name string `json:"name,omitempty"`
}

// A toolFailure is the result of a tool that failed. Any other text counts as its message.
type toolFailure struct {
	Code    errs.Class `json:"code"`
	Message string     `json:"message"`
}

// A program is a strategy that speaks MCP on its standard input and output. It is started again if it dies.
type program struct {
	name    string
	command []string
	dir     string
	check   func() error

	mu   sync.Mutex
	conn *mcpclient.Conn
}

func (p *program) connect(ctx context.Context) (*mcpclient.Conn, error) {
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
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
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
		return fmt.Errorf("it lists no tools (%w); it must publish %s", err, strings.Join(requiredTools, ", "))
	}
	missing := slices.DeleteFunc(slices.Clone(requiredTools), func(name string) bool {
		return slices.ContainsFunc(tools, func(tool mcp.Tool) bool { return tool.Name == name })
	})
	if len(missing) > 0 {
		return fmt.Errorf("it lacks %s; add that as a tool", strings.Join(missing, ", "))
	}
	return nil
}

// close ends the program. A later call starts it again.
func (p *program) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil {
		p.conn.Close()
	}
}

// call runs a tool. Unless result is nil, it decodes the tool's text into it.
func (p *program) call(ctx context.Context, tool string, arguments, result any) error {
	conn, err := p.connect(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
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
		var failure toolFailure
		if json.Unmarshal([]byte(said), &failure) != nil || !slices.Contains([]errs.Class{errs.InvalidArgument, errs.NotFound, errs.Conflict}, failure.Code) {
			failure = toolFailure{errs.Unavailable, said}
		}
		return failure.Code.Errorf("%s in the strategy %q failed: %s", tool, p.name, text.Head(failure.Message, maxMessage))
	}
	if result != nil && json.Unmarshal([]byte(said), result) != nil {
		return p.malformed(tool, "it is not the JSON object that docs/host-tools.md describes")
	}
	return nil
}

func (p *program) malformed(tool, why string) error {
	return errs.Unavailable.Errorf("the strategy %q gave a bad result for %s: %s", p.name, tool, why)
}

func (p *program) Create(ctx context.Context, request CreateRequest) (Ref, error) {
	ref := Ref{SandboxID: request.SandboxID, PlanID: request.PlanID}
	if err := p.call(ctx, "create", request, &ref); err != nil {
		return Ref{}, err
	}
	if folder := ref.Folder; folder != "" {
		if info, err := os.Stat(folder); err != nil || !info.IsDir() || !filepath.IsAbs(folder) {
			return Ref{}, p.malformed("create", fmt.Sprintf("%q is not the absolute path of a folder", folder))
		}
	}
	return ref, nil
}

func (p *program) Diff(ctx context.Context, ref Ref) (Diff, error) {
	var diff Diff
	if err := p.call(ctx, "diff", toolArguments{Ref: ref}, &diff); err != nil {
		return Diff{}, err
	}
	for _, c := range diff.Entries {
		if c.Path == "" || c.Operation != tree.Added && c.Operation != tree.Modified && c.Operation != tree.Deleted {
			return Diff{}, p.malformed("diff", "an entry needs a path, and added, modified or deleted as its operation")
		}
	}
	return diff, nil
}

func (p *program) Commit(ctx context.Context, ref Ref) error {
	return p.call(ctx, "commit", toolArguments{Ref: ref}, nil)
}

func (p *program) Rollback(ctx context.Context, ref Ref) error {
	return p.call(ctx, "rollback", toolArguments{Ref: ref}, nil)
}

func (p *program) Checkpoint(ctx context.Context, ref Ref, name string) error {
	return p.call(ctx, "checkpoint", toolArguments{Ref: ref, Name: name}, nil)
}

func (p *program) RestoreCheckpoint(ctx context.Context, ref Ref, name string) error {
	return p.call(ctx, "restore_checkpoint", toolArguments{Ref: ref, Name: name}, nil)
}

func (p *program) Cleanup(ctx context.Context, ref Ref) error {
	return p.call(ctx, "cleanup", toolArguments{Ref: ref}, nil)
}
