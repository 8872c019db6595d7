package workspace_test

import (
	"bufio"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
)

const composed, decomposed = "caf\u00e9", "cafe\u0301"

// mountMacFS returns a folder on the file system of test/cmd/macfs.
func mountMacFS(t *testing.T, flags ...string) string {
	testenv.Slow(t)
	testenv.NeedRoot(t)
	if _, err := os.Stat("/dev/fuse"); err != nil {
		testenv.Missing(t, "this test needs FUSE: %v", err)
	}
	root, err := testenv.ModuleRoot()
	require.NoError(t, err)
	folder, mountpoint := t.TempDir(), t.TempDir()
	server := exec.Command("go", slices.Concat([]string{"run", "./test/cmd/macfs"}, flags, []string{folder, mountpoint})...)
	server.Dir, server.Stderr = root, os.Stderr
	input, err := server.StdinPipe()
	require.NoError(t, err)
	output, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		require.NoError(t, input.Close())
		require.NoError(t, server.Wait())
	})
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return mountpoint
}

// macWorld returns a project in mount, made by a script, and a sandbox of it.
func macWorld(t *testing.T, mount, script string, exclude ...string) (*world, *box) {
	w := newWorld(t, nil)
	var err error
	w.dir, err = os.MkdirTemp(mount, "Project")
	require.NoError(t, err)
	w.project, w.rules.Exclude = workspace.NewProject(w.dir, "", w.store.Records()), exclude
	shell(t, w.dir, script)
	return w, w.box("box", nil)
}

func shell(t *testing.T, dir, script string) string {
	t.Helper()
	const functions = `ci() { git add -A; git commit -qm "$1"; }; `
	cmd := exec.Command("sh", "-ec", functions+script)
	cmd.Dir = dir
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "C=" + composed, "D=" + decomposed,
		"GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@example.com", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@example.com",
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func (b *box) shell(script string) {
	shell(b.t.T, b.dir, script)
	b.write()
}

func (b *box) pullsNothing() {
	b.t.Helper()
	pulled, err := b.Pull(b.t.Context(), workspace.PullRequest{}, workspace.Cause{})
	require.NoError(b.t, err)
	assert.Empty(b.t, show(pulled.Changed))
}

func (w *world) undoApply() error {
	_, err := w.project.UndoApply(w.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
	return err
}

func names(listing map[string]string) string {
	return strings.Join(slices.Sorted(maps.Keys(listing)), " ")
}

func TestAProjectThatIgnoresCase(t *testing.T) {
	t.Parallel()
	mount := mountMacFS(t)
	const start = "echo r >readme; mkdir docs private; echo d >docs/a; echo k >docs/key; echo s >.env; echo p >private/p; echo .env >.gitignore; " +
		"ln -s docs link; echo c >$C"

	for name, script := range map[string]string{
		"two new files":          "echo 1 >new; echo 2 >NEW",
		"two equal files":        "echo 1 >new; echo 1 >NEW",
		"two forms":              "echo 1 >x$C; echo 2 >x$D",
		"in a new folder":        "mkdir -p n/n; echo 1 >n/n/a; echo 2 >n/n/A",
		"two new folders":        "mkdir n N; echo 1 >n/a; echo 2 >N/b",
		"beside a file":          "echo 2 >README",
		"beside another form":    "echo 2 >$D",
		"beside a folder":        "mkdir Docs; echo 2 >Docs/b",
		"a file beside a folder": "echo 2 >DOCS",
		"a link beside a file":   "ln -s docs README",
		"a folder beside a link": "mkdir LINK; echo 2 >LINK/a",
		"beside an ignored file": "echo 2 >.ENV",
		"beside an excluded one": "mkdir Private; echo 2 >Private/new",
		"with an excluded file":  "mv docs Docs",
	} {
		t.Run("refused/"+name, func(t *testing.T) {
			w, b := macWorld(t, mount, start, "private", "docs/key")
			before := w.list()
			b.shell("echo more >>readme; " + script)
			_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
			require.ErrorIs(t, err, errs.Conflict)
			require.ErrorContains(t, err, "letter case")
			assert.Equal(t, before, w.list())
			b.apply("readme")
			assert.Equal(t, "r\nmore\n", w.get("readme"))
		})
	}

	for name, script := range map[string]string{
		"a file":          "mv readme README",
		"an edited file":  "mv readme README; echo other >README",
		"a link":          "mv link Link",
		"a form":          "mv $C $D",
		"a folder":        "mv docs Docs; mv Docs/a Docs/A",
		"another kind":    "rm -r readme docs; mkdir README; echo 1 >README/a; echo 2 >Docs",
		"an ignored file": "mv private Private",
	} {
		t.Run("renamed/"+name, func(t *testing.T) {
			w, b := macWorld(t, mount, start+"; mkdir private/sub; echo i >private/sub/.env")
			before := w.list()
			b.shell(script)
			assert.Empty(t, b.apply().Notes)
			assert.Equal(t, b.list(), w.list())
			b.pullsNothing()
			require.NoError(t, w.undoApply())
			assert.Equal(t, before, w.list())
		})
	}

	t.Run("the user adds the other name", func(t *testing.T) {
		w, b := macWorld(t, mount, start)
		b.shell("echo agent >notes")
		w.put("Notes", "user")
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{DryRun: true}, workspace.Cause{})
		require.ErrorContains(t, err, `"notes" and "Notes"`)
		b.shell("mv notes notes2")
		b.apply()
		assert.Equal(t, "user", w.get("Notes"))
	})

	t.Run("the user adds it during the apply", func(t *testing.T) {
		w, b := macWorld(t, mount, start)
		b.shell("rm readme; mkdir new; echo agent >new/a")
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, func(*workspace.Plan) error {
			w.put("NEW/b", "user")
			return nil
		})
		require.ErrorIs(t, err, errs.Conflict)
		assert.Equal(t, "b\nr\n", shell(t, w.dir, "ls NEW; cat readme"))
	})

	t.Run("a rollback keeps the user's file", func(t *testing.T) {
		w, b := macWorld(t, mount, start)
		b.shell("rm readme; echo agent >README; mv docs Docs")
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, func(*workspace.Plan) error {
			shell(t, w.dir, "rm readme; echo user >ReadMe; mv docs x; mv x DOCS; echo u >DOCS/user")
			return nil
		})
		require.ErrorIs(t, err, errs.Conflict)
		require.NoError(t, w.project.Recover(t.Context(), w.checkpoints, w.rules))
		assert.Equal(t, "user\nd\nu\n", shell(t, w.dir, "cat readme docs/a docs/user"))
	})

	t.Run("an undo beside the user's file", func(t *testing.T) {
		w, b := macWorld(t, mount, start)
		b.shell("rm readme")
		b.apply()
		w.put("README", "user")
		require.ErrorContains(t, w.undoApply(), "letter case")
		assert.Equal(t, "user", w.get("readme"))
	})

	t.Run("git's folder and protected paths", func(t *testing.T) {
		w, b := macWorld(t, mount, "git init -q; ln -s /etc out; mkdir conf; ln -s conf .CURSOR; echo a >a; ci start")
		b.shell("for git in .GIT .g\u200cit; do mkdir -p $git/hooks; echo x >$git/hooks/pre-commit; done; " +
			"mkdir .hu\u017fky; echo x >.hu\u017fky/pre-commit; echo x >.ENVRC; ln -s OUT/passwd through; echo x >conf/rules")
		assert.Equal(t, []string{".ENVRC", ".hu\u017fky/pre-commit", "conf/rules", "through"}, b.apply().Steering)
		assert.NoFileExists(t, w.dir+"/.git/hooks/pre-commit")
		assert.NoDirExists(t, w.dir+"/.g\u200cit")
	})

	t.Run("a branch", func(t *testing.T) {
		w, b := macWorld(t, mount, "git init -q; echo a >a; ci start; git branch topic; git pack-refs --all")
		before := shell(t, w.dir, "git rev-parse topic")
		b.shell("git switch -qc Topic; echo b >a; ci work; git switch -q -")
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
		require.ErrorContains(t, err, "letter case")
		assert.Equal(t, before, shell(t, w.dir, "git rev-parse topic"))
	})

	t.Run("a committed rename", func(t *testing.T) {
		w, b := macWorld(t, mount, "git init -q; echo a >readme; ci start")
		b.shell("git mv readme README; git commit -qm rename")
		b.apply()
		assert.Equal(t, "README\nREADME\n", shell(t, w.dir, "git status -s; git ls-files; ls"))
	})

	t.Run("the project's path in another case", func(t *testing.T) {
		require.NoError(t, os.MkdirAll(mount+"/Code/App", 0o755))
		places, err := config.Locate(config.Flags{WorkDir: mount + "/code/app", StateDir: t.TempDir()})
		require.NoError(t, err)
		assert.Equal(t, filepath.Join(mount, "Code/App"), places.Project)
	})
}

func TestAProjectThatDecomposesNames(t *testing.T) {
	t.Parallel()
	w, b := macWorld(t, mountMacFS(t, "-hfs"), "mkdir $C; echo old >$C/$C")
	assert.Equal(t, composed+" "+composed+"/"+composed, names(b.list()), "a sandbox gets the names as git on a Mac records them")
	before := w.list()

	b.shell("echo more >>$C/$C; echo 1 >a$C; echo 2 >b$D")
	inSandbox := b.list()
	b.apply()
	assert.Equal(t, "a"+decomposed+" b"+decomposed+" "+decomposed+" "+decomposed+"/"+decomposed, names(w.list()))
	b.pullsNothing()
	assert.Equal(t, inSandbox, b.list())
	require.NoError(t, w.undoApply())
	assert.Equal(t, before, w.list())

	b.apply()
	w.put("a"+decomposed, "user")
	w.put("b"+decomposed, "user")
	pulled, err := b.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
	require.NoError(t, err)
	assert.Equal(t, "m:a"+composed+" m:b"+decomposed, show(pulled.Changed))
}

func TestAProjectThatTellsCaseApart(t *testing.T) {
	t.Parallel()
	w, b := macWorld(t, t.TempDir(), "echo 1 >a; echo 2 >$D")
	b.shell("echo 3 >A; echo 4 >$C; mkdir d D; echo 5 >d/x; echo 6 >D/x")
	b.apply()
	assert.Equal(t, b.list(), w.list())
}
