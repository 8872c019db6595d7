package store

import (
	"context"
	"crypto/rand"
	"encoding/hex"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/store/sqldb"
)

// formatVersion covers the schema, the rows' encodings and the packs. The table meta keeps its first
// two columns in every version, so that any program can tell that a store is too new for it.
const formatVersion = 1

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

CREATE TABLE IF NOT EXISTS records (
	kind BYTEA NOT NULL, tenant BYTEA NOT NULL, id BYTEA NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (kind, tenant, id)) CLUSTERED;
CREATE TABLE IF NOT EXISTS audit (
	tenant BYTEA NOT NULL, seq BIGINT NOT NULL, total BIGINT NOT NULL, at BIGINT NOT NULL,
	project BYTEA NOT NULL, sandbox BYTEA NOT NULL, kind BYTEA NOT NULL, decision BYTEA NOT NULL,
	body BYTEA NOT NULL, PRIMARY KEY (tenant, seq)) CLUSTERED;
`

// identify returns the store's id, and first creates the tables if there are none.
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
	return s.readFormat(ctx)
}

// readFormat returns the store's id, if this program can use the store.
func (s *Store) readFormat(ctx context.Context) (id string, err error) {
	var format int64
	if _, err := s.db.Query(ctx, `SELECT format FROM meta`).One(&format); err != nil {
		return "", err
	}
	if format > formatVersion {
		return "", errs.Unavailable.Errorf("the store has format version %d, which is newer than the version %d that this program reads; "+
			"upgrade sandbox-mcp, or choose another state folder with --state-dir", format, formatVersion)
	}
	if _, err := s.db.Query(ctx, `SELECT id FROM meta`).One(&id); err != nil {
		return "", err
	}
	if raw, err := hex.DecodeString(id); err != nil || len(raw) == 0 || format != formatVersion {
		return "", errs.Corrupt.Errorf("the store's table meta is damaged; put back a backup of the database")
	}
	return id, nil
}

func randomHex(bytes int) string {
	raw := make([]byte, bytes)
	rand.Read(raw)
	return hex.EncodeToString(raw)
}
