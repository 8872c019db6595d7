package workspace_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

// A day is a script of what a user and an agent do, one step on a line:
//
//	user: SHELL, agent: SHELL    run in the project or the sandbox
//	apply [ARG...], pull [MODE]  ARG is a path, --no-commits or --branch=NAME
//	diff, undo, restore NAME, snapshot LABEL, setup: SHELL, fork NAME, in NAME, rm NAME
//	work, no work                whether removing the sandbox would lose anything
//	unseen: SHELL                run in the sandbox, by no call
//	exclude PATTERN...           set workspace.exclude, before the sandbox is made
//	edit: PATH LINE              the write tool
//	= TEXT                       the last step's output, with runs of spaces as one
//	~ TEXT, ! TEXT               the last step's output has the text; it was a conflict with the text
type day struct {
	*world
	boxes  map[string]*box
	box    *box
	output string
	failed error
}

// dayShell has the words that the scripts use. The files a and b have the lines 1 to 9.
const dayShell = `put() { sed "$2s/.*/$3/" "$1" >.new; cat .new >"$1"; rm .new; }
ci() { git add -A; git commit -qm "$1"; }
state() { git log --format=%s; git status --short; }
words() { cat "$@" | grep '[a-z]' || true; }
`

func runDay(t *testing.T, script string) {
	t.Helper()
	const lines = "1\n2\n3\n4\n5\n6\n7\n8\n9\n"
	d := &day{world: newRepository(t, map[string]string{"a": lines, "b": lines + "10\n", ".gitignore": ".env\n"}), boxes: map[string]*box{}}
	for line := range strings.Lines(strings.TrimSpace(script)) {
		line = strings.TrimSpace(line)
		word, rest, _ := strings.Cut(line, " ")
		switch word {
		case "=":
			require.NoError(t, d.failed)
			require.Equal(t, rest, strings.Join(strings.Fields(d.output), " "), line)
		case "~":
			require.Contains(t, d.output, rest)
		case "!":
			require.ErrorIs(t, d.failed, errs.Conflict, line)
			require.Contains(t, strings.ToLower(d.failed.Error()), rest)
			d.failed = nil
		default:
			require.NoError(t, d.failed, "before %s", line)
			d.step(word, rest)
		}
	}
	require.NoError(t, d.failed)
	gittest.Sh(t, d.dir, "git fsck --no-dangling; ! find .git -name '*.lock' -o -name 'tmp_*' | grep .")
}

func (d *day) step(word, rest string) {
	if word == "user:" {
		d.output = gittest.Sh(d, d.dir, dayShell+rest)
		return
	}
	if word == "exclude" {
		d.rules.Exclude = strings.Fields(rest)
		return
	}
	if d.box == nil {
		d.box = d.world.box("default", nil)
		d.boxes["default"] = d.box
	}
	b := d.box
	if word != "pull" && word != "in" && word != "undo" && word != "rm" {
		b.prepare()
	}
	switch word {
	case "agent:":
		d.output = gittest.Sh(d, b.dir, dayShell+rest)
		_, d.failed = b.Record(d.Context(), workspace.Cause{Author: "agent", Call: "exec: " + rest})
	case "unseen:":
		gittest.Sh(d, b.dir, dayShell+rest)
		_, d.failed = b.Capture(d.Context())
	case "edit:":
		path, line, _ := strings.Cut(rest, " ")
		foldertest.Put(d, b.dir, path, line+"\n")
		_, d.failed = b.Record(d.Context(), workspace.Cause{Edited: []string{path}})
	case "setup:":
		gittest.Sh(d, b.dir, dayShell+rest)
		_, d.failed = b.Save(d.Context(), checkpoint.Setup, workspace.Cause{})
	case "apply":
		d.apply(strings.Fields(rest))
	case "diff":
		d.output = b.diff(workspace.DiffRequest{})
	case "pull":
		var pulled workspace.Pulled
		mode := map[string]merge.Resolution{"markers": merge.Markers, "project": merge.KeepSource, "sandbox": merge.KeepTarget}[rest]
		pulled, d.failed = b.Pull(d.Context(), workspace.PullRequest{OnConflict: mode}, workspace.Cause{})
		d.output = strings.Join(pulled.Notes, " ")
	case "undo":
		_, d.failed = d.project.UndoApply(d.Context(), d.checkpoints, d.rules, workspace.UndoRequest{})
	case "restore":
		d.output = b.restore(rest).Notice
	case "snapshot":
		_, _, d.failed = b.Snapshot(d.Context(), workspace.SnapshotRequest{Label: rest}, workspace.Cause{})
	case "fork":
		d.boxes[rest] = b.fork(rest)
	case "in":
		d.box = d.boxes[rest]
	case "rm":
		d.failed = d.boxes[rest].Delete(d.Context())
	case "work", "no":
		require.Equal(d, word == "work", b.hasWork(), "%s %s", word, rest)
	default:
		d.Fatalf("no such step: %s", word)
	}
}

// apply also holds that a refusal changes nothing, and that the dry run has the plan that is carried out.
func (d *day) apply(words []string) {
	var request workspace.ApplyRequest
	for _, word := range words {
		if name, ok := strings.CutPrefix(word, "--branch="); ok {
			request.Branch = name
		} else if request.NoCommits = request.NoCommits || word == "--no-commits"; word[0] != '-' {
			request.Paths = append(request.Paths, word)
		}
	}
	before, dry := d.list(), request
	dry.DryRun = true
	shown, _ := d.box.Apply(d.Context(), dry, workspace.Cause{})
	require.Equal(d, before, d.list())
	var applied workspace.Applied
	if applied, d.failed = d.box.Apply(d.Context(), request, workspace.Cause{}); d.failed != nil {
		require.Equal(d, before, d.list())
	}
	require.Equal(d, shown.Digest, applied.Digest)
	d.output = strings.Join(append(append([]string{show(applied.Changed)}, applied.Surprises...), applied.Notes...), " ")
}

func runDays(t *testing.T, days map[string]string) {
	for name, script := range days {
		t.Run(name, func(t *testing.T) { runDay(t, script) })
	}
}

func TestCommitsLand(t *testing.T) {
	testenv.Slow(t)
	runDays(t, map[string]string{
		"around what the user has staged and not, and go back": `
			user: put a 1 staged; git add a; put a 5 unstaged; echo new >new; git add new
			agent: git stash -q; put a 9 fix; ci fix; git stash pop -q --index
			user: put b 1 later; git add b
			apply
			user: state; git diff --cached | grep '^+[a-z]'; words a
			= fix start MM a M b A new +staged +later +new staged unstaged fix
			undo
			user: state; git show :a | words; words a
			= start MM a M b A new staged staged unstaged
			work`,
		"on the user's newer commits, and both sides agree": `
			agent: put a 1 one; ci one; put a 3 two; git stash -q; put a 5 loose
			user: put a 9 mine; ci mine
			apply
			user: state; git rev-parse HEAD >../head
			= one mine start M a
			agent: state; words a; test $(git rev-parse HEAD) = $(cat ../head)
			= one mine start M a one loose mine`,
		"on a branch that the user took back": `
			user: put b 1 bad; ci bad
			agent: put a 1 fix; ci fix
			user: git reset -q --hard HEAD~
			apply
			user: state; words a b
			= fix start fix`,
		"squashed, on a branch that an apply with branch made": `
			agent: git switch -qc v; put a 1 one; ci one; put a 5 two; ci two; put b 1 loose
			apply --branch=v
			agent: git reset -q --soft HEAD~2; ci tidy
			work
			apply
			~ rewrites the history of the branch v
			user: git log --format=%s v
			= tidy start`,
		"after those that the user has pushed": `
			agent: put a 1 one
			apply --branch=pr
			user: git update-ref refs/remotes/hub/pr pr
			agent: put a 5 two
			apply --branch=pr
			agent: put a 9 three
			apply --branch=pr
			~ replaces the last commit
			user: git rev-list --count hub/pr..pr; git rev-list --count pr..hub/pr; git show pr:a | words
			= 1 0 one two three`,
		"on a pushed branch, which a pull does not rebase": `
			agent: git switch -qc v; put a 1 one; ci one
			apply
			user: git update-ref refs/remotes/hub/v v; put b 1 mine; ci mine
			pull
			agent: put a 5 two; ci two
			pull
			agent: git merge -q --no-edit main
			apply
			user: git rev-list --count v..hub/v; git rev-list --count v..main
			= 0 0`,
		"and are undone past a branch that is gone": `
			agent: put a 1 one
			apply
			agent: put b 1 two
			apply --branch=task
			user: git branch -qD task
			undo
			user: state
			= start`,
		"with their messages, though all of their lines conflict": `
			agent: put a 1 agent; ci retitle
			user: put a 1 user; ci user
			pull markers
			agent: git checkout -q a; put a 1 both; git commit -qa --amend --no-edit
			apply
			user: state; words a
			= retitle user start both`,
		"not where they conflict": `
			agent: put a 1 agent; put b 1 agent; ci agent
			user: put a 1 user; ci user
			apply
			! on_conflict "markers"
			pull markers
			apply
			! conflict markers
			agent: git checkout -q a; put a 1 both; ci settle
			apply
			user: state; words a b
			= settle agent user start both agent`,
		"rewritten, while the branch has not moved": `
			user: git switch -qc topic; put a 1 topic; ci topic; git switch -q main; put b 1 main; ci main; git switch -q topic
			agent: git rebase -q main
			apply
			~ rewrites the history of the branch topic
			user: state; words b
			= topic main start main
			agent: git commit -q --amend -m better
			user: put a 9 more; ci more
			apply
			! has since moved
			pull
			apply
			user: state
			= more better main start`,
		"on another branch, with the working tree left alone": `
			agent: git switch -qc work; put a 1 one; ci one; put b 1 loose
			apply
			! commit them in the sandbox
			agent: ci two
			apply
			user: state; git log --format=%s work
			= start two one start
			no work
			apply
			=
			undo
			user: git branch
			= * main
			work`,
		"on the branch that the user left": `
			agent: put a 1 one; ci one
			user: git switch -qc release; put b 1 release; ci release
			apply
			user: state; words a; git log --format=%s main
			= release start one start
			agent: state; words a b; git log --format=%s main
			= release start release one start`,
		"on the user's branch while the sandbox is on another": `
			agent: put a 1 one; ci one; git switch -qc next; put b 1 two; ci two
			apply
			user: state; words a b; git log --format=%s next
			= one start one two one start`,
		"not on a branch of another worktree": `
			user: git worktree add -q ../side -b side
			agent: git switch -q --ignore-other-worktrees side; put a 1 one; ci one
			apply
			! checked out`,
		"as a backport, and as a rebase of another branch": `
			user: git branch release; git switch -qc topic; put b 1 topic; ci topic; git switch -q main; put a 1 fix; ci fix
			agent: git switch -q release; put b 9 prepare; ci prepare; git cherry-pick main >/dev/null; git rebase -q main topic; git switch -q main
			work
			user: put a 9 later; ci later
			apply
			user: git log --format=%s release; git log --format=%s topic
			= fix prepare start topic fix start`,
		"not on a branch that the user is rebasing": `
			user: git worktree add -q ../side -b side; cd ../side; put b 1 side; ci side; ! git rebase -q -x false HEAD~ >/dev/null 2>&1
			agent: git switch -q --ignore-other-worktrees side; put a 1 one; ci one
			apply
			! rebasing`,
		"not over what is only staged": `
			user: put a 1 staged; git add a; put a 1 1
			agent: put a 1 agent; ci agent
			apply
			! staged lines that are in no file`,
		"and only a restore takes them back": `
			user: echo notes >notes
			agent: ci all
			apply
			agent: git reset -q --hard HEAD~
			apply
			! went back`,
		"not from no branch": `
			agent: git switch -q --detach; put a 1 one; ci one
			apply
			! git switch -c
			apply --branch=saved
			no work`,
		"later, after the files": `
			agent: put a 1 one; ci one
			apply --no-commits
			~ These stay in the sandbox: the branch main
			user: state
			= start M a
			apply
			user: state
			= one start`,
		"as the first": `
			user: rm -rf .git; git init -q
			agent: ci first
			apply
			user: state
			= first
			undo
			user: git status --short
			= ?? .gitignore ?? a ?? b`,
		"in a submodule": `
			user: git init -q ../lib; (cd ../lib; echo 1 >x; ci lib); git submodule -q add ../lib lib; ci sub; git -C lib switch -q --detach
			agent: cd lib; echo 2 >x; ci inner; cd ..; ci bump
			apply
			user: state; cd lib; state
			= bump sub start inner lib
			no work`,
		"with a warning of the user's own files": `
			user: echo key >keys; echo key >.env
			agent: git add -f .env; ci all; git rm -q --cached .env; git commit -qm oops
			apply --branch=work
			~ untracked or ignored in the project: .env, keys.`,
		"and are not undone under a newer one": `
			agent: put a 1 one; ci one
			apply
			user: put b 1 mine; ci mine
			undo
			! has moved`,
	})
}

func TestUncommittedWorkLandsOnlyWhereItWasMade(t *testing.T) {
	testenv.Slow(t)
	runDays(t, map[string]string{
		"commits of a branch that the sandbox left overwrite no uncommitted lines": `
			agent: put a 1 old; ci old; git switch -qc topic HEAD~; put a 1 new
			apply a
			apply
			! switch to that branch
			user: words a
			= new`,
		"a branch that got only the user's commit is no work of the sandbox's": `
			user: put a 1 mine; ci mine
			apply --branch=side
			agent: git checkout -q HEAD~; put a 1 one
			user: put b 1 more; ci more
			pull
			! 1 conflict in a`,
		"a switch back to a branch that a pull could not join": `
			agent: put a 1 one; ci one; git switch -qc topic HEAD~; put b 1 two; ci two
			user: put a 1 mine; put a 9 kept; ci mine
			pull
			agent: git switch -q main
			pull sandbox
			apply
			user: words a
			= one kept`,
		"an older commit": `
			user: put a 1 last; ci last
			agent: git checkout -q HEAD~; put a 9 fix
			diff
			= m:a
			apply
			! with no branch, and the project on the branch main
			pull
			agent: git reset -q HEAD~
			apply
			! went back to an older commit
			agent: git reset -q ORIG_HEAD
			apply
			user: state; words a
			= last start M a last fix`,
		"a rebase of the user's": `
			user: git switch -qc topic; put a 1 topic; ci topic; git switch -q main; put a 1 main; ci main
			agent: put b 1 fix
			user: ! git rebase -q topic >/dev/null 2>&1
			apply
			! in the middle of a rebase
			user: git rebase --abort
			apply
			= m:b`,
		"a merge of the user's that the sandbox finishes": `
			user: git switch -qc topic; put a 1 topic; put b 1 topic; ci topic; git switch -q main; put a 1 main; ci main; ! git merge -q topic >/dev/null
			agent: git checkout -q --ours a; put a 1 both; ci merged
			apply
			! in the middle of a merge
			user: git merge --abort
			apply
			user: git log -1 --format=%s; git status --short; words a b
			= merged both topic`,
		"a bisect in the sandbox": `
			agent: git bisect start; put a 1 fix
			apply
			! finish or abort the bisect
			pull
			! finish or abort the bisect`,
		"another repository": `
			agent: put a 1 fix
			user: rm -rf .git; git init -q; echo other >other; ci other
			apply
			! unrelated repository
			pull
			apply
			user: state
			= other M a`,
	})
}

func TestARewrittenUntrackedFile(t *testing.T) {
	testenv.Slow(t)
	const notes, refused = "user: echo my thoughts >notes\n", "\napply\n! 1 conflict in notes"
	runDays(t, map[string]string{
		"by a plain command":   notes + "agent: echo other >notes; git status -s\napply\n~ replaces most\nuser: cat notes\n= other",
		"by a generator":       notes + "agent: rm notes; echo other >notes\napply\n~ m:notes",
		"that an apply made":   "agent: echo first >out\napply\nagent: git clean -qf; echo second >out\napply\n= m:out",
		"and applied before":   notes + "agent: git clean -qf; echo first >notes\napply notes\nagent: git clean -qf; echo second >notes\napply\n~ m:notes",
		"after git clean":      notes + "agent: git -C . clean -qf; echo other >notes" + refused,
		"after a hidden clean": notes + "user: echo x >more; git config alias.tidy 'clean -qf'\nagent: git tidy; echo other >notes" + refused,
		"by no known command":  notes + "unseen: git clean -qf; echo other >notes" + refused,
	})
}

func TestAnExcludedFileIsNotDeletedByACommit(t *testing.T) {
	testenv.Slow(t)
	const start = "user: mkdir data; echo 1 >data/x; ci data\nexclude data/ /b\n"
	const kept = "\nuser: git status --short; git ls-files -t\n= H .gitignore H a H b H data/x"
	runDays(t, map[string]string{
		"commit -a": start + "agent: git status --short\n=\nagent: put a 1 fix; git commit -qam fix\napply\n= m:a" + kept,
		"after a pull, a reset and a fork": start + `agent: put a 1 one; ci one
			user: put b 1 mine; ci mine
			pull
			agent: git reset -q --hard; test ! -e b
			fork try
			in try
			agent: put a 2 two; ci two
			apply` + kept,
		"with an index made anew": start + `agent: rm .git/index; git reset -q; put a 1 fix; ci fix
			apply
			! 2 conflicts in b, data/x
			apply --branch=work
			! workspace.exclude
			agent: git reset -q HEAD~ -- b data/x; git update-index --skip-worktree b data/x; git commit -qam back
			apply` + kept,
	})
}

func TestTheUsersUncommittedWorkStays(t *testing.T) {
	testenv.Slow(t)
	const morning = "user: put a 1 morning; echo notes >notes; rm b\n"
	const whole = "\nuser: git status --short; words a notes\n= M a D b ?? notes morning notes"
	runDays(t, map[string]string{
		"stash":           morning + "agent: git stash -qu\ndiff\n=\napply\n~ keeps its uncommitted work in a, b, notes" + whole,
		"reset and clean": morning + "agent: git reset -q --hard; git clean -qf\nno work\napply" + whole,
		"a wreck":         morning + "agent: rm -rf .git a notes\napply" + whole,
		"stash and edit":  morning + "agent: git stash -qu; put a 9 fix\napply\nuser: words a notes\n= morning fix notes",
		"stash and move":  morning + "agent: git stash -q; git mv a c\napply\nuser: words c\n= morning",
		"stash, pull and pop": morning + `agent: git stash -qu
			user: echo x >other
			pull
			agent: git stash pop -q; put a 1 evening
			apply
			= m:a`,
		"the same lines": morning + `agent: git stash -q; put a 1 fix
			apply
			! 1 conflict in a
			pull sandbox
			apply
			user: words a
			= fix`,
		"a reset and an edit next to it":             morning + "agent: git reset -q --hard; put a 2 fix\napply\n! 1 conflict in a",
		"moved by an apply":                          morning + "agent: mv notes moved\napply\nagent: git stash -qu\napply\nuser: cat moved\n= notes",
		"cleaned and written in one command":         morning + "agent: git clean -qf; seq 99 >notes\napply\n! 1 conflict in notes\napply notes\n= m:notes",
		"the same, restored and edited":              morning + "agent: git clean -qf; echo x >notes\nedit: notes y\nrestore previous\nedit: notes z\napply\n! 1 conflict in notes",
		"the same, and settled in a pull":            morning + "agent: git clean -qf; echo x >notes\nuser: echo more >>notes\npull sandbox\napply\nuser: cat notes\n= x",
		"replaced by the write tool":                 morning + "edit: notes x\napply\n~ replaces most of what is in untracked files of the project: notes",
		"added to by a command":                      morning + "agent: seq 99 >>notes\napply\n= m:notes",
		"dropped long ago":                           morning + "agent: git clean -qf\nedit: notes x\n" + strings.Repeat("edit: busy 1\nedit: busy 2\n", 105) + "apply\n! 1 conflict in notes",
		"edited long ago":                            morning + "agent: put a 1 evening\n" + strings.Repeat("edit: busy 1\nedit: busy 2\n", 105) + "apply\nuser: words a\n= evening",
		"cleaned before a fork whose source is gone": morning + "agent: git clean -qf\nedit: notes x\nfork try\nin try\nrm default\napply\n! 1 conflict in notes",
		"checked out before such a fork":             morning + "agent: git checkout -q a\nagent: put a 1 fix; git add a\nfork try\nin try\nrm default\napply\n! 1 conflict in a",
		"added to before such a fork":                morning + "agent: put a 9 fix; echo x >>notes\nfork try\nin try\nrm default\napply\nuser: words a notes\n= morning fix notes x",
		"a reset to a commit that has the file": `
			agent: echo first >new; ci add; git rm -q new; ci remove
			user: echo mine >new
			pull
			agent: git reset -q --hard HEAD~
			pull
			apply
			user: cat new
			= mine`,
		"before a fork": morning + `agent: git checkout -q a
			agent: put a 9 fix; git commit -qm fix a
			fork other
			in other
			apply
			user: words a
			= morning fix`,
		"committed since": morning + `agent: git stash -qu
			user: ci all
			pull
			apply
			user: state
			= all start`,
		"unless it is named":      morning + "agent: rm notes\napply\napply notes\n= d:notes",
		"unless it is edited":     morning + "agent: put a 1 1; mv notes moved; echo more >>moved\napply\n= m:a a:moved d:notes",
		"unless an apply made it": "agent: put a 1 one; echo new >new\napply\nagent: git checkout -q a; rm new\napply\n= m:a d:new",
		"a sparse checkout": `
			user: mkdir in out; echo 1 | tee in/x out/x out/y; ci more
			agent: git sparse-checkout set in; echo 2 >in/x
			user: echo 3 >out/x; ci later
			pull
			agent: git status --short; ls
			= M in/x a b in
			apply
			= m:in/x`,
	})
}

func TestTheBase(t *testing.T) {
	testenv.Slow(t)
	runDays(t, map[string]string{
		"a restore takes an applied commit back": `
			snapshot before
			agent: put a 1 one; ci one
			apply
			restore before
			apply
			~ rewrites the history
			user: state
			= start
			restore previous
			apply
			user: state
			= one start`,
		"a file that both sides deleted stays away": `
			agent: echo new >new
			apply
			snapshot with
			agent: rm new; put a 1 one
			user: rm new
			apply
			restore with
			apply
			= m:a`,
		"a restore rewinds over a pull, and not over the apply after it": `
			snapshot before
			user: put a 9 mine; echo mine >mine
			agent: put a 1 one; echo more >>mine
			apply
			restore before
			~ What was applied to mine builds on a later pull
			apply
			user: words a mine
			= mine mine more`,
		"an apply of a fork counts for what its siblings share": `
			agent: echo shared >junk; seq 9 >new
			fork left
			fork right
			in left
			agent: put new 1 left
			apply
			in right
			rm left
			user: rm junk
			agent: put new 9 right
			apply
			user: ls; words new
			= a b new left right
			in default
			no work`,
		"but not for what one has thrown away": `
			agent: echo shared >new
			fork try
			restore base
			in try
			apply
			in default
			apply
			=`,
		"and its undo too": `
			agent: echo shared >new
			fork try
			in try
			apply
			in default
			no work
			undo
			apply
			= a:new`,
	})
}

func TestTheNextTaskStartsClean(t *testing.T) {
	testenv.Slow(t)
	const followed = "\nuser: put b 9 later; ci later\nagent: git status -sb; git log -1 --format=%s\n= ## main later\nno work"
	runDays(t, map[string]string{
		"after the user's own commit": "agent: put a 1 one; ci one\napply --no-commits\nuser: ci mine; put a 1 edited; ci edit" + followed,
		"after a squash of uncommitted work, and an edit of it": `agent: put a 1 one; ci one; put a 5 loose
			apply --branch=task
			user: git merge -q --squash task >/dev/null; ci squash; git branch -qD task; put a 5 edited; ci edit` + followed,
		"after a squash of a commit with more of its file": `agent: echo a >k; ci one; echo b >>k
			apply --branch=task
			user: git merge -q --squash task >/dev/null; ci squash; echo c >>k; ci edit` + followed,
		"after a rebase of its own branch": `agent: git switch -qc work; put a 1 one; ci one; put a 5 two; ci two
			apply
			user: put b 1 mine; ci mine; git rebase -q main work; git switch -q main; git merge -q work; git branch -qd work` + followed,
		"after a set-up that wrote a file": "setup: put b 9 generated; echo x >made\nuser: put a 1 mine\nagent: true" + strings.Replace(followed, "main later", "main ?? made later", 1),
		"and a second branch does not repeat the first": `agent: put a 1 one; ci one
			apply --branch=first
			agent: put b 1 two; ci two
			user: git merge -q --squash first >/dev/null; ci squash
			apply --branch=second
			user: git log --format=%s second
			= two squash start`,
		"and work that was delivered and then dropped is not reverted": `agent: put a 1 one
			apply --branch=task
			agent: git checkout -q a; put b 1 next
			user: git merge -q task
			apply
			= m:b`,
	})
}

func TestLargeFilesComeAlong(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedProgram(t, "git-lfs")
	runDay(t, `
		user: git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; seq 100 >old.bin; ci track
		agent: seq 200 >old.bin; ci one; seq 300 >old.bin; ci two; seq 400 >new.bin
		user: put a 1 mine; ci mine
		apply --branch=work
		apply
		user: state; git stash -qu; git switch -q --detach main~; wc -l <old.bin; git switch -q work; wc -l <new.bin
		= two one mine track start ?? new.bin 200 400`)
}

func TestCommitsLandWhereGitConvertsFiles(t *testing.T) {
	testenv.Slow(t)
	runDay(t, `
		user: git config filter.up.clean 'tr a-z A-Z | sed p'; git config filter.up.smudge 'uniq | tr A-Z a-z'; printf '* text eol=crlf\nb filter=up -text\n' >.gitattributes
		user: git add --renormalize .; ci convert; rm a b; git checkout -q .
		agent: put b 1 one; printf 'one\r\n' >>a; ci one
		apply --branch=task
		user: git merge -q --squash task >/dev/null; ci squash; put b 1 edited; ci edit
		agent: git checkout -q a; rm b; state; words a
		= edit squash convert start D b one
		apply
		= d:b`)
}

func TestCommitsLandInAReftableRepository(t *testing.T) {
	testenv.Slow(t)
	gittest.NeedReftable(t)
	runDay(t, `
		user: rm -rf .git; git init -q --ref-format=reftable; ci start
		agent: put a 1 one; ci one
		user: put b 1 mine; ci mine
		apply
		agent: state
		= one mine start
		undo
		work
		restore base
		agent: state
		= mine start`)
}

func TestABranchThatMovesDuringTheApprovalStopsTheApply(t *testing.T) {
	testenv.Slow(t)
	for _, meddle := range []string{"git commit -q --allow-empty -m later", "git switch -qc other", "touch .git/index.lock"} {
		w := newRepository(t, map[string]string{"a": "0\n"})
		b := w.box("default", nil)
		gittest.Sh(t, b.dir, "echo 1 >a; git commit -qam own")
		var want map[string]string
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, func(*workspace.Plan) error {
			gittest.Sh(t, w.dir, meddle)
			want = w.list()
			return nil
		})
		require.ErrorIs(t, err, errs.Conflict, meddle)
		assert.Equal(t, want, w.list(), meddle)
	}
}

func TestARefusalIsWordedForItsReader(t *testing.T) {
	w := newRepository(t, map[string]string{"a": "0\n"})
	b := w.box("default", nil)
	b.write("a", "1\n")
	gittest.Sh(t, w.dir, "git switch -qc release; git commit -q --allow-empty -m release")
	for command, want := range map[string]string{"": "Call pull, which", "sandbox-mcp": "run `sandbox-mcp apply --branch NAME`"} {
		_, err := b.Apply(t.Context(), workspace.ApplyRequest{Audience: workspace.Audience{Command: command}}, workspace.Cause{})
		assert.Contains(t, fmt.Sprint(err), want)
	}
}
