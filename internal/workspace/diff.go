package workspace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"strings"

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
}

// A Difference is a set of changes to files and links, without .git, and without the ignored files
// that were not named.
type Difference struct {
	Changed []tree.Change
	Secrets []string // of the ignored .env files among them; only [Workspace.Diff] sets it

	objects merge.Objects
	deltas  []tree.Delta
	renames []merge.Rename
	renamed map[string]merge.Rename // by both paths
}

func (d *Difference) add(delta tree.Delta) error {
	d.deltas = append(d.deltas, delta)
	d.Changed = append(d.Changed, tree.Change{Path: delta.Path, Operation: delta.Operation()})
	return nil
}

// findRenames pairs the deleted and added paths. Call it when all are added.
func (d *Difference) findRenames(ctx context.Context) (err error) {
	d.renames, err = merge.RenamesAmong(ctx, d.objects, d.deltas)
	d.renamed = noteRenames(d.Changed, d.renames)
	return err
}

// noteRenames says of each added path where it came from, and returns the renames by both their paths.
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

// shown returns Changed[i] as a reader sees it: all that a rename changed is at its new path.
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

// WritePatch writes a patch that git apply takes, and returns the paths that were too large for one.
func (d *Difference) WritePatch(ctx context.Context, w io.Writer) (omitted []string, err error) {
	return merge.WritePatch(ctx, w, d.objects, d.deltas, d.renames...)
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
	defer t.end()
	if err := t.updateBase(ctx); err != nil {
		return err
	}
	from, hiddenFrom, err := t.state(ctx, cmp.Or(request.From, NameBase))
	if err != nil {
		return err
	}
	to, hiddenTo, err := t.state(ctx, cmp.Or(request.To, NameNow))
	if err != nil {
		return err
	}
	t.writer.Release() // A slow reader must not hold up the sandbox.
	if err := checkPaths(ctx, t.batch, request.Paths, from, to); err != nil {
		return err
	}
	selected := selection{newBlindSpots(t.rules, append(hiddenFrom, hiddenTo...)), t.ignored(ctx, to, from), request.Paths}
	unapplied := request.From == "" && request.To == ""
	if unapplied && w.project != nil {
		// Without the project, the difference from the base is the best to be had.
		if seen, err := t.viewProject(ctx, false); err == nil {
			if o, err := t.outgoing(ctx, &seen, request.Paths); err == nil {
				o.close()
				from, to, selected = o.start, o.root, o.selected
			}
		}
	}
	difference := &Difference{objects: t.batch}
	if err := selected.changes(ctx, t.batch, from, to, difference.add); err != nil {
		return err
	}
	if err := difference.findRenames(ctx); err != nil {
		return err
	}
	if unapplied && len(request.Paths) == 0 {
		if _, err := w.custom.addChanges(ctx, difference); err != nil {
			return err
		}
	}
	if err := difference.findSecrets(ctx, selected.ignored); err != nil {
		return err
	}
	return use(difference)
}

// state returns the files that a name stands for, and the paths that it cannot speak for.
func (t *txn) state(ctx context.Context, name string) (_ tree.Hash, _ []folder.Hidden, err error) {
	if name == NamePrevious {
		if name, err = t.previous(ctx); err != nil {
			return tree.Hash{}, nil, err
		}
	}
	switch {
	case name == NameNow || name == NameProject && t.inPlace && t.custom == nil:
		err := t.scan(ctx, true)
		return t.present, t.scanned.Hidden, err
	case name == NameProject:
		if t.project == nil {
			return tree.Hash{}, nil, errNoProject
		}
		seen, err := t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: t.head.Base})
		return seen.root, seen.hidden, err
	default:
		found, err := t.resolve(ctx, name)
		return found.root, nil, err
	}
}

var errNoProject = errs.Unavailable.Errorf("this sandbox was not made from a folder of yours, so there is no project to reach; call diff for a patch")

// A Stored is a file or folder in a state.
type Stored struct {
	Entry   tree.Entry
	Listing tree.Tree // of a folder
	Content io.Reader // of a file
	Secrets []string  // of an ignored .env file
}

// ReadAt finds a path in a state that [DiffRequest] could name, and calls use with it. It follows the
// links that stay within the workspace, whose own path in the sandbox is root.
func (w *Workspace) ReadAt(ctx context.Context, name, root, file string, use func(Stored) error) error {
	t, err := w.begin(ctx)
	if err != nil {
		return err
	}
	defer t.end()
	hash, _, err := t.state(ctx, name)
	if err != nil {
		return err
	}
	t.writer.Release()
	resolved, inside, err := follow(ctx, t.batch, hash, root, file)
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
		// A reader that wants one page would never reach the end, where damage shows.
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

// maxLinks is how many links one path may pass, as in Linux.
const maxLinks = 40

// follow resolves the links in a path of a state that lies at the absolute path root. It reports false
// if the path leaves the state, or loops.
func follow(ctx context.Context, src tree.Source, state tree.Hash, root, file string) (string, bool, error) {
	at, rest := "", strings.Split(file, "/")
	for links := 0; len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		switch {
		case name == "" || name == ".":
			continue
		case name == ".." && at == "":
			return "", false, nil
		case name == "..":
			at, _ = tree.Split(at)
			continue
		}
		e, err := tree.Lookup(ctx, src, state, tree.Join(at, name))
		if err != nil {
			return "", false, err
		}
		if e.Kind != tree.Link {
			at = tree.Join(at, name)
			continue
		}
		target := e.Target
		if links++; links > maxLinks || path.IsAbs(target) && !tree.Within(target, root) {
			return "", false, nil
		}
		if path.IsAbs(target) {
			at, target = "", strings.TrimPrefix(target, root)
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return at, true, nil
}
