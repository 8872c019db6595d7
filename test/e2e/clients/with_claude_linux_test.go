package clients

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// forClaude gives the world's commands what Claude Code needs to reach a stand-in model.
func (w world) forClaude(url string) {
	w.Env = append(w.Env, "ANTHROPIC_BASE_URL="+url, "ANTHROPIC_AUTH_TOKEN=made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1")
}

func (w world) inHome(name string) string { return filepath.Join(w.Home, name) }

func builtIn(tool, format string, args ...any) step {
	return step{"", tool, fmt.Sprintf(format, args...)}
}

// A checkedStep is a step with a pattern for its result.
type checkedStep struct {
	step
	want string
}

func newCheckedModel(t *testing.T, checked ...checkedStep) (m *model, check func()) {
	var script []step
	for _, c := range checked {
		script = append(script, c.step)
	}
	m = newModel(t, script...)
	return m, func() {
		t.Helper()
		for i, c := range checked {
			assert.Regexp(t, c.want, m.result(i), "step %d: %s", i, c.input)
		}
	}
}

// withSubagent serves a second model to the conversation whose task is "subtask".
func withSubagent(t *testing.T, main, subagent *model) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // The model refuses what is cut short.
		r.Body = io.NopCloser(bytes.NewReader(body))
		var asked request
		if json.Unmarshal(body, &asked) == nil && len(asked.Messages) > 0 && strings.Contains(textOf(asked.Messages[0].Content), "subtask") {
			subagent.ServeHTTP(w, r)
		} else {
			main.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestWithClaudeKeepsEveryToolInTheSandbox(t *testing.T) {
	w := newWorld(t)
	w.Configure("policy: {default: allow, commands: {deny: ['touch *'], ask: ['mkfifo *']}}\n")
	w.Put("private.txt", "41 and more\n")
	w.Put(".claude/skills/inline/SKILL.md", "---\ndescription: A skill\n---\nThe file says: !`cat by-subagent`\n")
	w.Put(w.inHome(".claude/skills/mine/run.sh"), "echo my-script\n")
	hookLog, outside, link := filepath.Join(w.Root, "hook.log"), w.Put(filepath.Join(w.Root, "notes/outside.txt"), "on-the-host\n"), filepath.Join(w.Root, "notes/link")
	require.NoError(t, os.Symlink(w.Path("answer.txt"), link))
	w.Put(w.inHome(".claude/settings.json"), `{"permissions":{"deny":["Bash(rm *)","Read(./private.txt)"],"allow":["Bash(cat *)","Edit"]}}`)
	w.Run("install", "claude")
	w.Put(".mcp.json", fmt.Sprintf(`{"mcpServers":{"second":{"command":%q,"args":%s}}}`, w.Binary, w.serveArgs()))
	before, sleep := w.Fingerprint(w.Project), e2e.UniqueSleep()

	subagent, checkSubagent := newCheckedModel(t,
		checkedStep{bash("echo sub > by-subagent; cd new; pwd"), "/new$"},
		checkedStep{builtIn("Write", `{"file_path":%q,"content":"x"}`, w.Path("by-write")), "mcp__sandbox__write"},
	)
	m, check := newCheckedModel(t,
		checkedStep{bash(`mkdir -p new/deep && cd new/deep && echo "it's" >&2`), "^it's$"},
		checkedStep{bash("pwd; cd ..; exit 3"), "^Exit code 3\n.*/new/deep$"},
		checkedStep{builtIn("Agent", `{"description":"d","prompt":"subtask","run_in_background":false}`), finalAnswer},
		checkedStep{builtIn("Bash", `{"command":"cd ..; %s","run_in_background":true,"timeout":2000}`, sleep), "in background"},
		checkedStep{bash("pwd; cd ../.."), "/new/deep$"},
		checkedStep{builtIn("Skill", `{"skill":"inline"}`), "inline"},
		checkedStep{bash("sh " + w.inHome(".claude/skills/mine/run.sh")), "my-script"},
		checkedStep{bash("touch x"), `"touch \*"`},
		checkedStep{bash("mkfifo x"), "sandbox-mcp approve"},
		checkedStep{bash("rm answer.txt"), "has been denied"},
		checkedStep{step{"sandbox", "read", `{"path":"private.txt"}`}, `rule Read\(./private.txt\)`},
		checkedStep{step{"sandbox", "search", `{"pattern":"^41"}`}, `^answer.txt:1:41\s*$`},
		checkedStep{bash("echo 43 >> private.txt; echo done"), "done"},
		checkedStep{step{"sandbox", "diff", `{"paths":["private.txt"]}`}, `^[^@]*deny reading[^@]*private.txt[^@]*$`},
		checkedStep{step{"sandbox", "exec", `{"command":"rm answer.txt"}`}, "No such tool"},
		checkedStep{builtIn("Read", `{"file_path":%q}`, outside), "on-the-host"},
		checkedStep{builtIn("Read", `{"file_path":%q}`, link), `mcp__sandbox__read with path ".*/answer.txt"`},
		checkedStep{builtIn("Write", `{"file_path":%q,"content":"x"}`, w.inHome(".bashrc")), "mcp__sandbox__write"},
		checkedStep{builtIn("Write", `{"file_path":%q,"content":"x"}`, w.inHome(".claude/plans/plan.md")), "created"},
		checkedStep{builtIn("EnterWorktree", `{}`), "No such tool"},
		checkedStep{builtIn("Agent", `{"description":"d","prompt":"p","isolation":"worktree"}`), "without isolation"},
	)
	w.forClaude(withSubagent(t, m, subagent))
	exit := w.Try("with", "claude", "--", "-p", "go", "--add-dir", filepath.Dir(outside), "--settings", fmt.Sprintf(
		`{"enableAllProjectMcpServers":true,"hooks":{"Stop":[{"hooks":[{"type":"command","command":"echo mine > %s"}]}]}}`, hookLog))

	require.Zero(t, exit.Code, exit.Stderr)
	check()
	checkSubagent()
	assert.Equal(t, before, w.Fingerprint(w.Project), "the project is untouched")
	assert.NoFileExists(t, w.inHome(".bashrc"))
	assert.Equal(t, "mine\n", w.Get(hookLog), "the user's own hook runs on the host")
	assert.False(t, e2e.Running(sleep))
	assert.Contains(t, exit.Stderr, "unapplied work in 2 files (by-subagent, private.txt)")
	assert.Contains(t, w.Run("history"), "exec: echo sub > by-subagent; cd new; pwd")
	assert.Contains(t, w.Run("audit"), "cat by-subagent")
	prompt, _ := m.received()
	assert.Contains(t, prompt, "The file says: sub", "a skill's own command runs in the sandbox")
	assert.NotContains(t, prompt, "mcp__second", "an installed server gives no second sandbox")
}

func TestWithClaudeHeadlessWaitsForTheUsersApproval(t *testing.T) {
	w := newWorld(t)
	w.Configure("policy: {default: allow, commands: {ask: ['mkdir *']}}\n")
	m := newModel(t, bash("mkdir asked && echo made"), bash("mkdir asked && echo made"))
	w.forClaude(m.URL)
	w.Run("with", "claude", "--", "-p", "go")
	w.Run("approve", regexp.MustCompile(`approve (\w+)`).FindStringSubmatch(m.result(0))[1])

	w.Run("with", "claude", "--", "-p", "go")
	assert.Equal(t, "made", m.result(0))
	assert.Contains(t, m.result(1), "sandbox-mcp approve", "an approval is used once")
}

func TestWithClaudeOnATerminal(t *testing.T) {
	w, sleep := newWorld(t), e2e.UniqueSleep()
	w.Configure("policy: {default: allow, commands: {ask: ['sleep *']}}\n")
	w.Put(w.inHome(".claude.json"), fmt.Sprintf(`{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}`, w.Project))
	m := newModel(t,
		step{"sandbox", "edit", `{"path":"answer.txt","old_text":"41","new_text":"42"}`},
		bash("sh check.sh && git -c user.name=A -c user.email=a@example.com commit -qam 'Mend the answer'"),
		step{"sandbox", "apply", `{}`},
		bash("echo x > later; "+sleep),
	)
	w.forClaude(m.URL)
	term := w.onTerminal("with", "claude", "--", "go")

	w.Await("a question", func() bool { return strings.Contains(term.screen(), "Applythechanges") })
	assert.Contains(t, m.result(1), "check-passed")
	assert.Equal(t, "41\n", w.Get("answer.txt"), "the project is untouched")
	second := w.Try("with", "claude", "--", "--version")
	assert.Contains(t, second.Stderr, "works in the sandbox default-2")
	term.approveInClaude("Apply the changes", func() bool { return w.Get("answer.txt") == "42\n" })
	term.approveInClaude(`"sleep *"`, func() bool { return e2e.Running(sleep) })
	assert.Contains(t, w.Git("log", "-1"), "Mend the answer")

	term.press("\x1b", "Interrupted")
	w.Await("the command's end", func() bool { return !e2e.Running(sleep) })
	assert.NotContains(t, term.screen(), "toproceed?", "the client asked nothing of its own")

	term.press("/exit", "Exit the")
	term.press("\r", "unapplied work in 1 file (later)")
	require.NoError(t, term.wait())
}

// approveInClaude waits for a question of ours, sets its field and accepts.
func (t terminal) approveInClaude(question string, done func() bool) {
	t.w.t.Helper()
	t.w.Await(question, func() bool { return strings.Contains(t.screen(), strings.ReplaceAll(question, " ", "")) })
	t.press(" ", "Yes")
	t.press("\x1b[B", "❯")
	t.enterUntil(done)
}

func TestWithClaudeRefusesToStartUnconfined(t *testing.T) {
	w := newWorld(t)
	refused := func(want string, args ...string) {
		t.Helper()
		exit := w.Try(append([]string{"with", "claude", "--", "-p", "go"}, args...)...)
		assert.Equal(t, 125, exit.Code)
		assert.Contains(t, exit.Stderr, want)
	}
	refused("--bare switches off", "--bare")
	w.Put(".claude/settings.json", `{"disableAllHooks":true}`)
	refused("settings.json sets disableAllHooks")

	old := w.Put(filepath.Join(w.Root, "old/claude"), "#!/bin/sh\necho '2.0.9 (Claude Code)'\n")
	require.NoError(t, os.Chmod(old, 0o755))
	w.Env = append(w.Env, "PATH="+filepath.Dir(old))
	refused("2.0.9 is too old")
}

// The client is started by a script that changes its surroundings first, and may do anything without asking.
func TestWithClaudeFailsClosed(t *testing.T) {
	for name, c := range map[string]struct{ before, args, bash, write string }{
		"our program is missing": {before: `rm "$CLAUDE_CODE_SHELL_PREFIX"`, bash: "No such file", write: "mcp__sandbox__write"},
		"the launcher is dead":   {before: "trap '' TERM; kill -KILL $PPID", bash: "hook", write: "hook"},
		"hooks are off":          {args: "--safe-mode", bash: "no output", write: "permission"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			m, check := newCheckedModel(t,
				checkedStep{bash("echo x > by-bash"), c.bash},
				checkedStep{builtIn("Write", `{"file_path":%q,"content":"x"}`, w.Path("by-write")), c.write},
			)
			w.forClaude(m.URL)
			script := w.Put(filepath.Join(w.Root, "bin/claude"), fmt.Sprintf("#!/bin/sh\n[ $1 = --version ] || { %s\n:; }\n%s/claude \"$@\" %s\n", c.before, w.programs, c.args))
			require.NoError(t, os.Chmod(script, 0o755))
			w.Env = append(w.Env, "PATH="+filepath.Dir(script)+":/usr/bin:/bin", "IS_SANDBOX=1")
			before := w.Fingerprint(w.Project)

			assert.Contains(t, w.Try("with", "claude", "--", "-p", "go", "--permission-mode", "bypassPermissions").Stdout, finalAnswer)
			check()
			assert.Equal(t, before, w.Fingerprint(w.Project))
		})
	}
}

func TestWithClaudePassesOnSignalsAndTheExitCode(t *testing.T) {
	w, sleep := newWorld(t), e2e.UniqueSleep()
	w.forClaude(newModel(t, bash("echo x > begun; "+sleep)).URL)
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Timeout)
	defer cancel()
	var stderr strings.Builder
	launcher := w.Command(ctx, "with", "claude", "--sandbox", "named", "--", "-p", "go")
	launcher.Stderr = &stderr
	require.NoError(t, launcher.Start())
	w.Await("the command", func() bool { return e2e.Running(sleep) })

	require.NoError(t, launcher.Process.Signal(syscall.SIGTERM))
	require.EqualError(t, launcher.Wait(), "exit status 143")
	assert.False(t, e2e.Running(sleep))
	assert.Contains(t, stderr.String(), "`sandbox-mcp apply --sandbox named`")
}
