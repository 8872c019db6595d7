package e2e_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const onBusybox = "provider: docker\nimage: localhost/busybox:test\n"

func onNativeAndDocker(t *testing.T, test func(t *testing.T, w *e2e.World, base string)) {
	t.Parallel()
	t.Run("native", func(t *testing.T) { test(t, world(t), e2e.OpenPolicy) })
	t.Run("docker", func(t *testing.T) {
		testenv.NeedEnv(t, "DOCKER_HOST")
		test(t, world(t), e2e.OpenPolicy+onBusybox)
	})
}

func TestASetUpThatNeverEndsCanBeEnded(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"stop", "rm", "a mended configuration"} {
		t.Run(way, func(t *testing.T) {
			w, sleep := world(t), e2e.UniqueSleep()
			w.Configure(e2e.OpenPolicy + "workspace: {setup: [" + sleep + "]}")
			c, answered := w.Serve(), make(chan e2e.Result, 1)
			go func() { answered <- c.Try("exec", args{"command": "true"}) }()
			w.Await("the set-up runs", func() bool { return e2e.Running(sleep) })
			if way == "a mended configuration" {
				w.Configure(e2e.OpenPolicy)
				c.Sh("true")
			} else {
				w.Run(way)
			}
			(<-answered).Refused(t, "unavailable", "call again")
			assert.False(t, e2e.Running(sleep))
		})
	}
}

func TestTheReadyHookCanUseTheCommandLine(t *testing.T) {
	w := world(t)
	// The second command makes a sandbox, whose own hook would make the next.
	hook := w.Put(w.Root+"/hook", fmt.Sprintf("s='%s --config %s/config.yaml'\n$s exec touch /tmp/ready\n$s create box-$$\n", w.Binary, w.Root))
	w.Configure(e2e.OpenPolicy + "hooks: {timeout: 100s, on_ready: [sh, " + hook + "]}")
	w.Run("exec", "test -e /tmp/ready")
	assert.Equal(t, 1, strings.Count(w.Run("ls"), "box-"))
}

func TestASandboxThatIsNoLongerOneshotKeepsItsWork(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy + "lifecycle: {policy: oneshot}")
	c := w.Serve()
	c.Call("write", args{"path": "work", "content": "kept"})
	w.Configure(e2e.OpenPolicy)
	c.Sh("true")
	assert.Equal(t, "kept", c.Sh("cat work"))
}

func TestReadOnlyFilesStaySoWhenTheHostReplacesThem(t *testing.T) {
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		w.Commit("start")
		w.Put("notify.sh", "true\n")
		w.Flags = []string{"--config", w.Put("mine.yaml", base+"workspace: {strategy: none}\nhooks: {on_destroy: [sh, notify.sh]}\n")}
		c := w.Serve()
		const writable = "for f in .git/config .git/hooks/x mine.yaml notify.sh *-mcp.yaml; do case $f in \\**) continue; esac; (: >> $f) && echo $f; done; true"
		assert.Empty(t, c.Exec(writable).Stdout)

		w.Git("config", "a.b", "1")
		w.Git("config", "a.b", "2")
		again := c.Exec(writable)
		assert.Empty(t, again.Stdout)
		assert.Contains(t, again.Text, "restarted")

		w.Put("sandbox-mcp.yaml", "policy: {default: allow}\n")
		assert.Empty(t, c.Exec(writable).Stdout)
		c.Sh("touch ~/login")
		require.NoError(t, os.Remove(w.Path("sandbox-mcp.yaml")))
		w.Run("stop")
		assert.Empty(t, c.Exec(writable).Stdout)
		c.Sh("test -e ~/login")
		assert.NotContains(t, c.Exec("touch other").Text, "sandbox was")
	})
}

func TestLimitsTooSmallForTheGuest(t *testing.T) {
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		testenv.NeedRoot(t)
		w.Binary = testenv.Binary(t) // With the race detector a guest needs more than the least memory.
		w.Configure(base)
		c, least := w.Serve(), map[string]string{}
		for key, small := range map[string]string{"pids": "12", "memory": "4MiB"} {
			w.Configure(base + "resources: {" + key + ": " + small + "}")
			refused := c.Try("exec", args{"command": "true"}).Refused(t, "invalid_argument", "resources."+key, "at least ")
			_, rest, _ := strings.Cut(refused.Text, "at least ")
			least[key], _, _ = strings.Cut(rest, ",")
		}
		w.Configure(base + fmt.Sprintf("resources: {pids: %s, memory: %s}", least["pids"], least["memory"]))
		assert.Equal(t, "a\n", c.Sh("echo a | tee a"))
		assert.Equal(t, "a\n", w.Run("exec", "cat a | cat"))
		assert.Contains(t, w.Run("info"), "pids "+least["pids"])

		w.Configure(base + "resources: {pids: 500}")
		assert.Contains(t, c.Exec("true").Text, "not in force yet")
		w.Run("stop")
		c.Sh("true")
		assert.Contains(t, w.Run("info"), "pids 500")
	})
}

func TestAContainerWithNoPIDForARelaySaysSo(t *testing.T) {
	testenv.NeedEnv(t, "DOCKER_HOST")
	w := world(t)
	w.Configure(e2e.OpenPolicy + onBusybox + "resources: {pids: 64}")
	w.Serve().Exec("while :; do sleep 600 & done")
	assert.Contains(t, w.Try("exec", "true").Stderr, "PID limit of 64")
	w.Run("stop")
	w.Run("exec", "true")
}

func TestASandboxStaysOnTheEngineThatWasFound(t *testing.T) {
	first, second := testenv.NeedEnv(t, "DOCKER_HOST"), testenv.NeedEnv(t, "SANDBOX_MCP_TEST_DOCKER")
	w := world(t)
	w.Configure(e2e.OpenPolicy + onBusybox)
	link := w.Root + "/engine.sock"
	require.NoError(t, os.Symlink(strings.TrimPrefix(first, "unix://"), link))
	on := func(host, command string) string {
		w.Env = append(w.Env, "DOCKER_HOST="+host)
		return w.Run("exec", command)
	}
	on("unix://"+link, "echo 1 | tee work > /tmp/outside")
	on(second, "echo 2 >> work")
	require.NoError(t, os.Remove(link))
	assert.Equal(t, "1\n2\n1\n", on(first, "cat work /tmp/outside"))
	removed := w.Try("rm", "--force")
	assert.Equal(t, e2e.Exit{Stdout: "Destroyed default.\n"}, removed)
	assert.NotContains(t, w.Run("ls"), "default")
}

func TestASandboxOnAnEngineThatIsGoneCanBeRemoved(t *testing.T) {
	host := testenv.NeedEnv(t, "DOCKER_HOST")
	w := world(t)
	link := w.Root + "/engine.sock"
	require.NoError(t, os.Symlink(strings.TrimPrefix(host, "unix://"), link))
	w.Configure(e2e.OpenPolicy + onBusybox + "pools: [{name: old, address: 'unix://" + link + "'}]")
	w.Run("exec", "touch work")
	require.NoError(t, os.Remove(link))
	assert.NotZero(t, w.Try("rm", "--force").Code, "the engine may only be down")
	w.Configure(e2e.OpenPolicy)
	assert.NotZero(t, w.Try("rm").Code)
	removed := w.Try("rm", "--force")
	assert.Zero(t, removed.Code)
	assert.Contains(t, removed.Stderr, "left there")
	w.Configure(e2e.OpenPolicy + onBusybox) // Its labels let the test's clean-up find it.
}

func TestCreateSaysWhenItBringsBackOldWork(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy + "lifecycle: {idle_timeout: 1s}")
	w.Run("exec", "touch work")
	w.Await("the idle sandbox is removed", func() bool {
		w.Run("gc")
		return strings.Contains(w.Run("info", "--json"), "no environment")
	})
	assert.Contains(t, w.Try("create", "default").Stderr, "rebuilt from its newest checkpoint")
}

func TestDestroyOnComplete(t *testing.T) {
	w := world(t)
	run := func(meanwhile func(*e2e.Client)) string {
		w.Configure(e2e.OpenPolicy + "lifecycle: {destroy_on_complete: true}")
		c := w.Serve()
		c.Sh("touch work")
		meanwhile(c)
		c.Process.Close()
		return w.Run("ls")
	}
	assert.NotContains(t, run(func(c *e2e.Client) { c.Call("sandbox", args{"action": "stop"}) }), "default")
	assert.Contains(t, run(func(*e2e.Client) { w.Configure(e2e.OpenPolicy) }), "default", "the setting was taken back")

	run(func(c *e2e.Client) {
		w.Run("exec", "true")
		c.Process.Signal(os.Kill)
	})
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "touch later")
	assert.Contains(t, w.Run("diff"), "later", "an earlier run's destroy does not fall on this one")
}
