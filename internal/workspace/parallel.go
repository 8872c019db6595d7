package workspace

import (
	"context"
	"io/fs"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
)

// RecordCommand is [Workspace.Record] after a command that a call waited for. Beside is asked after the scan, and
// reports whether anything else may have written to the workspace since the call before.
//
// A checkpoint takes all changes, whoever made them. So if the command did not run alone, the outcome does not list
// that checkpoint's changes, but those since the command began, and is marked as shared.
func (w *Workspace) RecordCommand(ctx context.Context, cause Cause, beside func() bool) (Outcome, error) {
	outcome, err := w.Record(ctx, cause)
	if err != nil || !outcome.overtaken && (outcome.Count == 0 || !beside()) {
		return outcome, err
	}
	// If the changes cannot be narrowed down, it is still true that they are shared.
	if outcome.Head != "" {
		if since, err := w.changesSince(ctx, cause, outcome); err == nil {
			since.Notices, since.EnvFiles = outcome.Notices, outcome.EnvFiles
			if since.Count == 0 {
				since.Checkpoint = outcome.Checkpoint
			}
			outcome = since
		}
	}
	outcome.Shared = outcome.Count > 0
	return outcome, nil
}

// precedes reports whether a checkpoint was taken after the call began. One from the future was timed by another clock.
func (c Cause) precedes(saved *checkpoint.Checkpoint) bool {
	return !c.Began.IsZero() && saved.CreatedAt.After(c.Began) && saved.CreatedAt.Before(time.Now())
}

// changesSince lists the changes from the start of a call to the head of its outcome. It only reads, and holds up no call.
func (w *Workspace) changesSince(ctx context.Context, cause Cause, recorded Outcome) (Outcome, error) {
	id, known := recorded.Head, recorded.known
	find := func(id string) (*checkpoint.Checkpoint, error) {
		if i := slices.IndexFunc(known, func(c checkpoint.Checkpoint) bool { return c.ID == id }); i >= 0 {
			return &known[i], nil
		}
		return w.Find(ctx, id)
	}
	to, err := find(id)
	from := to
	for err == nil && from.Parent != "" && (from == to || cause.precedes(from)) {
		from, err = find(from.Parent)
	}
	if err != nil {
		return Outcome{}, err
	}
	writes := w.newWriteTimes(cause, *from)
	// The call started from that checkpoint, together with what was written between the two.
	var earlier []string
	var entries []tree.Entry
	err = tree.Diff(ctx, w.Store, from.Root, to.Root, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		writes.visit(d)
		if d.Old.Kind != tree.Dir && d.New.Kind != tree.Dir && isChange(d) && writes.beforeCall(d) {
			earlier, entries = append(earlier, d.Path), append(entries, d.New)
		}
		return nil
	})
	if err != nil || len(earlier) == 0 && recorded.Checkpoint == id && from.ID == to.Parent {
		return recorded, err
	}
	batch, err := w.Store.Begin(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer batch.Close() // Nothing refers to the objects that were not committed.
	t := &txn{Workspace: w, rules: w.settings.Load().Rules, batch: batch, head: *to}
	start := t.trees(ctx).EditState(from.Root)
	for i, path := range earlier {
		start.Set(path, entries[i])
	}
	root, err := start.Finish()
	if err != nil {
		return Outcome{}, err
	}
	changes, err := t.compare(ctx, root, to.Root)
	outcome, sides := changes.outcome(id), t.ignored(ctx, to.Root)
	outcome.Earlier = slices.DeleteFunc(earlier, func(path string) bool { return sides.Ignored(path, false) })
	return outcome, err
}

// onGuestClock gives a moment as the guest's clock, and so a file's time, has it. Each scan compares the two clocks.
func (w *Workspace) onGuestClock(moment time.Time) int64 {
	return moment.UnixNano() + w.guestAhead.Load()
}

// writeTimes tells from the times of files which changes were made between a checkpoint and the start of a call.
type writeTimes struct {
	call         string
	saved, began int64 // on the guest's clock; began is zero if it is not known
	folders      map[string]tree.Entry
}

func (w *Workspace) newWriteTimes(cause Cause, saved checkpoint.Checkpoint) writeTimes {
	times := writeTimes{call: cause.Call, saved: w.onGuestClock(saved.CreatedAt) - int64(saveTime), folders: map[string]tree.Entry{}}
	if !cause.Began.IsZero() {
		times.began = w.onGuestClock(cause.Began) - int64(clockTick)
	}
	return times
}

// visit must see each delta of a walk, to learn the times of the folders.
func (w writeTimes) visit(d tree.Delta) {
	if d.New.Kind == tree.Dir {
		w.folders[d.Path] = d.New
	}
}

// beforeCall reports whether a change was made before the call began. In doubt it was not.
func (w writeTimes) beforeCall(d tree.Delta) bool {
	// A time from before the checkpoint proves nothing, since a command can move or unpack a file with its old time.
	between := func(e tree.Entry) bool { return w.saved < e.MTime && e.MTime < w.began }
	// A folder's time shows when a file in it was created or deleted. No tree holds the time of the root.
	switch dir, name := tree.Split(d.Path); {
	case !d.New.Exists():
		return between(w.folders[dir])
	case strings.Contains(w.call, name):
		return false // The call names the file, and may have moved it here with an older time.
	case d.Old.Exists():
		return d.Old.Mode == d.New.Mode && d.New.MTime > d.Old.MTime && between(d.New)
	default:
		return between(d.New) && (dir == "" || between(w.folders[dir]))
	}
}
