package workspace

import (
	"context"
	"slices"

	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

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
