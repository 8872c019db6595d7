package lock

import (
	"context"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

func twoProcesses(t *testing.T) (tables [2]*Table) {
	path := filepath.Join(t.TempDir(), "locks")
	for i := range tables {
		table, err := InFile(path)
		require.NoError(t, err)
		t.Cleanup(func() { table.Close() })
		tables[i] = table
	}
	return tables
}

func TestABusyProcessDoesNotStarveAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tables, order := twoProcesses(t), make(chan int, 2)
		unlock, err := tables[0].Lock(t.Context(), "name", record.Exclusive)
		require.NoError(t, err)
		for _, process := range []int{1, 0} {
			go func() {
				if unlock, err := tables[process].Lock(t.Context(), "name", record.Exclusive); assert.NoError(t, err) {
					order <- process
					unlock()
				}
			}()
			synctest.Wait()
		}
		unlock()
		require.Equal(t, []int{1, 0}, []int{<-order, <-order})
		synctest.Wait()
		require.Empty(t, tables[0].held)
		require.Empty(t, tables[0].queues)
	})
}

func TestOnlyASlowFailureToConnectIsShared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for takes, shared := range map[time.Duration]bool{0: false, heartbeat / 2: true} {
			dials := 0
			table := InPostgres("", func(context.Context) (*pgx.Conn, error) {
				time.Sleep(takes)
				dials++
				return nil, errs.Unavailable
			})
			_, err := table.Try("name", record.Shared)
			require.ErrorIs(t, err, errs.Unavailable)
			before := dials
			_, err = table.Try("name", record.Shared)
			require.ErrorIs(t, err, errs.Unavailable)
			require.Equal(t, shared, dials == before, takes)
			require.NoError(t, table.Close())
		}
	})
}

func TestASuspendedWaiterIsPassedOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tables, start := twoProcesses(t), time.Now()
		_, err := tables[0].Try("queue/name", record.Exclusive)
		require.NoError(t, err)
		_, err = tables[1].Lock(t.Context(), "name", record.Exclusive)
		require.NoError(t, err)
		require.Less(t, time.Since(start), 2*queueTimeout)
		held, err := tables[0].Held("name")
		require.NoError(t, err)
		require.True(t, held)
	})
}
