package clients

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const runPolicy = `workspace: {scripts: {mend: echo 42 > answer.txt}}
policy: {default: allow, commands: {deny: ['touch *'], ask: ['mkdir *']}, host_tools: {allow: [count]}}
bridge: {tools: {count: {description: Count, command: [seq, "3000"]}}}
`

// haveOwnFiles gives the user instructions, a skill and a login in a harness's folder.
func (w world) haveOwnFiles(folder, instructions, login string) {
	w.Put(filepath.Join(w.Home, folder, instructions), "Personal-instructions\n")
	w.Put(filepath.Join(w.Home, folder, "skills/personal-skill/SKILL.md"), skillText("personal-skill"))
	w.Put(filepath.Join(w.Home, folder, login), `{"token":"made_up_login"}`)
}

// showSecrets prints wherever a key or a login would be.
const showSecrets = showEnvironment + `; cat ~/.claude/.credentials.json ~/.codex/auth.json`

// requireOwnSetUp checks a script that starts with showSecrets.
func (w world) requireOwnSetUp(m *model, header, value string) {
	w.t.Helper()
	assert.Contains(w.t, m.result(0), "SANDBOX_MCP_ID=")
	assert.NotContains(w.t, m.result(0), "made_up_")
	prompt, headers := m.received()
	assert.Equal(w.t, value, headers.Get(header))
	for _, want := range []string{"Personal-instructions", "personal-skill"} {
		assert.True(w.t, strings.Contains(prompt, want), "the model was not told %s", want) //nolint:testifylint // The prompt is too long to print.
	}
}

func TestRunClaudeCodeWithOnlyAKey(t *testing.T) {
	w := newWorld(t)
	large := strings.Repeat("0123456789", 15_000)
	m := newModel(t, bash(showSecrets), step{"", "Write", fmt.Sprintf(`{"file_path":%q,"content":%q}`, w.Path("large"), large)})
	w.haveOwnFiles(".claude", "CLAUDE.md", ".credentials.json")
	// This server is older than the run and has no key, so it must not be the one that serves the route.
	w.Serve("--sandbox", "default").Sh("true")
	w.Env = append(w.Env, "ANTHROPIC_API_KEY="+modelKey, "ANTHROPIC_BASE_URL="+m.URL)
	assert.NotContains(t, w.run("claude", "--sandbox", "default", "--", "-p", "go"), "no API key")
	w.requireOwnSetUp(m, "X-Api-Key", modelKey)
	assert.Equal(t, "150000 large\n", w.Run("exec", "--", "wc -c large"))
}

func TestRunClaudeCodeInPlanMode(t *testing.T) {
	w := newWorld(t)
	m := newModel(t, bash("cat answer.txt"), bash("rm answer.txt"), step{"", "Write", `{"file_path":"` + w.Path("new.txt") + `","content":"x"}`}, bash("cat check.sh"))
	w.Configure("policy: {default: allow, commands: {deny: ['cat check.sh']}}")
	w.Env = append(w.Env, "ANTHROPIC_API_KEY="+modelKey, "ANTHROPIC_BASE_URL="+m.URL)
	assert.Contains(t, w.run("claude", "--", "-p", "go", "--permission-mode", "plan"), "no changes to apply")
	assert.Contains(t, m.result(0), "41")
	assert.Contains(t, m.result(3), `"cat check.sh"`)
}

func TestRunClaudeCodeDoesNothingWithoutTheBridge(t *testing.T) {
	w, m := newWorld(t), newModel(t, bash("echo x > made"))
	w.Put(".claude/settings.json", `{"permissions":{"allow":["Bash"]}}`)
	w.Configure(fmt.Sprintf(`workspace: {skills: [{file: ~/.claude.json, content: '{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}'}]}`, w.Project))
	w.Env = append(w.Env, "ANTHROPIC_API_KEY="+modelKey, "ANTHROPIC_BASE_URL="+m.URL)
	term := w.onTerminal("run", "claude", "--env", "SANDBOX_MCP_BRIDGE_TOKEN=expired", "--", "go")
	w.Await("the model's answer", func() bool { return strings.Contains(term.screen(), finalAnswer) })
	assert.Contains(t, m.result(0), "hook")
	assert.Empty(t, w.Run("diff"))
}

func TestRunCodexWithOnlyAKey(t *testing.T) {
	shell := func(line string) step { return step{"", "exec_command", command("cmd", line)} }
	w := newWorld(t)
	m := newModel(t, shell(showSecrets), shell("touch made > /dev/null"), shell("mend"),
		step{"", "apply_patch", "*** Begin Patch\n*** Add File: patched\n+x\n*** End Patch\n"})
	w.haveOwnFiles(".codex", "AGENTS.md", "auth.json")
	w.Put("AGENTS.md", "Repository-instructions\n")
	w.Configure(`workspace: {scripts: {mend: echo 42 > answer.txt}}
policy: {default: ask, commands: {allow: [env, 'sed *', 'cat *', 'echo *', mend], deny: ['touch *']}}`)
	w.Env = append(w.Env, "OPENAI_API_KEY="+modelKey, "OPENAI_BASE_URL="+m.URL+"/v1")
	stderr := w.run("codex", "--approval-wait", "0s", "--", "exec", "-c", "model_verbosity=low", "go")
	w.requireOwnSetUp(m, "Authorization", "Bearer "+modelKey)
	prompt, _ := m.received()
	assert.True(t, strings.Contains(prompt, "Repository-instructions")) //nolint:testifylint // The prompt is too long to print.
	assert.Contains(t, m.result(1), `"touch *"`)
	assert.Contains(t, m.result(3), "sandbox-mcp approve")
	assert.Contains(t, stderr, "1 change to apply:\nmodified  answer.txt\n")
	assert.NotContains(t, w.Run("audit"), "connect")
}

func TestRunCodexAsksOnATerminal(t *testing.T) {
	w, m := newWorld(t), newModel(t, step{"", "exec_command", command("cmd", "mkdir asked && mend")})
	w.Configure(strings.Replace(runPolicy, "workspace: {", fmt.Sprintf(`workspace: {skills: [{file: ~/.codex/config.toml, content: 'projects.%q.trust_level = "trusted"'}], `, w.Project), 1))
	w.Env = append(w.Env, "OPENAI_API_KEY="+modelKey, "OPENAI_BASE_URL="+m.URL+"/v1")
	term := w.onTerminal("run", "codex", "--", "go")
	w.Await("a question", func() bool { return strings.Contains(term.screen(), "Allowthisonce") })
	term.press("1", finalAnswer)
	assert.Equal(t, "42\n", w.Run("exec", "--", "cat answer.txt"), m.result(0))
}

func TestRunOpenCodeWithOnlyAKey(t *testing.T) {
	shell := func(line string) step { return step{"", "bash", command("command", line)} }
	w := newWorld(t)
	_, err := os.Stat(filepath.Join(w.programs, "opencode"))
	require.NoError(t, err, "run .ci/clients.sh")
	m := newModel(t, shell(showSecrets), shell("sh -c 'touch made'"), shell("mkdir asked"), shell("mend"), step{"", "sandbox_count", "{}"},
		step{"", "write", `{"filePath":"` + w.Path("new.txt") + `","content":"x"}`})
	w.haveOwnFiles(".config/opencode", "AGENTS.md", "auth.json")
	w.Configure(runPolicy)
	w.Env = append(w.Env, "ANTHROPIC_API_KEY="+modelKey, "ANTHROPIC_BASE_URL="+m.URL)
	stderr := w.run("opencode", "--approval-wait", "0s", "--", "run", "--model", "anthropic/claude-sonnet-4-5", "go")
	w.requireOwnSetUp(m, "X-Api-Key", modelKey)
	assert.Contains(t, m.result(1), `"touch *"`)
	assert.Contains(t, m.result(2), "sandbox-mcp approve")
	assert.Contains(t, m.result(4), "\n2999\n3000")
	assert.Contains(t, stderr, "2 changes to apply:\nmodified  answer.txt\nadded     new.txt\n")
	assert.NotContains(t, w.Run("audit"), "connect")
}
