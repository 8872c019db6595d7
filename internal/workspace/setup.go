package workspace

import (
	"context"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// TakeBackSetup deals with what a failed set-up wrote after the checkpoint since, and returns the new head. It saves
// those files in a checkpoint. With revert it then takes them back, and returns that checkpoint as saved. A restore of
// previous passes over both steps.
//
// If other calls have taken checkpoints meanwhile, their changes cannot be told from the set-up's, so it does nothing.
func (w *Workspace) TakeBackSetup(ctx context.Context, since string, revert bool) (head, saved string, _ error) {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return since, "", err
	}
	defer t.release()
	before := t.head
	changes, err := t.compare(ctx, before.Root, t.present)
	if err != nil || before.ID != since || !changes.any {
		return since, "", err
	}
	if err := t.append(ctx, t.nextCheckpoint(checkpoint.Automatic, comparison{}), Cause{Summary: "an unfinished set-up"}); err != nil {
		return since, "", err
	}
	if !revert || t.inPlace {
		return t.head.ID, "", nil
	}
	saved = t.head.ID
	err = t.repairBeforeReplacing(ctx, before.Root)
	if err == nil {
		err = t.edit(ctx, before.Root, wire.EditFolderRequest{Journal: wire.Journal{Head: saved, From: t.present, To: before.Root}, Careful: true})
	}
	if err == nil {
		_, err = t.scanOnce(ctx, false)
	}
	if err == nil {
		err = t.append(ctx, t.nextCheckpoint(checkpoint.Automatic, comparison{}), Cause{Summary: "back to before the set-up"})
	}
	if err != nil {
		_ = t.scan(ctx, true) // This undoes the edit. If it fails, the next scan does.
		return saved, "", err
	}
	return t.head.ID, saved, nil
}
