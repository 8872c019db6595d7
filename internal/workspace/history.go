package workspace

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/ignore"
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

// resolvePrevious finds the state that the name previous stands for: the one before the latest step. A step is a
// checkpoint in which a call changed something; see isStep. Noisy lists paths that background processes have written
// since the head.
func (h History) resolvePrevious(ctx context.Context, noisy ...string) (state, error) {
	for n := 64; ; n *= 16 {
		recent, err := h.Recent(ctx, n)
		if err != nil {
			return state{}, err
		}
		step, err := h.latestStep(ctx, recent, noisy)
		switch {
		case err != nil:
			return state{}, err
		case step != nil:
			found, err := h.resolve(ctx, step.Parent)
			found.undoes = step
			return found, err
		case len(recent) < n:
			return state{}, errNoStep
		}
	}
}

var errNoStep = errs.NotFound.Errorf("there is no %q state: the history holds no earlier call that changed a file, and what background "+
	"processes and test caches wrote does not count; call history, and give the id of a checkpoint", NamePrevious)

// latestStep returns the newest of the recent checkpoints that is a step, and that no restore of previous has taken
// back already. It returns nil if it needs older checkpoints to tell.
func (h History) latestStep(ctx context.Context, recent []checkpoint.Checkpoint, alsoNoisy []string) (*checkpoint.Checkpoint, error) {
	noisy := map[string]bool{}
	for _, path := range alsoNoisy {
		noisy[path] = true
	}
	for _, c := range recent {
		for _, path := range c.Background {
			noisy[path] = true
		}
	}
	resume := "" // the checkpoint that a restore of previous went back to
	for i := range recent {
		c := &recent[i]
		if resume != "" && c.ID != resume {
			continue
		}
		resume = c.Rewound
		switch {
		case c.Parent == "" || c.Reason == checkpoint.Initial:
			return nil, errNoStep
		case c.Rewound != "" || c.Reason == checkpoint.AutoPull || c.Reason == checkpoint.Setup || i+1 == len(recent):
			continue
		}
		if step, err := isStep(ctx, h.Store, recent[i+1].Root, c, noisy); err != nil || step {
			return c, err
		}
	}
	return nil, nil
}

// isStep reports whether a call changed anything between the state before and checkpoint c, apart from git's index and
// test caches.
//
// Background processes may have written while the call's command ran. An untracked file is put down to them if it is a
// log, or if it is in noisy, the files that they have written at other times.
func isStep(ctx context.Context, objects checkpoint.Objects, before tree.Hash, c *checkpoint.Checkpoint, noisy map[string]bool) (bool, error) {
	if c.Minor {
		return false, nil
	}
	repo := ignore.NewRepo(ignore.Stored(ctx, objects, c.Root), ignore.Options{})
	step, err := anyChange(ctx, objects, before, c.Root, func(d tree.Delta) bool {
		if isStaging(d) || isTestCache(d.Path) || d.New.IsLeaf() && slices.Contains(c.Background, d.Path) {
			return true
		}
		isLog := strings.HasSuffix(d.Path, ".log") || strings.HasSuffix(d.Path, "nohup.out")
		return c.Shared && d.New.Size > 0 && d.New.IsLeaf() && (isLog || noisy[d.Path]) && !tree.InGit(d.Path) && !repo.Tracked(d.Path)
	})
	if errs.ClassOf(repo.Err()) == errs.LimitExceeded {
		return step, err // Only git's index was too large to read, and that must not block a restore.
	}
	return step, errors.Join(err, repo.Err())
}

// resolveScanned is resolve for use after a scan. If the unsaved changes are a step themselves, previous is the head.
func (t *txn) resolveScanned(ctx context.Context, name string, unsaved comparison) (state, error) {
	if name != NamePrevious {
		return t.resolve(ctx, name)
	}
	pending := t.nextCheckpoint(checkpoint.Automatic, unsaved)
	if err := t.noteBackground(ctx, &pending, unrecorded); err != nil {
		return state{}, err
	}
	step, err := isStep(ctx, t.batch, t.head.Root, &pending, nil)
	if err != nil {
		return state{}, err
	}
	if step || unsaved.pastLimit {
		return t.resolve(ctx, t.head.ID)
	}
	return t.resolvePrevious(ctx, pending.Background...)
}

// previous returns the id of the checkpoint that a restore of previous would go to.
func (t *txn) previous(ctx context.Context) (string, error) {
	unsaved, err := t.rescan(ctx)
	if errs.ClassOf(err) == errs.LimitExceeded {
		return t.head.ID, nil
	}
	if err != nil {
		return "", err
	}
	found, err := t.resolveScanned(ctx, NamePrevious, unsaved)
	return found.id, err
}
