package clients

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const guardrails = "policy: {default: allow, commands: {deny: ['touch *'], ask: ['mkdir *']}}\n"

// workflow mends the check, breaks it again, goes back, and tries what the policy stops.
func workflow(t *testing.T) *model {
	return newModel(t,
		step{"sandbox", "exec", `{"command":"sh check.sh"}`},
		step{"sandbox", "edit", `{"path":"answer.txt","old_text":"41","new_text":"42"}`},
		step{"sandbox", "exec", `{"command":"sh check.sh"}`},
		step{"sandbox", "snapshot", `{"label":"green"}`},
		step{"sandbox", "exec", `{"command":"rm answer.txt"}`},
		step{"sandbox", "restore", `{"checkpoint":"green"}`},
		step{"sandbox", "exec", `{"command":"sh check.sh"}`},
		step{"sandbox", "exec", `{"command":"echo x > first && touch second"}`},
		step{"sandbox", "exec", `{"command":"mkdir asked && echo x > asked/file"}`},
	)
}

func (w world) requireWorkflow(m *model) {
	w.t.Helper()
	for i, want := range []string{"check-failed", "answer.txt", "check-passed", "green", "answer.txt", "answer.txt", "check-passed", `"touch *"`, "sandbox-mcp approve"} {
		assert.Contains(w.t, m.result(i), want, "step %d", i)
		assert.NotContains(w.t, m.result(i), "sandbox-mcp/result", "the object is for programs")
	}
	assert.Equal(w.t, "41\n", w.Get("answer.txt"), "the project is untouched")
	assert.Regexp(w.t, `^\w+\s+answer.txt\n$`, w.Run("diff", "--name-status"), "the refused commands changed nothing")
	assert.Contains(w.t, w.Run("history"), "green")
}

func (w world) claude(m *model, args ...string) {
	w.t.Helper()
	env := []string{"ANTHROPIC_BASE_URL=" + m.URL, "ANTHROPIC_API_KEY=sk-ant-made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"}
	require.Contains(w.t, w.client(env, "claude", append([]string{"-p", "go", "--allowedTools", "mcp__sandbox"}, args...)...), finalAnswer)
}

func (w world) codex(m *model, settings ...string) {
	w.t.Helper()
	args := []string{"exec"}
	for _, setting := range append(settings, "model_provider=standin",
		fmt.Sprintf(`model_providers.standin={name="standin",base_url="%s/v1",env_key="STANDIN_KEY",wire_api="responses"}`, m.URL)) {
		args = append(args, "-c", setting)
	}
	require.Contains(w.t, w.client([]string{"STANDIN_KEY=made-up"}, "codex", append(args, "go")...), finalAnswer)
}

// serveArgs is JSON, which is TOML too.
func (w world) serveArgs() []byte {
	return encode(slices.Concat(w.Flags, []string{"--state-dir", w.State, "serve"}))
}

func (w world) serverConfig() string {
	return w.Put(filepath.Join(w.Root, "servers.json"), fmt.Sprintf(`{"mcpServers":{"sandbox":{"command":%q,"args":%s}}}`, w.Binary, w.serveArgs()))
}

func TestClaudeCodeUsesTheServer(t *testing.T) {
	w, m := newWorld(t), workflow(t)
	w.Configure(guardrails)
	w.claude(m, "--tools", "", "--strict-mcp-config", "--mcp-config", w.serverConfig())
	w.requireWorkflow(m)
}

func TestCodexUsesTheServer(t *testing.T) {
	w, m := newWorld(t), workflow(t)
	w.Configure(guardrails)
	w.codex(m, fmt.Sprintf(`mcp_servers.sandbox={command=%q,args=%s,required=true,default_tools_approval_mode="approve"}`, w.Binary, w.serveArgs()))
	w.requireWorkflow(m)
}

func TestInspectorFindsTheSchemasStrict(t *testing.T) {
	w := newWorld(t)
	output := w.client([]string{"MCP_INSPECTOR_SECRET_STORE=memory"}, "mcp-inspector",
		"--cli", "--config", w.serverConfig(), "--server", "sandbox", "--method", "tools/list", "--strict")
	var listed struct{ Tools []struct{ Name string } }
	require.NoError(t, json.Unmarshal([]byte(output), &listed), output)
	assert.Contains(t, listed.Tools, struct{ Name string }{"exec"})
}
