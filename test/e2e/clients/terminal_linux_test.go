package clients

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// A terminal has the command line running on it.
type terminal struct {
	w    world
	keys *os.File
	log  string // a file of all that was printed
	wait func() error
}

func (w world) onTerminal(args ...string) terminal {
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Timeout)
	w.Env = append(w.Env, "TERM=xterm-256color")
	command := w.Command(ctx, args...)
	log, err := os.Create(filepath.Join(w.Root, "screen"))
	require.NoError(w.t, err)
	keys, err := pty.StartWithSize(command, &pty.Winsize{Rows: 50, Cols: 160})
	require.NoError(w.t, err)
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		_, _ = io.Copy(log, keys) // it ends with an error once the terminal has no user
	}()
	term := terminal{w, keys, log.Name(), command.Wait}
	w.t.Cleanup(func() {
		cancel()
		_ = command.Wait()
		keys.Close()
		<-copied
		log.Close()
		if w.t.Failed() {
			w.t.Log(term.screen())
		}
	})
	return term
}

// screen leaves out all spacing, since programs move the cursor in place of printing some of it.
func (t terminal) screen() string {
	return regexp.MustCompile(`\x1b\[[0-9;?<>=]*[a-zA-Z]|\s`).ReplaceAllString(t.w.Get(t.log), "")
}

// press types, and waits until the program has printed its reaction.
func (t terminal) press(keys, reaction string) {
	t.w.t.Helper()
	reaction = strings.ReplaceAll(reaction, " ", "")
	before := strings.Count(t.screen(), reaction)
	_, err := t.keys.WriteString(keys)
	require.NoError(t.w.t, err)
	t.w.Await(reaction, func() bool { return strings.Count(t.screen(), reaction) > before })
}

func TestClaudeCodeOnATerminal(t *testing.T) {
	w := newWorld(t)
	m := newModel(t, bash("touch refused"), bash("mend"), bash("mkdir asked && echo x > asked/file"))
	w.Put(".claude/settings.json", `{"disableAllHooks":true}`)
	w.Configure(fmt.Sprintf(`%sbridge: {routes: {model: {url: %q}}}
workspace:
  scripts: {mend: echo 42 > answer.txt}
  skills: [{file: ~/.claude.json, content: '{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}'}]
`, guardrails, m.URL, w.Project))
	term := w.onTerminal("run", "claude", "--", "go")

	w.Await("a question", func() bool { return strings.Contains(term.screen(), "toproceed?") })
	assert.Contains(t, w.Run("audit"), "mkdir asked")
	term.press("\r", finalAnswer)
	assert.Contains(t, m.result(0), `"touch *"`)

	term.press("/exit", "Exit the")
	term.press("\r", "2 changes to apply: modified answer.txt added asked/file")
	require.NoError(t, term.wait())
}

func TestCodexOnATerminal(t *testing.T) {
	w, m := newWorld(t), newModel(t, step{"", "exec_command", command("cmd", "echo 42 > answer.txt")})
	w.Configure(fmt.Sprintf(`bridge: {routes: {model: {url: %q}}}
workspace: {skills: [{file: ~/.codex/config.toml, content: 'projects.%q.trust_level = "trusted"'}]}
`, m.URL, w.Project))
	term := w.onTerminal("run", "codex", "--", "go")
	w.Await("the model's answer", func() bool { return strings.Contains(term.screen(), finalAnswer) })
	term.press("/quit", "exit Codex")
	term.press("\r", "1 change to apply: modified answer.txt")
	require.NoError(t, term.wait())
	assert.NotContains(t, term.screen(), "Approve?", "Codex's own request for its announcements")
}
