package gitrepo

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	maxLooseRefs = 100_000
	maxRefSize   = 4096
	maxSymbolic  = 5
	symbolic     = "ref: "
	branches     = "refs/heads/"
	stash        = "refs/stash"
	// detached takes the place of a branch's name where HEAD is on none.
	detached = "HEAD"
	// projectRefs is where a sandbox keeps the project's version of a ref that both sides have moved.
	projectRefs = "refs/project/"
)

// refs maps HEAD and each ref's name to an object's name, or to [symbolic] and another ref's.
type refs map[string]string

func (r *reader) refs(gitDir tree.Entry) refs {
	if r.At(gitDir, tableList).Exists() {
		return r.tableRefs(gitDir)
	}
	all := refs{}
	for line := range strings.Lines(r.text(r.At(gitDir, "packed-refs"))) {
		if object, name, _ := strings.Cut(strings.TrimSpace(line), " "); isObjectName(object) && isRefName(name) {
			all[name] = object
		}
	}
	loose := r.At(gitDir, "refs")
	if loose.Count > maxLooseRefs {
		r.Fail(errs.LimitExceeded.Errorf("a repository has more than %d loose refs; run `git pack-refs --all`", maxLooseRefs))
	}
	note := func(name string, file tree.Entry) {
		if file.Kind == tree.File && file.Size <= maxRefSize && !strings.HasSuffix(name, ".lock") {
			all[name] = strings.TrimSpace(r.text(file))
		}
	}
	r.Diff(tree.Entry{}, loose, func(d tree.Delta) bool {
		note("refs/"+d.Path, d.New)
		return true
	})
	note("HEAD", r.At(gitDir, "HEAD"))
	return all
}

// writeRefs changes the refs of a git folder from old to now. Loose files take precedence over packed ones.
func (w *writer) writeRefs(d *treeedit.Draft, old, now refs) {
	gitDir := d.Done()
	if w.At(gitDir, tableList).Exists() {
		w.addTable(d, old, now)
		return
	}
	deleted := false
	for name := range old {
		if now[name] == "" {
			deleted = true
			d.Set(name, tree.Entry{})
			d.Set("logs/"+name, tree.Entry{})
		}
	}
	if packed := w.At(gitDir, "packed-refs"); deleted && packed.Kind == tree.File {
		d.Set("packed-refs", w.Rewritten(packed, stillPacked(w.text(packed), now)))
	}
	for name, value := range now {
		if value != old[name] && value != "" {
			d.Set(name, w.Rewritten(tree.Entry{MTime: gitDir.MTime}, value+"\n"))
		}
	}
}

func stillPacked(packed string, now refs) string {
	var out strings.Builder
	keep := true
	for line := range strings.Lines(packed) {
		// A line that starts with a caret belongs to the one before.
		_, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if line[0] != '^' {
			keep = line[0] == '#' || now[name] != ""
		}
		if keep {
			out.WriteString(line)
		}
	}
	return out.String()
}

func isRefName(name string) bool { return strings.HasPrefix(name, "refs/") && tree.ValidPath(name) }

// checkedOut returns the ref that HEAD stands for, or [detached].
func (r refs) checkedOut() string {
	if name, ok := strings.CutPrefix(r["HEAD"], symbolic); ok && isRefName(name) {
		return name
	}
	return detached
}

// at returns the object that a ref leads to, or "".
func (r refs) at(name string) string {
	value := r[name]
	for range maxSymbolic {
		if name, ok := strings.CutPrefix(value, symbolic); ok {
			value = r[name]
		}
	}
	if !isObjectName(value) {
		return ""
	}
	return value
}

// head returns HEAD's commit, or "" before the first.
func (r refs) head() string { return r.at("HEAD") }

// set deletes a ref for the value "".
func (r refs) set(name, value string) {
	r[name] = value
	if value == "" {
		delete(r, name)
	}
}

// objects returns the objects that the refs name, in order.
func (r refs) objects() []string {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(maps.Values(r))), func(value string) bool { return !isObjectName(value) })
}

// remotes returns the commits that the remote-tracking branches name.
func (r refs) remotes() []string {
	remotes := maps.Clone(r)
	maps.DeleteFunc(remotes, func(name, _ string) bool { return !strings.HasPrefix(name, "refs/remotes/") })
	return remotes.objects()
}

// branches returns the names of the branches, in order.
func (r refs) branches() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(name string) bool {
		return !strings.HasPrefix(name, branches) || !isObjectName(r[name])
	})
}

// inTheWay returns a ref whose name clashes with a new one, because one would be a folder of the other, or "".
func (r refs) inTheWay(name string) (found string) {
	for other := range r {
		if other != name && (tree.Within(other, name) || tree.Within(name, other)) {
			found = min(cmp.Or(found, other), other)
		}
	}
	return found
}

// isMirror reports whether a ref only mirrors one that is kept elsewhere, as a remote-tracking branch does.
func isMirror(name string) bool {
	return strings.HasPrefix(name, "refs/remotes/") || strings.HasPrefix(name, "refs/prefetch/") || strings.HasPrefix(name, projectRefs)
}

// projectRefName returns the name below [projectRefs] for a ref.
func projectRefName(name string) string {
	return projectRefs + strings.TrimPrefix(branchName(name), "refs/")
}

// An unfinishedOperation is an operation of git's that can stop half way, with the file that shows that it has.
type unfinishedOperation struct{ name, file string }

var unfinishedOperations = []unfinishedOperation{
	{"rebase", "rebase-merge"}, {"rebase", "rebase-apply"}, {"merge", "MERGE_HEAD"}, {"cherry-pick", "CHERRY_PICK_HEAD"},
	{"revert", "REVERT_HEAD"}, {"cherry-pick", "sequencer"}, {"bisect", "BISECT_LOG"},
}

// operation names what git is in the middle of in a git folder, or is "".
func (r *reader) operation(gitDir tree.Entry) string {
	for _, op := range unfinishedOperations {
		if r.At(gitDir, op.file).Exists() {
			return op.name
		}
	}
	return ""
}

// ownOperation is operation for the sandbox, but passes over one that came from the project and was not continued.
func (r *reader) ownOperation(base, sandbox tree.Entry) string {
	if slices.ContainsFunc(unfinishedOperations, func(op unfinishedOperation) bool { return !r.sameFiles(r.At(base, op.file), r.At(sandbox, op.file)) }) {
		return r.operation(sandbox)
	}
	return ""
}

// sameFiles reports whether two entries are equal but for times, at any depth.
func (r *reader) sameFiles(a, b tree.Entry) bool {
	same := a.Same(b)
	r.Diff(a, b, func(d tree.Delta) bool {
		same = same && d.Old.Same(d.New)
		return same
	})
	return same
}

// sameContent reports whether two folders have the same content at each of the paths.
func (r *reader) sameContent(a, b tree.Entry, paths ...string) bool {
	for _, path := range paths {
		if x, y := r.At(a, path), r.At(b, path); x.Kind != y.Kind || x.Hash != y.Hash || x.Target != y.Target {
			return false
		}
	}
	return true
}
