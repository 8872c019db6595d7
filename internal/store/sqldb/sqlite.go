package sqldb

import (
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"sandbox-mcp/internal/support/errs"
)

const (
	sqliteReaders = 8
	// The writer waits in short steps, so that it notices a context that ended.
	writerBusyStep = 100 * time.Millisecond
	busyTimeout    = time.Minute
	walLimit       = 4 << 20
)

// SQLite is a [DB] in one file, with a write-ahead log.
type SQLite struct {
	*prepared // on the pool of readers
	path      string
	readers   *sql.DB
	writers   *sql.DB
	location  func() Location

	turn     chan struct{} // holds a value while the fields below are in use
	conn     *sql.Conn
	writer   *prepared
	level    string
	reserved reservedSpace
	markFile *os.File
}

// OpenSQLite returns the database at an absolute path. It refuses one that has lost commits.
func OpenSQLite(path string) (*SQLite, error) {
	// The file's times are not worth a journal commit. Where this is refused, fsync stays.
	_, _ = sqlite.Fdatasync(true)
	readers, errReaders := connect(path, busyTimeout)
	writers, errWriters := connect(path, writerBusyStep)
	if err := errors.Join(errReaders, errWriters); err != nil {
		return nil, errs.Unavailable.Errorf("open %s: %w", path, err)
	}
	readers.SetMaxOpenConns(sqliteReaders)
	readers.SetMaxIdleConns(sqliteReaders)
	db := &SQLite{path: path, readers: readers, writers: writers, turn: make(chan struct{}, 1)}
	db.location = sync.OnceValue(func() Location { return locateFile(path) })
	db.prepared = &prepared{on: readers, classify: db.classify}
	if err := db.checkMark(); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return db, nil
}

func connect(path string, busy time.Duration) (*sql.DB, error) {
	pragmas := url.Values{"_pragma": {
		fmt.Sprintf("busy_timeout(%d)", busy.Milliseconds()),
		fmt.Sprintf("journal_size_limit(%d)", walLimit),
		"temp_store(memory)", "fullfsync(1)", "cell_size_check(1)",
		"secure_delete(1)", // A destroyed sandbox's output may hold a login.
	}}
	return sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path, RawQuery: pragmas.Encode()}).String())
}

func sqliteCode(err error) int {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return e.Code() & 0xff
	}
	return 0
}

func (db *SQLite) classify(err error) error {
	if err == nil {
		return nil
	}
	switch sqliteCode(err) {
	case sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB:
		return errs.Corrupt.Errorf("the database %s is damaged: %w; put back a backup of the state folder, or move it aside", db.path, err)
	case sqlite3.SQLITE_BUSY:
		return errs.Unavailable.Errorf("another process keeps the database %s locked: %w; resume or end it", db.path, err)
	default:
		return errs.Unavailable.Errorf("cannot use the database %s: %w; see that its disk has free space and is writable", db.path, err)
	}
}

// withWriter gives do the one connection that writes, so that goroutines queue here and only
// processes meet in SQLite's sleeping lock.
func (db *SQLite) withWriter(ctx context.Context, do func() error) error {
	select {
	case db.turn <- struct{}{}:
		defer func() { <-db.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if db.conn == nil {
		err := whileBusy(ctx, func() (err error) {
			db.conn, err = db.writers.Conn(context.WithoutCancel(ctx))
			return db.classify(err)
		})
		if err != nil {
			return err
		}
		db.writer = &prepared{on: db.conn, classify: db.classify}
	}
	return do()
}

func whileBusy(ctx context.Context, try func() error) error {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := try(); sqliteCode(err) != sqlite3.SQLITE_BUSY || time.Since(start) > busyTimeout {
			return err
		}
	}
}

// pragma is never prepared ahead, since some pragmas act as they are compiled.
func (db *SQLite) pragma(ctx context.Context, text string) error {
	return whileBusy(ctx, func() error {
		_, err := db.conn.ExecContext(context.WithoutCancel(ctx), "PRAGMA "+text)
		return db.classify(err)
	})
}

// Write implements [DB].
func (db *SQLite) Write(ctx context.Context, d Durability, do func(Tx) error) error {
	level := "NORMAL"
	if d == Synced {
		level = "FULL"
	}
	return db.withWriter(ctx, func() error {
		if level != db.level {
			if err := db.pragma(ctx, "synchronous="+level); err != nil {
				return err
			}
			db.level = level
		}
		defer db.reserved.renew(db.path + "-wal")
		if d != Synced {
			return db.transact(ctx, do)
		}
		var commits int32
		err := db.transact(ctx, func(tx Tx) (err error) {
			if err = do(tx); err == nil {
				commits, err = db.countCommit(context.WithoutCancel(ctx))
			}
			return err
		})
		if err == nil {
			db.writeMark(commits)
		}
		return err
	})
}

func (db *SQLite) transact(ctx context.Context, do func(Tx) error) error {
	if err := whileBusy(ctx, func() error { return db.writer.Exec(ctx, "BEGIN IMMEDIATE") }); err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	committed := false
	defer func() {
		if !committed {
			// After some failures SQLite has rolled back by itself, and then refuses this.
			_ = db.writer.Exec(ctx, "ROLLBACK")
		}
	}()
	if err := do(db.writer); err != nil {
		return err
	}
	err := db.writer.Exec(ctx, "COMMIT")
	if committed = err == nil; !committed && sqliteCode(err) != sqlite3.SQLITE_FULL {
		return fmt.Errorf("%w: %w", ErrInDoubt, err)
	}
	return err
}

// Snapshot implements [DB].
func (db *SQLite) Snapshot(ctx context.Context, do func(Querier) error) error {
	tx, err := db.readers.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return db.classify(err)
	}
	defer tx.Rollback() //nolint:errcheck // It wrote nothing.
	return do(&prepared{on: tx, classify: db.classify})
}

// HasTable implements [DB].
func (db *SQLite) HasTable(ctx context.Context, name string) (found bool, err error) {
	err = whileBusy(ctx, func() (err error) {
		found, err = db.Query(ctx, `SELECT 1 FROM sqlite_schema WHERE name = CAST(? AS TEXT)`, name).One(new(int))
		return err
	})
	return found, err
}

// Create implements [DB].
func (db *SQLite) Create(ctx context.Context, schema string, fill func(Tx) error) error {
	err := db.withWriter(ctx, func() error {
		// The first must come before anything is written to the file.
		if err := db.pragma(ctx, "auto_vacuum=INCREMENTAL"); err != nil {
			return err
		}
		return db.pragma(ctx, "journal_mode=WAL")
	})
	if err != nil {
		return err
	}
	words := strings.NewReplacer("SERIAL_KEY", "INTEGER PRIMARY KEY", "CLUSTERED", "WITHOUT ROWID", "BYTEA", "BLOB")
	// The first synced commit makes this one durable too, and until then there is nothing to lose.
	return db.Write(ctx, Relaxed, func(tx Tx) error { return createTables(ctx, tx, schema, words, fill) })
}

// Check implements [DB].
func (db *SQLite) Check(ctx context.Context) ([]string, error) {
	faults, err := Column[string](db.Query(ctx, `SELECT * FROM pragma_integrity_check WHERE integrity_check <> 'ok' LIMIT 20`))
	if errors.Is(err, errs.Corrupt) {
		return append(faults, err.Error()), nil
	}
	return faults, err
}

// Shrink implements [DB].
func (db *SQLite) Shrink(ctx context.Context) error {
	return db.withWriter(ctx, func() error {
		if err := db.pragma(ctx, "incremental_vacuum"); err != nil {
			return err
		}
		defer db.reserved.renew(db.path + "-wal")
		db.reserved.close()
		return db.pragma(ctx, "wal_checkpoint(TRUNCATE)")
	})
}

// Size implements [DB].
func (db *SQLite) Size(context.Context) (int64, error) {
	var size int64
	for _, suffix := range []string{"", "-wal", "-shm"} {
		if info, err := os.Stat(db.path + suffix); err == nil {
			size += info.Size()
		}
	}
	return size, nil
}

// Close implements [DB].
func (db *SQLite) Close() error {
	db.turn <- struct{}{}
	defer func() { <-db.turn }()
	db.reserved.close()
	if db.markFile != nil {
		db.markFile.Close()
		db.markFile = nil
	}
	if db.conn != nil {
		db.writer.close()
		db.conn.Close()
		db.conn = nil
	}
	return errors.Join(db.readers.Close(), db.writers.Close())
}

// prepared runs statements, compiling each once. They are too short to be worth interrupting, which
// would cost a goroutine each and could spoil the connection.
type prepared struct {
	on interface {
		PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)
	}
	classify   func(error) error
	statements sync.Map
}

func (p *prepared) statement(ctx context.Context, query string) (*sql.Stmt, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	known, ok := p.statements.Load(query)
	if !ok {
		stmt, err := p.on.PrepareContext(context.WithoutCancel(ctx), query)
		if err != nil {
			return nil, p.classify(err)
		}
		if known, ok = p.statements.LoadOrStore(query, stmt); ok {
			stmt.Close()
		}
	}
	return known.(*sql.Stmt), nil
}

func (p *prepared) Query(ctx context.Context, query string, args ...any) Result {
	stmt, err := p.statement(ctx, query)
	if err != nil {
		return Failed(err)
	}
	rows, err := stmt.QueryContext(context.WithoutCancel(ctx), bind(args)...) //nolint:rowserrcheck // Result checks it.
	return Result{rows: rows, err: p.classify(err), classify: p.classify}
}

func (p *prepared) Exec(ctx context.Context, query string, args ...any) error {
	stmt, err := p.statement(ctx, query)
	if err != nil {
		return err
	}
	_, err = stmt.ExecContext(context.WithoutCancel(ctx), bind(args)...)
	return p.classify(err)
}

func (*prepared) Now(context.Context) (time.Time, error) { return time.Now(), nil }

// Lock has nothing to do, because SQLite admits one writer at a time.
func (*prepared) Lock(context.Context, int64, bool) error { return nil }

func (p *prepared) close() {
	for _, stmt := range p.statements.Range {
		stmt.(*sql.Stmt).Close()
	}
}

// SQLite treats damage in its write-ahead log as the end of the log, and drops the later commits without an error. To
// notice that, the database counts its synced commits, and a mark file beside it repeats the count. The mark is written
// after the commit and never synced. So it can be behind, but it is ahead only if commits were lost.
const markSuffix = "-mark"

// countCommit adds one to the count, within the open transaction.
func (db *SQLite) countCommit(ctx context.Context) (commits int32, _ error) {
	if err := db.conn.QueryRowContext(ctx, "PRAGMA user_version").Scan(&commits); err != nil {
		return 0, db.classify(err)
	}
	commits++
	return commits, db.pragma(ctx, fmt.Sprint("user_version=", commits))
}

// writeMark writes the count to the mark file. A failure only leaves the mark behind, which is harmless.
func (db *SQLite) writeMark(commits int32) {
	if db.markFile == nil {
		db.markFile, _ = os.OpenFile(db.path+markSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if db.markFile != nil {
		_, _ = db.markFile.WriteAt(binary.BigEndian.AppendUint32(nil, uint32(commits)), 0)
	}
}

// checkMark refuses a database that has lost commits. It reads the mark before the database, so that another process's
// new commit is not taken for a loss.
func (db *SQLite) checkMark() error {
	path := db.path + markSuffix
	data, _ := os.ReadFile(path) // Without it nothing is known.
	if len(data) != 4 {
		return nil
	}
	if info, err := os.Stat(db.path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		_ = os.Remove(path) // It belongs to a database that is gone, which verify reports.
		return nil
	}
	var commits int32
	// The first statement reports a database that cannot be read.
	readable := db.readers.QueryRowContext(context.Background(), "PRAGMA user_version").Scan(&commits) == nil
	if lost := int32(binary.BigEndian.Uint32(data)) - commits; readable && lost > 0 {
		return errs.Corrupt.Errorf("the database %s has lost its newest commits (%d), so recent checkpoints may be gone: its log was damaged or removed, "+
			"or it is an older copy; put back a backup of the state folder, or remove %s to go on with what is left", db.path, lost, path)
	}
	return nil
}

// reservedBytes is enough for some dozens of small transactions.
const reservedBytes = 1 << 20

// A reservedSpace is disk space that is allocated past the end of the write-ahead log, where no other file can take it.
// No operation runs without an audit entry. Without this space, a sandbox that filled the disk could neither delete its
// files nor be destroyed.
type reservedSpace struct {
	log *os.File // SQLite holds no lock on it, so closing it drops none
	end int64    // the log's size when the space was last reserved
}

// renew reserves the space again if the log has grown or been truncated. A failure is ignored, since the space matters
// only on a full disk.
func (r *reservedSpace) renew(path string) {
	if r.log == nil {
		if r.log, _ = os.OpenFile(path, os.O_WRONLY, 0); r.log == nil {
			return
		}
		r.end = -reservedBytes
	}
	info, err := r.log.Stat()
	if err == nil && (info.Size() < r.end || info.Size() > r.end+reservedBytes/4) && allocate(r.log, info.Size(), reservedBytes) == nil {
		r.end = info.Size()
	}
}

func (r *reservedSpace) close() {
	if r.log != nil {
		_ = r.log.Close() // Nothing was written through it.
		r.log = nil
	}
}
