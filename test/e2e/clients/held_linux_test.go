package clients

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// askAboutTwoHosts returns, for each of two hosts that the policy asks about, a command that fetches from it and
// then prints how often the first command has run.
func (w world) askAboutTwoHosts() (first, second string) {
	var addresses, commands []string
	for range 2 {
		origin := testenv.Origin(w.t, http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(out, "fetched") }))
		addresses = append(addresses, origin.Listener.Addr().String())
		commands = append(commands, fmt.Sprintf(`curl -fsS --noproxy '' %s; wc -l < runs`, origin.URL))
	}
	w.Configure(fmt.Sprintf("policy: {default: allow, hosts: {ask: %s}}\n", encode(addresses)))
	return "echo first >> runs; " + commands[0], "echo second; until test -e answered; do sleep 0.1; done; " + commands[1]
}

func execStep(line string) step { return step{"sandbox", "exec", command("command", line)} }

// startClient starts a client by itself, as a user with an installed server does.
func (w world) startClient(name string, args ...string) terminal {
	own, client := w.World, *w.World
	client.Binary, client.Flags = filepath.Join(w.programs, name), nil
	w.World = &client
	term := w.onTerminal(args...)
	term.w.World = own
	return term
}

func (t terminal) awaitText(text string) {
	t.w.t.Helper()
	t.w.Await(text, func() bool { return strings.Contains(t.screen(), strings.ReplaceAll(text, " ", "")) })
}

// awaitCodexForm waits until Codex takes keys for a form. Its title blinks while one is open.
func (t terminal) awaitCodexForm(command string) {
	t.w.t.Helper()
	t.w.Await(command, func() bool { return strings.Contains(t.w.Run("approvals"), command) })
	blinks := func() int { return strings.Count(t.screen(), "ActionRequired") }
	before := blinks()
	t.w.Await("the form", func() bool { return blinks() >= before+2 })
}

// submit presses Enter until the audit log has an answer, since a client ignores one that comes very soon after its
// question. Only then does the second command connect, so that its question gets none of those keys.
func (t terminal) submit(decision string) {
	t.w.t.Helper()
	t.w.Await("the answer "+decision, func() bool {
		if strings.Contains(t.w.Run("audit", "--kind", "approval"), decision) {
			return true
		}
		_, err := t.keys.WriteString("\r")
		require.NoError(t.w.t, err)
		return false
	})
	t.w.Run("exec", "--", "touch answered")
}

func (w world) requireApprovedThenRefused(m *model) {
	w.t.Helper()
	assert.Contains(w.t, m.result(0), "fetched1")
	assert.Contains(w.t, m.result(1), "was refused by the user")
	assert.NotContains(w.t, m.result(1), "sandbox-mcp approve")
	assert.Contains(w.t, w.Run("approvals"), "Nothing waits")
}

func TestClaudeCodeAsksAboutAHeldConnection(t *testing.T) {
	for _, way := range []string{"with", "server"} {
		t.Run(way, func(t *testing.T) {
			w := newWorld(t)
			first, second := w.askAboutTwoHosts()
			w.Put(w.inHome(".claude.json"), fmt.Sprintf(`{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}`, w.Project))
			var m *model
			var term terminal
			if way == "with" {
				m = newModel(t, bash(first), bash(second))
				w.forClaude(m.URL)
				term = w.onTerminal("with", "claude", "--", "go")
			} else {
				m = newModel(t, execStep(first), execStep(second))
				w.forClaude(m.URL)
				term = w.startClient("claude", "go", "--allowedTools", "mcp__sandbox", "--mcp-config", w.serverConfig())
			}
			const down, right = "\x1b[B", "\x1b[C"
			term.awaitText("For the command: echo first")
			term.press(" ", "Yes")
			term.press(down, "❯")
			term.press(down, "❯")
			term.submit("approved")
			term.awaitText("For the command: echo second")
			term.press(down, "❯")
			term.press(down, "❯")
			term.press(right, "❯")
			term.submit("denied")
			term.awaitText(finalAnswer)
			w.requireApprovedThenRefused(m)
		})
	}
}

func TestCodexAsksAboutAHeldConnection(t *testing.T) {
	for _, way := range []string{"with", "server"} {
		t.Run(way, func(t *testing.T) {
			w := newWorld(t)
			first, second := w.askAboutTwoHosts()
			var m *model
			var term terminal
			if way == "with" {
				patient := func(line string) step {
					return step{"", "exec_command", fmt.Sprintf(`{"cmd":%q,"yield_time_ms":30000}`, line)}
				}
				m = newModel(t, patient(first), patient(second))
				w.setUpCodex(m.URL, "")
				term = w.onTerminal("with", "codex", "--", "go")
			} else {
				m = newModel(t, execStep(first), execStep(second))
				w.setUpCodex(m.URL, "features.daemon_auto_start = false\n"+w.codexServer())
				term = w.startClient("codex", "go")
			}
			term.awaitCodexForm("echo first")
			assert.Contains(t, term.screen(), "Forthecommand:echofirst")
			term.press("1", "")
			term.submit("approved")
			term.awaitCodexForm("echo second")
			term.press("2", "")
			term.submit("denied")
			term.awaitText(finalAnswer)
			w.requireApprovedThenRefused(m)
		})
	}
}

func (w world) codexServer() string {
	return fmt.Sprintf(`mcp_servers.sandbox={command=%q,args=%s,required=true,default_tools_approval_mode="approve"}`, w.Binary, w.serveArgs())
}

// What a headless client answers by itself is no refusal, so the user can still approve.
func TestHeadlessClientsLeaveAConnectionWaiting(t *testing.T) {
	for name, run := range map[string]func(w world, line string) *model{
		"claude": func(w world, line string) *model {
			m := newModel(w.t, execStep(line))
			w.claude(m, "--mcp-config", w.serverConfig())
			return m
		},
		"codex": func(w world, line string) *model {
			m := newModel(w.t, execStep(line))
			w.codex(m, w.codexServer())
			return m
		},
		"with claude": func(w world, line string) *model {
			m := newModel(w.t, bash(line))
			w.forClaude(m.URL)
			w.Run("with", "claude", "--", "-p", "go")
			return m
		},
		"with codex": func(w world, line string) *model {
			m := newModel(w.t, codexShell(line))
			w.setUpCodex(m.URL, "")
			w.Run("with", "codex", "--", "exec", "go")
			return m
		},
		// In this mode Codex answers some forms by itself.
		"with codex yolo": func(w world, line string) *model {
			m := newModel(w.t, codexShell(line))
			w.setUpCodex(m.URL, "")
			w.Run("with", "codex", "--", "exec", "--yolo", "go")
			return m
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			line, _ := w.askAboutTwoHosts()
			assert.Contains(t, run(w, line).result(0), "sandbox-mcp approve")
			assert.Contains(t, w.Run("approvals"), "for the command: echo first")
		})
	}
}
