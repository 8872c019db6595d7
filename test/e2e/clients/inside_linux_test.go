package clients

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

const (
	modelKey = "made-up-model-key"
	docsKey  = "made-up-docs-key"

	// A command that prints the environment in a form that no masking would catch.
	showEnvironment = `env | sed 's/-/_/g'`
)

func skillText(name string) string {
	return fmt.Sprintf("---\nname: %s\ndescription: For a test\n---\nDo it.\n", name)
}

// docsServer starts an MCP server that wants a key, and returns its address.
func docsServer(t testing.TB) string {
	docs := server.NewMCPServer("docs", "1")
	docs.AddTool(mcp.NewTool("look"), func(context.Context, mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return mcp.NewToolResultText("found-in-docs"), nil
	})
	handler := server.NewStreamableHTTPServer(docs)
	listener := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+docsKey {
			http.Error(w, "wrong key", http.StatusForbidden)
			return
		}
		handler.ServeHTTP(w, r)
	}))
	return listener.Listener.Addr().String()
}

// configureEverything configures one of everything that a harness can be given.
func (w world) configureEverything(m *model, route, rules string) {
	w.Put(".claude-plugin/marketplace.json", `{"name":"local","owner":{"name":"Test"},"plugins":[{"name":"extra","source":"./extra"}]}`)
	w.Put("extra/.claude-plugin/plugin.json", `{"name":"extra","version":"1.0.0"}`)
	w.Put("extra/skills/plugged-skill/SKILL.md", skillText("plugged-skill"))
	w.Put("AGENTS.md", "Own-instructions\n")
	w.Put("CLAUDE.md", "Own-instructions\n")
	w.Commit("Add a plugin")

	skills := *w.World
	skills.Dir = filepath.Dir(w.Put(filepath.Join(w.Root, "cloned-skill/SKILL.md"), skillText("cloned-skill")))
	skills.Commit("Start")

	docs := docsServer(w.t)
	w.Env = append(w.Env, "MODEL_KEY="+modelKey, "DOCS_KEY="+docsKey)
	w.Configure(fmt.Sprintf(`
workspace:
  instructions: Projected-instructions
  scripts: {check: sh check.sh}
  skills:
    - {file: written-skill.md, content: %q}
    - {git: "file://%s"}
    - {mcp: docs, url: "http://%s/mcp", headers: {Authorization: {env: DOCS_KEY, prefix: "Bearer "}}}
  plugins: [claude:./, claude:extra@local, codex:./, codex:extra@local]
bridge:
  tools: {ticket: {description: Show a ticket, command: [echo, ticket, "{id}"], input: {id: {type: string}}}}
  routes: {%s: {url: %q, headers: {x-api-key: {env: MODEL_KEY}}}}
policy:
  hosts: {allow: [%[3]q]}
  host_tools: {allow: [ticket]}
  %[6]s
`, skillText("written-skill"), skills.Dir, docs, route, m.URL, rules))
}

// requireEverything checks a script that starts with the host tool, the docs and the environment.
func (w world) requireEverything(m *model) {
	w.t.Helper()
	assert.Contains(w.t, m.result(0), "ticket T-7")
	assert.Contains(w.t, m.result(1), "found-in-docs")
	assert.Contains(w.t, m.result(2), "SANDBOX_MCP_ID=")
	assert.NotContains(w.t, m.result(2), strings.ReplaceAll(modelKey, "-", "_"))

	prompt, headers := m.received()
	assert.Equal(w.t, modelKey, headers.Get("X-Api-Key"))
	assert.Empty(w.t, headers.Get("Authorization"), "the placeholder stays behind")
	for _, want := range []string{"Projected-instructions", "Own-instructions", "written-skill", "cloned-skill", "plugged-skill"} {
		assert.True(w.t, strings.Contains(prompt, want), "the model was not told %s", want) //nolint:testifylint // The prompt is too long to print.
	}
	require.NoError(w.t, filepath.WalkDir(w.State, func(name string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(name) // it may have gone meanwhile
			assert.False(w.t, bytes.Contains(content, []byte(modelKey)) || bytes.Contains(content, []byte(docsKey)), "%s holds a key", name)
		}
		return nil
	}))
}

func (w world) run(args ...string) (stderr string) {
	w.t.Helper()
	exit := w.Try(append([]string{"run"}, args...)...)
	require.Zero(w.t, exit.Code, exit.Stdout+exit.Stderr)
	require.Contains(w.t, exit.Stdout, finalAnswer)
	return exit.Stderr
}

func command(field, line string) string { return string(encode(map[string]string{field: line})) }

func bash(line string) step { return step{"", "Bash", command("command", line)} }

func TestClaudeCodeInsideASandbox(t *testing.T) {
	w := newWorld(t)
	m := newModel(t,
		step{"sandbox", "ticket", `{"id":"T-7"}`}, step{"docs", "look", `{}`}, bash(showEnvironment),
		bash("echo x > first; touch second"),
		bash("cat answer.txt"), // Claude Code would not ask about this one by itself
		bash("mkdir asked"),
		bash("echo 42 > answer.txt && check"),
		step{"", "Write", `{"file_path":"` + w.Path("new.txt") + `","content":"x"}`},
	)
	w.configureEverything(m, "anthropic", "default: allow\n  commands: {deny: ['touch *', 'cat *'], ask: ['mkdir *']}")
	stderr := w.run("claude", "--approval-wait", "0s", "--", "-p", "go")

	w.requireEverything(m)
	assert.Contains(t, m.result(3), `"touch *"`)
	assert.Contains(t, m.result(4), `"cat *"`)
	assert.Contains(t, m.result(5), "sandbox-mcp approve")
	assert.Contains(t, m.result(6), "check-passed")
	assert.Contains(t, stderr, "2 changes to apply:\nmodified  answer.txt\nadded     new.txt\n")
	assert.Equal(t, "41\n", w.Get("answer.txt"))
	assert.Contains(t, w.Run("audit"), "touch second")
}

func TestNeitherFlagsNorTheRepositoryLoosenThePolicy(t *testing.T) {
	w, m := newWorld(t), newModel(t, bash("touch made"))
	w.Put(".claude/settings.json", `{"permissions":{"allow":["Bash"]}}`)
	w.Configure(fmt.Sprintf("%sbridge: {routes: {model: {url: %q}}}", guardrails, m.URL))
	w.run("claude", "--env", "IS_SANDBOX=1", "--", "-p", "go", "--allowedTools", "Bash", "--dangerously-skip-permissions")
	assert.Contains(t, m.result(0), `"touch *"`)
}

func TestCodexInsideASandbox(t *testing.T) {
	shell := func(line string) step { return step{"", "exec_command", command("cmd", line)} }
	w := newWorld(t)
	m := newModel(t,
		step{"sandbox", "ticket", `{"id":"T-7"}`}, step{"docs", "look", `{}`}, shell(showEnvironment),
		shell("ls && touch second"), shell("mkdir asked"), shell("echo 42 > answer.txt && sh check.sh"),
	)
	w.configureEverything(m, "openai", "default: allow\n  commands: {deny: ['touch *'], ask: ['mkdir *']}")
	stderr := w.run("codex", "--approval-wait", "0s", "--", "exec", "go")

	w.requireEverything(m)
	assert.Contains(t, m.result(3), `"touch *"`)
	assert.Contains(t, m.result(4), "sandbox-mcp approve")
	assert.Contains(t, m.result(5), "check-passed")
	assert.Contains(t, stderr, "1 change to apply:\nmodified  answer.txt\n")
}

func TestCodexKeepsToAnAllowlist(t *testing.T) {
	shell := func(line string) step { return step{"", "exec_command", command("cmd", line)} }
	w, m := newWorld(t), newModel(t, shell("sh check.sh"), shell("touch made"))
	w.Configure(fmt.Sprintf("policy: {commands: {allow: ['sh check.sh *']}}\nbridge: {routes: {model: {url: %q}}}", m.URL))
	stderr := w.run("codex", "--approval-wait", "0s", "--", "exec", "go")
	assert.Contains(t, m.result(0), "check-failed")
	assert.Contains(t, m.result(1), "sandbox-mcp approve")
	assert.Contains(t, stderr, "no changes to apply")
}
