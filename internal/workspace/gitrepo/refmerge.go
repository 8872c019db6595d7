package gitrepo

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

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
	return ignore.Staged([]byte(m.text(index)))
}
