//go:build linux

package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
)

// arguments are those of any tool.
type arguments struct {
	Sandbox    string `json:"sandbox,omitempty"`
	Action     string `json:"action,omitempty"`
	Name       string `json:"name,omitempty"`
	Command    string `json:"command,omitempty"`
	Background bool   `json:"background,omitempty"`
	Process    string `json:"process,omitempty"`
	Checkpoint string `json:"checkpoint,omitempty"`
	Branch     string `json:"branch,omitempty"`
	OnConflict string `json:"on_conflict,omitempty"`
	Path       string `json:"path,omitempty"`
	Content    string `json:"content,omitempty"`
	OldText    string `json:"old_text,omitempty"`
	NewText    string `json:"new_text,omitempty"`
	Pattern    string `json:"pattern,omitempty"`
	From       string `json:"from,omitempty"`

	WaitSeconds int `json:"wait_seconds,omitempty"`
}

// A result is that of any tool.
type result struct {
	Code       string   `json:"code"`
	Notices    []string `json:"notices"`
	ExitCode   int      `json:"exit_code"`
	Stdout     string   `json:"stdout"`
	Process    string   `json:"process"`
	Content    string   `json:"content"`
	Checkpoint string   `json:"checkpoint"`
	Undo       string   `json:"undo"`
	Key        string   `json:"key"`
	Size       int      `json:"size"`
	Limits     []string `json:"limits"`
}

// A session is one MCP client.
type session struct {
	mcp     *client.Client
	timeout time.Duration // of a call

	url, authorization string // of one over HTTP
}

func connect(ctx context.Context, from io.Reader, to io.WriteCloser) (session, error) {
	return connectOver(ctx, transport.NewIO(from, to, nil))
}

func connectOver(ctx context.Context, over transport.Interface) (session, error) {
	s := session{mcp: client.NewClient(over, client.WithDiscoverTimeout(stepTimeout)), timeout: stepTimeout}
	if err := s.mcp.Start(ctx); err != nil {
		return s, err
	}
	_, err := s.mcp.Initialize(ctx, mcp.InitializeRequest{Params: mcp.InitializeParams{ClientInfo: mcp.Implementation{Name: "soak", Version: "1"}}})
	return s, err
}

// call gives an error for a failed call, and for a command that does not exit with 0.
func (s session) call(ctx context.Context, tool string, args arguments) (r result, _ error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	raw, err := s.mcp.CallTool(ctx, mcp.CallToolRequest{Params: mcp.CallToolParams{Name: tool, Arguments: args}})
	if err != nil {
		return r, fmt.Errorf("%s: %w", tool, err)
	}
	object, err := json.Marshal(raw.Meta.GetMetaField("sandbox-mcp/result"))
	if err == nil {
		err = json.Unmarshal(object, &r)
	}
	if err == nil && (raw.IsError || r.ExitCode != 0) {
		err = fmt.Errorf("%s in %q: %s", tool, args.Sandbox, object)
	}
	return r, err
}

// A server is a `sandbox-mcp serve` with its client.
type server struct {
	session
	command *exec.Cmd
}

func (w *world) serve(ctx context.Context) (*server, error) {
	log, err := os.OpenFile(filepath.Join(w.root, "serve.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	s := &server{command: w.command(ctx, "serve")}
	s.command.Stderr = log
	to, errIn := s.command.StdinPipe()
	from, errOut := s.command.StdoutPipe()
	if err := errors.Join(errIn, errOut); err != nil {
		return nil, err
	}
	if err := s.command.Start(); err != nil {
		return nil, err
	}
	if s.session, err = connect(ctx, from, to); err != nil {
		s.stop()
		return nil, err
	}
	return s, nil
}

// stop ends the server's input, and waits for it.
func (s *server) stop() {
	_ = s.mcp.Close()
	_ = s.command.Wait() // It may have been killed.
}
