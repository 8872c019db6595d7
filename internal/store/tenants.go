package store

import (
	"context"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
)

// dbFor returns the database as a tenant's calls use it: in turns with the others. The local person waits for none.
func (s *Store) dbFor(tenant string) sqldb.DB {
	if tenant == "" {
		return s.db
	}
	return sqldb.InTurns(s.db, s.turns, tenant)
}

func (v tenantStore) Size(ctx context.Context) (size int64, err error) {
	_, err = v.db.Query(ctx, `SELECT CAST((SELECT COALESCE(SUM(size), 0) FROM packs WHERE tenant = ?) +
		(SELECT COALESCE(SUM(length(body)), 0) FROM checkpoints WHERE tenant = ?) AS BIGINT)`, v.tenant, v.tenant).One(&size)
	return size, err
}

func (v tenantStore) Collect(ctx context.Context) error {
	if may, err := v.mayCollect(ctx); !may {
		return err
	}
	unlock, err := v.locks.Lock(ctx, maintenanceLock, record.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	now, err := v.now(ctx, v.db)
	if err != nil {
		return err
	}
	return (&collection{store: v.Store, cutoff: now.UnixNano()}).collectTenant(ctx, v.forTenant(v.tenant))
}
