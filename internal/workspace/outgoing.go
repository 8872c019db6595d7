package workspace

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// restoresSearched is how many checkpoints back the latest restore or fork is looked for.
const restoresSearched = 200

// An outgoing is the sandbox's work: what apply writes, diff shows and a pull keeps. Close it.
//
// That is less than the difference between the base and the present files, because git changes files in ways that are
// nobody's work. A checkout of another commit is allowed for in start. A sparse checkout, and a stash or reset of the
// user's uncommitted changes, are allowed for in root.
type outgoing struct {
	*txn
	git         *gitrepo.Sides
	projectScan projectScan // the project's files, or the base if there is no project
	selected    selection   // with the paths that were asked for
	applies     func() (applyLog, error)
	// states returns the present files, then every checkpoint from the newest to the oldest, and then the base.
	states func() ([]checkpoint.Checkpoint, error)

	// The work is the difference between these two.
	start tree.Hash // the base, moved to the commit from which the work starts
	root  tree.Hash // the sandbox's files, with what it hid or dropped put back

	dropped []droppedFile
	edited  []editedFile
	renames map[int64]map[string]string // a cache: for each apply's number, the old path of each file that it renamed
}

// A droppedFile is a file in which the sandbox threw away uncommitted work of the user's, as by git stash or git reset.
// An apply must not carry that loss into the project.
type droppedFile struct {
	path      string
	users     tree.Entry // the user's version, without what applies wrote
	committed tree.Entry
	conflicts bool // the sandbox has since changed the same lines
}

// outgoing finds the sandbox's work in the present state. The base must be up to date. Project is nil if there is none
// to compare with.
func (t *txn) outgoing(ctx context.Context, project *projectScan, paths []string) (*outgoing, error) {
	o, err := t.openSides(ctx, project, paths)
	if err != nil {
		return nil, err
	}
	if err := o.findWork(ctx); err != nil {
		o.close()
		return nil, err
	}
	return o, nil
}

// openSides is the first half of outgoing, which reads stored states and runs no git. findWork is the second half.
func (t *txn) openSides(ctx context.Context, project *projectScan, paths []string) (*outgoing, error) {
	o := &outgoing{txn: t, projectScan: projectScan{root: t.head.Base}, root: t.present, renames: map[int64]map[string]string{}}
	options := gitrepo.Options{Base: t.head.Base, Project: t.head.Base, Sandbox: t.present, Indexes: &t.gitIndexes}
	if project != nil {
		o.projectScan, options.Project, options.Path = *project, project.root, t.project.path
	}
	o.selected = selection{newExclusions(t.rules, t.scanned.Hidden), t.ignored(ctx, t.present, o.projectScan.root), paths}
	o.applies = sync.OnceValues(func() (applyLog, error) {
		all, err := t.project.readLog(ctx)
		return all.notUndone(), err
	})
	o.states = sync.OnceValues(func() ([]checkpoint.Checkpoint, error) {
		history, err := t.ancestry(ctx, math.MaxInt32)
		return slices.Concat([]checkpoint.Checkpoint{{Root: t.present}}, history, []checkpoint.Checkpoint{{Root: t.head.Base}}), err
	})
	if project != nil {
		checkouts, errCheckouts := t.project.sanitizer.Checkouts(ctx, t.batch, project.root)
		last, errLast := t.project.deliveries().Get(ctx, projectTenant, t.ID())
		if err := errors.Join(errCheckouts, errLast); err != nil {
			return nil, err
		}
		options.Checkouts = slices.DeleteFunc(checkouts, func(dir string) bool { return o.selected.ignored.Ignored(dir, true) })
		options.Delivered = cmp.Or(last, &delivery{}).Tip
	}
	options.Covers = selection{excluded: newExclusions(t.rules, slices.Concat(t.scanned.Hidden, o.projectScan.hidden))}.covers
	options.Owner = sync.OnceValues(func() (string, error) {
		// The first checkpoint's id tells a sandbox from an earlier one with the same name.
		all, err := t.Store.List(ctx, t.ID())
		if err != nil || len(all) == 0 {
			return "", err
		}
		return all[0].ID, nil
	})
	recent := sync.OnceValues(func() ([]checkpoint.Checkpoint, error) { return t.ancestry(ctx, restoresSearched) })
	options.Restored = func() (root, base tree.Hash, _ error) {
		steps, err := recent()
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

// findWork sets start, root and dropped.
func (o *outgoing) findWork(ctx context.Context) error {
	o.start = o.git.Start()
	err := o.leaveOutNonWork(ctx)
	return cmp.Or(o.git.Err, err)
}

func (o *outgoing) close() { o.git.Close() }

// difference lists the selected work.
func (o *outgoing) difference(ctx context.Context) (Difference, error) {
	difference := Difference{objects: o.batch}
	err := o.selected.changes(ctx, o.batch, o.start, o.root, difference.add)
	return difference, err
}

// leaveOutNonWork sets o.root to the sandbox's files with two kinds of change taken back: files that a sparse checkout
// hid or showed, and the loss of the user's uncommitted work. It lists the latter in o.dropped.
func (o *outgoing) leaveOutNonWork(ctx context.Context) error {
	if !o.git.HasRepository() {
		return nil
	}
	all, files := selection{excluded: o.selected.excluded, ignored: o.selected.ignored}, o.trees(ctx).EditState(o.present)
	hidden := map[string]bool{}
	if o.git.Sparse() {
		whole := o.git.AtHead(o.start)
		err := all.changes(ctx, o.batch, whole, o.present, func(d tree.Delta) error {
			if o.git.Hidden(o.present, d.Path) || !d.Old.Exists() && o.git.Hidden(o.head.Base, d.Path) && o.git.Clean(d.Path) {
				hidden[d.Path] = files.SetFile(d.Path, files.File(whole, d.Path), o.head.Base)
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
		// A file that the user had deleted and git brought back is not the target of a rename.
		renames, err := merge.RenamesAmong(ctx, o.batch, slices.DeleteFunc(slices.Clone(changes.deltas), func(d tree.Delta) bool {
			committed, _ := o.git.Committed(d.Path)
			return !d.Old.IsLeaf() && committed.Exists()
		}))
		files.Fail(err)
		to := map[string]string{}
		for _, r := range renames {
			to[r.From] = r.To
		}
		return to
	})
	for _, d := range changes.deltas {
		if hidden[d.Path] || o.isRequested(files.Writer, d.Path) {
			continue
		}
		file, ok := o.usersUncommitted(files.Writer, d.Path)
		if !ok {
			continue
		}
		now := d.Path
		if !d.New.IsLeaf() {
			now = cmp.Or(renamedTo()[now], now)
		}
		states, err := o.states()
		files.Fail(err)
		asDropped, ok := o.dropOf(files.Writer, file, now, states)
		if !ok {
			o.edited = append(o.edited, editedFile{file, now})
			continue
		}
		restored, clean := o.withUsersWork(files.Writer, file, files.File(o.present, now))
		if other, otherClean := o.withUsersWork(files.Writer, asDropped, files.File(o.present, now)); otherClean || !clean {
			file, restored, clean = asDropped, other, otherClean
		}
		if !files.File(o.present, now).Exists() {
			restored, clean = files.File(o.head.Base, d.Path), true
		}
		file.conflicts = !clean || !files.SetFile(now, restored, o.head.Base)
		o.dropped = append(o.dropped, file)
	}
	var err error
	o.root, err = files.Finish()
	return err
}

// isRequested reports whether the request names a file, or a folder above it that the sandbox deleted. Then the caller
// means that change, and it is applied even if it drops the user's work.
func (o *outgoing) isRequested(files *treeedit.Writer, file string) bool {
	return slices.ContainsFunc(o.selected.paths, func(path string) bool {
		return path == file || path != "" && tree.Within(file, path) && !files.Lookup(o.present, path).Exists()
	})
}

// usersUncommitted reports whether the base's version of a file has changes that are in no commit and came from no
// apply. Those are the user's own. It finds them by taking each apply back out of the base's version, newest first.
func (o *outgoing) usersUncommitted(files *treeedit.Writer, path string) (droppedFile, bool) {
	inBase := files.File(o.head.Base, path)
	committed, inRepository := o.git.Committed(path)
	if !inRepository || committed.Same(inBase) {
		return droppedFile{}, false
	}
	applies, err := o.applies()
	files.Fail(err)
	users, name := inBase, path
	for _, apply := range slices.Backward(applies) {
		before, after := files.File(apply.From, name), files.File(apply.To, name)
		if before.Same(after) {
			continue
		}
		// An untracked file of the user's is still theirs after an apply has moved it.
		if old := o.renamedFrom(files, apply, name); !before.Exists() && old != "" {
			if tracked, known := o.git.CommittedAt(apply.Head, old); known && !tracked.Exists() {
				name, before = old, files.File(apply.From, old)
			}
		}
		// Lines that have been committed since are no longer part of what the apply left uncommitted.
		if then, known := o.git.CommittedAt(apply.Head, path); known {
			after = files.Merged(then, committed, after, merge.KeepTarget)
			// Take the later commits into account only in the lines that the apply changed.
			before = files.Shared(after, files.Merged(then, committed, before, merge.KeepSource), files.Merged(then, committed, before, merge.KeepTarget))
		}
		users = files.Merged(after, before, users, merge.KeepTarget)
	}
	users = files.Shared(committed, users, inBase)
	return droppedFile{path: path, users: users, committed: committed}, !users.Same(committed)
}

// renamedFrom returns the path from which an apply moved a file, or "".
func (o *outgoing) renamedFrom(files *treeedit.Writer, apply journalEntry, path string) string {
	from, known := o.renames[apply.Number]
	if !known {
		renames, err := merge.Renames(files.Ctx, o.batch, apply.From, apply.To, func(d tree.Delta) bool { return !tree.InGit(d.Path) })
		files.Fail(err)
		from = map[string]string{}
		for _, r := range renames {
			from[r.To] = r.From
		}
		o.renames[apply.Number] = from
	}
	return from[path]
}

// withUsersWork merges the user's uncommitted work into a version of a file.
func (o *outgoing) withUsersWork(files *treeedit.Writer, file droppedFile, version tree.Entry) (_ tree.Entry, clean bool) {
	return files.Merge(file.committed, file.users, version, merge.KeepTarget)
}

func (o *outgoing) hasUsersWork(files *treeedit.Writer, file droppedFile, version tree.Entry) bool {
	merged, clean := o.withUsersWork(files, file, version)
	return clean && merged.Same(version)
}

// dropOf decides whether the user's uncommitted lines left a file through git (a stash, reset, checkout or clean) or
// rm, as opposed to an ordinary edit, which is the sandbox's work.
//
// It walks back through states, which are newest first, to the last one that had those lines, and at each step asks
// what git's index and stash show. The file's present path is now. If the lines were dropped, it returns the file as of
// the commit that git took it back to.
func (o *outgoing) dropOf(files *treeedit.Writer, file droppedFile, now string, states []checkpoint.Checkpoint) (_ droppedFile, dropped bool) {
	in := func(c checkpoint.Checkpoint) tree.Entry { return editedFile{file, now}.in(files, c) }
	has := func(version tree.Entry) bool { return o.hasUsersWork(files, file, version) }
	for i := 0; i+1 < len(states); i++ {
		after, before := states[i], states[i+1]
		is, was := in(after), in(before)
		if i > 0 && was.Same(is) && after.Reason != checkpoint.Pull && in(states[i-1]).Same(is) {
			continue // Most steps leave the file alone, and this version has been looked at.
		}
		_, clean := o.withUsersWork(files, file, is)
		switch {
		case has(is):
			return file, false
		case !is.Exists() && settledByPull(after, file.path):
			return file, false // The deletion conflicted with the user's lines, and was chosen over them.
		case !clean && is.Exists() && after.Reason == checkpoint.Pull:
			// A pull resolved a conflict with the user's lines. They count as dropped only if they were dropped before
			// it, and do not conflict with the commit that git went back to.
			if file, dropped = o.dropOf(files, file, now, states[i+1:]); dropped {
				_, clean = o.withUsersWork(files, file, is)
			}
			return file, dropped && clean
		case was.Same(is):
			continue
		}
		// If this version existed before and came back, as by a restore or by a stash and its pop, continue at the step
		// that first made it. That does not hold for a version from before the user's lines arrived, which git brought
		// back.
		if restored := after.Reason == checkpoint.Restore; restored || !clean {
			earlier := slices.IndexFunc(states[i+1:len(states)-1], func(c checkpoint.Checkpoint) bool { return in(c).Same(is) })
			if earlier >= 0 && (restored || has(files.File(states[i+1+earlier].Base, file.path))) {
				i += earlier
				continue
			}
		}
		step := o.gitStep(before, after, file.path)
		merged, wasClean := o.withUsersWork(files, file, was)
		switch lacked := wasClean && !merged.Same(was); {
		case step.Popped && is.Exists() && !clean:
			return file, false // The user's lines came back from the stash, and were then edited.
		case !is.Exists(), step.Wrote && is.Same(file.committed):
			return file, true
		case lacked: // The user's lines were lost at an earlier step.
		case step.Clean && (step.CheckedOut || step.Stashed):
			file.users, file.committed = files.Merged(file.committed, file.users, is, merge.KeepSource), is
			return file, true
		case step.CheckedOut, step.Stashed, step.Wrote && clean:
			return file, true // The same command went on to edit the file.
		}
	}
	return file, false
}

func settledByPull(c checkpoint.Checkpoint, path string) bool {
	return c.Reason == checkpoint.Pull && slices.Contains(c.Edited, path)
}

// gitStep says what git did to a file between two checkpoints.
func (o *outgoing) gitStep(before, after checkpoint.Checkpoint, path string) gitrepo.Step {
	if after.Reason == checkpoint.Pull || after.Reason == checkpoint.AutoPull {
		return gitrepo.Step{} // A pull copies the project's index and stash, so they say nothing here.
	}
	return o.git.Step(before.Root, after.Root, path)
}

// setupOutput returns a function that reports whether a file's only changes are those that set-up commands made.
func (o *outgoing) setupOutput(ctx context.Context, files *treeedit.Writer) func(path string) bool {
	steps := sync.OnceValue(func() (steps [][2]tree.Hash) {
		labelled, err := o.Store.Labelled(ctx, o.ID(), string(checkpoint.Setup))
		files.Fail(err)
		if labelled == nil {
			return nil
		}
		all, err := o.Store.List(ctx, o.ID())
		files.Fail(err)
		for i := 1; i < len(all); i++ {
			if all[i].Reason == checkpoint.Setup {
				steps = append(steps, [2]tree.Hash{all[i-1].Root, all[i].Root})
			}
		}
		return steps
	})
	return func(path string) bool {
		expected := files.File(o.start, path)
		for _, step := range steps() {
			expected = files.Merged(files.File(step[0], path), files.File(step[1], path), expected, merge.KeepSource)
		}
		return len(steps()) > 0 && expected.Same(files.File(o.present, path))
	}
}

// notInProject lists the sandbox's changes that the project lacks, apart from what a set-up wrote.
func (o *outgoing) notInProject(ctx context.Context) ([]tree.Change, error) {
	all, err := o.difference(ctx)
	files := o.trees(ctx)
	bySetup := o.setupOutput(ctx, files)
	changes := slices.DeleteFunc(all.Changed, func(c tree.Change) bool {
		return files.File(o.root, c.Path).Same(files.File(o.projectScan.root, c.Path)) || bySetup(c.Path)
	})
	return changes, errors.Join(err, files.Err)
}
