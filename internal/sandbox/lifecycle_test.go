package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/support/errs"
)

func cleanUp(t *testing.T, m *sandbox.Manager, cfg *config.Loaded) string {
	t.Helper()
	cleaned, err := m.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{})
	require.NoError(t, err)
	assert.Empty(t, cleaned.Notes)
	return listed(t, m, cfg, sandbox.Filter{})
}

func background(t *testing.T, conn *sandbox.Conn, owner string) {
	t.Helper()
	_, err := wire.Exec.Call(t.Context(), conn.Session, wire.ExecRequest{Argv: []string{"sleep", "600"}, Background: true, Owner: owner})
	require.NoError(t, err)
}

func TestADryRunListsAPendingDelete(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg := site.Config("lifecycle: {policy: persistent, destroy_on_complete: true}")
	run, last, collector := site.Manager(sandbox.Options{Run: "run"}), site.Manager(sandbox.Options{}), site.Manager(sandbox.Options{})
	ensure(t, run, cfg)
	conn := ensure(t, last, cfg)
	require.NoError(t, run.Finish(t.Context(), sandbox.Ending{}, nil))
	removed := func(dryRun bool) int {
		cleaned, err := collector.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{DryRun: dryRun})
		require.NoError(t, err)
		return len(cleaned.Removed)
	}
	assert.Zero(t, removed(true), "it is still in use")

	// The last user goes without finishing, as if it were killed.
	require.NoError(t, conn.Session.Close())
	require.Eventually(t, func() bool { return removed(true) == 1 }, time.Minute, 5*time.Millisecond)
	assert.Equal(t, 1, environments(t, site))
	assert.Equal(t, 1, removed(false))
	assert.Zero(t, environments(t, site))
}

func TestLifecycles(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("lifecycle: {idle_timeout: 1h, max_lifetime: 10h}")
	for name, lifecycle := range map[string]string{"session": "session", "busy": "session", "called": "session", "long": "longrunning", "kept": "persistent"} {
		conn, err := m.Create(t.Context(), cfg, sandbox.Ref{Name: name}, sandbox.Choices{Lifecycle: lifecycle})
		require.NoError(t, err)
		if sh(t, conn, "echo unsaved > work"); name == "busy" {
			background(t, conn, "")
		}
	}
	site.Advance(50 * time.Minute)
	_, err := m.Open(t.Context(), cfg, sandbox.Ref{Name: "called"})
	require.NoError(t, err)
	site.Advance(20 * time.Minute)
	planned, err := m.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{DryRun: true})
	require.NoError(t, err)
	assert.Equal(t, []int{1, 1, 5}, []int{len(planned.Removed), len(planned.Stopped), environments(t, site)})
	assert.Equal(t, "busy:running called:running kept:running long:stopped session:stopped", cleanUp(t, m, cfg))
	site.Advance(10 * time.Hour)
	assert.Equal(t, "busy:running called:stopped kept:running long:stopped session:stopped", cleanUp(t, m, cfg))
	assert.Equal(t, 2, environments(t, site))

	busy, err := m.Reader.Inspect(t.Context(), cfg, sandbox.Ref{Name: "busy"})
	require.NoError(t, err)
	assert.Equal(t, 1, busy.Processes)
	_, err = m.Reader.Inspect(t.Context(), cfg, sandbox.Ref{Name: "unknown"})
	require.ErrorIs(t, err, errs.NotFound)
	for _, name := range []string{"session", "long"} {
		conn, err := m.Open(t.Context(), cfg, sandbox.Ref{Name: name})
		require.NoError(t, err)
		assert.Equal(t, "unsaved", sh(t, conn, "cat work"))
	}
}

// stopsOnceListed lets another process's stop come between a look at the list and a question to the guest.
type stopsOnceListed struct{ provider.Provider }

func (p stopsOnceListed) List(ctx context.Context) ([]provider.Environment, error) {
	found, err := p.Provider.List(ctx)
	for _, e := range found {
		err = errors.Join(err, p.Stop(ctx, e.ID))
	}
	return found, err
}

func (stopsOnceListed) Close() error { return nil }

func TestLookingNeverUndoesAStop(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("lifecycle: {policy: longrunning, idle_timeout: 1h, max_lifetime: 10h}")
	looker := site.Manager(sandbox.Options{Providers: site.NativeAs(stopsOnceListed{site.Native})})

	conn := ensure(t, m, cfg)
	assert.Equal(t, "default:stopped", listed(t, looker, cfg, sandbox.Filter{}))
	assert.Equal(t, "default:stopped", listed(t, m, cfg, sandbox.Filter{}))

	<-conn.Session.Done()
	ensure(t, m, cfg)
	site.Advance(2 * time.Hour)
	cleaned, err := looker.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{DryRun: true})
	require.NoError(t, err)
	assert.Empty(t, cleaned)
	assert.Equal(t, "default:stopped", listed(t, m, cfg, sandbox.Filter{}))
}

func TestCleanUpKeepsWhatItCannotSave(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("workspace: {max_files: 3}")
	sh(t, ensure(t, m, cfg), "touch 1 2 3 4 5")
	site.Advance(48 * time.Hour)
	cleaned, err := m.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{Timer: true})
	require.NoError(t, err)
	assert.Contains(t, cleaned.Notes[0], "max_files")
	assert.Equal(t, 1, environments(t, site))
}

func TestRecoveryFromLabels(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg, ref := site.Config(""), sandbox.Ref{Tenant: "owner", Name: "lost"}
	choices := sandbox.Choices{Lifecycle: "longrunning", IdleTimeout: time.Hour, Labels: map[string]string{"team": "a"}}
	conn, err := site.Manager(sandbox.Options{}).Create(t.Context(), cfg, ref, choices)
	require.NoError(t, err)
	sh(t, conn, "echo kept | tee work > /tmp/outside")

	for name, lookFirst := range map[string]bool{"by listing": true, "by name": false} {
		m := site.Manager(sandbox.Options{Store: site.Store(t.TempDir())})
		if lookFirst {
			assert.Empty(t, listed(t, m, cfg, sandbox.Filter{}), "it is another tenant's")
			assert.Equal(t, "lost:running", listed(t, m, cfg, sandbox.Filter{Tenant: "owner", Labels: choices.Labels}))
		}
		found, err := m.Open(t.Context(), cfg, ref)
		require.NoError(t, err, name)
		assert.Equal(t, "kept\nkept", sh(t, found, "cat work /tmp/outside"))
		assert.Equal(t, "longrunning", found.Lifecycle)
		assert.True(t, found.CreatedAt.Equal(conn.CreatedAt))
	}
	adopted, err := site.Manager(sandbox.Options{Store: site.Store(t.TempDir())}).Ensure(t.Context(), cfg, ref)
	require.NoError(t, err)
	assert.Equal(t, "kept", sh(t, adopted, "cat work"))
	assert.Equal(t, "longrunning", adopted.Lifecycle)
	assert.True(t, adopted.CreatedAt.Equal(conn.CreatedAt))
}

func TestTheEndOfARun(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		lifecycle              string
		ending                 sandbox.Ending
		checkpoints, processes int // none of either means that it was removed
	}{
		{"snapshot: each-change", sandbox.Ending{}, 2, 1},
		{"snapshot: after-run", sandbox.Ending{Err: errors.New("failed")}, 2, 1},
		{"snapshot: after-setup", sandbox.Ending{}, 1, 1},
		{"snapshot: none", sandbox.Ending{Aborted: true}, 1, 0},
		{"on_abort: destroy", sandbox.Ending{}, 2, 1},
		{"on_abort: destroy", sandbox.Ending{Aborted: true}, 0, 0},
		{"destroy_on_complete: true", sandbox.Ending{}, 0, 0},
	} {
		site := sandboxtest.New(t, "")
		cfg := site.Config("lifecycle: {policy: persistent, " + c.lifecycle + "}")
		m, other := site.Manager(sandbox.Options{Run: "run"}), site.Manager(sandbox.Options{})
		conn := ensure(t, m, cfg)
		sh(t, conn, "touch work")
		background(t, conn, "run")
		ensure(t, other, cfg)
		require.NoError(t, m.Finish(t.Context(), c.ending, nil))
		assert.Equal(t, 1, environments(t, site), "a destroy waits for the last user")
		require.NoError(t, other.Finish(t.Context(), sandbox.Ending{}, nil))

		thread, err := other.Reader.History(t.Context(), cfg, first)
		if c.checkpoints == 0 {
			require.ErrorIs(t, err, errs.NotFound, c.lifecycle)
			assert.Zero(t, environments(t, site))
			continue
		}
		history, errHistory := thread.Recent(t.Context(), 9)
		info, errInfo := other.Reader.Inspect(t.Context(), cfg, first)
		require.NoError(t, errors.Join(err, errHistory, errInfo))
		assert.Equal(t, []int{c.checkpoints, c.processes}, []int{len(history), info.Processes}, c.lifecycle)
	}
}

func TestOneshot(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("lifecycle: {policy: oneshot}")
	conn := ensure(t, m, cfg)
	sh(t, conn, "touch work")
	removed, err := m.Completed(t.Context(), conn)
	require.NoError(t, err)
	assert.True(t, removed)
	assert.Empty(t, sh(t, ensure(t, m, cfg), "ls"))
}

func TestReuseNone(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg, run := site.Config("lifecycle: {reuse: none}"), site.Manager(sandbox.Options{Run: "one"})
	one := ensure(t, run, cfg)
	sh(t, one, "touch work /tmp/outside")
	beside := ensure(t, site.Manager(sandbox.Options{Run: "two"}), cfg)
	assert.NotEqual(t, one.Name, beside.Name)
	assert.Contains(t, strings.Join(beside.Notices(), " "), beside.Name)
	noRun := site.Manager(sandbox.Options{})
	assert.Equal(t, one.Key, ensure(t, noRun, cfg).Key)
	require.NoError(t, errors.Join(noRun.Close(), run.Close()))

	next := ensure(t, site.Manager(sandbox.Options{Run: "three"}), cfg)
	assert.NotEqual(t, one.Key, next.Key)
	assert.Equal(t, "work", sh(t, next, "test ! -e /tmp/outside && ls"))
}

func TestHooks(t *testing.T) {
	t.Parallel()
	site, log := sandboxtest.New(t, ""), filepath.Join(t.TempDir(), "log")
	cfg := site.Config(fmt.Sprintf(`{workspace: {secrets: {TOKEN: hunter2}}, lifecycle: {destroy_on_complete: true},
	  hooks: {on_ready: %[1]s, on_file: %[1]s, on_error: %[1]s, on_destroy: %[1]s, on_file_create: ["false"]}}`, "[sh, -c, 'cat >> "+log+"']"))
	m := site.Manager(sandbox.Options{Run: "run"})
	sh(t, ensure(t, m, cfg), "touch new")
	require.NoError(t, m.Finish(t.Context(), sandbox.Ending{Err: errors.New("it printed hunter2")}, nil))
	logged, err := os.ReadFile(log)
	require.NoError(t, err)
	lines := strings.Split(strings.TrimSpace(string(logged)), "\n")
	require.Len(t, lines, 4)
	for i, want := range []string{`"type":"ready"`, `"type":"create","path":"new","sandbox":"default"`, `"error":"it printed ***"`, `"type":"destroy"`} {
		assert.Contains(t, lines[i], want)
	}
}

func TestAHookThatHangsIsEndedAndLogged(t *testing.T) {
	t.Parallel()
	var logged strings.Builder
	site := sandboxtest.New(t, "")
	m := site.Manager(sandbox.Options{Run: "run", Log: slog.New(slog.NewTextHandler(&logged, nil))})
	conn := ensure(t, m, site.Config(`hooks: {on_ready: [sleep, "6000"], on_file_create: [sleep, "6000"], timeout: 50ms}`))
	assert.Equal(t, "works", sh(t, conn, "touch one two; echo works"))
	require.NoError(t, errors.Join(m.Finish(t.Context(), sandbox.Ending{}, nil), m.Close()))
	assert.Equal(t, 2, strings.Count(logged.String(), `"a hook failed" hook=sleep event=create`), "one holds up no later event")
	assert.Contains(t, logged.String(), `"a hook failed" hook=sleep event=ready`)
}
