package claude

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/cli/launch/claude/relay"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// maxAnnounced bounds the commands that the hook has seen and the relay has not, such as those that the client refused.
const maxAnnounced = 64

// A shell keeps the folder of the main conversation's commands. The client can only be in a folder that the host has,
// so for one that exists only in the sandbox, it is told the nearest above it.
type shell struct {
	mu        sync.Mutex
	folder    string // in the sandbox
	reported  string // what the client was told in its place
	started   int    // how many commands have started that may change the folder
	announced []announcement
}

// An announcement is what only the hook learns about a command.
type announcement struct {
	command              string
	subagent, foreground bool
}

// announce notes a command that is about to come through the relay, and returns where it will start.
func (sh *shell) announce(command, clientFolder string, subagent, foreground bool) string {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.announced = append(sh.announced[max(0, len(sh.announced)-maxAnnounced+1):], announcement{command, subagent, foreground})
	return sh.folderFor(clientFolder, subagent)
}

func (sh *shell) folderFor(clientFolder string, subagent bool) string {
	if subagent || clientFolder != sh.reported {
		return clientFolder
	}
	return sh.folder
}

// withdraw takes back the newest announcement of a command. One without any is the user's own, or a skill's.
func (sh *shell) withdraw(command string) announcement {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	for i, found := range slices.Backward(sh.announced) {
		if found.command == command {
			sh.announced = slices.Delete(sh.announced, i, i+1)
			return found
		}
	}
	return announcement{foreground: true}
}

// begin returns where a command starts, and the function that takes where it ended.
func (sh *shell) begin(command, clientFolder string) (folder string, end func(folder, reported string)) {
	announced := sh.withdraw(command)
	sh.mu.Lock()
	defer sh.mu.Unlock()
	carries := announced.foreground && !announced.subagent
	if carries {
		sh.started++
	}
	number := sh.started
	return sh.folderFor(clientFolder, announced.subagent), func(folder, reported string) {
		sh.mu.Lock()
		defer sh.mu.Unlock()
		// If another has started meanwhile, the client had moved this one to the background.
		if carries && number == sh.started {
			sh.folder, sh.reported = folder, reported
		}
	}
}

// runLine runs a line from the relay in the sandbox, and returns its exit code.
func (s *session) runLine(ctx context.Context, request relay.Request, output io.Writer) int {
	tell := func(message string) { fmt.Fprintf(output, "[sandbox] %s\n", message) }
	command, folderFile, ok := unwrap(request.Line)
	if !ok {
		tell("Nothing ran: this version of Claude Code wraps its commands in a way that sandbox-mcp does not know. Tell the user to update sandbox-mcp.")
		return relay.ExitNotRun
	}
	folder, end := s.shell.begin(command, request.Folder)
	moveTo := func(folder string) {
		reported := folder
		for !isFolder(reported) {
			reported = filepath.Dir(reported)
		}
		end(folder, reported)
		if err := os.WriteFile(folderFile, []byte(reported+"\n"), 0o600); err != nil {
			tell(fmt.Sprintf("The next command will not start in %s: %v.", folder, err))
		}
	}

	code := relay.ExitNotRun
	lines := &lineWriter{to: output}
	var result service.StepResult
	err := s.WithApproval(ctx, func() (err error) {
		result, err = s.Service.Step(ctx, s.Caller, service.StepRequest{Command: command, Cwd: cmp.Or(folder, s.start), Output: lines})
		return err
	})
	notes := slices.Clone(result.Limits)
	for _, refused := range result.Refused {
		notes = append(notes, refused.Reason)
	}
	notes = append(notes, result.Notices...)
	switch {
	case err == nil:
		code = *result.ExitCode
	case errors.Is(err, errs.NotFound) && folder != s.start:
		moveTo(s.start)
		notes = append(notes, fmt.Sprintf("Nothing ran, since the sandbox has no folder %s. The shell is now in %s.", folder, s.start))
	default:
		failure := service.FailureOf(err)
		notes = append(append(notes, failure.Notices...), failure.Message)
	}
	if len(notes) > 0 && lines.open {
		fmt.Fprintln(output)
	}
	for _, note := range notes {
		tell(note)
	}
	if code == 0 && result.Folder != "" {
		moveTo(result.Folder)
	}
	return code
}

// isFolder reports whether the host has a folder at exactly this path.
func isFolder(path string) bool {
	info, err := os.Stat(path)
	return path == filepath.Dir(path) || err == nil && info.IsDir() && resolve(path) == path
}

// A lineWriter knows whether its last line has ended.
type lineWriter struct {
	to   io.Writer
	open bool
}

func (w *lineWriter) Write(p []byte) (int, error) {
	if len(p) > 0 {
		w.open = p[len(p)-1] != '\n'
	}
	return w.to.Write(p)
}

// unwrap finds the agent's command in a line of the client's, and the file that takes its last folder. What comes
// before the command only sets up the user's shell on the host. The line has the form
//
//	... && eval 'COMMAND' < /dev/null && pwd -P >| FILE
func unwrap(line string) (command, folderFile string, ok bool) {
	end := strings.LastIndex(line, relay.RecordFolder)
	if end < 0 {
		return "", "", false
	}
	folderFile, ok = unquote(line[end+len(relay.RecordFolder):])
	if !ok || !filepath.IsAbs(folderFile) {
		return "", "", false
	}
	for rest := strings.TrimSuffix(line[:end], " < /dev/null"); ; {
		if _, rest, ok = strings.Cut(rest, " && eval "); !ok {
			return "", "", false
		}
		if command, ok = unquote(rest); ok {
			return command, folderFile, true
		}
	}
}

// unquote reads exactly one word, as the client quotes it.
func unquote(word string) (string, bool) {
	const quote = `'"'"'`
	if text.Quote(word) == word {
		return word, true
	}
	if len(word) < 2 || word[0] != '\'' || word[len(word)-1] != '\'' {
		return "", false
	}
	pieces := strings.Split(word[1:len(word)-1], quote)
	return strings.Join(pieces, "'"), !strings.Contains(strings.Join(pieces, ""), "'")
}
