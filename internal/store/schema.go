package store

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"

	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// formatVersion covers the schema, the rows' encodings, the records' JSON and the packs. The table meta keeps
// its first two columns in every version, so that any program can tell that a store is too new for it.
const formatVersion = 2

// The schema calls a history a "thread". That name is part of the format: it is also in the name of a lock, and in
// the kinds of damage that Verify reports.
const schema = `
CREATE TABLE IF NOT EXISTS meta (
	one INTEGER PRIMARY KEY, format BIGINT NOT NULL, id BYTEA NOT NULL, tidied BIGINT NOT NULL);

CREATE TABLE IF NOT EXISTS packs (
	id SERIAL_KEY, tenant BYTEA NOT NULL, name BYTEA, size BIGINT NOT NULL, created BIGINT NOT NULL, data BYTEA);
CREATE UNIQUE INDEX IF NOT EXISTS packs_by_name ON packs (name) WHERE name IS NOT NULL;
CREATE INDEX IF NOT EXISTS packs_by_tenant ON packs (tenant, id, size);

CREATE TABLE IF NOT EXISTS objects (
	tenant BYTEA NOT NULL, id BYTEA NOT NULL, size BIGINT NOT NULL,
	pack BIGINT NOT NULL, start BIGINT NOT NULL, length BIGINT NOT NULL, PRIMARY KEY (tenant, id)) CLUSTERED;
CREATE TABLE IF NOT EXISTS damaged (
	tenant BYTEA NOT NULL, id BYTEA NOT NULL, PRIMARY KEY (tenant, id)) CLUSTERED;
CREATE TABLE IF NOT EXISTS sweeps (
	tag BYTEA PRIMARY KEY, total BIGINT NOT NULL) CLUSTERED;

CREATE TABLE IF NOT EXISTS threads (
	tenant BYTEA NOT NULL, thread BYTEA NOT NULL, head BYTEA NOT NULL,
	fence BIGINT NOT NULL, token BYTEA NOT NULL, expires BIGINT NOT NULL, PRIMARY KEY (tenant, thread)) CLUSTERED;
CREATE TABLE IF NOT EXISTS checkpoints (
	tenant BYTEA NOT NULL, id BYTEA NOT NULL, thread BYTEA NOT NULL, seq BIGINT NOT NULL,
	label BYTEA, added BIGINT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (tenant, id));
CREATE UNIQUE INDEX IF NOT EXISTS checkpoints_by_thread ON checkpoints (tenant, thread, seq);
CREATE INDEX IF NOT EXISTS checkpoints_by_label ON checkpoints (tenant, thread, label, seq) WHERE label IS NOT NULL;
CREATE TABLE IF NOT EXISTS pins (
	tenant BYTEA NOT NULL, name BYTEA NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (tenant, name)) CLUSTERED;

CREATE TABLE IF NOT EXISTS records_2 (
	kind BYTEA NOT NULL, tenant BYTEA NOT NULL, id BYTEA NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (kind, tenant, id)) CLUSTERED;
CREATE TABLE IF NOT EXISTS audit (
	tenant BYTEA NOT NULL, seq BIGINT NOT NULL, total BIGINT NOT NULL, at BIGINT NOT NULL,
	project BYTEA NOT NULL, sandbox BYTEA NOT NULL, kind BYTEA NOT NULL, decision BYTEA NOT NULL,
	body BYTEA NOT NULL, PRIMARY KEY (tenant, seq)) CLUSTERED;
`

// identify returns the store's id, and first creates the tables if there are none, or upgrades them.
func (s *Store) identify(ctx context.Context) (string, error) {
	exists, err := s.db.HasTable(ctx, "meta")
	if err == nil && !exists {
		err = s.db.Create(ctx, schema, func(tx sqldb.Tx) error {
			now, err := s.now(ctx, tx)
			if err != nil {
				return err
			}
			return tx.Exec(ctx, `INSERT INTO meta VALUES (1, ?, ?, ?) ON CONFLICT DO NOTHING`, formatVersion, randomHex(8), now.UnixNano())
		})
	}
	if err != nil {
		return "", err
	}
	id, format, err := s.readFormat(ctx)
	if err != nil || format == formatVersion {
		return id, err
	}
	if err := s.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error { return upgrade(ctx, tx) }); err != nil {
		return "", fmt.Errorf("upgrade the store from format %d to %d: %w", format, formatVersion, err)
	}
	return id, nil
}

// upgrade takes a store from format 1 to 2, unless another process just has. Every row stays valid as it is.
//
// A program of format 1 would misread the new records, and it checks the version only when it starts. So the table of
// records is renamed, and an old program that is still running can neither apply nor open a sandbox. It can still
// checkpoint the sandboxes that it has open, whose guests no newer program talks to.
func upgrade(ctx context.Context, tx sqldb.Tx) error {
	first, err := tx.Query(ctx, `UPDATE meta SET format = 2 WHERE format = 1 RETURNING format`).One(new(int64))
	if err != nil || !first {
		return err
	}
	return tx.Exec(ctx, `ALTER TABLE records RENAME TO records_2`)
}

// readFormat returns the store's id and version, if this program can use the store.
func (s *Store) readFormat(ctx context.Context) (id string, format int64, err error) {
	if _, err := s.db.Query(ctx, `SELECT format FROM meta`).One(&format); err != nil {
		return "", 0, err
	}
	if format > formatVersion {
		return "", 0, errs.Unavailable.Errorf("the store has format version %d, which is newer than the version %d that this program reads; "+
			"upgrade sandbox-mcp, or choose another state folder with --state-dir", format, formatVersion)
	}
	if _, err := s.db.Query(ctx, `SELECT id FROM meta`).One(&id); err != nil {
		return "", 0, err
	}
	if raw, err := hex.DecodeString(id); err != nil || len(raw) == 0 || format < 1 {
		return "", 0, errs.Corrupt.Errorf("the store's table meta is damaged; put back a backup of the database")
	}
	return id, format, nil
}

func randomHex(bytes int) string {
	raw := make([]byte, bytes)
	rand.Read(raw)
	return hex.EncodeToString(raw)
}
