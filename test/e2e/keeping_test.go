package e2e_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestTheHomeFolderOutlivesAContainerThatVanishes(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedEnv(t, "DOCKER_HOST")
	docker := testenv.NeedProgram(t, "docker")
	w := world(t)
	w.Configure(e2e.OpenPolicy + onBusybox)
	vanish := func(container string) {
		output, err := exec.CommandContext(t.Context(), docker, "rm", "-f", strings.TrimSpace(container)).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	const container = `sed -n 's|.*/containers/\([0-9a-f]*\)/hostname.*|\1|p' /proc/self/mountinfo`

	vanish(w.Run("exec", "echo one > ~/kept; touch ~/deleted; "+container))
	c := w.Serve()
	assert.Equal(t, "one\n", c.Sh("cat ~/kept"))

	id := c.Sh("echo two > ~/kept; rm ~/deleted; " + container)
	c.Process.Close()
	vanish(id)
	assert.Equal(t, "two\n", w.Run("exec", "cat ~/kept; test ! -e ~/deleted"))
}

func TestAWorktreeOutsideTheWorkspaceIsNamedAtOnce(t *testing.T) {
	testenv.Slow(t)
	w := repository(t)
	w.Configure(e2e.OpenPolicy)
	w.Git("worktree", "add", "-q", w.Root+"/users")
	c := w.Serve()
	assert.NotContains(t, c.Exec("git worktree add -q inner/side").Text, "git worktree outside")
	assert.Contains(t, c.Exec("to=/tmp/side; git worktree add -q -b other $to; touch $to/new").Text, "worktree outside the workspace (/tmp/side)")
	assert.NotContains(t, c.Exec("touch more").Text, "git worktree outside")
	assert.Contains(t, w.Run("status"), "git worktrees /tmp/side\n")
	c.Process.Close()
	w.Run("stop")
	assert.Contains(t, w.Run("status"), "git worktrees /tmp/side\n")
}

func TestAnUntrackedFileThatACommandReplacedIsAConflict(t *testing.T) {
	testenv.Slow(t)
	w := repository(t)
	w.Configure(e2e.OpenPolicy)
	w.Put("notes", "what the user thought of\n")
	w.Put("draft", "a first try\n")
	c := w.Serve()
	c.Call("write", args{"path": "draft", "content": "something else\n"})
	c.Sh("git clean -qf notes; echo other > notes")
	c.Try("apply", nil).Refused(t, "conflict", "1 conflict in notes", "name it in paths")
	assert.Equal(t, "what the user thought of\n", w.Get("notes"))
	c.Call("apply", args{"paths": []string{"notes"}})
	c.Call("apply", nil)
	assert.Equal(t, "other\nsomething else\n", w.Get("notes")+w.Get("draft"))
}

func TestTheErrorHookGetsNoSecretOfAFailedSetUp(t *testing.T) {
	w := world(t)
	putEnv(w)
	event, seed := w.Root+"/event", encoded("API_KEY=made-up-by-the-set-up-91c4\n")
	w.Configure(e2e.OpenPolicy + "workspace: {setup: ['echo " + seed + " | base64 -d > .env; cat .env apps/web/.env; false']}\n" +
		"hooks: {on_error: [sh, -c, 'cat >> " + event + "']}\n")
	assert.NotZero(t, w.Try("exec", "true").Code)
	assert.Contains(t, w.Get(event), "API_KEY=***")
	assert.NotContains(t, w.Get(event), "made-up")
}

func TestASecretsFileInTheProjectIsNotCopied(t *testing.T) {
	w := repository(t)
	w.Put("keys/deploy [1]", envKey)
	require.NoError(t, os.Symlink(w.Path("keys/deploy [1]"), w.Root+"/link"))
	w.Put("keys/public", "x")
	w.Configure(e2e.OpenPolicy + "workspace: {exclude: ['!keys/*'], secrets: {TOKEN: {file: " + w.Root + "/link}}}\n")
	assert.Equal(t, "public\n***\n", w.Run("exec", "ls keys; echo $TOKEN; echo mine > 'keys/deploy [1]'; touch new"))
	w.Run("apply")
	assert.Equal(t, envKey, w.Get("keys/deploy [1]"))
	assert.FileExists(t, w.Path("new"))
}

func TestALaterProcessMasksAReplacedEnvSecret(t *testing.T) {
	testenv.Slow(t)
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	putEnv(w)
	w.Run("exec", "cp apps/web/.env log")
	w.Run("snapshot", "old")
	w.Put("apps/web/.env", "API_KEY=another-made-up-key-52e7\n")
	w.Run("pull", "apps/web/.env")
	w.Run("fork", "copy")
	c := w.Serve("--sandbox", "copy")
	assert.NotContains(t, sumOf(c, "apps/web/.env"), encoded(envContent))
	assert.Equal(t, envShown, c.Sh("cat log"))
	assert.Equal(t, envShown, w.Serve().Call("read", args{"path": "log", "checkpoint": "old"}).Content)
	assertHidden(t, w.Serve().Call("diff", nil))
}

func TestAPersonIsToldOfApprovalsInTheirOwnWords(t *testing.T) {
	w := repository(t)
	w.Configure("policy: {commands: {ask: ['touch *'], deny: ['rmdir *']}}\n")
	side := w.Root + "/side"
	w.Git("worktree", "add", "-q", side)
	asked := w.Try("--project", side, "exec", "touch x").Stderr
	assert.Contains(t, asked, "needs your approval")
	assert.Contains(t, asked, "Run `sandbox-mcp approve ")
	assert.NotContains(t, asked+w.Try("exec", "rmdir x").Stderr, "the user")

	assert.Contains(t, w.Run("approvals"), "The checkout "+side+" has 1 approval waiting")
	assert.NotContains(t, w.Run("--project", side, "approvals"), "The checkout")
	assert.Equal(t, "Nothing waits for approval.\n", w.Run("--project", t.TempDir(), "approvals"))
}

func TestACommitKeepsTrackedFilesThatWereNotCopied(t *testing.T) {
	testenv.Slow(t)
	w := repository(t)
	w.Put("data/big", "x")
	w.Put("key", envKey)
	w.Git("add", "-A")
	w.Git("commit", "-qm", "More")
	w.Put("notes", "what the user thought of\n")
	w.Configure(e2e.OpenPolicy + "workspace: {exclude: [data/], secrets: {TOKEN: {file: " + w.Path("key") + "}}}\n")
	c := w.Serve()
	assert.Equal(t, "?? notes\n", c.Sh("git status --short"))
	c.Sh("touch new; git add new; git -c user.name=A -c user.email=a@example.com commit -qam New && cat > notes <<END\nother\nEND")
	c.Call("apply", nil)
	assert.Equal(t, "other\n", w.Get("notes"))
	assert.Contains(t, w.Git("log", "-1", "--format=%s"), "New")
	assert.Regexp(t, `^H data/big\nH key\s*$`, w.Git("ls-files", "-t", "data", "key"))
}
