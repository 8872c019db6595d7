package workspace

import (
	"context"
	"errors"
	"fmt"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/text"
)

// A ConflictError lists the paths that both sides changed. It comes with [errs.Conflict].
type ConflictError struct {
	Paths  []string
	remedy string
}

func (e *ConflictError) Error() string { return e.Naming(e.Paths) }

// Naming is the message with the paths spelled another way.
func (e *ConflictError) Naming(paths []string) string {
	return fmt.Sprintf("%s in %s: %s", text.Count(len(paths), "conflict"), some(paths), e.remedy)
}

func conflict(paths []string, remedy string) error {
	return errs.Conflict.Errorf("%w", &ConflictError{paths, remedy})
}

// A PullRequest says what to bring in from the project.
type PullRequest struct {
	Paths      []string         // none means all, with the project's commits
	OnConflict merge.Resolution // the project is the source, and the sandbox the target
}

// Pulled is the result of a pull.
type Pulled struct {
	Outcome
	Conflicts []string // those that OnConflict settled
	Notes     []string
}

// Pull merges the project's changes into the workspace, all or nothing.
func (w *Workspace) Pull(ctx context.Context, request PullRequest, cause Cause) (Pulled, error) {
	if err := w.needProject("pull"); err != nil {
		return Pulled{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Pulled{}, err
	}
	defer t.end()
	return t.pull(ctx, request, checkpoint.Pull, cause)
}

func (w *Workspace) needProject(operation string) error {
	switch {
	case w.custom.OwnsFolder():
		return errs.InvalidArgument.Errorf("a custom strategy keeps this workspace, and has no %s; make a new sandbox to start from the project", operation)
	case w.inPlace:
		return errs.InvalidArgument.Errorf("there is nothing to %s: under this strategy the workspace is the project itself", operation)
	case w.project == nil:
		return errNoProject
	}
	return nil
}

func (t *turn) pull(ctx context.Context, request PullRequest, reason checkpoint.Reason, cause Cause) (Pulled, error) {
	unlock, err := t.project.lock(ctx, t.Store, t.rules)
	if err != nil {
		return Pulled{}, err
	}
	seen, err := t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: t.head.Base, full: true})
	unlock()
	if err != nil {
		return Pulled{}, err
	}
	merged, notes, err := t.mergeIn(ctx, seen, request)
	if err != nil {
		return Pulled{}, err
	}
	pulled := Pulled{Outcome: Outcome{Head: t.head.ID}, Conflicts: merged.Conflicts, Notes: append(notes, seen.unsteady...)}
	files, errFiles := t.compare(ctx, t.present, merged.Root)
	base, errBase := t.compare(ctx, t.head.Base, merged.Base)
	if err := errors.Join(errFiles, errBase); err != nil || !files.any && !base.any && !t.head.Held {
		return pulled, err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Pulled{}, err
	}
	// The journal names these trees, so they must outlive a crash.
	if err := t.batch.Commit(ctx); err != nil {
		return Pulled{}, err
	}
	pulled.Outcome, err = t.move(ctx, merged.Root, checkpoint.Checkpoint{Reason: reason, Base: merged.Base, Summary: "pull from the project"}, cause)
	return pulled, err
}

func (t *turn) mergeIn(ctx context.Context, seen view, request PullRequest) (merged merge.Result, notes []string, err error) {
	if err := checkPaths(ctx, t.batch, request.Paths, seen.root, t.head.Base, t.present); err != nil {
		return merged, nil, err
	}
	hidden := append(append([]folder.Hidden(nil), seen.hidden...), t.scanned.Hidden...)
	selected := selection{newBlindSpots(t.rules, hidden), t.ignored(ctx, t.present, seen.root), request.Paths}
	merged, notes, err = t.mergePull(ctx, t.head.Base, seen.root, t.present, selected, merge.Options{
		OnConflict: request.OnConflict, SourceLabel: "project", TargetLabel: "sandbox",
	})
	if err = errors.Join(err, selected.ignored.Err()); err != nil {
		return merged, nil, err
	}
	if request.OnConflict == merge.Fail && len(merged.Conflicts) > 0 {
		return merged, nil, conflict(merged.Conflicts, `both the project and the sandbox changed them, so nothing was pulled; pull again with on_conflict "markers", "project" or "sandbox"`)
	}
	if len(merged.Unmarked) > 0 {
		notes = append(notes, fmt.Sprintf(`Markers cannot show the conflicts in %s, which keep the sandbox's version; pull those paths with on_conflict "project" or "sandbox".`, some(merged.Unmarked)))
	}
	if len(request.Paths) > 0 {
		return merged, notes, nil
	}
	taken, err := t.taken(ctx, seen.root)
	if err != nil {
		return merged, nil, err
	}
	git, err := gitrepo.Pull(ctx, t.batch, merged.Base, seen.root, merged.Root, taken)
	merged.Root, merged.Base = git.Root, git.Base
	return merged, append(notes, git.Notes...), err
}
