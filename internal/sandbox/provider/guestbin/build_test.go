package guestbin

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// A module of one line stands in for the real one, which takes a minute to compile.
func TestAGuestIsBuiltOnceForEachVersion(t *testing.T) {
	testenv.Slow(t)
	t.Setenv("GOFLAGS", "-mod=vendor -race")
	var notices testenv.Log
	cache := filepath.Join(t.TempDir(), "a cache")
	guestOf := func(body string) (Binary, error) {
		b, err := newBuilder(fstest.MapFS{
			"go.mod":                  {Data: []byte("module sandbox-mcp\ngo 1.26.0\n")},
			"cmd/sandbox-mcp/main.go": {Data: []byte("package main\nfunc main() { " + body + " }\n")},
		}, cache, &notices)
		if err != nil {
			return Binary{}, err
		}
		return b.guest(runtime.GOARCH)
	}

	var (
		first [3]Binary
		calls sync.WaitGroup
	)
	for i := range first {
		calls.Go(func() {
			var err error
			first[i], err = guestOf(`print("one")`)
			assert.NoError(t, err)
		})
	}
	calls.Wait()
	assert.Equal(t, first[0], first[2])
	assert.Equal(t, 1, strings.Count(notices.String(), "building"))

	_, err := guestOf("missing()")
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, "undefined: missing")
	assert.FileExists(t, first[0].Path)

	require.NoError(t, os.Chtimes(first[0].Path, time.Time{}, time.Now().Add(-2*keepGuests)))
	second, err := guestOf(`print("two")`)
	require.NoError(t, err)
	assert.NotEqual(t, first[0].ID, second.ID)
	left, err := filepath.Glob(cache + "/*")
	require.NoError(t, err)
	assert.Equal(t, []string{second.Path}, left)
	if runtime.GOOS == "linux" {
		said, err := exec.Command(second.Path).CombinedOutput()
		require.NoError(t, err)
		assert.Equal(t, "two", string(said))
	}
}

func TestAProgramForAMacCarriesAllThatItsGuestNeeds(t *testing.T) {
	root, err := testenv.ModuleRoot()
	require.NoError(t, err)
	list := func(system, format string) []string {
		cmd := exec.Command("go", "list", "-deps", "-f", format, "./cmd/sandbox-mcp")
		cmd.Dir = root
		cmd.Env = append(cmd.Environ(), "GOOS="+system, "GOARCH=arm64", "CGO_ENABLED=0", "GOFLAGS=-buildvcs=false")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return strings.Fields(string(out))
	}
	carried := list("darwin", `{{if eq .ImportPath "sandbox-mcp"}}{{range .EmbedFiles}} sandbox-mcp/{{.}}{{end}}{{end}}`)
	needed := list("linux", `{{if and .Module .Module.Main}}{{range .GoFiles}} {{$.ImportPath}}/{{.}}{{end}}{{range .EmbedFiles}} {{$.ImportPath}}/{{.}}{{end}}{{end}}`)
	assert.Contains(t, needed, "sandbox-mcp/cmd/sandbox-mcp/main.go")
	assert.Subset(t, carried, append(needed, "sandbox-mcp/go.mod", "sandbox-mcp/go.sum"))
}

func TestAGuestOfAnotherCommitIsRefused(t *testing.T) {
	at := func(commit string) *debug.BuildInfo {
		return &debug.BuildInfo{Settings: []debug.BuildSetting{{Key: "vcs.revision", Value: commit}}}
	}
	assert.True(t, otherCommit(at("a"), at("b")))
	assert.False(t, otherCommit(at("a"), at("a")))
	assert.False(t, otherCommit(at("a"), &debug.BuildInfo{}), "a build need not record its commit")
	assert.False(t, otherCommit(nil, at("a")))
}
