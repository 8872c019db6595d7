// Package strategy runs custom strategies. A custom strategy is a program of the user's that keeps a sandbox's
// changes apart from some resource, such as a repository or a database, until they are committed. It speaks MCP on
// its standard input and output, and calls one sandbox's private version of the resource a view.
//
// A program is started only from a folder that the configuration allows, and only used if it has every tool of the
// protocol.
package strategy

import (
	"context"

	"sandbox-mcp/internal/files/tree"
)

// A Strategy keeps changes apart from a resource until they are committed. It is safe for parallel use.
// After Cleanup a reference is errs.NotFound to every operation but Cleanup, which can be repeated.
type Strategy interface {
	// Create starts a new, unchanged view of the resource.
	Create(ctx context.Context, request CreateRequest) (Ref, error)

	// Diff lists how the view differs from what was created or last committed.
	Diff(ctx context.Context, ref Ref) (Diff, error)

	// Commit carries the view's changes to the resource.
	Commit(ctx context.Context, ref Ref) error

	// Rollback drops the changes that are not committed.
	Rollback(ctx context.Context, ref Ref) error

	// Checkpoint saves the view under a name.
	Checkpoint(ctx context.Context, ref Ref, name string) error

	// RestoreCheckpoint returns the view to a saved state. An unknown name is errs.NotFound.
	RestoreCheckpoint(ctx context.Context, ref Ref, name string) error

	// Cleanup gives up the view, with its changes and checkpoints.
	Cleanup(ctx context.Context, ref Ref) error
}

// A CreateRequest asks for a view.
type CreateRequest struct {
	SandboxID string `json:"sandbox_id"` // what the view is to be called, unless the strategy has ids of its own
	PlanID    string `json:"plan_id"`    // the id of the sandbox's history
	Resource  string `json:"resource"`   // the project's folder, or "" if there is none
}

// A Diff is a view's changes. No entry has an empty path.
type Diff struct {
	SandboxID string        `json:"sandbox_id"`
	Entries   []tree.Change `json:"entries"`
}

// A Ref names a view. Its JSON form is part of the state format and of the protocol.
type Ref struct {
	SandboxID string            `json:"sandbox_id"`
	PlanID    string            `json:"plan_id"`
	Folder    string            `json:"folder,omitempty"`   // if set, the folder of this machine that serves as the workspace
	Metadata  map[string]string `json:"metadata,omitempty"` // whatever the strategy wants to remember
}
