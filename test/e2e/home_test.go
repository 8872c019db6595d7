package e2e_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// removeIdle has clean-up remove the default sandbox's environment.
func removeIdle(w *e2e.World, base string) {
	w.Configure(base + "lifecycle: {idle_timeout: 1ms}\n")
	w.Run("exec", "true")
	w.Run("stop")
	w.Run("gc")
	w.Configure(base)
}

func TestTheHomeFolderLastsUntilTheSandboxIsDestroyed(t *testing.T) {
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		const (
			login = "made-up-login-7f3a"
			look  = "cd; cat .agent/login link; stat -c %a .agent .agent/login; ls -d empty; test ! -e .cache/x; test ! -e tagged/x"
			want  = login + "\n" + login + "\n700\n600\nempty\n"
		)
		w.Configure(base)
		w.Run("exec", "cd; mkdir -p .agent .cache tagged empty; touch .cache/x tagged/x tagged/CACHEDIR.TAG; ln -s .agent/login link;"+
			"echo made-up-login-$(echo 7f3a) > .agent/login; chmod 700 .agent; chmod 600 .agent/login; touch /tmp/old")
		removeIdle(w, base)
		assert.NotContains(t, w.Run("ls"), "default", "it has no work")
		assert.Equal(t, want, w.Run("exec", "set -e; test ! -e /tmp/old; "+look))

		// What a set-up or the user's settings generate is made anew.
		for _, word := range []string{"one", "two"} {
			w.Put(w.Home+"/.gitconfig", "[user]\nname = "+word+"\n")
			w.Configure(base + "workspace: {setup: ['mkdir ~/tool && echo " + word + " > ~/tool/" + word + "']}\n")
			assert.Equal(t, word+"\n"+want, w.Run("exec", "set -e; grep -q "+word+" ~/.gitconfig; ls ~/tool; "+look))
		}
		// An environment whose set-up never ran does not replace it.
		w.Configure(base + "workspace: {setup: ['exit 1']}\n")
		assert.Empty(t, w.Run("diff"))
		w.Configure(base + "workspace: {skills: [{file: a, content: b}]}\n")
		assert.Equal(t, want, w.Run("exec", "set -e; "+look))

		w.Run("fork", "copy")
		w.Run("--sandbox", "copy", "exec", "test ! -e ~/.agent")
		w.Run("rm", "default")
		found, _ := exec.CommandContext(t.Context(), "grep", "-rlD", "skip", login, w.State).Output()
		assert.Empty(t, string(found))
		w.Run("exec", "test ! -e ~/.agent")
	})
}

func TestHomeFilesThatAPowerCutEmptiedComeBack(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "cd; mkdir .agent; cd .agent; for f in emptied zeroed newer deleted; do echo saved > $f; done")
	removeIdle(w, e2e.OpenPolicy)
	cut := func() {
		w.Run("exec", "cd ~/.agent; : > emptied; head -c 6 /dev/zero > zeroed; echo newer > newer; rm -f deleted")
		w.Run("stop")
		epochs, err := filepath.Glob(w.State + "/native/*/*/epoch")
		require.NoError(t, err)
		require.Len(t, epochs, 1)
		w.Put(epochs[0], "another-boot 1\n")
	}
	const look, want = "cd ~/.agent; grep -a '' *", "emptied:saved\nnewer:newer\nzeroed:saved\n"

	cut()
	next := w.Try("exec", look)
	assert.Equal(t, want, next.Stdout)
	assert.Contains(t, next.Stderr, ".agent/emptied")

	cut()
	w.Configure(e2e.OpenPolicy + "workspace: {setup: ['true']}\n")
	assert.Equal(t, want, w.Run("exec", look), "a save that comes first keeps the good copy")

	w.Run("exec", ": > ~/.agent/emptied")
	w.Run("stop")
	assert.Empty(t, w.Run("exec", "cat ~/.agent/emptied"), "without a restart nothing is in doubt")
}

func TestCleanUpReadsACheckpointBack(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy + "lifecycle: {idle_timeout: 1h}\n")
	sum := w.Run("exec", "head -c 1000000 /dev/urandom > work; cksum work")
	packs, err := filepath.Glob(w.State + "/store/packs-*/*.pack")
	require.NoError(t, err)
	require.Len(t, packs, 1)
	pack, err := os.ReadFile(packs[0])
	require.NoError(t, err)
	pack[len(pack)/2] ^= 1
	require.NoError(t, os.Remove(packs[0]))
	require.NoError(t, os.WriteFile(packs[0], pack, 0o600))

	// A server's timer, unlike gc, does not verify the store first.
	w.Configure(e2e.OpenPolicy + "lifecycle: {idle_timeout: 1s}\n")
	c := w.Serve()
	c.Sh("touch /tmp/old")
	w.Await("it is removed", func() bool { return strings.Contains(c.Call("sandbox", args{"action": "info"}).Text, "no environment") })
	assert.Regexp(t, `default.*stopped`, w.Run("ls"))
	assert.Equal(t, sum, c.Sh("test ! -e /tmp/old && cksum work"))
}

func TestAChangeOfStrategyKeepsTheHistory(t *testing.T) {
	const inPlace = e2e.OpenPolicy + "workspace: {strategy: none}\n"
	w := repository(t)
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "echo idea > idea.txt; echo kept > ~/login")
	w.Run("snapshot", "idea")
	w.Run("restore", "base")

	w.Put("newer.txt", "the user's\n")
	w.Configure(inPlace)
	c := w.Serve("--sandbox", "default")
	first := c.Exec("cat ~/login")
	assert.Equal(t, "kept\n", first.Stdout)
	assert.Empty(t, first.Changes())
	before := w.Fingerprint(w.Project)
	assert.Contains(t, c.Call("history", nil).Text, "idea")
	assert.Equal(t, "idea\n", c.Call("read", args{"path": "idea.txt", "checkpoint": "idea"}).Content)
	c.Try("restore", args{"checkpoint": "idea"}).Refused(t, "conflict", "copy_on_write")
	assert.NotZero(t, w.Try("restore", "previous").Code)
	assert.Equal(t, before, w.Fingerprint(w.Project))
	c.Sh("rm newer.txt; touch regretted")
	c.Call("snapshot", args{"label": "direct"})
	require.NoError(t, os.Rename(w.Path("regretted"), w.Path("newer.txt")))

	before = w.Fingerprint(w.Project)
	w.Configure(e2e.OpenPolicy)
	assert.Empty(t, w.Run("diff"))
	w.Run("restore", "direct")
	w.Run("exec", "test -e regretted")
	w.Run("apply")
	assert.Equal(t, before, w.Fingerprint(w.Project), "what was done in place is not done again")
	w.Run("restore", "idea")
	w.Run("apply")
	assert.Equal(t, "idea\n", w.Get("idea.txt"))
	assert.FileExists(t, w.Path("newer.txt"))
}

func TestAFailingSetUpLocksNothingOut(t *testing.T) {
	const setup = "workspace: {setup: ['echo >> /tmp/runs; touch half; grep -q good package.json || { echo broken-$((6*7)); exit 7; }; rm half']}\n"
	w := repository(t)
	w.Put("package.json", "good\n")
	w.Configure(e2e.OpenPolicy)
	c := w.Serve()
	c.Sh("echo work > work.txt")
	c.Sh("echo bad > package.json")
	w.Configure(e2e.OpenPolicy + setup)

	c.Try("exec", args{"command": "true"}).Refused(t, "unavailable", "exit code 7", "broken-42")
	assert.Equal(t, map[string]string{"work.txt": "added", "package.json": "modified"}, c.Call("diff", nil).Changes())
	assert.Equal(t, "bad\n", c.Call("read", args{"path": "package.json"}).Content)
	c.Call("history", nil)
	w.Run("apply", "work.txt")
	assert.Equal(t, "work\n", w.Get("work.txt"))

	c.Sh("true") // The apply was a checkpoint, so it is tried once more.
	runs := c.Exec("wc -l < /tmp/runs")
	assert.Contains(t, runs.Text, "The set-up has failed")
	assert.Equal(t, runs.Stdout, c.Sh("wc -l < /tmp/runs"), "nothing has changed, so it does not run again")
	c.Try("sandbox", args{"action": "start"}).Refused(t, "unavailable", "broken-42")

	assert.Equal(t, map[string]string{"package.json": "modified"}, c.Call("restore", args{"checkpoint": "previous"}).Changes())
	assert.NotContains(t, c.Exec("true").Text, "set-up")
}

func TestAHangingSetUpLocksNothingOut(t *testing.T) {
	w, sleep := repository(t), e2e.UniqueSleep()
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "echo work > work.txt")
	w.Run("exec", "touch hang")
	w.Configure(e2e.OpenPolicy + "workspace: {setup: ['if test -e hang; then " + sleep + "; fi']}")
	c, answered := w.Serve(), make(chan e2e.Result, 1)
	go func() { answered <- c.Try("exec", args{"command": "true"}) }()
	w.Await("the set-up runs", func() bool { return e2e.Running(sleep) })

	assert.Contains(t, c.Call("diff", nil).Text, "still running")
	assert.Contains(t, c.Call("process", args{"action": "list"}).Text, "workspace.setup")
	assert.Equal(t, "work\n", w.Serve("--sandbox", "default").Call("read", args{"path": "work.txt"}).Content)
	w.Run("apply", "work.txt")
	w.Run("history")
	w.Run("restore", "previous")
	(<-answered).Refused(t, "unavailable", "call again")
	assert.False(t, e2e.Running(sleep))
	c.Sh("test ! -e hang")
}

func TestAFileWrittenInTheHomeBeforeTheSetUpHasEndedIsKept(t *testing.T) {
	w := world(t)
	const base = e2e.OpenPolicy + "workspace: {setup: ['test -e go || sleep 600']}\n"
	w.Configure(base)
	c := w.Serve()
	c.Call("diff", nil)
	waiting := w.Command(t.Context(), "exec", "true")
	require.NoError(t, waiting.Start())
	w.Await("the set-up to hang", func() bool {
		return strings.Contains(c.Call("process", args{"action": "list"}).Text, "workspace.setup")
	})
	c.Call("restore", args{"checkpoint": "base"})
	require.Error(t, waiting.Wait())

	c.Call("write", args{"path": "go", "content": ""})
	c.Call("write", args{"path": "~/notes", "content": "mine"})
	c.Sh("touch /tmp/old")
	removeIdle(w, base)
	assert.Equal(t, "mine", w.Run("exec", "test ! -e /tmp/old && cat ~/notes"))
}

func TestASavedHomeDoesNotBringBackOldGitHooks(t *testing.T) {
	w := repository(t)
	w.Put(w.Home+"/.gitconfig", "[core]\nhooksPath = ~/hooks\n")
	const hook = "git hook run pre-commit 2>&1"
	for _, word := range []string{"one", "two", "three"} {
		require.NoError(t, os.Chmod(w.Put(w.Home+"/hooks/pre-commit", "#!/bin/sh\necho "+word+"\n"), 0o755))
		assert.Equal(t, word+"\n", w.Run("exec", hook))
		if word == "two" {
			w.Configure(e2e.OpenPolicy + "workspace: {instructions: new}\n")
		}
	}
}
