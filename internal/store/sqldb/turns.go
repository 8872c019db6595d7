package sqldb

import (
	"context"
	"time"

	"sandbox-mcp/internal/support/budget"
)

// NewTurns returns the budget for [InTurns]. A tenant gets two turns at once, so that one long transaction does not
// stop its other calls. Some connections are left for what belongs to no tenant, such as checking a token.
func NewTurns() *budget.Budget { return budget.New(postgresConns*3/4, 2) }

// InTurns returns a DB on which each query and each transaction first waits for the tenant's turn. A transaction must
// therefore not use the DB itself.
func InTurns(db DB, turns *budget.Budget, tenant string) DB { return inTurns{db, turns, tenant} }

type inTurns struct {
	DB
	turns  *budget.Budget
	tenant string
}

func (db inTurns) inTurn(ctx context.Context, do func() error) error {
	release, err := db.turns.Take(ctx, db.tenant, 1)
	if err != nil {
		return err
	}
	defer release()
	return do()
}

func (db inTurns) Query(ctx context.Context, query string, args ...any) Result {
	release, err := db.turns.Take(ctx, db.tenant, 1)
	if err != nil {
		return Failed(err)
	}
	result := db.DB.Query(ctx, query, args...)
	done := result.done
	result.done = func() {
		if done != nil {
			done()
		}
		release()
	}
	return result
}

func (db inTurns) Now(ctx context.Context) (now time.Time, err error) {
	err = db.inTurn(ctx, func() (err error) {
		now, err = db.DB.Now(ctx)
		return err
	})
	return now, err
}

func (db inTurns) Write(ctx context.Context, d Durability, do func(Tx) error) error {
	return db.inTurn(ctx, func() error { return db.DB.Write(ctx, d, do) })
}

func (db inTurns) Snapshot(ctx context.Context, do func(Querier) error) error {
	return db.inTurn(ctx, func() error { return db.DB.Snapshot(ctx, do) })
}
