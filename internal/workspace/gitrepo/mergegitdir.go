package gitrepo

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/gitindex"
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

// A refMerge carries the refs, HEAD and index of one repository from the project to the sandbox.
type refMerge struct {
	*pull
	versions
	draft                    *treeedit.Draft
	before, project, sandbox refs
	merged                   refs
	own                      refs // the refs that only the sandbox has, whose names may clash with new ones of the project's
}

func (p *pull) refMerge(s versions, to *treeedit.Draft) *refMerge {
	return &refMerge{pull: p, versions: s, draft: to, before: p.refs(s.base), project: p.refs(s.theirs), sandbox: p.refs(s.ours)}
}

// byValues decides HEAD without looking at any history. It follows the project's, unless the sandbox has changed it.
func (m *refMerge) byValues() *pulledRefs {
	ours, theirs := m.sandbox.checkedOut(), m.project.checkedOut()
	unchanged := func(name string) bool { return m.sandbox[name] == m.before[name] || m.sandbox[name] == m.project[name] }
	if m.ownOperation(m.base, m.ours) == "" && unchanged("HEAD") && unchanged(ours) && unchanged(theirs) {
		return &pulledRefs{head: m.project["HEAD"], refs: refs{theirs: m.project.head()}}
	}
	if head := m.project.head(); head != m.before.head() && head != "" {
		m.note(m.versions, "HEAD did not follow, because the sandbox has moved it and git on the host cannot compare the two. The project's is at %s.", head)
	}
	return &pulledRefs{head: m.sandbox["HEAD"], stays: true}
}

// mergeRefs sets the refs that are decided in a, and merges the others. If both sides moved a ref, the sandbox keeps
// its own version, and gets the project's below refs/project/.
func (m *refMerge) mergeRefs(a *pulledRefs) {
	m.merged, m.own = maps.Clone(m.sandbox), maps.Clone(m.sandbox)
	maps.DeleteFunc(m.own, func(name, _ string) bool { return m.project[name] != "" })
	wanted := refs{}
	var diverged []string
	for _, name := range slices.Concat(slices.Collect(maps.Keys(m.before)), slices.Collect(maps.Keys(m.project))) {
		was, theirs, ours := m.before[name], m.project[name], m.sandbox[name]
		switch _, decided := a.refs[name]; {
		case decided || name == "HEAD" || theirs == was || theirs == ours:
		case isMirror(name) || ours == was && (!a.stays || name != m.sandbox.checkedOut()):
			wanted[name] = theirs
		case isObjectName(theirs):
			diverged = append(diverged, name)
		}
	}
	maps.Copy(wanted, a.refs)
	// Deletions come first, as they may make room for other names.
	names := slices.SortedFunc(maps.Keys(wanted), func(x, y string) int {
		return cmp.Or(cmp.Compare(min(len(wanted[x]), 1), min(len(wanted[y]), 1)), strings.Compare(x, y))
	})
	for _, name := range names {
		if m.move(name, wanted[name]) {
			delete(m.merged, projectRefName(name))
		} else if !isMirror(name) {
			diverged = append(diverged, name)
		}
	}
	slices.Sort(diverged)
	for _, name := range slices.Compact(diverged) {
		if m.move(projectRefName(name), m.project[name]) {
			m.note(m.versions, "%s stays as the sandbox has it. The project's is at %s.", name, strings.TrimPrefix(projectRefName(name), "refs/"))
		}
	}
	if _, isDetached := a.refs[detached]; !isDetached {
		m.merged["HEAD"] = a.head
	}
	if tip, decided := a.refs[m.merged.checkedOut()]; decided && m.merged.head() != tip {
		m.merged["HEAD"] = tip // Its branch's name is taken.
	}

	if m.At(m.theirs, tableList).Exists() && maps.Equal(m.merged, m.project) {
		m.draft.Set("reftable", m.At(m.theirs, "reftable")) // with the reflogs
	} else {
		m.writeRefs(m.draft, m.sandbox, m.merged)
	}
	for _, name := range names {
		if log := m.At(m.theirs, "logs/"+name); log.Exists() && m.merged[name] == m.project[name] && m.merged[name] != m.sandbox[name] {
			m.draft.Set("logs/"+name, log)
		}
	}
	if !a.stays && m.merged.head() == m.project.head() {
		m.followHead()
	}
}

// move sets or, with "", deletes a ref. It refuses a name that is a folder of another's, or the reverse.
func (m *refMerge) move(name, value string) bool {
	if value != "" && m.merged[name] == "" && m.own.inTheWay(name) != "" {
		return false
	}
	if value == "" {
		delete(m.own, name)
	}
	m.merged.set(name, value)
	return true
}

// belongsToHead reports whether a name in a git folder describes the checkout, and so moves with HEAD.
func belongsToHead(name string) bool {
	return strings.HasSuffix(name, "HEAD") || strings.HasPrefix(name, "MERGE_") || strings.HasPrefix(name, "BISECT_") ||
		strings.HasPrefix(name, "sharedindex.") || slices.Contains([]string{"index", "AUTO_MERGE", "SQUASH_MSG"}, name) ||
		slices.ContainsFunc(unfinishedOperations, func(op unfinishedOperation) bool { return op.file == name })
}

// followHead takes the project's index, and the files of any merge or rebase that the project is in the middle of.
func (m *refMerge) followHead() {
	moves := m.project.head() != m.sandbox.head()
	for base, theirs := range tree.Pairs(m.List(m.base), m.List(m.theirs)) {
		name := max(base.Name, theirs.Name)
		// An index that stays may still need a shared part that the project has dropped.
		stillNeeded := strings.HasPrefix(name, "sharedindex.") && !theirs.Exists()
		switch {
		case !belongsToHead(name) || name == "HEAD" || stillNeeded || !moves && base.Hash == theirs.Hash:
		case name != "index":
			m.draft.Set(name, theirs)
		// If the project only refreshed its index, as `git status` does, what the sandbox staged stays.
		case moves || m.At(m.ours, name).Hash == base.Hash || m.staged(base) == "" || m.staged(base) != m.staged(theirs):
			m.replaceIndex(theirs)
		}
	}
	if log := m.At(m.theirs, "logs/HEAD"); moves && log.Exists() {
		m.draft.Set("logs/HEAD", log)
	}
}

// replaceIndex sets the index, with a note if that unstages what the sandbox had staged.
func (m *refMerge) replaceIndex(index tree.Entry) {
	base, ours := m.At(m.base, "index"), m.At(m.ours, "index")
	if ours.Hash != base.Hash && m.sandbox.head() == m.before.head() {
		if staged := m.staged(ours); staged != m.staged(base) && staged != m.staged(index) {
			m.note(m.versions, "The index followed the project's, so what the sandbox had staged is unstaged; see git status.")
		}
	}
	m.draft.Set("index", index)
}

func (m *refMerge) staged(index tree.Entry) string {
	if index.Size > maxStored {
		return ""
	}
	return gitindex.Staged([]byte(m.text(index)))
}
