package e2e_test

import (
	"fmt"
	"strings"
	"testing"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

type args = e2e.Args

// world starts a parallel test with an empty project. -short skips the test.
func world(t *testing.T) *e2e.World {
	t.Helper()
	testenv.Slow(t)
	return shortWorld(t)
}

// repository starts a parallel test with a small git project and a policy that allows all. -short skips the test.
func repository(t *testing.T) *e2e.World {
	t.Helper()
	testenv.Slow(t)
	return shortRepository(t)
}

// shortWorld is [world] for the few tests, about one for each main feature, that also run under -short.
func shortWorld(t *testing.T) *e2e.World {
	t.Helper()
	t.Parallel()
	return e2e.New(t)
}

// shortRepository is [repository] for such a test.
func shortRepository(t *testing.T) *e2e.World {
	t.Helper()
	w := shortWorld(t)
	w.Configure(e2e.OpenPolicy)
	w.Put("a.txt", lines())
	w.Put("old.txt", "old\n")
	w.Put(".gitignore", "build/\n")
	w.Commit("Start")
	return w
}

// lines returns thirty numbered lines, with each pair of replacements made.
func lines(replacements ...string) string {
	var b strings.Builder
	for n := range 30 {
		fmt.Fprintf(&b, "line %d\n", n+1)
	}
	return strings.NewReplacer(replacements...).Replace(b.String())
}

func onBothRevisions(t *testing.T, test func(t *testing.T, revision string)) {
	t.Helper()
	t.Parallel()
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		t.Run(revision, func(t *testing.T) { test(t, revision) })
	}
}

const (
	commit = "git -c user.name=Agent -c user.email=agent@example.com -c maintenance.auto=false commit -q"

	// listing prints every path in the workspace with its kind, mode, target and content.
	listing = `{ find . -mindepth 1 -printf '%p %y %m %l\n'; find . -type f -exec sha256sum {} +; } | LC_ALL=C sort`
)
