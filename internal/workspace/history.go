package workspace

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"time"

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

// IsReserved reports whether a name is one of those.
func IsReserved(name string) bool {
	return name == NameBase || name == NamePrevious || name == NameProject || name == NameNow
}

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

// withoutNotes returns at most limit checkpoints of any history, newest first. Snapshots are never pruned, so their notes
// together may not fit in memory.
func (h History) withoutNotes(ctx context.Context, history string, limit int) (recent []checkpoint.Checkpoint, _ error) {
	err := h.Store.Walk(ctx, history, limit, func(c checkpoint.Checkpoint) bool {
		c.Conversation = slices.DeleteFunc(c.Conversation, func(m checkpoint.Message) bool { return m.Role == RoleNote })
		recent = append(recent, c)
		return true
	})
	return recent, err
}

// allWithoutNotes returns a whole history, oldest first.
func (h History) allWithoutNotes(ctx context.Context, history string) ([]checkpoint.Checkpoint, error) {
	all, err := h.withoutNotes(ctx, history, math.MaxInt)
	slices.Reverse(all)
	return all, err
}

func (h History) head(ctx context.Context) (*checkpoint.Checkpoint, error) {
	head, err := h.Store.Head(ctx, h.ID())
	if err == nil && head == nil {
		err = errs.NotFound.Errorf("the sandbox %q has no history: it was destroyed; call again, or create it", h.Name)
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
		recent, err := h.withoutNotes(ctx, h.ID(), n)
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

// Fork starts the history of the sandbox named to, which must be empty, from an id, a label, base or previous.
func (w *Workspace) Fork(ctx context.Context, from, to string, now time.Time) error {
	t, err := w.begin(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	name := from
	if from == NamePrevious {
		if name, err = t.previous(ctx); err != nil {
			return err
		}
	}
	found, err := t.resolve(ctx, name)
	if err == nil {
		found, err = t.forCopy(ctx, found)
	}
	if err == nil {
		found, _, err = t.withLaterApplies(ctx, found)
	}
	if err != nil {
		return err
	}
	parent, err := w.lineageOf(ctx, found.baseOf)
	if err != nil {
		return err
	}
	root := checkpoint.Checkpoint{
		ID: checkpoint.NewID(), History: History{Scope: w.Scope, Name: to}.ID(), CreatedAt: now, Reason: checkpoint.ForkRoot,
		Root: found.root, Base: found.base, Applies: t.head.Applies, AutoPullPaused: true, Summary: "fork of " + from + " of " + w.Name,
	}
	if found.id != "" {
		root.Summary, root.Conversation, root.Artifacts = "forked from "+found.id, found.baseOf.Conversation, found.baseOf.Artifacts
	}
	root.Forks = append(slices.Clone(parent.Forks), checkpoint.ForkPoint{
		ID: root.ID, Parent: parent.First, Source: found.id, At: found.baseOf.CreatedAt.UnixNano(), Applies: root.Applies,
	})
	t.writer.Release()
	lease, err := w.Store.AwaitWriter(ctx, root.History)
	if err != nil {
		return err
	}
	defer lease.Release()
	return w.Store.Append(ctx, root, "", lease, t.batch)
}

// A lineage identifies one sandbox, as opposed to an earlier one with the same name, and says what it was forked from.
// Its JSON form is part of the state format.
type lineage struct {
	First string                 `json:"first,omitempty"` // the id of the checkpoint that it started with
	Forks []checkpoint.ForkPoint `json:"forks,omitempty"`
}

// lineageOf returns the lineage of the sandbox that took a checkpoint. A change of strategy starts a new lineage.
func (h History) lineageOf(ctx context.Context, c *checkpoint.Checkpoint) (found lineage, _ error) {
	all, err := h.allWithoutNotes(ctx, c.History)
	for _, earlier := range all {
		if earlier.Parent == "" || earlier.Reason == checkpoint.Initial {
			found = lineage{earlier.ID, earlier.Forks}
		}
		if earlier.ID == c.ID {
			break
		}
	}
	return found, err
}

// ancestry returns at most limit checkpoints, newest first. For a fork it continues in the history that was forked, if
// that still exists.
func (h History) ancestry(ctx context.Context, limit int) ([]checkpoint.Checkpoint, error) {
	steps, err := h.Recent(ctx, limit)
	for err == nil && len(steps) > 0 && len(steps) < limit {
		forks := steps[len(steps)-1].Forks
		if len(forks) == 0 {
			break
		}
		var source *checkpoint.Checkpoint
		if source, err = h.Store.Get(ctx, forks[len(forks)-1].Source); source == nil {
			break
		}
		var earlier []checkpoint.Checkpoint
		earlier, err = h.allWithoutNotes(ctx, source.History)
		earlier = earlier[:max(0, slices.IndexFunc(earlier, func(c checkpoint.Checkpoint) bool { return c.ID == source.ID }))]
		slices.Reverse(earlier)
		steps = slices.Concat(steps, []checkpoint.Checkpoint{*source}, earlier)
	}
	return steps[:min(len(steps), limit)], err
}

// owns reports whether this sandbox made an apply, or was forked from the one that made it after that apply.
func (l lineage) owns(apply journalEntry) bool {
	return apply.Lineage.First == l.First || slices.ContainsFunc(l.Forks, func(f checkpoint.ForkPoint) bool {
		return f.Parent == apply.Lineage.First && apply.Number <= f.Applies
	})
}

// divergedAt returns the fork at which two sandboxes separated, and whether they have a common origin at all.
func (l lineage) divergedAt(other lineage) (_ checkpoint.ForkPoint, related bool) {
	a, b := l.Forks, other.Forks
	for len(a) > 0 && len(b) > 0 && a[0].ID == b[0].ID {
		a, b = a[1:], b[1:]
	}
	switch {
	case len(a) == 0 && len(b) == 0:
		return checkpoint.ForkPoint{}, false
	case len(a) == 0:
		return b[0], b[0].Parent == l.First
	case len(b) == 0:
		return a[0], a[0].Parent == other.First
	case b[0].At < a[0].At:
		return b[0], a[0].Parent == b[0].Parent
	default:
		return a[0], a[0].Parent == b[0].Parent
	}
}
