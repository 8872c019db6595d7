package folder

import "sandbox-mcp/internal/files/tree"

// Last returns the state that the index last saw or loaded, without looking at the folder. It is nil if
// there is none, or while the index is in use.
func (x *Index) Last() *Snapshot {
	select {
	case x.busy <- struct{}{}:
		defer x.unlock()
	default:
		return nil
	}
	if x.root == nil {
		return nil
	}
	return &Snapshot{Root: x.root.hash, index: x, root: x.root}
}

// A Finder finds files by name in one snapshot after another, at the cost of what changed between them.
type Finder struct {
	root  *node
	found []string
}

// Find returns the files and links whose names match, outside the folders whose names are to be skipped.
// Both tests must be the same in each call. For a nil snapshot it repeats its last answer.
func (f *Finder) Find(s *Snapshot, match, skip func(name string) bool) []string {
	if s == nil {
		return f.found
	}
	var found []string
	var visit func(path string, n, before *node)
	visit = func(path string, n, before *node) {
		if before != nil && n.hash == before.hash {
			for _, known := range f.found {
				if tree.Within(known, path) {
					found = append(found, known)
				}
			}
			return
		}
		for i := range n.entries {
			switch name, sub := n.entries[i].Name, n.slots[i].dir; {
			case sub == nil && match(name):
				found = append(found, tree.Join(path, name))
			case sub != nil && !skip(name):
				visit(tree.Join(path, name), sub, before.sub(name))
			}
		}
	}
	visit("", s.root, f.root)
	f.root, f.found = s.root, found
	return found
}
