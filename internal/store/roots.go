package store

import (
	"context"
	"fmt"

	"sandbox-mcp/internal/store/sqldb"
)

// A rootOwner is a checkpoint or a pin, with the objects that it refers to directly.
type rootOwner struct {
	checkpoint string // "" for a pin
	roots      []objectID
}

// A rootSet is all the checkpoints and pins that keep a tenant's objects alive, with any damage found in their rows.
type rootSet struct {
	owners      []rootOwner
	checkpoints int
	damage      []Damage
}

func (s *Store) tenants(ctx context.Context) ([]string, error) {
	return sqldb.Column[string](s.db.Query(ctx, `SELECT tenant FROM threads UNION SELECT tenant FROM packs UNION SELECT tenant FROM pins
		UNION SELECT tenant FROM checkpoints ORDER BY 1`))
}

// readRoots reads a tenant's checkpoints and pins from one snapshot of the database, and checks their rows.
func (v tenantStore) readRoots(ctx context.Context) (c rootSet, err error) {
	err = v.db.Snapshot(ctx, func(q sqldb.Querier) error {
		newest, err := v.addCheckpointRoots(ctx, q, &c)
		if err != nil {
			return err
		}
		if err := v.checkHeads(ctx, q, &c, newest); err != nil {
			return err
		}
		return v.addPinRoots(ctx, q, &c)
	})
	return c, err
}

func (v tenantStore) damageTo(kind, subject, problem string, checkpoints ...string) Damage {
	return Damage{Tenant: v.tenant, Kind: kind, Subject: subject, Problem: problem, Checkpoints: checkpoints}
}

// addCheckpointRoots adds every checkpoint, and checks that each history is an unbroken chain. It returns the id of
// each history's last checkpoint.
func (v tenantStore) addCheckpointRoots(ctx context.Context, q sqldb.Querier, into *rootSet) (newest map[string]string, err error) {
	var (
		id, history string
		label, body []byte
	)
	newest = map[string]string{}
	report := func(id, problem string) { into.damage = append(into.damage, v.damageTo("checkpoint", id, problem, id)) }
	return newest, q.Query(ctx, `SELECT id, thread, label, body FROM checkpoints WHERE tenant = ? ORDER BY thread, seq`, v.tenant).Each(func() error {
		previous := newest[history]
		newest[history] = id
		into.checkpoints++
		c, _ := v.decodeCheckpoint(id, body)
		if c == nil {
			report(id, "its record fails its checksum")
			return nil
		}
		into.owners = append(into.owners, rootOwner{id, rootsOf(c)})
		switch wantLabel, _ := labelKey(c.Label).([]byte); {
		case c.History != history || string(wantLabel) != string(label):
			report(id, "it is filed under the wrong history or label")
		case c.Parent != previous && c.Parent != "":
			report(c.Parent, fmt.Sprintf("its record is missing, though it is the parent of %s", id))
		case c.Parent != previous:
			report(id, "it is out of order in its history")
		}
		return nil
	}, &id, &history, &label, &body)
}

func (v tenantStore) checkHeads(ctx context.Context, q sqldb.Querier, into *rootSet, newest map[string]string) error {
	var history, head string
	err := q.Query(ctx, `SELECT thread, head FROM threads WHERE tenant = ?`, v.tenant).Each(func() error {
		if head == "" {
			return nil
		}
		if head != newest[history] {
			into.damage = append(into.damage, v.damageTo("thread", history, fmt.Sprintf("the record of its head %s is missing", head), head))
		}
		delete(newest, history)
		return nil
	}, &history, &head)
	for history, id := range newest {
		into.damage = append(into.damage, v.damageTo("thread", history, "it has checkpoints but no head", id))
	}
	return err
}

func (v tenantStore) addPinRoots(ctx context.Context, q sqldb.Querier, into *rootSet) error {
	var (
		name string
		body []byte
	)
	return q.Query(ctx, `SELECT name, body FROM pins WHERE tenant = ?`, v.tenant).Each(func() error {
		if roots, err := v.decodePin(name, body); err != nil {
			into.damage = append(into.damage, v.damageTo("pin", name, "it fails its checksum"))
		} else {
			into.owners = append(into.owners, rootOwner{roots: pinnedObjects(roots)})
		}
		return nil
	}, &name, &body)
}
