package workspace

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A PullRequest says what to bring in from the project.
type PullRequest struct {
	Paths      []string         // none means all, with the project's commits
	OnConflict merge.Resolution // the project is the source, and the sandbox the target
	Audience   Audience
}

// Pulled is the result of a pull.
type Pulled struct {
	Outcome
	Conflicts []string // the files in which OnConflict resolved a conflict
	Notes     []string
}

// Pull merges the project's changes into the workspace, all or nothing.
func (w *Workspace) Pull(ctx context.Context, request PullRequest, cause Cause) (Pulled, error) {
	if err := w.isolation.checkPull(); err != nil {
		return Pulled{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Pulled{}, err
	}
	defer t.release()
	return t.pull(ctx, request, checkpoint.Pull, cause)
}

// pull reads the project, merges it with the workspace in the store, saves the present files, and then writes the
// result into the workspace. The txn must have run a full scan.
func (t *txn) pull(ctx context.Context, request PullRequest, reason checkpoint.Reason, cause Cause) (Pulled, error) {
	project, unlock, err := t.lockProject(ctx)
	if err != nil {
		return Pulled{}, err
	}
	unlock()
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return Pulled{}, err
	}
	defer o.close()
	merged, notes, err := o.mergeIntoSandbox(ctx, request)
	if err != nil {
		return Pulled{}, err
	}
	pulled := Pulled{Outcome: Outcome{Head: t.head.ID}, Conflicts: merged.Conflicts, Notes: append(notes, project.tornNotices...)}
	files, errFiles := t.compare(ctx, t.present, merged.Root)
	base, errBase := t.compare(ctx, t.head.Base, merged.Base)
	if err := errors.Join(errFiles, errBase); err != nil || !files.any && !base.any && !t.head.AutoPullPaused && len(merged.Conflicts) == 0 {
		return pulled, err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Pulled{}, err
	}
	// The guest's journal will name the merged tree, so it must survive a crash.
	if err := t.batch.Commit(ctx); err != nil {
		return Pulled{}, err
	}
	pulled.Outcome, err = t.editAndRecord(ctx, merged.Root, checkpoint.Checkpoint{Reason: reason, Base: merged.Base, Summary: "pull from the project"}, false, cause)
	return pulled, err
}

// mergeIntoSandbox merges the project's changes into the sandbox's files, in the store only. Unless the request names
// paths, the project's commits and the rest of .git come too.
func (o *outgoing) mergeIntoSandbox(ctx context.Context, request PullRequest) (merged merge.Result, notes []string, err error) {
	if err := o.checkPaths(ctx, request.Paths, o.projectScan.root, o.head.Base, o.present); err != nil {
		return merged, nil, err
	}
	git := &gitrepo.Incoming{Base: o.head.Base, Source: o.projectScan.root}
	if len(request.Paths) == 0 {
		if git, err = o.git.Incoming(request.OnConflict); err != nil {
			return merged, nil, request.Audience.explainObstacle(err, "pulled")
		}
	}
	base, err := o.baseForPull(ctx, git.Base, git.Source)
	if err != nil {
		return merged, nil, err
	}
	selected := selection{newExclusions(o.rules, slices.Concat(o.projectScan.hidden, o.scanned.Hidden)), o.selected.ignored, request.Paths}
	merged, stayed, err := o.mergePull(ctx, base, git.Source, o.present, selected, merge.Options{
		OnConflict: request.OnConflict, SourceLabel: labelProject, TargetLabel: labelSandbox,
	})
	if err = errors.Join(err, selected.ignored.Err()); err != nil {
		return merged, nil, err
	}
	merged.Conflicts = slices.Compact(slices.Sorted(slices.Values(append(merged.Conflicts, git.Conflicts...))))
	if request.OnConflict == merge.Fail && len(merged.Conflicts) > 0 {
		return merged, nil, conflict(merged.Conflicts, "both the project and the sandbox changed them, so nothing was pulled; "+
			request.Audience.instruction(`pull again with on_conflict "markers", "project" or "sandbox"`, "pull --on-conflict markers|project|sandbox"))
	}
	if len(stayed) > 0 {
		notes = append(notes, fmt.Sprintf("Not pulled, because git ignores them and both sides changed them: %s. To take one side's version whole, %s; markers merges a text file.",
			listPaths(stayed), request.Audience.pullOneSide()))
	}
	if len(merged.Unmarked) > 0 {
		notes = append(notes, fmt.Sprintf("Markers cannot show the conflicts in %s, which keep the sandbox's version; %s.", listPaths(merged.Unmarked), request.Audience.pullOneSide()))
	}
	if len(request.Paths) > 0 {
		merged.Base, err = o.unselectedAsBefore(ctx, selected, base, merged.Base)
		return merged, notes, err
	}
	pulled, err := o.git.Pull(git, merged.Base, merged.Root)
	merged.Root, merged.Base = pulled.Root, pulled.Base
	return merged, append(notes, pulled.Notes...), err
}

// unselectedAsBefore is for a pull of some paths. At all other paths it takes the adjustments of baseForPull back out
// of the new base.
func (o *outgoing) unselectedAsBefore(ctx context.Context, selected selection, adjusted, base tree.Hash) (tree.Hash, error) {
	files := o.trees(ctx).EditState(base)
	files.Fail(o.selected.changes(ctx, o.batch, o.head.Base, adjusted, func(d tree.Delta) error {
		if !selected.covers(d.Path) {
			files.SetFile(d.Path, files.File(o.head.Base, d.Path), o.head.Base)
		}
		return nil
	}))
	return files.Finish()
}

// baseForPull adjusts the base of a pull's merge, so that three things hold. A file that a sparse checkout hides stays
// hidden. Uncommitted work that the sandbox dropped stays away, so that a stash can still be popped, unless the project
// has changed that file again. And where the output of a set-up conflicts with the project, the project wins.
func (o *outgoing) baseForPull(ctx context.Context, base, source tree.Hash) (tree.Hash, error) {
	files := o.trees(ctx).EditState(base)
	for _, file := range o.dropped {
		inBase := files.File(base, file.path)
		if file.conflicts || !inBase.Same(files.File(source, file.path)) || o.git.CommittedSince(file.path) {
			without := files.Merged(file.users, file.committed, inBase, merge.KeepSource)
			if !files.File(o.present, file.path).Exists() && !inBase.Same(files.File(source, file.path)) {
				without = tree.Entry{}
			}
			files.SetFile(file.path, without, source)
		}
	}
	bySetup := o.setupOutput(ctx, files.Writer)
	files.Fail(o.selected.changes(ctx, o.batch, base, source, func(d tree.Delta) error {
		switch ours := files.File(o.present, d.Path); {
		case o.git.Hidden(o.present, d.Path):
			files.SetFile(d.Path, files.File(source, d.Path), source)
		case !ours.Same(d.Old) && bySetup(d.Path):
			if _, clean := files.Merge(d.Old, d.New, ours, merge.KeepTarget); !clean {
				files.SetFile(d.Path, ours, source)
			}
		}
		return nil
	}))
	return files.Finish()
}
