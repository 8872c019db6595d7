package guest

import "sandbox-mcp/internal/wire"

// handleFolder adds the methods that scan and change the workspace as a whole. The guest calls the
// function that it returns at exit, after every handler has returned and every command has ended.
func handleFolder(_ *wire.Mux, _ workspace) (closeFolder func() error) {
	return func() error { return nil }
}
