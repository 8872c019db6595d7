package store

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
)

func TestATenantThatHasItsTurnsDelaysOnlyItself(t *testing.T) {
	t.Parallel()
	s, err := Open(t.Context(), Options{Dir: t.TempDir()})
	require.NoError(t, err)
	defer s.Close()
	// A result keeps its turn until it is read.
	open := []sqldb.Result{s.dbFor("ann").Query(t.Context(), `SELECT 1`), s.dbFor("ann").Query(t.Context(), `SELECT 1`)}
	waiting, giveUp := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() {
		_, err := s.Checkpoints("ann").Head(waiting, "history")
		ended <- err
	}()
	for _, tenant := range []string{"bob", ""} {
		require.NoError(t, record.NewTable[int](s.Records(), "test").Put(t.Context(), tenant, "id", 1))
	}
	giveUp()
	require.ErrorIs(t, <-ended, context.Canceled)

	for _, result := range open {
		_, err := result.One(new(int))
		require.NoError(t, err)
	}
	require.Zero(t, s.turns.Held())
}
