package workspace

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/strategy"
)

// A Custom is one sandbox's view in a custom strategy. If the view has a folder, that folder is the workspace.
// If not, the workspace is a private copy as usual, and the view is saved, restored and committed along with it.
type Custom struct {
	strategy.Strategy
	Ref     strategy.Ref
	Project string // the folder that the view was made from, or ""
}

// OwnsFolder reports whether there is a view, and its folder is the workspace.
func (c *Custom) OwnsFolder() bool { return c != nil && c.Ref.Folder != "" }

// An isolation is all that depends on how a workspace is kept apart from the project, which the user chooses as the
// strategy. No code outside this file asks which strategy is in use.
type isolation interface {
	// isProject reports whether the workspace is the project's own folder.
	isProject() bool

	// checkApply and checkPull refuse an operation that the strategy does not have.
	checkApply(request ApplyRequest) error
	checkPull() error

	// otherChanges lists the unapplied changes that the workspace's files do not show.
	otherChanges(ctx context.Context) ([]tree.Change, error)

	// completePlan adjusts the plan of an apply before anyone sees it.
	completePlan(ctx context.Context, request ApplyRequest, plan *Plan) error

	// write carries out an approved plan. It returns the id of the apply's checkpoint, or "" if none was needed.
	write(ctx context.Context, o *outgoing, request ApplyRequest, plan *Plan, cause Cause) (string, error)

	// snapshot saves the strategy's own state under the id of a named checkpoint.
	snapshot(ctx context.Context, id string) error

	// restore takes the strategy's own state back to target, if it has saved that one. It reports whether it tried,
	// because the workspace's files may have changed then.
	restore(ctx context.Context, name string, target state) (bool, error)
}

func newIsolation(options Options) isolation {
	usual := privateCopy{hasProject: options.Project != nil}
	switch {
	case options.Custom.OwnsFolder():
		return customFolder{customResource{usual, options.Custom}}
	case options.Custom != nil:
		return customResource{usual, options.Custom}
	case options.InPlace:
		return projectItself{usual}
	default:
		return usual
	}
}

// privateCopy is the strategy copy_on_write. The others are written as differences from it.
type privateCopy struct{ hasProject bool }

func (privateCopy) isProject() bool { return false }

func (c privateCopy) checkApply(request ApplyRequest) error {
	if c.hasProject && request.NoCommits && request.Branch != "" {
		return errs.InvalidArgument.Errorf("a branch is made of commits, so it cannot go without them; leave out one of the two")
	}
	return c.checkPull() // Both need a project.
}

func (c privateCopy) checkPull() error {
	if !c.hasProject {
		return errNoProject
	}
	return nil
}

func (privateCopy) write(ctx context.Context, o *outgoing, request ApplyRequest, plan *Plan, cause Cause) (string, error) {
	return o.writeToProject(ctx, request, plan, cause)
}

func (privateCopy) otherChanges(context.Context) ([]tree.Change, error)     { return nil, nil }
func (privateCopy) completePlan(context.Context, ApplyRequest, *Plan) error { return nil }
func (privateCopy) snapshot(context.Context, string) error                  { return nil }
func (privateCopy) restore(context.Context, string, state) (bool, error)    { return false, nil }

// projectItself is the strategy none: the sandbox works in the project's folder.
type projectItself struct{ privateCopy }

func (projectItself) isProject() bool                 { return true }
func (p projectItself) checkApply(ApplyRequest) error { return p.refuse("apply") }
func (p projectItself) checkPull() error              { return p.refuse("pull") }

func (projectItself) refuse(operation string) error {
	return errs.InvalidArgument.Errorf("there is nothing to %s: under this strategy the workspace is the project itself", operation)
}

// customResource is a custom strategy that covers something beside the files, such as a database.
type customResource struct {
	privateCopy
	view *Custom
}

func (c customResource) otherChanges(ctx context.Context) ([]tree.Change, error) {
	diff, err := c.view.Diff(ctx, c.view.Ref)
	return diff.Entries, err
}

// completePlan adds the view's changes to an apply of everything.
func (c customResource) completePlan(ctx context.Context, request ApplyRequest, plan *Plan) error {
	if len(request.Paths) > 0 || request.Branch != "" {
		return nil
	}
	changes, err := c.otherChanges(ctx)
	if err != nil || len(changes) == 0 {
		return err
	}
	plan.addOther(changes)
	encoded, err := json.Marshal(changes)
	plan.Digest, plan.commitsView = tree.Sum(append(encoded, plan.Digest...)).String(), true
	return err
}

// write commits the view first, so that no file is written if the strategy refuses.
func (c customResource) write(ctx context.Context, o *outgoing, request ApplyRequest, plan *Plan, cause Cause) (string, error) {
	if plan.commitsView {
		if err := c.view.Commit(ctx, c.view.Ref); err != nil {
			return "", err
		}
	}
	return c.privateCopy.write(ctx, o, request, plan, cause)
}

func (c customResource) snapshot(ctx context.Context, id string) error {
	return c.view.Checkpoint(ctx, c.view.Ref, id)
}

func (c customResource) restore(ctx context.Context, name string, target state) (bool, error) {
	switch {
	case name == NameBase:
		return true, c.view.Rollback(ctx, c.view.Ref)
	case target.named:
		return true, c.view.RestoreCheckpoint(ctx, c.view.Ref, target.id)
	default:
		return false, nil
	}
}

// customFolder is a custom strategy whose folder is the workspace. The strategy, and not this package, writes to the project.
type customFolder struct{ customResource }

func (customFolder) checkApply(request ApplyRequest) error {
	if len(request.Paths) > 0 || request.Branch != "" {
		return errs.InvalidArgument.Errorf("a custom strategy commits all of its changes in its own way; leave out paths and branch")
	}
	return nil
}

func (customFolder) checkPull() error {
	return errs.InvalidArgument.Errorf("a custom strategy keeps this workspace, and has no pull; make a new sandbox to start from the project")
}

func (customFolder) otherChanges(context.Context) ([]tree.Change, error) { return nil, nil }

func (customFolder) completePlan(_ context.Context, _ ApplyRequest, plan *Plan) error {
	plan.Notes = nil // The strategy decides what stays behind.
	return nil
}

func (c customFolder) write(ctx context.Context, o *outgoing, _ ApplyRequest, plan *Plan, cause Cause) (string, error) {
	if !plan.writes {
		return "", nil
	}
	if _, err := o.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return "", err
	}
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := c.view.Commit(ctx, c.view.Ref); err != nil {
		return "", err
	}
	err := o.append(ctx, checkpoint.Checkpoint{Reason: checkpoint.Apply, Root: o.present, Base: plan.base, Minor: true}, cause)
	return o.head.ID, err
}

func (c customFolder) restore(ctx context.Context, name string, target state) (bool, error) {
	tried, err := c.customResource.restore(ctx, name, target)
	if name != NameBase && errors.Is(err, errs.NotFound) {
		err = nil // The checkpoint holds the folder's files anyway.
	}
	return tried, err
}

// A change of strategy divides a history into parts. The last checkpoint of each finished part has the label
// labelSwitch, and a message with the role roleWorkspace that says what kind of workspace the part describes. These
// values are part of the state format.
const (
	labelSwitch   = "strategy-changed"
	roleWorkspace = "workspace"

	kindProject = "project" // the user's folder itself
	kindOther   = "other"
)

// endedKind returns the kind of workspace whose part of the history ends with a checkpoint, or "" for any other
// checkpoint.
func endedKind(c *checkpoint.Checkpoint) string {
	// A fork's first checkpoint has the messages of the one that it came from.
	if c.Label != labelSwitch || c.Reason != checkpoint.Automatic || len(c.Conversation) == 0 || c.Conversation[0].Role != roleWorkspace {
		return ""
	}
	return c.Conversation[0].Content
}

// describesWorkspace reports whether a head describes the present workspace. If not, the history is empty or the
// strategy has changed, and a new workspace starts from the source.
func describesWorkspace(head *checkpoint.Checkpoint) bool {
	return head != nil && head.ID != "" && endedKind(head) == ""
}

// EndStrategy ends the part of the history that was made under the named strategy, so that the next workspace starts
// from the source. The checkpoints stay. WasProject says that the workspace was the project's own folder. It can be
// repeated.
func (h History) EndStrategy(ctx context.Context, name string, wasProject bool) error {
	t, err := New(Options{History: h}, Settings{}).beginMaybeEmpty(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	if !describesWorkspace(&t.head) {
		return nil
	}
	last := t.nextCheckpoint(checkpoint.Automatic, comparison{})
	last.Label, last.Conversation = labelSwitch, []checkpoint.Message{{Role: roleWorkspace, Content: kindOther}}
	if wasProject {
		last.Conversation[0].Content = kindProject
	}
	return t.append(ctx, last, Cause{Summary: "the last state under the strategy " + name})
}

// earlierKind returns the kind of workspace that a state was taken of, or "" if the strategy has not changed since.
func (h History) earlierKind(ctx context.Context, s state) (string, error) {
	if s.id == "" {
		return "", nil
	}
	found, err := h.Find(ctx, s.id)
	if err != nil {
		return "", err
	}
	latest, err := h.Store.Labelled(ctx, found.History, labelSwitch)
	if err != nil || latest == nil || latest.CreatedAt.Before(found.CreatedAt) {
		return "", err
	}
	all, err := h.Store.List(ctx, found.History)
	i := slices.IndexFunc(all, func(c checkpoint.Checkpoint) bool { return !c.CreatedAt.Before(found.CreatedAt) && endedKind(&c) != "" })
	if i < 0 {
		return "", err
	}
	return endedKind(&all[i]), nil
}

// forCopy prepares a state for a restore or fork into a private copy. A state that was taken of the project itself
// becomes its own base. Otherwise its changes would count as work, and an apply would bring back what the user has
// since undone.
func (h History) forCopy(ctx context.Context, s state) (state, error) {
	kind, err := h.earlierKind(ctx, s)
	if kind == kindProject {
		s.base, s.id = s.root, ""
	}
	s.named = s.named && kind == "" // The view that a custom strategy saved is gone.
	return s, err
}

// restorable prepares a state for a restore into this workspace. It refuses to restore a state from an earlier strategy
// into a folder of the host: a restore does not merge, so it would take back all that the user has done since.
func (w *Workspace) restorable(ctx context.Context, s state) (state, error) {
	if !w.inPlace {
		return w.forCopy(ctx, s)
	}
	kind, err := w.earlierKind(ctx, s)
	if err != nil || kind == "" || kind == kindProject && w.isolation.isProject() {
		return s, err
	}
	return s, errs.Conflict.Errorf("the checkpoint %s is from before workspace.strategy changed, and restoring it here would take back the project's newer changes; "+
		"read and diff show its files, and it can be restored and applied under the strategy copy_on_write", s.id)
}

// CheckRestore gives the error of a restore whose checkpoint is unknown, or does not suit this workspace.
func (w *Workspace) CheckRestore(ctx context.Context, name string) error {
	if name == NamePrevious {
		return nil // What it stands for depends on a scan.
	}
	found, err := w.resolve(ctx, name)
	if err == nil {
		_, err = w.restorable(ctx, found)
	}
	return err
}
