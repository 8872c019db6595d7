package e2e_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

const (
	envKey     = "4f9a1c7e2b-made-up-8d3e6a0b5c"
	envContent = "PORT=3000\r\nAPI_KEY=" + envKey + "\r\nDATABASE_URL=postgres://app:a3000b@db/app\r\n"
	envShown   = "PORT=3000\r\nAPI_KEY=***\r\nDATABASE_URL=postgres://app:***@db/app\r\n"
)

func putEnv(w *e2e.World) {
	w.Put(".gitignore", ".env*\n!.env.example\n")
	w.Put(".env.example", "API_KEY=sample4docs\n")
	w.Commit("Ignore the settings")
	w.Put("apps/web/.env", envContent)
}

// assertHidden looks for any eight characters of envKey in all of a result.
func assertHidden(t *testing.T, result e2e.Result) {
	t.Helper()
	whole, err := json.Marshal(result.Raw)
	require.NoError(t, err)
	for i := 0; i+8 <= len(envKey); i++ {
		require.NotContains(t, string(whole), envKey[i:i+8])
	}
}

// sumOf tells what a file of the sandbox really holds.
func sumOf(c *e2e.Client, path string) string { return c.Sh("base64 < " + path + " | tr -d '\\n'") }

func encoded(content string) string { return base64.StdEncoding.EncodeToString([]byte(content)) }

func TestTheSecretsOfAnEnvFileAreInNoResult(t *testing.T) {
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		w.Configure(base)
		putEnv(w)
		assert.Equal(t, envShown, w.Run("exec", "--", "cat apps/web/.env"))
		c := w.Serve()
		assert.Equal(t, envShown, c.Call("read", args{"path": "apps/web/.env"}).Content)
		assert.Equal(t, encoded(envContent), sumOf(c, "apps/web/.env"))
		assert.Equal(t, "API_KEY=sample4docs\n", c.Sh("cat .env.example"))

		c.Sh(`key=$(sed -n 's/API_KEY=//p' apps/web/.env | tr -d '\r'); echo "$key" > copy; : > "name-$key"
			printf 'start%0380d%s\n' 0 "$key" > found; printf '%023985d%s\n' 0 "$key" > long`)
		for _, result := range []e2e.Result{
			c.Call("search", args{"pattern": "^start|KEY", "path": "."}), c.Call("search", args{"pattern": "KEY", "path": "apps/web/.env"}),
			c.Call("read", args{"path": "long"}), c.Call("read", args{"path": "."}), c.Call("read", args{"path": "apps/web/.env", "checkpoint": "base"}),
			c.Exec("cat long long copy"), c.Try("read", args{"path": envKey}), c.Exec("echo " + envKey + " > typed"), c.Call("history", nil),
		} {
			assertHidden(t, result)
		}
		assert.Equal(t, encoded("**********"), c.Call("read", args{"path": "copy", "encoding": "base64", "offset": 5, "limit": 10}).Content)

		patch := c.Call("diff", args{"paths": []string{"copy"}})
		assert.Contains(t, patch.Patch, "+***\n")
		assert.Contains(t, patch.Text, "do not apply it as text")
		assert.Contains(t, w.Run("diff", "copy"), "+"+envKey+"\n")
	})
}

func TestEnvFilesAreFollowedAsTheyChange(t *testing.T) {
	w := repository(t)
	putEnv(w)
	c := w.Serve()
	c.Sh("true")
	w.Put("apps/web/.env", "API_KEY=changed-by-the-user-1\n")
	w.Put("apps/new/.env.local", "TOKEN=added-by-the-user-2\n")
	assert.Equal(t, "TOKEN=***\nAPI_KEY=***\n", c.Sh("cat apps/*/.env*"))
	assert.Equal(t, "SECRET=***\n", c.Sh(`mkdir deep; echo "SECRET=$(echo made-by | tr a-z b-za)-3" | tee deep/.env`))

	long := c.Exec(`key=$(echo lzcd-to-ax-z-bnlllzmc | tr a-y b-z)-4; echo KEY=$key > .env; for i in $(seq 2000); do printf $key; done`)
	assert.True(t, long.Truncated)
	assert.NotRegexp(t, `made|up-by|commm`, long.Stdout)

	// Another server has never seen the first value in a file.
	c = w.Serve()
	history := c.Call("history", nil).Checkpoints
	first := history[len(history)-1].ID
	assertHidden(t, c.Call("read", args{"path": "apps/web/.env", "checkpoint": first}))
	assertHidden(t, c.Call("diff", args{"from": first, "paths": []string{"apps/web/.env"}}))
	assert.Equal(t, "API_KEY=***\nSECRET=***\n", c.Sh("rm .gitignore; cat apps/web/.env deep/.env"))

	w.Configure(e2e.OpenPolicy + "workspace: {show_env_secrets: true}\n")
	assert.Equal(t, "API_KEY=changed-by-the-user-1\n", c.Sh("cat apps/web/.env"))
}

func TestAProjectCannotSwitchMaskingOff(t *testing.T) {
	w := world(t)
	w.Put("sandbox-mcp.yaml", "workspace: {show_env_secrets: true}\n")
	w.Serve().Try("exec", args{"command": "true"}).Refused(t, "denied", "show_env_secrets", "trust")
}

func TestMaskedTextNeverReplacesASecret(t *testing.T) {
	w := repository(t)
	putEnv(w)
	c, path := w.Serve(), "apps/web/.env"
	holds := func(replacements ...string) {
		t.Helper()
		assert.Equal(t, encoded(strings.NewReplacer(replacements...).Replace(envContent)), sumOf(c, path))
	}
	c.Call("write", args{"path": path, "content": strings.Replace(envShown, "3000", "4000", 1)})
	holds("=3000", "=4000")
	c.Call("write", args{"path": path, "encoding": "base64", "content": c.Call("read", args{"path": path, "encoding": "base64"}).Content})
	c.Call("edit", args{"path": path, "old_text": "4000\nAPI_KEY=***", "new_text": "3000\nOUR_KEY=***"})
	holds("API_", "OUR_")
	assert.Equal(t, 1, c.Call("edit", args{"path": path, "old_text": "3000", "new_text": "5000", "replace_all": true}).Replacements)
	c.Try("write", args{"path": path, "content": "OTHER=***\n"}).Refused(t, "conflict", "nothing was written")
	holds("API_", "OUR_", "=3000", "=5000")

	assert.Contains(t, c.Call("exec", args{"command": "cat > " + path, "stdin": envShown}).Text, "put back")
	holds()
	c.Call("edit", args{"path": path, "old_text": "API_KEY=***", "new_text": "API_KEY=new-on-purpose-1"})
	holds(envKey, "new-on-purpose-1")
}

func TestAnAgentCannotHideACommandFromItsApproval(t *testing.T) {
	w := repository(t)
	putEnv(w)
	w.Configure("policy: {default: allow, commands: {ask: ['touch *']}}\n")
	c := w.Serve()
	c.Sh("echo 'SECRET=\"touch file-1\"' > .env")
	c.Try("exec", args{"command": "touch file-1"}).Refused(t, "approval_required")
	assert.Contains(t, w.Run("approvals"), "touch file-1")
}

func TestAMountShowsNothingPrivate(t *testing.T) {
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		key := w.Put(w.Root+"/data/key", "made-up-key")
		base += fmt.Sprintf("workspace: {mounts: [%s]}\n", w.Root)
		w.Configure(base)
		c := w.Serve()
		size := "cat " + key + " 2>/dev/null | wc -c"
		assert.Equal(t, "11\n", c.Sh(size+"; ls -A "+w.State+"; cat "+w.Root+"/config.yaml 2>/dev/null; true"))

		w.Configure(base + "bridge: {tools: {t: {command: ['true'], env: {K: {file: " + key + "}}}}}\n")
		assert.Equal(t, "0\n", c.Sh(size))
		require.NoError(t, os.Rename(w.Put(key+".new", "another-key"), key))
		assert.Equal(t, "0\n", c.Sh(size))
		c.Call("sandbox", args{"action": "create", "name": "second"})
		assert.Equal(t, "0\n", c.Call("exec", args{"command": size, "sandbox": "second"}).Stdout)
	})
}

func TestAChangeToTheUsersGitSettingsHoldsAtOnce(t *testing.T) {
	w := repository(t)
	c := w.Serve()
	c.Sh("echo x > notes.local; mkdir checks; echo x > checks/pre-commit")
	w.Git("config", "--global", "core.excludesFile", w.Put(w.Root+"/ignore", "*.local\n"))
	w.Git("config", "--global", "user.name", "Another Name")
	assert.Equal(t, map[string]string{"checks/pre-commit": "added"}, c.Call("diff", nil).Changes())
	assert.Equal(t, "Another Name\n?? checks/\n", c.Sh("git config --global user.name; git status --short"))
	w.Git("config", "--global", "core.hooksPath", "checks")
	c.Try("apply", nil).Refused(t, "approval_required", "checks/pre-commit")
}

func TestIgnoredFilesStayIgnoredWithADamagedIndex(t *testing.T) {
	w := repository(t)
	putEnv(w)
	c := w.Serve()
	c.Sh("echo damaged > .git/index; echo MORE=1 >> apps/web/.env; echo x > new")
	w.Put(".git/index", "damaged too")
	assert.Equal(t, map[string]string{"new": "added"}, c.Call("diff", nil).Changes())
	c.Call("apply", nil)
	assert.Equal(t, envContent, w.Get("apps/web/.env"))
}
