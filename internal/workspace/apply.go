package workspace

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
)

// ignoredShown is how many ignored paths a note names. Most are the output of builds.
const ignoredShown = 8

// An ApplyRequest says what to write to the project.
type ApplyRequest struct {
	Paths  []string // none means all
	DryRun bool
	Branch string // if set, the working tree is left alone

	// Reviewed, if set, is the checkpoint whose unapplied changes must still be the present ones.
	Reviewed string

	// Approve, if not nil, sees the plan before anything is written, unless there is nothing to write or
	// this is a dry run. Its error stops the apply. It holds up the sandbox, so it must not wait for a person.
	Approve func(ctx context.Context, plan *Plan) error
}

// A Plan is what an apply would write. It is valid until Approve returns.
type Plan struct {
	Difference                  // from the project's present files; for a branch, from the base
	Steering   []string         // the paths among them that run or steer programs on the host
	Commits    []gitrepo.Commit // those that would go on the branch
	Digest     string           // the same for the same writes
}

// Applied is the result of an apply.
type Applied struct {
	Changed    []tree.Change
	Steering   []string
	Commits    []gitrepo.Commit // put on the branch, or else left behind in the sandbox
	Checkpoint string
	Notes      []string
}

// Apply merges the sandbox's changes into the project, all or nothing.
func (w *Workspace) Apply(ctx context.Context, request ApplyRequest, cause Cause) (Applied, error) {
	if w.custom.OwnsFolder() {
		return w.commitFolder(ctx, request, cause)
	}
	if err := w.needProject("apply"); err != nil {
		return Applied{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Applied{}, err
	}
	defer t.end()
	unlock, err := w.project.lock(ctx, w.Store, t.rules)
	if err != nil {
		return Applied{}, err
	}
	defer unlock()
	if request.Branch != "" {
		return t.applyBranch(ctx, request)
	}
	seen, err := w.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: t.head.Base, full: true})
	if err != nil {
		return Applied{}, err
	}
	if err := t.checkReviewed(ctx, request.Reviewed, seen.root); err != nil {
		return Applied{}, err
	}
	merged, notes, err := t.mergeOut(ctx, seen, request.Paths)
	if err != nil {
		return Applied{}, err
	}
	plan, err := t.plan(ctx, seen.root, merged.Root)
	if err != nil {
		return Applied{}, err
	}
	applied, err := t.carryOut(ctx, seen.root, merged, plan, request, cause)
	applied.Notes = notes
	return applied, err
}

// carryOut has a plan approved and written.
func (t *turn) carryOut(ctx context.Context, project tree.Hash, merged merge.Result, plan *Plan, request ApplyRequest, cause Cause) (_ Applied, err error) {
	writes, commits := plan.Digest != "", false
	if len(request.Paths) == 0 {
		if commits, err = t.custom.addToPlan(ctx, plan); err != nil {
			return Applied{}, err
		}
	}
	applied := Applied{Changed: plan.Changed, Steering: plan.Steering}
	if !request.DryRun {
		if (writes || commits) && request.Approve != nil {
			err = request.Approve(ctx, plan)
		}
		if err == nil && commits {
			err = t.custom.Commit(ctx, t.custom.Ref)
		}
		if err == nil {
			applied.Checkpoint, err = t.writeOut(ctx, project, merged, writes, cause)
		}
		if err != nil {
			return Applied{}, err
		}
	}
	applied.Commits = t.commitsLeft(ctx)
	return applied, nil
}

// mergeOut merges the sandbox's changes into the project's files. The notes name those that it leaves out.
func (t *turn) mergeOut(ctx context.Context, project view, paths []string) (merged merge.Result, notes []string, err error) {
	if err := checkPaths(ctx, t.batch, paths, t.present, t.head.Base); err != nil {
		return merged, nil, err
	}
	selected := selection{newBlindSpots(t.rules, t.scanned.Hidden), t.ignored(ctx, t.present, project.root), paths}
	closed := newBlindSpots(folder.Rules{}, project.hidden)
	var ignored, unreachable []string
	movable := func(d tree.Delta) bool { return selected.movable(d) && !closed.cover(d) }
	merged, err = merge.Trees(ctx, t.batch, t.head.Base, t.present, project.root, merge.Options{Movable: movable, Include: func(d tree.Delta) bool {
		switch {
		case !selected.reaches(d):
		case !selected.includes(d):
			ignored = append(ignored, d.Path)
		case closed.cover(d):
			unreachable = append(unreachable, d.Path)
		default:
			return true
		}
		return false
	}})
	if err = errors.Join(err, selected.ignored.Err()); err != nil {
		return merged, nil, err
	}
	if len(merged.Conflicts) > 0 {
		return merged, nil, conflict(merged.Conflicts, `both the project and the sandbox changed them, so nothing was written; call pull with on_conflict "markers", settle them in the sandbox, and apply again`)
	}
	if len(ignored) > 0 {
		notes = append(notes, fmt.Sprintf("Left out because git ignores them: %s. To apply one that the user needs, name it in paths.", text.Some(ignored, ignoredShown)))
	}
	if len(unreachable) > 0 {
		notes = append(notes, fmt.Sprintf("Left out because in the project they cannot be read, or have a %s: %s. Only the user can change that.", folder.CacheTag, some(unreachable)))
	}
	if slices.ContainsFunc(paths, tree.InGit) {
		notes = append(notes, "Nothing in .git is ever applied. To bring commits over, apply with branch.")
	}
	merged.Root, err = dropPrivileges(ctx, t.batch, project.root, merged.Root)
	return merged, notes, err
}

// dropPrivileges takes the setuid and setgid bits from all that is to be written.
func dropPrivileges(ctx context.Context, store tree.Store, from, to tree.Hash) (tree.Hash, error) {
	const privileges = 0o6000
	builder := tree.NewBuilder(store, to)
	err := tree.Diff(ctx, store, from, to, func(d tree.Delta) error {
		kept := uint32(0)
		if d.Old.Kind == tree.Dir && d.New.Kind == tree.Dir {
			kept = d.Old.Mode & privileges
		}
		if d.Old.Same(d.New) || d.New.Mode&privileges&^kept == 0 {
			return nil
		}
		d.New.Mode &^= privileges &^ kept
		return builder.Set(ctx, d.Path, d.New)
	})
	if err != nil {
		return to, err
	}
	return builder.Finish(ctx)
}

// plan describes the step from one state to another. Its digest is "" if that writes nothing.
func (t *turn) plan(ctx context.Context, from, to tree.Hash) (*Plan, error) {
	plan := &Plan{Difference: Difference{objects: t.batch}}
	digest, empty := sha256.New(), true
	err := tree.Diff(ctx, t.batch, from, to, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Old.Same(d.New) {
			return nil
		}
		empty = false
		for _, e := range []tree.Entry{d.Old, d.New} {
			if e.Kind == tree.Dir {
				e.Hash = tree.Empty
			}
			fmt.Fprintf(digest, "%q %d %o %s %q\n", d.Path, e.Kind, e.Mode, e.Hash, e.Target)
		}
		if d.Operation() == "" {
			return nil
		}
		return plan.add(d)
	})
	if err != nil || empty {
		return plan, err
	}
	if err := plan.findRenames(ctx); err != nil {
		return plan, err
	}
	plan.Digest = hex.EncodeToString(digest.Sum(nil))
	plan.Steering, err = t.steering(ctx, to, plan.deltas)
	return plan, err
}

// writeOut changes the project, and records the new base. It returns the checkpoint, if one was needed.
func (t *turn) writeOut(ctx context.Context, project tree.Hash, merged merge.Result, writes bool, cause Cause) (string, error) {
	base, err := t.compare(ctx, t.head.Base, merged.Base)
	if err != nil || !writes && !base.any && !t.head.Held {
		return "", err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return "", err
	}
	next := checkpoint.Checkpoint{ID: checkpoint.NewID(), Reason: checkpoint.Apply, Root: t.present, Base: merged.Base, Minor: true, Summary: "apply to the project"}
	record := func(ctx context.Context) error { return t.append(ctx, next, cause) }
	if !writes {
		return next.ID, record(ctx)
	}
	ignored := t.ignored(ctx, t.present, project)
	return next.ID, t.project.transact(ctx, transaction{
		store: t.Store, batch: t.batch, rules: t.rules, record: record,
		keepTime: func(d tree.Delta) bool {
			return d.New.IsLeaf() && !d.Old.Same(d.New) && ignored.Ignored(d.Path, false)
		},
		entry: journalEntry{
			Sandbox: t.Name, Scope: t.Scope, Checkpoint: next.ID,
			From: project, To: merged.Root, OldBase: t.head.Base, NewBase: merged.Base,
		},
	})
}
