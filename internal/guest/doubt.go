package guest

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

const wholeFile = "whole"

// A doubt knows whether the workspace may have lost writes. Nothing in a workspace is synced, so it may
// have whenever the [folder.Epoch] changed. It lasts until a host has compared the files with their history.
type doubt struct {
	root, state string

	mu    sync.Mutex
	open  bool
	whole wholeState
}

// A wholeState is the last state that a scan found and that no checkpoint holds. A workspace that is
// found in it again has lost nothing.
type wholeState struct {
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
	if d.open = !same; d.open {
		data, _ := os.ReadFile(filepath.Join(d.state, wholeFile))
		_ = json.Unmarshal(data, &d.whole) // One that is lost vouches for nothing.
	}
}

func (d *doubt) isOpen() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.open
}

// scanned takes note of a scan, and returns what its result says of the doubt.
func (d *doubt) scanned(request wire.ScanRequest, root tree.Hash) *wire.Doubt {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.open && d.whole.Root == root:
		return &wire.Doubt{WholeAfter: d.whole.After}
	case d.open:
		return &wire.Doubt{}
	}
	if now := (wholeState{request.After, root}); now.After != "" && now != d.whole {
		d.whole = now
		data, _ := json.Marshal(now)                                     // It holds nothing that could fail.
		_ = os.WriteFile(filepath.Join(d.state, wholeFile), data, 0o600) // Without it the state goes into a checkpoint.
	}
	return nil
}

func (d *doubt) clear(context.Context, wire.None) (wire.None, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open = false
	_ = folder.EpochOf(d.root).Record(d.state) // Without it the next guest has the files compared again.
	return wire.None{}, nil
}
