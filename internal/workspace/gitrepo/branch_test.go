package gitrepo_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv"
)

// guestIn stands in for a sandbox with a plain folder.
func guestIn(dir string, env ...string) gitrepo.Guest {
	return gitrepo.Guest{
		Run: func(ctx context.Context, script string) (string, error) {
			cmd := exec.CommandContext(ctx, "sh", "-c", script)
			cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
			out, err := cmd.Output()
			if exit, ok := errors.AsType[*exec.ExitError](err); ok {
				err = fmt.Errorf("%s", exit.Stderr)
			}
			return string(out), err
		},
		Open: func(_ context.Context, path string) (io.ReadCloser, error) { return os.Open(path) },
	}
}

// A branchApply is an apply of a sandbox's folder to a branch.
type branchApply struct {
	gitrepo.BranchRequest
	project, owner, box string
	base                tree.Hash
	dryRun              bool
	confirm             func() // runs between the plan and the write
}

// branching copies the project, runs a script in the copy, and returns that with a request for it.
func (w *world) branching(script string) (string, branchApply) {
	base, _ := w.sanitize("main")
	box := w.store.Write(base)
	w.sh(box, script)
	request := gitrepo.BranchRequest{Branch: "agent/work", Sandbox: "it's", Guest: guestIn(box), Covers: func(string) bool { return true }}
	require.NoError(w, tree.Diff(w.Context(), w.store, base, w.store.Scan(box), func(d tree.Delta) error {
		if d.Operation() != "" && !tree.InGit(d.Path) && d.Path != "b.log" {
			request.Changes = append(request.Changes, tree.Change{Path: d.Path, Operation: d.Operation()})
		}
		return nil
	}))
	return box, branchApply{BranchRequest: request, project: "main", owner: "one", box: box, base: base}
}

func (w *world) try(a branchApply) (gitrepo.BranchPlan, error) {
	sides := w.sides(a.project, a.owner, a.base, a.box)
	defer sides.Close()
	plan, err := sides.PlanBranch(a.BranchRequest)
	if err != nil || a.dryRun || plan.Old == plan.New {
		return plan, err
	}
	if a.confirm != nil {
		a.confirm()
	}
	require.NoError(w, sides.Publish([]gitrepo.Landing{plan.Landing}))
	return plan, gitrepo.Moves{plan.Move}.Make(w.Context(), w.path(a.project))
}

func (w *world) apply(a branchApply) gitrepo.BranchPlan {
	w.Helper()
	plan, err := w.try(a)
	require.NoError(w, err)
	return plan
}

// refuses checks the class of a failure, and that it changed no file of the project.
func (w *world) refuses(class error, a branchApply) {
	w.Helper()
	before := w.store.Describe(w.store.Scan(w.path("main")))
	_, err := w.try(a)
	require.ErrorIs(w, err, class)
	require.Equal(w, before, w.store.Describe(w.store.Scan(w.path("main"))))
}

func changes(plan gitrepo.BranchPlan) (all []string) {
	for _, d := range plan.Changes {
		all = append(all, string(d.Operation())+" "+d.Path)
	}
	return all
}

func subjects(commits []gitrepo.Commit) (all []string) {
	for _, c := range commits {
		all = append(all, c.Subject)
	}
	return all
}

func TestApplyBranch(t *testing.T) {
	w := newWorld(t)
	w.sh("main", `echo '*.log' >.gitignore; git add .; commit old; echo mine >>start; echo mine >notes; mkdir .git/hooks
for hook in reference-transaction post-index-change; do printf '#!/bin/sh\ntouch "$HOME/ran"' >.git/hooks/$hook; chmod +x .git/hooks/$hook; done`)
	box, request := w.branching(`commit own; rm old; echo x >"it's new"; echo x >a.log; echo x >b.log; rm "$HOME/ran"`)
	request.Force = []string{"a.log"}
	project, workspace := w.store.Scan(w.path("main")), w.store.Describe(w.store.Scan(box))

	request.dryRun = true
	plan := w.apply(request)
	assert.Equal(t, project, w.store.Scan(w.path("main")))
	request.dryRun = false
	result := w.apply(request)
	assert.Equal(t, plan.Digest, result.Digest)
	assert.Equal(t, []string{"Uncommitted changes of the sandbox it's", "own"}, subjects(result.Commits))
	assert.Equal(t, []string{"added a.log", "added it's new", "deleted old", "added own"}, changes(result))
	assert.Equal(t, workspace, w.store.Describe(w.store.Scan(box)))
	assert.Equal(t, result.New+"\n M start\n?? notes", w.sh("main", `test ! -e "$HOME/ran"; git fsck; git rev-parse agent/work; git status --short`))

	request.Guest = guestIn(box, "GIT_COMMITTER_DATE=2001-01-01T00:00:00")
	again := w.apply(request)
	assert.Equal(t, result.New, again.New, "a commit that differs in its date alone replaces nothing")
	assert.Equal(t, []string{"start", "notes"}, again.LeftOut)
	w.sh(box, "echo y >own")
	assert.Equal(t, []string{"modified own"}, changes(w.apply(request)))
}

func TestApplyBranchInOtherRepositories(t *testing.T) {
	testenv.Slow(t)
	for name, c := range map[string]struct{ setup, sandbox, later, files, submodules string }{
		"no commits yet":    {setup: "rm -rf .git; git init -q", sandbox: "touch x", files: "x"},
		"sha256":            {setup: "rm -rf .git; git init -q --object-format=sha256; commit start", sandbox: "commit own; touch x", files: "own start x"},
		"project moved on":  {sandbox: "commit own", later: "commit later; git gc -q", files: "own start"},
		"shallow":           {setup: "commit two; cd ..; mv main full; git clone -q --depth 1 file://$PWD/full main", sandbox: "touch x", files: "start two x"},
		"worktree":          {setup: "cd ..; mv main top; git -C top worktree add -q ../main -b side", sandbox: "commit own", files: "own start"},
		"no identity":       {sandbox: "git config user.useConfigOnly true; git config user.name ''; touch x", files: "start x"},
		"submodule":         {setup: withSubmodule, sandbox: "echo x >deps/lib/lib", files: ".gitmodules deps start", submodules: "deps/lib"},
		"absent submodule":  {setup: withSubmodule + "git submodule -q deinit deps/lib", sandbox: "touch deps/lib/x", files: ".gitmodules deps start", submodules: "deps/lib/x"},
		"nested":            {sandbox: "git init -q empty; git init -q full; touch x empty/x; cd full; commit x", files: "start x", submodules: "empty full"},
		"sparse":            {setup: "mkdir out; commit out/x; git sparse-checkout set in", sandbox: "mkdir new; touch new/x", files: "new out start"},
		"assume unchanged":  {setup: "commit two; git update-index --assume-unchanged two", sandbox: "rm two", files: "start"},
		"skip worktree":     {setup: "commit two; git update-index --skip-worktree two", sandbox: "rm two", files: "start"},
		"commit taken back": {sandbox: "commit own; commit debug; rm debug", files: "own start"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sh("main", c.setup)
			_, request := w.branching(c.sandbox)
			w.sh("main", c.later)
			assert.Equal(t, c.submodules, strings.Join(w.apply(request).NotCarried, " "))
			assert.Equal(t, c.files, w.sh("main", "git fsck --no-dangling 2>/dev/null; echo $(git ls-tree --name-only agent/work)"))
		})
	}
}

func TestApplyBranchRefusesUnmergedFiles(t *testing.T) {
	w := newWorld(t)
	_, request := w.branching(`git checkout -qb side; echo 1 >start; git commit -qam 1; git checkout -q main; echo 2 >start; git commit -qam 2; ! git merge side`)
	w.refuses(errs.Conflict, request)
}

func TestApplyBranchLeavesTheUsersBranchesAlone(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	_, request := w.branching("commit own")
	with := func(branch string) branchApply { r := request; r.Branch = branch; return r }
	for _, name := range []string{"", "-x", "HEAD", "a..b", "a b", "@{-1}"} {
		w.refuses(errs.InvalidArgument, with(name))
	}
	for _, name := range []string{"moved", "out", "ours"} {
		w.apply(with(name))
	}
	w.sh("main", "git branch mine; git branch -f moved HEAD; git worktree add -q ../out out")
	for _, name := range []string{"main", "mine", "mine/sub", "moved", "out"} {
		w.refuses(errs.Conflict, with(name))
	}
	request.owner = "another"
	w.refuses(errs.Conflict, with("ours"))

	request.confirm = func() { w.sh("main", "git branch agent/work") }
	_, err := w.try(request)
	require.ErrorIs(t, err, errs.Conflict)
}

func TestApplyBranchChecksWhatArrives(t *testing.T) {
	w := newWorld(t)
	_, request := w.branching(`git update-ref HEAD $(git commit-tree -p HEAD -m bad $(printf '040000 tree %s\t.git' $(git rev-parse HEAD:) | git mktree))`)
	w.refuses(errs.Corrupt, request)

	box, request := w.branching("commit own; touch loose")
	honest := request.Guest
	request.Guest.Open = func(ctx context.Context, path string) (io.ReadCloser, error) {
		if strings.HasSuffix(path, "/pack") {
			w.sh(box, "git pack-objects -q --stdout </dev/null >"+path)
		}
		return honest.Open(ctx, path)
	}
	w.refuses(errs.Corrupt, request)

	request.Guest = guestIn(box, "PATH=/nowhere")
	w.refuses(errs.Unavailable, request)
	request.Guest = guestIn(t.TempDir())
	w.refuses(errs.InvalidArgument, request)
	w.sh("main", "mkdir inner")
	request.Guest, request.project = honest, "main/inner"
	w.refuses(errs.InvalidArgument, request)
}
