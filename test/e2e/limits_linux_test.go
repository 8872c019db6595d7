package e2e_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// serveCapped starts a server that the kernel ends, as it does its guests, at 512 MiB of memory or 20
// seconds of processor time. Unlike a clock, that holds on a busy machine.
func serveCapped(t *testing.T, w *e2e.World) *e2e.Client {
	t.Helper()
	w.Binary = testenv.Binary(t) // The race detector alone needs more.
	c := w.Serve()
	for resource, most := range map[int]uint64{unix.RLIMIT_DATA: 512 << 20, unix.RLIMIT_CPU: 20} {
		require.NoError(t, unix.Prlimit(c.Process.Cmd.Process.Pid, resource, &unix.Rlimit{Cur: most, Max: most}, nil))
	}
	return c
}

func stillAnswers(t *testing.T, c *e2e.Client) {
	t.Helper()
	assert.Equal(t, "alive\n", c.Sh("echo alive"))
}

func TestLimitsOfARequest(t *testing.T) {
	c := serveCapped(t, world(t))
	c.Try("write", args{"path": "a", "content": strings.Repeat("x", 17<<20)}).Refused(t, "limit_exceeded", "16 MiB")
	c.Try("exec", args{"command": "echo " + strings.Repeat("x", 1<<20)}).Refused(t, "limit_exceeded", "1 MiB")
	for open, end := range map[string]string{"$(": ")", "( ": " )", "{ ": "; }", "${a:-": "}", "if a; then ": "; fi"} {
		c.Try("exec", args{"command": strings.Repeat(open, 50_000) + "true" + strings.Repeat(end, 50_000)}).Refused(t, "limit_exceeded", "64")
	}
	assert.Empty(t, c.Sh("ls"))
}

func TestLimitsOfAConfiguration(t *testing.T) {
	w := world(t)
	w.Configure("")
	laughs := "workspace:\n  setup: &a0 [aaaaaaaaaaaaaaaa]\n  exclude:\n"
	for n := range 40 {
		laughs += fmt.Sprintf("  - &a%d [*a%d, *a%[2]d]\n", n+1, n)
	}
	for _, text := range []string{"#" + strings.Repeat("x", 1<<20), laughs} {
		w.Configure(text)
		c := serveCapped(t, w)
		c.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "MiB")
		w.Configure("")
		stillAnswers(t, c)
	}
}

func TestLimitsOfAProject(t *testing.T) {
	w := world(t)
	for _, w.Dir = range []string{"/", w.Home} {
		serveCapped(t, w).Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "--project")
	}
	w.Dir = w.Project
	sparse := w.Put("images/disk", "")
	require.NoError(t, os.Truncate(sparse, 21<<30))
	c := serveCapped(t, w)
	c.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "20 GiB", "images/")
	require.NoError(t, os.Remove(sparse))
	stillAnswers(t, c)
}

func TestAWorkspaceThatOutgrowsALimit(t *testing.T) {
	t.Parallel()
	for name, growth := range map[string]struct{ command, limit string }{
		"a huge sparse file": {"truncate -s 1T grown/disk", "20 GiB"},
		"many small files":   {"cd grown; seq 6000 | xargs touch", "5000 files"},
		"very deep folders":  {"cd grown; for n in 1 2 3; do d=$(printf 'd/%.0s' $(seq 1000)); mkdir -p $d; cd $d; done", "512 deep"},
	} {
		t.Run(name, func(t *testing.T) {
			w := world(t)
			w.Configure(e2e.OpenPolicy + "workspace: {max_files: 5000}\n")
			c := serveCapped(t, w)
			assert.Contains(t, c.Exec("mkdir grown; "+growth.command).Text, "no longer checkpointed")
			for _, tool := range []string{"snapshot", "diff", "apply"} {
				c.Try(tool, nil).Refused(t, "limit_exceeded", growth.limit, "grown")
			}
			c.Call("search", args{"pattern": "anything"})
			stillAnswers(t, c)
			w.Run("ls")
			assert.NotEmpty(t, c.Exec("rm -r grown; touch a").Checkpoint)
		})
	}
}

func TestAwkwardFilesWithinTheLimitsAreRestored(t *testing.T) {
	c := serveCapped(t, world(t))
	const measure = "find . -type f | wc -l; find . -type d | wc -l; stat -c %s sparse; tail -c 4 sparse"
	saved := c.Exec("truncate -s 100M sparse; echo end >> sparse; mkdir -p many $(printf 'd/%.0s' $(seq 300)); cd many; seq 1000 | xargs touch").Checkpoint
	before := c.Sh(measure)
	c.Sh("rm -r *")
	c.Call("restore", args{"checkpoint": saved})
	assert.Equal(t, before, c.Sh(measure))
	assert.Equal(t, "1\n", c.Sh("du -m sparse | cut -f 1"))
}

func TestEndlessOutput(t *testing.T) {
	t.Parallel()
	for name, command := range map[string]string{"lines": "yes 'a line of output'", "one line": "tr '\\0' x < /dev/zero"} {
		t.Run(name, func(t *testing.T) {
			w := world(t)
			c := serveCapped(t, w)
			flood := c.Exec("echo START; " + command + " | head -c 80000000; echo END")
			assert.True(t, flood.Truncated && strings.HasPrefix(flood.Stdout, "START") && strings.HasSuffix(flood.Stdout, "END\n"))
			c.Call("process", args{"action": "output", "process": flood.Process, "pattern": "END"})

			endless := c.Call("exec", args{"command": command, "background": true})
			stillAnswers(t, c)
			assert.False(t, c.Call("process", args{"action": "kill", "process": endless.Process}).Running)
		})
	}
}

func TestRunawayProcesses(t *testing.T) {
	w := world(t)
	testenv.NeedRoot(t)
	w.Configure("resources: {pids: 64}\n")
	c := serveCapped(t, w)
	// Bash gives up forking after 15 seconds, or at a signal, and its exit would free a PID.
	runaway := c.Call("exec", args{"command": "trap 'exec sleep 200' EXIT; for n in $(seq 200); do sleep 200 & done; wait", "background": true})
	full := c.Call("process", args{"action": "wait", "process": runaway.Process, "pattern": "fork"})
	assert.Contains(t, full.Text, "PID limit of 64")
	c.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded")
	assert.NotEmpty(t, c.Call("write", args{"path": "a", "content": "saved"}).Checkpoint)
	c.Call("process", args{"action": "kill", "process": runaway.Process})
	w.Await("room for a process", func() bool { return !c.Try("exec", args{"command": "true"}).Failed })
}

func TestOldLongOutputMakesRoom(t *testing.T) {
	c := world(t).Serve()
	short := c.Call("exec", args{"command": "echo short", "background": true}).Process
	var long []string
	for range 14 {
		long = append(long, c.Exec("seq 50000; seq 50000 >&2").Process)
	}
	c.Try("process", args{"action": "output", "process": long[0]}).Refused(t, "not_found")
	c.Call("process", args{"action": "output", "process": long[len(long)-1]})
	c.Call("process", args{"action": "output", "process": short})
}
