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
