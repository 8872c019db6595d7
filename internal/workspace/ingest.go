package workspace

import (
	"context"
	"io"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// A scan gives the content of a scanned folder. It is a [folder.Snapshot] on the host, or a scan in a guest.
type scan interface {
	Trees(ctx context.Context, paths []string, visit func(tree.Tree) error) error
	Files(ctx context.Context, paths []string, visit folder.Visitor) error
}

// ingest stores what the batch lacks of a scanned folder, whose hash the scanner gives as claimed, and returns the
// state that it stored. Every hash and size is computed here, so the result differs from claimed if the scanner lied,
// or if files changed after the scan. Those files are listed in changed.
//
// Known is a stored state that is likely to be similar. Whatever equals it is not looked up in the store.
//
// BeforeFetch, which may be nil, is told about how many bytes are new, and may refuse them.
func ingest(ctx context.Context, batch checkpoint.Batch, from scan, claimed, known tree.Hash, rules folder.Rules,
	beforeFetch func(ctx context.Context, bytes int64) error,
) (_ tree.Hash, changed []string, _ error) {
	if claimed == known || claimed == tree.Empty {
		return claimed, nil, nil
	}
	in := &ingester{batch: batch, from: from, rules: rules, wanted: map[tree.Hash]bool{}}
	root := &newFolder{entry: &tree.Entry{Kind: tree.Dir, Hash: claimed}, known: known}
	if stored, err := in.storedTree(ctx, root.entry); err != nil || stored {
		return claimed, nil, err
	}
	var all []*newFolder
	defer in.memory.release()
	for level, depth := []*newFolder{root}, 0; len(level) > 0; depth++ {
		if depth >= tree.MaxDepth {
			return known, nil, errs.LimitExceeded.Errorf("folders nest more than %d deep; remove them or add them to workspace.exclude", tree.MaxDepth)
		}
		all = append(all, level...)
		var err error
		if level, err = in.list(ctx, level); err != nil {
			return known, nil, err
		}
	}
	if in.newBytes > manyBytes {
		if err := in.memory.take(ctx, 0); err != nil {
			return known, nil, err
		}
	}
	// This follows the wait, or all of a tenant's sandboxes would be admitted before the first has stored anything.
	if beforeFetch != nil {
		if err := beforeFetch(ctx, in.newBytes+in.listed*storedEntry); err != nil {
			return known, nil, err
		}
	}
	if err := in.fetchFiles(ctx); err != nil {
		return known, nil, err
	}
	for _, d := range slices.Backward(all) {
		if err := in.finish(ctx, d); err != nil {
			return known, nil, err
		}
	}
	return root.entry.Hash, in.changed, nil
}

// A newFolder is a folder of the scan that is not stored yet.
type newFolder struct {
	path    string
	entry   *tree.Entry // in its parent's listing
	known   tree.Hash
	listing tree.Tree
}

// An ingester is one run of ingest. It lists the new folders level by level, then fetches the new files, and last
// stores the folders from the bottom up.
type ingester struct {
	batch checkpoint.Batch
	from  scan
	rules folder.Rules

	memory          workMemory
	total           int64 // the entries of the whole scan, as it claims
	newBytes        int64 // of files, likewise
	listed, fetched int64
	wanted          map[tree.Hash]bool
	files, repeats  []wantedFile // a repeat has the same claimed hash as one of files, and is fetched only if that turns out wrong
	changed         []string
}

type wantedFile struct {
	path    string
	entry   *tree.Entry
	earlier tree.Entry // a stored version that it may have much in common with, or the zero entry
}

// list fetches the listings of one level of new folders, and returns the new folders below them.
func (in *ingester) list(ctx context.Context, level []*newFolder) (next []*newFolder, err error) {
	paths := make([]string, len(level))
	for i, d := range level {
		paths[i] = d.path
	}
	err = in.from.Trees(ctx, paths, func(t tree.Tree) error {
		d := level[0]
		level, d.listing = level[1:], slices.Clone(t)
		in.listed += int64(len(t))
		if err := in.checkLimits(0, in.listed); err != nil {
			return err
		}
		if d.path == "" {
			_, in.total = t.Totals()
		}
		if len(in.files)+len(in.repeats)+len(next) > manyEntries {
			if err := in.memory.take(ctx, in.total); err != nil {
				return err
			}
		}
		queued := len(in.files) + len(in.repeats)
		below, err := in.classify(ctx, d)
		// Nothing will change such a listing, so the scan's own will do. In a first copy, that is most of them.
		if len(below) == 0 && len(in.files)+len(in.repeats) == queued && slices.Equal(d.listing, t) {
			d.listing = t
		}
		next = append(next, below...)
		return err
	})
	return next, err
}

// classify goes through a folder's entries, queues the files that the store lacks, and returns the subfolders that it
// lacks.
func (in *ingester) classify(ctx context.Context, d *newFolder) (below []*newFolder, err error) {
	// The known state only saves lookups, so damage to it must not stop new work from being saved.
	known, err := tree.Load(ctx, in.batch, d.known)
	if err != nil && errs.ClassOf(err) != errs.Corrupt {
		return nil, err
	}
	for i := range d.listing {
		e := &d.listing[i]
		was := known.Find(e.Name)
		var stored bool
		switch {
		case e.Kind == tree.Link:
			continue
		case e.Kind == was.Kind && e.Hash == was.Hash:
			e.Size, e.Count = was.Size, was.Count
			continue
		case e.Kind == tree.Dir:
			if stored, err = in.storedTree(ctx, e); !stored {
				below = append(below, &newFolder{path: tree.Join(d.path, e.Name), entry: e, known: was.Subtree()})
			}
		case in.wanted[e.Hash]:
			in.repeats, err = append(in.repeats, wantedFile{path: tree.Join(d.path, e.Name), entry: e}), nil
		default:
			file := wantedFile{path: tree.Join(d.path, e.Name), entry: e}
			if worthDelta(was, *e) {
				file.earlier = was
			}
			claimed := e.Size
			if e.Size, stored, err = in.batch.HasBlob(ctx, e.Hash); !stored {
				in.wanted[e.Hash], in.newBytes = true, in.newBytes+claimed
				in.files = append(in.files, file)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return below, nil
}

// storedTree reports whether a folder is stored. If so, it replaces the totals that the scanner claimed with the stored
// ones.
func (in *ingester) storedTree(ctx context.Context, e *tree.Entry) (bool, error) {
	if e.Hash != tree.Empty {
		if stored, err := in.batch.HasTree(ctx, e.Hash); err != nil || !stored {
			return false, err
		}
	}
	t, err := tree.Load(ctx, in.batch, e.Hash)
	if errs.ClassOf(err) == errs.Corrupt {
		return false, nil
	}
	e.Size, e.Count = t.Totals()
	return true, err
}

func (in *ingester) fetchFiles(ctx context.Context) error {
	if err := in.fetch(ctx, in.files); err != nil {
		return err
	}
	var missing []wantedFile
	for _, f := range in.repeats {
		size, stored, err := in.batch.HasBlob(ctx, f.entry.Hash)
		if err != nil {
			return err
		}
		f.entry.Size = size
		if !stored {
			missing = append(missing, f)
		}
	}
	return in.fetch(ctx, missing)
}

// fetch stores the content of files, and corrects their entries to what it really read.
func (in *ingester) fetch(ctx context.Context, files []wantedFile) error {
	if len(files) == 0 {
		return nil
	}
	paths := make([]string, len(files))
	for i, f := range files {
		paths[i] = f.path
	}
	defer offerBasis(ctx, in.batch, in.from, files)()
	return in.from.Files(ctx, paths, func(path string, now tree.Entry, content io.Reader) (err error) {
		e := files[0].entry
		files = files[1:]
		e.Kind = now.Kind
		if !now.Exists() {
			in.changed = append(in.changed, path)
			return nil
		}
		if err := in.checkLimits(now.Size, 0); err != nil {
			return err
		}
		e.Mode, e.MTime = now.Mode, now.MTime
		claimed := e.Hash
		if e.Hash, e.Size, err = in.batch.PutBlob(ctx, content); err != nil {
			return err
		}
		if e.Hash != claimed {
			in.changed = append(in.changed, path)
		}
		in.fetched += e.Size
		return in.checkLimits(in.fetched, 0)
	})
}

// finish stores a folder whose content is all stored.
func (in *ingester) finish(ctx context.Context, d *newFolder) (err error) {
	d.listing = slices.DeleteFunc(d.listing, func(e tree.Entry) bool { return !e.Exists() })
	d.entry.Size, d.entry.Count = d.listing.Totals()
	if err := in.checkLimits(d.entry.Size, d.entry.Count); err != nil {
		return err
	}
	d.entry.Hash, err = in.batch.PutTree(ctx, d.listing)
	return err
}

// checkLimits enforces the size limits, which the scanner should have checked itself but is not trusted to.
func (in *ingester) checkLimits(size, count int64) error {
	switch {
	case in.rules.MaxFiles > 0 && count > in.rules.MaxFiles:
		return errs.LimitExceeded.Errorf("the workspace has more than %d files (workspace.max_files); add the largest folders to workspace.exclude", in.rules.MaxFiles)
	case in.rules.MaxSize > 0 && size > in.rules.MaxSize:
		return errs.LimitExceeded.Errorf("the workspace holds more than %s (workspace.max_size); add the largest folders to workspace.exclude", text.Size(in.rules.MaxSize))
	}
	return nil
}
