package sqldb

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/internal/support/errs"
)

func TestADatabaseThatFallsSilentEndsATransaction(t *testing.T) {
	for _, step := range []string{"begin", "commit", "rollback"} {
		t.Run(step, func(t *testing.T) {
			address, _ := storetest.Shared(t)
			link := storetest.RelayDatabase(t, &address)
			db, err := OpenPostgres(address)
			require.NoError(t, err)
			t.Cleanup(func() { _ = db.Close() })
			_, err = db.Now(t.Context())
			require.NoError(t, err)
			silence := func() {
				db.timeout = 100 * time.Millisecond
				link.TripAfter(0, func() { <-t.Context().Done() })
			}
			if step == "begin" {
				silence()
			}
			err = db.Write(t.Context(), Synced, func(Tx) error {
				if silence(); step == "rollback" {
					return errs.Conflict
				}
				return nil
			})
			switch step {
			case "rollback":
				require.ErrorIs(t, err, errs.Conflict)
			case "commit":
				require.ErrorIs(t, err, ErrInDoubt)
				fallthrough
			default:
				require.ErrorIs(t, err, errs.Unavailable)
				require.ErrorContains(t, err, "does not answer")
			}
		})
	}
}
