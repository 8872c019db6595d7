package guest

import (
	"context"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/guest/wire"
)

func handleSetAside(mux *wire.Mux, root string) {
	wire.FolderSetAside.Handle(mux, func(ctx context.Context, request wire.SetAsideRequest) (wire.SetAsideResult, error) {
		aside, moved, err := folder.SetAside(ctx, root, request.Rules, request.LeaveGit)
		return wire.SetAsideResult{Folder: aside, Paths: moved[:min(len(moved), wire.MaxHidden)], Count: len(moved)}, err
	})
}
