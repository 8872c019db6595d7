package store

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/audit/audittest"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/checkpoint/checkpointtest"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/record/recordtest"
	"sandbox-mcp/internal/store/storetest"
)

func embedded(tb testing.TB) Options { return Options{Dir: filepath.Join(tb.TempDir(), "st?a%te #")} }

func shared(tb testing.TB) Options {
	database, blobs := storetest.Shared(tb)
	return Options{Dir: tb.TempDir(), Database: database, Blobs: blobs}
}

type backend func(testing.TB) Options

func onEachBackend(t *testing.T, test func(t *testing.T, fresh backend)) {
	t.Parallel()
	for name, fresh := range map[string]backend{"embedded": embedded, "shared": shared} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, fresh)
		})
	}
}

func open(tb testing.TB, options Options) *Store {
	tb.Helper()
	s, err := Open(tb.Context(), options)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, s.Close()) })
	return s
}

func TestCheckpointConformance(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		// The cases share one database, each under tenants of its own.
		options := fresh(t)
		checkpointtest.Run(t, func(t *testing.T) func(checkpointtest.Settings) checkpointtest.Process {
			return func(settings checkpointtest.Settings) checkpointtest.Process {
				options.Now, options.LeaseDuration, options.RenewAfter = settings.Now, settings.LeaseDuration, settings.RenewAfter
				s := open(t, options)
				return checkpointtest.Process{
					Tenant: func(name string) checkpoint.Store { return s.Checkpoints(t.Name() + name) },
					Exit:   func() { s.Close() },
				}
			}
		})
		options.Now = nil
		report, err := open(t, options).Verify(t.Context())
		require.NoError(t, err)
		require.Empty(t, report.Damage)
	})
}

func TestRecordConformance(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		recordtest.Run(t, func() (record.Store, func()) {
			s := open(t, options)
			return s.Records(), func() { s.Close() }
		})
	})
}

func TestAuditConformance(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		audittest.Run(t, func(entries int) audit.Log {
			options.AuditEntries = entries
			return open(t, options).Audit()
		})
	})
}
