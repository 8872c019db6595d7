package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
)

// A hostFolder is the guest's state folder on this machine, as it was at the connection.
type hostFolder struct {
	path string
	info fs.FileInfo // nil for a provider that has none
}

func hostFolderOf(p provider.Provider, key string) (f hostFolder) {
	_, f.path = p.Folders(key)
	f.info, _ = os.Stat(f.path)
	return f
}

// endIfDeleted ends a guest whose folder was deleted under it, and reports whether it did. No provider can
// reach such a guest any more, and its workspace looks as if the agent had emptied it.
func (b *Conn) endIfDeleted(ctx context.Context) bool {
	if b.folder.info == nil {
		return false
	}
	if now, err := os.Stat(b.folder.path); !errors.Is(err, fs.ErrNotExist) && (err != nil || os.SameFile(b.folder.info, now)) {
		return false
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askWithin)
	defer cancel()
	_, _ = wire.Shutdown.Call(ctx, b.Session, wire.None{}) // It may have ended already.
	return true
}

// Abandon stands in for [Manager.Finish] once the store is deleted. It ends the sandboxes whose folders
// went too, and leaves the others to be found by their labels.
func (m *Manager) Abandon(ctx context.Context) {
	for _, conn := range m.open() {
		conn.endIfDeleted(ctx)
	}
}
