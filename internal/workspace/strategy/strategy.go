// Package strategy is the contract for isolating changes to a resource, and runs the programs that
// implement it. Package strategytest holds every strategy to it.
package strategy

import (
	"context"
	"encoding/json"
	"maps"

	"sandbox-mcp/internal/files/tree"
)

// A Strategy keeps changes apart from a resource until they are committed. It is safe for parallel use.
// After Cleanup a reference is errs.NotFound to every operation but Cleanup, which can be repeated.
type Strategy interface {
	// Create starts a new, unchanged view of the resource.
	Create(ctx context.Context, request CreateRequest) (Ref, error)

	// Read returns what is at path in the view, or errs.NotFound.
	Read(ctx context.Context, ref Ref, path string) ([]byte, error)

	// Write changes the view, and says whether that added or modified path.
	Write(ctx context.Context, ref Ref, path string, content []byte) (tree.Change, error)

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
	PlanID    string `json:"plan_id"`    // the thread
	Resource  string `json:"resource"`   // the project's folder, or "" if there is none
}

// A Diff is a view's changes. No entry has an empty path.
type Diff struct {
	SandboxID string        `json:"sandbox_id"`
	Entries   []tree.Change `json:"entries"`
}

// A Ref names a view. It is immutable. Its JSON form is part of the state format and of the protocol.
type Ref struct{ fields refFields }

type refFields struct {
	SandboxID string            `json:"sandbox_id"`
	PlanID    string            `json:"plan_id"`
	Folder    string            `json:"folder,omitempty"`
	Metadata  map[string]string `json:"metadata,omitempty"`
}

// NewRef returns a reference. A folder, if there is one, holds the view and serves as the workspace.
func NewRef(sandboxID, planID, folder string, metadata map[string]string) Ref {
	return Ref{refFields{sandboxID, planID, folder, maps.Clone(metadata)}}
}

// SandboxID returns the view's id.
func (r Ref) SandboxID() string { return r.fields.SandboxID }

// PlanID returns the thread that the view belongs to.
func (r Ref) PlanID() string { return r.fields.PlanID }

// Folder returns the folder of this machine that holds the view, or "".
func (r Ref) Folder() string { return r.fields.Folder }

// Metadata returns a copy of what the strategy noted.
func (r Ref) Metadata() map[string]string { return maps.Clone(r.fields.Metadata) }

// MarshalJSON implements [json.Marshaler].
func (r Ref) MarshalJSON() ([]byte, error) { return json.Marshal(r.fields) }

// UnmarshalJSON implements [json.Unmarshaler].
func (r *Ref) UnmarshalJSON(data []byte) error {
	r.fields = refFields{}
	return json.Unmarshal(data, &r.fields)
}
