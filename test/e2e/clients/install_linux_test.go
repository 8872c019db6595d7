package clients

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

const mendingPatch = "*** Begin Patch\n*** Update File: answer.txt\n@@\n-41\n+42\n*** End Patch\n"

// installedClaude runs Claude Code with nothing but what install has written.
func (w world) installedClaude(m *model) {
	w.t.Helper()
	env := []string{"ANTHROPIC_BASE_URL=" + m.URL, "ANTHROPIC_API_KEY=sk-ant-made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"}
	require.Contains(w.t, w.client(env, "claude", "-p", "go"), finalAnswer)
}

func TestInstalledClaudeCodeFollowsItsWorktree(t *testing.T) {
	w := newWorld(t)
	m := newModel(t,
		step{"sandbox", "write", `{"path":"in-main.txt","content":"x"}`},
		step{"", "EnterWorktree", `{"name":"side"}`},
		step{"sandbox", "edit", `{"path":"answer.txt","old_text":"41","new_text":"42"}`},
		step{"sandbox", "apply", `{}`},
		step{"", "ExitWorktree", `{"action":"keep"}`},
		step{"sandbox", "exec", `{"command":"cat answer.txt in-main.txt"}`},
	)
	w.Configure(e2e.OpenPolicy)
	w.Run("install", "claude")
	w.installedClaude(m)

	worktree := w.Path(".claude/worktrees/side")
	assert.Contains(t, m.result(2), "The client is now in "+worktree)
	assert.Contains(t, m.result(2), "unapplied work in 1 file (in-main.txt)")
	assert.Equal(t, "42\n", w.Get(filepath.Join(worktree, "answer.txt")))
	assert.Equal(t, "41\n", w.Get("answer.txt"))
	assert.NoFileExists(t, filepath.Join(worktree, "in-main.txt"))
	assert.Contains(t, m.result(5), "41\nx")
}

func TestExclusiveClaudeCode(t *testing.T) {
	w, m := newWorld(t), workflow(t)
	w.Configure(guardrails)
	w.Run("install", "claude", "--exclusive")
	w.installedClaude(m)
	w.requireWorkflow(m)
	prompt, _ := m.received()
	assert.Contains(t, prompt, `"name":"mcp__sandbox__exec"`)
	assert.NotContains(t, prompt, `"name":"Bash"`)

	w.Dir, m = w.Home, newModel(t, step{"sandbox", "exec", `{"command":"echo $((6 * 7))"}`})
	w.installedClaude(m)
	assert.Regexp(t, `(?s)^42\n.*scratch folder`, m.result(0), "it has tools outside a project")
	w.Run("rm", "--force", "--project", filepath.Join(w.Home, ".local/share/sandbox-mcp-scratch"))
}

func TestInstalledCodex(t *testing.T) {
	w, m := newWorld(t), workflow(t)
	w.Configure(guardrails)
	w.Run("install", "codex")
	w.codex(m)
	w.requireWorkflow(m)
}

func TestExclusiveCodexCannotPatchTheProject(t *testing.T) {
	w := newWorld(t)
	m := newModel(t, step{"", "apply_patch", mendingPatch}, step{"sandbox", "exec", `{"command":"echo 42 > answer.txt && sh check.sh"}`})
	w.Put(filepath.Join(w.Home, ".codex/config.toml"), "default_permissions = \":workspace\"\n")
	w.Run("install", "codex", "--exclusive")
	w.codex(m)
	assert.Contains(t, m.result(0), "patch rejected")
	assert.Contains(t, m.result(1), "check-passed")
	assert.Equal(t, "41\n", w.Get("answer.txt"))
	prompt, _ := m.received()
	assert.NotContains(t, prompt, "### `exec_command`", "Codex still offers its own shell")
}

// clientOnTerminal starts an installed client on a terminal, and waits for our question about its apply.
func (w world) clientOnTerminal(env []string, name string, args ...string) terminal {
	client := *w.World
	client.Binary, client.Env, w.World = filepath.Join(w.programs, name), slices.Concat(w.Env, env), &client
	term := w.onTerminal(args...)
	w.Await("our question", func() bool { return strings.Contains(term.screen(), "Allowthisonce") })
	return term
}

func mendAndApply(t *testing.T) *model {
	return newModel(t, step{"sandbox", "exec", `{"command":"echo 42 > answer.txt"}`}, step{"sandbox", "apply", `{}`})
}

func TestInstalledClaudeCodeAsksOnlyOurQuestion(t *testing.T) {
	w, m := newWorld(t), mendAndApply(t)
	w.Put(filepath.Join(w.Home, ".claude.json"), fmt.Sprintf(`{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}`, w.Project))
	w.Run("install", "claude")
	env := []string{"ANTHROPIC_BASE_URL=" + m.URL, "ANTHROPIC_AUTH_TOKEN=made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"}
	term := w.clientOnTerminal(env, "claude", "go")
	assert.Equal(t, "41\n", w.Get("answer.txt"))
	term.press(" ", "Yes")
	term.press("\x1b[B", "❯Accept")
	term.press("\r", finalAnswer)
	assert.Equal(t, "42\n", w.Get("answer.txt"))
}

func TestExclusiveCodexStillShowsOurQuestion(t *testing.T) {
	w, m := newWorld(t), mendAndApply(t)
	w.Put(filepath.Join(w.Home, ".codex/config.toml"), fmt.Sprintf(`model_provider = "standin"
model_providers.standin = {name = "standin", base_url = "%s/v1", env_key = "STANDIN_KEY", wire_api = "responses"}
features.daemon_auto_start = false
projects.%q.trust_level = "trusted"
`, m.URL, w.Project))
	w.Run("install", "codex", "--exclusive")
	term := w.clientOnTerminal([]string{"STANDIN_KEY=made-up"}, "codex", "go")
	assert.Equal(t, "41\n", w.Get("answer.txt"))
	term.w = w // The approvals are read with our program, not the client's.
	term.awaitCodexForm("answer.txt")
	term.press("1", finalAnswer)
	assert.Equal(t, "42\n", w.Get("answer.txt"))
}

func TestExclusiveGeminiCLI(t *testing.T) {
	for _, scope := range []string{"user", "project"} {
		t.Run(scope, func(t *testing.T) {
			w := newWorld(t)
			m := newModel(t, step{"sandbox", "exec", `{"command":"echo 42 > answer.txt && sh check.sh"}`}, step{"sandbox", "apply", `{}`})
			w.Put(filepath.Join(w.Home, ".gemini/settings.json"),
				`{"security":{"auth":{"selectedType":"gemini-api-key"}},"privacy":{"usageStatisticsEnabled":false}}`)
			w.Run("install", "gemini", "--exclusive", "--scope", scope)
			env := []string{"GOOGLE_GEMINI_BASE_URL=" + m.geminiURL(), "GEMINI_API_KEY=made-up", "GEMINI_CLI_TRUST_WORKSPACE=true", "GEMINI_CLI_NO_RELAUNCH=true"}
			require.Contains(t, w.client(env, "gemini", "--model", "gemini-2.5-flash", "--prompt", "go"), finalAnswer)
			assert.Contains(t, m.result(0), "check-passed")
			assert.Contains(t, m.result(1), "sandbox-mcp approve")
			assert.Equal(t, "41\n", w.Get("answer.txt"))
			prompt, _ := m.received()
			assert.Contains(t, prompt, `"name":"mcp_sandbox_exec"`)
			assert.NotContains(t, prompt, `"name":"read_file"`)
		})
	}
}

func TestExclusiveOpenCode(t *testing.T) {
	w, m := newWorld(t), workflow(t)
	for i, call := range m.script {
		m.script[i] = step{"", call.server + "_" + call.tool, call.input}
	}
	w.Configure(guardrails)
	w.Put(filepath.Join(w.Home, ".config/opencode/opencode.json"), fmt.Sprintf(`{"provider":{"anthropic":{"options":{"baseURL":"%s/v1"}}}}`, m.URL))
	w.Run("install", "opencode", "--exclusive")
	env := []string{"ANTHROPIC_API_KEY=sk-ant-made-up", "OPENCODE_DISABLE_MODELS_FETCH=1", "OPENCODE_DISABLE_DEFAULT_PLUGINS=1", "OPENCODE_DISABLE_AUTOUPDATE=1"}
	require.Contains(t, w.client(env, "opencode", "run", "--model", "anthropic/claude-sonnet-4-5", "go"), finalAnswer)
	w.requireWorkflow(m)
	prompt, _ := m.received()
	assert.Contains(t, prompt, `"name":"sandbox_exec"`)
	assert.NotRegexp(t, `"name":"(bash|edit|write|read|apply_patch)"`, prompt)
}
