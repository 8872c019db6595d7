package e2e_test

import (
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestThePagesOfADiffMakeAPatchThatGitApplies(t *testing.T) {
	w := repository(t)
	c := w.Serve()
	c.Sh(`sed -i 's/^line 2$/two/' a.txt; rm old.txt; printf 'caf\351\r\nno newline' > latin; printf '\0\1' > bin
		seq 10000 > long; yes 語 | head -n 20000 | tr -d '\n' > wide; mkdir build; echo x > build/out`)
	var patch strings.Builder
	for offset, more := 0, true; more; {
		page := c.Call("diff", args{"offset": offset})
		require.Equal(t, 6, page.ChangedCount)
		require.Contains(t, page.Text, page.Patch)
		patch.WriteString(page.Patch)
		offset, more = page.NextOffset, page.Truncated
	}
	assert.Equal(t, w.Run("diff"), patch.String())
	w.Git("apply", w.Put(w.Root+"/patch", patch.String()))
	assert.Empty(t, c.Call("diff", args{"from": "project"}).Changed)
	assert.Equal(t, map[string]string{"build/out": "added"}, c.Call("diff", args{"paths": []string{"build"}}).Changes())
}

func TestApplyMergesAndCanBeUndone(t *testing.T) {
	w := shortRepository(t)
	c := w.Serve()
	c.Sh("sed -i 's/^line 2$/agent/' a.txt; chmod +x old.txt; ln -s a.txt link; mkdir build; echo x > build/out; git add link; " + commit + " -m 'Add a link'")
	w.Put("a.txt", lines("line 28\n", "user\n"))
	before, git := w.Fingerprint("."), w.Fingerprint(".git")

	want := map[string]string{"a.txt": "modified", "old.txt": "modified", "link": "added"}
	assert.Equal(t, want, c.Call("apply", args{"dry_run": true}).Changes())
	assert.Equal(t, before, w.Fingerprint("."))

	applied := c.Call("apply", args{"commits": false})
	assert.Equal(t, want, applied.Changes())
	assert.Contains(t, applied.Text, "Add a link")
	assert.Equal(t, lines("line 2\n", "agent\n", "line 28\n", "user\n"), w.Get("link"))
	assert.Equal(t, git, w.Fingerprint(".git"))
	assert.NoDirExists(t, w.Path("build"))
	assert.Empty(t, c.Call("apply", args{"commits": false}).Changed)

	w.Run("apply", "--undo")
	assert.Equal(t, before, w.Fingerprint("."))
}

func TestAConflictWritesNothingAndHasAWayOut(t *testing.T) {
	t.Parallel()
	for mode, want := range map[string]string{"markers": "<<<<<<<", "project": "line 1\nuser\n", "sandbox": "line 1\nagent\n"} {
		t.Run(mode, func(t *testing.T) {
			w := repository(t)
			c := w.Serve()
			c.Sh("sed -i 's/^line 2$/agent/' a.txt; echo new > new.txt")
			w.Put("a.txt", lines("line 2\n", "user\n"))
			before := w.Fingerprint(".")
			for _, tool := range []string{"apply", "pull"} {
				assert.Equal(t, []string{"a.txt"}, c.Try(tool, nil).Refused(t, "conflict", "a.txt").Conflicts)
			}
			assert.Equal(t, before, w.Fingerprint("."))

			assert.Equal(t, []string{"a.txt"}, c.Call("pull", args{"on_conflict": mode}).Conflicts)
			assert.Contains(t, c.Sh("cat a.txt"), want)
			c.Call("write", args{"path": "a.txt", "content": "settled\n"})
			c.Call("apply", nil)
			assert.Equal(t, "settled\n", w.Get("a.txt"))
		})
	}
}

func TestAnApprovalCoversOneSetOfChanges(t *testing.T) {
	w := repository(t)
	w.Configure("{}\n")
	c := w.Serve()
	c.Sh("echo one > new.txt")
	c.Call("apply", args{"dry_run": true})
	w.Run("approve", c.Try("apply", nil).Refused(t, "approval_required").Approval)
	c.Sh("echo two > new.txt")
	again := c.Try("apply", nil).Refused(t, "approval_required")
	assert.NoFileExists(t, w.Path("new.txt"))
	assert.Contains(t, w.Run("approvals"), "+two")
	w.Run("approve", again.Approval)
	c.Call("apply", nil)
	assert.Equal(t, "two\n", w.Get("new.txt"))

	w.Configure("policy: {default: allow, capabilities: {apply: deny}}\n")
	c.Sh("echo three > new.txt")
	c.Try("apply", nil).Refused(t, "denied")
	w.Run("apply")
	assert.Equal(t, "three\n", w.Get("new.txt"))
}

func TestFilesThatSteerTheHostAlwaysAsk(t *testing.T) {
	w := repository(t)
	c := w.Serve()
	for path, command := range map[string]string{
		".mcp.json":          "echo {} > .mcp.json",
		".vscode/tasks.json": "mkdir .vscode; echo {} > .vscode/tasks.json",
		"out":                "ln -s ../home out",
	} {
		c.Sh("touch $(seq 20); " + command)
		assert.Contains(t, c.Call("apply", args{"dry_run": true}).Text, "steer programs on the host: "+path)
		pending := c.Try("apply", nil).Refused(t, "approval_required", path)
		assert.NotZero(t, w.Try("approve", "--always", pending.Approval).Code)
		c.Call("restore", args{"checkpoint": "base"})
	}
	assert.Empty(t, w.Git("status", "--short"))
}

func TestCommitsLandOnABranch(t *testing.T) {
	w := shortRepository(t)
	w.Configure("{}\n")
	var prompt atomic.Value
	c := w.ServeTo(e2e.ClientOptions{Elicit: func(asked mcp.ElicitationParams) mcp.ElicitationResponse {
		prompt.Store(asked.Message)
		return mcp.ElicitationResponse{Action: "accept", Content: args{"approve": true}}
	}})
	c.Sh("echo new > new.txt; git add new.txt; " + commit + " -m 'Add a file'; echo loose > loose.txt")
	assert.Contains(t, c.Call("apply", args{"branch": "agent/work"}).Text, "agent/work")
	assert.Contains(t, prompt.Load(), "Add a file")
	assert.Contains(t, w.Git("log", "--format=%s", "agent/work"), "Add a file")
	assert.Equal(t, "loose\n", w.Git("show", "agent/work:loose.txt"))
	assert.Empty(t, w.Git("status", "--short"))
}

func TestThePromptShowsTheCommitsThatLand(t *testing.T) {
	w := repository(t)
	w.Configure("{}\n")
	w.Put("keys.txt", "the user's\n")
	var prompt atomic.Value
	c := w.ServeTo(e2e.ClientOptions{Elicit: func(asked mcp.ElicitationParams) mcp.ElicitationResponse {
		prompt.Store(asked.Message)
		return mcp.ElicitationResponse{Action: "accept", Content: args{"approve": true}}
	}})
	c.Sh("echo fix >> a.txt; git add -A; " + commit + " -m 'Fix a'; echo loose > loose.txt")
	before := w.Git("log", "--format=%s") + w.Git("status", "--short")
	assert.Contains(t, w.Run("apply", "--dry-run"), "Would apply 1 commit on the branch")

	assert.Contains(t, c.Call("apply", nil).Text, "Landed 1 commit on the branch")
	firstLines := strings.Join(strings.SplitN(prompt.Load().(string), "\n", 3)[:2], "\n")
	assert.Contains(t, firstLines, "untracked or ignored in the project: keys.txt")
	for _, want := range []string{"3 files", "commit   Fix a", "keys.txt (+1 -0, untracked in the project)", "+the user's", "+loose"} {
		assert.Contains(t, prompt.Load(), want)
	}
	assert.Equal(t, "Fix a\n?? loose.txt\n", w.Git("log", "-1", "--format=%s")+w.Git("status", "--short"))

	assert.Contains(t, w.Run("apply", "--undo"), "is back at")
	assert.Equal(t, before, w.Git("log", "--format=%s")+w.Git("status", "--short"))
	w.Git("switch", "-qc", "release")
	w.Git("commit", "-qm", "Release", "--allow-empty")
	assert.Contains(t, w.Try("apply").Stderr, "`sandbox-mcp pull`")
}

func TestFollowingTheProject(t *testing.T) {
	w := repository(t)
	c := w.Serve()
	c.Sh("true")
	w.Put("later.txt", "later\n")
	w.Commit("Later")
	w.Await("a clean sandbox follows", func() bool { return c.Exec("cat later.txt; git log -1 --format=%s").Stdout == "later\nLater\n" })

	w.Put("explicit.txt", "x\n")
	assert.Equal(t, map[string]string{"explicit.txt": "added"}, c.Call("pull", nil).Changes())

	early := c.Call("write", args{"path": "new.txt", "content": "new\n"}).Checkpoint
	w.Put("a.txt", lines("line 28\n", "user\n"))
	w.Await("one with work is told", func() bool { return strings.Contains(c.Exec("true").Text, "The project changed") })
	assert.Equal(t, lines(), c.Sh("cat a.txt"))
	assert.Equal(t, map[string]string{"a.txt": "modified"}, c.Call("pull", nil).Changes())

	c.Call("restore", args{"checkpoint": early})
	c.Call("apply", nil)
	assert.Equal(t, lines("line 28\n", "user\n"), w.Get("a.txt"))
	assert.FileExists(t, w.Path("new.txt"))
}

func TestGitWorksAsItDoesOutside(t *testing.T) {
	w := repository(t)
	w.Put(w.Home+"/.gitconfig", "[user]\nname = Some User\nemail = u@example.com\n[core]\nexcludesFile = "+w.Put(w.Home+"/ignore", "*.local\n")+"\n")
	w.Dir = w.Root + "/side"
	require.NoError(t, os.Mkdir(w.Dir, 0o755))
	w.Git("-C", w.Project, "worktree", "add", "-q", "-b", "side", w.Dir)
	w.Put(w.Dir+"/staged.txt", "s\n")
	w.Git("add", "staged.txt")
	w.Put(w.Dir+"/a.txt", "dirty\n")
	status, main := w.Git("status", "--short"), w.Fingerprint(".")

	c := w.Serve()
	assert.Equal(t, status, c.Sh("git status --short"))
	assert.Equal(t, "side\nSome User\n\na.txt\nstaged.txt\n",
		c.Sh("touch env.local; git add -A; git -c maintenance.auto=false commit -qm Inside; git branch --show-current; git show --name-only --format=%an"))
	assert.Equal(t, main, w.Fingerprint("."))
}

func TestNoFolderMeansNoApply(t *testing.T) {
	w := world(t)
	w.Configure("workspace: {source: {empty: true}}\n")
	c := w.Serve()
	assert.Equal(t, "/workspace\n", c.Sh("pwd; echo work > a.txt"))
	c.Try("apply", nil).Refused(t, "unavailable", "diff")
	c.Try("pull", nil).Refused(t, "unavailable")
	c.Try("diff", args{"to": "project"}).Refused(t, "unavailable")
	assert.Contains(t, c.Call("diff", nil).Patch, "+work")
}

func TestHooksGetFileEvents(t *testing.T) {
	w := repository(t)
	log := w.Put(w.Root+"/events", "")
	w.Configure("hooks: {on_file: [sh, -c, 'cat >> " + log + "'], on_file_create: ['false']}\n")
	w.Serve().Sh("git branch side; mkdir -p x/y; echo 1 > x/y/new.txt; echo 2 >> a.txt; rm old.txt")
	for _, want := range []string{`"create","path":"x/y/new.txt"`, `"change","path":"a.txt"`, `"delete","path":"old.txt"`} {
		w.Await(want, func() bool { return strings.Contains(w.Get(log), want) })
	}
	assert.NotContains(t, w.Get(log), ".git/")
}
