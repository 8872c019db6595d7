package gitrepo_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

// A batch is a store with the little more that [gitrepo.Sides] need.
type batch struct{ *treetest.Store }

func (batch) HasBlob(context.Context, tree.Hash) (int64, bool, error) { return 0, false, nil }

func (b batch) PutBlob(ctx context.Context, r io.Reader) (tree.Hash, int64, error) {
	data, err := io.ReadAll(r)
	if err != nil {
		return tree.Hash{}, 0, err
	}
	hash, err := b.PutBytes(ctx, data)
	return hash, int64(len(data)), err
}

// sides compares a project and a sandbox's folder with a base.
func (w *world) sides(project, owner string, base tree.Hash, box string) *gitrepo.Sides {
	seen, _ := w.sanitize(project)
	checkouts, err := gitrepo.NewSanitizer(w.path(project)).Checkouts(w.Context(), w.store, seen)
	require.NoError(w, err)
	sides, err := gitrepo.Open(w.Context(), batch{w.store}, gitrepo.Options{
		Path: w.path(project), Base: base, Project: seen, Sandbox: w.store.Scan(box), Checkouts: checkouts,
		Covers:   func(string) bool { return true },
		Applied:  func() ([]gitrepo.Move, error) { return nil, nil },
		Restored: func() (_, _ tree.Hash, _ error) { return tree.Empty, tree.Empty, nil },
		Owner:    func() (string, error) { return owner, nil },
	})
	require.NoError(w, err)
	return sides
}

func TestWhatCountsAsTheSandboxsWork(t *testing.T) {
	w := newWorld(t)
	w.sh("main", withSubmodule+"git tag -am v1 v1; git branch old HEAD~")
	base, _ := w.sanitize("main")
	for script, want := range map[string]struct {
		left  string
		waits bool
	}{
		"git status; echo x >x; git add x": {},
		"git gc -q":                        {},
		"git branch side":                  {},
		"git checkout -qb side":            {},
		"git update-ref refs/remotes/o/x $(git commit-tree -m x HEAD^{tree})": {},
		"git init -q cache/dep; cd cache/dep; commit x":                       {},
		"git checkout -q old":                {waits: true},
		"git reset -q --hard HEAD~":          {waits: true},
		"commit x":                           {"the branch main", true},
		"commit x; git gc -q":                {"the branch main", true},
		"git checkout -q --detach; commit x": {"HEAD", true},
		"git checkout -qb side; commit x; git checkout -q main": {"the branch side", false},
		"echo x >start; git stash -q":                           {"a stash", true},
		"git tag -am v2 v2":                                     {"the tag v2", false},
		"cd deps/lib; commit x":                                 {"(in deps/lib) the branch main", true},
	} {
		box := w.store.Write(base)
		w.sh(box, script)
		sides := w.sides("main", "", base, box)
		left := strings.Join(sides.Unapplied(nil), ", ")
		assert.Equal(t, want.left == "", left == "", "%s: %s", script, left)
		assert.Contains(t, left, want.left, script)
		assert.Equal(t, want.waits, !sides.HasNoWork(), script)
		require.NoError(t, sides.Err)
		sides.Close()
	}
}

// pull does what a whole pull does, and returns the new workspace's folder.
func (w *world) pull(base tree.Hash, box string) (string, gitrepo.Pulled) {
	sides := w.sides("main", "", base, box)
	defer sides.Close()
	in, err := sides.Incoming(merge.Fail)
	if obstacle, ok := errors.AsType[*gitrepo.Obstacle](err); ok {
		return box, gitrepo.Pulled{Notes: []string{"refused: " + obstacle.Why}}
	}
	require.NoError(w, err)
	files, err := merge.Trees(w.Context(), w.store, in.Base, in.Source, w.store.Scan(box), merge.Options{
		Include: func(d tree.Delta) bool { return !tree.InGit(d.Path) },
	})
	require.NoError(w, err)
	require.Empty(w, append(files.Conflicts, in.Conflicts...))
	pulled, err := sides.Pull(in, files.Base, files.Root)
	require.NoError(w, err)
	project, _ := w.sanitize("main")
	require.Equal(w, w.store.Describe(project), w.store.Describe(pulled.Base))
	return w.store.Write(pulled.Root), pulled
}

func TestPull(t *testing.T) {
	testenv.Slow(t)
	const (
		where = "git branch --show-current; git log --first-parent --format=%s; git status --short; "
		// The sandbox's copy differs from its base as soon as git has looked at it.
		look = "git status >/dev/null; "
	)
	for name, c := range map[string]struct{ setup, sandbox, project, check, want, note string }{
		"untouched":         {project: "commit later", want: "main later start"},
		"commit arrives":    {sandbox: look + "echo x >x", project: "commit later; git tag v1", check: "git tag", want: "main later start ?? x v1"},
		"both repack":       {setup: "git branch a; git tag -am t t; git pack-refs --all", sandbox: "git gc -q", project: "commit later; git branch -qD a; git tag -d t; git branch a/b; git gc -q", check: "git for-each-ref --format='%(refname:short)'", want: "main later start a/b main"},
		"another branch":    {sandbox: look, project: "git checkout -qb side; commit later", want: "side later start"},
		"detached":          {sandbox: look, project: "commit later; git checkout -q --detach", want: "later start"},
		"staged in both":    {sandbox: look, project: "echo x >x; git add x", want: "main start A x"},
		"staging stays":     {sandbox: "echo x >x; git add x", project: "git branch side", want: "main start A x"},
		"split index":       {setup: "git update-index --split-index", sandbox: look, project: "commit later; git update-index --split-index", want: "main later start"},
		"first commit":      {setup: "rm -rf .git; git init -q", sandbox: "git config a.b c", project: "commit start", check: "git config a.b", want: "main start c"},
		"new repository":    {setup: "rm -rf .git", project: "git init -q; commit start; git init -q bare/only", check: "ls -A bare/only", want: "main start ?? bare/ .git"},
		"settings":          {sandbox: look, project: "git remote add o https://HUSH@example.com", check: "git remote get-url o", want: "main start https://example.com"},
		"new empty branch":  {sandbox: "git checkout -qb work", project: "commit later", check: "git log -1 --format=%s main", want: "work later start later"},
		"own stash":         {sandbox: "echo x >start; git stash -q", project: "commit later", check: "git stash list | wc -l", want: "main later start 1"},
		"taken by the user": {sandbox: "commit own", project: `git pull -q "$BOX" main; commit later`, want: "main later own start"},

		"own commit":       {sandbox: "commit own", project: "commit later", want: "main own later start", note: "replayed"},
		"own branch":       {sandbox: "git checkout -qb work; commit own", project: "commit later", check: "git log --format=%s main", want: "work own later start later start", note: "replayed"},
		"own merge":        {sandbox: "git checkout -qb work; commit own; git checkout -q main; git merge -q --no-ff -m join work", project: "commit later", check: "git log -1 --format=%s HEAD^2", want: "main join later start own", note: "replayed"},
		"own elsewhere":    {setup: "git branch side", sandbox: "git checkout -q side; commit own; git checkout -q main", project: "git checkout -q side; commit later", want: "main start", note: "refused: the project is on the branch side"},
		"both on a side":   {setup: "git branch side", sandbox: "git checkout -q side; commit own; git checkout -q main", project: "git checkout -q side; commit later; git checkout -q main", check: "git log --format=%s side", want: "main start own later start"},
		"on a side":        {setup: "git checkout -qb side; commit theirs; git checkout -q main", sandbox: "git checkout -q side; commit own; touch loose", project: "commit later; git checkout -q side; commit more; git checkout -q main", check: "ls", want: "side own more theirs start ?? loose loose more own start theirs", note: "stays on the branch side"},
		"project switched": {sandbox: "commit own; touch loose", project: "git checkout -qb side; commit later", check: "git log --format=%s main", want: "side own later start ?? loose start", note: "now where the project is"},
		"went back":        {setup: "commit two", sandbox: "git checkout -q HEAD~; touch loose", want: "main two start ?? loose", note: "now where the project is"},
		"amended":          {setup: "commit two", sandbox: "git commit -q --amend -m better", project: "commit later", want: "main later better start", note: "rewrote"},
		"squashed":         {sandbox: "commit one; commit two; commit three", project: `git fetch -q "$BOX" main; git merge -q --squash FETCH_HEAD~ >/dev/null; git commit -qm both; echo other >one; git commit -qam edit`, check: "cat one", want: "main three edit both start other", note: "replayed"},
		"picked":           {sandbox: "commit one; commit two", project: `commit later; git fetch -q "$BOX" main; git cherry-pick FETCH_HEAD >/dev/null`, want: "main one two later start", note: "replayed"},
		"branch squashed":  {sandbox: "git checkout -qb work; commit own", project: `git fetch -q "$BOX" work; git merge -q --squash FETCH_HEAD >/dev/null; git commit -qm squash`, check: "git branch", want: "main squash start * main", note: "has the changes"},
		"user's staging":   {sandbox: "commit own", project: "commit later; echo x >x; git add x", want: "main own later start A x", note: "replayed"},
		"mid-merge":        {sandbox: "git rev-parse HEAD >.git/MERGE_HEAD", project: "commit later", want: "main start", note: "refused: the sandbox is in the middle of a merge"},
		"two stashes":      {sandbox: "echo x >start; git stash -q", project: "echo y >start; git stash -q", check: "git show stash:start project/stash:start", want: "main start x y", note: "project/stash"},
		"names clash":      {sandbox: "git branch a/b; git branch c", project: "git branch a; git branch c/d", check: "git branch --format='%(refname:short)'", want: "main start a/b c main", note: "project/c/d"},
		"repository gone":  {sandbox: "commit own", project: "rm -rf .git", want: "main own start", note: "keeps its copy"},

		"submodule moves":   {setup: withSubmodule, sandbox: look, project: "(cd deps/lib; commit more); git commit -qam bump", check: "git -C deps/lib log --format=%s", want: "main bump sub start more lib"},
		"submodule arrives": {sandbox: look, project: withSubmodule, check: "git -C deps/lib log --format=%s", want: "main sub start lib"},
		"submodule goes":    {setup: withSubmodule, sandbox: look, project: "git rm -q deps/lib; git commit -qm drop; rm -rf .git/modules deps", check: "ls", want: "main drop sub start start"},
		"own in submodule":  {setup: withSubmodule, sandbox: "cd deps/lib; commit own", project: "cd deps/lib; commit more", check: "git -C deps/lib log --format=%s", want: "main sub start M deps/lib own more lib", note: "(in deps/lib)"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sh("main", c.setup)
			base, _ := w.sanitize("main")
			box := w.store.Write(base)
			w.sh(box, c.sandbox)
			w.sh("main", "BOX='"+box+"'; "+c.project)
			box, pulled := w.pull(base, box)
			assert.Equal(t, c.want, strings.Join(strings.Fields(w.sh(box, "git fsck --no-dangling; "+where+c.check)), " "))
			if c.note == "" {
				assert.Empty(t, pulled.Notes)
			} else {
				assert.Contains(t, strings.Join(pulled.Notes, "\n"), c.note)
			}
		})
	}
}

func TestOwnCommitsOutlastEveryPull(t *testing.T) {
	w := newWorld(t)
	base, _ := w.sanitize("main")
	box := w.store.Write(base)
	w.sh(box, "commit own")
	for _, script := range []string{"commit one", "git checkout -qb side; commit two", "git checkout -q main; git gc -q --prune=now"} {
		w.sh("main", script)
		var pulled gitrepo.Pulled
		box, pulled = w.pull(base, box)
		base = pulled.Base
		assert.Equal(t, "own\n"+w.sh("main", "git rev-parse HEAD"), w.sh(box, "git fsck --no-dangling; git status --short; git log -1 --format=%s; git rev-parse HEAD~"))
	}
}

func TestPacksThatTheProjectDroppedLeaveTheSandbox(t *testing.T) {
	w := newWorld(t)
	w.sh("main", "git checkout -qb doomed; commit doomed; git checkout -q main; git gc -q")
	base, _ := w.sanitize("main")
	box := w.store.Write(base)
	w.sh(box, "git checkout -qb work doomed; commit own; echo 1 >own; git stash -q; echo 2 >own; git stash -q; git checkout -q main")
	old := w.sh("main", "basename .git/objects/pack/*.pack")
	w.sh("main", "git branch -qD doomed; commit later; git reflog expire --expire=now --all; git gc -q --prune=now")
	box, _ = w.pull(base, box)
	assert.NotContains(t, w.sh(box, "ls .git/objects/pack"), strings.TrimSuffix(old, ".pack"))
	assert.Equal(t, "own\ndoomed\nstart\n1", w.sh(box, "git fsck --no-dangling; git gc -q; git log --format=%s work; git show stash@{1}:own"))
}

func TestPullInAReftableRepository(t *testing.T) {
	testenv.Slow(t)
	for _, format := range []string{"sha1", "sha256"} {
		gittest.NeedReftable(t)
		w := newWorld(t)
		// So many refs take several blocks.
		w.sh("main", "rm -rf .git; git init -q --ref-format=reftable --object-format="+format+`; commit start; git branch gone; git tag -am v1 v1
			seq -f 'create refs/tags/a-tag-with-a-long-name-%g HEAD' 500 | git update-ref --stdin; git pack-refs`)
		base, _ := w.sanitize("main")
		box := w.store.Write(base)
		w.sh(box, "commit own; git branch mine")
		w.sh("main", "commit later; git branch -qD gone; git branch new; git tag -d a-tag-with-a-long-name-499")
		box, _ = w.pull(base, box)
		assert.Equal(t, "next own later start main mine new 500", strings.Join(strings.Fields(w.sh(box, `git fsck --no-dangling; git status --short; commit next
			git pack-refs; git log --format=%s; git branch --format='%(refname:short)'; git tag | wc -l`)), " "))
	}
}

func TestPullPutsNothingBeneathALink(t *testing.T) {
	w := newWorld(t)
	base, _ := w.sanitize("main")
	box := w.store.Write(base)
	w.sh(box, "ln -s /tmp nested")
	w.sh("main", "git init -q nested/deep")
	workspace, sides := w.store.Scan(box), w.sides("main", "", base, box)
	defer sides.Close()
	in, err := sides.Incoming(merge.Fail)
	require.NoError(t, err)
	pulled, err := sides.Pull(in, base, workspace)
	require.NoError(t, err)
	assert.Equal(t, workspace, pulled.Root)
}
