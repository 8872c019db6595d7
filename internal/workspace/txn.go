package workspace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxSummary = 200     // characters
	maxCall    = 8 << 10 // bytes

	// fetchTries is how often a workspace is scanned while files change before they are fetched. After
	// the first time, the guest keeps copies of those that change.
	fetchTries = 4
	// maxChanging is how many of them it is told of.
	maxChanging = 2000
)

// A txn is one operation's hold on the history: its lease, and a batch for what it stores.
type txn struct {
	*Workspace
	rules  folder.Rules
	writer checkpoint.Lease
	batch  checkpoint.Batch
	head   checkpoint.Checkpoint

	present   tree.Hash // as of the last scan; all of it is in the batch or the store
	scanned   wire.ScanResult
	sawHidden bool     // only a full scan lists the hidden paths
	unseen    []string // paths that a state had, and that scans now leave out
	changing  []string // files of present that may be torn, since they never held still
}

// lease waits for the history. An empty history has a head with no id and no files.
func (w *Workspace) lease(ctx context.Context) (*txn, error) {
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
		t.end()
		return nil, err
	}
	if head != nil {
		t.head = *head
	}
	t.present = t.head.Root
	return t, nil
}

func (w *Workspace) begin(ctx context.Context) (*txn, error) {
	t, err := w.lease(ctx)
	if err == nil && t.head.ID == "" {
		t.end()
		return nil, errs.NotFound.Errorf("the sandbox %q was removed meanwhile; call again, or create it", w.Name)
	}
	return t, err
}

func (w *Workspace) beginScanned(ctx context.Context) (*txn, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return nil, err
	}
	if err := t.scan(ctx, true); err != nil {
		t.end()
		return nil, err
	}
	return t, nil
}

func (t *txn) end() {
	_ = t.batch.Close() // What it drops is garbage.
	t.writer.Release()
}

// interrupted reports whether the workspace needs recovery before its files count.
func interrupted(scanned *wire.Scanned, head *checkpoint.Checkpoint) bool {
	return scanned.Doubt != nil || scanned.Journal != nil && scanned.Journal.Head == head.ID
}

// scan brings present up to date, after recovering from a power cut, or undoing an edit that was never recorded.
func (t *txn) scan(ctx context.Context, full bool) error {
	pending, err := t.look(ctx, full)
	if err == nil && t.scanned.Doubt != nil {
		pending, err = t.resolveDoubt(ctx)
	}
	if err != nil || !pending {
		return err
	}
	journal := t.scanned.Journal
	target := t.present
	// The journal comes from the guest, so it may name anything.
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
	_, err = t.look(ctx, full)
	return err
}

// rescan scans everything, and compares that with the head.
func (t *txn) rescan(ctx context.Context) (comparison, error) {
	if err := t.scan(ctx, true); err != nil {
		return comparison{}, err
	}
	return t.compare(ctx, t.head.Root, t.present)
}

// look scans, and reports whether the workspace needs recovery.
func (t *txn) look(ctx context.Context, full bool) (bool, error) {
	scanned, err := wire.Scan(ctx, t.session, wire.ScanRequest{Rules: t.rules, Full: full})
	if err != nil {
		return false, withWayOut(err, t.head.ID)
	}
	defer scanned.Close()
	return interrupted(scanned, &t.head), t.take(ctx, scanned, full)
}

// withWayOut adds to a scan's error about a limit what an agent can do, since the configuration is not its to change.
func withWayOut(err error, head string) error {
	if errs.ClassOf(err) != errs.LimitExceeded || head == "" {
		return err
	}
	return fmt.Errorf("%w. Only the user can change that setting. Or delete what was added there with exec (those paths start at the "+
		"workspace's root), and diff and apply work again; or restore %s, the last checkpoint from before", err, head)
}

func (t *txn) take(ctx context.Context, scanned *wire.Scanned, full bool) (err error) {
	before, hidden := t.present, t.scanned.Hidden
	for try := 1; ; try++ {
		t.present, t.changing, err = ingest(ctx, t.batch, scanned, scanned.Root, t.present, t.rules)
		if err != nil {
			return err
		}
		if len(t.changing) == 0 || try == fetchTries {
			break
		}
		// What was fetched is a mix of two moments.
		scanned, err = wire.Scan(ctx, t.session, wire.ScanRequest{Rules: t.rules, Full: full, Changing: t.changing[:min(len(t.changing), maxChanging)]})
		if err != nil {
			return withWayOut(err, t.head.ID)
		}
		defer scanned.Close()
	}
	t.scanned, t.sawHidden = scanned.ScanResult, t.sawHidden || full
	if !full {
		t.scanned.Hidden = hidden
	}
	return t.noteUnseen(ctx, before)
}

// save records the present state if it differs from the head in more than times.
func (t *txn) save(ctx context.Context, reason checkpoint.Reason, cause Cause) (Outcome, error) {
	changes, err := t.compare(ctx, t.head.Root, t.present)
	if err == nil && changes.folderGone && !t.sawHidden {
		t.present = t.head.Root // It may have become a cache, which the step from the head would show.
		changes, err = t.rescan(ctx)
	}
	if err != nil {
		return Outcome{}, err
	}
	if !changes.any {
		t.level.Store(&headAndState{t.head.ID, t.scanned.Root})
		return Outcome{Head: t.head.ID}, nil
	}
	next := t.next(reason, changes)
	if reason == checkpoint.Setup {
		next.Label = string(reason)
	}
	if err := t.append(ctx, next, cause); err != nil {
		return Outcome{}, err
	}
	return t.outcome(changes), nil
}

// outcome describes the head, which holds the present state.
func (t *txn) outcome(changes comparison) Outcome {
	outcome := changes.outcome(t.head.ID)
	if len(t.changing) > 0 {
		outcome.Notices = []string{fmt.Sprintf("These files kept changing while they were saved, so the checkpoint may hold them torn: %s.", some(t.changing))}
	}
	return outcome
}

// saveWithTimes records the present state if it differs from the head in more than git's own times. Either way it is stored.
func (t *txn) saveWithTimes(ctx context.Context, changes comparison, cause Cause) error {
	if t.present == t.head.Root {
		return nil
	}
	if !changes.any && !changes.times {
		return t.batch.Commit(ctx)
	}
	return t.append(ctx, t.next(checkpoint.Automatic, changes), cause)
}

// unrecorded is the cause of changes that no call reported, such as those of a background process.
var unrecorded = Cause{Summary: "changes since the last call", Action: Watches}

// next returns a checkpoint of the present state that is otherwise like the head.
func (t *txn) next(reason checkpoint.Reason, changes comparison) checkpoint.Checkpoint {
	return checkpoint.Checkpoint{Reason: reason, Root: t.present, Base: t.head.Base, AutoPullPaused: t.head.AutoPullPaused, Minor: !changes.major}
}

// append completes c and makes it the head.
func (t *txn) append(ctx context.Context, c checkpoint.Checkpoint, cause Cause) error {
	if c.ID == "" {
		c.ID = checkpoint.NewID()
	}
	if err := t.noteBackground(ctx, &c, cause); err != nil {
		return err
	}
	c.History, c.Parent, c.Author, c.Applies = t.ID(), t.head.ID, cause.Author, t.head.Applies
	// The order of times stays that of the chain, though clocks differ between replicas.
	if c.CreatedAt = time.Now(); !c.CreatedAt.After(t.head.CreatedAt) {
		c.CreatedAt = t.head.CreatedAt.Add(time.Microsecond)
	}
	if cause.Summary != "" {
		c.Summary = text.Shorten(cause.Summary, maxSummary)
	}
	if cause.Call != "" {
		c.Conversation = append(c.Conversation, checkpoint.Message{Role: RoleCall, Content: text.Head(cause.Call, maxCall)})
	}
	var err error
	if c.Base, err = t.withoutUnseen(ctx, c.Base, c.Root); err != nil {
		return err
	}
	if err := t.Store.Append(ctx, c, t.head.ID, t.writer, t.batch); err != nil {
		return err
	}
	t.head = c
	return nil
}

// ignored returns the ignore rules of some states together.
func (t *txn) ignored(ctx context.Context, roots ...tree.Hash) ignore.Sides {
	sides := make(ignore.Sides, len(roots))
	for i, root := range roots {
		sides[i] = ignore.NewRepo(ignore.Stored(ctx, t.batch, root), *t.ignore.Load())
	}
	return sides
}
