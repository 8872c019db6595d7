package store

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/test/testenv"
)

// pooled leads to the same store through the PgBouncer of .ci/pgbouncer.sh.
func pooled(t *testing.T, options Options, mode string) Options {
	t.Helper()
	options.Database = storetest.EditURL(t, options.Database, func(u *url.URL, _ url.Values) {
		u.Host, u.Path = testenv.NeedEnv(t, "TEST_POOLER"), mode
	})
	return options
}

func TestPgBouncerInSessionMode(t *testing.T) {
	t.Parallel()
	options := shared(t)
	s, direct := open(t, pooled(t, options, "session")), open(t, options)
	assert.Equal(t, identityOf(t, direct).ID, identityOf(t, s).ID)
	assert.False(t, identityOf(t, s).Copy)
	c := save(t, s, "t", files{"a": large(1)})
	gc(t, s, GCOptions{})
	requireSaved(t, direct, c.ID, files{"a": large(1)})
	var timeout string
	_, err := s.db.Query(t.Context(), `SHOW idle_in_transaction_session_timeout`).One(&timeout)
	require.NoError(t, err)
	assert.Equal(t, "5min", timeout)

	_, err = s.Records().Lock(t.Context(), "name", record.Exclusive)
	require.NoError(t, err)
	unlock, err := direct.Records().TryLock(t.Context(), "name", record.Exclusive)
	require.NoError(t, err)
	assert.Nil(t, unlock)
	require.NoError(t, s.Close())
	_, err = direct.Records().Lock(t.Context(), "name", record.Exclusive)
	require.NoError(t, err)
}

func TestPgBouncerInTransactionModeIsRefused(t *testing.T) {
	t.Parallel()
	_, err := Open(t.Context(), pooled(t, shared(t), "transaction"))
	unavailable(t, err)
	require.ErrorContains(t, err, "use session mode")
}
