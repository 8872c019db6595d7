package workspace

import (
	"context"
	"errors"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	maxSummary = 200     // characters
	maxCall    = 8 << 10 // bytes

	// fetchTries is how often a workspace is scanned when files keep changing between the scan and their transfer. From
	// the second scan on, the guest keeps copies of those files.
	fetchTries = 4
	// maxChanging is how many such files the guest is told about.
	maxChanging = 2000
)

// A txn is one operation on a workspace. It holds the history's lease, so no other operation writes there, and a batch
// for the objects that it stores. It is not atomic: each append is durable by itself.
type txn struct {
	*Workspace
	rules  folder.Rules
	writer checkpoint.Lease
	batch  checkpoint.Batch
	head   checkpoint.Checkpoint

	present       tree.Hash // the workspace's files at the last scan, all of which are in the batch or the store
	scanned       wire.ScanResult
	knowsHidden   bool     // a scan has listed scanned.Hidden
	newlyExcluded []string // paths that an earlier state had, and that scans now leave out
	changing      []string // files that changed during every try to fetch them, and so may be inconsistent

	optional   bool  // it is an automatic checkpoint, which nothing depends on
	unadmitted int64 // see [txn.aboutToFetch]
}

// beginMaybeEmpty waits for the history's lease. If the history is empty, the txn's head has no id and no files.
func (w *Workspace) beginMaybeEmpty(ctx context.Context) (*txn, error) {
	writer, err := w.Store.AwaitWriter(ctx, w.ID())
	if err != nil {
		return nil, err
	}
	t := &txn{Workspace: w, rules: w.settings.Load().Rules, writer: writer, head: checkpoint.Checkpoint{Root: tree.Empty, Base: tree.Empty}}
	if t.batch, err = w.Store.Begin(ctx); err != nil {
		writer.Release()
		return nil, err
	}
	head, err := w.Store.Head(ctx, w.ID())
	if err != nil {
		t.release()
		return nil, err
	}
	if head != nil {
		t.head = *head
	}
	t.present = t.head.Root
	return t, nil
}

// begin starts a txn on a history that has a head. The caller must release it.
func (w *Workspace) begin(ctx context.Context) (*txn, error) {
	t, err := w.beginMaybeEmpty(ctx)
	if err == nil && t.head.ID == "" {
		t.release()
		return nil, errs.NotFound.Errorf("the sandbox %q was destroyed meanwhile; call again, or create it", w.Name)
	}
	return t, err
}

// beginScanned is begin, followed by a full scan.
func (w *Workspace) beginScanned(ctx context.Context) (*txn, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return nil, err
	}
	if err := t.scan(ctx, folder.Full); err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

func (t *txn) release() {
	_ = t.batch.Close() // Nothing refers to the objects that were not committed.
	t.writer.Release()
}

// needsRecovery reports whether a scan found signs of a power cut, or of an edit that was never recorded in a
// checkpoint.
func needsRecovery(scanned *wire.Scanned, head *checkpoint.Checkpoint) bool {
	return scanned.Doubt != nil || scanned.Journal != nil && scanned.Journal.Head == head.ID
}

// scan brings t.present up to date. First it recovers from a power cut, and undoes an edit that was interrupted.
func (t *txn) scan(ctx context.Context, depth folder.Depth) error {
	pending, err := t.scanOnce(ctx, depth)
	if err == nil && t.scanned.Doubt != nil {
		pending, err = t.recoverFromPowerCut(ctx)
	}
	if err != nil || !pending {
		return err
	}
	journal := t.scanned.Journal
	target := t.present
	// The journal comes from the guest, so the trees that it names may not exist.
	from, errFrom := t.batch.HasTree(ctx, journal.From)
	to, errTo := t.batch.HasTree(ctx, journal.To)
	if err := errors.Join(errFrom, errTo); err != nil {
		return err
	}
	if (from || journal.From == tree.Empty) && (to || journal.To == tree.Empty) {
		if target, err = revert(ctx, t.batch, journal.From, journal.To, t.present); err != nil {
			return err
		}
	}
	if err := t.edit(ctx, target, wire.EditFolderRequest{Careful: true}); err != nil {
		return err
	}
	_, err = t.scanOnce(ctx, depth)
	return err
}

// exact returns the depth of a scan that misses nothing.
func (t *txn) exact() folder.Depth {
	if t.inPlace {
		return folder.Full // The guest cannot see what the host's processes hold.
	}
	return folder.Events
}

// rescan runs a scan that misses nothing, and returns how the workspace differs from the head.
func (t *txn) rescan(ctx context.Context) (comparison, error) {
	if err := t.scan(ctx, t.exact()); err != nil {
		return comparison{}, err
	}
	return t.compare(ctx, t.head.Root, t.present)
}

// scanOnce scans and stores the workspace without any recovery, and reports whether it needs one.
func (t *txn) scanOnce(ctx context.Context, depth folder.Depth) (bool, error) {
	request := wire.ScanRequest{Rules: t.rules, Depth: depth, Hidden: true, SendChanged: t.session.Remote()}
	scanned, err := wire.Scan(ctx, t.session, request)
	if err != nil {
		return false, withLimitRemedy(err, t.head.ID)
	}
	defer scanned.Close()
	return needsRecovery(scanned, &t.head), t.storeScan(ctx, scanned, request)
}

// withLimitRemedy makes a [LimitError] of an error about a size limit.
func withLimitRemedy(err error, head string) error {
	if errs.ClassOf(err) != errs.LimitExceeded || head == "" {
		return err
	}
	return &LimitError{head, err}
}

// storeScan fetches what the store lacks of a scan, and makes that the present state.
func (t *txn) storeScan(ctx context.Context, scanned *wire.Scanned, request wire.ScanRequest) (err error) {
	before, hidden := t.present, t.scanned.Hidden
	for try := 1; ; try++ {
		t.present, t.changing, err = ingest(ctx, t.batch, scanned, scanned.Root, t.present, t.rules, t.aboutToFetch)
		if err != nil {
			return err
		}
		if len(t.changing) == 0 || try == fetchTries {
			break
		}
		// Some files changed after the scan, so what was fetched mixes two moments. Scan again.
		request.Changing = t.changing[:min(len(t.changing), maxChanging)]
		scanned, err = wire.Scan(ctx, t.session, request)
		if err != nil {
			return withLimitRemedy(err, t.head.ID)
		}
		defer scanned.Close()
	}
	t.guestAhead.Store(int64(scanned.GuestAhead))
	t.scanned, t.knowsHidden = scanned.ScanResult, t.knowsHidden || request.Hidden
	if !request.Hidden {
		t.scanned.Hidden = hidden
	}
	return t.noteNewlyExcluded(ctx, before)
}

// nextCheckpoint returns a checkpoint of the present state that keeps the head's base.
func (t *txn) nextCheckpoint(reason checkpoint.Reason, changes comparison) checkpoint.Checkpoint {
	return checkpoint.Checkpoint{Reason: reason, Root: t.present, Base: t.head.Base, AutoPullPaused: t.head.AutoPullPaused, Minor: !changes.major}
}

// append fills in the remaining fields of c, stores it together with the batch, and makes it the head.
func (t *txn) append(ctx context.Context, c checkpoint.Checkpoint, cause Cause) error {
	if c.ID == "" {
		c.ID = checkpoint.NewID()
	}
	if err := t.noteBackground(ctx, &c, cause); err != nil {
		return err
	}
	c.History, c.Parent, c.Author, c.Applies = t.ID(), t.head.ID, cause.Author, t.head.Applies
	c.CreatedAt, c.Edited = timeAfter(t.head), cause.Edited
	if cause.Summary != "" {
		c.Summary = text.Shorten(cause.Summary, maxSummary)
	}
	if cause.Call != "" {
		c.Conversation = append(c.Conversation, checkpoint.Message{Role: RoleCall, Content: text.Head(cause.Call, maxCall)})
	}
	var err error
	if c.Base, err = t.withoutExcluded(ctx, c.Base, c.Root); err != nil {
		return err
	}
	batch, err := storeLazy(ctx, t.batch, c.Root, c.Base)
	if err != nil {
		return err
	}
	if err := t.Store.Append(ctx, c, t.head.ID, t.writer, batch); err != nil {
		return err
	}
	t.head = c
	t.lastHead.Store(new(c.ID))
	return nil
}

// timeAfter returns the time for a new checkpoint. It is later than the parent's, even if the clocks of two replicas differ.
func timeAfter(parent checkpoint.Checkpoint) time.Time {
	if now := time.Now(); now.After(parent.CreatedAt) {
		return now
	}
	return parent.CreatedAt.Add(time.Microsecond)
}

// ignored returns the ignore rules of several states, to be asked together.
func (t *txn) ignored(ctx context.Context, roots ...tree.Hash) ignore.Sides {
	sides := make(ignore.Sides, len(roots))
	for i, root := range roots {
		sides[i] = ignore.NewRepo(ignore.Stored(ctx, t.batch, root), *t.ignore.Load())
	}
	return sides
}

// trees returns a writer for many small reads and edits of the transaction's states.
func (t *txn) trees(ctx context.Context) *treeedit.Writer { return treeedit.NewWriter(ctx, t.batch) }
