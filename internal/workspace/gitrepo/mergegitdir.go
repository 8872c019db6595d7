package gitrepo

import (
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A pull merges the project's git folders into the sandbox's by comparing their files. It runs no git.
type pull struct {
	*writer
	pulled map[string]*pulledRefs // the git folders whose refs [Sides.Incoming] decided, and [Sides.Pull] sets afterwards
	notes  []string
}

// run merges every git folder that the project changed, and returns the new workspace and the new base.
func (p *pull) run(base, project, workspace tree.Hash) (_, _ tree.Hash) {
	root, newBase := p.EditState(workspace), p.EditState(base)
	p.Diff(treeedit.Folder(base), treeedit.Folder(project), func(d tree.Delta) bool {
		dir, name := tree.Split(d.Path)
		if name != ".git" {
			return d.Old.Kind == tree.Dir || d.New.Kind == tree.Dir
		}
		// The merge of the files leaves out a new folder that has nothing but .git in it.
		alone := d.New.Exists() && p.Lookup(project, dir).Count == d.New.Count+1 && !p.Lookup(base, dir).Exists()
		if p.At(root.Done(), dir).Kind != tree.Dir && (!alone || !p.isFree(root.Done(), dir)) {
			return false
		}
		ours := p.At(root.Done(), d.Path)
		root.Change(d.Path, ours, p.repository(versions{d.Path, d.Old, d.New, ours}))
		if p.isFree(newBase.Done(), dir) {
			newBase.Set(d.Path, d.New)
		}
		if !d.New.Exists() {
			p.prune(root, treeedit.Folder(project), dir)
			p.prune(newBase, treeedit.Folder(project), dir)
		}
		return false
	})
	return root.Done().Hash, newBase.Done().Hash
}

// isFree reports whether dir can be a folder without taking the place of a file or link.
func (p *pull) isFree(root tree.Entry, dir string) bool {
	for ; dir != ""; dir, _ = tree.Split(dir) {
		if p.At(root, dir).IsLeaf() {
			return false
		}
	}
	return true
}

// prune removes the folders that the project deleted, and that stayed only for a .git in them.
func (p *pull) prune(d *treeedit.Draft, project tree.Entry, dir string) {
	for ; dir != "" && !p.At(project, dir).Exists() && p.At(d.Done(), dir).Hash == tree.Empty; dir, _ = tree.Split(dir) {
		d.Set(dir, tree.Entry{})
	}
}

// versions are the three versions of one path.
type versions struct {
	path               string
	base, theirs, ours tree.Entry
}

func (p *pull) into(s versions, name string) versions {
	return versions{s.path + "/" + name, p.At(s.base, name), p.At(s.theirs, name), p.At(s.ours, name)}
}

func (p *pull) note(s versions, format string, args ...any) {
	where := ""
	if s.path != ".git" {
		where = "In " + s.path + ": "
	}
	p.notes = append(p.notes, where+fmt.Sprintf(format, args...))
}

// repository merges a .git, or the git folder of a submodule.
func (p *pull) repository(s versions) tree.Entry {
	switch {
	case s.base.Same(s.theirs) && s.base.Hash == s.theirs.Hash:
		return s.ours
	case !s.ours.Exists(), s.ours.Same(s.base) && s.ours.Hash == s.base.Hash:
		return s.theirs
	case s.ours.Kind == tree.Dir && s.theirs.Kind == tree.Dir:
		return p.gitDir(s)
	case len(p.movedWithin(tree.Delta{Path: s.path, Old: s.base, New: s.ours}, false)) > 0:
		p.note(s, "The project no longer has this repository. The sandbox keeps its copy, which has work of its own.")
		return s.ours
	default:
		return s.theirs
	}
}

// repositories merges a folder that holds git folders, such as .git/modules.
func (p *pull) repositories(s versions) tree.Entry {
	if s.ours.IsLeaf() {
		return s.ours
	}
	d := p.Edit(s.ours)
	for base, theirs := range tree.Pairs(p.List(s.base), p.List(s.theirs)) {
		if base == theirs {
			continue
		}
		name := max(base.Name, theirs.Name)
		inner := p.into(s, name)
		if p.isGitDir(base) || p.isGitDir(theirs) {
			d.Change(name, inner.ours, p.repository(inner))
		} else {
			d.Change(name, inner.ours, p.repositories(inner))
		}
	}
	return d.Done()
}

// gitDir merges a git folder that both sides changed. Objects are added, and none is removed.
func (p *pull) gitDir(s versions) tree.Entry {
	special := []string{"objects", "lfs", "refs", "packed-refs", "reftable", "logs", "modules", "worktrees"}
	// Settings, hooks and the like merge as any files do.
	rest, err := merge.Trees(p.Ctx, p.Batch, s.base.Subtree(), s.theirs.Hash, s.ours.Hash, merge.Options{
		OnConflict: merge.KeepTarget,
		Include: func(d tree.Delta) bool {
			return strings.Contains(d.Path, "/") || !belongsToHead(d.Path) && !slices.Contains(special, d.Path)
		},
	})
	p.Fail(err)
	d := p.Edit(p.WithContent(s.ours, rest.Root))
	for _, name := range []string{"objects", "lfs"} {
		inner := p.into(s, name)
		d.Change(name, inner.ours, p.withObjects(inner.ours, inner.theirs))
	}
	for _, name := range []string{"modules", "worktrees"} {
		inner := p.into(s, name)
		d.Change(name, inner.ours, p.repositories(inner))
	}
	if p.pulled[s.path] == nil {
		m := p.refMerge(s, d)
		m.mergeRefs(m.byValues())
	}
	return d.Done()
}
