package guest

import (
	"cmp"
	"context"
	"io"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/files"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
)

// handleEnvFiles serves [wire.EnvFiles]. It never waits for a scan, which may take minutes.
func (f *folderServer) handleEnvFiles(mux *wire.Mux) {
	reader := &envfile.Reader{Root: f.root, Open: func(path string) (io.ReadCloser, error) { return files.Open(f.root, path) }}
	wire.EnvFiles.Handle(mux, func(_ context.Context, query envfile.Query) ([]envfile.File, error) {
		f.loaded.Do(f.load)
		threads.Disk.Enter()
		defer threads.Disk.Leave()
		return reader.Read(cmp.Or(f.index.Last(), f.latest.Load()), query), nil
	})
}
