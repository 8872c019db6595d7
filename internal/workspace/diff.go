package workspace

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A DiffRequest names two states: ids, labels, base, previous, project or now.
type DiffRequest struct {
	From  string // the default is base
	To    string // the default is now
	Paths []string
	// Others has the files of other sandboxes, under the names that From and To use for them.
	Others map[string]Files
	// Withholds, if set, is asked about each changed path. Those that it picks are left out.
	Withholds func(path string) bool
}

// Files are the state of a workspace, for another of the same project to compare with.
type Files struct {
	root   tree.Hash
	hidden []folder.Hidden
}

// Files stores the present state, and takes no checkpoint. Without a session it gives the newest checkpoint's.
// Use the result at once, since nothing keeps it from the garbage collector.
func (w *Workspace) Files(ctx context.Context) (Files, error) {
	t, err := w.beginLatest(ctx)
	if err != nil {
		return Files{}, err
	}
	defer t.release()
	if err := t.admitFetched(ctx); err != nil {
		return Files{}, err
	}
	return Files{t.present, t.scanned.Hidden}, t.batch.Commit(ctx)
}

// A Difference is a set of changes to files and links, without .git, and without the ignored files
// that were not named.
type Difference struct {
	Changed []tree.Change
	Secrets []string // values from the ignored .env files among them, to be masked; only [Workspace.Diff] sets it

	// Withheld lists the changed paths that [DiffRequest.Withholds] kept out of Changed.
	Withheld []string

	// Folders says what a write does to folders that its changes to files do not show, as in "docs (mode 0755 to 0777)".
	Folders []string

	// ID is the same for the same changes, and so for the same patch. Only [Workspace.Diff] sets it.
	ID tree.Hash

	objects tree.Objects
	deltas  []tree.Delta
	renames []merge.Rename
	renamed map[string]merge.Rename // by the old path and by the new one
}

func (d *Difference) add(delta tree.Delta) error {
	d.deltas = append(d.deltas, delta)
	d.Changed = append(d.Changed, tree.Change{Path: delta.Path, Operation: delta.Operation()})
	return nil
}

// addUnless returns an add that only lists the paths that withholds picks. That may be nil.
func (d *Difference) addUnless(withholds func(path string) bool) func(tree.Delta) error {
	return func(delta tree.Delta) error {
		if withholds != nil && withholds(delta.Path) {
			d.Withheld = append(d.Withheld, delta.Path)
			return nil
		}
		return d.add(delta)
	}
}

// addOther adds changes that a strategy reports. They have no content to show.
func (d *Difference) addOther(changes []tree.Change) {
	for _, change := range changes {
		d.Changed, d.deltas = append(d.Changed, change), append(d.deltas, tree.Delta{Path: change.Path})
	}
}

// findRenames pairs the deleted and added paths. Call it when all are added.
func (d *Difference) findRenames(ctx context.Context) (err error) {
	d.renames, err = merge.RenamesAmong(ctx, d.objects, d.deltas)
	d.renamed = noteRenames(d.Changed, d.renames)
	return err
}

// knownRenames are the renames in the difference with an ID.
type knownRenames struct {
	id      tree.Hash
	renames []merge.Rename
}

// identify sets the ID of a difference, and finds its renames. Those take reading files, so it keeps them for the next
// page of the same patch.
func (w *Workspace) identify(ctx context.Context, d *Difference) error {
	sum := sha256.New()
	for _, delta := range d.deltas {
		fmt.Fprintf(sum, "%s\x00", delta.Path)
		for _, e := range []tree.Entry{delta.Old, delta.New} {
			fmt.Fprintf(sum, "%d %d %s%s\x00", e.Kind, e.Mode, e.Hash[:], e.Target)
		}
	}
	sum.Sum(d.ID[:0])
	if known := w.lastRenames.Load(); known != nil && known.id == d.ID {
		d.renames, d.renamed = known.renames, noteRenames(d.Changed, known.renames)
		return nil
	}
	err := d.findRenames(ctx)
	if err == nil {
		w.lastRenames.Store(&knownRenames{d.ID, d.renames})
	}
	return err
}

// noteRenames sets From in each added path that is a rename, and returns the renames by their old and new paths.
func noteRenames(changes []tree.Change, renames []merge.Rename) map[string]merge.Rename {
	renamed := make(map[string]merge.Rename, 2*len(renames))
	for _, r := range renames {
		renamed[r.From], renamed[r.To] = r, r
	}
	for i, change := range changes {
		if change.Operation == tree.Added {
			changes[i].From = renamed[change.Path].From
		}
	}
	return renamed
}

// RenamedTo returns the path that the deleted Changed[i] moved to, or "".
func (d *Difference) RenamedTo(i int) string {
	if r := d.renamed[d.Changed[i].Path]; r.From == d.Changed[i].Path {
		return r.To
	}
	return ""
}

// shown returns Changed[i] as it is displayed: a rename shows its changes at the new path, and nothing at the old one.
func (d *Difference) shown(i int) tree.Delta {
	switch r, renamed := d.renamed[d.deltas[i].Path]; {
	case !renamed:
		return d.deltas[i]
	case r.To == d.deltas[i].Path:
		return r.Delta()
	default:
		return tree.Delta{Path: r.From}
	}
}

// WritePatch writes a patch, and returns the paths that were too large for one.
func (d *Difference) WritePatch(ctx context.Context, w io.Writer, style merge.Style) (omitted []string, err error) {
	return merge.WritePatch(ctx, w, style, d.objects, d.deltas, d.renames...)
}

// WritePatchPart is WritePatch for a part. It also returns where the next part starts, or len(d.Changed).
func (d *Difference) WritePatchPart(ctx context.Context, w io.Writer, style merge.Style, part merge.Part) (next int, omitted []string, err error) {
	return merge.WritePatchPart(ctx, w, style, d.objects, d.deltas, d.renames, part)
}

// Stat counts the lines that Changed[i] adds and deletes.
func (d *Difference) Stat(ctx context.Context, i int) (merge.Stat, error) {
	return merge.Count(ctx, d.objects, d.shown(i))
}

// Diff compares two states, and calls use with the result, which is valid until use returns.
func (w *Workspace) Diff(ctx context.Context, request DiffRequest, use func(*Difference) error) error {
	t, err := w.begin(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	if err := t.updateBase(ctx); err != nil {
		return err
	}
	filesOf := func(name string) (tree.Hash, []folder.Hidden, error) {
		if other, ok := request.Others[name]; ok {
			return other.root, other.hidden, nil
		}
		return t.filesOf(ctx, name)
	}
	from, hiddenFrom, err := filesOf(cmp.Or(request.From, NameBase))
	if err != nil {
		return err
	}
	to, hiddenTo, err := filesOf(cmp.Or(request.To, NameNow))
	if err != nil {
		return err
	}
	t.writer.Release() // A slow reader must not hold up the sandbox.
	if err := t.checkPaths(ctx, request.Paths, from, to); err != nil {
		return err
	}
	selected := selection{newExclusions(t.rules, append(hiddenFrom, hiddenTo...)), t.ignored(ctx, to, from), request.Paths}
	unapplied := request.From == "" && request.To == ""
	if unapplied && w.project != nil {
		// Show exactly what an apply would take. If the project cannot be read, show the difference from the base.
		if project, err := t.scanProject(ctx, projectScanOptions{lazy: true}); err == nil {
			if o, err := t.outgoing(ctx, &project, request.Paths); err == nil {
				o.close()
				from, to, selected = o.start, o.root, o.selected
			}
		}
	}
	difference := &Difference{objects: t.batch}
	var memory workMemory
	defer memory.release()
	if err := selected.changes(ctx, t.batch, from, to, memory.counting(ctx, t.batch, from, to, difference.addUnless(request.Withholds))); err != nil {
		return err
	}
	if err := w.identify(ctx, difference); err != nil {
		return err
	}
	if unapplied && len(request.Paths) == 0 {
		others, err := w.isolation.otherChanges(ctx)
		if err != nil {
			return err
		}
		difference.addOther(others)
	}
	if err := difference.findSecrets(ctx, selected.ignored); err != nil {
		return err
	}
	return use(difference)
}

// filesOf returns the state that a name in a [DiffRequest] stands for, and the paths that its scan left out.
func (t *txn) filesOf(ctx context.Context, name string) (_ tree.Hash, _ []folder.Hidden, err error) {
	if name == NamePrevious {
		if name, err = t.previous(ctx); err != nil {
			return tree.Hash{}, nil, err
		}
	}
	switch {
	case name == NameNow || name == NameProject && t.isolation.isProject():
		err := t.scan(ctx, folder.Events)
		return t.present, t.scanned.Hidden, err
	case name == NameProject:
		if t.project == nil {
			return tree.Hash{}, nil, errNoProject
		}
		project, err := t.readProject(ctx, projectScanOptions{})
		return project.root, project.hidden, err
	default:
		found, err := t.resolve(ctx, name)
		return found.root, nil, err
	}
}

// A Stored is a file or folder in a state.
type Stored struct {
	Entry   tree.Entry
	Listing tree.Tree // of a folder
	Content io.Reader // of a file
	Secrets []string  // values to mask, if it is an ignored .env file
}

// ReadAt finds a path in a state that [DiffRequest] could name, and calls use with it. It follows the
// links that stay within the workspace, whose own path in the sandbox is root.
func (w *Workspace) ReadAt(ctx context.Context, name, root, file string, use func(Stored) error) error {
	t, err := w.begin(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	hash, _, err := t.filesOf(ctx, name)
	if err != nil {
		return err
	}
	t.writer.Release()
	resolved, inside, err := resolveLinks(ctx, t.batch, hash, root, file)
	if err != nil {
		return err
	}
	if !inside {
		return errs.NotFound.Errorf("%q leads out of the workspace, so %q does not hold it; read it without a checkpoint", file, name)
	}
	var found Stored
	if found.Entry, err = tree.Lookup(ctx, t.batch, hash, resolved); err != nil {
		return err
	}
	switch found.Entry.Kind {
	case tree.Dir:
		if found.Listing, err = tree.Load(ctx, t.batch, found.Entry.Hash); err != nil {
			return err
		}
	case tree.File:
		// Damage shows only at the end of a blob, which a caller that reads one page would never reach.
		if err := t.batch.CheckBlob(ctx, found.Entry.Hash); err != nil {
			return err
		}
		if found.Secrets, err = storedSecrets(ctx, t.batch, t.ignored(ctx, hash, t.head.Base), resolved, found.Entry); err != nil {
			return err
		}
		blob, err := t.batch.OpenBlob(ctx, found.Entry.Hash)
		if err != nil {
			return err
		}
		defer blob.Close()
		found.Content = blob
	default:
		return absent(file, fmt.Sprintf("is not in %q; read its folder to see what is", name))
	}
	return use(found)
}

// difference lists the changes between two states, under the ignore rules of the states to and other.
func (t *txn) difference(ctx context.Context, from, to, other tree.Hash, hidden []folder.Hidden) (Difference, error) {
	difference := Difference{objects: t.batch}
	selected := selection{excluded: newExclusions(t.rules, hidden), ignored: t.ignored(ctx, to, other)}
	err := selected.changes(ctx, t.batch, from, to, difference.add)
	return difference, err
}
