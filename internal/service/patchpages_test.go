package service_test

import (
	"crypto/sha256"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
)

func TestALaterPageShowsThePatchAsItIsNow(t *testing.T) {
	_, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "for f in a b c d; do seq 4000 > $f; done; seq 20000 > e")
	diff := func(request service.DiffRequest) service.DiffResult {
		result, err := svc.Diff(t.Context(), agent(), request)
		require.NoError(t, err)
		return result
	}
	whole, page := diff(service.DiffRequest{Whole: true}).Patch, diff(service.DiffRequest{})
	second := page.NextOffset
	pages := []string{page.Patch}
	for page.Truncated {
		page = diff(service.DiffRequest{Offset: page.NextOffset})
		pages = append(pages, page.Patch)
	}
	assert.Equal(t, whole, strings.Join(pages, ""))
	assert.Equal(t, pages[1], diff(service.DiffRequest{Offset: second}).Patch, "a page can be asked for again")

	diff(service.DiffRequest{})
	run(t, svc, agent(), "sed -i s/1/7/ a b")
	changed := diff(service.DiffRequest{Offset: second}).Patch
	assert.NotEqual(t, pages[1], changed)
	assert.True(t, strings.HasPrefix(diff(service.DiffRequest{Whole: true}).Patch[second:], changed))
}

func TestPagesGoOnBeyondWhatIsKeptOfAPatch(t *testing.T) {
	_, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "seq -f %0999.0f 4400 > long; echo last > z")
	whole, err := svc.Diff(t.Context(), agent(), service.DiffRequest{Whole: true})
	require.NoError(t, err)
	var pages strings.Builder
	for page := (service.DiffResult{Truncated: true}); page.Truncated; {
		page, err = svc.Diff(t.Context(), agent(), service.DiffRequest{Offset: page.NextOffset})
		require.NoError(t, err)
		pages.WriteString(page.Patch)
	}
	assert.Equal(t, sha256.Sum256([]byte(whole.Patch)), sha256.Sum256([]byte(pages.String())))
}
