// Basic is a small MCP client that does what an agent would: it edits a project, tests it, takes a
// snapshot, wrecks everything, and gets it all back. Run it in this repository:
//
//	go run ./examples/basic
//
// It builds the server, and keeps that, a demo project and all state in a temporary folder.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/mcp"
)

const (
	buggy = "package demo\n\nfunc Add(a, b int) int { return a - b }\n"
	test  = `package demo

import "testing"

func TestAdd(t *testing.T) {
	if got := Add(2, 3); got != 5 {
		t.Fatalf("Add(2, 3) = %d", got)
	}
}
`
	// A first build of the standard library can outlast the default wait.
	waitSeconds = 600
)

// arguments has those of the tools that the steps call. A tool refuses any that is not its own.
type arguments struct {
	Command     string `json:"command,omitempty"`
	WaitSeconds int    `json:"wait_seconds,omitempty"`
	Path        string `json:"path,omitempty"`
	OldText     string `json:"old_text,omitempty"`
	NewText     string `json:"new_text,omitempty"`
	Label       string `json:"label,omitempty"`
	Checkpoint  string `json:"checkpoint,omitempty"`
}

// facts is the part of a result's object that the steps check.
type facts struct {
	Code     string `json:"code"`
	ExitCode *int   `json:"exit_code"`
}

// A step is a call, and for a command whether it should succeed.
type step struct {
	title     string
	tool      string
	arguments arguments
	fails     bool
}

func steps() []step {
	goTest := arguments{Command: "go test -vet=off .", WaitSeconds: waitSeconds}
	return []step{
		{"The project has a bug", "exec", goTest, true},
		{"Fix it", "edit", arguments{Path: "add.go", OldText: "a - b", NewText: "a + b"}, false},
		{"The test passes", "exec", goTest, false},
		{"Save this state", "snapshot", arguments{Label: "fixed"}, false},
		{"Wreck the workspace", "exec", arguments{Command: "rm ./*.go go.mod"}, false},
		{"Nothing works", "exec", goTest, true},
		{"Get it back", "restore", arguments{Checkpoint: "fixed"}, false},
		{"The test passes again", "exec", goTest, false},
		{"This is what apply would write to the project", "diff", arguments{}, false},
	}
}

func main() {
	server := flag.String("server", "", "a sandbox-mcp binary to use in place of building one")
	flag.Parse()
	if err := run(context.Background(), *server); err != nil {
		fmt.Fprintln(os.Stderr, "basic:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, server string) error {
	folder, err := os.MkdirTemp("", "sandbox-mcp-basic-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	if server == "" {
		server = filepath.Join(folder, "sandbox-mcp")
		if err := build(ctx, server); err != nil {
			return err
		}
	}
	project := filepath.Join(folder, "project")
	if err := makeProject(project); err != nil {
		return err
	}

	flags := []string{"--project", project, "--state-dir", filepath.Join(folder, "state")}
	err = converse(ctx, server, flags)
	// The sandbox would otherwise wait for the next server. After a failure there may be none.
	_ = exec.CommandContext(ctx, server, append(flags, "rm", "--force")...).Run()
	if err != nil {
		return err
	}
	if content, err := os.ReadFile(filepath.Join(project, "add.go")); err != nil || string(content) != buggy {
		return errors.Join(errors.New("the real project was changed"), err)
	}
	fmt.Println("\nDone. The real project was never touched.")
	return nil
}

func build(ctx context.Context, binary string) error {
	fmt.Println("Building sandbox-mcp...")
	command := exec.CommandContext(ctx, "go", "build", "-o", binary, "sandbox-mcp/cmd/sandbox-mcp")
	command.Env, command.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	if err := command.Run(); err != nil {
		return fmt.Errorf("build the server, for which the current folder must be in the repository: %w", err)
	}
	return nil
}

func makeProject(project string) error {
	err := os.Mkdir(project, 0o755)
	for name, content := range map[string]string{"go.mod": "module demo\n\ngo 1.22\n", "add.go": buggy, "add_test.go": test} {
		err = errors.Join(err, os.WriteFile(filepath.Join(project, name), []byte(content), 0o644))
	}
	return err
}

func converse(ctx context.Context, server string, flags []string) error {
	session, err := client.NewStdioMCPClient(server, nil, append([]string{"serve"}, flags...)...)
	if err != nil {
		return fmt.Errorf("start the server: %w", err)
	}
	defer session.Close()
	hello := mcp.InitializeParams{ClientInfo: mcp.Implementation{Name: "basic-example", Version: "1"}}
	if _, err := session.Initialize(ctx, mcp.InitializeRequest{Params: hello}); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	for _, s := range steps() {
		if err := s.take(ctx, session); err != nil {
			return fmt.Errorf("%s: %w", s.tool, err)
		}
	}
	return nil
}

func (s step) take(ctx context.Context, session *client.Client) error {
	fmt.Printf("\n# %s\n> %s", s.title, s.tool)
	if command := s.arguments.Command; command != "" {
		fmt.Printf(": %s", command)
	}
	fmt.Println()
	result, err := session.CallTool(ctx, mcp.CallToolRequest{Params: mcp.CallToolParams{Name: s.tool, Arguments: s.arguments}})
	if err != nil {
		return err
	}
	// The text is what a model reads. A program finds the same facts in _meta.
	fmt.Println(strings.TrimSpace(mcp.GetTextFromContent(result.Content[0])))
	var got facts
	raw, err := json.Marshal(result.Meta.GetMetaField("sandbox-mcp/result"))
	switch err := errors.Join(err, json.Unmarshal(raw, &got)); {
	case err != nil:
		return fmt.Errorf("read the result: %w", err)
	case result.IsError:
		return fmt.Errorf("refused as %s", got.Code)
	case s.tool != "exec":
		return nil
	case got.ExitCode == nil:
		return errors.New("the command did not end")
	case (*got.ExitCode != 0) != s.fails:
		return fmt.Errorf("unexpected exit code %d", *got.ExitCode)
	}
	return nil
}
