package gitrepo

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/ignore"
	"sandbox-mcp/internal/tree"
)

// A refMerge carries the refs, HEAD and index of one repository from the project to the sandbox.
type refMerge struct {
	*pull
	sides
	draft                    *draft
	before, project, sandbox refs
	merged                   refs
	crowded                  map[string][]string // the sandbox's refs beneath each folder of names
}

func (m *refMerge) run() {
	m.merged = maps.Clone(m.sandbox)
	follows := m.headCanFollow()
	var diverged []string
	for _, name := range m.movedInProject() {
		switch ours, theirs := m.sandbox[name], m.project[name]; {
		case ours == theirs:
		case (follows || name != m.sandbox.branch()) && m.isBehind(name) && m.move(name, theirs):
			m.draft.set("logs/"+name, m.at(m.theirs, "logs/"+name))
		case isObjectName(theirs) && !isCopy(name):
			diverged = append(diverged, name)
		}
	}
	if follows {
		m.followHead()
	} else if m.project.head() != m.before.head() || !m.alike(m.base, m.theirs, "HEAD", tableList) {
		m.keepHead()
		diverged = slices.DeleteFunc(diverged, func(name string) bool { return name == m.project.branch() })
	}
	for _, name := range diverged {
		if alias := m.setAside(name, m.project[name]); alias != "" {
			m.note(m.sides, "%s stays as the sandbox has it. The project's is at %s.", name, alias)
		}
	}
	m.write()
}

// movedInProject lists deletions first, which may make room for other names.
func (m *refMerge) movedInProject() []string {
	var deleted, moved []string
	for name := range m.before {
		if name != "HEAD" && m.project[name] == "" {
			deleted = append(deleted, name)
		}
	}
	for name, value := range m.project {
		if name != "HEAD" && value != "" && value != m.before[name] {
			moved = append(moved, name)
		}
	}
	slices.Sort(moved)
	return append(deleted, moved...)
}

// isBehind reports whether the sandbox's version of a ref is one that the project has had.
func (m *refMerge) isBehind(name string) bool {
	ours := m.sandbox[name]
	return ours == m.before[name] || ours == m.project[name] || m.projectWasAt(name, ours) ||
		name == m.project.branch() && m.isTaken(ours)
}

// projectWasAt asks the project's reflog. It knows of the sandbox's commits once the user has taken them.
func (m *refMerge) projectWasAt(name, commit string) bool {
	return isObjectName(commit) && strings.Contains(m.text(m.at(m.theirs, "logs/"+name)), commit)
}

func (m *refMerge) headCanFollow() bool {
	if !m.alike(m.base, m.ours, append(unfinished(), tableList)...) {
		return false
	}
	theirs := m.project.branch()
	// Following onto a branch on which the sandbox has commits would pair it with the wrong index.
	if theirs != "" && m.sandbox[theirs] != "" && !m.isBehind(theirs) {
		return false
	}
	at := m.sandbox.head()
	return at == m.before.head() || at == m.project.head() || m.isTaken(at) ||
		m.sandbox["HEAD"] == m.project["HEAD"] && m.projectWasAt(cmp.Or(theirs, "HEAD"), at)
}

func (m *refMerge) followHead() {
	commit, own := m.project.head(), m.sandbox.branch()
	moves := commit != m.sandbox.head()
	for base, theirs := range tree.Pairs(m.list(m.base), m.list(m.theirs)) {
		name := max(base.Name, theirs.Name)
		// An index that stays may still need a shared part that the project has dropped.
		stillNeeded := strings.HasPrefix(name, "sharedindex.") && !theirs.Exists()
		switch {
		case !belongsToHead(name) || name == "HEAD" || stillNeeded || !moves && base.Hash == theirs.Hash:
		case name == "index":
			m.followIndex(base, theirs, moves)
		default:
			m.draft.set(name, theirs)
		}
	}
	if own != "" && m.sandbox["HEAD"] != m.before["HEAD"] && m.project[own] == "" && commit != "" {
		// The sandbox started a branch for its work, and should still be on it when it commits.
		m.move(own, commit)
		return
	}
	if theirs := m.project.branch(); theirs != "" && !m.move(theirs, commit) {
		m.merged["HEAD"] = commit
	} else {
		m.merged["HEAD"] = m.project["HEAD"]
	}
	if moves {
		m.draft.set("logs/HEAD", m.at(m.theirs, "logs/HEAD"))
	}
}

// followIndex keeps what the sandbox staged where the project only refreshed its index, as `git status` does.
func (m *refMerge) followIndex(base, theirs tree.Entry, headMoves bool) {
	ours := m.at(m.ours, "index")
	if ours.Hash != base.Hash {
		before, project, sandbox := m.staged(base), m.staged(theirs), m.staged(ours)
		if !headMoves && before != "" && before == project {
			return
		}
		if sandbox != before && sandbox != project && m.sandbox.head() == m.before.head() {
			m.note(m.sides, "The index followed the project's, so what the sandbox had staged is unstaged; see git status.")
		}
	}
	m.draft.set("index", theirs)
}

func (m *refMerge) staged(index tree.Entry) string {
	if index.Size > maxStored {
		return ""
	}
	return ignore.Staged([]byte(m.text(index)))
}

func (m *refMerge) keepHead() {
	where := "The project's commits are here, but none of its refs."
	if commit := m.project.head(); isObjectName(commit) {
		where = "The project's HEAD is at " + cmp.Or(m.setAside(cmp.Or(m.project.branch(), "HEAD"), commit), commit) +
			": to take its commits, commit the pulled files and merge it."
	}
	m.note(m.sides, "HEAD and the index did not follow, because the sandbox has commits of its own, has moved HEAD, or is in a merge or rebase. %s", where)
}

// setAside keeps the project's version of a ref under another name, and returns that as one types it.
func (m *refMerge) setAside(name, value string) string {
	alias := projectRefs + strings.TrimPrefix(strings.TrimPrefix(name, "refs/heads/"), "refs/")
	if !m.move(alias, value) {
		return ""
	}
	return strings.TrimPrefix(alias, "refs/")
}

// move sets or, with "", deletes a ref. It refuses a name that is a folder of another's, or the reverse.
func (m *refMerge) move(name, value string) bool {
	if value == "" {
		delete(m.merged, name)
		return true
	}
	if m.merged[name] == "" && m.clashes(name) {
		return false
	}
	m.merged[name] = value
	return true
}

func (m *refMerge) clashes(name string) bool {
	for above, _ := tree.Split(name); above != ""; above, _ = tree.Split(above) {
		if m.merged[above] != "" {
			return true
		}
	}
	if m.crowded == nil {
		m.crowded = map[string][]string{}
		for other := range m.sandbox {
			for above, _ := tree.Split(other); above != ""; above, _ = tree.Split(above) {
				m.crowded[above] = append(m.crowded[above], other)
			}
		}
	}
	return slices.ContainsFunc(m.crowded[name], func(other string) bool { return m.merged[other] != "" })
}

// write stores the refs that changed as loose files, which take precedence over packed ones.
func (m *refMerge) write() {
	deleted := false
	for name := range m.sandbox {
		if _, kept := m.merged[name]; !kept {
			deleted = true
			m.draft.set(name, tree.Entry{})
		}
	}
	if packed := m.at(m.ours, "packed-refs"); deleted && packed.Kind == tree.File {
		m.draft.set("packed-refs", m.rewritten(packed, m.stillPacked(m.text(packed))))
	}
	for name, value := range m.merged {
		if value != m.sandbox[name] {
			m.draft.set(name, m.rewritten(tree.Entry{MTime: m.theirs.MTime}, value+"\n"))
		}
	}
}

func (m *refMerge) stillPacked(packed string) string {
	var out strings.Builder
	keep := true
	for line := range strings.Lines(packed) {
		// A line that starts with a caret belongs to the one before.
		if _, name, _ := strings.Cut(strings.TrimSpace(line), " "); line[0] != '^' {
			keep = line[0] == '#' || m.merged[name] != ""
		}
		if keep {
			out.WriteString(line)
		}
	}
	return out.String()
}
