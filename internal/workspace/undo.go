package workspace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// Undone is the result of an undo.
type Undone struct {
	Sandbox string // that made the apply
	Changed []tree.Change
	Moves   gitrepo.Moves // that put branches back
	Patch   string        // the file that has the undone changes, if their sandbox was destroyed
}

// An UndoRequest says which apply the caller takes for the latest. An empty field matches any.
type UndoRequest struct {
	Sandbox    string // that made it
	Checkpoint string
}

// A PastApply is what became of an apply.
type PastApply struct {
	UndoneAt time.Time // zero if it stands
	Last     bool      // it is the newest that stands
}

// Applies returns the applies in the project's log, by their checkpoints.
func (p *Project) Applies(ctx context.Context) (map[string]PastApply, error) {
	all, err := p.readLog(ctx)
	applies, checkpoints := map[string]PastApply{}, map[int64]string{}
	for _, e := range all {
		if e.Undo {
			applies[checkpoints[e.Undoes]] = PastApply{UndoneAt: e.At}
		} else {
			checkpoints[e.Number] = e.Checkpoint
		}
	}
	for _, e := range slices.Backward(all.notUndone()) {
		if e.From != e.To || len(e.Moves) > 0 {
			applies[e.Checkpoint] = PastApply{Last: true}
			break
		}
	}
	return applies, err
}

// UndoApply takes back the latest apply that has not been undone yet. The work then counts as unapplied in the sandbox
// again. It is a conflict if any of the apply's files or branches has changed since.
func (p *Project) UndoApply(ctx context.Context, store checkpoint.Store, rules folder.Rules, request UndoRequest) (Undone, error) {
	unlock, err := p.lock(ctx, store, rules)
	if err != nil {
		return Undone{}, err
	}
	defer unlock()
	batch, err := store.Begin(ctx)
	if err != nil {
		return Undone{}, err
	}
	defer batch.Close()
	all, err := p.readLog(ctx)
	if err != nil {
		return Undone{}, err
	}
	var last *journalEntry
	for _, apply := range slices.Backward(all.notUndone()) {
		// Pass over an apply that left nothing to undo: it only moved a base, or made a branch that has been deleted.
		apply.Moves = apply.Moves.WithoutDeleted(ctx, p.path)
		wroteFiles, err := anyChange(ctx, batch, apply.From, apply.To, func(d tree.Delta) bool { return tree.InGit(d.Path) })
		if len(apply.Moves) > 0 || wroteFiles || err != nil {
			last = &apply
			break
		}
	}
	switch {
	case last == nil:
		return Undone{}, errs.NotFound.Errorf("there is no apply left to undo in this project")
	case request.Sandbox != "" && request.Sandbox != last.Sandbox:
		return Undone{}, errs.Conflict.Errorf("the project's last apply was made by the sandbox %s, so nothing was undone; applies are undone in turn, whichever sandbox made them", last.Sandbox)
	case request.Checkpoint != "" && request.Checkpoint != last.Checkpoint:
		return Undone{}, errs.Conflict.Errorf("the project's last apply is %s, and not %s, so nothing was undone; applies are undone in turn", last.Checkpoint, request.Checkpoint)
	}

	back := last.Moves.Inverse()
	if err := back.Check(ctx, p.path); err != nil {
		if obstacle, ok := errors.AsType[*gitrepo.Obstacle](err); ok {
			err = errs.Conflict.Errorf("%s since the apply, so nothing was undone; put it back as the apply left it, or use git revert", obstacle.Why)
		}
		return Undone{}, err
	}
	rules = last.rulesToTakeBack(rules)
	project, err := p.scanInto(ctx, batch, projectScanOptions{rules: rules, written: last, depth: folder.Full, steady: true})
	if err != nil {
		return Undone{}, err
	}
	target, err := revert(ctx, batch, last.From, last.To, project.root)
	if err != nil {
		return Undone{}, err
	}
	trees := treeedit.NewWriter(ctx, batch)
	collided := refuseCollisions(p.collisions(trees, project.root, target), "nothing was undone; move the one that the project has away, and undo again")
	if err := cmp.Or(unchangedSince(trees, *last, project.root, target), collided); err != nil {
		return Undone{}, err
	}
	files, _, err := writes(ctx, batch, project.root, target)
	if err != nil {
		return Undone{}, err
	}
	undone := Undone{Sandbox: last.Sandbox, Changed: files.Changed, Moves: back}
	first, err := store.Get(ctx, last.Lineage.First)
	if err == nil && first == nil && len(files.Changed) > 0 {
		undone.Patch, err = p.savePatch(ctx, batch, last.Number, target, project.root)
	}
	if err != nil {
		return Undone{}, err
	}
	return undone, p.writeJournaled(ctx, projectWrite{
		store: store, batch: batch, rules: rules,
		entry: journalEntry{
			Lineage: last.Lineage, Undo: true, Undoes: last.Number, From: project.root, To: target, OldBase: tree.Empty, NewBase: tree.Empty, Moves: back,
		},
		record: func(ctx context.Context, entry journalEntry) error {
			return p.log().Put(ctx, projectTenant, p.logID(entry.Number), entry)
		},
	})
}

// savePatch writes the changes of an apply to a patch file, and returns its path. It is for an undo whose sandbox was
// destroyed, which would otherwise delete the only copy of the work.
func (p *Project) savePatch(ctx context.Context, objects checkpoint.Objects, number int64, from, to tree.Hash) (string, error) {
	changes, _, err := writes(ctx, objects, from, to)
	if err != nil {
		return "", err
	}
	var patch bytes.Buffer
	omitted, err := changes.WritePatch(ctx, &patch, merge.Exact)
	if err == nil && len(omitted) > 0 {
		err = conflict(omitted, "their sandbox was destroyed and they are too large for a patch, so an undo would delete the only copy; revert by hand")
	}
	if err != nil {
		return "", err
	}
	path := filepath.Join(filepath.Dir(p.cache), "undone", fmt.Sprintf("%.8s-%d.patch", p.id(), number))
	return path, atomicfile.Replace(path, patch.Bytes(), 0o600)
}

// unchangedSince gives a conflict unless each file that an apply wrote is still as the apply left it, and has its old
// version in target.
func unchangedSince(files *treeedit.Writer, last journalEntry, present, target tree.Hash) error {
	var changed []string
	files.Diff(treeedit.Folder(last.From), treeedit.Folder(last.To), func(d tree.Delta) bool {
		if !tree.InGit(d.Path) && d.Operation() != "" {
			now, back := files.Lookup(present, d.Path), files.Lookup(target, d.Path)
			if now.Kind != d.New.Kind || now.IsLeaf() && !now.Same(d.New) || d.Old.IsLeaf() && !back.Same(d.Old) {
				changed = append(changed, d.Path)
			}
		}
		return !tree.InGit(d.Path)
	})
	if files.Err == nil && len(changed) > 0 {
		return conflict(changed, "they changed in the project since the apply, so nothing was undone; put them back as the apply left them, or revert by hand")
	}
	return files.Err
}
