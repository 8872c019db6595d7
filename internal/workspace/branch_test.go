package workspace_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

func newRepository(t *testing.T, files map[string]string) *world {
	t.Helper()
	gittest.Isolate(t)
	w := newWorld(t, files)
	gittest.Sh(t, w.dir, "git init -qb main --template=; git add -A; git commit -qm start")
	return w
}

// onBranch lists each line of each file on the branch.
func (w *world) onBranch() string {
	return strings.Join(strings.Fields(strings.ReplaceAll(gittest.Sh(w, w.dir, "git grep . agent"), "agent:", "")), " ")
}

func TestABranchKeepsWhatEarlierAppliesPutThere(t *testing.T) {
	testenv.Slow(t)
	w := newRepository(t, map[string]string{".gitignore": "*.o\n", "a": "0\n", "gone": "0\n"})
	w.put("mine", "0\n")
	b := w.box("default", nil)
	b.write("a", "1\n", "gone", "", "x.o", "1\n", "y", "1\n")
	b.applyToBranch("a", "gone", "x.o")
	b.write("a", "2\n")
	assert.Equal(t, "a:y", show(b.applyToBranch("y").Changed))
	assert.Equal(t, ".gitignore:*.o a:1 x.o:1 y:1", w.onBranch(), "other paths stay as they were applied")

	gittest.Sh(t, b.dir, "git commit -qm two a")
	assert.Equal(t, "m:a", show(b.applyToBranch("y").Changed), "unless a commit has a newer version")

	b.apply()
	b.write("z", "1\n")
	applied := b.applyToBranch()
	assert.Equal(t, ".gitignore:*.o a:2 x.o:1 y:1 z:1", w.onBranch(), "an apply to the files takes nothing off it")
	assert.Contains(t, strings.Join(applied.Notes, ""), "applied to it: mine.")

	b.write("y", "")
	assert.Equal(t, "d:y", show(b.applyToBranch().Changed))
	gittest.Sh(t, w.dir, "git fsck")
}

func TestABranchLosesNoCommitInSilence(t *testing.T) {
	testenv.Slow(t)
	w := newRepository(t, map[string]string{"a": "0\n"})
	b := w.box("default", nil)
	gittest.Sh(t, b.dir, "echo 1 >a; git commit -qam precious; echo 1 >loose")
	b.applyToBranch()
	b.restore(workspace.NameBase)
	b.write("other", "1\n")
	notes := strings.Join(b.applyToBranch().Surprises, "")
	assert.Contains(t, notes, "precious")
	assert.NotContains(t, notes, "Uncommitted")

	require.NoError(t, b.Delete(t.Context()))
	_, err := w.box("default", nil).Apply(t.Context(), workspace.ApplyRequest{Branch: "agent"}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Conflict, "the branch is all that is left of another sandbox")
	assert.Equal(t, "a:0 other:1", w.onBranch())
}

func TestASandboxsOwnBranchIsNoNews(t *testing.T) {
	w := newRepository(t, map[string]string{"a": "0\n"})
	b := w.box("default", nil)
	b.write("a", "1\n")
	b.applyToBranch()
	assert.Empty(t, b.prepare())
	gittest.Sh(t, w.dir, "git branch -f agent $(git commit-tree -p agent -m mine agent^{tree})")
	assert.Contains(t, b.prepare(), "a pull brings")
}

func TestTheSandboxFollowsOnceItsBranchIsMerged(t *testing.T) {
	testenv.Slow(t)
	w := newRepository(t, map[string]string{"a": "0\n"})
	b := w.box("default", nil)
	gittest.Sh(t, b.dir, "echo 1 >a; git commit -qam own; echo 1 >loose")
	b.applyToBranch()
	gittest.Sh(t, w.dir, "git merge -q --no-ff -m merge agent; git branch -qd agent")
	b.prepare()
	const where = "git rev-parse HEAD; git status -sb"
	assert.Equal(t, gittest.Sh(t, w.dir, where), gittest.Sh(t, b.dir, where))

	gittest.Sh(t, b.dir, "git reset -q --soft HEAD^2")
	gittest.Sh(t, w.dir, "git commit -q --allow-empty -m later")
	assert.Contains(t, b.prepare(), "a pull brings", "a HEAD that was moved back is not one that was merged")
}

func TestWhatIsStagedOutlastsAGitStatusOfTheUsers(t *testing.T) {
	w := newRepository(t, map[string]string{"a": "0\n", "b": "0\n"})
	w.put("a", "1\n")
	b := w.box("default", nil)
	gittest.Sh(t, b.dir, "git add a")
	gittest.Sh(t, w.dir, "touch -t 200101010000 b; git status")
	assert.Empty(t, b.prepare())
	assert.Equal(t, "a", gittest.Sh(t, b.dir, "git diff --cached --name-only"))

	gittest.Sh(t, w.dir, "git commit -q --allow-empty -m later")
	assert.Contains(t, b.prepare(), "unstaged")
}

func TestCommitsThatLeftTheBranchAreUnappliedAgain(t *testing.T) {
	testenv.Slow(t)
	w := newRepository(t, map[string]string{"a": "0\n"})
	gittest.Sh(t, w.dir, "git branch old $(git commit-tree -m old HEAD^{tree})")
	b := w.box("default", nil)
	gittest.Sh(t, w.dir, "git branch -qD old")
	gittest.Sh(t, b.dir, "git checkout -qb one; echo 1 >a; git commit -qam one")
	b.applyToBranch()
	assert.False(t, b.hasWork(), "a branch that the user deleted is not the sandbox's work")
	gittest.Sh(t, b.dir, "git checkout -qb two main; echo 2 >a; git commit -qam two")
	b.applyToBranch()
	assert.True(t, b.hasWork())
}
