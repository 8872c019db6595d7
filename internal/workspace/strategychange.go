package workspace

import (
	"context"
	"slices"

	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// A change of strategy divides a history. The last checkpoint of each part has this label, and a message
// that says what kind of workspace the part describes. Both are part of the state format.
const (
	labelSwitch   = "strategy-changed"
	roleWorkspace = "workspace"

	kindProject = "project" // the user's folder itself
	kindOther   = "other"
)

// endedKind returns the kind of workspace whose history a checkpoint ends, and mostly "".
func endedKind(c *checkpoint.Checkpoint) string {
	// A fork's first checkpoint has the messages of the one that it came from.
	if c.Label != labelSwitch || c.Reason != checkpoint.Automatic || len(c.Conversation) == 0 || c.Conversation[0].Role != roleWorkspace {
		return ""
	}
	return c.Conversation[0].Content
}

// describesWorkspace reports whether a head describes the present workspace. If not, a new one starts from the source.
func describesWorkspace(head *checkpoint.Checkpoint) bool {
	return head != nil && head.ID != "" && endedKind(head) == ""
}

// EndStrategy keeps the history, and has the next workspace start from the source. wasProject says that the
// last one was the user's folder itself. It can be repeated.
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

// earlierKind returns the kind of workspace that a state was taken of, if the strategy has changed since.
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

// forCopy returns a state as a private copy should take it. What was done in the project itself is no
// work to apply: that would bring back what the user has since undone.
func (h History) forCopy(ctx context.Context, s state) (state, error) {
	kind, err := h.earlierKind(ctx, s)
	if kind == kindProject {
		s.base, s.id = s.root, ""
	}
	s.named = s.named && kind == "" // The view that a custom strategy saved is gone.
	return s, err
}

// restorable returns a state as this workspace should take it. A folder of the host's is not merged into, so an
// old copy put there would take back all that the user has done since.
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
