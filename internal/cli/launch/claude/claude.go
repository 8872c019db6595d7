// Package claude launches Claude Code with its work in a sandbox.
//
// Three settings of the launch do that, and none depends on another to keep the host safe:
//
//   - The shell prefix is package relay. Every shell line of the agent's goes through it to the sandbox, whichever
//     tool, skill or subagent it comes from. The command is never rewritten, so the user's rules and hooks see it as
//     it is.
//   - The list of tools holds only those that are known to leave the host alone, and Write, which plans and memory
//     need. A rule has the client ask before each Write.
//   - A hook gets each tool call. It answers in place of the client's prompts, sends the file tools to ours, and
//     blocks the call if it fails.
package claude

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/cli/launch/claude/relay"
	"sandbox-mcp/internal/service/agents"
)

// ours starts the name of each of our tools, as the model sees it.
const ours = "mcp__" + launch.ServerName + "__"

// maxRelayRequest is more than any line that a program can be started with.
const maxRelayRequest = 16 << 20

const instructions = "You work in a sandbox: an isolated copy of the project at the same path. Bash runs there. " +
	"For files use " + ours + "read, " + ours + "edit, " + ours + "write and " + ours + "search, with absolute paths. " +
	"The built-in Read is only for files on the user's machine outside the project, such as a background command's output, " +
	"and the built-in Write only for plans and memory.\n" +
	"Every step is checkpointed; restore undoes it. The user's files and branches change only on apply, which asks the user: " +
	"review with diff, then apply. If apply conflicts, pull with on_conflict=markers, resolve, and apply again. " +
	"Only the user can grant an approval."

// Client returns Claude Code.
func Client() launch.Client {
	return launch.Client{Program: agents.ClaudeCode(), Resume: "--continue", Prepare: prepare}
}

// A session serves one launch of Claude Code.
type session struct {
	*launch.Launch
	start     string // the folder that the client starts in
	arguments arguments
	shell     shell
	subagents sync.Map    // their ids and names
	hooked    atomic.Bool // the client has called the hook
}

func prepare(_ context.Context, l *launch.Launch) (launch.Command, error) {
	s := &session{Launch: l, start: filepath.Join(l.Places.Project, l.Places.Start)}
	var err error
	if s.arguments, err = parseArguments(l.Args); err != nil {
		return launch.Command{}, err
	}
	files := s.userSettings()
	if err := checkSettings(files); err != nil {
		return launch.Command{}, err
	}

	// Our exec would be a way around the user's rules for Bash, so it is there only if they have no Bash.
	without := []string{"exec"}
	if prefersOurTools(files) {
		without = nil
	}
	l.Caller.Hides = s.hiddenFiles
	tools := l.NewTools(instructions, without...)
	tools.Guard(s.requireHook)
	if err := s.listen(tools); err != nil {
		return launch.Command{}, err
	}
	hookAddress, err := l.ListenHTTP(http.HandlerFunc(s.serveHook))
	if err != nil {
		return launch.Command{}, err
	}

	program, err := os.Executable()
	if err != nil {
		return launch.Command{}, err
	}
	settings, err := s.launchSettings(files, "http://"+hookAddress)
	if err != nil {
		return launch.Command{}, err
	}
	// The settings go in a file, since other users of the machine can read a command line.
	settingsFile := filepath.Join(l.Dir, "settings.json")
	err = errors.Join(os.Symlink(program, s.prefix()), os.Symlink(program, filepath.Join(l.Dir, relay.ToolsName)), os.WriteFile(settingsFile, settings, 0o600))
	if err != nil {
		return launch.Command{}, fmt.Errorf("fill the launch's folder: %w", err)
	}
	servers := fmt.Sprintf(`{"mcpServers":{%q:{"type":"stdio","command":%s}}}`, launch.ServerName, encode(filepath.Join(l.Dir, relay.ToolsName)))
	return launch.Command{
		Dir: s.start, Args: s.arguments.with(settingsFile, servers),
		// The last two would be left over from a client that this one runs under.
		Env: []string{prefixVariable + "=" + s.prefix(), relay.HostVariable + "=", relay.AgentVariable + "="},
	}, nil
}

func (s *session) prefix() string { return filepath.Join(s.Dir, relay.ShellName) }

// listen serves the relay's connections until the launch ends.
func (s *session) listen(tools launch.Tools) error {
	listener, err := net.Listen("unix", filepath.Join(s.Dir, relay.SocketName))
	if err != nil {
		return fmt.Errorf("open the launch's socket: %w; set TMPDIR to a folder with a short path", err)
	}
	s.Go(func(ctx context.Context) {
		context.AfterFunc(ctx, func() { listener.Close() })
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.Go(func(ctx context.Context) { s.serveRelay(ctx, conn, tools) })
		}
	})
	return nil
}

func (s *session) serveRelay(ctx context.Context, conn net.Conn, tools launch.Tools) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { conn.Close() })

	limited := &io.LimitedReader{R: conn, N: maxRelayRequest}
	in := bufio.NewReader(limited)
	var request relay.Request
	if line, err := in.ReadBytes('\n'); err != nil || json.Unmarshal(line, &request) != nil || !s.IsSecret(request.Secret) {
		return
	}
	limited.N = math.MaxInt64 // The tools bound each of their own messages.
	if request.Tools {
		_ = tools.ServeStream(ctx, in, conn) // The client shows that its server has gone.
		return
	}
	go func() {
		_, _ = io.Copy(io.Discard, in) // It ends with the relay, which is how the client interrupts a command.
		cancel()
	}()
	events := eventWriter{json.NewEncoder(conn)}
	code := s.runLine(ctx, request, events)
	_ = events.encoder.Encode(relay.Event{Ended: true, ExitCode: code}) // It fails only if nobody waits for it.
}

// An eventWriter sends a command's output to the relay.
type eventWriter struct{ encoder *json.Encoder }

func (w eventWriter) Write(p []byte) (int, error) {
	return len(p), w.encoder.Encode(relay.Event{Output: p})
}

func encode(value any) json.RawMessage {
	encoded, _ := json.Marshal(value) // callers pass plain data
	return encoded
}
