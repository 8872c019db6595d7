package merge

import (
	"context"
	"io"

	"sandbox-mcp/internal/files/tree"
)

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

	if modeConflict && conflicts == 0 && m.options.OnConflict == Markers {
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
		texts[i], err = io.ReadAll(io.LimitReader(content, maxText+1))
		content.Close()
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
