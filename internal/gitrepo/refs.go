package gitrepo

import (
	"context"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/tree"
)

const (
	maxLooseRefs = 100_000
	maxRefSize   = 4096
	maxSymbolic  = 5
	symbolic     = "ref: "
	// projectRefs holds the project's version of a ref that the sandbox has its own of.
	projectRefs = "refs/project/"
)

// refs maps HEAD and each ref's name to an object's name, or to [symbolic] and another ref's.
type refs map[string]string

func (r *reader) refs(gitDir tree.Entry) refs {
	all := refs{}
	for line := range strings.Lines(r.text(r.at(gitDir, "packed-refs"))) {
		if object, name, _ := strings.Cut(strings.TrimSpace(line), " "); isObjectName(object) && isRefName(name) {
			all[name] = object
		}
	}
	loose := r.at(gitDir, "refs")
	if loose.Count > maxLooseRefs {
		r.fail(errs.LimitExceeded.Errorf("a repository has more than %d loose refs; run `git pack-refs --all`", maxLooseRefs))
	}
	note := func(name string, file tree.Entry) {
		if file.Kind == tree.File && file.Size <= maxRefSize && !strings.HasSuffix(name, ".lock") {
			all[name] = strings.TrimSpace(r.text(file))
		}
	}
	r.diff(tree.Entry{}, loose, func(d tree.Delta) bool {
		note("refs/"+d.Path, d.New)
		return true
	})
	note("HEAD", r.at(gitDir, "HEAD"))
	return all
}

func isRefName(name string) bool { return strings.HasPrefix(name, "refs/") && tree.ValidPath(name) }

// branch returns the ref that HEAD stands for, or "" if it is detached.
func (r refs) branch() string {
	if name, ok := strings.CutPrefix(r["HEAD"], symbolic); ok && isRefName(name) {
		return name
	}
	return ""
}

// head returns HEAD's commit, or "" before the first.
func (r refs) head() string {
	value := r["HEAD"]
	for range maxSymbolic {
		name, ok := strings.CutPrefix(value, symbolic)
		if !ok {
			return value
		}
		value = r[name]
	}
	return ""
}

// Head returns the commit that a state has checked out, or "" before the first. Where the refs are a
// reftable it is "HEAD".
func Head(ctx context.Context, objects merge.Objects, state tree.Hash) (string, error) {
	r := &reader{ctx: ctx, objects: objects}
	gitDir := r.at(folder(state), ".git")
	if r.at(gitDir, tableList).Exists() {
		return "HEAD", r.err
	}
	if head := r.refs(gitDir).head(); isObjectName(head) {
		return head, r.err
	}
	return "", r.err
}

// isCopy reports whether a ref only mirrors what is kept elsewhere.
func isCopy(name string) bool {
	return strings.HasPrefix(name, "refs/remotes/") || strings.HasPrefix(name, "refs/prefetch/") || strings.HasPrefix(name, projectRefs)
}

// HasOwnWork reports whether any repository of the base has, in the workspace, another HEAD, or a branch,
// tag or stash at a commit that none of the base's refs names. The index, fetching and repacking do not
// count. Nor does a repository in a folder that the base lacks, whose files speak for it.
func HasOwnWork(ctx context.Context, objects merge.Objects, base, workspace tree.Hash) (bool, error) {
	return (&reader{ctx: ctx, objects: objects}).anyOwnWork(base, workspace)
}

// HasNews is [HasOwnWork] for two states of the project, apart from the branches that [ApplyBranch] set.
func HasNews(ctx context.Context, objects merge.Objects, before, after tree.Hash) (bool, error) {
	return (&reader{ctx: ctx, objects: objects, skipApplied: true}).anyOwnWork(before, after)
}

func (r *reader) anyOwnWork(base, workspace tree.Hash) (own bool, _ error) {
	r.diff(folder(base), folder(workspace), func(d tree.Delta) bool {
		if d.New.Name == ".git" {
			own = own || r.ownWork(d.Old, d.New)
			return false
		}
		return !own && d.Old.Kind == tree.Dir && d.New.Kind == tree.Dir
	})
	return own, r.err
}

// HasNestedWork is [HasOwnWork] for submodules and other repositories beneath the outermost.
func HasNestedWork(ctx context.Context, batch merge.Batch, base, workspace tree.Hash) (bool, error) {
	w := newWriter(ctx, batch)
	outer := w.edit(folder(workspace))
	for _, name := range []string{".git/HEAD", ".git/refs", ".git/packed-refs"} {
		outer.change(name, w.at(folder(workspace), name), w.at(folder(base), name))
	}
	if workspace = outer.done().Hash; w.err != nil {
		return false, w.err
	}
	return HasOwnWork(ctx, batch, base, workspace)
}

// LacksWork is [HasOwnWork] against the project's present files, which may lack a repository altogether.
// taken comes from [Taken].
func LacksWork(ctx context.Context, objects merge.Objects, project, workspace tree.Hash, taken string) (bool, error) {
	r, lacks := &reader{ctx: ctx, objects: objects, taken: taken}, false
	r.diff(folder(project), folder(workspace), func(d tree.Delta) bool {
		if d.New.Name == ".git" {
			lacks = lacks || r.ownWork(d.Old, d.New) || !r.at(d.Old, "modules").Exists() && r.at(d.New, "modules").Exists()
			return false
		}
		return !lacks && d.New.Kind == tree.Dir
	})
	return lacks, r.err
}

// ownWork compares two versions of a git folder, and of its submodules' folders.
func (r *reader) ownWork(base, ours tree.Entry) bool {
	own := r.ownRefs(base, ours)
	for _, name := range []string{"modules", "worktrees"} {
		r.diff(r.at(base, name), r.at(ours, name), func(d tree.Delta) bool {
			if r.isGitDir(d.New) {
				own = own || d.Old.Exists() && r.ownWork(d.Old, d.New)
				return false
			}
			return !own && d.New.Kind == tree.Dir
		})
	}
	return own
}

func (r *reader) ownRefs(base, ours tree.Entry) bool {
	if ours.Kind != tree.Dir || r.alike(base, ours, "HEAD", "refs", "packed-refs", tableList) {
		return false
	}
	if !r.alike(base, ours, tableList) {
		return true
	}
	before, after := r.refs(base), r.refs(ours)
	if before.head() != after.head() && !r.isTaken(after.head()) || base.Exists() && before["HEAD"] != after["HEAD"] {
		return true
	}
	known := make(map[string]bool, len(before))
	for _, value := range before {
		known[value] = true
	}
	for name, value := range after {
		if isObjectName(value) && !known[value] && !isCopy(name) && !r.isTaken(value) && (!r.skipApplied || !r.wasApplied(ours, name)) {
			return true
		}
	}
	return false
}

func (r *reader) isTaken(commit string) bool { return commit != "" && commit == r.taken }

// wasApplied reports whether an apply was the last to move a branch.
func (r *reader) wasApplied(gitDir tree.Entry, name string) bool {
	log := r.text(r.at(gitDir, "logs/"+name))
	return strings.HasPrefix(log[strings.LastIndexByte(log, '\t')+1:], stampPrefix)
}

// tableList changes with every ref of a repository in the reftable format, which is not read here.
const tableList = "reftable/tables.list"

// alike reports whether two folders have the same content at each of the paths.
func (r *reader) alike(a, b tree.Entry, paths ...string) bool {
	for _, path := range paths {
		if x, y := r.at(a, path), r.at(b, path); x.Kind != y.Kind || x.Hash != y.Hash || x.Target != y.Target {
			return false
		}
	}
	return true
}
