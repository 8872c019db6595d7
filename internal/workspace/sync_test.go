package workspace_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

// The user and the agents write to alternate slots of the same files, so every merge is clean, and a lost
// edit of the user's shows as an old value in a slot of theirs.
func TestNoOrderOfOperationsLosesAUsersEdit(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	const files, slots = 3, 4
	for seed := range uint64(3) {
		w, random := newWorld(t, nil), rand.New(rand.NewPCG(seed, 2))
		var blank strings.Builder
		for slot := range slots {
			fmt.Fprintf(&blank, "user %d: -\n.\n..\nagent %[1]d: -\n...\n....\n", slot)
		}
		for file := range files {
			w.put(fmt.Sprint("d/", file), blank.String())
		}
		set := func(dir, path, who string, slot, value int) string {
			lines, line := strings.Split(foldertest.Get(t, dir, path), "\n"), fmt.Sprintf("%s %d: %d", who, slot, value)
			lines[slot*6+map[string]int{"agent": 3}[who]] = line
			foldertest.Put(t, dir, path, strings.Join(lines, "\n"))
			return line + "\n"
		}
		boxes, ids, want := []*box{w.box("default", nil)}, []string{workspace.NameBase}, map[[2]string]string{}
		for step := range 70 {
			b, path, slot := boxes[random.IntN(len(boxes))], fmt.Sprint("d/", random.IntN(files)), random.IntN(slots)
			b.prepare()
			var err error
			switch random.IntN(12) {
			case 0, 1:
				want[[2]string{path, fmt.Sprint(slot)}] = set(w.dir, path, "user", slot, step)
			case 2:
				w.put(fmt.Sprint("new/", step), "the user's")
				want[[2]string{fmt.Sprint("new/", step)}] = "the user's"
			case 3, 4, 5:
				set(b.dir, path, "agent", slot, step)
				ids = append(ids, b.write().Head)
			case 6, 7:
				_, err = b.Apply(t.Context(), workspace.ApplyRequest{Paths: [][]string{nil, {path}}[random.IntN(2)]}, workspace.Cause{})
			case 8:
				_, err = b.Pull(t.Context(), workspace.PullRequest{OnConflict: []merge.Resolution{merge.Fail, merge.KeepSource, merge.KeepTarget}[random.IntN(3)]}, workspace.Cause{})
			case 9:
				ids = append(ids, b.restore(ids[random.IntN(len(ids))]).Undo)
			case 10:
				if _, err = w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{}); errors.Is(err, errs.NotFound) {
					err = nil
				}
			case 11:
				if len(boxes) < 3 {
					boxes = append(boxes, b.fork(fmt.Sprint("fork", step)))
				}
			}
			if !errors.Is(err, errs.Conflict) {
				require.NoError(t, err, "seed %d, step %d", seed, step)
			}
			for at, edit := range want {
				require.Contains(t, w.get(at[0]), edit, "seed %d, step %d", seed, step)
			}
		}
	}
}

func TestRandomChangesArriveAndCanBeUndone(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		w, random := newWorld(t, nil), rand.New(rand.NewPCG(seed, 3))
		foldertest.Stir(random, w.dir, 40)
		removePipes(t, w.dir)
		b, before := w.box("default", nil), w.list()
		foldertest.Stir(random, b.dir, 30)
		b.apply()
		require.Equal(t, b.list(), w.list(), "seed %d", seed)
		_, err := w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
		require.NoError(t, err, "seed %d", seed)
		require.Equal(t, before, w.list(), "seed %d", seed)

		b.apply()
		require.Equal(t, b.list(), w.list(), "the work was unapplied again; seed %d", seed)
		foldertest.Stir(random, w.dir, 30)
		b.prepare()
		require.Equal(t, w.list(), b.list(), "seed %d", seed)
	}
}

func removePipes(t *testing.T, dir string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err == nil && entry.Type()&os.ModeNamedPipe != 0 {
			_ = os.Chmod(filepath.Dir(path), 0o755)
			return os.Remove(path)
		}
		return err
	}))
}

func TestFollowingTheProject(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{".gitignore": "*.o\n", "a": "1", "mine.o": "1", "theirs.o": "1"})
	b := w.box("default", nil)
	assert.Empty(t, b.prepare())

	b.write("mine.o", "built inside")
	for _, path := range []string{"a", "mine.o", "theirs.o"} {
		w.put(path, "2")
	}
	assert.Contains(t, b.prepare(), "2 files pulled")
	assert.Equal(t, "2 built inside 2", b.get("a")+" "+b.get("mine.o")+" "+b.get("theirs.o"))

	b.write("work", "unapplied")
	w.put("theirs.o", "3")
	assert.Empty(t, b.prepare(), "an ignored file is no news")
	w.put("a", "3")
	assert.Contains(t, b.prepare(), "a pull brings")
	assert.Empty(t, b.prepare(), "it is said once")
	b.write("work", "")
	b.prepare()
	assert.Equal(t, "3", b.get("a"), "without work of its own it follows again")

	b.restore(workspace.NameBase)
	w.put("a", "4")
	assert.Contains(t, b.prepare(), "a pull brings")
	assert.Equal(t, "3", b.get("a"), "a restore holds it")
	b.apply()
	b.prepare()
	assert.Equal(t, "4", b.get("a"), "until the next apply")

	require.NoError(t, os.Rename(w.dir, w.dir+".away"))
	assert.Contains(t, b.prepare(), "does not follow")
	assert.Empty(t, b.prepare())
	require.NoError(t, os.Rename(w.dir+".away", w.dir))
	assert.Equal(t, "4", b.get("a"), "a project that is gone deletes nothing")
}

func TestWhatApplyLeavesOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{".gitignore": ".env\nbuild/\n", "sub/a": "1", "sub/.env": "secret"})
	b := w.box("default", nil)
	b.write("sub", "", "build/out", "x", "vendor/.GIT/config", "x", "tool", "x", "other", "x", "late.log", "x")
	require.NoError(t, os.Chmod(filepath.Join(b.dir, "tool"), 0o755|os.ModeSetuid))
	w.put(".gitignore", ".env\nbuild/\n*.log\n")

	assert.Equal(t, "a:other d:sub/a a:tool", b.diff(workspace.DiffRequest{}))
	assert.Equal(t, "d:sub/a a:tool", show(b.apply("sub", "tool").Changed))
	assert.Equal(t, "secret", w.get("sub/.env"))
	assert.True(t, strings.HasPrefix(w.list()["tool"], "-rwxr-xr-x"))
	assert.Equal(t, "a:other", show(b.apply("").Changed))
	assert.NoDirExists(t, filepath.Join(w.dir, "vendor"))
	assert.Equal(t, "a:build/out", show(b.apply("build").Changed))

	_, err := b.Apply(t.Context(), workspace.ApplyRequest{Paths: []string{"typo"}}, workspace.Cause{})
	require.ErrorIs(t, err, errs.NotFound)
}

func TestApprovalSeesThePlan(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{
		".git/config": "[core]\n\thooksPath = tools/hooks # shared\n", "cfg/mcp": "{}",
		".git/HEAD": "ref: refs/heads/main\n", ".git/refs/.keep": "", ".git/objects/.keep": "",
	})
	require.NoError(t, os.Symlink("cfg/mcp", filepath.Join(w.dir, ".mcp.json")))
	b, before := w.box("default", nil), w.list()
	b.Configure(workspace.Settings{Steering: []string{"notify.sh"}})
	b.write("plain", "x", "app/.VSCode/tasks.json", "x", "cfg/mcp", "x", "tools/hooks/pre-commit", "x", "notify.sh", "x")
	for name, target := range map[string]string{"inside": "app/../plain", "app/top": "..", "leaves": "app/top/..", "to-git": ".git/config"} {
		require.NoError(t, os.Symlink(target, filepath.Join(b.dir, name)))
	}
	var digests []string
	refuse := func(plan *workspace.Plan) error {
		assert.Equal(t, []string{"app/.VSCode/tasks.json", "cfg/mcp", "leaves", "notify.sh", "to-git", "tools/hooks/pre-commit"}, plan.Steering)
		digests = append(digests, plan.Digest)
		return errs.Denied
	}
	for _, content := range []string{"x", "x", "y"} {
		b.write("plain", content)
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, refuse)
		require.ErrorIs(t, err, errs.Denied)
	}
	assert.Equal(t, digests[0], digests[1])
	assert.NotEqual(t, digests[0], digests[2])
	assert.Equal(t, before, w.list())
}

func TestAnEditDuringAnApplyIsNeverOverwritten(t *testing.T) {
	t.Parallel()
	for _, raced := range []string{"a", "z"} {
		w := newWorld(t, map[string]string{"a": "1", "m": "1"})
		b := w.box("default", nil)
		b.write("a", "2", "m", "", "z", "2")
		var want map[string]string
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, func(*workspace.Plan) error {
			w.put(raced, "the user's")
			want = w.list()
			return nil
		})
		conflict, ok := errors.AsType[*workspace.ConflictError](err)
		require.True(t, ok, "%v", err)
		assert.Equal(t, []string{raced}, conflict.Paths)
		assert.Equal(t, want, w.list())
	}
}

func TestUndoRefusesFilesThatChangedSince(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "1"})
	b := w.box("default", nil)
	b.write("a", "2", "dir/new", "2")
	b.apply()
	w.put("a", "the user's")
	w.put("dir/theirs", "the user's")
	_, err := w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
	require.ErrorIs(t, err, errs.Conflict)
	assert.Equal(t, "2", w.get("dir/new"))

	w.put("a", "2")
	require.NoError(t, b.Delete(t.Context()))
	undone, err := w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
	require.NoError(t, err)
	assert.Equal(t, "m:a d:dir/new", show(undone.Changed))
	assert.Contains(t, foldertest.Get(t, "/", undone.Patch), "+++ b/dir/new", "no sandbox has the work any more")
	assert.Equal(t, "1 the user's", w.get("a")+" "+w.get("dir/theirs"))
	_, err = w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
	require.ErrorIs(t, err, errs.NotFound)
}

func TestCommits(t *testing.T) {
	gittest.Isolate(t)
	w := newWorld(t, map[string]string{"a": "1\n"})
	gittest.Sh(t, w.dir, "git init -qb main; git add -A; git commit -qm start; git remote add origin https://user:CANARY@example.com/r; echo dirty > mine")
	b := w.box("default", nil)
	assert.NotContains(t, b.get(".git/config"), "CANARY")
	gittest.Sh(t, b.dir, "echo 2 >> a; git commit -qam 'Add two'; echo 3 > loose")

	applied, err := b.Apply(t.Context(), workspace.ApplyRequest{Branch: "agent"}, workspace.Cause{})
	require.NoError(t, err)
	assert.Len(t, applied.Branches[0].Commits, 2)
	assert.Equal(t, "a\nloose", gittest.Sh(t, w.dir, "git ls-tree --name-only agent"))
	assert.Equal(t, "1\n", w.get("a"))

	gittest.Sh(t, b.dir, "git add loose; git commit -qm 'Add three'")
	applied, err = b.Apply(t.Context(), workspace.ApplyRequest{NoCommits: true}, workspace.Cause{})
	require.NoError(t, err)
	assert.Contains(t, applied.Notes[0], "Add three")
	work, err := b.Unapplied(t.Context())
	require.NoError(t, err)
	assert.Equal(t, workspace.Work{Git: true, Commits: 1}, work)
}
