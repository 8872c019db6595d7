package pack

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestABucketThatFallsSilentInATransferIsUnavailable(t *testing.T) {
	testenv.Slow(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
			w.Header().Set("Content-Length", "100")
			_, _ = io.WriteString(w, "the start")
			_ = http.NewResponseController(w).Flush()
		}
		<-t.Context().Done()
	}))
	t.Cleanup(server.Close)
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	bucket, err := OpenS3("s3://bucket?region=here&endpoint="+server.URL, "packs", t.TempDir())
	require.NoError(t, err)
	defer bucket.Close()
	bucket.idleTimeout = 100 * time.Millisecond

	body, err := bucket.Open(t.Context(), "pack", 0, 100)
	if err == nil {
		defer body.Close()
		_, err = io.ReadAll(body)
	}
	require.ErrorIs(t, err, errs.Unavailable)

	const size = s3PartSize - 1 // one request, and more than the kernel buffers
	draft, err := bucket.Create("pack")
	require.NoError(t, err)
	defer draft.Close()
	_, err = draft.WriteAt([]byte{0}, size-1)
	require.NoError(t, err)
	require.ErrorIs(t, draft.Seal(t.Context(), size), errs.Unavailable)
}

func TestOnlyTheBucketItselfCanSayThatAPackIsMissing(t *testing.T) {
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	for body, missing := range map[string]bool{
		"<Error><Code>NoSuchKey</Code></Error>": true, "": false, "404 page not found": false, "<html><body>Not Found</body></html>": false,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusNotFound)
			_, _ = io.WriteString(w, body)
		}))
		t.Cleanup(server.Close)
		bucket, err := OpenS3("s3://bucket?region=here&endpoint="+server.URL, "packs", t.TempDir())
		require.NoError(t, err)
		t.Cleanup(func() { _ = bucket.Close() })
		_, err = bucket.Open(t.Context(), "pack", 0, 100)
		if missing {
			require.ErrorIs(t, err, ErrMissing)
			continue
		}
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, "proxy")
		_, err = bucket.List(t.Context())
		require.ErrorIs(t, err, errs.Unavailable, "the bucket is not taken for empty")
	}
}
