package team

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const openPolicy = "policy: {default: allow}\n"

func TestATenantsSandboxesAreCountedAcrossReplicas(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		d.configure("tenants: {max_sandboxes: 2}\n")
		token, replicas := d.token("ann"), []*replica{d.replica(Options{}), d.replica(Options{})}
		var made sync.Map
		var all sync.WaitGroup
		for n := range 6 {
			c, name := replicas[n%2].as(token), fmt.Sprint("box", n)
			all.Go(func() {
				if r := c.Try("sandbox", e2e.Args{"action": "create", "name": name}); r.Code == "" {
					made.Store(name, true)
				}
			})
		}
		all.Wait()
		var names []string
		for name := range made.Range {
			names = append(names, name.(string))
		}
		require.Len(t, names, 2)

		ann := connect(token, e2e.ClientOptions{}, replicas...)
		ann.Try("exec", e2e.Args{"command": "true"}).Refused(t, "limit_exceeded", "tenants.max_sandboxes", names[0], names[1])
		ann.Try("sandbox", e2e.Args{"action": "fork", "sandbox": names[0]}).Refused(t, "limit_exceeded")
		assert.Equal(t, "hi\n", replicas[0].as(d.token("bob")).Sh("echo hi"))

		// The remedy needs nobody's approval.
		ann.Call("write", e2e.Args{"sandbox": names[0], "path": "work.txt", "content": "my work\n"})
		assert.Contains(t, ann.Call("diff", e2e.Args{"sandbox": names[0]}).Text, "+my work")
		ann.Call("restore", e2e.Args{"sandbox": names[0], "checkpoint": "base"})
		ann.Call("sandbox", e2e.Args{"action": "destroy", "sandbox": names[0]})
		assert.Equal(t, "hi\n", ann.Sh("echo hi"))
	})
}

func TestAnEvictedSandboxComesBackAboveTheLimit(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann := d.replica(Options{}).as(d.token("ann"))
	ann.Call("write", e2e.Args{"path": "work.txt", "content": "my work\n"})
	ann.Call("sandbox", e2e.Args{"action": "create", "name": "second"})
	d.configure("tenants: {max_sandboxes: 1}\nworkspace: {root: /elsewhere}\n") // This rebuilds it.
	assert.Equal(t, "my work\n", ann.Sh("cat /elsewhere/work.txt"))
}

// checkDiskLimit needs resources.disk to be 8MiB.
func checkDiskLimit(t *testing.T, c *e2e.Client, folders ...string) {
	t.Helper()
	c.Call("write", e2e.Args{"path": "work.txt", "content": "my work\n"})
	for _, folder := range folders {
		// This ends by itself, so that a limit which does not hold cannot fill the machine's disk.
		filled := c.Exec("for n in $(seq 200); do head -c 1000000 /dev/zero >> " + folder + "/fill || exit 7; sleep 0.01; done")
		require.Contains(t, filled.Text, "past its disk limit", folder)
		require.Equal(t, new(7), filled.ExitCode, folder)

		c.Try("write", e2e.Args{"path": "more.txt", "content": "more"}).Refused(t, "limit_exceeded", "resources.disk", "rm")
		c.Try("edit", e2e.Args{"path": "work.txt", "old_text": "my", "new_text": "all my"}).Refused(t, "limit_exceeded")
		assert.Equal(t, "0\n", c.Exec("ulimit -f unlimited; (echo more > /tmp/more); wc -c < /tmp/more").Stdout, "a new command cannot write either")
		assert.Contains(t, c.Call("diff", e2e.Args{"paths": []string{"work.txt"}}).Text, "+my work")
		assert.Equal(t, "my work\n", c.Exec("cat work.txt").Stdout)

		c.Exec("rm " + folder + "/fill")
		assert.NotContains(t, c.Exec("echo more > /tmp/more").Text, "disk limit")
		c.Call("write", e2e.Args{"path": "more.txt", "content": "more"})
	}
	// The call fails, and BusyBox then writes the file block by block.
	assert.NotEqual(t, new(0), c.Exec("fallocate -l 1000000000 /tmp/huge").ExitCode)
	c.Exec("rm -f /tmp/huge")
}

func TestAFullSandboxKeepsItsWorkAndCanMakeRoom(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d := embedded(t)
	d.configure(openPolicy + "resources: {disk: 8MiB}\n")
	ann := d.replica(Options{}).as(d.token("ann"))
	checkDiskLimit(t, ann, "/tmp", "~", ".")

	ann.Exec("sleep 0.1; truncate -s 100M /tmp/sparse")
	assert.Equal(t, "0\n", ann.Sh("wc -c < /tmp/sparse"), "the kernel bounds each file")

	deleted := ann.Exec("exec 3>/tmp/open; rm /tmp/open; for n in $(seq 200); do head -c 1000000 /dev/zero >&3 || exit 7; sleep 0.01; done")
	assert.Equal(t, new(7), deleted.ExitCode, "a deleted file counts while it is open")
	assert.Contains(t, deleted.Text, "disk limit")
	assert.Contains(t, ann.Call("sandbox", e2e.Args{"action": "info"}).Text, "may hold 8")
}

func TestAContainersOwnFilesCountButNotItsImage(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d := embedded(t)
	d.configure(fmt.Sprintf("%sresources: {disk: 8MiB}\nimage: localhost/busybox:test\npools: [{name: default, provider: docker, address: %q}]\n",
		openPolicy, testenv.NeedEnv(t, "DOCKER_HOST")))
	ann := d.replica(Options{}).as(d.token("ann"))
	t.Cleanup(func() { d.Run("rm", "--force", "--user", "ann") })
	assert.Regexp(t, `memory 2.* GiB.*pids 2048(?s:.*)holds \S+ KiB`, ann.Call("sandbox", e2e.Args{"action": "info"}).Text)
	checkDiskLimit(t, ann, "/etc", ".")
}

func TestATenantThatFillsAllItCanLeavesRoomByDefault(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	testenv.NeedRoot(t)
	d := embedded(t)
	require.NoError(t, os.MkdirAll(d.State, 0o700))
	require.NoError(t, exec.Command("mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", d.State).Run())
	t.Cleanup(func() { assert.NoError(t, exec.Command("umount", "--lazy", d.State).Run()) })
	t.Cleanup(d.removeEnvironments)
	d.configure(openPolicy)
	r := d.replica(Options{})
	ann, bob := r.as(d.token("ann")), r.as(d.token("bob"))
	for n := range 10 {
		name := fmt.Sprint("box", n)
		ann.Call("sandbox", e2e.Args{"action": "create", "name": name})
		for range 3 {
			command := []string{"fallocate -l 1G /tmp/huge; cat /dev/zero >> /tmp/fill", "cat /dev/urandom >> fill"}[n%2]
			ann.Call("exec", e2e.Args{"sandbox": name, "command": command})
		}
	}
	ann.Try("sandbox", e2e.Args{"action": "create"}).Refused(t, "limit_exceeded")

	assert.NotEmpty(t, bob.Call("write", e2e.Args{"path": "work.txt", "content": strings.Repeat("my work\n", 1<<17)}).Checkpoint)
	bob.Call("sandbox", e2e.Args{"action": "create", "name": "second"})
	assert.Equal(t, "hi\n", bob.Sh("echo hi > /tmp/hi; cat /tmp/hi"))
}

func TestAFullHistoryLosesNoWorkAndCanBeEmptied(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		testenv.Slow(t)
		d.configure(openPolicy + "tenants: {max_history: 4MiB}\n")
		first, second := d.replica(Options{}), d.replica(Options{})
		ann := connect(d.token("ann"), e2e.ClientOptions{}, first, second)
		require.NotEmpty(t, ann.Exec("head -c 5000000 /dev/urandom > first").Checkpoint, "the one that crosses the limit is taken")

		refused := ann.Exec("head -c 2000000 /dev/urandom > second; echo my work > work.txt")
		assert.Empty(t, refused.Checkpoint)
		assert.Contains(t, refused.Text, "tenants.max_history")
		ann.Try("snapshot", nil).Refused(t, "limit_exceeded", "tenants.max_history", "fork")
		assert.Contains(t, ann.Call("diff", e2e.Args{"paths": []string{"work.txt"}}).Text, "+my work")
		assert.NotEmpty(t, first.as(d.token("bob")).Exec("head -c 2000000 /dev/urandom > his").Checkpoint)

		assert.NotEmpty(t, ann.Exec("rm first second").Checkpoint, "small checkpoints go on")
		ann.Call("sandbox", e2e.Args{"action": "fork", "name": "fresh"})
		ann.Call("restore", e2e.Args{"checkpoint": "base"})
		ann.Call("sandbox", e2e.Args{"action": "destroy"})
		ann.Call("snapshot", e2e.Args{"sandbox": "fresh"})
		assert.Equal(t, "my work\n", ann.Call("read", e2e.Args{"sandbox": "fresh", "path": "work.txt"}).Content)
		d.Run("verify")
	})
}

func TestHeavyCallsAllEndWithinTheSmallestBudget(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		testenv.Slow(t)
		d.configure(openPolicy)
		r := d.replica(Options{Memory: minMemory})
		var all sync.WaitGroup
		for _, user := range []string{"ann", "bob", "eve"} {
			c := r.as(d.token(user))
			c.Sh("seq 30000 > long")
			for n := range 3 {
				for tool, args := range map[string]e2e.Args{
					"diff": nil, "history": {"limit": 1000}, "search": {"pattern": "29999"}, "read": {"path": "long"},
					"write": {"path": fmt.Sprint("/tmp/", n), "content": strings.Repeat("x", 1<<18)},
					"exec":  {"command": fmt.Sprintf("yes %d | head -c 5000000 | tr '\\n' '\\0' > large", n)},
				} {
					all.Go(func() { assert.Empty(t, c.Try(tool, args).Code, tool) })
				}
			}
		}
		all.Wait()
		d.Await("all memory is given back", func() bool {
			return strings.Contains(r.get(r.at(metricsPath)).body, "sandbox_mcp_memory_reserved_bytes 0\n")
		})
	})
}

func TestLongNotesCannotMakeAListHuge(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d := embedded(t)
	ann := d.replica(Options{}).as(d.token("ann"))
	for n := range 65 {
		ann.Call("snapshot", e2e.Args{"label": fmt.Sprint("step", n), "note": strings.Repeat("x", 64<<10)})
	}
	assert.NotContains(t, ann.Call("history", e2e.Args{"limit": 64}).Text, "of notes")
	assert.Contains(t, ann.Call("history", e2e.Args{"limit": 1000}).Text, "The list ends at 4")
	ann.Call("sandbox", e2e.Args{"action": "fork", "name": "old", "checkpoint": "step0"})
}

func TestSnapshotsThatQueueCannotPassTheLimitTogether(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d := embedded(t)
	d.configure(openPolicy + "tenants: {max_history: 2MiB}\n")
	ann := d.replica(Options{}).as(d.token("ann"))
	ann.Sh("for n in $(seq 0 7); do head -c 2500000 /dev/urandom > /tmp/$n; done")
	var (
		all   sync.WaitGroup
		taken atomic.Int64
	)
	for n := range 8 {
		all.Go(func() {
			if ann.Try("snapshot", e2e.Args{"artifacts": []string{fmt.Sprint("/tmp/", n)}}).Code == "" {
				taken.Add(1)
			}
		})
	}
	all.Wait()
	assert.EqualValues(t, 1, taken.Load(), "only the one that crosses the limit")
}
