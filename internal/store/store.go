// Package store keeps checkpoints, records and the audit log: in SQLite and pack files in the state
// folder, or in PostgreSQL and S3. docs/design.md describes the format.
//
// A pack is durable before the transaction that indexes it, and that transaction also records the
// checkpoint, so a crash at any point leaves a valid store and at worst a pack that nothing names.
// Objects are checked against their hash and rows against a checksum whenever they are read.
package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/lock"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

const (
	defaultLease        = 120 * time.Second
	defaultAuditEntries = 100_000
	packFolderPrefix    = "packs-"
)

// Options say where a store is. Only Dir is needed.
type Options struct {
	Dir      string // the state folder; the store keeps to its subfolder "store"
	Database string // "" for SQLite, or postgres://…
	Blobs    string // "" for files, or s3://BUCKET[/PREFIX]?endpoint=URL&region=NAME

	Now           func() time.Time // in place of the database's clock
	LeaseDuration time.Duration    // 120 s if zero
	RenewAfter    time.Duration    // three eighths of LeaseDuration if zero
	AuditEntries  int              // how many to keep for each tenant; 100,000 if zero
}

// A Store is safe for parallel use, and any number of processes can open the same one.
type Store struct {
	options Options
	db      sqldb.DB
	turns   *budget.Budget // at db
	locks   *lock.Table
	bucket  pack.Bucket
	cached  pack.Bucket // the same packs behind a read cache, for every reader but Verify and GC
	codec   pack.Codec
	trees   *treeCache
	rows    rowCodec

	firstID     string // the id in the table meta, which every copy has too
	sharesPacks bool   // a copy of the database would use the same packs
	identity    atomic.Pointer[seenIdentity]

	filePath string      // of the embedded database
	file     os.FileInfo // nil for any other
	folderID fileid.ID   // of its folder; zero for any other

	damageFound atomic.Int64 // rises when this process finds damage, so that open batches learn of it

	mu       sync.Mutex // orders the start of a renewer against Close
	closing  context.Context
	stop     func()
	renewers sync.WaitGroup
}

// Open opens a store, and creates it if it is new.
func Open(ctx context.Context, options Options) (*Store, error) {
	options.LeaseDuration = cmp.Or(options.LeaseDuration, defaultLease)
	options.RenewAfter = cmp.Or(options.RenewAfter, options.LeaseDuration*3/8)
	options.AuditEntries = cmp.Or(options.AuditEntries, defaultAuditEntries)
	if options.Dir == "" || options.RenewAfter <= 0 || options.RenewAfter >= options.LeaseDuration || options.AuditEntries < 0 {
		return nil, errs.InvalidArgument.Errorf("a store needs a folder, room for audit entries, and leases that are renewed before they end")
	}
	s := &Store{options: options, turns: sqldb.NewTurns(), trees: newTreeCache(), rows: newRowCodec()}
	s.closing, s.stop = context.WithCancel(context.Background())
	if err := s.connect(ctx); err != nil {
		s.Close()
		return nil, err
	}
	// A store that cannot be written can still be read. What needs the identity asks again, and reports the failure.
	_, _ = s.Identity(ctx)
	return s, nil
}

func (s *Store) connect(ctx context.Context) error {
	dir, err := makeFolder(s.options.Dir)
	if err != nil {
		return errs.Unavailable.Errorf("cannot make the state folder: %w; make it writable, or choose another with --state-dir", err)
	}
	var id string
	switch scheme, _, _ := strings.Cut(s.options.Database, "://"); {
	case s.options.Database == "":
		id, err = s.connectSQLite(ctx, dir)
	case scheme == "postgres" || scheme == "postgresql":
		id, err = s.connectPostgres(ctx)
	default:
		err = errs.InvalidArgument.Errorf("store.database must be empty, for SQLite, or start with postgres://")
	}
	if err != nil {
		return err
	}
	// The store's id is in the path, so that two stores in one bucket never delete each other's packs as leftovers.
	folder := packFolderPrefix + id
	s.firstID, s.sharesPacks = id, s.options.Database != "" || s.options.Blobs != ""
	if s.options.Blobs == "" {
		if info, err := os.Lstat(filepath.Join(dir, folder)); err == nil && info.Mode()&fs.ModeSymlink != 0 {
			s.sharesPacks = true
		}
		s.bucket = pack.Folder(filepath.Join(dir, folder))
		s.cached = s.bucket
		return nil
	}
	bucket, err := pack.OpenS3(s.options.Blobs, folder, dir)
	if err == nil {
		s.bucket, s.cached = bucket, pack.ReadAhead(bucket)
	}
	return err
}

func makeFolder(state string) (string, error) {
	dir, err := filepath.Abs(filepath.Join(state, "store"))
	if err != nil {
		return "", err
	}
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return dir, nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	return dir, pack.SyncFolder(state)
}

func (s *Store) connectSQLite(ctx context.Context, dir string) (id string, err error) {
	if s.locks, err = lock.InFile(filepath.Join(dir, "locks")); err != nil {
		return "", err
	}
	s.filePath, s.folderID = filepath.Join(dir, "store.db"), fileid.Of(dir)
	db, err := sqldb.OpenSQLite(s.filePath)
	if err != nil {
		return "", err
	}
	s.db = db
	if id, err = s.prepareTables(ctx); err == nil {
		s.file, err = os.Stat(s.filePath)
	}
	return id, err
}

func (s *Store) connectPostgres(ctx context.Context) (id string, err error) {
	db, err := sqldb.OpenPostgres(s.options.Database)
	if err != nil {
		return "", err
	}
	s.db = db
	if id, err = s.prepareTables(ctx); err != nil {
		return "", err
	}
	// Advisory locks belong to the whole database, and a copy in another schema must not meet the original's.
	here, err := db.Locate(ctx, "meta")
	if err == nil {
		s.locks = lock.InPostgres(id+"/"+here.Schema, db.Connect)
	}
	return id, err
}

// Checkpoints returns a tenant's part of the checkpoint store. It costs nothing.
func (s *Store) Checkpoints(tenant string) checkpoint.Store {
	return tenantStore{s, tenant, s.dbFor(tenant)}
}

// Records returns the shared records, locks and clock.
func (s *Store) Records() record.Store { return records{s, sqldb.Synced} }

// Audit returns the audit log.
func (s *Store) Audit() audit.Log { return auditLog{s} }

// Ping checks that the database and the blobs can be reached.
func (s *Store) Ping(ctx context.Context) error {
	if _, _, err := s.readFormat(ctx); err != nil {
		return err
	}
	return s.bucket.Ping(ctx)
}

// Close releases every lease and lock. It can be repeated.
func (s *Store) Close() error {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.renewers.Wait()
	var err error
	if s.db != nil {
		err = s.db.Close()
	}
	if s.locks != nil {
		err = errors.Join(err, s.locks.Close())
	}
	if s.bucket != nil {
		err = errors.Join(err, s.bucket.Close())
	}
	return err
}

// DiskUse returns the bytes that the database and the packs take.
func (s *Store) DiskUse(ctx context.Context) (int64, error) {
	var packs int64
	if _, err := s.db.Query(ctx, `SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM packs WHERE name IS NOT NULL`).One(&packs); err != nil {
		return 0, err
	}
	database, err := s.db.Size(ctx)
	return packs + database, err
}

// HistoryUse returns the stored bytes that a history's checkpoints added. Content that another history
// stored first counts there.
func (s *Store) HistoryUse(ctx context.Context, tenant, history string) (size int64, err error) {
	_, err = s.db.Query(ctx, `SELECT CAST(COALESCE(SUM(added), 0) AS BIGINT) FROM checkpoints WHERE tenant = ? AND thread = ?`,
		tenant, history).One(&size)
	return size, err
}

func (s *Store) now(ctx context.Context, q sqldb.Querier) (time.Time, error) {
	if s.options.Now != nil {
		return s.options.Now().UTC(), nil
	}
	now, err := q.Now(ctx)
	return now.UTC(), err
}

// lockInTx takes a named lock until tx ends.
func (s *Store) lockInTx(ctx context.Context, tx sqldb.Tx, name ...string) error {
	return tx.Lock(ctx, s.locks.Key("tx/"+strings.Join(name, "\x00")), false)
}

// freshBucket returns the packs with nothing cached from earlier reads.
func (s *Store) freshBucket() pack.Bucket {
	if s.options.Blobs == "" {
		return s.bucket
	}
	return pack.ReadAhead(s.bucket)
}

// Deleted reports whether the embedded database was deleted, moved or replaced since it was opened. Such a
// store still answers, but nothing that it keeps will be found again.
func (s *Store) Deleted() bool {
	if s.file == nil {
		return false
	}
	now, err := os.Stat(s.filePath)
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(s.file, now)
}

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
CREATE TABLE IF NOT EXISTS pins_2 (
	tenant BYTEA NOT NULL, name BYTEA NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (tenant, name)) CLUSTERED;

CREATE TABLE IF NOT EXISTS records_2 (
	kind BYTEA NOT NULL, tenant BYTEA NOT NULL, id BYTEA NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (kind, tenant, id)) CLUSTERED;
CREATE TABLE IF NOT EXISTS audit (
	tenant BYTEA NOT NULL, seq BIGINT NOT NULL, total BIGINT NOT NULL, at BIGINT NOT NULL,
	project BYTEA NOT NULL, sandbox BYTEA NOT NULL, kind BYTEA NOT NULL, decision BYTEA NOT NULL,
	body BYTEA NOT NULL, PRIMARY KEY (tenant, seq)) CLUSTERED;
`

// prepareTables creates the tables if there are none, or upgrades them, and returns the store's first id.
func (s *Store) prepareTables(ctx context.Context) (string, error) {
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
	if err := s.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error { return s.upgrade(ctx, tx, id) }); err != nil {
		return "", fmt.Errorf("upgrade the store from format %d to %d: %w", format, formatVersion, err)
	}
	return id, nil
}

// upgrade takes a store from format 1 to 2, unless another process just has. Every row stays valid as it is.
//
// A program of format 1 would misread the new records, and it checks the version only when it starts. So the table of
// records is renamed, and an old program that is still running can neither apply nor open a sandbox. It would also
// take chunks for garbage, so the table of pins is renamed too, without which it cannot collect any. It can still
// checkpoint the sandboxes that it has open, whose guests no newer program talks to.
func (s *Store) upgrade(ctx context.Context, tx sqldb.Tx, id string) error {
	first, err := tx.Query(ctx, `UPDATE meta SET format = 2 WHERE format = 1 RETURNING format`).One(new(int64))
	if err != nil || !first {
		return err
	}
	if err := tx.Exec(ctx, `ALTER TABLE pins RENAME TO pins_2`); err != nil {
		return err
	}
	if err := tx.Exec(ctx, `ALTER TABLE records RENAME TO records_2`); err != nil || s.options.Database == "" {
		return err
	}
	return refuseOldReplicas(ctx, tx, id)
}

// refuseOldReplicas fails while a replica of format 1 has a sandbox open or collects garbage. The upgrade would end
// its service, and the new replica could not take its guests over. The locks have the names that format 1 gave them.
func refuseOldReplicas(ctx context.Context, tx sqldb.Tx, id string) error {
	var tenant, sandbox string
	names := []string{maintenanceLock}
	err := tx.Query(ctx, `SELECT tenant, id FROM records_2 WHERE kind = ?`, "sandbox").Each(func() error {
		names = append(names, "named/users/"+sandbox+"/"+tenant)
		return nil
	}, &tenant, &sandbox)
	if err != nil {
		return err
	}
	held, err := sqldb.Column[int64](tx.Query(ctx, `SELECT classid::bigint << 32 | objid::bigint FROM pg_locks
		WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`))
	if err == nil && slices.ContainsFunc(names, func(name string) bool { return slices.Contains(held, lock.Key(id, name)) }) {
		return errs.Unavailable.Errorf("a server of an earlier version is using it, so nothing was changed; " +
			"stop all of those with SIGTERM, which saves their sandboxes, and then start this version")
	}
	return err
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
