package team

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestATenantGetsOnlyWhatIsCommitted(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.Put("gone", "private: an earlier commit")
	d.Commit("first")
	d.Git("rm", "-q", "gone")
	d.Put(".gitignore", ".env\n")
	d.Put("common", "for all\n")
	d.Commit("second")
	d.Git("checkout", "-q", "-b", "private-branch")
	d.Put("other", "private: another branch")
	d.Commit("private")
	d.Git("tag", "private-tag")
	d.Git("checkout", "-q", "main")
	d.Put("common", "private: stashed")
	d.Git("stash", "-q")
	d.Put("staged", "private: staged")
	d.Git("add", "staged")
	d.Git("hash-object", "-w", d.Put("untracked", "private: untracked and unreachable"))
	d.Git("config", "remote.private.url", "https://example.com/private")
	d.Put(".env", "private: ignored")
	d.Put("common", "private: edited")

	r := d.replica(Options{})
	ann := r.as(d.token("ann"))
	assert.Equal(t, ".git\n.gitignore\ncommon\nfor all\nmain\n", ann.Sh("LC_ALL=C ls -A; cat common; git status --short; git branch --show-current"))
	assert.NotContains(t, ann.Sh("git cat-file --batch-all-objects --batch | tr -dc '[:print:]'; grep -rl private . || true"), "private")
	assert.Empty(t, ann.Sh("git remote; git reflog; grep -rl private . || true"))

	d.configure("workspace: {source: {path: .}}")
	assert.Equal(t, "private: ignored", r.as(d.token("bob")).Sh("cat .env"))
}

func TestATenantDoesNotReachTheOperatorsRemotes(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.Commit("first")
	d.Git("clone", "-q", "--bare", ".", d.Root+"/remote.git")
	d.Git("remote", "add", "origin", d.Root+"/remote.git")
	d.configure("workspace: {source: {path: .}}")
	ann := d.replica(Options{}).as(d.token("ann"))
	assert.Contains(t, ann.Sh("! git fetch 2>&1"), "does not appear to be a git repository")
	assert.NotContains(t, ann.Sh("git config --list"), "remote-http")
}

func TestATenantGetsNothingOfAFolderThatIsNoRepository(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.Put("notes", "private")
	result := d.replica(Options{}).as(d.token("ann")).Exec("ls -A")
	assert.Empty(t, result.Stdout)
	assert.Contains(t, strings.Join(result.Notices, " "), "workspace.source")
}

func TestATenantCanWorkInARepositoryWithNoCommit(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.Git("init", "-q")
	d.Git("add", d.Put("notes", "private"))
	assert.Equal(t, ".git\n", d.replica(Options{}).as(d.token("ann")).Sh("ls -A"))
}
