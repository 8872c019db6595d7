package store

import (
	"context"
	"slices"

	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
)

func (v tenantStore) Prune(ctx context.Context, history string, lease checkpoint.Lease, rule checkpoint.PruneRule) ([]string, error) {
	var chain []*checkpoint.Checkpoint
	err := v.each(v.chain(ctx, history), func(c *checkpoint.Checkpoint) {
		c.Conversation = nil
		chain = append(chain, c)
	})
	if err != nil {
		return nil, err
	}
	drop, err := v.planPrune(ctx, chain, rule)
	if err != nil {
		return nil, err
	}
	inherited, err := v.inheritedBytes(ctx, chain, drop)
	if err != nil {
		return nil, err
	}
	var dropped []string
	err = v.edit(ctx, history, lease, func(tx sqldb.Tx, head string) error {
		if len(chain) > 0 && head != chain[len(chain)-1].ID {
			return checkpoint.ErrStaleHead.Errorf("%q changed while it was being pruned; try again", history)
		}
		parent := ""
		for _, c := range chain {
			if drop[c.ID] {
				dropped = append(dropped, c.ID)
				continue
			}
			if drop[c.Parent] {
				if err := v.reparent(ctx, tx, c.ID, parent); err != nil {
					return err
				}
			}
			parent = c.ID
		}
		if inherited > 0 {
			if err := tx.Exec(ctx, `UPDATE checkpoints SET added = added + ? WHERE tenant = ? AND id = ?`, inherited, v.tenant, head); err != nil {
				return err
			}
		}
		return deleteRows(ctx, tx, "checkpoints", v.tenant, dropped, plainKey)
	})
	if err != nil {
		return nil, err
	}
	return dropped, nil
}

func (v tenantStore) reparent(ctx context.Context, tx sqldb.Tx, id, parent string) error {
	c, err := v.get(ctx, tx, id)
	if err != nil || c == nil {
		return err
	}
	c.Parent, c.ParentPruned, c.Edited = parent, true, nil // It now stands for the dropped steps too.
	return tx.Exec(ctx, `UPDATE checkpoints SET body = ? WHERE tenant = ? AND id = ?`, v.encodeCheckpoint(c), v.tenant, id)
}

// protected returns the ids of the checkpoints that no rule drops. The chain is oldest first.
func protected(chain []*checkpoint.Checkpoint, keepRecent int) map[string]bool {
	keep := map[string]bool{}
	met := map[checkpoint.Reason]bool{}
	for i, c := range slices.Backward(chain) {
		latest := !met[c.Reason]
		met[c.Reason] = true
		kept := c.Label != "" || len(chain)-i <= max(keepRecent, 1)
		switch c.Reason {
		case checkpoint.Named, checkpoint.Initial, checkpoint.Setup, checkpoint.ForkRoot:
			kept = true
			keep[c.Parent] = keep[c.Parent] || c.Reason == checkpoint.Setup // Their difference is what the set-up wrote.
		case checkpoint.Restore, checkpoint.Pull, checkpoint.Apply:
			kept = kept || latest
			keep[c.Undo] = keep[c.Undo] || latest
		}
		keep[c.ID] = keep[c.ID] || kept
	}
	return keep
}

// planPrune returns the ids to drop.
func (v tenantStore) planPrune(ctx context.Context, chain []*checkpoint.Checkpoint, rule checkpoint.PruneRule) (map[string]bool, error) {
	now, err := v.now(ctx, v.db)
	if err != nil {
		return nil, err
	}
	keep, drop := protected(chain, rule.KeepRecent), map[string]bool{}
	var kept, candidates []*checkpoint.Checkpoint
	for _, c := range chain {
		switch {
		case keep[c.ID]:
			kept = append(kept, c)
		case rule.MaxAge > 0 && now.Sub(c.CreatedAt) > rule.MaxAge:
			drop[c.ID] = true
		default:
			candidates = append(candidates, c)
		}
	}
	over, err := v.overBudget(ctx, kept, candidates, rule.MaxBytes)
	for _, c := range over {
		drop[c.ID] = true
	}
	return drop, err
}

// overBudget returns the oldest candidates that must be dropped, so that the others keep at most budget bytes alive
// beyond what kept does.
func (v tenantStore) overBudget(ctx context.Context, kept, candidates []*checkpoint.Checkpoint, budget int64) ([]*checkpoint.Checkpoint, error) {
	if budget <= 0 || len(candidates) == 0 {
		return nil, nil
	}
	var total, used int64
	_, err := v.db.Query(ctx, `SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM packs WHERE tenant = ?`, v.tenant).One(&total)
	if err != nil || total <= budget {
		return nil, err
	}
	w, err := v.walkerBeyond(ctx, kept, &used)
	if err != nil {
		return nil, err
	}
	for i, c := range slices.Backward(candidates) {
		if err := w.walk(ctx, rootsOf(c)...); err != nil {
			return nil, err
		}
		if used > budget {
			return candidates[:i+1], nil
		}
	}
	return nil, nil
}

// walkerBeyond returns a walker that adds to used the stored bytes of each object that kept does not reach.
func (v tenantStore) walkerBeyond(ctx context.Context, kept []*checkpoint.Checkpoint, used *int64) (*walker, error) {
	w := v.newChunkWalker(v.cached, func(error) error { return nil }) // Damage must not let a history grow without bound.
	if err := w.findLarge(ctx, v); err != nil {
		return nil, err
	}
	for _, c := range kept {
		if err := w.walk(ctx, rootsOf(c)...); err != nil {
			return nil, err
		}
	}
	w.visit = func(id objectID) error {
		at, _, err := v.lookup(ctx, v.db, id)
		*used += at.length
		return err
	}
	return w, nil
}

// inheritedBytes returns how much of what the dropped checkpoints added is still needed by the others, as most chunks of
// a large file are. Those bytes must go on counting towards [Store.HistoryUse]. A small amount is not worth the walk.
func (v tenantStore) inheritedBytes(ctx context.Context, chain []*checkpoint.Checkpoint, drop map[string]bool) (int64, error) {
	if len(drop) == 0 {
		return 0, nil
	}
	var (
		id                 string
		each, added, freed int64
	)
	err := v.db.Query(ctx, `SELECT id, added FROM checkpoints WHERE tenant = ? AND thread = ?`, v.tenant, chain[0].History).Each(func() error {
		if drop[id] {
			added += each
		}
		return nil
	}, &id, &each)
	if err != nil || added < pack.FrameSize {
		return 0, err
	}
	w, err := v.walkerBeyond(ctx, slices.DeleteFunc(slices.Clone(chain), func(c *checkpoint.Checkpoint) bool { return drop[c.ID] }), &freed)
	for i := 0; i < len(chain) && err == nil; i++ {
		err = w.walk(ctx, rootsOf(chain[i])...)
	}
	return max(added-freed, 0), err
}
