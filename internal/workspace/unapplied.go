package workspace

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/record"
)

// Work is what a sandbox has that the project lacks, apart from ignored files.
type Work struct {
	Changed []tree.Change
	Git     bool // commits, branches or stashes

	// Worktrees lists git's linked worktrees outside the workspace that have uncommitted work. Only a running sandbox
	// can tell.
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

// Unapplied returns the work that destroying the sandbox would lose. Without a session it looks at the newest
// checkpoint.
func (w *Workspace) Unapplied(ctx context.Context) (Work, error) {
	if w.isolation.isProject() {
		return Work{}, nil
	}
	t, err := w.beginMaybeEmpty(ctx)
	if err != nil {
		return Work{}, err
	}
	defer t.release()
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
	// Leave out what the project has too. If the project cannot be read, all of the work counts.
	if work.Any() && w.project != nil {
		if project, unlock, err := t.lockProject(ctx); err == nil {
			if left, err := t.unapplied(ctx, project); err == nil {
				work = left
			}
			unlock()
		}
	}
	if w.session != nil {
		if work.Worktrees, err = t.dirtyWorktrees(ctx); err != nil {
			return work, err
		}
	}
	others, err := w.isolation.otherChanges(ctx)
	work.Changed = append(work.Changed, others...)
	return work, err
}

// unapplied returns the sandbox's work, without the files whose content is safe in a commit or on a branch of the
// project. Project may be nil.
func (t *txn) unapplied(ctx context.Context, project *projectScan) (Work, error) {
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return Work{}, err
	}
	defer o.close()
	work := Work{Git: len(o.git.Unapplied(nil)) > 0}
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
	return work, cmp.Or(o.git.Err, err)
}

// listDirtyWorktrees prints the worktrees outside the workspace in which git finds changes, or fails.
const listDirtyWorktrees = `top=$(pwd -P)
git worktree list --porcelain | sed -n 's/^worktree //p' | while IFS= read -r dir; do
	case "$dir/" in "$top"/*) continue ;; esac
	[ -e "$dir/.git" ] && [ -w "$dir" ] || continue
	changes=$(git --no-optional-locks -C "$dir" status --porcelain --untracked-files=normal) && [ -z "$changes" ] || printf '%s\n' "$dir"
done`

// dirtyWorktrees lists git's worktrees that have uncommitted work in the sandbox's home or /tmp, which no
// checkpoint holds. It runs a command only if the repository has a linked worktree.
func (t *txn) dirtyWorktrees(ctx context.Context) ([]string, error) {
	linked, err := tree.Lookup(ctx, t.batch, t.present, ".git/worktrees")
	if err != nil || linked.Kind != tree.Dir {
		return nil, err
	}
	out, err := t.guestGit().Run(ctx, listDirtyWorktrees)
	return strings.FieldsFunc(out, func(r rune) bool { return r == '\n' }), err
}
