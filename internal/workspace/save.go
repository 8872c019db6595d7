package workspace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"mime"
	"path"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"
	"unicode/utf8"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// MaxListed is how many changes an [Outcome] lists.
const MaxListed = 50

// A Cause says who changed the workspace, and how. It is stored, so the caller must mask secrets in it.
type Cause struct {
	Author  string   // an id of the client, or "" for the user
	Summary string   // a short line for the history, such as "exec: make test"
	Call    string   // the tool call in full
	Edited  []string // the files that the call itself wrote, if it is a write, an edit or a patch

	// Action and Began are used to tell the call's own changes from those of background processes.
	Action Action
	Began  time.Time // when its work began, if that is known

	// Scan, if not nil, is the scan that followed the call's work. [Workspace.Record] uses it up.
	Scan *EarlyScan
}

// An EarlyScan is the scan for a [Workspace.Record], which the guest begins as soon as a call's work is done. Send its
// Request in [wire.Steps], and set Next to what comes back.
type EarlyScan struct {
	Request wire.ScanRequest
	Next    *wire.NextScan

	head string // at some time before the scan
}

// PlanScan returns nil if a Record would have no use for an early scan.
func (w *Workspace) PlanScan() *EarlyScan {
	head := w.lastHead.Load()
	if head == nil || w.settings.Load().Manual {
		return nil
	}
	return &EarlyScan{Request: w.recordScanRequest(), head: *head}
}

// Close gives up a scan that was begun. It can be repeated, and s may be nil.
func (s *EarlyScan) Close() {
	if s != nil {
		s.Next.Close()
	}
}

func (w *Workspace) recordScanRequest() wire.ScanRequest {
	return wire.ScanRequest{Rules: w.settings.Load().Rules, DeletedCaches: true, SendChanged: true, EnvFiles: w.envQuery()}
}

func (w *Workspace) envQuery() *envfile.Query { return &envfile.Query{Global: w.ignore.Load().Global} }

// scanAfter returns a scan that is no older than head. Early may be nil.
func (w *Workspace) scanAfter(ctx context.Context, head *checkpoint.Checkpoint, early *EarlyScan) (*wire.Scanned, error) {
	if early == nil {
		return wire.Scan(ctx, w.session, w.recordScanRequest())
	}
	first, err := early.Next.Await(ctx)
	if err != nil || early.head == head.ID || first.Root == head.Root {
		return first, err
	}
	// Another call has taken a checkpoint since, which may be of a later state.
	first.Close()
	second, err := wire.Scan(ctx, w.session, w.recordScanRequest())
	if err == nil {
		second.DeletedCaches = append(first.DeletedCaches, second.DeletedCaches...)
	}
	return second, err
}

// An Outcome is what a call did to the workspace.
type Outcome struct {
	Checkpoint string          // the id of the new checkpoint, or "" if there was nothing to record
	Head       string          // the newest checkpoint; "" if checkpoints are not automatic
	Changed    []tree.Change   // at most MaxListed, ignored files last, without .git
	Count      int             // of all changes
	Notices    []string        // lines for the call's result
	Ignored    []IgnoredFolder // those that hold some of the changes

	// EnvFiles is the [envfile.Sum] of the ignored .env files as [Workspace.Record] scanned them. It is zero if unknown.
	EnvFiles tree.Hash

	// [Workspace.RecordCommand] alone sets these.
	Shared  bool     // something else ran meanwhile, and may have made any of the changes
	Earlier []string // the files, apart from ignored ones, that other commands changed before this one began

	overtaken bool // another call took a checkpoint after this one began

	known []checkpoint.Checkpoint // those that need not be read again
}

// unrecorded is the cause of changes that no call reported, such as those of a background process.
var unrecorded = Cause{Summary: "changes since the last call", Action: Watches}

type headAndState struct {
	head  string
	state tree.Hash
}

// Record takes an automatic checkpoint if the workspace changed. It runs after every call that may write. A workspace
// that is over a size limit gives errs.LimitExceeded, and can still be used.
func (w *Workspace) Record(ctx context.Context, cause Cause) (outcome Outcome, _ error) {
	defer cause.Scan.Close()
	if w.settings.Load().Manual {
		return w.listUnsaved(ctx)
	}
	// Most calls change nothing, and need no lease.
	t, head, err := w.beginIfStirred(ctx, cause.Scan)
	if err != nil {
		return Outcome{}, err
	}
	if t != nil {
		defer t.release()
	}
	scanned, err := w.scanAfter(ctx, head, cause.Scan)
	if err != nil {
		return Outcome{}, withLimitRemedy(err, head.ID)
	}
	defer scanned.Close()
	w.guestAhead.Store(int64(scanned.GuestAhead))
	// The guest reports a deleted cache only once, so the notice must go with whatever this returns.
	defer func() {
		outcome.Notices, outcome.overtaken = append(outcome.Notices, cacheNotices(scanned)...), cause.precedes(head)
	}()
	timesOnly := w.timesOnly.Load()
	pending := needsRecovery(scanned, head)
	if !pending && (scanned.Root == head.Root || timesOnly != nil && *timesOnly == headAndState{head.ID, scanned.Root}) {
		return Outcome{Head: head.ID, EnvFiles: scanned.EnvFiles}, nil
	}

	if t == nil {
		if t, err = w.begin(ctx); err != nil {
			return Outcome{}, err
		}
		defer t.release()
	}
	t.optional = true
	if pending || t.head.ID != head.ID {
		head = new(t.head) // That checkpoint may hold this call's changes.
		err = t.scan(ctx, folder.Events)
	} else {
		err = t.storeScan(ctx, scanned, wire.ScanRequest{Rules: t.rules})
	}
	if err != nil {
		return Outcome{}, err
	}
	before := t.head
	if outcome, err = t.save(ctx, checkpoint.Automatic, cause); err != nil {
		return Outcome{}, err
	}
	// After a second scan this is zero, since only the first was asked for it.
	outcome.EnvFiles, outcome.known = t.scanned.EnvFiles, []checkpoint.Checkpoint{before, t.head}
	return outcome, nil
}

// beginIfStirred returns the head. If the guest expects a change, it also begins a txn, while the guest still scans. A
// remote scan can send more than its stream holds, and so must not be kept waiting.
func (w *Workspace) beginIfStirred(ctx context.Context, scan *EarlyScan) (*txn, *checkpoint.Checkpoint, error) {
	if scan != nil && scan.Next.Stirred && !w.session.Remote() {
		if t, err := w.begin(ctx); err == nil { // A call that changed nothing after all must not fail for this.
			return t, new(t.head), nil
		}
	}
	head, err := w.head(ctx)
	return nil, head, err
}

// listUnsaved lists the changes since the last checkpoint, and stores nothing. Its batch must never be committed, since
// the trees in it lack their files.
func (w *Workspace) listUnsaved(ctx context.Context) (Outcome, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.release()
	scanned, err := wire.Scan(ctx, w.session, wire.ScanRequest{Rules: t.rules, After: t.head.ID, Outline: true, DeletedCaches: true, EnvFiles: w.envQuery()})
	if err != nil {
		return Outcome{}, withLimitRemedy(err, t.head.ID)
	}
	defer scanned.Close()
	present, _, err := ingest(ctx, t.batch, listingOnly{scanned}, scanned.Root, t.head.Root, t.rules, nil)
	if err != nil {
		return Outcome{}, err
	}
	changes, err := t.compareUnder(ctx, t.head.Root, present, t.head.Root)
	outcome := changes.outcome("")
	outcome.Notices, outcome.EnvFiles = cacheNotices(scanned), scanned.EnvFiles
	return outcome, err
}

// A listingOnly is a scan that gives the folders' listings, but no file's content.
type listingOnly struct{ scan }

func (listingOnly) Files(context.Context, []string, folder.Visitor) error { return nil }

// Save takes a checkpoint if a full scan finds a change, whatever the settings say.
func (w *Workspace) Save(ctx context.Context, reason checkpoint.Reason, cause Cause) (Outcome, error) {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.release()
	return t.save(ctx, reason, cause)
}

// Capture takes a checkpoint of the changes that no call has reported, if there are any.
func (w *Workspace) Capture(ctx context.Context) (Outcome, error) {
	return w.Save(ctx, checkpoint.Automatic, unrecorded)
}

// SaveVerified takes the checkpoint that will be the only copy of the workspace, as before an eviction. It reads every
// file back from the store, and stores afresh any that is damaged. After an error, the workspace must be kept.
func (w *Workspace) SaveVerified(ctx context.Context, cause Cause) error {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	if _, err := t.save(ctx, checkpoint.Automatic, cause); err != nil {
		return err
	}
	if err := t.batch.Commit(ctx); err != nil {
		return err
	}
	checkFiles := func() error {
		return tree.Walk(ctx, t.Store, t.head.Root, func(_ string, e tree.Entry) error {
			if e.Kind != tree.File {
				return nil
			}
			return t.Store.CheckBlob(ctx, e.Hash)
		})
	}
	if checkFiles() == nil {
		return nil
	}
	if err := t.repairBeforeReplacing(ctx, tree.Empty); err != nil {
		return err
	}
	return checkFiles()
}

// save appends a checkpoint of the present state, unless that differs from the head in modification times alone.
func (t *txn) save(ctx context.Context, reason checkpoint.Reason, cause Cause) (Outcome, error) {
	changes, err := t.compare(ctx, t.head.Root, t.present)
	if err == nil && changes.folderGone && !t.knowsHidden {
		t.present = t.head.Root // The folder may have become a cache instead. Only the list of hidden paths can tell.
		if err = t.scan(ctx, folder.Events); err == nil {
			changes, err = t.compare(ctx, t.head.Root, t.present)
		}
	}
	if err != nil {
		return Outcome{}, err
	}
	if !changes.any {
		t.timesOnly.Store(&headAndState{t.head.ID, t.scanned.Root})
		return Outcome{Head: t.head.ID}, nil
	}
	if err := t.admitFetched(ctx); err != nil {
		return Outcome{}, err
	}
	next, before := t.nextCheckpoint(reason, changes), t.head.Root
	if reason == checkpoint.Setup {
		next.Label = string(reason)
	}
	if err := t.append(ctx, next, cause); err != nil {
		return Outcome{}, err
	}
	outcome := t.outcome(changes)
	// The checkpoint is stored, so a failure here costs only the notice.
	if added, _ := t.worktreesOutside(ctx, before); len(added) > 0 {
		outcome.Notices = append(outcome.Notices, fmt.Sprintf("A git worktree outside the workspace (%s) is in no diff or checkpoint, and its uncommitted work can be lost. "+
			"Commit there, since apply brings its branch, or use a fork of the sandbox in its place.", text.Visible(listPaths(added))))
	}
	return outcome, nil
}

// saveWithTimes is save for a caller that needs modification times recorded too. If only times inside .git changed, it
// takes no checkpoint, but still makes the present state durable.
func (t *txn) saveWithTimes(ctx context.Context, changes comparison, cause Cause) error {
	if t.present == t.head.Root {
		return nil
	}
	if err := t.admitFetched(ctx); err != nil {
		return err
	}
	if !changes.any && !changes.times {
		return t.batch.Commit(ctx)
	}
	return t.append(ctx, t.nextCheckpoint(checkpoint.Automatic, changes), cause)
}

// outcome describes the checkpoint that was just appended.
func (t *txn) outcome(changes comparison) Outcome {
	outcome := changes.outcome(t.head.ID)
	if len(t.changing) > 0 {
		outcome.Notices = []string{fmt.Sprintf("These files kept changing while they were saved, so the checkpoint may hold them torn: %s.", listPaths(t.changing))}
	}
	return outcome
}

// The roles of the messages in a checkpoint's conversation.
const (
	RoleCall = "tool"
	RoleNote = "note"
)

// Limits of a snapshot.
const (
	MaxLabel     = 200 // characters
	MaxNote      = 64 << 10
	MaxArtifacts = 32
	MaxArtifact  = 64 << 20
)

// A SnapshotRequest describes a named checkpoint. Every field may be empty.
type SnapshotRequest struct {
	Label     string
	Note      string
	Artifacts []wire.Path // files anywhere in the sandbox
}

func (r SnapshotRequest) check() error {
	switch {
	case IsReserved(r.Label):
		return errs.InvalidArgument.Errorf("the label %q has a meaning of its own; choose another", r.Label)
	case utf8.RuneCountInString(r.Label) > MaxLabel || text.Line(r.Label) != r.Label:
		return errs.InvalidArgument.Errorf("a label is one line of at most %d visible characters; put the rest in the note", MaxLabel)
	case len(r.Note) > MaxNote:
		return errs.LimitExceeded.Errorf("the note is longer than %s; write it to a file and attach that as an artifact", text.Size(MaxNote))
	case len(r.Artifacts) > MaxArtifacts:
		return errs.LimitExceeded.Errorf("a snapshot takes at most %d artifacts; pack them into an archive", MaxArtifacts)
	}
	return nil
}

// Snapshot scans the whole workspace and always adds a checkpoint.
func (w *Workspace) Snapshot(ctx context.Context, request SnapshotRequest, cause Cause) (checkpoint.Checkpoint, Outcome, error) {
	if err := request.check(); err != nil {
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	// No snapshot counts as small, since it is never pruned.
	admit := func() error { return w.admit.Check(ctx, SmallCheckpoint+1, false) }
	if err := admit(); err != nil {
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	defer t.release()
	if err := admit(); err != nil { // Others may have used the room while this one waited.
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	changes, err := t.compare(ctx, t.head.Root, t.present)
	next := t.nextCheckpoint(checkpoint.Named, changes)
	next.ID, next.Label = checkpoint.NewID(), request.Label
	if request.Note != "" {
		next.Conversation = []checkpoint.Message{{Role: RoleNote, Content: request.Note}}
	}
	for i := 0; i < len(request.Artifacts) && err == nil; i++ {
		artifact := checkpoint.Artifact{ID: strconv.Itoa(i + 1)}
		err = t.attach(ctx, &artifact, request.Artifacts[i])
		next.Artifacts = append(next.Artifacts, artifact)
	}
	if err == nil {
		err = t.isolation.snapshot(ctx, next.ID)
	}
	if err == nil {
		err = t.append(ctx, next, cause)
	}
	return t.head, t.outcome(changes), err
}

// attach stores a file of the sandbox as the content of an artifact.
func (t *txn) attach(ctx context.Context, artifact *checkpoint.Artifact, file wire.Path) error {
	content, info, err := wire.Open(ctx, t.session, wire.OpenRequest{Path: file})
	if err != nil {
		return err
	}
	defer content.Close()
	if info.Size > MaxArtifact {
		return errs.LimitExceeded.Errorf("the artifact %q is larger than %s; leave it in the workspace, which the checkpoint holds anyway", file.Name, text.Size(MaxArtifact))
	}
	hash, size, err := t.batch.PutBlob(ctx, io.LimitReader(content, MaxArtifact))
	artifact.Name, artifact.Size, artifact.BlobKey = file.Name, size, checkpoint.ArtifactKey(hash)
	artifact.MediaType = cmp.Or(mime.TypeByExtension(path.Ext(file.Name)), "application/octet-stream")
	return err
}

// A restore of previous takes back the last call's changes, so those must be told from what background processes wrote.
// A file does not say who wrote it, so noteBackground guesses from when it was written, and from what was running then.

// An Action is what a call does to the workspace.
type Action int

// The actions.
const (
	Writes  Action = iota // it writes files itself
	Runs                  // it runs a command
	Watches               // it changes nothing, so whatever it finds was written by something else
)

const (
	// maxBackground is how many paths a checkpoint names as written in the background.
	maxBackground = 100
	// clockTick is how far a file's time may lag behind the clock.
	clockTick = 10 * time.Millisecond
	// saveTime is how long may have passed between the head's scan and its creation time.
	saveTime = 2 * time.Second
)

// redirection finds the files to which a command line sends output.
var redirection = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:>|\btee\s+(?:-a\s+)?)\s*["']?([^\s"'<>&|;()]+)`)
})

// noteBackground records in c, a checkpoint of the present state, which files background processes wrote since the
// head. In doubt a change counts as the call's own: a restore of previous then takes back too little, rather than too
// much.
func (t *txn) noteBackground(ctx context.Context, c *checkpoint.Checkpoint, cause Cause) error {
	// Only a checkpoint that follows a single call can be split like this, so manual mode is left out.
	if c.Minor || c.Reason != checkpoint.Automatic && c.Reason != checkpoint.Named || t.session == nil || t.settings.Load().Manual {
		return nil
	}
	activity, saved := t.scanned.Activity, t.onGuestClock(t.head.CreatedAt)
	if activity.Background < max(saved, 1) || activity.Foreground > max(saved, 0) {
		return nil
	}
	var outputs []string
	for _, command := range activity.Commands[:min(len(activity.Commands), wire.MaxActiveCommands)] {
		for _, match := range redirection().FindAllStringSubmatch(command, -1) {
			outputs = append(outputs, path.Base(match[1]))
		}
	}
	own, writes := false, t.newWriteTimes(cause, t.head)
	err := tree.Diff(ctx, t.batch, t.head.Root, c.Root, func(d tree.Delta) error {
		writes.visit(d)
		if isStaging(d) || isTestCache(d.Path) {
			return fs.SkipDir
		}
		if !isChange(d) {
			return nil
		}
		background := cause.Action == Watches || c.Reason == checkpoint.Named || writes.beforeCall(d) ||
			cause.Action == Runs && d.New.Size > 0 && slices.Contains(outputs, path.Base(d.Path))
		own = own || !background
		if background && d.New.IsLeaf() && len(c.Background) < maxBackground {
			c.Background = append(c.Background, d.Path)
		}
		return nil
	})
	c.Minor, c.Shared = !own, own && cause.Action == Runs
	return err
}
