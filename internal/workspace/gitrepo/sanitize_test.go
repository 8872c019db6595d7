package gitrepo_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

// A world is a folder with a repository "main" that has one commit.
type world struct {
	*testing.T
	dir   string
	store *treetest.Store
	scans int
}

const (
	commit        = `commit() { echo "$1" >"$1"; git add "$1"; git commit -qm "$1"; }; `
	withSubmodule = `git init -q ../lib; (cd ../lib; commit lib); git submodule -q add ../lib deps/lib; git commit -qm sub; `
)

func newWorld(t *testing.T) *world {
	gittest.Isolate(t)
	w := &world{T: t, dir: t.TempDir(), store: treetest.New(t)}
	w.sh("", "git init -q --template= main; cd main; commit start")
	return w
}

func (w *world) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(w.dir, name)
}

func (w *world) sh(dir, script string) string {
	w.Helper()
	return gittest.Sh(w.T, w.path(dir), commit+script)
}

func (w *world) scan(_ context.Context, dir string) (tree.Hash, error) {
	w.scans++
	return w.store.Scan(dir), nil
}

func (w *world) sanitize(project string) (tree.Hash, []string) {
	viewer := gitrepo.NewSanitizer(w.path(project))
	root, err := viewer.Sanitize(w.Context(), w.store, w.store.Scan(w.path(project)), w.scan)
	require.NoError(w, err)
	return root, viewer.Warnings()
}

// sandbox copies a sanitized project and then removes the world, which a sandbox cannot see.
func (w *world) sandbox(project string) string {
	root, warnings := w.sanitize(project)
	require.Empty(w, warnings)
	again, _ := w.sanitize(project)
	require.Equal(w, root, again)
	require.NoError(w, os.RemoveAll(w.dir))
	return w.store.Write(root)
}

func TestViewOfAPlainRepositoryIsItself(t *testing.T) {
	w := newWorld(t)
	w.sh("main", withSubmodule+"git remote add origin ssh://git@example.com/a.git; echo dirty >start; git init -q nested")
	viewer, root := gitrepo.NewSanitizer(w.path("main")), w.store.Scan(w.path("main"))
	var reads []int
	for range 2 {
		w.store.Reads = 0
		got, err := viewer.Sanitize(t.Context(), w.store, root, w.scan)
		require.NoError(t, err)
		assert.Equal(t, root, got)
		reads = append(reads, w.store.Reads)
	}
	assert.Zero(t, w.scans)
	assert.Less(t, reads[1], reads[0])
}

func TestViewHasNoCredential(t *testing.T) {
	w := newWorld(t)
	w.sh("main", withSubmodule+`git init -q nested; git worktree add -q ../side
for dir in . deps/lib nested; do (cd $dir
	git config remote.origin.url https://me:HUSH@example.com/a.git
	git config remote.origin.pushurl 'https://HUSH@example.com/a.git?private_token=HUSH'
	git config remote.other.url ssh://git:HUSH@example.com/a.git
	git config url.https://HUSH@example.com/.insteadOf https://example.com/
	git config http.https://example.com/.extraHeader 'Authorization: basic HUSH'
	git config credential.helper '!echo password=HUSH'
	git config github.token HUSH
	git config commit.gpgSign true
	git config alias.lg 'log --format="%s; \\ #"'
	git config include.path more/settings
	own=$(git rev-parse --git-dir); mkdir $own/more
	printf '[http]\nextraheader = HUSH' >$own/more/settings
	printf '# url = https://HUSH@example.com\n' >>$own/config
	echo "branch 'main' of https://me:HUSH@example.com/a" >$own/FETCH_HEAD
	echo HUSH >$own/credentials
) done
git update-ref -m 'pull https://HUSH@example.com/a.git: Fast-forward' HEAD HEAD~; git reset -q 'HEAD@{1}'
printf '[broken\nHUSH' >.git/worktrees/side/config.worktree; touch .git/index.lock`)
	box := w.sandbox("main")
	assert.Empty(t, w.sh(box, "grep -r HUSH . || :"))
	assert.Equal(t, "https://example.com/a.git\nssh://git@example.com/a.git\ninside; \\ #",
		w.sh(box, "git remote get-url origin; git remote get-url other; commit inside; git lg -1"))
}

func TestViewMakesGitWorkApartFromTheHost(t *testing.T) {
	testenv.Slow(t)
	const status = "git status --short; git branch --show-current; git log --format=%s; git submodule status; git stash list; git tag"
	for name, c := range map[string]struct{ setup, project string }{
		"worktree":               {"git tag v1; git pack-refs --all; git worktree add -q -b side ../side; commit later; cd ../side; commit own", "side"},
		"worktree of a bare one": {"git clone -q --bare . ../bare; git -C ../bare worktree add -q ../side", "side"},
		"worktree's settings":    {"git config extensions.worktreeConfig true; git worktree add -q ../side; git -C ../side config --worktree a.b c", "side"},
		"worktree's submodule":   {withSubmodule + "git worktree add -q ../side; git -C ../side submodule -q update --init", "side"},
		"moved worktree":         {"git worktree add -q ../first; mv ../first ../side", "side"},
		"separate git folder":    {"git init -q --separate-git-dir ../apart", "main"},
		"submodule":              {withSubmodule, "main/deps/lib"},
		"submodule's submodule":  {withSubmodule + "git init -q ../top; cd ../top; git submodule -q add ../main mid; git submodule -q update --init --recursive", "top/mid"},
		"borrowed objects":       {"git gc -q; git clone -q --shared . ../one; (cd ../one; commit one); git clone -q --shared ../one ../two", "two"},
		"borrowing worktree":     {"git clone -q --shared . ../one; git -C ../one worktree add -q ../side", "side"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sh("main", c.setup)
			outside := w.sh(c.project, "echo 1 >staged; git add staged; echo 2 >untracked; "+status)
			box := w.sandbox(c.project)
			assert.Equal(t, outside, w.sh(box, status))
			assert.Equal(t, "1", w.sh(box, `commit inside; git fsck --no-dangling; git submodule -q foreach 'git fsck; test -z "$(git status -s)"'
git worktree list | grep -c .`))
		})
	}
}

func TestViewOfAWorktreeWithReftable(t *testing.T) {
	gittest.NeedReftable(t)
	const status = "git status --short; git branch -a | tr + ' '; git log --format=%s; git stash list; git tag -n"
	for _, head := range []string{"-b side", "--detach"} {
		t.Run(head, func(t *testing.T) {
			w := newWorld(t)
			w.sh("", "git clone -q --ref-format=reftable main table; cd table; git tag -am Note v1; git worktree add -q "+head+" ../side; commit later")
			outside := w.sh("side", "commit own; for n in 1 2; do echo $n >own; git stash -q -m $n; done; echo 3 >own; "+status)
			box := w.sandbox("side")
			assert.Equal(t, outside, w.sh(box, status))
			assert.Equal(t, "1", w.sh(box, "git checkout -q own; git stash pop -q 'stash@{1}'; commit inside; git fsck --no-dangling; cat own"))
		})
	}
}

func TestViewFollowsOnlyWhatPointsBack(t *testing.T) {
	for name, script := range map[string]string{
		"a repository":           "echo 'gitdir: ../main/.git' >.git",
		"another's worktree":     "git -C ../main worktree add -q ../side; cp ../side/.git .",
		"another's submodule":    "cd ../main; " + withSubmodule + "echo 'gitdir: ../main/.git/modules/deps/lib' >../project/.git",
		"another's separate one": "git -C ../main init -q --separate-git-dir ../apart; cp -p ../main/.git ../main/start .",
		"a deleted worktree's":   "git -C ../main worktree add -q ../side; cp -p ../side/.git ../side/start .; rm -r ../side",
		"nothing":                "echo 'gitdir: /no/such/folder' >.git",
		"borrowing a folder":     "git init -q; echo $HOME >.git/objects/info/alternates",
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sh("", "mkdir project; cd project; "+script)
			_, warnings := w.sanitize("project")
			assert.Len(t, warnings, 1)
			assert.Zero(t, w.scans)
		})
	}
}

func TestViewFailsRatherThanPassOnWhatItCannotRead(t *testing.T) {
	store, viewer := treetest.New(t), gitrepo.NewSanitizer(t.TempDir())
	root := store.Build(treetest.Files{".git/logs/HEAD": "https://HUSH@example.com"}, 0)
	store.Lose("https://HUSH@example.com")
	for range 2 {
		_, err := viewer.Sanitize(t.Context(), store, root, nil)
		require.ErrorIs(t, err, errs.Corrupt)
	}
}
