package guest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unicode"

	"sandbox-mcp/internal/files/delta"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/files"
	"sandbox-mcp/internal/guest/proc"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/watch"
)

// Entries of the state folder.
const (
	journalFile = "journal"
	spoolFolder = "spool" // what a scan read while the commands were paused
)

// A folderServer serves the methods that scan and change the workspace as a whole.
type folderServer struct {
	root, state string
	table       *proc.Table
	busy        func() bool // see [guest.busy]
	relays      func() map[int]bool
	scanned     func() // is called after each scan

	index   *folder.Index
	caches  *folder.Caches
	loaded  sync.Once
	editing sync.Mutex
	journal atomic.Pointer[wire.Journal]
	latest  atomic.Pointer[folder.Snapshot]
	doubt   doubt
	env     *envfile.Reader

	// quietAt is how many commands had started before the last scan, or -1 if any was still running.
	quietAt atomic.Int64

	late       atomic.Pointer[folder.LateRefresh]
	refreshing sync.Mutex
}

func newFolderServer(root, state string, table *proc.Table, busy func() bool, relays func() map[int]bool, scanned func()) *folderServer {
	f := &folderServer{root: root, state: state, table: table, busy: busy, relays: relays, scanned: scanned, index: folder.NewOwnIndex(root), doubt: doubt{root: root, state: state}}
	f.env = &envfile.Reader{Root: root, Open: func(path string) (io.ReadCloser, error) { return files.Open(root, path) }}
	table.Around = f.aroundCommand
	return f
}

func (f *folderServer) handle(mux *wire.Mux) {
	wire.FolderScan.Handle(mux, f.scan)
	wire.FolderEdit.Handle(mux, f.edit)
	wire.FolderRefreshGit.Handle(mux, f.refreshGit)
	wire.FolderTrust.Handle(mux, f.doubt.clear)
	wire.FolderPending.Handle(mux, func(context.Context, wire.None) (wire.Pending, error) {
		f.loaded.Do(f.load)
		// Wait for a running edit: its host may have died before it wrote its journal.
		f.editing.Lock()
		defer f.editing.Unlock()
		return wire.Pending{Journal: *cmp.Or(f.journal.Load(), &wire.Journal{}), InDoubt: f.doubt.isSet()}, nil
	})
	wire.FolderSetAside.Handle(mux, func(ctx context.Context, request wire.SetAsideRequest) (wire.SetAsideResult, error) {
		aside, moved, err := folder.SetAside(ctx, f.root, request.Rules, request.LeaveGit)
		return wire.SetAsideResult{Folder: aside, Paths: moved[:min(len(moved), wire.MaxHidden)], Count: len(moved)}, err
	})
	wire.EnvFiles.Handle(mux, func(_ context.Context, query envfile.Query) ([]envfile.File, error) { return f.envFilesNow(query), nil })
	wire.HandleSteps(mux, func(query envfile.Query) tree.Hash { return envfile.Sum(f.envFilesNow(query)) }, f.index.Stirred, f.scan)
}

// envFilesNow uses the last scan and does not wait for one that is running, which may take minutes.
func (f *folderServer) envFilesNow(query envfile.Query) []envfile.File {
	f.loaded.Do(f.load)
	return f.envFiles(cmp.Or(f.index.Last(), f.latest.Load()), query)
}

func (f *folderServer) envFiles(scan *folder.Snapshot, query envfile.Query) []envfile.File {
	threads.Disk.Enter()
	defer threads.Disk.Leave()
	return f.env.Read(scan, query)
}

// close saves the index for the next guest. Every handler must have returned, and every command ended.
func (f *folderServer) close() {
	f.index.Close()
	_ = f.index.Save(context.Background(), filepath.Join(f.state, folder.IndexFile)) // It is only a cache.
}

// load reads the state that an earlier guest left.
func (f *folderServer) load() {
	f.doubt.load()
	f.caches = folder.LoadCaches(f.root, f.state)
	_ = os.RemoveAll(filepath.Join(f.state, spoolFolder)) // What is left only takes room.
	f.index.Load(filepath.Join(f.state, folder.IndexFile))
	f.loadLateRefresh()
	var journal wire.Journal
	if data, err := os.ReadFile(filepath.Join(f.state, journalFile)); err == nil && json.Unmarshal(data, &journal) == nil {
		f.journal.Store(&journal)
	}
	_ = f.index.Sweep(context.Background()) // Scans skip what is left.
}

func (f *folderServer) scan(ctx context.Context, request wire.ScanRequest, stream *wire.Stream) error {
	f.loaded.Do(f.load)
	// If someone has deleted the sandbox's folder, a scan would record the missing files as the agent's deletions.
	if state, err := os.Stat(f.state); errors.Is(err, fs.ErrNotExist) || err == nil && state.Sys().(*syscall.Stat_t).Nlink == 0 {
		return errs.NotFound.Errorf("the sandbox's folder was deleted from the state folder; call again, which rebuilds it from its newest checkpoint")
	}
	spool := folder.NewSpool(filepath.Join(f.state, spoolFolder))
	defer spool.Close()
	snapshot, err := f.snapshot(ctx, request, spool)
	if err != nil {
		return err
	}
	listings := wire.MaxListings
	if request.SendChanged && wire.IsRemote(ctx) {
		listings = wire.MaxRemoteListings
	}
	result := wire.ScanResult{Root: snapshot.Root, Since: snapshot.Since, Held: snapshot.Held, Journal: f.journal.Load(), Listings: snapshot.Changed(listings)}
	result.Doubt = f.doubt.scanned(request, snapshot.Root)
	result.Activity = f.table.Report()
	if request.DeletedCaches {
		deleted := f.caches.TakeDeleted()
		result.DeletedCaches = deleted[:min(len(deleted), wire.MaxHidden)]
	}
	if request.Hidden {
		if result.Hidden, err = reportable(snapshot.Hidden()); err != nil {
			return err
		}
	}
	if request.EnvFiles != nil {
		result.EnvFiles = envfile.Sum(f.envFiles(snapshot, *request.EnvFiles))
	}
	if request.SendChanged {
		result.Sent = snapshot.ChangedFiles(wire.MaxSentFiles, wire.MaxSentBytes)
	}
	if err := stream.Send(result); err != nil {
		return err
	}
	return sendContent(ctx, stream, snapshot, result.Sent)
}

func (f *folderServer) snapshot(ctx context.Context, request wire.ScanRequest, spool *folder.Spool) (*folder.Snapshot, error) {
	f.quietAt.Store(int64(f.table.Started()))
	if f.busy() {
		f.quietAt.Store(-1)
	}
	defer f.scanned()
	snapshot, err := f.index.Scan(ctx, f.scanOptions(request, spool))
	if err == nil {
		f.latest.Store(cmp.Or(f.index.Last(), snapshot)) // The snapshot would keep the scan before it alive too.
		f.caches.Note(snapshot)
	}
	return snapshot, err
}

// sendContent sends the files that a scan's result announced, and then answers the host's fetches.
func sendContent(ctx context.Context, stream *wire.Stream, snapshot *folder.Snapshot, announced []string) error {
	items := wire.ItemWriter{Stream: stream}
	if len(announced) > 0 {
		// A file that has grown since the scan is cut short. The host finds its hash wrong either way, and scans again.
		room := int64(wire.MaxSentBytes + 1)
		err := snapshot.Files(ctx, announced, func(_ string, e tree.Entry, content io.Reader) error {
			if content != nil {
				content = io.LimitReader(content, room)
			}
			room = max(room-e.Size, 0)
			return items.Send(folder.Op{New: e}, content)
		})
		if err != nil {
			return err
		}
	}
	for {
		var fetch wire.Fetch
		if stream.Recv(&fetch) != nil {
			return nil //nolint:nilerr // The host closes the stream when it has enough.
		}
		err := snapshot.Trees(ctx, fetch.Trees, func(t tree.Tree) error { return items.Send(folder.Op{}, bytes.NewReader(t.Encode())) })
		if err == nil && len(fetch.Files) > 0 {
			known := fetch.Basis.Index()
			err = snapshot.Files(ctx, fetch.Files, func(_ string, e tree.Entry, content io.Reader) error {
				if len(known) > 0 && e.Size >= delta.MinSize {
					return items.SendDelta(folder.Op{New: e}, content, "", known)
				}
				return items.Send(folder.Op{New: e}, content)
			})
		}
		if err != nil {
			return err
		}
	}
}

// scanOptions tells a scan about the processes that may be writing. If the scan pauses them, it also resumes them
// without waiting for the host, so a host that hangs cannot leave them stopped.
func (f *folderServer) scanOptions(request wire.ScanRequest, spool *folder.Spool) folder.ScanOptions {
	started := f.table.Started()
	busy := f.busy()
	quiet := func() bool { return !busy && f.table.Started() == started }
	options := folder.ScanOptions{
		Rules: request.Rules, Watch: true, Depth: request.Depth,
		Processes: func() []int {
			switch {
			case quiet():
				return nil
			case os.Getpid() == 1:
				// The guest and its relays hide their memory, and hold no file of the workspace.
				relays := f.relays()
				return slices.DeleteFunc(watch.AllProcesses(), func(pid int) bool { return pid == 1 || relays[pid] })
			default:
				return f.table.PIDs()
			}
		},
	}
	if !request.Outline {
		options.Steady = &folder.Steady{Quiet: quiet, Pause: f.table.Pause, Spool: spool, Changing: request.Changing}
	}
	return options
}

// reportable shortens a list of hidden paths that is too long. It drops those that a pattern hides, which the host can
// work out itself.
func reportable(hidden []folder.Hidden) ([]folder.Hidden, error) {
	if len(hidden) > wire.MaxHidden {
		hidden = slices.DeleteFunc(hidden, func(h folder.Hidden) bool { return h.Why == folder.Cached })
	}
	if len(hidden) > wire.MaxHidden {
		return nil, errs.LimitExceeded.Errorf("more than %d folders have a %s; add a pattern for them to workspace.caches", wire.MaxHidden, folder.CacheTag)
	}
	return hidden, nil
}

func (f *folderServer) edit(ctx context.Context, request wire.EditFolderRequest, stream *wire.Stream) error {
	f.loaded.Do(f.load)
	f.editing.Lock()
	err := f.receiveEdit(ctx, request, stream)
	if err != nil || request.FirstCopy == nil {
		f.editing.Unlock()
		return err
	}
	// The host has other things to do meanwhile. Before any command it asks what is pending, and so waits for this.
	stream.Go(func() {
		defer f.editing.Unlock()
		ctx := context.WithoutCancel(ctx)
		// If the scan fails, the first call reports why. Git mends a stale index by itself.
		if _, err := f.snapshot(ctx, wire.ScanRequest{Rules: *request.FirstCopy, Outline: true}, nil); err == nil {
			_, _ = f.refreshGit(ctx, wire.RefreshGitRequest{})
		}
	})
	return nil
}

func (f *folderServer) receiveEdit(ctx context.Context, request wire.EditFolderRequest, stream *wire.Stream) error {
	editor, err := f.index.Edit(ctx)
	if err != nil {
		return drain(stream, err)
	}
	defer editor.Close()
	if request.FirstCopy != nil {
		editor.FirstCopy()
	}
	for err == nil {
		err = wire.ReceiveOp(stream, editor)
	}
	if err != io.EOF { //nolint:errorlint // Only an unwrapped EOF is a clean end.
		return drain(stream, err)
	}
	editor.Careful = request.Careful || request.CarefulIfBusy && f.quietAt.Load() != int64(f.table.Started())
	editor.Checked = request.CarefulIfBusy
	f.caches.Add(request.Caches)
	if request.Journal.Head != "" {
		if err := f.writeJournal(request.Journal); err != nil {
			return err
		}
		return editor.Commit()
	}
	if err := editor.Commit(); err != nil {
		return err
	}
	f.journal.Store(nil)
	if err := os.Remove(filepath.Join(f.state, journalFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// drain discards what the host still sends. The host reads the result, and so the error, only after it has sent
// everything.
func drain(stream *wire.Stream, cause error) error {
	for stream.Recv(&struct{}{}) == nil { //nolint:revive // The call is the work.
	}
	return cause
}

// writeJournal does not sync the journal, because the files that it describes are not synced either.
func (f *folderServer) writeJournal(journal wire.Journal) error {
	data, err := json.Marshal(journal)
	if err == nil {
		err = os.WriteFile(filepath.Join(f.state, journalFile), data, 0o600)
	}
	if err == nil {
		f.journal.Store(&journal)
	}
	return err
}

const intactFile = "whole"

// A doubt records that the workspace may have lost writes. Nothing in a workspace is synced, so that can happen
// whenever its [folder.Epoch] changes, as after a power cut. The doubt lasts until a host has compared the files with
// their history.
type doubt struct {
	root, state string

	mu     sync.Mutex
	set    bool
	intact intactState
}

// An intactState is the last state that a scan found and that was not checkpointed. A workspace that is still in this
// state has lost nothing.
type intactState struct {
	After string // the head at that time
	Root  tree.Hash
}

func (d *doubt) load() {
	epoch := folder.EpochOf(d.root)
	same, err := epoch.Recorded(d.state)
	if errors.Is(err, fs.ErrNotExist) {
		_ = epoch.Record(d.state) // On a full disk commands must still run. The next guest tries again.
		return
	}
	d.set = !same
	if d.set {
		data, _ := os.ReadFile(filepath.Join(d.state, intactFile))
		_ = json.Unmarshal(data, &d.intact) // If it is lost, no state counts as intact.
	}
}

func (d *doubt) isSet() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.set
}

// scanned records the state that a scan found, and returns the doubt for the scan's result.
func (d *doubt) scanned(request wire.ScanRequest, root tree.Hash) *wire.Doubt {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.set && d.intact.Root == root:
		return &wire.Doubt{WholeAfter: d.intact.After}
	case d.set:
		return &wire.Doubt{}
	}
	if now := (intactState{request.After, root}); now.After != "" && now != d.intact {
		d.intact = now
		data, _ := json.Marshal(now)                                      // It holds nothing that could fail.
		_ = os.WriteFile(filepath.Join(d.state, intactFile), data, 0o600) // Without it the state goes into a checkpoint.
	}
	return nil
}

func (d *doubt) clear(context.Context, wire.None) (wire.None, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.set = false
	_ = folder.EpochOf(d.root).Record(d.state) // Without it the next guest has the files compared again.
	return wire.None{}, nil
}

// lateRefreshFile holds a postponed refresh of git's indexes, in case another guest runs the next command.
const lateRefreshFile = "late-refresh"

func (f *folderServer) refreshGit(ctx context.Context, request wire.RefreshGitRequest) (wire.None, error) {
	late, err := f.index.RefreshGit(ctx, request.KeepNew)
	if late != nil {
		f.late.Store(late)
		// Without these files the index only stays stale until git mends it.
		data, _ := json.Marshal(late)
		_ = os.WriteFile(filepath.Join(f.state, lateRefreshFile), data, 0o600)
		_ = f.index.Save(ctx, filepath.Join(f.state, folder.IndexFile))
	}
	return wire.None{}, err
}

func (f *folderServer) loadLateRefresh() {
	var late folder.LateRefresh
	if data, err := os.ReadFile(filepath.Join(f.state, lateRefreshFile)); err == nil && json.Unmarshal(data, &late) == nil {
		f.late.Store(&late)
	}
}

// aroundCommand makes a postponed refresh. It does so before a command that mentions git, or that may run it later
// because it has a terminal or is in the background. Any other command runs first, and so sees the files exactly as
// they were restored.
func (f *folderServer) aroundCommand(ctx context.Context, request wire.ExecRequest) (after func()) {
	f.loaded.Do(f.load)
	// A command without MinFreeDisk is one of the host's own, not the agent's.
	if f.late.Load() == nil || request.MinFreeDisk == nil {
		return func() {}
	}
	refresh := func() {
		f.refreshing.Lock()
		defer f.refreshing.Unlock()
		if late := f.late.Load(); late != nil {
			_ = f.index.RefreshGitLate(context.WithoutCancel(ctx), late)
			if f.late.CompareAndSwap(late, nil) {
				_ = os.Remove(filepath.Join(f.state, lateRefreshFile))
			}
		}
	}
	if request.TTY || request.Background || namesGit(request.Command+" "+strings.Join(request.Argv, " ")) {
		refresh()
		return func() {}
	}
	return refresh
}

// namesGit reports whether a command line has the word git. The name .git does not count.
func namesGit(line string) bool {
	return slices.Contains(strings.FieldsFunc(line, func(r rune) bool { return r != '.' && !unicode.IsLetter(r) }), "git")
}
