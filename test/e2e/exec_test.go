package e2e_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestExec(t *testing.T) {
	w := shortWorld(t)
	w.Put("sub/marker", "here\n")
	c := w.Serve()

	result := c.Exec(`printf 'a\n\n\r\nb'; printf oops >&2; exit 42`)
	assert.Equal(t, []any{42, "a\n\n\r\nb", "oops"}, []any{*result.ExitCode, result.Stdout, result.Stderr})
	assert.Equal(t, "a\n\n\r\nb\n[stderr]\noops\n[exit code 42]", result.Text)
	assert.Equal(t, new(143), c.Exec("kill $$").ExitCode)

	for _, cwd := range []string{"sub", w.Path("sub"), "/workspace/sub"} {
		result = c.Call("exec", args{"command": `cat marker -; echo "$WHO"`, "cwd": cwd, "env": args{"WHO": "a b"}, "stdin": "in\n"})
		assert.Equal(t, "here\nin\na b\n", result.Stdout)
	}
	assert.Equal(t, "ended\n", c.Sh("cat; echo ended"))
	assert.Equal(t, c.Sh("echo ~"), c.Call("exec", args{"command": "pwd", "cwd": "~"}).Stdout)
	assert.Equal(t, "true\n", c.Sh(`echo "$EDITOR"`), "nothing waits for an editor")
	c.Sh("cd sub; export LEFT=over")
	assert.Equal(t, w.Project+"\n", c.Sh(`echo "$PWD$LEFT"`))
	assert.Equal(t, "ok\n", c.Sh("sleep 600 & echo ok"), "a child that holds the output holds no call")
	assert.Equal(t, "320000\n", c.Sh("wc -c <<'EOF'\n"+strings.Repeat("0123456789abcde\n", 20_000)+"EOF"))
	assert.Equal(t, "a\uFFFDb", c.Sh(`printf 'a\377b'`))
}

func TestTimeoutEndsEveryDescendant(t *testing.T) {
	w := world(t)
	child, detached := e2e.UniqueSleep(), e2e.UniqueSleep()
	c, command := w.Serve(), fmt.Sprintf("printf partial; (setsid %s &); %s & touch started; wait", detached, child)
	var result e2e.Result
	// On a busy machine the time can run out before there is anything to end.
	for seconds := 0.5; result.Changes()["started"] == ""; seconds *= 2 {
		result = c.Call("exec", args{"command": command, "timeout_seconds": seconds})
		require.True(t, result.TimedOut, result.Text)
	}
	assert.Equal(t, "partial", result.Stdout)
	assert.Contains(t, result.Text, "timed out")
	w.Await("they end", func() bool { return !e2e.Running(child) && !e2e.Running(detached) })
}

func TestLongOutput(t *testing.T) {
	c := world(t).Serve()
	result := c.Exec("echo FIRST; seq 100000; echo FAIL: needle; seq 100000; echo LAST; seq 100000 >&2; touch $(seq -f %0200g 60)")
	assert.True(t, result.Truncated)
	for _, want := range []string{"FIRST", "LAST", result.Process, "60 files changed"} {
		assert.Contains(t, result.Text, want)
	}
	assert.NotContains(t, result.Text, "needle")
	assert.NotContains(t, result.Text, "cut to fit")

	found := c.Call("process", args{"action": "output", "process": result.Process, "pattern": "FAIL"})
	assert.Equal(t, "FAIL: needle\n", found.Stdout)
	assert.Contains(t, found.Text, "100002: FAIL: needle")
	page := c.Call("process", args{"action": "output", "process": result.Process, "offset": 100001, "limit": 2})
	assert.Equal(t, "100000\nFAIL: needle\n", page.Stdout)
	assert.Equal(t, 100003, page.NextOffset)
	assert.NotContains(t, c.Call("process", args{"action": "output", "process": result.Process, "pattern": "."}).Text, "cut to fit")

	assert.NotContains(t, c.Sh("yes 語 | head -n 50000 | tr -d '\n'"), "\uFFFD")
}

func TestProcesses(t *testing.T) {
	w := world(t)
	c := w.Serve()
	started := c.Call("exec", args{"command": "echo early; until [ -e /tmp/go ]; do sleep 0.02; done; touch late; exit 3", "wait_seconds": 0})
	require.True(t, started.Running)
	assert.Nil(t, started.ExitCode)
	assert.True(t, c.Call("process", args{"action": "wait", "process": started.Process, "pattern": "early"}).Running)
	assert.Contains(t, c.Call("process", args{"action": "list"}).Text, started.Process+"  running")
	c.Call("process", args{"action": "kill", "process": started.Process})

	reader := c.Call("exec", args{"command": `read -r word; echo "got $word"; cat > rest`, "background": true}).Process
	c.Call("process", args{"action": "input", "process": reader, "input": "hello\nmore"})
	c.Call("process", args{"action": "input", "process": reader, "close_stdin": true})
	ended := c.Call("process", args{"action": "wait", "process": reader})
	assert.Equal(t, new(0), ended.ExitCode)
	assert.Contains(t, c.Call("process", args{"action": "output", "process": reader}).Stdout, "got hello")
	assert.Equal(t, "more", c.Call("read", args{"path": "rest", "checkpoint": c.Call("history", nil).Checkpoints[0].ID}).Content)

	assert.Contains(t, c.Call("exec", args{"command": "test -t 0 && test -t 1 && echo terminal", "tty": true}).Stdout, "terminal")

	sleep := e2e.UniqueSleep()
	sleeper := c.Call("exec", args{"command": sleep + "; true", "background": true}).Process
	w.Await("it starts", func() bool { return e2e.Running(sleep) })
	assert.Contains(t, w.Serve().Call("process", args{"action": "kill", "process": sleeper}).Text, "killed")
	w.Await("another server ends it", func() bool { return !e2e.Running(sleep) })
}

func TestCommandLineSharesTheSandbox(t *testing.T) {
	w := world(t)
	c := w.Serve()
	c.Call("write", args{"path": "a.txt", "content": "from the agent\n"})
	assert.Equal(t, e2e.Exit{Code: 7, Stdout: "from the agent\n"}, w.Try("exec", "--", "cat a.txt; echo mine > b.txt; exit 7"))
	assert.Equal(t, "a b;c\n", w.Run("exec", "--", "echo", "a b;c"))
	assert.Equal(t, "mine\n", c.Sh("cat b.txt"))
	assert.Contains(t, w.Run("--json", "exec", "--", "echo kept"), `"kept\n"`)

	shell := w.Command(t.Context(), "shell")
	shell.Stdin = strings.NewReader("cat b.txt")
	output, err := shell.Output()
	require.NoError(t, err)
	assert.Equal(t, "mine\n", string(output))
}
