// Package sqldb lets one set of SQL statements run on SQLite and on PostgreSQL.
//
// Statements mark parameters with "?". Strings are bound as bytes, so they hold anything and sort in
// byte order. A failure is errs.Corrupt for a damaged database, the context's own error, or else
// errs.Unavailable; a database that comes back is used again without being reopened.
package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"time"

	"sandbox-mcp/internal/support/errs"
)

// ErrInDoubt marks a commit that may have taken effect although it failed.
var ErrInDoubt = errors.New("the commit was not confirmed")

// A Durability says what a committed transaction survives.
type Durability bool

// The durabilities.
const (
	Synced  Durability = true  // a power cut
	Relaxed Durability = false // the death of the process; it costs no sync
)

// A Querier reads.
type Querier interface {
	Query(ctx context.Context, query string, args ...any) Result

	// Now returns the time on the database's clock.
	Now(ctx context.Context) (time.Time, error)
}

// A Tx is a transaction that writes. It sees what others commit, unless a lock keeps them out.
type Tx interface {
	Querier
	Exec(ctx context.Context, query string, args ...any) error

	// Lock holds a key until the transaction ends.
	Lock(ctx context.Context, key int64, shared bool) error
}

// A DB is a database. It is safe for parallel use.
type DB interface {
	Querier

	// Write runs do in a transaction, and commits unless it fails. It must not be nested.
	Write(ctx context.Context, d Durability, do func(Tx) error) error

	// Snapshot runs do on one unchanging view.
	Snapshot(ctx context.Context, do func(Querier) error) error

	// HasTable reports whether a table exists.
	HasTable(ctx context.Context, name string) (bool, error)

	// Create runs the statements of schema and then fill, in one transaction that excludes other
	// calls of Create. In schema, SERIAL_KEY is the type of a generated key, and CLUSTERED follows a
	// table that is best stored in the order of its key.
	Create(ctx context.Context, schema string, fill func(Tx) error) error

	// Locate says where a table is.
	Locate(ctx context.Context, table string) (Location, error)

	// Check returns the faults that the engine finds in its own files.
	Check(ctx context.Context) ([]string, error)

	// Shrink gives unused room back to the file system.
	Shrink(ctx context.Context) error

	// Size returns the bytes that the database takes.
	Size(ctx context.Context) (int64, error)

	Close() error
}

// A Result holds a connection until One or Each is called on it.
type Result struct {
	rows     *sql.Rows
	err      error
	classify func(error) error
	done     func()
}

// Failed returns a Result that gives err.
func Failed(err error) Result { return Result{err: err} }

// One scans the only row, and reports whether there was one.
func (r Result) One(dest ...any) (found bool, err error) {
	err = r.Each(func() error { found = true; return nil }, dest...)
	return found, err
}

// Each scans each row into dest and calls visit, which must not use the database.
func (r Result) Each(visit func() error, dest ...any) error {
	if r.done != nil {
		defer r.done()
	}
	if r.err != nil {
		return r.err
	}
	defer r.rows.Close()
	for r.rows.Next() {
		if err := r.rows.Scan(dest...); err != nil {
			if cause := r.rows.Err(); cause != nil {
				return r.classify(cause)
			}
			return errs.Corrupt.Errorf("a row of the store's database is damaged: %w; run `sandbox-mcp verify`", err)
		}
		if err := visit(); err != nil {
			return err
		}
	}
	return r.classify(r.rows.Err())
}

// Column returns the values of a result that has one column.
func Column[T any](r Result) ([]T, error) {
	var (
		all   []T
		value T
	)
	err := r.Each(func() error { all = append(all, value); return nil }, &value)
	return all, err
}

// Repeat returns n copies of a group of parameters, with commas between.
func Repeat(group string, n int) string {
	return strings.TrimSuffix(strings.Repeat(group+",", n), ",")
}

func bind(args []any) []any {
	bound := make([]any, len(args))
	for i, arg := range args {
		if s, ok := arg.(string); ok {
			arg = append([]byte{}, s...)
		}
		bound[i] = arg
	}
	return bound
}

func createTables(ctx context.Context, tx Tx, schema string, words *strings.Replacer, fill func(Tx) error) error {
	for statement := range strings.SplitSeq(words.Replace(schema), ";") {
		if strings.TrimSpace(statement) == "" {
			continue
		}
		if err := tx.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return fill(tx)
}
