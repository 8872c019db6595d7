package sqldb

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgconn"
)

var errSharedSessions = errors.New("its pooler shares sessions between clients, as PgBouncer does in transaction mode, and the store's locks would not hold")

// configureAfterConnect has each connection get its settings once it is made, since a pooler refuses most of them as
// start-up parameters. The first connection also checks that its session is its own.
func configureAfterConnect(config *pgconn.Config) {
	var (
		calls []string
		args  [][]byte
	)
	for name, value := range config.RuntimeParams {
		if name != "application_name" && name != "options" {
			calls = append(calls, fmt.Sprintf("set_config($%d, $%d, false)", len(args)+1, len(args)+2))
			args = append(args, []byte(name), []byte(value))
			delete(config.RuntimeParams, name)
		}
	}
	plain := config.Copy()
	var checked atomic.Bool
	config.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) (err error) {
		brief, cancel := context.WithTimeout(ctx, plain.ConnectTimeout)
		defer cancel()
		// The check comes first, or the settings would reach the pooler's other clients.
		if !checked.Load() {
			err = checkOwnSession(brief, conn, plain)
		}
		if err == nil {
			checked.Store(true)
			_, err = conn.ExecParams(brief, "SELECT "+strings.Join(calls, ", "), args, nil, nil, nil).Close()
		}
		if err != nil && brief.Err() != nil && ctx.Err() == nil {
			return errors.New("it does not answer a new connection, as when a pooler's pool is full")
		}
		return err
	}
}

// checkOwnSession gives errSharedSessions if two connections meet in one process of the server, or one moves to another.
func checkOwnSession(ctx context.Context, conn *pgconn.PgConn, config *pgconn.Config) error {
	first, err := backendOf(ctx, conn)
	if err != nil || first == fmt.Sprint(conn.PID()) {
		return err // A pooler makes up the id that it greets with, so there is none.
	}
	other, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	defer other.Close(ctx)
	// The order is uneven, so that no pool can keep the two apart by taking turns.
	for _, asked := range []*pgconn.PgConn{other, conn, conn, other, other, conn, other, conn} {
		backend, err := backendOf(ctx, asked)
		if err != nil {
			return err
		}
		if (backend == first) != (asked == conn) {
			return errSharedSessions
		}
	}
	return nil
}

func backendOf(ctx context.Context, conn *pgconn.PgConn) (pid string, _ error) {
	results, err := conn.Exec(ctx, "SELECT pg_backend_pid()").ReadAll()
	if err != nil {
		return "", err
	}
	return string(results[0].Rows[0][0]), nil
}
