package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A projectStatus is what was last concluded about the project, so that most calls need not look again.
type projectStatus struct {
	fingerprint tree.Hash
	base        tree.Hash
	behind      bool      // the project has changes that were not pulled
	head        string    // at which they could not be
	applies     int64     // the last write to the project that the base was checked against
	work        ownWork   // why not
	announced   tree.Hash // the last view that a notice was about
	failure     string    // the last that a notice was about
}

// autoPull pulls the project's changes if the sandbox has no work of its own. The caller holds w.follow.
func (w *Workspace) autoPull(ctx context.Context) (notice string, err error) {
	if w.project == nil {
		return "", nil
	}
	notice, err = w.autoPullIfChanged(ctx)
	if err == nil || errors.Is(err, wire.ErrLost) || ctx.Err() != nil {
		w.projectStatus.failure = ""
		return notice, err
	}
	if w.projectStatus.failure == err.Error() {
		return "", nil
	}
	w.projectStatus.failure = err.Error()
	return fmt.Sprintf("The sandbox does not follow the project for now: %v.", err), nil
}

func (w *Workspace) autoPullIfChanged(ctx context.Context) (string, error) {
	rules := w.settings.Load().Rules
	// Another process may have died in an apply at any time.
	if err := w.project.Recover(ctx, w.Store, rules); err != nil {
		return "", err
	}
	head, err := w.headWithCurrentBase(ctx)
	if err != nil {
		return "", err
	}
	fingerprint, err := w.project.fingerprint(ctx, rules)
	if err != nil {
		return "", err
	}
	last := w.projectStatus
	if last.fingerprint == fingerprint && last.base == head.Base && (!last.behind || head.AutoPullPaused || last.head == head.ID) {
		return "", nil
	}
	t, err := w.begin(ctx)
	if err != nil {
		return "", err
	}
	defer t.release()
	now := projectStatus{fingerprint: fingerprint, announced: last.announced, applies: last.applies, work: last.work}
	if last.base != t.head.Base || !last.behind {
		now.announced = t.head.Base
	}
	notice, err := t.pullOrNotify(ctx, &now, last.fingerprint != fingerprint || last.base != t.head.Base)
	if err == nil {
		now.base, now.head = t.head.Base, t.head.ID
		w.projectStatus = now
	}
	return notice, err
}

// headWithCurrentBase returns the head, after adding a checkpoint if an undo or the apply of a fork has moved its base.
func (w *Workspace) headWithCurrentBase(ctx context.Context) (*checkpoint.Checkpoint, error) {
	head, errHead := w.head(ctx)
	last, errLast := w.project.lastNumber(ctx)
	if err := errors.Join(errHead, errLast); err != nil || last <= max(head.Applies, w.projectStatus.applies) {
		return head, err
	}
	t, err := w.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer t.release()
	before := t.head.Base
	if err := t.updateBase(ctx); err != nil {
		return nil, err
	}
	if t.head.Base != before {
		// A new head would make an interrupted edit count, so the scan comes first.
		moved := t.head
		if err := t.scan(ctx, false); err != nil {
			return nil, err
		}
		next := t.nextCheckpoint(checkpoint.Apply, comparison{})
		next.Root, next.Base, next.Summary = t.head.Root, moved.Base, "an apply was undone, or a fork applied shared work"
		t.head.Applies = moved.Applies
		if err := t.append(ctx, next, Cause{}); err != nil {
			return nil, err
		}
	}
	w.projectStatus.applies = t.head.Applies
	return &t.head, nil
}

// pullOrNotify pulls if it may, and else says that the project changed, if that is news.
func (t *txn) pullOrNotify(ctx context.Context, now *projectStatus, moved bool) (string, error) {
	project := projectScan{root: now.announced}
	if moved {
		var err error
		if project, err = t.project.scanInto(ctx, t.batch, projectScanOptions{rules: t.rules, known: t.head.Base}); err != nil {
			return "", err
		}
		if ahead, err := t.compare(ctx, t.head.Base, project.root); err != nil || !ahead.any {
			return "", err
		}
	}
	free, err := t.mayAutoPull(ctx, project.root, &now.work)
	if err != nil {
		return "", err
	}
	if free {
		pulled, err := t.pull(ctx, PullRequest{}, checkpoint.AutoPull, Cause{})
		if pulled.Count > 0 {
			pulled.Notes = slices.Insert(pulled.Notes, 0, fmt.Sprintf("The project changed, and the sandbox followed: %s pulled.", text.Count(pulled.Count, "file")))
		}
		if errs.ClassOf(err) != errs.Conflict {
			return strings.Join(pulled.Notes, " "), err
		}
	}
	told := now.announced
	now.behind, now.announced = true, project.root
	if !moved {
		return "", nil
	}
	// The next look need not read the project's changes again.
	if err := t.batch.Commit(ctx); err != nil {
		return "", err
	}
	if stored, err := t.batch.HasTree(ctx, told); err != nil || !stored {
		told = t.head.Base
	}
	files, errFiles := t.difference(ctx, told, project.root, t.present, project.hidden)
	commits, errCommits := gitrepo.HasNewCommits(ctx, t.batch, told, project.root)
	if err := errors.Join(errFiles, errCommits); err != nil || len(files.Changed) == 0 && !commits {
		return "", err
	}
	return "The project changed since the sandbox last pulled; a pull brings that in.", nil
}

// mayAutoPull reports whether the sandbox may follow the project. It leaves the turn with a full scan if so.
func (t *txn) mayAutoPull(ctx context.Context, project tree.Hash, work *ownWork) (bool, error) {
	if t.head.AutoPullPaused {
		return false, nil
	}
	if stored, err := t.batch.HasTree(ctx, project); err != nil || !stored {
		project = t.head.Base
	}
	before := t.present
	if free, err := t.hasNoWork(ctx, project, work); err != nil || !free {
		return false, err
	}
	if err := t.scan(ctx, true); err != nil || t.present == before {
		return err == nil, err
	}
	return t.hasNoWork(ctx, project, work)
}

// An ownWork is one piece of work that keeps a sandbox from following. To find one takes git, and to see that
// it is still there does not.
type ownWork struct {
	refs  tree.Hash     // the fingerprint of all sides' refs
	path  string        // "" if the work is in git
	files [3]tree.Entry // at the path, in the base, the project and the sandbox
}

func (o *outgoing) workAt(ctx context.Context, path string) (ownWork, error) {
	work, files := ownWork{refs: o.git.Fingerprint(), path: path}, o.trees(ctx)
	for i, state := range []tree.Hash{o.head.Base, o.projectScan.root, o.present} {
		work.files[i] = files.File(state, path)
	}
	return work, files.Err
}

// hasNoWork reports whether the sandbox has no work of its own. If it has, known becomes a piece of it.
func (t *txn) hasNoWork(ctx context.Context, project tree.Hash, known *ownWork) (bool, error) {
	o, err := t.openSides(ctx, &projectScan{root: project}, nil)
	if err != nil {
		return false, err
	}
	defer o.close()
	if same, err := o.workAt(ctx, known.path); err != nil || same == *known {
		return false, err
	}
	var path string
	if o.git.HasNoWork() {
		if err := o.findWork(ctx); err != nil {
			return false, err
		}
		own, err := o.notInProject(ctx)
		if err = cmp.Or(o.git.Err, err); err != nil || len(own) == 0 {
			*known = ownWork{}
			return err == nil, err
		}
		path = own[0].Path
	}
	if err := o.git.Err; err != nil {
		return false, err
	}
	*known, err = o.workAt(ctx, path)
	return false, err
}
