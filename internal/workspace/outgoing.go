package workspace

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// stepsSearched is how far back the history is searched for the step at which a file lost the user's work.
const stepsSearched = 200

// An outgoing is the sandbox's work: what apply writes, diff shows and a pull keeps. That is less than the
// difference from the base, since git makes changes that are nobody's work. Close it.
type outgoing struct {
	*txn
	git      *gitrepo.Sides
	seen     view      // the project, or the base where there is none to see
	selected selection // with the paths that were asked for
	applies  func() (applyLog, error)
	steps    func() ([]checkpoint.Checkpoint, error) // the newest first

	// The work is the difference between these two.
	start tree.Hash // the base, on the commit from which the work starts
	root  tree.Hash // the sandbox's files, with what it hides or dropped put back

	dropped []droppedFile
	renames map[int64]map[string]string // of each apply, by the new path
}

// A droppedFile is one in which the sandbox threw uncommitted work of the user's away.
type droppedFile struct {
	path      string
	mine      tree.Entry // the user's version, without what applies wrote
	committed tree.Entry
	conflicts bool // the sandbox has since written the same lines
}

// outgoing compares the present state with the base, which must be up to date. Seen may be nil.
func (t *txn) outgoing(ctx context.Context, seen *view, paths []string) (*outgoing, error) {
	o, err := t.openSides(ctx, seen, paths)
	if err != nil {
		return nil, err
	}
	if err := o.findWork(ctx); err != nil {
		o.close()
		return nil, err
	}
	return o, nil
}

// openSides is the part of outgoing that starts no git.
func (t *txn) openSides(ctx context.Context, seen *view, paths []string) (*outgoing, error) {
	o := &outgoing{txn: t, seen: view{root: t.head.Base}, root: t.present, renames: map[int64]map[string]string{}}
	options := gitrepo.Options{Base: t.head.Base, Project: t.head.Base, Sandbox: t.present}
	if seen != nil {
		o.seen, options.Project, options.Path = *seen, seen.root, t.project.path
	}
	o.selected = selection{newBlindSpots(t.rules, t.scanned.Hidden), t.ignored(ctx, t.present, o.seen.root), paths}
	o.applies = sync.OnceValues(func() (applyLog, error) {
		all, err := t.project.readLog(ctx)
		return all.standing(), err
	})
	o.steps = sync.OnceValues(func() ([]checkpoint.Checkpoint, error) { return t.ancestry(ctx, stepsSearched) })
	if seen != nil {
		checkouts, errCheckouts := t.project.viewer.Checkouts(ctx, t.batch, seen.root)
		last, errLast := t.project.deliveries().Get(ctx, projectTenant, t.ID())
		if err := errors.Join(errCheckouts, errLast); err != nil {
			return nil, err
		}
		options.Checkouts = slices.DeleteFunc(checkouts, func(dir string) bool { return o.selected.ignored.Ignored(dir, true) })
		options.Delivered = cmp.Or(last, &delivery{}).Tip
	}
	options.Covers = selection{blind: newBlindSpots(t.rules, slices.Concat(t.scanned.Hidden, o.seen.hidden))}.covers
	options.Owner = sync.OnceValues(func() (string, error) { return t.origin(ctx) })
	options.Restored = func() (root, base tree.Hash, _ error) {
		steps, err := o.steps()
		if i := slices.IndexFunc(steps, func(c checkpoint.Checkpoint) bool {
			return c.Reason == checkpoint.Restore || c.Reason == checkpoint.ForkRoot
		}); i >= 0 {
			return steps[i].Root, steps[i].Base, nil
		}
		return tree.Empty, tree.Empty, err
	}
	options.Applied = func() (moves []gitrepo.Move, _ error) {
		applies, err := o.applies()
		for _, apply := range applies {
			moves = append(moves, apply.Moves...)
		}
		return moves, err
	}
	var err error
	o.git, err = gitrepo.Open(ctx, t.batch, options)
	return o, err
}

func (o *outgoing) findWork(ctx context.Context) error {
	o.start = o.git.Start()
	err := o.putBack(ctx)
	return cmp.Or(o.git.Err(), err)
}

func (o *outgoing) close() { o.git.Close() }

// difference lists the selected work.
func (o *outgoing) difference(ctx context.Context) (Difference, error) {
	difference := Difference{objects: o.batch}
	err := o.selected.changes(ctx, o.batch, o.start, o.root, difference.add)
	return difference, err
}

// putBack takes out of the sandbox's changes those that are no work: what a sparse checkout hides or shows,
// and what it threw away of the user's uncommitted work.
func (o *outgoing) putBack(ctx context.Context) error {
	if !o.git.Any() {
		return nil
	}
	all, files := selection{blind: o.selected.blind, ignored: o.selected.ignored}, o.editState(ctx, o.present, o.head.Base)
	hidden := map[string]bool{}
	if o.git.Sparse() {
		whole := o.git.AtHead(o.start)
		err := all.changes(ctx, o.batch, whole, o.present, func(d tree.Delta) error {
			if o.git.Hidden(o.present, d.Path) || !d.Old.Exists() && o.git.Hidden(o.head.Base, d.Path) && o.git.Clean(d.Path) {
				hidden[d.Path] = files.set(d.Path, files.file(whole, d.Path))
			}
			return nil
		})
		if err != nil {
			return err
		}
	}

	changes := Difference{objects: o.batch}
	if err := all.changes(ctx, o.batch, o.head.Base, o.present, changes.add); err != nil {
		return err
	}
	renamedTo := sync.OnceValue(func() map[string]string {
		// A file that the user had deleted and git brought back is no end of a rename.
		renames, err := merge.RenamesAmong(ctx, o.batch, slices.DeleteFunc(slices.Clone(changes.deltas), func(d tree.Delta) bool {
			committed, _ := o.git.Committed(d.Path)
			return !d.Old.IsLeaf() && committed.Exists()
		}))
		files.fail(err)
		to := map[string]string{}
		for _, r := range renames {
			to[r.From] = r.To
		}
		return to
	})
	for _, d := range changes.deltas {
		if hidden[d.Path] || o.names(files, d.Path) {
			continue
		}
		file, ok := o.uncommitted(files, d.Path)
		if !ok {
			continue
		}
		now := d.Path
		if !d.New.IsLeaf() {
			now = cmp.Or(renamedTo()[now], now)
		}
		history, err := o.steps()
		files.fail(err)
		states := slices.Concat([]checkpoint.Checkpoint{{Root: o.present}}, history, []checkpoint.Checkpoint{{Root: o.head.Base}})
		asDropped, ok := o.dropOf(files, file, now, states)
		if !ok {
			continue
		}
		restored, clean := o.withUsersWork(files, file, files.file(o.present, now))
		if other, otherClean := o.withUsersWork(files, asDropped, files.file(o.present, now)); otherClean || !clean {
			file, restored, clean = asDropped, other, otherClean
		}
		if !files.file(o.present, now).Exists() {
			restored, clean = files.file(o.head.Base, d.Path), true
		}
		file.conflicts = !clean || !files.set(now, restored)
		o.dropped = append(o.dropped, file)
	}
	var err error
	o.root, err = files.done()
	return err
}

// names reports whether the request names a file, or a folder of it that the sandbox deleted.
func (o *outgoing) names(files *stateEdit, file string) bool {
	return slices.ContainsFunc(o.selected.paths, func(path string) bool {
		return path == file || path != "" && tree.Within(file, path) && !files.entry(o.present, path).Exists()
	})
}

// uncommitted reports whether the base has work of the user's in a file that is in no commit and came from no apply.
func (o *outgoing) uncommitted(files *stateEdit, path string) (droppedFile, bool) {
	inBase := files.file(o.head.Base, path)
	committed, inRepository := o.git.Committed(path)
	if !inRepository || committed.Same(inBase) {
		return droppedFile{}, false
	}
	applies, err := o.applies()
	files.fail(err)
	mine, name := inBase, path
	for _, apply := range slices.Backward(applies) {
		before, after := files.file(apply.From, name), files.file(apply.To, name)
		if before.Same(after) {
			continue
		}
		// An untracked file of the user's is still theirs after an apply has moved it.
		if old := o.renamedFrom(files, apply, name); !before.Exists() && old != "" {
			if tracked, known := o.git.CommittedAt(apply.Head, old); known && !tracked.Exists() {
				name, before = old, files.file(apply.From, old)
			}
		}
		// What has been committed since is no part of what the apply left uncommitted.
		if then, known := o.git.CommittedAt(apply.Head, path); known {
			after = files.merge(then, committed, after, merge.KeepTarget)
			// The commits count only in the lines that the apply changed.
			before, err = merge.Shared(files.ctx, o.batch, after,
				files.merge(then, committed, before, merge.KeepSource), files.merge(then, committed, before, merge.KeepTarget))
			files.fail(err)
		}
		mine = files.merge(after, before, mine, merge.KeepTarget)
	}
	mine, err = merge.Shared(files.ctx, o.batch, committed, mine, inBase)
	files.fail(err)
	return droppedFile{path: path, mine: mine, committed: committed}, !mine.Same(committed)
}

// renamedFrom returns the path from which an apply moved a file, or "".
func (o *outgoing) renamedFrom(files *stateEdit, apply journalEntry, path string) string {
	from, known := o.renames[apply.Number]
	if !known {
		renames, err := merge.Renames(files.ctx, o.batch, apply.From, apply.To, func(d tree.Delta) bool { return !tree.InGit(d.Path) })
		files.fail(err)
		from = map[string]string{}
		for _, r := range renames {
			from[r.To] = r.From
		}
		o.renames[apply.Number] = from
	}
	return from[path]
}

// withUsersWork returns a version of a file with the user's uncommitted work in it.
func (o *outgoing) withUsersWork(files *stateEdit, file droppedFile, version tree.Entry) (_ tree.Entry, clean bool) {
	merged, clean, err := merge.Entries(files.ctx, o.batch, file.committed, file.mine, version, merge.KeepTarget)
	files.fail(err)
	return merged, clean
}

// dropOf tells a stash, reset, checkout, clean or rm from an ordinary edit of the user's lines. It goes back through
// the states to the last that had them, and looks at what git's index and stash show for each step. The file is now
// at the path now. If they were dropped, it returns the file as of the commit that git took it back to.
func (o *outgoing) dropOf(files *stateEdit, file droppedFile, now string, states []checkpoint.Checkpoint) (_ droppedFile, dropped bool) {
	in := func(c checkpoint.Checkpoint) tree.Entry {
		return cmp.Or(files.file(c.Root, now), files.file(c.Root, file.path))
	}
	has := func(version tree.Entry) bool {
		merged, clean := o.withUsersWork(files, file, version)
		return clean && merged.Same(version)
	}
	for i := 0; i+1 < len(states); i++ {
		after, before := states[i], states[i+1]
		is, was := in(after), in(before)
		_, clean := o.withUsersWork(files, file, is)
		switch {
		case has(is):
			return file, false
		case !clean && is.Exists() && after.Reason == checkpoint.Pull:
			// The pull settled the conflict with them, unless there was none with the commit that git went back to.
			if file, dropped = o.dropOf(files, file, now, states[i+1:]); dropped {
				_, clean = o.withUsersWork(files, file, is)
			}
			return file, dropped && clean
		case was.Same(is):
			continue
		}
		// A version that came back, as by a restore or a stash and its pop, is explained by the step that first made it.
		// One that git brought back from before the user's lines arrived explains nothing.
		earlier := slices.IndexFunc(states[i+1:len(states)-1], func(c checkpoint.Checkpoint) bool { return in(c).Same(is) })
		if earlier >= 0 && (after.Reason == checkpoint.Restore || !clean && has(files.file(states[i+1+earlier].Base, file.path))) {
			i += earlier
			continue
		}
		step := o.git.Step(before.Root, after.Root, file.path)
		if after.Reason == checkpoint.Pull || after.Reason == checkpoint.AutoPull {
			step = gitrepo.Step{} // It brings the project's index and stash.
		}
		merged, wasClean := o.withUsersWork(files, file, was)
		switch lacked := wasClean && !merged.Same(was); {
		case step.Popped && is.Exists() && !clean:
			return file, false // They came back, and were edited.
		case !is.Exists(), step.Wrote && is.Same(file.committed):
			return file, true
		case lacked: // They went at an earlier step.
		case step.Clean && (step.CheckedOut || step.Stashed):
			file.mine, file.committed = files.merge(file.committed, file.mine, is, merge.KeepSource), is
			return file, true
		case step.CheckedOut, step.Stashed, step.Wrote && clean:
			return file, true // The same command went on to edit the file.
		}
	}
	return file, false
}

// beforePull adjusts the base of a pull. What the sandbox hides stays hidden. What it dropped stays away, so that
// a stash can be popped, unless the project has changed that file again. A set-up's output yields to the project.
func (o *outgoing) beforePull(ctx context.Context, base, source tree.Hash) (tree.Hash, error) {
	files := o.editState(ctx, base, source)
	for _, file := range o.dropped {
		inBase := files.file(base, file.path)
		if file.conflicts || !inBase.Same(files.file(source, file.path)) || o.git.CommittedSince(file.path) {
			without := files.merge(file.mine, file.committed, inBase, merge.KeepSource)
			if !files.file(o.present, file.path).Exists() && !inBase.Same(files.file(source, file.path)) {
				without = tree.Entry{}
			}
			files.set(file.path, without)
		}
	}
	bySetup := o.setupOutput(ctx, files)
	files.fail(o.selected.changes(ctx, o.batch, base, source, func(d tree.Delta) error {
		switch ours := files.file(o.present, d.Path); {
		case o.git.Hidden(o.present, d.Path):
			files.set(d.Path, files.file(source, d.Path))
		case !ours.Same(d.Old) && bySetup(d.Path):
			_, clean, err := merge.Entries(ctx, o.batch, d.Old, d.New, ours, merge.KeepTarget)
			files.fail(err)
			if !clean {
				files.set(d.Path, ours)
			}
		}
		return nil
	}))
	return files.done()
}

// setupOutput returns a test for the files that differ from the base by what a set-up wrote, and nothing else.
func (o *outgoing) setupOutput(ctx context.Context, files *stateEdit) func(path string) bool {
	steps := sync.OnceValue(func() (steps [][2]tree.Hash) {
		labelled, err := o.Store.Labelled(ctx, o.ID(), string(checkpoint.Setup))
		files.fail(err)
		if labelled == nil {
			return nil
		}
		all, err := o.Store.List(ctx, o.ID())
		files.fail(err)
		for i := 1; i < len(all); i++ {
			if all[i].Reason == checkpoint.Setup {
				steps = append(steps, [2]tree.Hash{all[i-1].Root, all[i].Root})
			}
		}
		return steps
	})
	return func(path string) bool {
		expected := files.file(o.start, path)
		for _, step := range steps() {
			expected = files.merge(files.file(step[0], path), files.file(step[1], path), expected, merge.KeepSource)
		}
		return len(steps()) > 0 && expected.Same(files.file(o.present, path))
	}
}

// notInProject lists the sandbox's changes that the project lacks, apart from what a set-up wrote.
func (o *outgoing) notInProject(ctx context.Context) ([]tree.Change, error) {
	all, err := o.difference(ctx)
	files := o.editState(ctx, o.root, o.root)
	bySetup := o.setupOutput(ctx, files)
	changes := slices.DeleteFunc(all.Changed, func(c tree.Change) bool {
		return files.file(o.root, c.Path).Same(files.file(o.seen.root, c.Path)) || bySetup(c.Path)
	})
	return changes, errors.Join(err, files.err)
}

// viewProject brings the base up to date, and scans the project.
func (t *txn) viewProject(ctx context.Context, full bool) (view, error) {
	if err := t.updateBase(ctx); err != nil {
		return view{}, err
	}
	return t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: t.head.Base, full: full})
}
