package gitrepo

import (
	"context"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
)

// A markedIndex is the latest result of [Sanitizer.MarkExcluded] for one checkout.
type markedIndex struct {
	exclude  []string
	from, to tree.Hash
}

// MarkExcluded returns a sanitized state whose indexes have the skip-worktree bit on each excluded file. A sandbox
// lacks those files, and its git would otherwise take them for deleted.
func (v *Sanitizer) MarkExcluded(ctx context.Context, batch Batch, state tree.Hash, exclude []string) (tree.Hash, error) {
	if len(exclude) == 0 {
		return state, nil
	}
	inner, err := v.Checkouts(ctx, batch, state)
	if err != nil {
		return state, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	w := newWriter(ctx, batch)
	root := w.EditState(state)
	for _, checkout := range append(inner, "") {
		gitDir := tree.Join(checkout, ".git")
		if link := w.Lookup(state, gitDir); link.Kind == tree.File {
			gitDir = path.Join(checkout, strings.TrimSpace(strings.TrimPrefix(string(w.Content(link, maxConfig)), "gitdir:")))
		}
		if !tree.ValidPath(gitDir) || !tree.InGit(gitDir) {
			continue
		}
		if index := w.Lookup(state, gitDir+"/index"); index.Kind == tree.File && index.Size <= maxStored {
			root.Change(gitDir+"/index", index, v.markIndex(w, batch, checkout, index, exclude))
		}
	}
	return root.Done().Hash, w.Err
}

// markIndex remembers its result, since the project is scanned often and its index seldom changes.
func (v *Sanitizer) markIndex(w *writer, batch Batch, checkout string, index tree.Entry, exclude []string) tree.Entry {
	if last := v.marked[checkout]; last.from == index.Hash && slices.Equal(last.exclude, exclude) {
		if last.to == last.from {
			return index
		}
		size, stored, err := batch.HasBlob(w.Ctx, last.to)
		w.Fail(err)
		if stored {
			index.Hash, index.Size = last.to, size
			return index
		}
	}
	marked, patterns := index, ignore.Compile(exclude)
	data := gitindex.WithSkipWorktree(w.Content(index, maxStored), func(file string, isDir bool) bool {
		return patterns.Match(tree.Join(checkout, file), isDir)
	})
	if data != nil {
		marked = w.Rewritten(index, string(data))
	}
	if w.Err == nil {
		v.marked[checkout] = markedIndex{exclude, index.Hash, marked.Hash}
	}
	return marked
}
