package workspace

import (
	"cmp"
	"context"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A person chooses files from a review, to apply, discard or settle them. Each is named by its [FileChange.Key]. The
// action makes the review again from the present files, under its locks, and is refused if a key is no longer in it.

// A choice is the files that some keys name.
type choice struct {
	files     []FileChange
	paths     []string  // every name that they have, in the sandbox, the base or the project
	start     tree.Hash // see [outgoing]
	conflicts int       // how many files of the review have a side to choose
}

// choose finds the files that keys name. The txn must have run a scan.
func (t *txn) choose(ctx context.Context, project *projectScan, keys []string) (chosen choice, _ error) {
	if project == nil {
		return chosen, errNoProject
	}
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return chosen, err
	}
	defer o.close()
	review, err := o.review(ctx, Audience{})
	if err != nil {
		return chosen, err
	}
	wanted := map[string]bool{}
	for _, key := range keys {
		wanted[key] = true
	}
	files := o.trees(ctx)
	otherName := o.projectRenames(files)
	for _, f := range review.Files {
		if f.Conflict.hasSides() {
			chosen.conflicts++
		}
		if !wanted[f.Key] {
			continue
		}
		if f.Branch != "" {
			return chosen, errs.InvalidArgument.Errorf("%q is changed by commits for the branch %s, which cannot be taken apart; choose files of the working tree", f.Path, f.Branch)
		}
		chosen.files = append(chosen.files, f)
		chosen.paths = append(chosen.paths, f.Path, f.From, otherName(cmp.Or(f.From, f.Path)))
	}
	if len(chosen.files) < len(wanted) {
		return chosen, t.refuseStale(ctx)
	}
	chosen.paths = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(chosen.paths))), func(path string) bool { return path == "" })
	chosen.start = o.start
	return chosen, files.Err
}

// refuseStale refuses an action on a diff that is out of date. It saves the present state first, so that the next
// review shows it.
func (t *txn) refuseStale(ctx context.Context) error {
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return err
	}
	return errs.Conflict.Errorf("the sandbox or the project has changed since that diff was shown, so nothing was done; read the new diff, and try again")
}

// pathsToApply returns the chosen paths that the sandbox knows. The merge follows a rename by the project by itself.
func (c choice) pathsToApply(files *treeedit.Writer, base, present tree.Hash) ([]string, error) {
	paths := slices.DeleteFunc(slices.Clone(c.paths), func(path string) bool {
		return !files.Lookup(present, path).Exists() && !files.Lookup(base, path).Exists()
	})
	if files.Err == nil && len(paths) == 0 {
		return nil, c.notSeparable()
	}
	return paths, files.Err
}

// checkPlan refuses a plan that would write anything but the chosen changes, as they were shown.
func (c choice) checkPlan(plan *Plan) error {
	shown := map[string]tree.Delta{}
	for _, f := range c.files {
		old := shown[cmp.Or(f.From, f.Path)]
		old.Old = f.Before
		shown[cmp.Or(f.From, f.Path)] = old
		written := shown[f.Path]
		written.New = f.After
		shown[f.Path] = written
	}
	differs := slices.ContainsFunc(plan.deltas, func(d tree.Delta) bool {
		return !treeedit.Leaf(d.Old).Same(shown[d.Path].Old) || !treeedit.Leaf(d.New).Same(shown[d.Path].New)
	})
	if differs || len(plan.deltas) != len(shown) {
		return c.notSeparable()
	}
	return nil
}

func (c choice) notSeparable() error {
	return errs.Conflict.Errorf("the changes to %s cannot be separated from the rest as they were shown, so nothing was done; choose the files that go with them too", listPaths(c.paths))
}

// pathsToSettle returns the paths for a pull that settles the chosen conflicts, or none for a pull of everything.
func (t *txn) pathsToSettle(ctx context.Context, project *projectScan, request PullRequest) ([]string, error) {
	chosen, err := t.choose(ctx, project, request.Chosen)
	switch {
	case err != nil:
		return nil, err
	case slices.ContainsFunc(chosen.files, func(f FileChange) bool { return !f.Conflict.hasSides() }):
		return nil, errs.InvalidArgument.Errorf("only a file that both sides changed can be settled")
	case !request.Everything:
		return chosen.paths, nil
	case chosen.conflicts > len(chosen.files):
		return nil, t.refuseStale(ctx)
	}
	return nil, nil
}

// Discard takes the sandbox's changes to the chosen files back, as an edit would. Its commits stay as they are.
func (w *Workspace) Discard(ctx context.Context, keys []string, cause Cause) (Outcome, error) {
	if err := w.isolation.checkPull(); err != nil {
		return Outcome{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.release()
	project, unlock, err := t.lockProject(ctx, projectScanOptions{depth: folder.Full, lazy: true})
	if err != nil {
		return Outcome{}, err
	}
	unlock()
	chosen, err := t.choose(ctx, project, keys)
	if err != nil {
		return Outcome{}, err
	}
	if slices.ContainsFunc(chosen.files, func(f FileChange) bool { return f.Conflict.hasSides() }) {
		return Outcome{}, errs.InvalidArgument.Errorf("a conflict does not show all of its file's changes; settle it first")
	}
	included := map[string]bool{}
	for _, path := range chosen.paths {
		for ; path != ""; path, _ = tree.Split(path) {
			included[path] = true
		}
	}
	merged, err := merge.Trees(ctx, t.batch, t.present, chosen.start, t.present, merge.Options{
		Include: func(d tree.Delta) bool { return included[d.Path] }, Passes: func(string) bool { return true },
	})
	if err != nil {
		return Outcome{}, err
	}
	stray := slices.ContainsFunc(merged.Changes, func(c tree.Change) bool {
		_, isChosen := slices.BinarySearch(chosen.paths, c.Path)
		return !isChosen
	})
	if stray || len(merged.Changes) == 0 {
		return Outcome{}, chosen.notSeparable()
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Outcome{}, err
	}
	return t.commitAndEdit(ctx, merged.Root, checkpoint.Checkpoint{Reason: checkpoint.Automatic, Base: t.head.Base, AutoPullPaused: t.head.AutoPullPaused}, cause)
}

// commitAndEdit is [txn.editAndRecord] for a target that is not stored yet. The guest's journal will name it, so it must
// survive a crash.
func (t *txn) commitAndEdit(ctx context.Context, target tree.Hash, next checkpoint.Checkpoint, cause Cause) (Outcome, error) {
	batch, err := storeLazy(ctx, t.batch, target)
	if err == nil {
		err = batch.Commit(ctx)
	}
	if err != nil {
		return Outcome{}, err
	}
	return t.editAndRecord(ctx, target, next, false, cause)
}
