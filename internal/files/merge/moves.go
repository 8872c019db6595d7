package merge

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// The main merge goes path by path, so a renamed file, which has several paths, is merged here first. The result is
// put in the target, and the source's version in the base, so the main merge finds nothing to do at those paths.

// sideChanges is what one side did to the files that can be renamed.
type sideChanges struct {
	root    tree.Hash
	deltas  []tree.Delta
	changed map[string]tree.Delta
	renamed map[string]Rename // by the old path
	// folders holds each folder that this side removed and the other side added a file to. The value is the folder
	// that most of its files went to, or several if there is a tie.
	folders map[string][]string
}

type moveMerge struct {
	*treeMerge
	base               tree.Hash
	source, target     sideChanges
	newBase, newTarget map[string]tree.Entry // one of no kind stands for a removal
	takenWhole         map[string]bool       // for each folder that the source moved, once it is known
}

// mergeMoves returns the base and the target with the renames merged.
func (m *treeMerge) mergeMoves(base, source, target tree.Hash) (newBase, newTarget tree.Hash, err error) {
	if m.options.Movable == nil || base == target {
		return base, target, nil
	}
	mm := moveMerge{treeMerge: m, base: base, newBase: map[string]tree.Entry{}, newTarget: map[string]tree.Entry{}, takenWhole: map[string]bool{}}
	if mm.source, err = m.changesOf(base, source); err != nil || len(mm.source.deltas) == 0 {
		return base, target, err
	}
	if mm.target, err = m.changesOf(base, target); err != nil {
		return base, target, err
	}
	if err := errors.Join(m.findMoves(base, &mm.source, mm.target), m.findMoves(base, &mm.target, mm.source)); err != nil {
		return base, target, err
	}
	for _, d := range mm.source.deltas {
		if err := mm.renamedFile(d); err != nil {
			return base, target, err
		}
	}
	for _, d := range mm.source.deltas {
		if err := mm.addedBySource(d); err != nil {
			return base, target, err
		}
	}
	for _, d := range mm.target.deltas {
		if err := mm.addedByTarget(d); err != nil {
			return base, target, err
		}
	}
	newBase, errBase := mm.edited(base, mm.newBase)
	newTarget, errTarget := mm.edited(target, mm.newTarget)
	return newBase, newTarget, errors.Join(errBase, errTarget)
}

func (m *treeMerge) changesOf(base, root tree.Hash) (h sideChanges, err error) {
	h = sideChanges{root: root, changed: map[string]tree.Delta{}, renamed: map[string]Rename{}, folders: map[string][]string{}}
	h.deltas, err = leafChanges(m.ctx, m.batch, base, root, m.options.Movable)
	for _, d := range h.deltas {
		h.changed[d.Path] = d
	}
	return h, err
}

// findMoves finds the renames of one side. Like git, it reads only files whose rename would matter to the other.
func (m *treeMerge) findMoves(base tree.Hash, own *sideChanges, other sideChanges) error {
	asked := map[string]bool{"": true}
	for _, d := range other.deltas {
		dir, _ := tree.Split(d.Path)
		if d.Operation() != tree.Added || asked[dir] {
			continue
		}
		asked[dir] = true
		gone, err := m.folderGone(base, own.root, dir)
		if err != nil {
			return err
		}
		if gone {
			own.folders[dir] = nil
		}
	}
	wanted := func(path string) bool { return other.changed[path].Path != "" || own.goneFolderOf(path) != "" }
	// That two files are empty says nothing about where one came from.
	deltas := slices.DeleteFunc(slices.Clone(own.deltas), func(d tree.Delta) bool {
		return contentSize(leafOnly(d.Old))+contentSize(leafOnly(d.New)) == 0
	})
	renames, err := findRenames(m.ctx, m.batch, deltas, wanted)
	if err != nil {
		return err
	}
	// A rename from a/b/f to c/b/f is one vote that a/b became c/b, and one that a became c.
	votes := map[[2]string]int{}
	most := map[string]int{}
	for _, r := range renames {
		own.renamed[r.From] = r
		from, _ := tree.Split(r.From)
		to, _ := tree.Split(r.To)
		for more := true; more; {
			if _, gone := own.folders[from]; gone {
				votes[[2]string{from, to}]++
				if n := votes[[2]string{from, to}]; n > most[from] {
					most[from], own.folders[from] = n, []string{to}
				} else if n == most[from] {
					own.folders[from] = append(own.folders[from], to)
				}
			}
			var oldName, newName string
			from, oldName = tree.Split(from)
			to, newName = tree.Split(to)
			more = oldName == newName && from != ""
		}
	}
	return nil
}

// folderGone reports whether a folder of the base has lost all its files. What cannot move, such as a cache, does not count.
func (m *treeMerge) folderGone(base, side tree.Hash, dir string) (bool, error) {
	was, errWas := tree.Lookup(m.ctx, m.batch, base, dir)
	now, errNow := tree.Lookup(m.ctx, m.batch, side, dir)
	if err := errors.Join(errWas, errNow); err != nil || was.Kind != tree.Dir {
		return false, err
	}
	err := tree.Walk(m.ctx, m.batch, now.Subtree(), func(path string, e tree.Entry) error {
		switch {
		case !m.options.Movable(tree.Delta{Path: tree.Join(dir, path), New: e}):
			return fs.SkipDir
		case e.IsLeaf():
			return fs.SkipAll
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		return false, nil
	}
	return true, err
}

// goneFolderOf returns the nearest of h.folders that a path lies in, or "".
func (h sideChanges) goneFolderOf(path string) string {
	for path != "" {
		path, _ = tree.Split(path)
		if _, gone := h.folders[path]; gone {
			break
		}
	}
	return path
}

// renamedFile merges a file that the source changed, if the target changed it too and either renamed it.
func (m *moveMerge) renamedFile(d tree.Delta) error {
	theirs, changed := m.target.changed[d.Path]
	bySource, sourceRenamed := m.source.renamed[d.Path]
	byTarget, targetRenamed := m.target.renamed[d.Path]
	if !changed || !sourceRenamed && !targetRenamed {
		return nil
	}
	v := versions{base: d.Old, source: leafOnly(d.New), target: leafOnly(theirs.New)}
	inSource, inTarget := d.Path, d.Path
	if sourceRenamed {
		inSource, v.source = bySource.To, bySource.New
	}
	if targetRenamed {
		inTarget, v.target = byTarget.To, byTarget.New
	}
	if taken, err := m.takes(d.Path, inSource); err != nil || !taken {
		return err
	}

	// The file gets the name that one side gave it. If the other deleted it or gave it another, that is a conflict.
	v.path = inSource
	disputed := !v.source.Exists() || !v.target.Exists() || sourceRenamed && targetRenamed && inSource != inTarget
	if disputed && m.options.OnConflict == KeepTarget || !disputed && targetRenamed {
		v.path = inTarget
	}
	free := v.path == inTarget
	if !free {
		var err error
		if free, err = m.isFree(m.target.root, v.path, inTarget); err != nil {
			return err
		}
	}
	names := []string{d.Path, inSource, inTarget}
	if disputed {
		m.conflicts = append(m.conflicts, names...)
	}
	var merged tree.Entry
	switch {
	case disputed && (m.options.OnConflict == Fail || m.options.OnConflict == Markers):
		m.postpone(names)
		return nil
	case !free, v.source.Exists() && v.target.Exists() && v.source.Kind != v.target.Kind:
		return nil // Path by path, this is a conflict.
	case !v.source.Exists() || !v.target.Exists():
		merged = v.source
		if m.options.OnConflict == KeepTarget {
			merged = v.target
		}
	default:
		before := m.mark()
		result, err := m.leaf(v)
		if err != nil {
			return err
		}
		if m.mark().unmarked > before.unmarked {
			m.postpone(names)
			return nil
		}
		merged = result.target
	}
	if v.target.Exists() {
		m.newTarget[inTarget] = tree.Entry{}
	}
	if merged.Exists() {
		m.newTarget[v.path] = merged
	}
	m.newBase[d.Path] = tree.Entry{}
	m.newBase[inSource] = v.source
	return nil
}

// postpone leaves a file as it is under all its names, so that the next merge meets the conflict again.
func (m *moveMerge) postpone(names []string) {
	m.conflicts, m.unmarked = append(m.conflicts, names...), append(m.unmarked, names...)
	for _, name := range names {
		m.postponed[name] = true
	}
}

// addedBySource takes a new file to where the target moved its folder. As in git, that is a conflict, since
// the file may well need changes there.
func (m *moveMerge) addedBySource(d tree.Delta) error {
	folder, to := m.destination(d, m.target, m.source)
	if folder == "" || m.postponed[d.Path] {
		return nil
	}
	if taken, err := m.takes(d.Path); err != nil || !taken {
		return err
	}
	entry, edited := m.newTarget[d.Path]
	if _, merged := m.newBase[d.Path]; merged && !edited {
		return nil // It is a rename that the target's side won.
	}
	moved, err := m.relocate(d.Path, to, cmp.Or(entry, d.New), KeepSource)
	if moved {
		m.newBase[d.Path] = d.New
	}
	return err
}

// addedByTarget is addedBySource for a folder that the source moved.
func (m *moveMerge) addedByTarget(d tree.Delta) error {
	folder, to := m.destination(d, m.source, m.target)
	entry, edited := m.newTarget[d.Path]
	if folder == "" || edited && !entry.Exists() || m.postponed[d.Path] {
		return nil
	}
	// A folder of which a part stays has not moved yet.
	whole, known := m.takenWhole[folder]
	if !known {
		var paths []string
		for _, own := range m.source.deltas {
			if tree.Within(own.Path, folder) {
				paths = append(paths, own.Path, cmp.Or(m.source.renamed[own.Path].To, own.Path))
			}
		}
		var err error
		if whole, err = m.takes(paths...); err != nil {
			return err
		}
		m.takenWhole[folder] = whole
	}
	if !whole {
		return nil
	}
	_, err := m.relocate(d.Path, to, cmp.Or(entry, d.New), KeepTarget)
	return err
}

// destination returns the renamed folder that an added file lies in, or "", and the file's path after that
// rename, or "" if the folder was split evenly.
func (m *moveMerge) destination(d tree.Delta, mover, adder sideChanges) (folder, to string) {
	if d.Operation() != tree.Added {
		return "", ""
	}
	for folder = mover.goneFolderOf(d.Path); folder != ""; folder = mover.goneFolderOf(folder) {
		switch places := mover.folders[folder]; {
		case len(places) > 1:
			return folder, ""
		case len(places) == 0:
		case len(adder.folders[places[0]]) == 1:
			return "", "" // The file's own side has renamed that folder in turn.
		default:
			return folder, tree.Join(places[0], d.Path[len(folder)+1:])
		}
	}
	return "", ""
}

// relocate notes the conflict about a file's folder, and moves it unless its own side wins or it has nowhere to go.
func (m *moveMerge) relocate(from, to string, entry tree.Entry, own Resolution) (moved bool, err error) {
	if to != "" && m.options.OnConflict != own && m.options.OnConflict != Fail {
		inTarget, errTarget := m.isFree(m.target.root, to, "")
		inSource, errSource := m.isFree(m.source.root, to, "")
		moved, err = inTarget && inSource, errors.Join(errTarget, errSource)
	}
	if !moved {
		m.conflicts = append(m.conflicts, from)
		return false, err
	}
	m.conflicts = append(m.conflicts, to)
	m.newTarget[from], m.newTarget[to] = tree.Entry{}, entry
	return true, nil
}

// takes reports whether [Options.Include] selects the source's changes at all of these paths.
func (m *moveMerge) takes(paths ...string) (bool, error) {
	for _, path := range paths {
		for end := 1; end <= len(path); end++ {
			if end < len(path) && path[end] != '/' {
				continue
			}
			was, errWas := tree.Lookup(m.ctx, m.batch, m.base, path[:end])
			now, errNow := tree.Lookup(m.ctx, m.batch, m.source.root, path[:end])
			if err := errors.Join(errWas, errNow); err != nil || !m.includes(tree.Delta{Path: path[:end], Old: was, New: now}) {
				return false, err
			}
		}
	}
	return true, nil
}

// isFree reports whether a file can be put at a path without replacing anything but the file at leaving.
func (m *moveMerge) isFree(root tree.Hash, path, leaving string) (bool, error) {
	for at := path; at != ""; at, _ = tree.Split(at) {
		e, err := tree.Lookup(m.ctx, m.batch, root, at)
		if err != nil || at != leaving && e.IsLeaf() || m.newTarget[at].Exists() {
			return false, err
		}
		if at != path || e.Kind != tree.Dir {
			continue
		}
		// A folder may give way if it holds nothing but the file that leaves.
		if !tree.Within(leaving, path) || e.Count != int64(strings.Count(leaving[len(path):], "/")) {
			return false, nil
		}
	}
	return true, nil
}

// edited returns a state after some edits, without the folders that they empty and that the source lacks.
func (m *moveMerge) edited(root tree.Hash, edits map[string]tree.Entry) (tree.Hash, error) {
	builder := tree.NewBuilder(m.batch, root)
	left := map[string]bool{}
	for path, e := range edits {
		if e.Exists() {
			continue
		}
		if err := builder.Set(m.ctx, path, tree.Entry{}); err != nil {
			return root, err
		}
		for dir, _ := tree.Split(path); dir != ""; dir, _ = tree.Split(dir) {
			left[dir] = true
		}
	}
	for _, path := range slices.Sorted(maps.Keys(edits)) {
		if !edits[path].Exists() {
			continue
		}
		if err := builder.Set(m.ctx, path, edits[path]); err != nil {
			return root, err
		}
	}
	root, err := builder.Finish(m.ctx)
	if err != nil {
		return root, err
	}
	removed := map[string]int64{} // folders, beneath each folder
	for _, dir := range slices.Backward(slices.Sorted(maps.Keys(left))) {
		e, errOwn := tree.Lookup(m.ctx, m.batch, root, dir)
		inSource, errSource := tree.Lookup(m.ctx, m.batch, m.source.root, dir)
		if err = errors.Join(errOwn, errSource); err == nil && e.Kind == tree.Dir && e.Count == removed[dir] && inSource.Kind != tree.Dir {
			parent, _ := tree.Split(dir)
			removed[parent] += e.Count + 1
			err = builder.Set(m.ctx, dir, tree.Entry{})
		}
		if err != nil {
			return root, err
		}
	}
	return builder.Finish(m.ctx)
}
