package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"sandbox-mcp/internal/support/errs"
)

const (
	postgresConns    = 16
	connectTimeout   = 5 * time.Second
	statementTimeout = time.Minute
	idleConnLifetime = 5 * time.Minute
	createLockKey    = 0x73616e64626f78 // "sandbox"
)

// Postgres is a [DB] on a PostgreSQL server.
type Postgres struct {
	remote
	pool   *sql.DB
	config *pgx.ConnConfig
}

// OpenPostgres returns the database at a postgres:// URL. It connects for the first statement.
func OpenPostgres(address string) (*Postgres, error) {
	config, err := pgx.ParseConfig(address)
	if err != nil {
		// The parser's message may quote the password.
		return nil, errs.InvalidArgument.Errorf("store.database is not a valid URL; write postgres://USER:PASSWORD@HOST:PORT/DATABASE")
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	// With these the server frees the locks of a replica that froze, or whose machine vanished.
	for name, value := range map[string]string{
		"application_name": "sandbox-mcp", "idle_in_transaction_session_timeout": "5min",
		"tcp_keepalives_idle": "10", "tcp_keepalives_interval": "5", "tcp_keepalives_count": "3",
	} {
		if _, set := config.RuntimeParams[name]; !set {
			config.RuntimeParams[name] = value
		}
	}
	configureAfterConnect(&config.Config)
	pool := stdlib.OpenDB(*config)
	pool.SetMaxOpenConns(postgresConns)
	pool.SetMaxIdleConns(postgresConns)
	pool.SetConnMaxIdleTime(idleConnLifetime)
	host := net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port)))
	return &Postgres{remote: remote{on: pool, host: host, timeout: statementTimeout}, pool: pool, config: config}, nil
}

// Connect opens a connection outside the pool.
func (db *Postgres) Connect(ctx context.Context) (*pgx.Conn, error) {
	return pgx.ConnectConfig(ctx, db.config)
}

func (db *Postgres) transact(ctx context.Context, options *sql.TxOptions, do func(remote) error) error {
	// BEGIN and COMMIT need a timeout too, but their context lasts for the whole transaction. So a timer cancels it,
	// and runs only during those two.
	life, cancel := context.WithCancel(ctx)
	defer cancel()
	limit := time.AfterFunc(db.timeout, cancel)
	defer limit.Stop()
	tx, err := db.pool.BeginTx(life, options)
	limit.Stop()
	if err != nil {
		return db.classify(ctx, err)
	}
	defer tx.Rollback() //nolint:errcheck // A connection that cannot roll back is dropped.
	err = do(remote{on: tx, host: db.host, timeout: db.timeout})
	limit.Reset(db.timeout)
	if err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return fmt.Errorf("%w: %w", ErrInDoubt, db.classify(ctx, err))
	}
	return nil
}

// Write implements [DB].
func (db *Postgres) Write(ctx context.Context, d Durability, do func(Tx) error) error {
	return db.transact(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, func(tx remote) error {
		if d == Relaxed {
			if err := tx.Exec(ctx, `SET LOCAL synchronous_commit = off`); err != nil {
				return err
			}
		}
		return do(tx)
	})
}

// Snapshot implements [DB].
func (db *Postgres) Snapshot(ctx context.Context, do func(Querier) error) error {
	return db.transact(ctx, &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}, func(tx remote) error { return do(tx) })
}

// HasTable implements [DB].
func (db *Postgres) HasTable(ctx context.Context, name string) (bool, error) {
	return db.Query(ctx, `SELECT 1 WHERE to_regclass(convert_from(?, 'UTF8')) IS NOT NULL`, name).One(new(int))
}

// Create implements [DB].
func (db *Postgres) Create(ctx context.Context, schema string, fill func(Tx) error) error {
	words := strings.NewReplacer("SERIAL_KEY", "BIGSERIAL PRIMARY KEY", "CLUSTERED", "")
	return db.Write(ctx, Synced, func(tx Tx) error {
		if err := tx.Lock(ctx, createLockKey, false); err != nil {
			return err
		}
		return createTables(ctx, tx, schema, words, fill)
	})
}

// Check implements [DB]. The server's files are its operator's to check.
func (*Postgres) Check(context.Context) ([]string, error) { return nil, nil }

// Shrink implements [DB]. The server's autovacuum does it.
func (*Postgres) Shrink(context.Context) error { return nil }

// Size implements [DB].
func (db *Postgres) Size(ctx context.Context) (size int64, err error) {
	_, err = db.Query(ctx, `SELECT CAST(COALESCE(SUM(pg_total_relation_size(oid)), 0) AS BIGINT) FROM pg_class
		WHERE relkind = 'r' AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())`).One(&size)
	return size, err
}

// Close implements [DB].
func (db *Postgres) Close() error { return db.pool.Close() }

// remote runs statements on the pool or in a transaction. The driver keeps them prepared.
type remote struct {
	on interface {
		QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
		ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	}
	host    string
	timeout time.Duration // for one statement
}

func (r remote) classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && (e.Code == "XX001" || e.Code == "XX002") {
		return errs.Corrupt.Errorf("the database at %s is damaged: %w; restore it from a backup", r.host, err)
	}
	if errors.Is(err, errSharedSessions) {
		return errs.Unavailable.Errorf("cannot use the database at %s: %w; use session mode, or connect to the server itself", r.host, errSharedSessions)
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("it does not answer") // The caller's own context has not ended.
	}
	return errs.Unavailable.Errorf("cannot use the database at %s: %w; try again when it is back", r.host, err)
}

func (r remote) Query(ctx context.Context, query string, args ...any) Result {
	bounded, cancel := context.WithTimeout(ctx, r.timeout)
	classify := func(err error) error { return r.classify(ctx, err) }
	rows, err := r.on.QueryContext(bounded, numbered(query), bind(args)...) //nolint:rowserrcheck // Result checks it.
	return Result{rows: rows, err: classify(err), classify: classify, done: cancel}
}

func (r remote) Exec(ctx context.Context, query string, args ...any) error {
	bounded, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	_, err := r.on.ExecContext(bounded, numbered(query), bind(args)...)
	return r.classify(ctx, err)
}

func (r remote) Now(ctx context.Context) (now time.Time, err error) {
	_, err = r.Query(ctx, `SELECT clock_timestamp()`).One(&now)
	return now, err
}

func (r remote) Lock(ctx context.Context, key int64, shared bool) error {
	if shared {
		return r.Exec(ctx, `SELECT pg_advisory_xact_lock_shared(?)`, key)
	}
	return r.Exec(ctx, `SELECT pg_advisory_xact_lock(?)`, key)
}

func numbered(query string) string {
	var out strings.Builder
	for i, part := range strings.Split(query, "?") {
		if i > 0 {
			out.WriteString("$" + strconv.Itoa(i))
		}
		out.WriteString(part)
	}
	return out.String()
}
