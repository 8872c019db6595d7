package workspace

import (
	"context"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/guest/wire"
)

// An outline is a scan whose files are not fetched.
type outline struct{ scan }

func (outline) Files(context.Context, []string, folder.Visitor) error { return nil }

// unsaved lists the changes since the last checkpoint, and stores nothing. Its batch must never be
// committed, since the trees in it lack their files.
func (w *Workspace) unsaved(ctx context.Context) (Outcome, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.end()
	scanned, err := wire.Scan(ctx, w.session, wire.ScanRequest{Rules: t.rules, After: t.head.ID, Outline: true, DeletedCaches: true})
	if err != nil {
		return Outcome{}, withWayOut(err, t.head.ID)
	}
	defer scanned.Close()
	present, _, err := ingest(ctx, t.batch, outline{scanned}, scanned.Root, t.head.Root, t.rules)
	if err != nil {
		return Outcome{}, err
	}
	changes, err := t.compareUnder(ctx, t.head.Root, present, t.head.Root)
	outcome := changes.outcome("")
	outcome.Notices = cacheNotices(scanned)
	return outcome, err
}
