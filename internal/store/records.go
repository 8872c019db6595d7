package store

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// records implements record.Store.
type records struct {
	store      *Store
	durability sqldb.Durability
}

// RelaxedRecords is [Store.Records] for what a power cut may lose. Its writes cost no sync.
func (s *Store) RelaxedRecords() record.Store { return records{s, sqldb.Relaxed} }

func decodeRecord(key record.Key, body []byte) ([]byte, error) {
	value, ok := stripChecksum(body, key.Kind, key.Tenant, key.ID)
	if !ok {
		return nil, errs.Corrupt.Errorf("the %s record %q is damaged; %s", key.Kind, key.ID, verifyRemedy)
	}
	return value, nil
}

func readRecord(ctx context.Context, q sqldb.Querier, key record.Key) (body []byte, found bool, err error) {
	found, err = q.Query(ctx, `SELECT body FROM records_2 WHERE kind = ? AND tenant = ? AND id = ?`, key.Kind, key.Tenant, key.ID).One(&body)
	return body, found, err
}

func (r records) Get(ctx context.Context, key record.Key) ([]byte, error) {
	body, found, err := readRecord(ctx, r.store.dbFor(key.Tenant), key)
	if !found || err != nil {
		return nil, err
	}
	return decodeRecord(key, body)
}

func (r records) List(ctx context.Context, prefix record.Key) ([]record.Row, error) {
	query, args := `SELECT kind, tenant, id, body FROM records_2 WHERE kind = ? AND tenant = ? AND id >= ?`, []any{prefix.Kind, prefix.Tenant, prefix.ID}
	if end, ok := prefixEnd(prefix.ID); ok {
		query, args = query+` AND id < ?`, append(args, end)
	}
	return collectRecords(r.store.dbFor(prefix.Tenant).Query(ctx, query+` ORDER BY id`, args...))
}

// prefixEnd returns the least string above all that start with prefix, if there is one.
func prefixEnd(prefix string) (string, bool) {
	for strings.HasSuffix(prefix, "\xff") {
		prefix = prefix[:len(prefix)-1]
	}
	if prefix == "" {
		return "", false
	}
	end := []byte(prefix)
	end[len(end)-1]++
	return string(end), true
}

func (r records) ListAll(ctx context.Context, kind string) ([]record.Row, error) {
	return collectRecords(r.store.db.Query(ctx, `SELECT kind, tenant, id, body FROM records_2 WHERE kind = ? ORDER BY tenant, id`, kind))
}

// collectRecords returns the good rows beside the errors of the damaged ones.
func collectRecords(result sqldb.Result) (rows []record.Row, err error) {
	var (
		key     record.Key
		body    []byte
		damaged error
	)
	err = result.Each(func() error {
		value, err := decodeRecord(key, body)
		damaged = errors.Join(damaged, err)
		if err == nil {
			rows = append(rows, record.Row{Key: key, Value: value})
		}
		return nil
	}, &key.Kind, &key.Tenant, &key.ID, &body)
	return rows, errors.Join(err, damaged)
}

func (r records) Update(ctx context.Context, key record.Key, change func(old []byte) ([]byte, error)) error {
	return r.store.dbFor(key.Tenant).Write(ctx, r.durability, func(tx sqldb.Tx) error {
		if err := r.store.lockInTx(ctx, tx, "record", key.Kind, key.Tenant, key.ID); err != nil {
			return err
		}
		body, found, err := readRecord(ctx, tx, key)
		if err != nil {
			return err
		}
		old, whole := stripChecksum(body, key.Kind, key.Tenant, key.ID)
		if found && !whole {
			old = []byte{}
		}
		value, err := change(bytes.Clone(old))
		switch {
		case err != nil:
			return err
		case value == nil:
			return tx.Exec(ctx, `DELETE FROM records_2 WHERE kind = ? AND tenant = ? AND id = ?`, key.Kind, key.Tenant, key.ID)
		case whole && bytes.Equal(old, value):
			return nil // A transaction that writes nothing costs no sync.
		}
		return tx.Exec(ctx, `INSERT INTO records_2 VALUES (?, ?, ?, ?) ON CONFLICT (kind, tenant, id) DO UPDATE SET body = excluded.body`,
			key.Kind, key.Tenant, key.ID, appendChecksum(value, key.Kind, key.Tenant, key.ID))
	})
}

func (r records) Lock(ctx context.Context, name string, mode record.LockMode) (func(), error) {
	return r.store.locks.Lock(ctx, "named/"+name, mode)
}

func (r records) TryLock(ctx context.Context, name string, mode record.LockMode) (func(), error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return r.store.locks.Try("named/"+name, mode)
}

func (r records) Now(ctx context.Context) (time.Time, error) { return r.store.now(ctx, r.store.db) }
