package gitrepo_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/tree"
)

func TestHasOwnWork(t *testing.T) {
	w := newWorld(t)
	w.sh("main", withSubmodule+"git tag -am v1 v1; git branch old HEAD~")
	base, _ := w.view("main")
	for script, want := range map[string]bool{
		"git status; echo x >x; git add x": false,
		"git gc -q":                        false,
		"git branch side":                  false,
		"git update-ref refs/remotes/o/x $(git commit-tree -m x HEAD^{tree})": false,
		"git init -q cache/dep; cd cache/dep; commit x":                       false,
		"commit x":              true,
		"commit x; git gc -q":   true,
		"git checkout -qb side": true,
		"git checkout -qb side; commit x; git checkout -q main":  true,
		"echo x >start; git stash -q":                            true,
		"git tag -am v2 v2":                                      true,
		"cd deps/lib; commit x":                                  true,
		"mkdir .git/reftable; echo x >.git/reftable/tables.list": true,
	} {
		box := w.store.Write(base)
		w.sh(box, script)
		own, err := gitrepo.HasOwnWork(t.Context(), w.store, base, w.store.Scan(box))
		require.NoError(t, err)
		assert.Equal(t, want, own, script)
	}
}

// pull does what a whole pull does, and returns the new workspace's folder.
func (w *world) pull(base tree.Hash, box string) (string, gitrepo.Pulled) {
	project, _ := w.view("main")
	files, err := merge.Trees(w.Context(), w.store, base, project, w.store.Scan(box), merge.Options{
		Include: func(d tree.Delta) bool { return !tree.InGit(d.Path) },
	})
	require.NoError(w, err)
	require.Empty(w, files.Conflicts)
	pulled, err := gitrepo.Pull(w.Context(), w.store, files.Base, project, files.Root, "")
	require.NoError(w, err)
	require.Equal(w, w.store.Describe(project), w.store.Describe(pulled.Base))
	return w.store.Write(pulled.Root), pulled
}

func TestPull(t *testing.T) {
	const (
		where = "git branch --show-current; git log --format=%s; git status --short; "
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

		"own commit":      {sandbox: "commit own", project: "commit later", check: "git log --format=%s project/main; git add .; git commit -qm pulled; git merge -q --no-edit project/main", want: "main own start ?? later later start", note: "project/main"},
		"own branch":      {sandbox: "git checkout -qb work; commit own", project: "commit later", check: "git log --format=%s main", want: "work own start ?? later later start", note: "did not follow"},
		"own elsewhere":   {setup: "git branch side", sandbox: "git checkout -q side; commit own; git checkout -q main", project: "git checkout -q side; commit later", check: "git log -1 --format=%s side", want: "main start ?? later own", note: "project/side"},
		"mid-merge":       {sandbox: "git rev-parse HEAD >.git/MERGE_HEAD", project: "commit later", want: "main start ?? later", note: "did not follow"},
		"two stashes":     {sandbox: "echo x >start; git stash -q", project: "echo y >start; git stash -q", check: "git show stash:start project/stash:start", want: "main start x y", note: "project/stash"},
		"names clash":     {sandbox: "git branch a/b; git branch c", project: "git branch a; git branch c/d", check: "git branch --format='%(refname:short)'", want: "main start a/b c main", note: "project/c/d"},
		"repository gone": {sandbox: "commit own", project: "rm -rf .git", want: "main own start", note: "keeps its copy"},

		"submodule moves":   {setup: withSubmodule, sandbox: look, project: "(cd deps/lib; commit more); git commit -qam bump", check: "git -C deps/lib log --format=%s", want: "main bump sub start more lib"},
		"submodule arrives": {sandbox: look, project: withSubmodule, check: "git -C deps/lib log --format=%s", want: "main sub start lib"},
		"submodule goes":    {setup: withSubmodule, sandbox: look, project: "git rm -q deps/lib; git commit -qm drop; rm -rf .git/modules deps", check: "ls", want: "main drop sub start start"},
		"own in submodule":  {setup: withSubmodule, sandbox: "cd deps/lib; commit own", project: "cd deps/lib; commit more", check: "git -C deps/lib log --format=%s", want: "main sub start M deps/lib own lib", note: "In .git/modules/deps/lib"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sh("main", c.setup)
			base, _ := w.view("main")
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
	base, _ := w.view("main")
	box := w.store.Write(base)
	w.sh(box, "commit own")
	for _, script := range []string{"commit one", "git checkout -qb side; commit two", "git checkout -q main; git gc -q --prune=now"} {
		w.sh("main", script)
		var pulled gitrepo.Pulled
		box, pulled = w.pull(base, box)
		base = pulled.Base
		assert.Equal(t, "own\nstart", w.sh(box, "git log --format=%s"))
		own, err := gitrepo.HasOwnWork(t.Context(), w.store, base, pulled.Root)
		require.NoError(t, err)
		assert.True(t, own)
	}
}

func TestPullPutsNothingBeneathALink(t *testing.T) {
	w := newWorld(t)
	base, _ := w.view("main")
	box := w.store.Write(base)
	w.sh(box, "ln -s /tmp nested")
	w.sh("main", "git init -q nested/deep")
	project, _ := w.view("main")
	workspace := w.store.Scan(box)
	pulled, err := gitrepo.Pull(t.Context(), w.store, base, project, workspace, "")
	require.NoError(t, err)
	assert.Equal(t, workspace, pulled.Root)
}
