package store

import (
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/internal/support/errs"
)

func unavailable(t *testing.T, err error) {
	t.Helper()
	require.Equal(t, errs.Unavailable, errs.ClassOf(err), "%v", err)
}

func eventually(t *testing.T, try func() bool) {
	t.Helper()
	require.Eventually(t, try, time.Minute, 10*time.Millisecond)
}

func TestTheDatabaseGoesAway(t *testing.T) {
	t.Parallel()
	ctx, options := t.Context(), shared(t)
	other := open(t, options)
	link := storetest.RelayDatabase(t, &options.Database)
	s := open(t, options)
	c := save(t, s, "t", contentFor(1))
	unlock, err := s.Records().Lock(ctx, "held", record.Exclusive)
	require.NoError(t, err)
	b := begin(t, s)
	root, err := put(t, b, tree.Empty, contentFor(2))
	require.NoError(t, err)

	link.SetDown(true)
	unavailable(t, s.Ping(ctx))
	unavailable(t, b.Commit(ctx))
	unavailable(t, s.Audit().Append(ctx, audit.Entry{}))
	unavailable(t, s.Checkpoints("").CheckBlob(ctx, blobOf("1").hash()))
	_, err = trySave(t, s, "t", tree.Empty, nil)
	unavailable(t, err)
	_, err = Open(ctx, options)
	unavailable(t, err)
	free := func() bool {
		unlock, err := other.Records().TryLock(ctx, "held", record.Shared)
		if unlock != nil {
			unlock()
		}
		return err == nil && unlock != nil
	}
	eventually(t, free)

	link.SetDown(false)
	eventually(t, func() bool { return !free() })
	unlock()
	require.True(t, free())
	eventually(t, func() bool { return s.Checkpoints("").Pin(ctx, "p", []tree.Hash{root}, b) == nil })
	requireSaved(t, s, c.ID, contentFor(1))
	save(t, s, "t", contentFor(3))
	require.Empty(t, verify(t, s))
}

func TestTheBucketGoesAway(t *testing.T) {
	t.Parallel()
	ctx, options := t.Context(), shared(t)
	link := storetest.RelayBucket(t, &options.Blobs)
	s := open(t, options)
	c := save(t, s, "t", contentFor(1))
	b := begin(t, s)
	root, err := put(t, b, tree.Empty, contentFor(2))
	require.NoError(t, err)

	link.SetDown(true)
	unavailable(t, s.Ping(ctx))
	unavailable(t, b.Commit(ctx))
	_, err = tryLoad(t, s, c.ID)
	unavailable(t, err)
	_, err = s.Verify(ctx)
	unavailable(t, err)

	link.SetDown(false)
	require.NoError(t, s.Ping(ctx))
	require.NoError(t, s.Checkpoints("").Pin(ctx, "p", []tree.Hash{root}, b))
	requireSaved(t, s, c.ID, contentFor(1))
	require.Empty(t, verify(t, s))
}

func TestAMissingBucketIsMade(t *testing.T) {
	t.Parallel()
	options := shared(t)
	options.Database = ""
	options.Blobs = storetest.EditURL(t, options.Blobs, func(u *url.URL, _ url.Values) { u.Host, u.Path = "made-on-demand", "/a/prefix" })
	s := open(t, options)
	require.Empty(t, packs(t, s))
	c := save(t, s, "t", contentFor(1))
	requireSaved(t, s, c.ID, contentFor(1))
	require.Len(t, packs(t, s), 1)
}
