package gitrepo

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

// HasNoWork reports whether the sandbox has done nothing with git that a pull would disturb. It has then no unapplied
// commits checked out and no stash of its own, and has not switched to another of the user's branches.
func (s *Sides) HasNoWork() bool {
	return !slices.ContainsFunc(s.repositories, func(r *repository) bool { return !r.hasNoWork() })
}

// Fingerprint returns a value that stays the same until a side changes a ref, or starts or ends a merge or the like. It
// runs no git, and tells when [Sides.HasNoWork] is worth asking again.
func (s *Sides) Fingerprint() tree.Hash {
	var all []byte
	for _, r := range s.repositories {
		for _, side := range []side{r.base, r.project, r.sandbox} {
			all = fmt.Appendln(all, r.dir, side.refs, s.operation(side.dir))
		}
	}
	return tree.Sum(all)
}

func (r *repository) hasNoWork() bool {
	switch ours := r.sandbox.refs[stash]; {
	case r.ownOperation(r.base.dir, r.sandbox.dir) != "", ours != "" && ours != r.base.refs[stash] && ours != r.project.refs[stash]:
		return false
	case r.sandbox.checkedOut() == r.base.checkedOut() && r.sandbox.head() == r.base.head():
		return true
	case !r.canReadCommits():
		return false
	}
	switch at, head := r.position(), r.sandbox.head(); {
	case len(at.own) > 0:
		return false
	case at.place == onProjectBranch:
		return !at.back || r.undoesApplies(at.divergence) && r.project.head() != at.was
	default:
		mergedSince := r.leadsTo(r.project.head(), head) && !r.leadsTo(r.base.head(), head)
		return at.merged || mergedSince || r.onNewBranch()
	}
}

// onNewBranch reports whether the sandbox has started a branch for its work, and committed nothing there yet.
func (r *repository) onNewBranch() bool {
	ref := r.sandbox.checkedOut()
	if ref == detached || ref == r.base.checkedOut() || ref == r.project.checkedOut() || !r.leadsTo(r.base.head(), r.sandbox.head()) {
		return false
	}
	return r.project.refs[ref] == "" && r.base.refs[ref] == "" || r.sandbox.head() == r.base.head() && r.project.refs[ref] != "" && r.isOwnBranch(ref)
}

// Unapplied describes the branches, tags and stashes that only the sandbox will have once the landings are made.
func (s *Sides) Unapplied(landings []Landing) (left []string) {
	judged := map[string]bool{}
	for _, r := range s.repositories {
		if maps.Equal(r.sandbox.refs, r.base.refs) && maps.Equal(r.project.refs, r.base.refs) {
			judged[r.gitDir] = true
			continue
		}
		judged[r.gitDir] = r.canReadCommits()
		if judged[r.gitDir] {
			left = append(left, r.unapplied(landings)...)
		}
	}
	unknown := s.movedRefs(s.options.Project, s.options.Sandbox, true)
	for _, gitDir := range s.movedRefs(s.options.Base, s.options.Sandbox, false) {
		if !judged[gitDir] && (s.options.Path == "" || slices.Contains(unknown, gitDir)) {
			left = append(left, "commits in "+gitDir)
		}
	}
	return left
}

// ownRefs lists the sandbox's refs that may lead to commits which neither the base nor those in known do.
func (r *repository) ownRefs(known []string) []string {
	inherited := r.base.objects()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.sandbox.refs)), func(name string) bool {
		id := r.sandbox.refs[name]
		return !isObjectName(id) || isMirror(name) || id == r.project.refs[name] || slices.Contains(known, id) || slices.Contains(inherited, id) && len(r.appliedRefs()[id]) == 0
	})
}

// Branch returns the branch that the sandbox has checked out. That is HEAD for none, and "" without a repository.
func (s *Sides) Branch() string {
	dir := s.Lookup(s.options.Sandbox, s.gitDirOf(s.options.Sandbox, ""))
	if !s.isGitDir(dir) {
		return ""
	}
	return branchName(s.refs(dir).checkedOut())
}

// UnappliedCommits counts the commits on the sandbox's branches whose changes the project lacks, along first parents.
func (s *Sides) UnappliedCommits() int {
	commits := map[string]bool{}
	for _, r := range s.repositories {
		known := r.project.objects()
		for _, name := range r.ownRefs(known) {
			tip := r.sandbox.refs[name]
			if name != detached && !strings.HasPrefix(name, branches) || !r.canReadCommits() || !r.has(tip) {
				continue
			}
			unknown := r.between(tip, known...)
			for _, id := range r.diverge("", "", tip, r.destinations(name)...).own {
				if slices.Contains(unknown, id) {
					commits[id] = true
				}
			}
		}
	}
	return len(commits)
}

func (r *repository) unapplied(landings []Landing) (left []string) {
	known := r.project.objects()
	for _, l := range landings {
		if l.repository == r {
			known = append(known, l.New, l.ours)
		}
	}
	for _, name := range r.ownRefs(known) {
		id := r.sandbox.refs[name]
		what := strings.NewReplacer(branches, "the branch ", "refs/tags/", "the tag ", stash, "a stash").Replace(name)
		if r.has(id) {
			isBranch := name == detached || strings.HasPrefix(name, branches)
			if len(r.between(id, known...)) == 0 || isBranch && len(r.diverge("", "", id, r.destinations(name)...).own) == 0 {
				continue
			}
			what += " (" + r.describe(id)[0].String() + ")"
		}
		left = append(left, r.withLocation("%s", what))
	}
	return left
}

// Delivered reports whether a file of the sandbox's is as an apply put it on a branch that the project still has.
func (s *Sides) Delivered(file string) bool {
	r, path := s.repositoryOf(file)
	tip := s.options.Delivered
	if r == nil || r.dir != "" || tip == "" || !r.canReadCommits() || !r.has(tip) {
		return false
	}
	if r.stillDelivered == nil {
		r.stillDelivered = new(len(r.between(tip, r.project.objects()...)) == 0)
	}
	return *r.stillDelivered && r.isCheckoutOf(r.sandbox, path, r.file(r.sandbox.state, path), r.inCommit(tip, path))
}

// HasNewCommits reports whether the project has another HEAD, or new commits on a branch, tag or stash, in the later
// of two states. A branch that an apply set does not count.
func HasNewCommits(ctx context.Context, objects tree.Objects, before, after tree.Hash) (bool, error) {
	r := newReader(ctx, objects)
	r.skipApplied = true
	return len(r.movedRefs(before, after, false)) > 0, r.Err
}

// movedRefs lists the git folders in which the state to has another HEAD than the state from, or a branch, tag or stash
// at a commit that no ref of from names. It runs no git, and so knows nothing of history. A repository in a folder that
// from lacks is listed only if all is set, since its files show up as changes anyway.
func (r *reader) movedRefs(from, to tree.Hash, all bool) (gitDirs []string) {
	r.Diff(treeedit.Folder(from), treeedit.Folder(to), func(d tree.Delta) bool {
		if d.New.Name == ".git" {
			gitDirs = append(gitDirs, r.movedWithin(d, all)...)
			return false
		}
		return d.New.Kind == tree.Dir && (all || d.Old.Kind == tree.Dir)
	})
	return gitDirs
}

// movedWithin is movedRefs for one git folder, and those of its submodules and worktrees.
func (r *reader) movedWithin(gitDir tree.Delta, all bool) (gitDirs []string) {
	if r.hasOtherRefs(gitDir.Old, gitDir.New) {
		gitDirs = append(gitDirs, gitDir.Path)
	}
	for _, name := range []string{"modules", "worktrees"} {
		r.Diff(r.At(gitDir.Old, name), r.At(gitDir.New, name), func(d tree.Delta) bool {
			if !r.isGitDir(d.New) {
				return d.New.Kind == tree.Dir
			}
			d.Path = gitDir.Path + "/" + name + "/" + d.Path
			if all || d.Old.Exists() {
				gitDirs = append(gitDirs, r.movedWithin(d, all)...)
			}
			return false
		})
	}
	return gitDirs
}

func (r *reader) hasOtherRefs(base, ours tree.Entry) bool {
	if ours.Kind != tree.Dir || r.sameContent(base, ours, "HEAD", "refs", "packed-refs", tableList) {
		return false
	}
	before, after := r.refs(base), r.refs(ours)
	if before.head() != after.head() || base.Exists() && before["HEAD"] != after["HEAD"] {
		return true
	}
	known := before.objects()
	for name, value := range after {
		if _, has := slices.BinarySearch(known, value); has || !isObjectName(value) || isMirror(name) {
			continue
		}
		if !r.skipApplied {
			return true
		}
		// The last line of the reflog says whether an apply moved the branch.
		if log := r.text(r.At(ours, "logs/"+name)); !strings.HasPrefix(log[strings.LastIndexByte(log, '\t')+1:], reflogPrefix) {
			return true
		}
	}
	return false
}
