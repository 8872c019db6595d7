package workspace

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/record"
)

// Work is what a sandbox has that the project lacks, apart from ignored files.
type Work struct {
	Changed []tree.Change
	Git     bool // commits, branches or stashes
	Commits int  // how many commits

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
	t, err := w.beginLatest(ctx)
	if err != nil {
		return Work{}, err
	}
	defer t.release()
	work, err := t.unapplied(ctx, nil)
	if err != nil {
		return work, err
	}
	// Leave out what the project has too. If the project cannot be read, all of the work counts.
	if work.Any() && w.project != nil {
		if project, unlock, err := t.lockProject(ctx, projectScanOptions{depth: folder.Full, lazy: true}); err == nil {
			if left, err := t.unapplied(ctx, project); err == nil {
				work = left
			}
			unlock()
		}
	}
	err = t.addWorkElsewhere(ctx, &work)
	return work, err
}

// beginLatest starts a txn on the workspace's files, or without a session on those of the newest checkpoint.
func (w *Workspace) beginLatest(ctx context.Context) (*txn, error) {
	t, err := w.beginMaybeEmpty(ctx)
	if err != nil {
		return nil, err
	}
	if w.session != nil {
		err = t.scan(ctx, folder.Full)
	}
	if err == nil {
		err = t.updateBase(ctx)
	}
	if err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

// addWorkElsewhere adds the work that no checkpoint holds: that in other worktrees, and that of a custom strategy.
func (t *txn) addWorkElsewhere(ctx context.Context, work *Work) (err error) {
	if t.session != nil {
		if work.Worktrees, err = t.dirtyWorktrees(ctx); err != nil {
			return err
		}
	}
	others, err := t.isolation.otherChanges(ctx)
	work.Changed = append(work.Changed, others...)
	return err
}

// unapplied returns the sandbox's work, without the files whose content is safe in a commit or on a branch of the
// project. Project may be nil.
func (t *txn) unapplied(ctx context.Context, project *projectScan) (Work, error) {
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return Work{}, err
	}
	defer o.close()
	return o.work(ctx)
}

func (o *outgoing) work(ctx context.Context) (_ Work, err error) {
	work := Work{Git: len(o.git.Unapplied(nil)) > 0}
	work.Changed, err = o.notInProject(ctx)
	if work.Git {
		work.Commits = o.git.UnappliedCommits()
	} else {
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

// A Status says how a sandbox stands beside the project.
type Status struct {
	Work
	Branch       string // see [gitrepo.Sides.Branch]
	ProjectMoved bool   // it has changes that the sandbox has not pulled
	Follows      bool   // the sandbox will pull those by itself, before its next call

	// UncheckedWorktrees are those outside the workspace of a stopped sandbox. They may have uncommitted work.
	UncheckedWorktrees []string
}

// Status looks at the newest checkpoint if there is no session. Unlike a call, it pulls nothing.
func (w *Workspace) Status(ctx context.Context) (status Status, _ error) {
	t, err := w.beginLatest(ctx)
	if err != nil {
		return status, err
	}
	defer t.release()
	var project *projectScan
	if w.project != nil {
		var unlock func()
		if project, unlock, err = t.lockProject(ctx, projectScanOptions{depth: folder.Full, lazy: true}); err != nil {
			return status, err
		}
		unlock()
		if status.ProjectMoved, err = t.projectMoved(ctx, *project); err != nil {
			return status, err
		}
	}
	if status.ProjectMoved && !t.head.AutoPullPaused {
		if status.Follows, err = t.hasNoWork(ctx, project.root, &ownWork{}); err != nil {
			return status, err
		}
	}
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return status, err
	}
	defer o.close()
	status.Branch = o.git.Branch()
	if w.isolation.isProject() {
		return Status{Branch: status.Branch}, o.git.Err
	}
	if status.Work, err = o.work(ctx); err != nil {
		return status, err
	}
	if w.session == nil {
		if status.UncheckedWorktrees, err = t.worktreesOutside(ctx, o.projectScan.root); err != nil {
			return status, err
		}
	}
	err = t.addWorkElsewhere(ctx, &status.Work)
	return status, err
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

// worktreesOutside lists the git worktrees that the present state has registered since an earlier one, and whose files
// it does not hold.
func (t *txn) worktreesOutside(ctx context.Context, earlier tree.Hash) (outside []string, _ error) {
	const registry = ".git/worktrees"
	files := t.trees(ctx)
	firstLine := func(file tree.Entry) string {
		const maxPath = 4096
		line, _, _ := strings.Cut(string(files.Content(file, maxPath)), "\n")
		return line
	}
	for _, worktree := range files.List(files.Lookup(t.present, registry)) {
		own := registry + "/" + worktree.Name
		pointer := files.At(worktree, "gitdir")
		if !pointer.Exists() || pointer.Same(files.Lookup(earlier, own+"/gitdir")) {
			continue
		}
		// A history does not know where its workspace lies, so each end of the path is tried.
		gitFile, held := firstLine(pointer), false
		for rest := gitFile; rest != "" && !held; {
			_, rest, _ = strings.Cut(rest, "/")
			held = tree.ValidPath(rest) && strings.HasSuffix(firstLine(files.Lookup(t.present, rest)), own)
		}
		if !held {
			outside = append(outside, strings.TrimSuffix(gitFile, "/.git"))
		}
	}
	return outside, files.Err
}
