// Package relay is the program that Claude Code starts for each shell line and for our MCP server. It hands the work
// to the launcher, and holds the protocol between the two.
//
// Claude Code gives its shell prefix the user's own hooks and MCP servers too. A line stays on the host only if
// everything about it says that it is one of those. If the launcher cannot be reached, no other line runs at all.
//
// It runs while the program initialises its packages, so that a line does not wait for the slow ones. Go takes those
// packages first whose imports are done, and the slow ones need package net. So this one must not import that.
package relay

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// The names in the launch's folder. The first two are links to this program, which knows its job by its name.
const (
	ShellName  = "sandbox-mcp-shell"
	ToolsName  = "sandbox-mcp-tools"
	SocketName = "socket"
)

// Claude Code sets the first variable for hooks and MCP servers alone, and the second for the agent's commands alone.
const (
	HostVariable  = "CLAUDE_PROJECT_DIR"
	AgentVariable = "CLAUDE_CODE_EXECPATH"
)

// SecretVariable is that of package launch, which is too large to import.
const SecretVariable = "SANDBOX_MCP_LAUNCH"

// RecordFolder is how each line of the agent's ends, before the name of a file.
const RecordFolder = " && pwd -P >| "

// ExitNotRun is the exit code of a line that did not run.
const ExitNotRun = 125

// A Request opens each connection.
type Request struct {
	Secret string
	Tools  bool   // the rest of the connection is MCP
	Line   string // or else the line to run, as Claude Code wrapped it
	Folder string // where Claude Code started it
}

// An Event is some of a line's output, or its end.
type Event struct {
	Output   []byte
	Ended    bool
	ExitCode int
}

func init() {
	if name := filepath.Base(os.Args[0]); name == ShellName || name == ToolsName {
		os.Exit(run(os.Args))
	}
}

// run runs the link that args[0] names, and returns the exit code.
func run(args []string) int {
	request := Request{Secret: os.Getenv(SecretVariable), Tools: filepath.Base(args[0]) == ToolsName, Line: strings.Join(args[1:], " ")}
	if !request.Tools && isUsers(request.Line) {
		return fail(syscall.Exec("/bin/sh", []string{"/bin/sh", "-c", request.Line}, os.Environ()))
	}
	request.Folder, _ = syscall.Getwd() // The launcher takes none to mean where the client started.
	conn, err := dial(filepath.Join(filepath.Dir(args[0]), SocketName))
	if err != nil {
		return fail(fmt.Errorf("nothing ran, because the launcher has ended (%w); ask the user to start `sandbox-mcp with claude` again", err))
	}
	defer conn.Close()
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		return fail(err)
	}
	if request.Tools {
		fd := int(conn.Fd())
		go func() {
			_, _ = io.Copy(conn, os.Stdin) // Either way the launcher sees the end, and closes the connection.
			_ = syscall.Shutdown(fd, syscall.SHUT_WR)
		}()
		if _, err := io.Copy(os.Stdout, conn); err != nil {
			return fail(err)
		}
		return 0
	}

	// A signal ends this process and so the connection, upon which the launcher ends the command.
	for events := json.NewDecoder(conn); ; {
		var event Event
		if err := events.Decode(&event); err != nil {
			return fail(fmt.Errorf("the launcher ended before the command did: %w", err))
		}
		if _, err := os.Stdout.Write(event.Output); err != nil {
			return fail(err)
		}
		if event.Ended {
			return event.ExitCode
		}
	}
}

func dial(path string) (*os.File, error) {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	conn := os.NewFile(uintptr(fd), path)
	if err := syscall.Connect(fd, &syscall.SockaddrUnix{Name: path}); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// isUsers reports whether a line is one of the user's own hooks or MCP servers.
func isUsers(line string) bool {
	return os.Getenv(HostVariable) != "" && os.Getenv(AgentVariable) == "" && !strings.Contains(line, RecordFolder)
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "sandbox-mcp:", err)
	return ExitNotRun
}
