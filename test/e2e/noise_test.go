package e2e_test

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

const sharedHeading = "by this command or by others"

func ignoringBuilds(t *testing.T) *e2e.World {
	t.Helper()
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	w.Put(".gitignore", "deps/\nout/\n*.log\n.env\n")
	w.Put("a.txt", "one\n")
	w.Commit("first")
	return w
}

func TestAnIgnoredFolderIsOneLine(t *testing.T) {
	c := ignoringBuilds(t).Serve()
	installed := c.Exec("mkdir -p deps/x out; touch deps/x/{1..200} deps/y out/app z.log; echo two >> a.txt")
	assert.Contains(t, installed.Text, "204 files changed:\n  modified a.txt\n  added deps/ (201 ignored files)\n  added out/ (1 ignored file)\n  and 1 more\n")
	assert.Equal(t, 204, installed.ChangedCount)
	assert.Equal(t, "added", installed.Changes()["deps/x/1"], "programs still get the paths")
	assert.Contains(t, c.Exec("rm deps/y; touch deps/z; echo x > out/app").Text, "  modified out/app\n  modified deps/ (2 ignored files)\n")
	assert.Contains(t, c.Call("restore", args{"checkpoint": "base"}).Text, "  deleted deps/ (201 ignored files)\n")
}

func TestAModelSeesNoTerminalCodes(t *testing.T) {
	w := ignoringBuilds(t)
	w.Put(".env", "API_TOKEN=k8Jq2mVx91LpZr7w\n")
	c := w.Serve()
	printed := c.Exec(`printf '\033[32m1\033[0m passed\n'`)
	assert.Contains(t, printed.Text, "1 passed\n")
	assert.Equal(t, "\x1b[32m1\x1b[0m passed\n", printed.Stdout)

	server := c.Call("exec", args{"command": `printf 'port \033[1m80\033[0m\n'; cat`, "background": true}).Process
	assert.Contains(t, c.Call("process", args{"action": "wait", "process": server, "pattern": "port 80$"}).Text, "the pattern matched")
	assert.Contains(t, c.Call("process", args{"action": "output", "process": server, "pattern": "port 80"}).Text, "1: port 80\n")
	assert.Contains(t, c.Exec("grep --color=always Vx9 .env").Text, "API_TOKEN=***\n", "a secret that colours break up is still masked")
}

func TestALastingNoteIsGivenOnce(t *testing.T) {
	w := ignoringBuilds(t)
	c := w.Serve()
	c.Sh("mkdir deps; touch deps/x; echo two >> a.txt")
	assert.Contains(t, c.Call("apply", nil).Text, "git ignores them: deps.")
	assert.Empty(t, c.Call("apply", nil).Notices)
	assert.Contains(t, w.Serve().Call("apply", nil).Text, "git ignores them", "another client has not been told")
	assert.Contains(t, w.Try("apply").Stderr, "git ignores them")
	c.Sh("touch new.log own.txt")
	assert.Contains(t, c.Call("apply", args{"dry_run": true}).Text, "deps, new.log")

	isBehind := func() bool { return len(c.Exec("true").Notices) > 0 }
	w.Put("b.txt", "1\n")
	w.Await("the project's change is told", isBehind)
	w.Put("b.txt", "22\n")
	assert.False(t, isBehind())
	c.Call("pull", nil)
	w.Put("b.txt", "333\n")
	w.Await("it is news again after a pull", isBehind)

	for range 2 {
		assert.Contains(t, c.Call("write", args{"path": "/tmp/x", "content": ""}).Text, "no checkpoint holds it", "a call's own risk is told each time")
	}
}

func TestParallelCommandsDoNotClaimEachOthersChanges(t *testing.T) {
	for name, sameServer := range map[string]bool{"one server": true, "two servers": false} {
		t.Run(name, func(t *testing.T) {
			w := ignoringBuilds(t)
			first := w.Serve()
			second := first
			if !sameServer {
				second = w.Serve()
			}
			assert.NotContains(t, first.Exec("mkfifo /tmp/written /tmp/go; touch alone.txt").Text, sharedHeading)

			// No call may come between the two, so the test watches the first through a stream of its own.
			watcher := w.Command(t.Context(), "exec", "--", "cat /tmp/written; cat >/dev/null")
			stdin, err := watcher.StdinPipe()
			require.NoError(t, err)
			stdout, err := watcher.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, watcher.Start())
			done := make(chan e2e.Result, 1)
			go func() {
				defer close(done)
				// The pause sets the file's time clearly before the start of the second command.
				done <- first.Exec("touch slow.txt; sleep 0.05; echo > /tmp/written; cat /tmp/go")
			}()
			_, err = stdout.Read(make([]byte, 1))
			require.NoError(t, err)

			quick := second.Exec("touch quick.txt")
			assert.Equal(t, map[string]string{"quick.txt": "added"}, quick.Changes())
			assert.Contains(t, quick.Text, sharedHeading)
			assert.Contains(t, quick.Text, "Before this command began, others changed: slow.txt.")
			second.Sh("echo > /tmp/go")
			slow := <-done
			assert.Contains(t, slow.Changes(), "slow.txt", "its change is listed although another call's checkpoint took it")
			assert.Contains(t, slow.Text, sharedHeading)

			require.NoError(t, stdin.Close())
			require.NoError(t, watcher.Wait())
			assert.NotContains(t, first.Exec("touch again.txt").Text, sharedHeading)
		})
	}
}

func TestADaemonIsListedAndKilled(t *testing.T) {
	w := ignoringBuilds(t)
	c := w.Serve()
	// Nothing is left that ties it to its command: neither its parent, its session nor its inherited mark.
	c.Sh("(ulimit -Sx 5; setsid sleep 777 >/dev/null 2>&1 &)")
	var id string
	w.Await("it is listed", func() bool {
		found := regexp.MustCompile(`(?m)^(\S+) +running as a daemon, \S+: sleep 777$`).FindStringSubmatch(c.Call("process", args{"action": "list"}).Text)
		if found != nil {
			id = found[1]
		}
		return found != nil
	})
	assert.Regexp(t, id+` +daemon .*sleep 777`, w.Run("process"))
	assert.Contains(t, c.Exec("touch b.txt").Text, sharedHeading)
	c.Call("process", args{"action": "kill", "process": id})
	assert.NotContains(t, c.Exec("touch c.txt").Text, sharedHeading)
	assert.NotContains(t, c.Call("process", args{"action": "list"}).Text, "daemon")
}
