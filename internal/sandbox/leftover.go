package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
)

// A leftover is an environment that could not be deleted, because its engine was out of reach when its sandbox went on
// elsewhere or was destroyed. It never serves a sandbox again. Its JSON form is part of the state format.
type leftover struct {
	Record record `json:"record"`
	// Saved is the workspace from which the sandbox went on. It is zero if nothing in the environment is wanted.
	Saved tree.Hash `json:"saved,omitzero"`
}

func (rs records) leftovers() recordstore.Table[leftover] {
	return recordstore.NewTable[leftover](rs.store.Records(), "leftover")
}

func (r record) leftoverID() string { return r.Key + "/" + r.Build }

// leave records that r's environment is left where it is. Unless the work is given up, a clean-up looks into it first.
func (rs records) leave(ctx context.Context, r record, givenUp bool) error {
	left := leftover{Record: r}
	if !givenUp && r.Bind == "" {
		var err error
		if left.Saved, err = rs.newestRoot(ctx, r.identity); err != nil {
			return err
		}
	}
	return rs.leftovers().Put(ctx, r.Tenant, r.leftoverID(), left)
}

// isLeftover reports whether the environment whose labels hold r is one. In doubt it is not, and so keeps its work.
func (rs records) isLeftover(ctx context.Context, r record) bool {
	left, _ := rs.leftovers().Get(ctx, r.Tenant, r.leftoverID())
	return left != nil
}

// isLeftoverThere reports whether the environment that has r's key in its engine is a leftover.
func (o *owner) isLeftoverThere(ctx context.Context, r record) bool {
	return slices.ContainsFunc(o.labelledIn(ctx, o.engines.newListing(), r.Engine), func(there record) bool {
		return there.Key == r.Key && o.records.isLeftover(ctx, there)
	})
}

// newestRoot is zero for a sandbox with no history.
func (rs records) newestRoot(ctx context.Context, id identity) (tree.Hash, error) {
	newest, err := rs.history(id).Recent(ctx, 1)
	if len(newest) == 0 {
		return tree.Hash{}, err
	}
	return newest[0].Root, err
}

// collectLeftovers deletes those that can be reached now, and says what became of each.
func (cl *Cleaner) collectLeftovers(ctx context.Context, list *listing, dryRun bool) (notes []string, _ error) {
	all, err := cl.records.leftovers().ListAll(ctx)
	if err != nil || len(all) == 0 {
		return nil, err
	}
	own, err := cl.owner.store.Identity(ctx)
	if err != nil {
		return nil, err
	}
	for _, left := range all {
		if cl.engines.isOriginals(own, left.Record) {
			continue
		}
		outcome, err := cl.collectLeftover(ctx, left, list, dryRun)
		if err != nil {
			outcome = fmt.Sprintf("is still left there: %v", err)
		}
		if r := left.Record; outcome != "" {
			notes = append(notes, fmt.Sprintf("A former environment of the sandbox %q, %s in %s, %s", r.Name, r.Key, r.Engine.Provider, outcome))
		}
	}
	return notes, ctx.Err()
}

// collectLeftover returns the end of a sentence about the environment, or "" if that is gone already.
func (cl *Cleaner) collectLeftover(ctx context.Context, left leftover, list *listing, dryRun bool) (outcome string, _ error) {
	r := left.Record
	if _, err := list.environments(ctx, r.Engine); err != nil {
		return "", err
	}
	// The sandbox may come back to that engine with the same key, so the engine is asked again under its lock.
	unlock, err := cl.records.tryLock(ctx, sandboxLock, r.identity)
	if unlock == nil {
		return "is still left there, since the sandbox is busy; try again.", err
	}
	defer unlock()
	current, errRecord := cl.records.get(ctx, r.identity)
	environments, err := cl.engines.newListing().environments(ctx, r.Engine)
	if err = errors.Join(errRecord, err); err != nil {
		return "", err
	}
	isThere := slices.ContainsFunc(environments, func(env provider.Environment) bool {
		return env.ID == r.Key && env.Labels[provider.LabelBuild] == r.Build
	})
	// The sandbox still has it if the process that left it got no further.
	inUse := current != nil && current.Phase != evicted && current.leftoverID() == r.leftoverID()
	switch {
	case dryRun && isThere && !inUse:
		return "would be deleted.", nil
	case dryRun:
		return "", nil
	case isThere && !inUse:
		outcome = "was deleted."
		former := r.renamed()
		if current != nil && left.Saved != (tree.Hash{}) {
			if kept, err := cl.teardown.keepIfNewer(ctx, former, left.Saved); err != nil {
				return "", err
			} else if kept {
				outcome += fmt.Sprintf(" It had changed since its last checkpoint, so its files are now the sandbox %q.", former.Name)
			}
		}
		if err := cl.teardown.deleteEnvironment(ctx, former); err != nil {
			return "", err
		}
	}
	return outcome, cl.records.leftovers().Delete(ctx, r.Tenant, r.leftoverID())
}

// keepIfNewer saves an environment that has no record. Unless its workspace is the saved one, it becomes an evicted sandbox.
func (td *teardown) keepIfNewer(ctx context.Context, r record, saved tree.Hash) (kept bool, _ error) {
	if earlier, err := td.records.get(ctx, r.identity); err != nil || earlier != nil {
		return earlier != nil, err
	}
	r.Setup, r.DeleteWhenUnused = "", false
	if err := td.save(ctx, r); err != nil {
		return false, err
	}
	root, err := td.records.newestRoot(ctx, r.identity)
	if err != nil {
		return false, err
	}
	if root == saved || root == (tree.Hash{}) {
		return false, errors.Join(td.homes.delete(ctx, r.identity), td.records.history(r.identity).Delete(ctx))
	}
	r.Phase = evicted
	return true, td.records.put(ctx, r)
}
