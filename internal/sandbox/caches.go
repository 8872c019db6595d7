package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/toolcache"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/text"
)

// connectFork is [Manager.connect] for the new environment of a fork, which also gets the caches of its parent's tools.
// A provider that can copies them itself, before the start. Otherwise they go from guest to guest.
func (m *Manager) connectFork(ctx context.Context, req request, r *record, p provider.Provider) (_ *Conn, err error) {
	parent := req.parent
	if workspace, _ := p.Folders(r.Key); workspace != "" {
		// If this process dies, the spare is deleted with the unfinished environment.
		taken := filepath.Join(filepath.Dir(workspace), "spare")
		if m.spares.take(ctx, sparePath(req.cfg, r.identity), taken) {
			req.spare = folder.Spare(taken)
			defer onhost.RemoveTree(taken) //nolint:errcheck // What stays goes with the environment.
		}
	}
	if parent.record.Engine != r.Engine || parent.record.Image != r.Image || parent.Unisolated {
		return m.connect(ctx, req, r, true)
	}
	left, err := p.CopyCaches(ctx, parent.Key, r.spec(ctx), req.spare)
	throughGuests := errors.Is(err, errors.ErrUnsupported)
	if err != nil && !throughGuests {
		return nil, fmt.Errorf("copy the caches of %s: %w", parent.Name, err)
	}
	conn, err := m.connect(ctx, req, r, true)
	if err != nil {
		return nil, err
	}
	if throughGuests {
		if left, err = sendCaches(ctx, parent.Session, conn.Session); err != nil {
			conn.notify(fmt.Sprintf("The fork may lack the caches of its parent's tools: %v.", err))
		}
	}
	if len(left) > 0 {
		slices.Sort(left)
		conn.notify(fmt.Sprintf("The fork lacks what its parent added to these caches, which were in use, unreadable, or past the limit of %d files and %s: %s.",
			toolcache.MaxEntries, text.Size(toolcache.MaxBytes), text.Line(text.Some(left, 5))))
	}
	return conn, nil
}

func sendCaches(ctx context.Context, from, to *wire.Session) (left []string, _ error) {
	packed, err := wire.CachesPack.Open(ctx, from, wire.None{})
	if err != nil {
		return nil, err
	}
	defer packed.Close()
	unpacking, err := wire.CachesUnpack.Open(ctx, to, wire.None{})
	if err != nil {
		return nil, err
	}
	defer unpacking.Close()
	// The archive has a header for each entry, and the guest is not trusted to end it.
	_, errCopy := io.Copy(unpacking, io.LimitReader(packed, 2*toolcache.MaxBytes))
	// This waits even after a failure, so that the fork has taken back a half-sent cache before a command runs.
	if err = unpacking.CloseWrite(); err == nil {
		err = unpacking.Recv(&left)
	}
	return left, errors.Join(errCopy, err)
}
