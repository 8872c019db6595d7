package merge

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A Batch is the part of a checkpoint batch that a merge needs.
type Batch interface {
	tree.Objects
	tree.Sink
	PutBytes(ctx context.Context, data []byte) (tree.Hash, error)
}

// Options adjust a merge.
type Options struct {
	// Include is asked about each path that differs between base and source, a folder before its
	// content. False leaves the path and all beneath it alone, in the target and in the base. A new
	// folder of which nothing is included is not made. Nil includes everything.
	Include func(tree.Delta) bool
	// Passes selects the included folders that are only on the way to what is wanted. A change of their mode is left out.
	Passes func(folder string) bool
	// Yield selects paths that are taken only if the target has not changed them. They never conflict.
	Yield func(tree.Delta) bool
	// Movable selects, on both sides and a folder before its content, the paths among which renames are
	// found. It must leave out those that yield. Nil finds none. A rename by the source counts only if
	// both its paths are included.
	Movable func(tree.Delta) bool

	OnConflict               Resolution
	SourceLabel, TargetLabel string // for markers
}

// A Result is the outcome of [Trees].
type Result struct {
	Root      tree.Hash     // the new target
	Base      tree.Hash     // the base, with the source's version of each path that was merged
	Changes   []tree.Change // from the old target to the new
	Conflicts []string      // every path that conflicted, however it was resolved
	// Unmarked lists the conflicts that [Markers] cannot show: binary files, links, modes, deletions and
	// folders. They keep the target's version and their base, so the next merge meets them again.
	Unmarked []string
}

// Trees carries the changes from base to source into target, at the cost of what differs between the
// first two. A conflict is no error: with [Fail] the result lists it, and Root and Base are as they were.
//
// A new time alone is no change, and a file's mode merges apart from its content. A deleted folder stays
// for as long as the target has something in it that the merge does not delete.
//
// A change follows a file that the other side renamed. As in git, it is a conflict if the other side deleted a
// renamed file or gave it another name, or added a file to a renamed folder; [Markers] moves such a file along.
func Trees(ctx context.Context, batch Batch, base, source, target tree.Hash, options Options) (Result, error) {
	m := treeMerge{ctx: ctx, batch: batch, options: options, included: map[string]bool{}, postponed: map[string]bool{}}
	movedBase, movedTarget, err := m.mergeMoves(base, source, target)
	if err != nil {
		return Result{}, err
	}
	top := func(hash tree.Hash) tree.Entry { return tree.Entry{Kind: tree.Dir, Hash: hash} }
	merged, err := m.contents(versions{base: top(movedBase), source: top(source), target: top(movedTarget)})
	if err != nil {
		return Result{}, err
	}
	slices.Sort(m.conflicts)
	slices.Sort(m.unmarked)
	m.conflicts, m.unmarked = slices.Compact(m.conflicts), slices.Compact(m.unmarked)
	if options.OnConflict == Fail && len(m.conflicts) > 0 {
		return Result{Root: target, Base: base, Conflicts: m.conflicts, Unmarked: m.unmarked}, nil
	}
	result := Result{Root: merged.target.Hash, Base: merged.base.Hash, Conflicts: m.conflicts, Unmarked: m.unmarked}
	err = tree.Diff(ctx, batch, target, result.Root, func(d tree.Delta) error {
		if op := d.Operation(); op != "" {
			result.Changes = append(result.Changes, tree.Change{Path: d.Path, Operation: op})
		}
		return nil
	})
	return result, err
}

type treeMerge struct {
	ctx                 context.Context
	batch               Batch
	options             Options
	conflicts, unmarked []string
	included            map[string]bool // the answers of Include, which is asked once about a path
	postponed           map[string]bool // the names of renamed files whose conflicts stay open
}

func (m *treeMerge) includes(d tree.Delta) bool {
	if m.options.Include == nil {
		return true
	}
	included, asked := m.included[d.Path]
	if !asked {
		included = m.options.Include(d)
		m.included[d.Path] = included
	}
	return included
}

// versions are the three entries at one path.
type versions struct {
	path                 string
	depth                int
	base, source, target tree.Entry
}

func (v versions) delta() tree.Delta { return tree.Delta{Path: v.path, Old: v.base, New: v.source} }

// A pair is the new target and the new base at one path.
type pair struct{ target, base tree.Entry }

func (v versions) untouched() pair { return pair{v.target, v.base} }

// contents merges what lies beneath three entries, and returns two folders, which may be empty.
func (m *treeMerge) contents(v versions) (pair, error) {
	if v.depth >= tree.MaxDepth {
		return pair{}, errs.LimitExceeded.Errorf("folders nest more than %d deep", tree.MaxDepth)
	}
	base, errBase := tree.Load(m.ctx, m.batch, v.base.Subtree())
	source, errSource := tree.Load(m.ctx, m.batch, v.source.Subtree())
	target, errTarget := tree.Load(m.ctx, m.batch, v.target.Subtree())
	if err := errors.Join(errBase, errSource, errTarget, m.ctx.Err()); err != nil {
		return pair{}, err
	}
	var targetEdits, baseEdits tree.Tree
	for b, s := range tree.Pairs(base, source) {
		if b == s {
			continue
		}
		name := max(b.Name, s.Name)
		child := versions{tree.Join(v.path, name), v.depth + 1, b, s, target.Find(name)}
		merged, err := m.entry(child)
		if err != nil {
			return pair{}, err
		}
		targetEdits = appendEdit(targetEdits, name, child.target, merged.target)
		baseEdits = appendEdit(baseEdits, name, b, merged.base)
	}
	newTarget, errTarget := m.edit(firstFolder(v.target, v.source, v.base), v.target.Subtree(), target, targetEdits)
	newBase, errBase := m.edit(firstFolder(v.source, v.base, v.target), v.base.Subtree(), base, baseEdits)
	return pair{newTarget, newBase}, errors.Join(errTarget, errBase)
}

// appendEdit notes a new entry for name. One of no kind stands for a removal.
func appendEdit(edits tree.Tree, name string, before, after tree.Entry) tree.Tree {
	if before == after {
		return edits
	}
	after.Name = name
	return append(edits, after)
}

func firstFolder(entries ...tree.Entry) tree.Entry {
	for _, e := range entries {
		if e.Kind == tree.Dir {
			return e
		}
	}
	return tree.Entry{}
}

// edit returns folder with the given listing, after the edits, as its content.
func (m *treeMerge) edit(folder tree.Entry, hash tree.Hash, listing, edits tree.Tree) (_ tree.Entry, err error) {
	if len(edits) > 0 {
		edited := make(tree.Tree, 0, len(listing)+len(edits))
		for e, edit := range tree.Pairs(listing, edits) {
			if edit.Name != "" {
				e = edit
			}
			if e.Exists() {
				edited = append(edited, e)
			}
		}
		listing = edited
		hash, err = m.batch.PutTree(m.ctx, listing)
	}
	folder.Hash = hash
	folder.Size, folder.Count = listing.Totals()
	return folder, err
}

func (m *treeMerge) entry(v versions) (pair, error) {
	switch {
	case v.base.Same(v.source) && v.base.Subtree() == v.source.Subtree():
		return pair{v.target, v.source}, nil
	case m.postponed[v.path], !m.includes(v.delta()):
		return v.untouched(), nil
	case v.source.Kind == tree.Dir:
		return m.folder(v)
	case v.base.Kind == tree.Dir:
		return m.formerFolder(v)
	default:
		return m.leaf(v)
	}
}

// folder merges a path at which the source has a folder.
func (m *treeMerge) folder(v versions) (pair, error) {
	before := m.mark()
	merged, err := m.contents(v)
	if err != nil {
		return pair{}, err
	}
	isNew := v.base.Kind != tree.Dir
	if isNew && merged.base.Hash == tree.Empty && v.source.Hash != tree.Empty {
		// Nothing in it was taken, so all that happened here is that any file has gone.
		v.source = tree.Entry{}
		return m.leaf(v)
	}
	switch {
	case v.target.Kind == tree.Dir:
		if !isNew && m.options.Passes != nil && m.options.Passes(v.path) {
			merged.base.Mode = v.base.Mode
		} else if !isNew && v.target.Mode == v.base.Mode {
			merged.target.Mode = v.source.Mode
		}
		return merged, nil
	case !isNew && merged.target.Hash == tree.Empty && (!v.target.Exists() || m.mark() == before):
		// The target did away with the folder, and the source has nothing to put in it.
		return pair{v.target, merged.base}, nil
	case !v.target.Exists() || v.target.Same(v.base):
		return merged, nil
	}
	// The target has a file or link of its own here.
	m.rewind(before)
	whole, err := m.contents(versions{path: v.path, depth: v.depth, source: v.source})
	return m.conflict(v, whole.target), err
}

// formerFolder merges a path at which the source did away with a folder.
func (m *treeMerge) formerFolder(v versions) (pair, error) {
	before := m.mark()
	merged, err := m.contents(v)
	if err != nil {
		return pair{}, err
	}
	switch {
	case !v.source.Exists():
		if v.target.Kind != tree.Dir {
			merged.target = v.target
		} else if merged.target.Hash == tree.Empty {
			merged.target = tree.Entry{}
		}
		if merged.base.Hash == tree.Empty {
			merged.base = tree.Entry{}
		}
		return merged, nil
	case v.target.Kind != tree.Dir:
		return m.leaf(v)
	case merged.target.Hash == tree.Empty:
		return pair{v.source, v.source}, nil
	}
	m.rewind(before)
	return m.conflict(v, v.source), nil
}

// A position is how many conflicts have been noted.
type position struct{ conflicts, unmarked int }

func (m *treeMerge) mark() position { return position{len(m.conflicts), len(m.unmarked)} }

// rewind forgets the conflicts beneath a path that turns out to conflict as a whole.
func (m *treeMerge) rewind(to position) {
	m.conflicts, m.unmarked = m.conflicts[:to.conflicts], m.unmarked[:to.unmarked]
}

func (m *treeMerge) yields(v versions) bool {
	return m.options.Yield != nil && m.options.Yield(v.delta())
}

// conflict resolves a conflict at a path that can have only one side's version.
func (m *treeMerge) conflict(v versions, source tree.Entry) pair {
	if m.yields(v) {
		return v.untouched()
	}
	m.conflicts = append(m.conflicts, v.path)
	switch m.options.OnConflict {
	case KeepSource:
		return pair{source, source}
	case KeepTarget:
		return pair{v.target, source}
	default:
		m.unmarked = append(m.unmarked, v.path)
		return v.untouched()
	}
}

// leaf merges a path at which the source has a file, a link or nothing.
func (m *treeMerge) leaf(v versions) (pair, error) {
	switch {
	case v.source.Same(v.base), v.source.Same(v.target), !v.source.Exists() && v.target.Kind == tree.Dir:
		return pair{v.target, v.source}, nil
	case v.target.Same(v.base), !v.target.Exists() && v.base.Kind == tree.Dir:
		return pair{v.source, v.source}, nil
	case v.source.Kind == tree.File && v.target.Kind == tree.File && !m.yields(v):
		return m.file(v)
	default:
		return m.conflict(v, v.source), nil
	}
}

// file merges a file that both sides changed.
func (m *treeMerge) file(v versions) (pair, error) {
	base, merged := v.base, v.target
	if base.Kind != tree.File {
		// Like git, merge two new files as if both had filled an empty one. No real mode equals this.
		base = tree.Entry{Mode: ^uint32(0)}
	}
	keepSource := m.options.OnConflict == KeepSource
	modeConflict := v.source.Mode != base.Mode && v.target.Mode != base.Mode && v.source.Mode != v.target.Mode
	if v.target.Mode == base.Mode || modeConflict && keepSource {
		merged.Mode = v.source.Mode
	}

	conflicts := 0
	switch {
	case v.target.Hash == base.Hash:
		merged.Hash, merged.Size, merged.MTime = v.source.Hash, v.source.Size, v.source.MTime
	case v.source.Hash != base.Hash && v.source.Hash != v.target.Hash:
		release, err := takeMemory(m.ctx, base, v.source, v.target)
		if err != nil {
			return pair{}, err
		}
		defer release()
		texts, err := readTexts(m.ctx, m.batch, base, v.source, v.target)
		if err != nil {
			return pair{}, err
		}
		if texts == nil {
			return m.conflict(v, v.source), nil
		}
		var data []byte
		data, conflicts = Lines(texts[0], texts[1], texts[2], m.options)
		if merged.Hash, err = m.batch.PutBytes(m.ctx, data); err != nil {
			return pair{}, err
		}
		merged.Size, merged.MTime = int64(len(data)), max(v.source.MTime, v.target.MTime)
	}

	if modeConflict && conflicts == 0 && (m.options.OnConflict == Markers || m.options.OnConflict == Fail) {
		return m.conflict(v, v.source), nil
	}
	if modeConflict || conflicts > 0 {
		m.conflicts = append(m.conflicts, v.path)
	}
	if merged.Same(v.target) {
		merged = v.target
	}
	return pair{merged, v.source}, nil
}

// readTexts returns the content of each entry, or nil unless all can be handled by line.
func readTexts(ctx context.Context, objects tree.Objects, entries ...tree.Entry) ([][]byte, error) {
	return readConverted(ctx, objects, func(data []byte) []byte { return data }, entries...)
}

// readConverted is [readTexts] for what convert makes of each content.
func readConverted(ctx context.Context, objects tree.Objects, convert func([]byte) []byte, entries ...tree.Entry) ([][]byte, error) {
	for _, e := range entries {
		if e.Kind == tree.File && e.Size > maxText {
			return nil, nil
		}
	}
	texts := make([][]byte, len(entries))
	for i, e := range entries {
		content, err := open(ctx, objects, e)
		if err != nil {
			return nil, err
		}
		whole := bytes.NewBuffer(make([]byte, 0, contentSize(e)+bytes.MinRead))
		_, err = whole.ReadFrom(io.LimitReader(content, maxText+1))
		content.Close()
		texts[i] = convert(whole.Bytes())
		if err != nil || !IsText(texts[i]) {
			return nil, err
		}
	}
	return texts, nil
}

// Entries is [Trees] for one file or link, which any side may lack. It reports whether there was no conflict.
func Entries(ctx context.Context, batch Batch, base, source, target tree.Entry, onConflict Resolution) (_ tree.Entry, clean bool, _ error) {
	m := treeMerge{ctx: ctx, batch: batch, options: Options{OnConflict: onConflict}}
	merged, err := m.leaf(versions{base: leafOnly(base), source: leafOnly(source), target: leafOnly(target)})
	return merged.target, len(m.conflicts) == 0, err
}

// Shared returns base with the changes that both changed and other have made to it. A change still counts as shared
// if other went on to change the same lines again.
func Shared(ctx context.Context, batch Batch, base, changed, other tree.Entry) (tree.Entry, error) {
	both, _, err := Entries(ctx, batch, base, changed, other, KeepTarget)
	if err != nil {
		return both, err
	}
	shared, _, err := Entries(ctx, batch, both, other, changed, KeepTarget)
	return shared, err
}
