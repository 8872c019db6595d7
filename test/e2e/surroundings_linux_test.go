package e2e_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const besideHint = "beside the workspace"

// worldAt has its project at a path, which is relative to the home folder. "/tmp" is a new folder right in that.
func worldAt(t *testing.T, path string) *e2e.World {
	t.Helper()
	w := world(t)
	w.Project = filepath.Join(w.Home, path)
	if path == "/tmp" {
		folder, err := os.MkdirTemp("/tmp", "project") //nolint:usetesting // That folder is not right in /tmp.
		require.NoError(t, err)
		t.Cleanup(func() {
			w.Try("rm", "--force")
			w.Dir = w.Root
			assert.NoError(t, os.RemoveAll(folder))
		})
		w.Project = folder
	}
	w.Dir = w.Project
	w.Put("a.txt", "one\n")
	return w
}

func TestWritesBesideTheProjectFail(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"../project", "app", "code/app", "code/org/app", ".config/app", "go/src/app", "/tmp"} {
		t.Run(path, func(t *testing.T) {
			w := worldAt(t, path)
			w.Commit("first")
			w.Put(filepath.Join(w.Home, ".m2/repository/warm"), "warm\n")
			c := w.Serve()
			for _, command := range []string{"git worktree add --detach ../side", "cd .. && mkdir side", "echo work > ../notes"} {
				assert.Contains(t, c.Exec(command).Text, besideHint, command)
			}
			if path == "code/org/app" {
				assert.Contains(t, c.Exec("mkdir ../../far").Text, besideHint)
			}
			refused := c.Try("write", args{"path": "../side/new.txt", "content": "work"})
			refused.Refused(t, "denied")
			assert.Contains(t, refused.Text, besideHint)
			assert.NotContains(t, c.Exec("touch /usr/bin/new").Text, besideHint)

			c.Sh("mkdir -p ~/notes ~/.config/tool ~/go/bin ~/.m2/wrapper && touch ~/.toolrc ~/notes/a ~/go/bin/a /tmp/scratch")
			assert.Equal(t, "warm\n", c.Sh("cat ~/.m2/repository/warm"))
			c.Call("write", args{"path": w.Path("b.txt"), "content": "two\n"})
			assert.Contains(t, c.Call("diff", args{"paths": []string{w.Path("b.txt")}}).Text, "+two")
			w.Run("stop")
			assert.Equal(t, "two\n", c.Sh("test -e ~/notes/a && cat "+w.Path("b.txt")))
			assert.Contains(t, c.Exec("git worktree add --detach /tmp/side").Text, "in no diff")
		})
	}
}

func TestAProjectRightInTheHomeKeepsItsPath(t *testing.T) {
	w := worldAt(t, "app")
	c := w.Serve()
	assert.Equal(t, w.Project+"\n", c.Sh("cd ~/app && pwd -P"))
	assert.Contains(t, w.Try("exec", "--", "mkdir ../side").Stderr, besideHint)
	assert.Equal(t, c.Sh("echo $HOME"), c.Sh("getent passwd $(id -u) | cut -d: -f6"), "Java and ssh find the home there")
}

func TestWritesBesideTheProjectFailInAContainer(t *testing.T) {
	testenv.NeedEnv(t, "DOCKER_HOST")
	for name, setting := range map[string]string{"code/app": "", "/tmp": "", "app": "workspace: {root: /workspace}\n"} {
		t.Run(name, func(t *testing.T) {
			w := worldAt(t, name)
			w.Configure(e2e.OpenPolicy + onBusybox + setting)
			c := w.Serve()
			assert.Contains(t, c.Exec("mkdir ../side").Text, besideHint)
			c.Sh("mkdir -p ~/notes && touch /tmp/scratch /workspace/b.txt")
			if setting == "" {
				assert.Equal(t, "one\n", c.Sh("cat "+w.Path("a.txt")))
			}
		})
	}
}

// stateOn puts the state folder, and so all that a sandbox writes, on a file system with these options.
func stateOn(t *testing.T, options string) (w *e2e.World, room func() unix.Statfs_t) {
	t.Helper()
	w = world(t)
	ownMounts(t)
	smallDisk(t, w, w.State)
	require.NoError(t, unix.Mount("", w.State, "", unix.MS_REMOUNT, options))
	return w, func() (disk unix.Statfs_t) {
		require.NoError(t, unix.Statfs(w.State, &disk))
		return disk
	}
}

// flood would write 100 MiB. It pauses, because the room of so small a disk lasts only milliseconds.
func flood(file string) string {
	return "for n in $(seq 100); do head -c 1048576 /dev/urandom >> " + file + "; sleep 0.02; done"
}

func TestACommandIsStoppedBeforeItFillsTheDisk(t *testing.T) {
	w, room := stateOn(t, "size=64m")
	c := w.Serve()
	bystander := c.Call("exec", args{"command": "while sleep 0.1; do echo tick; done", "background": true}).Process
	for _, file := range []string{"big", "~/big", "/tmp/big"} {
		stopped := c.Exec(flood(file))
		assert.Contains(t, stopped.Text, "resources.min_free_disk")
		assert.Contains(t, stopped.Text, "was stopped")
		assert.NotZero(t, room().Bavail, "neither the command nor its checkpoint took the last room")
		c.Sh("echo small > small; rm " + file)
	}

	c.Sh("(" + flood("/tmp/big") + ") > /dev/null 2>&1 &")
	w.Await("a later result tells of the orphan", func() bool { return strings.Contains(c.Exec("sleep 0.1").Text, "left running") })
	c.Sh("rm /tmp/big")
	assert.Contains(t, c.Exec("for n in $(seq 100); do fallocate -l 1M /tmp/big$n; sleep 0.02; done").Text, "resources.min_free_disk")
	assert.True(t, c.Call("process", args{"action": "output", "process": bystander}).Running)
}

func TestTheRoomToKeepIsASetting(t *testing.T) {
	w, room := stateOn(t, "size=64m")
	w.Configure(e2e.OpenPolicy + "resources: {min_free_disk: 40MiB}\n")
	assert.Contains(t, w.Try("exec", "--", flood("/tmp/big")).Stderr, "keeps 40 MiB")
	assert.Greater(t, room().Bavail, room().Blocks/3)
}

func TestAnotherProgramThatFillsTheDiskStopsNoCommand(t *testing.T) {
	w, _ := stateOn(t, "size=64m")
	c := w.Serve()
	waiting := c.Call("exec", args{"command": "echo ready; read; sleep 0.3; echo done > result", "background": true}).Process
	c.Call("process", args{"action": "wait", "process": waiting, "pattern": "ready"})
	require.NoError(t, os.WriteFile(filepath.Join(w.State, "filler"), make([]byte, 54<<20), 0o600))
	c.Call("process", args{"action": "input", "process": waiting, "input": "\n"})
	assert.NotContains(t, c.Call("process", args{"action": "wait", "process": waiting}).Text, "was stopped")
	assert.Equal(t, "done\n", c.Sh("cat result"))
}

func TestACommandIsStoppedBeforeItTakesEveryInode(t *testing.T) {
	w, room := stateOn(t, "nr_inodes=5000")
	stopped := w.Serve().Exec("cd /tmp; for n in $(seq 200); do touch $(seq -f $n-%g 30); sleep 0.02; done")
	assert.Contains(t, stopped.Text, "more files")
	assert.NotZero(t, room().Ffree)
}

func TestASandboxIsBoundedAndGoesFirstByDefault(t *testing.T) {
	w := world(t)
	// The guest may raise the score meanwhile, so it is read only once.
	assert.Regexp(t, `^(500|1000)\n$`, w.Run("exec", "--", "head -n 1 /proc/self/oom_score_adj"))
	c := w.Serve()
	c.Sh("true")
	assert.Regexp(t, `pids \d{3,}`, w.Run("info"))
}
