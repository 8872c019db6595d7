package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A projectStatus is what the last automatic pull found out about the project. While nothing that it depends on has
// changed, the next call need not read the project again.
type projectStatus struct {
	fingerprint tree.Hash // of the project
	base        tree.Hash // the sandbox's, at the time
	behind      bool      // the project has changes that could not be pulled
	notice      bool      // they are worth telling of
	head        string    // the head's id at the time
	applies     int64     // the number of the last write to the project that the base was checked against
	work        ownWork   // what kept the sandbox from pulling
	failure     string    // the error that the last notice was about
}

// WatchProject starts watching the project, which spares the first [Workspace.Prepare] a full scan.
func (w *Workspace) WatchProject(ctx context.Context) {
	if w.project != nil {
		w.project.watch(ctx, w.settings.Load().Rules)
	}
}

// autoPull pulls the project's changes if the sandbox has no work of its own. A failure must not stop the call that
// follows, so it becomes a notice, which is given once. The caller holds w.prepareMu.
func (w *Workspace) autoPull(ctx context.Context) (Prepared, error) {
	if w.project == nil {
		return Prepared{}, nil
	}
	prepared, err := w.autoPullIfChanged(ctx)
	if errors.Is(err, errProjectChanged) {
		return Prepared{}, nil // The next call looks again.
	}
	if err == nil || errors.Is(err, wire.ErrLost) || ctx.Err() != nil {
		w.projectStatus.failure = ""
		return prepared, err
	}
	if w.session.Lost(ctx) { // As when another process has destroyed the sandbox. That needs no notice.
		return Prepared{}, errs.Unavailable.Errorf("%w; try again", wire.ErrLost)
	}
	if w.projectStatus.failure == err.Error() {
		return Prepared{}, nil
	}
	w.projectStatus.failure = err.Error()
	return Prepared{Notes: []string{fmt.Sprintf("The sandbox does not follow the project for now: %v.", err)}}, nil
}

// autoPullIfChanged returns at once, without the lease, if nothing has changed since it last ran.
func (w *Workspace) autoPullIfChanged(ctx context.Context) (Prepared, error) {
	rules := w.settings.Load().Rules
	// Another process may have died during an apply since the last call.
	lastWrite, err := w.project.recoveredNumber(ctx, w.Store, rules)
	if err != nil {
		return Prepared{}, err
	}
	head, err := w.headWithCurrentBase(ctx, lastWrite)
	if err != nil {
		return Prepared{}, err
	}
	fingerprint, err := w.project.fingerprint(ctx, rules)
	if err != nil {
		return Prepared{}, err
	}
	last := w.projectStatus
	if last.fingerprint == fingerprint && last.base == head.Base && (!last.behind || head.AutoPullPaused || last.head == head.ID) {
		return Prepared{}, nil
	}
	if last.fingerprint == (tree.Hash{}) {
		if status, ok := w.recallStatus(fingerprint, head); ok {
			status.applies = last.applies
			w.projectStatus = status
			if status.notice {
				return Prepared{Behind: head.Base.String()}, nil
			}
			return Prepared{}, nil
		}
	}
	t, err := w.begin(ctx)
	if err != nil {
		return Prepared{}, err
	}
	defer t.release()
	now := projectStatus{fingerprint: fingerprint, applies: last.applies, work: last.work, notice: last.notice}
	prepared, err := t.pullOrNotify(ctx, &now, last.fingerprint != fingerprint || last.base != t.head.Base)
	if err != nil {
		return prepared, err
	}
	now.base, now.head, now.notice = t.head.Base, t.head.ID, now.behind && now.notice
	w.projectStatus = now
	// Work that is in no checkpoint can go away under the same head, and a conflict can pass.
	followsFromHead := !now.behind || t.head.AutoPullPaused || now.work != ownWork{} && t.present == t.head.Root
	if followsFromHead && len(prepared.Lasting) == 0 && w.project.lastScansMatch(fingerprint) {
		w.project.keepFinding(w.findingFor(now, &t.head))
	}
	return prepared, nil
}

// headWithCurrentBase returns the head. If an undo, or an apply by a related fork, has moved the base, it first appends
// a checkpoint with the new base. LastWrite is the number of the project's last write.
func (w *Workspace) headWithCurrentBase(ctx context.Context, lastWrite int64) (*checkpoint.Checkpoint, error) {
	head, err := w.head(ctx)
	if err != nil || lastWrite <= max(head.Applies, w.projectStatus.applies) {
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
		// An interrupted edit is recognised by the id of the head, so the scan must undo it before the head changes.
		moved := t.head
		if err := t.scan(ctx, folder.Events); err != nil {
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

// pullOrNotify pulls if the sandbox has no work of its own. Otherwise it reports that the project has changed,
// and stores none of its files. It notes what it finds in now. If moved is false, the project and the base are as they
// were last time, and there is nothing new to report.
func (t *txn) pullOrNotify(ctx context.Context, now *projectStatus, moved bool) (Prepared, error) {
	project, err := t.readProject(ctx, projectScanOptions{lazy: true})
	if err != nil {
		return Prepared{}, err
	}
	if moved {
		if ahead, err := t.compare(ctx, t.head.Base, project.root); err != nil || !ahead.any {
			return Prepared{}, err
		}
	}
	may, err := t.mayAutoPull(ctx, project.root, &now.work)
	if err != nil {
		return Prepared{}, err
	}
	if may {
		pulled, err := t.pull(ctx, PullRequest{}, checkpoint.AutoPull, Cause{})
		if pulled.Count > 0 {
			pulled.Notes = slices.Insert(pulled.Notes, 0, fmt.Sprintf("The project changed, and the sandbox followed: %s pulled.", text.Count(pulled.Count, "file")))
		}
		if errs.ClassOf(err) != errs.Conflict {
			return Prepared{Notes: pulled.Notes, Lasting: pulled.Lasting}, err
		}
	}
	now.behind = true
	if !moved {
		return Prepared{}, nil
	}
	if now.notice, err = t.projectMoved(ctx, project); err != nil || !now.notice {
		return Prepared{}, err
	}
	return Prepared{Behind: t.head.Base.String()}, nil
}

// projectMoved reports whether the project has other files than the base, apart from ignored ones, or new commits.
func (t *txn) projectMoved(ctx context.Context, project projectScan) (bool, error) {
	files, errFiles := t.difference(ctx, t.head.Base, project.root, t.present, project.hidden)
	commits, errCommits := gitrepo.HasNewCommits(ctx, t.batch, t.head.Base, project.root)
	return len(files.Changed) > 0 || commits, errors.Join(errFiles, errCommits)
}

// mayAutoPull reports whether automatic pulls are on and the sandbox has no work of its own. It asks about the head
// first, which is cheap, and says yes only after a scan. Events will do for that, since a pull overwrites no file that
// differs from what was scanned.
func (t *txn) mayAutoPull(ctx context.Context, project tree.Hash, work *ownWork) (bool, error) {
	if t.head.AutoPullPaused {
		return false, nil
	}
	before := t.present
	if may, err := t.hasNoWork(ctx, project, work); err != nil || !may {
		return false, err
	}
	if err := t.scan(ctx, folder.Events); err != nil || t.present == before {
		return err == nil, err
	}
	return t.hasNoWork(ctx, project, work)
}

// An ownWork is one piece of work that keeps a sandbox from pulling automatically. Finding one means running git, but
// checking that the same one is still there does not.
type ownWork struct {
	refs  tree.Hash     // the fingerprint of the refs in the base, the project and the sandbox
	path  string        // a changed file, or "" if the work is a commit or a stash
	files [3]tree.Entry // at the path, in the base, the project and the sandbox
}

func (o *outgoing) workAt(ctx context.Context, path string) (ownWork, error) {
	work, files := ownWork{refs: o.git.Fingerprint(), path: path}, o.trees(ctx)
	for i, state := range []tree.Hash{o.head.Base, o.projectScan.root, o.present} {
		work.files[i] = files.File(state, path)
	}
	return work, files.Err
}

// hasNoWork reports whether the sandbox has nothing that the project lacks. Known is the work that was found last time.
// It is checked first, and updated.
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
