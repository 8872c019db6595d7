package workspace

import (
	"cmp"
	"context"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/record"
)

// Work is what a sandbox has that the project lacks, apart from ignored files.
type Work struct {
	Changed []tree.Change
	Git     bool // commits, branches or stashes

	// Worktrees lie outside the workspace, and have uncommitted work. Only a live sandbox can tell.
	Worktrees []string
}

// Any reports whether there is any.
func (w Work) Any() bool { return w.Git || len(w.Changed) > 0 || len(w.Worktrees) > 0 }

// A delivery names the commit that a sandbox's last apply to a branch made. Its JSON form is part of the state format.
type delivery struct {
	Tip string `json:"tip"`
}

func (p *Project) deliveries() record.Table[delivery] {
	return record.NewTable[delivery](p.records, "delivery")
}

// Unapplied returns the work that removing the sandbox would lose. With no session it looks at the
// newest checkpoint.
func (w *Workspace) Unapplied(ctx context.Context) (Work, error) {
	if w.inPlace && w.custom == nil {
		return Work{}, nil
	}
	t, err := w.lease(ctx)
	if err != nil {
		return Work{}, err
	}
	defer t.end()
	if w.session != nil {
		if err := t.scan(ctx, true); err != nil {
			return Work{}, err
		}
	}
	if err := t.updateBase(ctx); err != nil {
		return Work{}, err
	}
	work, err := t.unapplied(ctx, nil)
	if err != nil {
		return work, err
	}
	// If the project cannot be seen, all of the work is at stake.
	if work.Any() && w.project != nil {
		if left, err := t.unappliedBesideProject(ctx); err == nil {
			work = left
		}
	}
	if w.session != nil {
		if work.Worktrees, err = t.dirtyWorktrees(ctx); err != nil {
			return work, err
		}
	}
	others, err := w.custom.addChanges(ctx, &Difference{})
	work.Changed = append(work.Changed, others...)
	return work, err
}

func (t *txn) unappliedBesideProject(ctx context.Context) (Work, error) {
	unlock, err := t.project.lock(ctx, t.Store, t.rules)
	if err != nil {
		return Work{}, err
	}
	defer unlock()
	seen, err := t.viewProject(ctx, true)
	if err != nil {
		return Work{}, err
	}
	return t.unapplied(ctx, &seen)
}

// unapplied leaves out the files whose content is safe in a commit or on a branch of the project. Seen may be nil.
func (t *txn) unapplied(ctx context.Context, seen *view) (Work, error) {
	o, err := t.outgoing(ctx, seen, nil)
	if err != nil {
		return Work{}, err
	}
	defer o.close()
	work := Work{Git: len(o.git.Left(nil)) > 0}
	work.Changed, err = o.notInProject(ctx)
	if !work.Git {
		uncommitted := o.git.Uncommitted(o.start)
		work.Changed = slices.DeleteFunc(work.Changed, func(c tree.Change) bool {
			return o.git.Delivered(c.Path) || o.git.HasCommits(c.Path) && !uncommitted(c.Path)
		})
	}
	if len(work.Changed) == 0 {
		work.Changed = nil
	}
	return work, cmp.Or(o.git.Err(), err)
}
