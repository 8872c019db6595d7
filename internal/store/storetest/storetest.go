// Package storetest gives a test its own part of the servers that .ci/postgres.sh and .ci/s3.sh start,
// and a way to cut it off from them.
package storetest

import (
	"context"
	"crypto/rand"
	"net/url"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// Shared returns the URLs of a new schema, which goes with the test, and of the bucket. The schema's
// connections carry its name.
func Shared(tb testing.TB) (database, blobs string) {
	server, blobs := testenv.NeedEnv(tb, "TEST_DATABASE"), testenv.NeedEnv(tb, "TEST_BLOBS")
	schema := "test_" + strings.ToLower(rand.Text())
	admin, err := pgx.Connect(tb.Context(), server)
	require.NoError(tb, err)
	_, err = admin.Exec(tb.Context(), "CREATE SCHEMA "+schema)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		_, _ = admin.Exec(context.Background(), "DROP SCHEMA "+schema+" CASCADE")
		_ = admin.Close(context.Background())
	})
	return EditURL(tb, server, func(_ *url.URL, query url.Values) {
		query.Set("search_path", schema)
		query.Set("application_name", schema)
	}), blobs
}

// EditURL returns address as edit leaves it.
func EditURL(tb testing.TB, address string, edit func(*url.URL, url.Values)) string {
	u, err := url.Parse(address)
	require.NoError(tb, err)
	query := u.Query()
	edit(u, query)
	u.RawQuery = query.Encode()
	return u.String()
}
