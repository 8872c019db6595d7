package store

import (
	"context"
	"errors"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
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
	c.Parent, c.Edited = parent, "" // It now stands for the dropped steps too.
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
	w := newWalker(func(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
		t, err := v.readTree(ctx, v.cached, hash)
		if errors.Is(err, errs.Corrupt) {
			return nil, nil // Damage must not let a history grow without bound.
		}
		return t, err
	}, nil)
	for _, c := range kept {
		if err := w.walk(ctx, rootsOf(c)...); err != nil {
			return nil, err
		}
	}
	w.visit = func(id objectID) error {
		at, _, err := v.lookup(ctx, v.db, id)
		used += at.length
		return err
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
