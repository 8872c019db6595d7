package workspace

import (
	"context"
	"errors"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/record"
	"sandbox-mcp/internal/tree"
)

// Work is what one state has that another lacks, apart from ignored files.
type Work struct {
	Changed []tree.Change
	Git     bool // commits, branches or stashes
}

// Any reports whether there is any.
func (w Work) Any() bool { return w.Git || len(w.Changed) > 0 }

// work compares two states, under their ignore rules and those of the other side.
func (t *turn) work(ctx context.Context, from, to, other tree.Hash, hidden []folder.Hidden) (Work, error) {
	files, err := t.difference(ctx, from, to, other, hidden)
	if err != nil {
		return Work{}, err
	}
	git, err := gitrepo.HasOwnWork(ctx, t.batch, from, to)
	return Work{files.Changed, git}, err
}

// unapplied is the sandbox's work since the base, less what the project has too, as after the user merged it.
func (t *turn) unapplied(ctx context.Context, project tree.Hash, hidden []folder.Hidden) (Work, error) {
	own, err := t.work(ctx, t.head.Base, t.present, project, hidden)
	if err != nil || project == t.head.Base {
		return own, err
	}
	var left Work
	for _, change := range own.Changed {
		ours, errOurs := tree.Lookup(ctx, t.batch, t.present, change.Path)
		theirs, errTheirs := tree.Lookup(ctx, t.batch, project, change.Path)
		if err := errors.Join(errOurs, errTheirs); err != nil {
			return own, err
		}
		if !ours.Same(theirs) {
			left.Changed = append(left.Changed, change)
		}
	}
	if !own.Git {
		return left, nil
	}
	taken, err := t.taken(ctx, project)
	if err != nil {
		return own, err
	}
	left.Git, err = gitrepo.LacksWork(ctx, t.batch, project, t.present, taken)
	return left, err
}

// taken returns the sandbox's HEAD if the user has merged it.
func (t *turn) taken(ctx context.Context, project tree.Hash) (string, error) {
	return gitrepo.Taken(ctx, t.batch, t.project.path, t.head.Base, project, t.present)
}

// A delivery says that all the work of a state went on a branch. Its JSON form is part of the state format.
type delivery struct {
	Root tree.Hash `json:"root"`
	Tip  string    `json:"tip"`
}

func (p *Project) deliveries() record.Table[delivery] {
	return record.NewTable[delivery](p.records, "delivery")
}

// recordDelivery notes that a branch holds the present state, unless a repository inside has work too.
func (t *turn) recordDelivery(ctx context.Context, tip string) error {
	if nested, err := gitrepo.HasNestedWork(ctx, t.batch, t.head.Base, t.present); err != nil || nested {
		return err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return err
	}
	return t.project.deliveries().Put(ctx, projectTenant, t.ID(), delivery{Root: t.head.Root, Tip: tip})
}

// delivered reports whether the present work is all on a branch that the project still has.
func (t *turn) delivered(ctx context.Context) bool {
	last, err := t.project.deliveries().Get(ctx, projectTenant, t.ID())
	if err != nil || last == nil {
		return false
	}
	since, err := t.work(ctx, last.Root, t.present, t.head.Base, t.scanned.Hidden)
	return err == nil && !since.Any() && gitrepo.OnBranch(ctx, t.project.path, last.Tip)
}

// notInProject takes from work what the project holds. If that cannot be seen, all of it is at stake.
func (t *turn) notInProject(ctx context.Context, work Work) Work {
	if t.delivered(ctx) {
		return Work{}
	}
	unlock, err := t.project.lock(ctx, t.Store, t.rules)
	if err != nil {
		return work
	}
	defer unlock()
	seen, err := t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: t.head.Base, full: true})
	if err != nil {
		return work
	}
	left, err := t.unapplied(ctx, seen.root, t.scanned.Hidden)
	if err != nil {
		return work
	}
	return left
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
	work, err := t.work(ctx, t.head.Base, t.present, t.head.Base, t.scanned.Hidden)
	if err != nil {
		return work, err
	}
	if work.Any() && w.project != nil {
		work = t.notInProject(ctx, work)
	}
	others, err := w.custom.addChanges(ctx, &Difference{})
	work.Changed = append(work.Changed, others...)
	return work, err
}
