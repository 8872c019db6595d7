package watch_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/watch"
)

func sh(t testing.TB, dir, script string) {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func start(t *testing.T, root string, options watch.Options) *watch.Watcher {
	w, err := watch.New(root, options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.Close()); assert.NoError(t, w.Close()) })
	return w
}

func show(batch watch.Batch) string {
	var events []string
	for _, e := range batch.Events {
		events = append(events, string(e.Type)+" "+e.Path)
	}
	return strings.Join(events, ", ")
}

func TestMergedEvents(t *testing.T) {
	t.Parallel()
	for _, polls := range []bool{false, true} {
		root, outside := t.TempDir(), t.TempDir()
		sh(t, root, "mkdir d; touch a b d/c")
		w := start(t, root, watch.Options{PollOnly: polls})
		for _, step := range [][2]string{
			{"mkdir -p x/y; echo 1 >x/y/new; echo 2 >>x/y/new; echo 3 >a; rm b", "change a, delete b, create x/y/new"},
			{"touch brief; rm brief; echo 45 >tmp; mv tmp a; mkfifo pipe", "change a"},
			{"mv d e", "delete d/c, create e/c"},
			{"rm a; mkdir a; touch a/f; rm -r e; touch e", "delete a, create a/f, create e, delete e/c"},
			{"ln -s " + outside + " link; touch link/beyond", "create link"},
			{"touch link/more; echo 3 >>x/y/new", "change x/y/new"},
		} {
			sh(t, root, step[0])
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			batch, err := w.Next(ctx)
			cancel()
			require.NoError(t, err)
			assert.Equal(t, step[1], show(batch), "after %s", step[0])
		}
	}
}

func TestSkippingFollowsTheRules(t *testing.T) {
	root := t.TempDir()
	sh(t, root, "mkdir out src; touch out/old src/old; printf out >rules")
	w := start(t, root, watch.Options{RuleFile: "rules", Rules: func() watch.Skip {
		name, _ := os.ReadFile(filepath.Join(root, "rules"))
		return func(path string, _ bool) bool { return path == string(name) }
	}})
	for _, step := range [][2]string{
		{"touch out/a src/a", "create src/a"},
		{"printf src >next; mv next rules", "change rules"},
		{"touch out/b src/b; rm src/old out/old", "create out/b, delete out/old"},
	} {
		sh(t, root, step[0])
		assert.Equal(t, step[1], show(w.Flush()), "after %s", step[0])
	}
}

func TestCancellingLosesNothing(t *testing.T) {
	root := t.TempDir()
	w := start(t, root, watch.Options{})
	sh(t, root, "touch a")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for range 20 {
		_, err := w.Next(cancelled)
		require.ErrorIs(t, err, context.Canceled)
	}
	batch, err := w.Next(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "create a", show(batch))
}

func TestMissingRoot(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	_, err := watch.New(missing, watch.Options{})
	require.ErrorIs(t, err, os.ErrNotExist)
	_, err = watch.NewTracker(missing)
	require.ErrorIs(t, err, os.ErrNotExist)
}
