package e2e_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
)

func TestARestorePastTheLimitLosesNothing(t *testing.T) {
	t.Parallel()
	const aside = ".sandbox-mcp-tmp-set-aside-*/"
	for name, growth := range map[string]struct{ command, named, check string }{
		"a large file":        {"mkdir out; truncate -s 1T out/big", "out", "test -s " + aside + "out/big"},
		"a tracked file":      {"truncate -s 1T work.txt", "work.txt", "test -s " + aside + "work.txt"},
		"many files":          {"mkdir src/gen; cd src/gen; seq 3000 | xargs touch", "src/gen", "test -e " + aside + "src/gen/3000"},
		"many at the top":     {"seq 3000 | xargs touch -d tomorrow", "paths", "test -n \"$(ls " + aside + ")\""},
		"deep folders":        {"mkdir -p $(printf 'd/%.0s' $(seq 600))", ": d.", "test -d " + aside + "d/d"},
		"only a little above": {"head -c 1048000 /dev/zero > big", "", "test ! -e " + aside},
	} {
		t.Run(name, func(t *testing.T) {
			w := repository(t)
			w.Configure("workspace: {max_size: 1MiB, max_files: 500}\n")
			c := w.Serve()
			c.Sh("echo work > work.txt; mkdir -p src; touch src/old")
			status := c.Sh("git status --short")
			assert.Contains(t, c.Exec("rm a.txt; echo small > src/small; "+growth.command).Text, "no longer checkpointed")
			c.Try("restore", args{"checkpoint": "mistyped"}).Refused(t, "not_found")
			c.Sh("test ! -e " + aside)

			restored := c.Call("restore", args{"checkpoint": "previous"})
			assert.Contains(t, restored.Text, growth.named)
			assert.Equal(t, status, c.Sh("git status --short; test ! -e src/small"))
			c.Sh(growth.check)

			c.Call("restore", args{"checkpoint": restored.Undo})
			assert.Equal(t, "small\nwork\n", c.Sh("test ! -e a.txt && cat src/small work.txt"), "what was moved is not taken for deleted")
		})
	}
}

func TestTheKeyChangesPastTheLimit(t *testing.T) {
	t.Parallel()
	const limit = "workspace: {max_size: 1MiB, %s}\n"
	overgrown := func(t *testing.T, before string) (*e2e.World, *e2e.Client) {
		t.Helper()
		w := repository(t)
		w.Configure(fmt.Sprintf(limit, before))
		c := w.Serve()
		c.Sh("echo work > work.txt")
		c.Sh("echo more >> work.txt; truncate -s 1T big")
		return w, c
	}
	t.Run("the old environment serves until it can be saved", func(t *testing.T) {
		w, c := overgrown(t, "")
		w.Configure(fmt.Sprintf(limit, "setup: ['touch /tmp/new']"))
		assert.Contains(t, c.Exec("test -e big").Text, "still has its old environment")
		restored := c.Call("restore", args{"checkpoint": "previous"})
		c.Sh("test -s .sandbox-mcp-tmp-set-aside-*/big")
		c.Call("restore", args{"checkpoint": restored.Undo})
		c.Call("sandbox", args{"action": "stop"})
		assert.Equal(t, "work\nmore\n", c.Sh("test -e /tmp/new && cat work.txt"))
	})
	t.Run("a project that moves", func(t *testing.T) {
		w, c := overgrown(t, "")
		c.Call("sandbox", args{"action": "stop"})
		onHost(t, w, "mv project moved")
		enter(w, "moved")
		w.Run("exec", "rm big")
		assert.Equal(t, w.Project+"\nwork\nmore\n", w.Run("exec", "pwd; cat work.txt"))
	})
	t.Run("a change of strategy leaves restore open", func(t *testing.T) {
		w, c := overgrown(t, "")
		w.Configure(e2e.OpenPolicy + fmt.Sprintf(limit, "strategy: none"))
		c.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "only restore works")
		w.Put("a.txt", "the user's\n")
		c.Call("restore", args{"checkpoint": "base"})
		assert.Contains(t, c.Exec("true").Text, "The strategy changed")
		assert.Equal(t, "the user's\n", w.Get("a.txt"))
	})
	t.Run("one that shows more serves only a restore", func(t *testing.T) {
		w, c := overgrown(t, "mounts: ["+t.TempDir()+"]")
		w.Configure(fmt.Sprintf(limit, ""))
		for range 2 {
			c.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "only restore works")
		}
		restored := c.Call("restore", args{"checkpoint": "previous"})
		assert.Contains(t, c.Exec("true").Text, "was rebuilt")
		c.Call("restore", args{"checkpoint": restored.Undo})
		assert.Equal(t, "work\nmore\n", c.Sh("cat work.txt"))
	})
}
