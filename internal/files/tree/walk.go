package tree

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// Lookup returns the entry at path, or the zero Entry. It follows no link. The path "" is the root.
func Lookup(ctx context.Context, src Source, root Hash, path string) (Entry, error) {
	entry := Entry{Kind: Dir, Hash: root}
	if path == "" {
		return entry, nil
	}
	for name := range strings.SplitSeq(path, "/") {
		t, err := Load(ctx, src, entry.Subtree())
		if err != nil {
			return Entry{}, err
		}
		entry = t.Find(name)
	}
	return entry, nil
}

// Walk visits every entry beneath root, a folder before its content. Returning [fs.SkipDir] skips that
// content.
func Walk(ctx context.Context, src Source, root Hash, visit func(path string, e Entry) error) error {
	return Diff(ctx, src, Empty, root, func(d Delta) error { return visit(d.Path, d.New) })
}

// A Delta is a path whose entry differs between two states. A side that lacks it has the zero Entry.
type Delta struct {
	Path     string
	Old, New Entry
}

// Diff visits every path whose entries differ in any way, even in time alone, a folder before its
// content. Returning [fs.SkipDir] skips that content.
func Diff(ctx context.Context, src Source, from, to Hash, visit func(Delta) error) error {
	return diff(ctx, src, "", 0, from, to, visit)
}

func diff(ctx context.Context, src Source, dir string, depth int, from, to Hash, visit func(Delta) error) error {
	if from == to {
		return nil
	}
	if depth >= MaxDepth {
		return errs.LimitExceeded.Errorf("folders nest more than %d deep", MaxDepth)
	}
	before, errBefore := Load(ctx, src, from)
	after, errAfter := Load(ctx, src, to)
	if err := errors.Join(errBefore, errAfter, ctx.Err()); err != nil {
		return err
	}
	for a, b := range Pairs(before, after) {
		if a == b {
			continue
		}
		path := Join(dir, max(a.Name, b.Name))
		err := visit(Delta{Path: path, Old: a, New: b})
		if err == nil {
			err = diff(ctx, src, path, depth+1, a.Subtree(), b.Subtree(), visit)
		}
		if err != nil && !errors.Is(err, fs.SkipDir) {
			return err
		}
	}
	return nil
}

// Pairs yields, for each name in either tree, its entry on both sides.
func Pairs(left, right Tree) iter.Seq2[Entry, Entry] {
	return func(yield func(Entry, Entry) bool) {
		for l, r := left, right; len(l) > 0 || len(r) > 0; {
			var a, b Entry
			switch {
			case len(r) == 0 || len(l) > 0 && l[0].Name < r[0].Name:
				a, l = l[0], l[1:]
			case len(l) == 0 || r[0].Name < l[0].Name:
				b, r = r[0], r[1:]
			default:
				a, b, l, r = l[0], r[0], l[1:], r[1:]
			}
			if !yield(a, b) {
				return
			}
		}
	}
}

// An Operation says how a file or link changed.
type Operation string

// The operations.
const (
	Added    Operation = "added"
	Modified Operation = "modified"
	Deleted  Operation = "deleted"
)

// Operation returns what d did to a file or link, or "" if it concerns only a folder or a time.
func (d Delta) Operation() Operation {
	switch was, is := d.Old.IsLeaf(), d.New.IsLeaf(); {
	case was && is && !d.Old.Same(d.New):
		return Modified
	case was && !is:
		return Deleted
	case is && !was:
		return Added
	default:
		return ""
	}
}

// A Change is a file or link that was added, modified or deleted.
type Change struct {
	Path      string    `json:"path"`
	Operation Operation `json:"operation"`
	From      string    `json:"from,omitempty"` // of an added path: the deleted one that it was renamed from
}
