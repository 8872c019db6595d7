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
	"sync"
	"sync/atomic"
	"syscall"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

const journalFile = "journal"

// handleFolder adds the methods that scan and change the workspace as a whole. The guest calls the
// function that it returns at exit, after every handler has returned and every command has ended.
func handleFolder(mux *wire.Mux, w workspace) (closeFolder func() error) {
	f := &folderServer{workspace: w, index: folder.NewOwnIndex(w.root), doubt: doubt{root: w.root, state: w.state}}
	wire.FolderScan.Handle(mux, f.scan)
	f.handleEnvFiles(mux)
	wire.FolderEdit.Handle(mux, f.edit)
	wire.FolderRefreshGit.Handle(mux, f.refreshGit)
	w.table.Around = f.aroundCommand
	wire.FolderTrust.Handle(mux, f.doubt.clear)
	wire.FolderPending.Handle(mux, func(context.Context, wire.None) (wire.Pending, error) {
		f.loaded.Do(f.load)
		// An edit whose host has died may not have kept its journal yet.
		f.editing.Lock()
		defer f.editing.Unlock()
		return wire.Pending{Journal: *cmp.Or(f.journal.Load(), &wire.Journal{}), InDoubt: f.doubt.isOpen()}, nil
	})
	return func() error {
		f.index.Close()
		_ = f.index.Save(context.Background(), filepath.Join(w.state, folder.IndexFile)) // Only a cache.
		return nil
	}
}

type folderServer struct {
	workspace
	index   *folder.Index
	caches  *folder.Caches
	loaded  sync.Once
	editing sync.Mutex
	journal atomic.Pointer[wire.Journal]
	latest  atomic.Pointer[folder.Snapshot]
	doubt   doubt

	// quietAt is how many commands had started before the last scan, or -1 if any was still running.
	quietAt atomic.Int64

	late       atomic.Pointer[folder.LateRefresh]
	refreshing sync.Mutex
}

// load picks up what an earlier guest left.
func (f *folderServer) load() {
	f.doubt.load()
	f.caches = folder.LoadCaches(f.root, f.state)
	_ = os.RemoveAll(filepath.Join(f.state, spoolFolder)) // What stays only takes room.
	f.index.Load(filepath.Join(f.state, folder.IndexFile))
	f.loadLateRefresh()
	var journal wire.Journal
	if data, err := os.ReadFile(filepath.Join(f.state, journalFile)); err == nil && json.Unmarshal(data, &journal) == nil {
		f.journal.Store(&journal)
	}
	_ = f.index.Sweep(context.Background()) // What stays is passed over by scans.
}

func (f *folderServer) scan(ctx context.Context, request wire.ScanRequest, stream *wire.Stream) error {
	f.loaded.Do(f.load)
	// What is left of the workspace would look like the agent's work.
	if state, err := os.Stat(f.state); errors.Is(err, fs.ErrNotExist) || err == nil && state.Sys().(*syscall.Stat_t).Nlink == 0 {
		return errs.NotFound.Errorf("the sandbox's folder was deleted from the state folder; call again, which rebuilds it from its newest checkpoint")
	}
	spool := folder.NewSpool(filepath.Join(f.state, spoolFolder))
	defer spool.Close()
	f.quietAt.Store(int64(f.table.Started()))
	if f.busy() {
		f.quietAt.Store(-1)
	}
	snapshot, err := f.index.Scan(ctx, f.scanOptions(request, spool))
	if err != nil {
		return err
	}
	f.latest.Store(snapshot)
	result := wire.ScanResult{Root: snapshot.Root, Since: snapshot.Since, Held: snapshot.Held, Journal: f.journal.Load(), Listings: snapshot.Changed(wire.MaxListings)}
	result.Doubt = f.doubt.scanned(request, snapshot.Root)
	f.caches.Note(snapshot)
	if request.DeletedCaches {
		deleted := f.caches.TakeDeleted()
		result.DeletedCaches = deleted[:min(len(deleted), wire.MaxHidden)]
	}
	if request.Full {
		if result.Hidden, err = reportable(snapshot.Hidden()); err != nil {
			return err
		}
	}
	if err := stream.Send(result); err != nil {
		return err
	}
	items := wire.ItemWriter{Stream: stream}
	for {
		var fetch wire.Fetch
		if stream.Recv(&fetch) != nil {
			return nil //nolint:nilerr // The host closes the stream when it has enough.
		}
		err := snapshot.Trees(ctx, fetch.Trees, func(t tree.Tree) error { return items.Send(folder.Op{}, bytes.NewReader(t.Encode())) })
		if err == nil && len(fetch.Files) > 0 {
			err = snapshot.Files(ctx, fetch.Files, func(_ string, e tree.Entry, content io.Reader) error {
				return items.Send(folder.Op{New: e}, content)
			})
		}
		if err != nil {
			return err
		}
	}
}

// reportable bounds a list of hidden paths. The host can tell those that a pattern hides by itself.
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
	defer f.editing.Unlock()
	editor, err := f.index.Edit(ctx)
	if err != nil {
		return drain(stream, err)
	}
	defer editor.Close()
	for err == nil {
		err = wire.ReceiveItem(stream, editor.Add)
	}
	if err != io.EOF { //nolint:errorlint // Only the bare one is a clean end.
		return drain(stream, err)
	}
	editor.Careful = request.Careful || request.CarefulIfBusy && f.quietAt.Load() != int64(f.table.Started())
	f.caches.Add(request.Caches)
	if request.Journal.Head != "" {
		if err := f.keep(request.Journal); err != nil {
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

// drain reads what the host still sends, so that it comes to ask for the result and learns the cause.
func drain(stream *wire.Stream, cause error) error {
	for stream.Recv(&struct{}{}) == nil { //nolint:revive // The call is the work.
	}
	return cause
}

// keep stores the journal. It is not synced: neither are the files that it describes.
func (f *folderServer) keep(journal wire.Journal) error {
	data, err := json.Marshal(journal)
	if err == nil {
		err = os.WriteFile(filepath.Join(f.state, journalFile), data, 0o600)
	}
	if err == nil {
		f.journal.Store(&journal)
	}
	return err
}
