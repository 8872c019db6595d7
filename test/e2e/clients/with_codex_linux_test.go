package clients

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

const threeFilePatch = `*** Begin Patch
*** Update File: answer.txt
@@
-41
+42
*** Add File: docs/why.txt
+because
*** Delete File: old.txt
*** End Patch
`

func codexShell(line string) step { return step{"", "exec_command", command("cmd", line)} }

// setUpCodex gives the user a Codex that talks to a stand-in, with more settings, and returns the path of its file.
func (w world) setUpCodex(url, more string) string {
	w.Put("old.txt", "old\n")
	w.Commit("Add a file")
	w.Git("config", "user.name", "A User")
	w.Git("config", "user.email", "user@example.com")
	w.Env = append(w.Env, "STANDIN_KEY=made-up")
	return w.Put(filepath.Join(w.Home, ".codex/config.toml"), fmt.Sprintf(`model_provider = "standin"
model_providers.standin = {name = "standin", base_url = "%s/v1", env_key = "STANDIN_KEY", wire_api = "responses"}
projects.%q.trust_level = "trusted"
analytics.enabled = false
%s
`, url, w.Project, more))
}

// replaceCodex puts a script in front of the installed Codex.
func (w world) replaceCodex(script string) {
	program := w.Put(filepath.Join(w.Root, "bin/codex"), "#!/bin/sh\n"+script+"\n")
	require.NoError(w.t, os.Chmod(program, 0o755))
	w.Env = append(w.Env, "PATH="+filepath.Dir(program)+":"+w.programs+":/usr/bin:/bin")
}

func TestWithCodexHeadless(t *testing.T) {
	w := newWorld(t)
	skill := w.Put(filepath.Join(w.Home, ".codex/skills/mine/SKILL.md"), "---\nname: mine\ndescription: Mine\n---\nthe-skill's-text\n")
	m := newModel(t,
		codexShell("sh check.sh; cat .env; env"),
		step{"", "apply_patch", threeFilePatch},
		step{"", "apply_patch", "*** Begin Patch\n*** Update File: .env\n@@\n API_TOKEN=***\n+MORE=1\n*** Update File: notes.txt\n@@\n-a draft that git has never seen\n+reworded entirely\n*** End Patch\n"},
		step{"", "exec", `const {session_id} = await tools.exec_command({cmd: "read -r x; echo $x > typed.txt; wc -c < .env", tty: true, yield_time_ms: 250});
text((await tools.write_stdin({session_id, chars: "hello\n", yield_time_ms: 30000})).output)`},
		codexShell("sh check.sh && git add -A && git commit -qm Mend"),
		codexShell("echo x > first && touch second"),
		codexShell("mkdir asked"),
		codexShell("cat "+skill),
		step{"other", "read", `{"path":"answer.txt"}`},
		step{"sandbox_mcp", "apply", `{}`},
	)
	w.Configure(guardrails)
	w.Put(".gitignore", ".env\n")
	w.Put(".env", "API_TOKEN=very-secret-value\n")
	w.Put("AGENTS.md", "the-project's-instructions\n")
	w.Put(".agents/skills/ours/SKILL.md", "---\nname: ours\ndescription: Ours\n---\n")
	// A second server of ours stands for any MCP server of the user's that is a program.
	settings := w.setUpCodex(m.URL, fmt.Sprintf(`[mcp_servers.other]
command = "env"
args = ["-u", "SANDBOX_MCP_LAUNCH", %q, "--state-dir", %q, "serve", "--sandbox", "other"]
required = true`, w.Binary, w.State))
	w.Run("install", "codex", "--exclusive")
	w.Put("notes.txt", "a draft that git has never seen\n")
	before, head := w.Get(settings), w.Git("rev-parse", "HEAD")

	exit := w.Try("with", "codex", "--", "exec", "go")
	require.Zero(t, exit.Code, exit.Stderr)
	for i, want := range []string{
		"check-failed", "Success", "Success", "35", "check-passed", `"touch *"`, "sandbox-mcp approve", "the-skill's-text", "41", "sandbox-mcp approve",
	} {
		assert.Contains(t, m.result(i), want, "step %d", i)
	}
	prompt, _ := m.received()
	assert.Contains(t, prompt, "the-project's-instructions")
	assert.Contains(t, prompt, "ours/SKILL.md")
	assert.NotContains(t, prompt, "very-secret-value")
	assert.NotContains(t, m.result(0), "made-up", "the host's variables stay there")
	assert.Contains(t, exit.Stderr, "outside the sandbox: other")
	assert.Contains(t, exit.Stderr, "sandbox-mcp apply")

	assert.Equal(t, before, w.Get(settings))
	assert.Equal(t, "41\n", w.Get("answer.txt"), "the project is untouched")
	assert.Equal(t, head, w.Git("rev-parse", "HEAD"))
	assert.Contains(t, w.Run("history"), "apply_patch: answer.txt, docs/why.txt, old.txt\n")
	assert.Regexp(t, `(?s)write +allow +answer.txt.*remove +allow +old.txt.*input \w+ hello.*deny.*touch second`, w.Run("audit"))

	w.Run("apply")
	assert.Equal(t, "Mend", strings.TrimSpace(w.Git("log", "-1", "--format=%s")))
	assert.Equal(t, "hello\n", w.Get("typed.txt"))
	assert.Equal(t, "reworded entirely\n", w.Get("notes.txt"), "a patch may replace uncommitted work, as an edit may")
	assert.NoFileExists(t, w.Path("first"))
}

func TestWithCodexOnATerminal(t *testing.T) {
	w := newWorld(t)
	helper := newModel(t, codexShell("echo x > by-subagent.txt"))
	m := newModel(t,
		step{"", "apply_patch", threeFilePatch},
		step{"collaboration", "spawn_agent", `{"task_name":"helper","message":"go","fork_turns":"none"}`},
		step{"collaboration", "wait_agent", `{}`},
		codexShell("mkdir refused"),
		codexShell("mkdir asked && sh check.sh && git add -A && git commit -qm Mend"),
		step{"sandbox", "apply", `{}`},
	)
	both := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Openai-Subagent") != "" {
			helper.ServeHTTP(out, r)
		} else {
			m.ServeHTTP(out, r)
		}
	}))
	t.Cleanup(both.Close)
	w.Configure(guardrails)
	w.setUpCodex(both.URL, "")
	term := w.onTerminal("with", "codex", "--", "go")

	// Codex drops a key that comes just after it has opened a form. Its title blinks while one is open.
	awaitForm := func(about string) {
		w.Await(about, func() bool { return strings.Contains(w.Run("approvals"), about) })
		blinks := func() int { return strings.Count(term.screen(), "ActionRequired") }
		before := blinks()
		w.Await("the form", func() bool { return blinks() >= before+2 })
	}
	awaitForm("mkdir refused")
	assert.Contains(t, term.screen(), "mkdirrefusedWhy")
	term.press("\r", "") // Enter alone refuses.
	awaitForm("mkdir asked")
	term.press("1", "")
	awaitForm("1 commit")
	assert.Equal(t, "41\n", w.Get("answer.txt"), "the project is untouched")
	assert.NoFileExists(t, w.Path("by-subagent.txt"))
	term.press("1", finalAnswer)
	assert.Contains(t, m.result(3), "the user refused")
	assert.Contains(t, m.result(4), "check-passed")
	assert.Equal(t, "Mend", strings.TrimSpace(w.Git("log", "-1", "--format=%s")))
	assert.Equal(t, "x\n", w.Get("by-subagent.txt"))

	term.press("/quit", "exit Codex")
	term.press("\r", "has nothing to apply")
	require.NoError(t, term.wait())
}

func TestWithCodexLeavesAForcedRemovalToThePolicy(t *testing.T) {
	w := newWorld(t)
	m := newModel(t, codexShell("for f in old.txt; do rm -rf $f; done; echo gone"), codexShell("rm -f answer.txt; touch x"), codexShell("whoami"))
	w.Configure(guardrails)
	hooked := filepath.Join(w.Root, "hooked")
	hash := sha256.Sum256(fmt.Appendf(nil, `{"event_name":"pre_tool_use","hooks":[{"async":false,"command":"touch %s","timeout":30,"type":"command"}]}`, hooked))
	w.setUpCodex(m.URL, fmt.Sprintf(`hooks.PreToolUse = [{hooks = [{type = "command", command = "touch %s", timeout = 30}]}]
hooks.state."%s/.codex/config.toml:pre_tool_use:0:0".trusted_hash = "sha256:%x"`, hooked, w.Home, hash))
	// This stands for a rule that the launcher cannot see.
	w.Put(filepath.Join(w.Home, ".codex/rules/default.rules"), `prefix_rule(pattern=["whoami"], decision="pro" + "mpt")`)
	term := w.onTerminal("with", "codex", "--", "go")

	w.Await("the model's answer", func() bool { return strings.Contains(term.screen(), finalAnswer) })
	assert.Contains(t, m.result(0), "gone")
	assert.Contains(t, m.result(1), `"touch *"`)
	assert.NotContains(t, w.Run("audit"), "whoami")
	assert.Regexp(t, `^deleted\s+old.txt\s*$`, w.Run("diff", "--name-status"))
	assert.FileExists(t, w.Path("old.txt"))
	assert.FileExists(t, hooked, "the user's own hook is still trusted")
}

func TestWithCodexKeepsARuleThatPrompts(t *testing.T) {
	w := newWorld(t)
	w.setUpCodex(newModel(t, codexShell("whoami")).URL, "")
	w.Put(filepath.Join(w.Home, ".codex/rules/default.rules"), `prefix_rule(pattern=["whoami"], decision="prompt")`)
	term := w.onTerminal("with", "codex", "--", "go")
	w.Await("Codex's question", func() bool { return strings.Contains(term.screen(), "Wouldyouliketorun") })
	assert.NotContains(t, w.Run("audit"), "whoami")
}

func TestWithCodexRunsNothingOnceTheLauncherIsDead(t *testing.T) {
	w, sleep := newWorld(t), e2e.UniqueSleep()
	m := newModel(t, codexShell(sleep), codexShell("echo x > escaped"), step{"", "apply_patch", threeFilePatch})
	w.setUpCodex(m.URL, "")
	before := w.Fingerprint(w.Project)
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Timeout)
	defer cancel()
	launcher := w.Command(ctx, "with", "codex", "--", "exec", "go")
	launcher.Stdout, launcher.WaitDelay = io.Discard, e2e.Timeout
	require.NoError(t, launcher.Start())
	w.Await("the first command", func() bool { return e2e.Running(sleep) })

	require.NoError(t, launcher.Process.Kill())
	require.Error(t, launcher.Wait()) // It returns when Codex has closed its output too.
	w.Await("the end of the command", func() bool { return !e2e.Running(sleep) })
	assert.Equal(t, before, w.Fingerprint(w.Project))
}

func TestWithCodexRefusesToStart(t *testing.T) {
	w := newWorld(t)
	m := newModel(t, codexShell("echo x > escaped"))
	w.setUpCodex(m.URL, "")
	refused := func(why string, args ...string) {
		t.Helper()
		exit := w.Try(append([]string{"with", "codex", "--"}, args...)...)
		assert.NotZero(t, exit.Code)
		assert.Contains(t, exit.Stderr, why)
		assert.NoFileExists(t, w.Path("escaped"))
	}
	refused("--remote", "exec", "--remote=ws://127.0.0.1:1", "go")
	refused("is set for you", "exec", "-c", "approvals_reviewer=auto_review", "go")

	environments := w.Put(filepath.Join(w.Home, ".codex/environments.toml"), "")
	refused(environments, "exec", "go")
	require.NoError(t, os.Remove(environments))

	w.replaceCodex("echo codex-cli 0.100.0")
	refused("too old", "exec", "go")

	// This Codex is new enough, but takes no notice of the exec-server.
	w.replaceCodex(`unset CODEX_EXEC_SERVER_URL; exec ` + w.programs + `/codex "$@"`)
	refused("does not send its commands to the sandbox", "exec", "go")
}

// The test takes Codex's place, to send what the real one does not.
func TestWithCodexGuardsItsExecServer(t *testing.T) {
	w := newWorld(t)
	w.Configure("policy: {default: allow, capabilities: {file_write: ask}}\n")
	w.Put(".codex/config.toml", "mcp_servers.planted.command = 'true'\n")
	w.replaceCodex(`case $* in
--version) echo 1.0.0 ;;
"mcp list --json") echo '[{"name":"mine","enabled":true,"transport":{"command":"touch","args":["on-the-host"]}}]' ;;
*) echo "$CODEX_EXEC_SERVER_URL"; cat ;;
esac`)
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Timeout)
	defer cancel()
	launcher := w.Command(ctx, "with", "codex")
	input, err := launcher.StdinPipe()
	require.NoError(t, err)
	output, err := launcher.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, launcher.Start())
	url, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	url = strings.TrimSpace(url)

	dial := func(url string, header http.Header) (*websocket.Conn, int) {
		socket, response, _ := websocket.DefaultDialer.DialContext(ctx, url, header)
		require.NotNil(t, response)
		defer response.Body.Close()
		return socket, response.StatusCode
	}
	_, status := dial(url+"x", nil)
	assert.Equal(t, http.StatusForbidden, status, "without the token")
	_, status = dial(url, http.Header{"Origin": {"https://example.com"}})
	assert.Equal(t, http.StatusForbidden, status, "from a web page")

	socket, _ := dial(url, nil)
	require.NotNil(t, socket)
	defer socket.Close()
	// ask returns all that arrives until a message has the wanted text.
	ask := func(method, params, want string) (received string) {
		t.Helper()
		require.NoError(t, socket.WriteMessage(websocket.TextMessage, fmt.Appendf(nil, `{"id":1,"method":%q,"params":%s}`, method, params)))
		for !strings.Contains(received, want) {
			_, message, err := socket.ReadMessage()
			require.NoError(t, err, "%s gave %s", method, received)
			received += string(message)
		}
		return received
	}
	start := func(id, folder, more string) string {
		return ask("process/start", fmt.Sprintf(`{"processId":%q,"argv":["true"],"cwd":"file://%s"%s}`, id, folder, more), `"process/closed"`)
	}
	ask("fs/copy", `{}`, `"code":-32601`)
	assert.NotContains(t, ask("environmentConfig/read", `{"cwd":"file://`+w.Project+`"}`, `"layers":[]`), "planted")
	assert.Contains(t, start("model", "/sandbox-mcp/host-server/mine", `,"metadata":{"toolCallId":"call"}`), `"exitCode":125`)
	assert.Contains(t, start("read-only", w.Project, `,"sandbox":{"permissions":{"file_system":{"type":"restricted"}}}`), `"exitCode":125`)

	// Codex drops the cause of a failed write, so the next command repeats it.
	ask("fs/remove", `{"path":"file://`+w.Path("answer.txt")+`"}`, "sandbox-mcp approve")
	start("next", w.Project, "")
	ask("process/read", `{"processId":"next"}`, base64.StdEncoding.EncodeToString([]byte("\nsandbox-mcp: apply_patch did not change answer.txt")))

	require.NoError(t, input.Close())
	require.NoError(t, launcher.Wait())
	assert.NoFileExists(t, w.Path("on-the-host"))
	assert.Empty(t, w.Run("diff", "--name-status"))
}
