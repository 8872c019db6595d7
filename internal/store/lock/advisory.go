package lock

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	advisoryTimeout = 5 * time.Second
	heartbeat       = time.Second
	// While the database is down, a failed connection attempt is reused for a moment, so that callers do not each wait
	// for their own. It is reused for no longer than it took, and at most for redialPause, so that locks work again as
	// soon as the database is back.
	redialPause = 100 * time.Millisecond
)

// InPostgres returns advisory locks on one connection. Tables with different scopes do not meet.
//
// If the connection breaks, the locks are free until it is made again, within a second or so of the
// database's return. Those that nobody took meanwhile are then held again.
func InPostgres(scope string, connect func(context.Context) (*pgx.Conn, error)) *Table {
	ctx, stop := context.WithCancel(context.Background())
	s := &advisory{connect: connect, held: map[int64]record.LockMode{}, lost: map[int64]record.LockMode{}, stop: stop}
	s.watcher.Go(func() { s.watch(ctx) })
	return newTable(scope, s)
}

type advisory struct {
	connect func(context.Context) (*pgx.Conn, error)
	stop    func()
	watcher sync.WaitGroup

	mu         sync.Mutex
	conn       *pgx.Conn
	held, lost map[int64]record.LockMode
	dialErr    error
	redialAt   time.Time
}

func statement(function string, mode record.LockMode) string {
	if mode == record.Shared {
		function += "_shared"
	}
	return "SELECT " + function + "($1)"
}

// ask runs a query on the connection, and gives the connection up if that fails. It takes no caller's
// context, since a cancelled query would end the session and every lock with it.
func (s *advisory) ask(query string, args ...any) (answer bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), advisoryTimeout)
	defer cancel()
	if err = s.conn.QueryRow(ctx, query, args...).Scan(&answer); err != nil {
		s.conn.Close(ctx)
		s.conn = nil
		for key, mode := range s.held {
			s.lost[key] = mode
		}
		clear(s.held)
	}
	return answer, err
}

func (s *advisory) take(key int64, mode record.LockMode) (bool, error) {
	ok, err := s.ask(statement("pg_try_advisory_lock", mode), key)
	if ok {
		s.held[key] = mode
		delete(s.lost, key)
	}
	return ok, err
}

// reconnect connects if need be, and takes again the locks that were lost with the last connection.
func (s *advisory) reconnect() error {
	if s.conn == nil {
		if s.dialErr == nil || !time.Now().Before(s.redialAt) {
			began := time.Now()
			s.conn, s.dialErr = s.connect(context.Background())
			s.redialAt = time.Now().Add(min(time.Since(began), redialPause))
		}
		if s.dialErr != nil {
			return s.dialErr
		}
	}
	for key, mode := range s.lost {
		if _, err := s.take(key, mode); err != nil {
			return err
		}
	}
	return nil
}

func (s *advisory) try(key int64, mode record.LockMode) (ok bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The first attempt may only discover that the connection died while it was idle.
	for range 2 {
		if err = s.reconnect(); err != nil {
			continue
		}
		if ok, err = s.take(key, mode); err == nil {
			return ok, nil
		}
	}
	return false, errs.Unavailable.Errorf("cannot take a lock in the database: %w; try again when it is back", err)
}

func (s *advisory) release(key int64, mode record.LockMode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, ok := s.held[key]; ok {
		delete(s.held, key)
		// A failure ends the session, which frees the lock too.
		_, _ = s.ask(statement("pg_advisory_unlock", mode), key)
	}
	delete(s.lost, key)
}

func (s *advisory) watch(ctx context.Context) {
	for ticks := time.Tick(heartbeat); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		s.mu.Lock()
		if len(s.held) > 0 {
			_, _ = s.ask("SELECT true")
		}
		if len(s.lost) > 0 {
			_ = s.reconnect() // The next tick tries again.
		}
		s.mu.Unlock()
	}
}

func (s *advisory) close() error {
	s.stop()
	s.watcher.Wait()
	if s.conn != nil {
		// Left to the end of the session, the locks would outlive this call for a moment.
		_, _ = s.ask("SELECT true FROM pg_advisory_unlock_all()")
	}
	if s.conn != nil {
		s.conn.Close(context.Background())
	}
	return nil
}
