package review_test

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

var screenshots = flag.String("screenshots", "", "write pictures of the page to this folder")

// visit opens a site's page. At the end it checks that the page threw nothing and fetched from nowhere else.
func visit(t *testing.T, s *site) *browser {
	b := startBrowser(t)
	b.open(s.url.String())
	t.Cleanup(func() {
		assert.Empty(t, b.problems.String())
		for address := range strings.Lines(b.requests.String()) {
			assert.True(t, strings.HasPrefix(address, "http://"+s.url.Host+"/") || strings.HasPrefix(address, "data:"), address)
		}
	})
	return b
}

func saveScreenshots(b *browser, name string) {
	if *screenshots == "" {
		return
	}
	for _, scheme := range []string{"dark", "light"} {
		require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, name+"-"+scheme+".png"), b.screenshot(scheme), 0o644))
	}
}

func TestReviewInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	b := visit(t, s)
	b.see("#summary", "no sandbox yet")
	s.sh("sed -i s/two/2/ a.txt")
	b.see(".minus", "two")
	saveScreenshots(b, "ui")
	b.click("#toolbar", "Apply")
	b.click("dialog", "Apply")
	b.see("#outcome .good", "default: Applied 1 file")
	assert.Equal(t, "one\n2\nthree\n", s.Get("a.txt"))
}
