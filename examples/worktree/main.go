// Worktree is a custom strategy that gives each sandbox a git worktree of the project's HEAD.
//
//	go build -o /opt/plugins/worktree ./examples/worktree
//
// It takes the folder to keep worktrees in as its one argument. docs/host-tools.md has the protocol.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
)

// arguments are those of all nine tools together.
type arguments struct {
	SandboxID string `json:"sandbox_id"`
	PlanID    string `json:"plan_id"`
	Resource  string `json:"resource"`

	Ref     view   `json:"ref"`
	Path    string `json:"path"`
	Content []byte `json:"content"`
	Name    string `json:"name"`
}

// A failure is an error with a code that sandbox-mcp knows.
type failure struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (f failure) Error() string { return f.Message }

type done struct{}

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: worktree FOLDER")
		os.Exit(2)
	}
	s := server.NewMCPServer("worktree", "1")
	publish(s, "create", func(a arguments) (view, error) { return create(os.Args[1], a) })
	publish(s, "read", read)
	publish(s, "write", write)
	publish(s, "diff", diff)
	publish(s, "commit", commit)
	publish(s, "rollback", func(a arguments) (done, error) { return done{}, a.Ref.reset("HEAD") })
	publish(s, "checkpoint", checkpoint)
	publish(s, "restore_checkpoint", restoreCheckpoint)
	publish(s, "cleanup", cleanup)
	if err := server.ServeStdio(s); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// publish adds a tool whose result is JSON text.
func publish[Result any](s *server.MCPServer, name string, run func(arguments) (Result, error)) {
	s.AddTool(mcp.NewTool(name), func(_ context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		var a arguments
		if err := request.BindArguments(&a); err != nil {
			return nil, err
		}
		result, err := run(a)
		if errors.Is(err, fs.ErrNotExist) {
			err = failure{"not_found", err.Error()}
		}
		if known, ok := errors.AsType[failure](err); ok {
			text, _ := json.Marshal(known)
			return mcp.NewToolResultError(string(text)), nil
		} else if err != nil {
			return mcp.NewToolResultError(err.Error()), nil
		}
		text, err := json.Marshal(result)
		return mcp.NewToolResultText(string(text)), err
	})
}
