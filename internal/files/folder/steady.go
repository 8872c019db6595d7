package folder

import (
	"context"

	"sandbox-mcp/internal/files/tree"
)

// steadyTries is how often a scan looks again for a quiet moment, where it cannot pause the writers.
const steadyTries = 3

// Steady asks for a state that the folder was in at one moment, as a crash could have left it. A
// database is then whole, together with its journal.
//
// Two passes in a row that find the same state prove it. If they differ, the writers are paused for one
// more. Where they cannot be, the scan tries a few times, and [Snapshot.Changing] names what never held still.
type Steady struct {
	// Quiet, if not nil, reports that nothing can have written since the scan began, which spares the second pass.
	Quiet func() bool
	// Pause, if not nil, stops the writers.
	Pause func() (resume func())
	// Spool gets what is read during a pause, so that the writers need not wait until it is fetched.
	Spool *Spool
	// Changing is files that are known to change. If there are any, the scan starts with the pause.
	Changing []string
}

// scanSteady scans as [Steady] describes. It returns the paths that kept changing.
func (x *Index) scanSteady(ctx context.Context, options ScanOptions) (changing []string, _ error) {
	steady := options.Steady
	changing = steady.Changing
	if len(changing) == 0 {
		last := x.root
		if err := x.pass(ctx, options, nil); err != nil {
			return nil, err
		}
		if last != nil && last.hash == x.root.hash || steady.Quiet != nil && steady.Quiet() {
			return nil, nil
		}
		again := options
		again.Full, again.Blobs, again.Progress = false, nil, nil
		for range steadyTries {
			last = x.root
			if err := x.pass(ctx, again, nil); err != nil || last.hash == x.root.hash {
				return nil, err
			}
			changing = differing(nil, "", last, x.root)
			if steady.Pause != nil {
				break
			}
		}
	}
	if steady.Pause == nil {
		return changing, nil
	}
	resume := steady.Pause()
	defer resume()
	options.Blobs = steady.Spool
	return nil, x.pass(ctx, options, changing)
}

// differing appends the files and links that differ between two nodes, either of which may be nil.
func differing(paths []string, path string, before, after *node) []string {
	if before == after {
		return paths
	}
	var was, now tree.Tree
	if before != nil {
		was = before.entries
	}
	if after != nil {
		now = after.entries
	}
	for a, b := range tree.Pairs(was, now) {
		if a == b {
			continue
		}
		name := max(a.Name, b.Name)
		if a.IsLeaf() || b.IsLeaf() {
			paths = append(paths, tree.Join(path, name))
		}
		paths = differing(paths, tree.Join(path, name), before.sub(name), after.sub(name))
	}
	return paths
}
