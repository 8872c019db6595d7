package workspace_test

import (
	"testing"

	"sandbox-mcp/test/testenv"
)

func TestWhatARemoteHasIsNeverRewritten(t *testing.T) {
	testenv.Slow(t)
	runDays(t, map[string]string{
		"by a pull on a pushed branch": `
			agent: git switch -qc work; put a 1 fix; ci fix; git update-ref refs/remotes/origin/work HEAD; put a 3 more; ci more; put a 5 loose
			user: put a 9 mine; ci mine
			pull
			~ merged in
			agent: git merge-base --is-ancestor origin/work HEAD; git branch --show-current; git status --short; words a
			= work M a fix more loose mine
			pull
			agent: git rev-list --count --merges HEAD; git commit -qam loose
			= 1
			apply
			user: git show work:a | words; words a
			= fix more loose mine mine`,
		"by an apply of fetched commits": `
			agent: put a 1 theirs; ci theirs; git update-ref refs/remotes/origin/main $(git commit-tree -p HEAD -m newer 'HEAD^{tree}')
			agent: git rev-parse HEAD >id; put a 3 fix; ci fix
			user: put a 9 mine; ci mine
			apply
			user: git merge-base --is-ancestor $(cat id) HEAD; git status --short; words a
			= theirs fix mine
			agent: git status --short; words a; git rev-list --count --merges HEAD
			= theirs fix mine 1
			no work`,
		"and a conflict writes nothing": `
			agent: put a 1 fix; ci fix; git update-ref refs/remotes/origin/main HEAD
			user: put a 1 mine; ci mine
			apply
			! conflict
			pull markers
			agent: git merge-base --is-ancestor origin/main HEAD; grep -c -e fix -e mine -e '<<<<' a
			= 3`,
	})
}

func TestAPullKeepsTheNewerRemoteTrackingBranch(t *testing.T) {
	testenv.Slow(t)
	runDay(t, `
		user: git update-ref refs/remotes/origin/x HEAD; git update-ref refs/remotes/origin/y HEAD
		user: for n in one two; do put a 1 $n; ci $n; done
		agent: put b 1 loose; git update-ref refs/remotes/origin/x HEAD; git update-ref refs/remotes/origin/y HEAD~
		user: git update-ref refs/remotes/origin/x HEAD~; git update-ref refs/remotes/origin/y HEAD
		pull
		agent: git log --no-walk=unsorted --format=%s origin/x; git log -1 --format=%s origin/y
		= two two`)
}
