package workspace

import (
	"context"
	"io"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// The names that stand for a state without being an id or a label.
const (
	NameBase     = "base"
	NamePrevious = "previous"
	NameProject  = "project"
	NameNow      = "now"
)

// A History is one sandbox's checkpoints. It needs no environment, so it can be read while the sandbox is stopped or
// evicted.
type History struct {
	Store checkpoint.Store
	Scope string // identifies the project; histories with the same scope may use each other's checkpoints
	Name  string
}

// ID returns the history's name in the store.
func (h History) ID() string { return h.Scope + "/" + h.Name }

// Recent returns at most limit checkpoints, newest first.
func (h History) Recent(ctx context.Context, limit int) ([]checkpoint.Checkpoint, error) {
	return h.Store.Recent(ctx, h.ID(), limit)
}

func (h History) head(ctx context.Context) (*checkpoint.Checkpoint, error) {
	head, err := h.Store.Head(ctx, h.ID())
	if err == nil && head == nil {
		err = errs.NotFound.Errorf("the sandbox %q has no history: it was removed; call again, or create it", h.Name)
	}
	return head, err
}

// Find returns the checkpoint with an id or a label.
func (h History) Find(ctx context.Context, name string) (*checkpoint.Checkpoint, error) {
	found, err := h.Store.Get(ctx, name)
	if err == nil && name != "" && (found == nil || !strings.HasPrefix(found.History, h.Scope+"/")) {
		found, err = h.Store.Labelled(ctx, h.ID(), name)
	}
	if err == nil && found == nil {
		err = errs.NotFound.Errorf("there is no checkpoint %q in the sandbox %q; call history to list them", name, h.Name)
	}
	return found, err
}

// A state is a version of the files that can be restored or forked, with the base that goes with it.
type state struct {
	root, base tree.Hash
	id         string                 // of its checkpoint, if it has one
	named      bool                   // it is a named checkpoint, which a custom strategy has saved too
	undoes     *checkpoint.Checkpoint // for previous, the step that it takes back
	baseOf     *checkpoint.Checkpoint // the checkpoint that the base was taken from
}

// resolve returns the state that an id, a label, base or previous stands for.
func (h History) resolve(ctx context.Context, name string) (state, error) {
	switch name {
	case NameBase:
		head, err := h.head(ctx)
		if err != nil {
			return state{}, err
		}
		return state{root: head.Base, base: head.Base, baseOf: head}, nil
	case NamePrevious:
		return h.resolvePrevious(ctx)
	case NameProject, NameNow:
		return state{}, errs.InvalidArgument.Errorf("%q is not a checkpoint; give an id, a label, %q or %q, or use pull", name, NamePrevious, NameBase)
	default:
		found, err := h.Find(ctx, name)
		if err != nil {
			return state{}, err
		}
		return state{root: found.Root, base: found.Base, id: found.ID, named: found.Reason == checkpoint.Named, baseOf: found}, nil
	}
}

// Prune drops old automatic checkpoints, unless the history is being written.
func (h History) Prune(ctx context.Context, rule checkpoint.PruneRule) ([]string, error) {
	lease, err := h.Store.AcquireWriter(ctx, h.ID())
	if errs.ClassOf(err) == errs.Conflict {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer lease.Release()
	return h.Store.Prune(ctx, h.ID(), lease, rule)
}

// Delete removes the whole history.
func (h History) Delete(ctx context.Context) error {
	lease, err := h.Store.AwaitWriter(ctx, h.ID())
	if err != nil {
		return err
	}
	defer lease.Release()
	return h.Store.DeleteHistory(ctx, h.ID(), lease)
}

// OpenArtifact streams an artifact of a checkpoint.
func (h History) OpenArtifact(ctx context.Context, artifact checkpoint.Artifact) (io.ReadCloser, error) {
	hash, err := artifact.Hash()
	if err != nil {
		return nil, err
	}
	return h.Store.OpenBlob(ctx, hash)
}
