package workspace

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/filename"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A sandbox tells all names apart, but a project on a Mac takes those that differ in letter case or Unicode form for
// one. So a write to the project must not hold two such names, and a scan must not take another form for another file.

// A collision is a path that a write adds, and another in the same folder that the project takes for the same.
type collision struct{ added, other string }

// collisions finds those of a write that takes the project from one state to another.
func (p *Project) collisions(files *treeedit.Writer, from, to tree.Hash) []collision {
	found := p.collisionsIn(files, "", treeedit.Folder(from), treeedit.Folder(to))
	files.Diff(treeedit.Folder(from), treeedit.Folder(to), func(d tree.Delta) bool {
		if d.New.Kind != tree.Dir || tree.InGit(d.Path) {
			return false
		}
		found = append(found, p.collisionsIn(files, d.Path, d.Old, d.New)...)
		return true
	})
	return found
}

func (p *Project) collisionsIn(files *treeedit.Writer, dir string, from, to tree.Entry) (found []collision) {
	before, after, onDisk := files.List(from), files.List(to), filepath.Join(p.path, dir)
	var added []string
	taken, removed := map[string][]string{}, map[string]bool{}
	for old, next := range tree.Pairs(before, after) {
		switch key := filename.Fold(max(old.Name, next.Name)); {
		case !old.Exists():
			added = append(added, next.Name)
		case !next.Exists():
			removed[key] = true
		default:
			taken[key] = append(taken[key], next.Name)
		}
	}
	for _, name := range added {
		key, other := filename.Fold(name), name
		if i := slices.IndexFunc(taken[key], func(t string) bool { return filename.Collide(onDisk, name, t) }); i >= 0 {
			other = taken[key][i]
		} else if from.Kind == tree.Dir && !removed[key] {
			other = filename.Stored(onDisk, name) // The states lack what is excluded.
		}
		if other != name {
			found = append(found, collision{tree.Join(dir, name), tree.Join(dir, other)})
		}
		taken[key] = append(taken[key], name)
	}
	return found
}

// refuseCollisions gives a conflict if there are any. Outcome says what was therefore not done, and the remedy.
func refuseCollisions(found []collision, outcome string) error {
	if len(found) == 0 {
		return nil
	}
	var paths, pairs []string
	for _, c := range found {
		format := "%q and %q"
		if filename.SameButForm(c.added, c.other) {
			format = "%+q and %+q" // They look alike.
		}
		paths, pairs = append(paths, c.added), append(pairs, fmt.Sprintf(format, c.added, c.other))
	}
	shown := strings.Join(pairs[:min(len(pairs), pathsShown)], "; ")
	return conflict(paths, fmt.Sprintf("the project's file system takes names that differ only in letter case or Unicode form for one name, and there would be %s (%s), so %s",
		text.Count(len(pairs), "such pair"), shown, outcome))
}

// joinFolders moves the content of c.other into c.added, and returns the new state. It reports false unless both are
// folders, and movable accepts each file. Where both have a path, the one from c.other stays.
func joinFolders(files *treeedit.Writer, state tree.Hash, c collision, movable func(from, to string) bool) (tree.Hash, bool) {
	other, edit := files.Lookup(state, c.other), files.EditState(state)
	ok := other.Kind == tree.Dir && files.Lookup(state, c.added).Kind == tree.Dir
	files.Diff(treeedit.Folder(tree.Empty), other, func(d tree.Delta) bool {
		to := tree.Join(c.added, d.Path)
		switch {
		case !ok:
		case d.New.IsLeaf():
			ok = movable(tree.Join(c.other, d.Path), to)
			edit.Set(to, d.New)
		case files.Lookup(state, to).IsLeaf():
			ok = false
		case !files.Lookup(state, to).Exists():
			edit.Set(to, files.WithContent(d.New, tree.Empty))
		}
		return ok
	})
	if !ok {
		return state, false
	}
	edit.Set(c.other, tree.Entry{})
	return edit.Done().Hash, true
}

// settleCollisions returns the state that an apply can write in place of to, or a conflict. If the sandbox changed only
// the case of a folder's name, the ignored files in it go along, and so are taken off the list of those left out.
func (o *outgoing) settleCollisions(files *treeedit.Writer, to tree.Hash, leftOut []string) (tree.Hash, []string, error) {
	if o.project == nil {
		return to, leftOut, nil
	}
	movable := func(from, path string) bool {
		return o.selected.ignored.Ignored(from, false) && !files.Lookup(to, path).Exists()
	}
	for {
		found, joined := o.project.collisions(files, o.projectScan.root, to), false
		for _, c := range found {
			if !files.Lookup(o.head.Base, c.other).Exists() || files.Lookup(o.root, c.other).Exists() {
				continue // The sandbox did not rename it.
			}
			if to, joined = joinFolders(files, to, c, movable); joined {
				leftOut = slices.DeleteFunc(leftOut, func(path string) bool {
					return tree.Within(path, c.other) || tree.Within(path, c.added) && files.Lookup(to, path).Exists()
				})
				break
			}
		}
		if !joined || files.Err != nil {
			const outcome = "nothing was written; in the sandbox, rename or delete one of each pair, and apply again. Pull first if it lacks one"
			return to, leftOut, cmp.Or(files.Err, refuseCollisions(found, outcome))
		}
	}
}

// yieldCollisions returns the state that a rollback can write in place of to. What the user has saved meanwhile stays.
func (p *Project) yieldCollisions(files *treeedit.Writer, from, to tree.Hash) (tree.Hash, error) {
	for {
		found := p.collisions(files, from, to)
		if len(found) == 0 || files.Err != nil {
			return to, files.Err
		}
		var joined bool
		if to, joined = joinFolders(files, to, found[0], func(string, string) bool { return true }); !joined {
			edit := files.EditState(to)
			edit.Set(found[0].added, tree.Entry{})
			to = edit.Done().Hash
		}
	}
}

// respell returns a scanned folder with each name in the Unicode form that it has in the first of the known folders that
// has it, and otherwise composed. The Finder and HFS+ store names decomposed, whereas git on a Mac records them composed,
// and either form leads to the file.
func (p *Project) respell(files *treeedit.Writer, dir string, scanned tree.Entry, known []tree.Entry) tree.Entry {
	if scanned.Kind != tree.Dir || tree.InGit(dir) || scanned.Hash == known[0].Subtree() {
		return scanned
	}
	listing := files.List(scanned)
	knownListings := make([]tree.Tree, len(known))
	for i, e := range known {
		knownListings[i] = files.List(e)
	}
	respelled := slices.Clone(listing)
	for i, e := range listing {
		name := spellingOf(e.Name, knownListings)
		if name != e.Name && !listing.Find(name).Exists() {
			// The file system has the last word on whether that form leads to the file.
			if _, err := os.Lstat(filepath.Join(p.path, dir, name)); err == nil {
				e.Name = name
			}
		}
		if e.Kind == tree.Dir {
			below := make([]tree.Entry, len(known))
			for k, l := range knownListings {
				below[k] = l.Find(e.Name)
			}
			e = p.respell(files, tree.Join(dir, e.Name), e, below)
		}
		respelled[i] = e
	}
	if slices.Equal(listing, respelled) {
		return scanned
	}
	slices.SortFunc(respelled, func(a, b tree.Entry) int { return strings.Compare(a.Name, b.Name) })
	return files.WithContent(scanned, files.PutTree(respelled))
}

func spellingOf(name string, known []tree.Tree) string {
	if filename.IsASCII(name) {
		return name
	}
	composed := filename.Compose(name)
	for _, listing := range known {
		for _, form := range []string{name, composed, filename.Decompose(name)} {
			if listing.Find(form).Exists() {
				return form
			}
		}
	}
	return composed
}

// inBothForms adds to the paths that a scan left out the form that [Project.respell] may have given them.
func inBothForms(hidden []folder.Hidden) []folder.Hidden {
	all := slices.Clone(hidden)
	for _, h := range hidden {
		if composed := filename.Compose(h.Path); composed != h.Path {
			h.Path = composed
			all = append(all, h)
		}
	}
	return all
}
