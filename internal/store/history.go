package store

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// each decodes a result of ids and bodies.
func (v tenantStore) each(result sqldb.Result, visit func(*checkpoint.Checkpoint)) error {
	var (
		id   string
		body []byte
	)
	return result.Each(func() error {
		c, err := v.decodeCheckpoint(id, body)
		if err == nil {
			visit(c)
		}
		return err
	}, &id, &body)
}

func (v tenantStore) one(result sqldb.Result) (found *checkpoint.Checkpoint, err error) {
	err = v.each(result, func(c *checkpoint.Checkpoint) { found = c })
	return found, err
}

func (v tenantStore) all(result sqldb.Result) (list []checkpoint.Checkpoint, err error) {
	if err := v.each(result, func(c *checkpoint.Checkpoint) { list = append(list, *c) }); err != nil {
		return nil, err
	}
	return list, nil
}

func (v tenantStore) get(ctx context.Context, q sqldb.Querier, id string) (*checkpoint.Checkpoint, error) {
	return v.one(q.Query(ctx, `SELECT id, body FROM checkpoints WHERE tenant = ? AND id = ?`, v.tenant, id))
}

func (v tenantStore) Get(ctx context.Context, id string) (*checkpoint.Checkpoint, error) {
	return v.get(ctx, v.db, id)
}

func (v tenantStore) Head(ctx context.Context, history string) (*checkpoint.Checkpoint, error) {
	// The outer join makes a lost head an error, and not an empty history.
	return v.one(v.db.Query(ctx, `SELECT t.head, c.body FROM threads t LEFT JOIN checkpoints c ON c.tenant = t.tenant AND c.id = t.head
		WHERE t.tenant = ? AND t.thread = ? AND length(t.head) > 0`, v.tenant, history))
}

// labelKey returns the hash under which a label is indexed, since a label may be longer than an index allows.
func labelKey(label string) any {
	if label == "" {
		return nil
	}
	sum := tree.Sum([]byte(label))
	return sum[:]
}

func (v tenantStore) Labelled(ctx context.Context, history, label string) (*checkpoint.Checkpoint, error) {
	return v.one(v.db.Query(ctx, `SELECT id, body FROM checkpoints WHERE tenant = ? AND thread = ? AND label = ? ORDER BY seq DESC LIMIT 1`,
		v.tenant, history, labelKey(label)))
}

func (v tenantStore) newest(ctx context.Context, history string, n int) sqldb.Result {
	return v.db.Query(ctx, `SELECT id, body FROM checkpoints WHERE tenant = ? AND thread = ? ORDER BY seq DESC LIMIT ?`, v.tenant, history, max(n, 0))
}

func (v tenantStore) Recent(ctx context.Context, history string, n int) ([]checkpoint.Checkpoint, error) {
	return v.all(v.newest(ctx, history, n))
}

func (v tenantStore) Walk(ctx context.Context, history string, n int, visit func(checkpoint.Checkpoint) bool) error {
	var (
		id   string
		body []byte
	)
	err := v.newest(ctx, history, n).Each(func() error {
		c, err := v.decodeCheckpoint(id, body)
		if err == nil && !visit(*c) {
			return fs.SkipAll
		}
		return err
	}, &id, &body)
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}

// chain queries all checkpoints of a history, oldest first.
func (v tenantStore) chain(ctx context.Context, history string) sqldb.Result {
	return v.db.Query(ctx, `SELECT id, body FROM checkpoints WHERE tenant = ? AND thread = ? ORDER BY seq`, v.tenant, history)
}

func (v tenantStore) List(ctx context.Context, history string) ([]checkpoint.Checkpoint, error) {
	list, err := v.all(v.chain(ctx, history))
	slices.SortFunc(list, func(a, b checkpoint.Checkpoint) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.ID, b.ID))
	})
	return list, err
}

func (v tenantStore) Append(ctx context.Context, c checkpoint.Checkpoint, expectedHead string, lease checkpoint.Lease, batch checkpoint.Batch) error {
	if err := c.Validate(); err != nil {
		return err
	}
	return v.commitWith(ctx, batch, func(tx sqldb.Tx, added *int64) error {
		if err := v.requireStored(ctx, tx, rootsOf(&c)); err != nil {
			return err
		}
		head, _, err := v.checkWriter(ctx, tx, c.History, lease)
		if err != nil {
			return err
		}
		known, err := tx.Query(ctx, `SELECT 1 FROM checkpoints WHERE tenant = ? AND id = ?`, v.tenant, c.ID).One(new(int))
		switch {
		case err != nil:
			return err
		case known:
			return checkpoint.ErrDuplicateID.Errorf("there is already a checkpoint %q", c.ID)
		case head != expectedHead:
			return checkpoint.ErrStaleHead.Errorf("the head of %q is %q, not %q; try again", c.History, head, expectedHead)
		case c.Parent != expectedHead:
			return checkpoint.ErrParentMismatch.Errorf("the parent %q is not the head %q", c.Parent, expectedHead)
		}
		size := *added
		*added = 0
		return v.insertHead(ctx, tx, &c, size)
	})
}

func (v tenantStore) requireStored(ctx context.Context, tx sqldb.Tx, ids []objectID) error {
	for _, id := range ids {
		_, found, err := v.lookup(ctx, tx, id)
		if err != nil {
			return err
		}
		if !found {
			return checkpoint.ErrInvalidEntry.Errorf("the %s %s is not stored", id.kind(), id.hash())
		}
	}
	return nil
}

func (v tenantStore) insertHead(ctx context.Context, tx sqldb.Tx, c *checkpoint.Checkpoint, added int64) error {
	var last int64
	_, err := tx.Query(ctx, `SELECT seq FROM checkpoints WHERE tenant = ? AND thread = ? ORDER BY seq DESC LIMIT 1`, v.tenant, c.History).One(&last)
	if err != nil {
		return err
	}
	err = tx.Exec(ctx, `INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?)`,
		v.tenant, c.ID, c.History, last+1, labelKey(c.Label), added, v.encodeCheckpoint(c))
	if err != nil {
		return err
	}
	return v.moveHead(ctx, tx, c.History, c.ID)
}

func (v tenantStore) moveHead(ctx context.Context, tx sqldb.Tx, history, id string) error {
	return tx.Exec(ctx, `UPDATE threads SET head = ? WHERE tenant = ? AND thread = ?`, id, v.tenant, history)
}

func (v tenantStore) Fork(ctx context.Context, from, history string, lease checkpoint.Lease) (*checkpoint.Checkpoint, error) {
	var root *checkpoint.Checkpoint
	err := v.commitWith(ctx, nil, func(tx sqldb.Tx, _ *int64) error {
		head, now, err := v.checkWriter(ctx, tx, history, lease)
		if err != nil {
			return err
		}
		source, err := v.get(ctx, tx, from)
		switch {
		case err != nil:
			return err
		case source == nil:
			return errs.NotFound.Errorf("there is no checkpoint %q; call history to list them", from)
		case head != "":
			return checkpoint.ErrStaleHead.Errorf("%q already has checkpoints; fork to a new name", history)
		}
		root = &checkpoint.Checkpoint{
			ID: checkpoint.NewID(), History: history, CreatedAt: now, Reason: checkpoint.ForkRoot, Summary: "forked from " + from,
			AutoPullPaused: true, Root: source.Root, Base: source.Base, Applies: source.Applies, Conversation: source.Conversation, Artifacts: source.Artifacts,
		}
		return v.insertHead(ctx, tx, root, 0)
	})
	if err != nil {
		return nil, err
	}
	return root, nil
}

// edit runs change in a durable transaction, if the lease is live.
func (v tenantStore) edit(ctx context.Context, history string, lease checkpoint.Lease, change func(tx sqldb.Tx, head string) error) error {
	return v.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
		head, _, err := v.checkWriter(ctx, tx, history, lease)
		if err != nil {
			return err
		}
		return change(tx, head)
	})
}

func (v tenantStore) DeleteHead(ctx context.Context, history, id string, lease checkpoint.Lease) error {
	return v.edit(ctx, history, lease, func(tx sqldb.Tx, head string) error {
		if head == "" || head != id {
			return checkpoint.ErrNotHead.Errorf("%q is not the newest checkpoint of %q", id, history)
		}
		if err := deleteRows(ctx, tx, "checkpoints", v.tenant, []string{id}, plainKey); err != nil {
			return err
		}
		// The order tells the parent even when the head's own record is damaged.
		var parent string
		_, err := tx.Query(ctx, `SELECT id FROM checkpoints WHERE tenant = ? AND thread = ? ORDER BY seq DESC LIMIT 1`, v.tenant, history).One(&parent)
		if err != nil {
			return err
		}
		return v.moveHead(ctx, tx, history, parent)
	})
}

// DeleteHistory keeps the history's row, because the fence of its leases must never decrease.
func (v tenantStore) DeleteHistory(ctx context.Context, history string, lease checkpoint.Lease) error {
	return v.edit(ctx, history, lease, func(tx sqldb.Tx, _ string) error {
		if err := tx.Exec(ctx, `DELETE FROM checkpoints WHERE tenant = ? AND thread = ?`, v.tenant, history); err != nil {
			return err
		}
		return v.moveHead(ctx, tx, history, "")
	})
}

func (v tenantStore) Pin(ctx context.Context, name string, roots []tree.Hash, batch checkpoint.Batch) error {
	return v.commitWith(ctx, batch, func(tx sqldb.Tx, _ *int64) error {
		if len(roots) == 0 {
			return tx.Exec(ctx, `DELETE FROM pins_2 WHERE tenant = ? AND name = ?`, v.tenant, name)
		}
		if err := v.requireStored(ctx, tx, pinnedObjects(roots)); err != nil {
			return err
		}
		return tx.Exec(ctx, `INSERT INTO pins_2 VALUES (?, ?, ?) ON CONFLICT (tenant, name) DO UPDATE SET body = excluded.body`,
			v.tenant, name, v.encodePin(name, roots))
	})
}

// pinnedObjects passes over the zero hash, which as a base stands for nothing.
func pinnedObjects(roots []tree.Hash) []objectID {
	return slices.DeleteFunc(treeObjects(roots...), func(id objectID) bool { return id.hash() == tree.Hash{} })
}

func (v tenantStore) Pinned(ctx context.Context, name string) ([]tree.Hash, error) {
	var body []byte
	if found, err := v.db.Query(ctx, `SELECT body FROM pins_2 WHERE tenant = ? AND name = ?`, v.tenant, name).One(&body); !found || err != nil {
		return nil, err
	}
	return v.decodePin(name, body)
}

func (v tenantStore) BlobReferences(ctx context.Context) ([]checkpoint.Reference, error) {
	unlock, err := v.holdOffSweeps(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	list, err := v.all(v.db.Query(ctx, `SELECT id, body FROM checkpoints WHERE tenant = ?`, v.tenant))
	if err != nil {
		return nil, err
	}
	counts := map[string]int{}
	for _, c := range list {
		keys := map[string]bool{}
		for _, a := range c.Artifacts {
			keys[a.BlobKey] = true
		}
		err := newWalker(v.Tree, func(id objectID) error {
			if !id.isTree() {
				keys[checkpoint.FileKey(id.hash())] = true
			}
			return nil
		}).walk(ctx, treeObjects(c.Root)...)
		if err != nil {
			return nil, err
		}
		for key := range keys {
			counts[key]++
		}
	}
	var references []checkpoint.Reference
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		references = append(references, checkpoint.Reference{Key: key, References: counts[key]})
	}
	return references, nil
}
