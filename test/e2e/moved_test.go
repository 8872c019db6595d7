package e2e_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// onHost runs a shell line in the world's root.
func onHost(t *testing.T, w *e2e.World, line string) {
	t.Helper()
	command := exec.Command("sh", "-ec", line)
	command.Dir = w.Root
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func enter(w *e2e.World, folder string) {
	w.Project = filepath.Join(w.Root, folder)
	w.Dir = w.Project
}

func withWork(t *testing.T, git bool) *e2e.World {
	t.Helper()
	w := world(t)
	w.Put("a.txt", "a\n")
	w.Put("src/b.txt", "b\n")
	if git {
		w.Commit("first")
	}
	w.Run("exec", "echo kept > work")
	return w
}

func TestWhichFolderGetsTheSandboxes(t *testing.T) {
	const (
		commit = "git -c user.name=T -c user.email=t@example.com commit -q"
		other  = "mkdir project; cd project; echo c > c.txt; git init -q; git add .; " + commit + " -m other"
		// The release before kept no list of projects.
		unlisted = "rm -r state/projects; "
		far      = "1/2/3/4/far"
	)
	for name, c := range map[string]struct {
		noGit, unrelated bool
		line             string
		stranger, keeper string // visited in this order
	}{
		"renamed":                       {line: "mv project new", keeper: "new"},
		"renamed, no git":               {noGit: true, line: "mv project new", keeper: "new"},
		"a link left behind":            {line: "mv project new; ln -s new project", keeper: "project"},
		"copied":                        {line: "cp -a project copy", stranger: "copy", keeper: "project"},
		"renamed and copied":            {line: "mv project new; cp -a new copy", stranger: "copy", keeper: "new"},
		"a copy in its place":           {line: "mv project new; cp -a new project", stranger: "project", keeper: "new"},
		"another in its place":          {line: "mkdir -p 1/2/3/4; mv project " + far + "; " + other, stranger: "project", keeper: far},
		"another in its place, no git":  {noGit: true, line: "mkdir -p 1/2/3/4; mv project " + far + "; mkdir project", stranger: "project", keeper: far},
		"restored":                      {line: "cp -r project backup; rm -rf project; mv backup project", keeper: "project"},
		"restored, no git":              {noGit: true, line: "cp -r project backup; rm -rf project; mv backup project", keeper: "project"},
		"restored, and copied":          {line: "cp -a project copy; rm -rf project; cp -a copy project", stranger: "copy", keeper: "project"},
		"moved to another disk":         {line: "cp -a project new; rm -rf project", keeper: "new"},
		"unlisted, renamed":             {noGit: true, line: unlisted + "mv project new", keeper: "new"},
		"unlisted, renamed and copied":  {line: unlisted + "mv project new; cp -a new copy", stranger: "copy", keeper: "new"},
		"unlisted, another in place":    {line: unlisted + "mv project new; " + other, stranger: "project", keeper: "new"},
		"unlisted, history begun again": {unrelated: true, line: unlisted + "cd project; rm -rf .git; git init -q; git add .; " + commit + " -m again", keeper: "project"},
	} {
		t.Run(name, func(t *testing.T) {
			w := withWork(t, !c.noGit)
			onHost(t, w, c.line)
			if c.stranger != "" {
				enter(w, c.stranger)
				w.Run("apply")
				assert.NoFileExists(t, w.Path("work"))
				w.Run("rm")
			}
			enter(w, c.keeper)
			if c.unrelated {
				assert.Contains(t, w.Try("apply").Stderr, "unrelated repository")
				w.Run("pull")
			}
			w.Run("apply")
			assert.Equal(t, "kept\n", w.Get("work"))
		})
	}
}

func TestEverythingFollowsAProject(t *testing.T) {
	w := withWork(t, true)
	require.NoError(t, os.Chmod(w.Put("hook.sh", "#!/bin/sh\n"), 0o755))
	w.Put("sandbox-mcp.yaml", "hooks: {on_ready: [./hook.sh]}\npolicy: {default: allow, commands: {ask: ['touch *']}}\n")
	w.Run("trust", "--yes")
	w.Run("snapshot", "before")
	w.Run("apply")
	c := w.Serve()
	w.Run("approve", "--always", c.Try("exec", args{"command": "touch always"}).Refused(t, "approval_required").Approval)
	waiting := c.Try("exec", args{"command": "touch once"}).Refused(t, "approval_required").Approval
	c.Process.Close()

	onHost(t, w, "mv project new; cp -a new project")
	assert.Contains(t, w.Try("ls").Stderr, "not trusted")
	w.Run("trust", "--yes")
	assert.NotContains(t, w.Run("approvals"), waiting)
	assert.NotZero(t, w.Try("apply", "--undo").Code)
	w.Serve().Try("exec", args{"command": "touch always"}).Refused(t, "approval_required")

	enter(w, "new")
	assert.Contains(t, w.Run("history"), "before")
	assert.Contains(t, w.Run("approvals"), waiting)
	assert.Contains(t, w.Run("audit"), "echo kept")
	w.Serve().Sh("touch always")
	w.Run("apply", "--undo")
	assert.NoFileExists(t, w.Path("work"))
	w.Put("hook.sh", "#!/bin/sh\necho changed\n")
	assert.Contains(t, w.Try("ls").Stderr, "has changed since it was trusted")
	w.Put("hook.sh", "#!/bin/sh\n")
}

func TestARunningServerFollowsItsProject(t *testing.T) {
	for name, named := range map[string]bool{"started in it": false, "named by a flag": true} {
		t.Run(name, func(t *testing.T) {
			w := withWork(t, true)
			w.Configure(e2e.OpenPolicy)
			var options e2e.ClientOptions
			options.OwnSandbox = true
			if named {
				w.Dir, options.Flags = w.Home, []string{"--project", w.Project}
			}
			c := w.ServeTo(options)
			c.Sh("echo more > more")
			onHost(t, w, "mv project new; mkdir project")
			stranger := w.Project
			enter(w, "new")

			result := c.Exec("pwd")
			assert.Equal(t, w.Project+"\n", result.Stdout)
			assert.Contains(t, result.Text, "The project moved from "+stranger)
			c.Call("apply", nil)
			assert.Equal(t, "kept\nmore\n", w.Get("work")+w.Get("more"))
			assert.Len(t, w.Fingerprint(stranger), 1)
			assert.Equal(t, "default-2", ownName(w.ServeOwnSandbox()))
		})
	}
}

func TestARunningServerNeverAppliesIntoAnotherProjectAtItsPath(t *testing.T) {
	w := withWork(t, true)
	w.Configure(e2e.OpenPolicy)
	c := w.Serve()
	c.Sh("true")
	onHost(t, w, "rm -rf project; mkdir project")
	assert.Contains(t, c.Call("apply", nil).Text, "sandbox-mcp adopt "+w.Project)
	assert.NoFileExists(t, w.Path("work"))

	assert.Contains(t, w.Try("adopt", w.Project).Stderr, "sandboxes of its own")
	w.Run("rm")
	assert.Contains(t, w.Run("adopt", w.Project), "default")
	assert.Equal(t, "kept\n", c.Sh("cat work"))
}

func TestTheSandboxesOfADeletedProjectCanBeAdopted(t *testing.T) {
	w := withWork(t, true)
	former := w.Project
	onHost(t, w, "rm -rf project; mkdir empty")
	enter(w, "empty")
	assert.Contains(t, w.Try("gc", "--dry-run").Stderr, "sandbox-mcp adopt "+former)
	assert.Contains(t, w.Try("adopt", former+"-mistyped").Stderr, "no project at")
	w.Run("adopt", former)
	assert.Contains(t, w.Run("diff"), "+kept")
}
