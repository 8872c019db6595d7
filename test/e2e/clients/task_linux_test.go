package clients

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// haveNodeProject makes the project's check need a package from the user's registry, and returns the project's remote.
func (w world) haveNodeProject() (remote string) {
	testenv.NeedProgram(w.t, "npm")
	served := filepath.Join(w.Root, "registry")
	registry := testenv.Origin(w.t, http.FileServer(http.Dir(served))).URL
	w.Put(served+"/package/package.json", `{"name":"expected","version":"1.0.0"}`)
	w.Put(served+"/package/index.js", "module.exports = 42\n")
	require.NoError(w.t, exec.CommandContext(w.t.Context(), "tar", "czf", served+"/expected.tgz", "-C", served, "package").Run())
	w.Put(served+"/expected", fmt.Sprintf(
		`{"name":"expected","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"expected","version":"1.0.0","dist":{"tarball":"%s/expected.tgz"}}}}`, registry))
	w.Put(w.inHome(".npmrc"), "registry="+registry+"/\naudit=false\n")

	w.Put("package.json", `{"scripts":{"test":"node test.js"},"devDependencies":{"expected":"1.0.0"}}`)
	w.Put("test.js", `require("assert").equal(require("fs").readFileSync("answer.txt", "utf8"), require("expected")); console.log("check-passed")`)
	w.Put(".gitignore", "node_modules\n")
	w.Commit("Check with Node")
	w.Git("config", "user.name", "A User")
	w.Git("config", "user.email", "user@example.com")
	remote = filepath.Join(w.Root, "remote.git")
	w.Git("init", "-q", "--bare", remote)
	w.Git("remote", "add", "origin", remote)
	w.Git("push", "-qu", "origin", "HEAD")
	return remote
}

// With no configuration, the only questions are about the registry and the push, and both are in the client.
func TestFromInstallToPushWithTwoApprovals(t *testing.T) {
	lines := []string{"npm install", "echo notifier=$(npm config get update-notifier); npm test", "echo 42 > answer.txt && npm test", "git add -A && git commit -qm 'Mend the answer' && git push"}
	for _, client := range []string{"claude", "codex"} {
		t.Run(client, func(t *testing.T) {
			w := newWorld(t)
			var script []step
			for _, line := range lines {
				if client == "claude" {
					script = append(script, bash(line))
				} else {
					script = append(script, builtIn("exec_command", `{"cmd":%q,"yield_time_ms":30000}`, line))
				}
			}
			m := newModel(t, script...)
			w.forClaude(m.URL)
			w.Put(w.inHome(".claude.json"), fmt.Sprintf(`{"hasCompletedOnboarding":true,"projects":{%q:{"hasTrustDialogAccepted":true}}}`, w.Project))
			w.setUpCodex(m.URL, "")
			remote := w.haveNodeProject()
			before := w.Fingerprint(w.Project)
			term := w.onTerminal("with", client, "--", "go")

			answers := func() int { return strings.Count(w.Run("audit", "--kind", "approval"), "approved") }
			approve := func(command, shown string, fields int) {
				given := answers()
				term.awaitText(shown)
				if client == "claude" {
					term.press(" ", "Yes")
					for range fields {
						term.press("\x1b[B", "❯")
					}
				} else {
					term.awaitCodexForm(command)
					term.press("1", "")
				}
				term.enterUntil(func() bool { return answers() > given })
			}
			approve("npm install", "use your package registries", 2)
			approve("git push", "Adds: Mend the answer", 1)
			term.awaitText(finalAnswer)

			assert.Equal(t, 2, answers())
			assert.Contains(t, m.result(0), "added 1 package")
			assert.NotContains(t, m.result(0), "npm warn")
			assert.Regexp(t, "(?s)notifier=false.*AssertionError", m.result(1))
			assert.Contains(t, m.result(2), "check-passed")
			assert.Equal(t, "Mend the answer\n", w.Git("-C", remote, "log", "-1", "--all", "--topo-order", "--format=%s"))
			assert.Equal(t, before, w.Fingerprint(w.Project), "the project is untouched")

			w.Run("apply")
			assert.Equal(t, w.Git("-C", remote, "rev-parse", "--all"), w.Git("rev-parse", "HEAD"))
			assert.Equal(t, "42\n", w.Get("answer.txt"))
			assert.Empty(t, w.Git("status", "--porcelain"))
		})
	}
}

// enterUntil presses Enter until it has had its effect, since a client ignores one that comes very soon after its question.
func (t terminal) enterUntil(done func() bool) {
	t.w.t.Helper()
	t.w.Await("the answer's effect", func() bool {
		if done() {
			return true
		}
		_, err := t.keys.WriteString("\r")
		require.NoError(t.w.t, err)
		return false
	})
}
