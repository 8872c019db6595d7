package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv/gittest"
)

var first = sandbox.Ref{Name: "default"}

func ensure(t *testing.T, m *sandbox.Manager, cfg *config.Loaded) *sandbox.Conn {
	t.Helper()
	conn, err := m.Ensure(t.Context(), cfg, first)
	require.NoError(t, err)
	require.NoError(t, conn.SetUp(t.Context(), sandbox.SetupRequired, 0, sandbox.Env{}))
	return conn
}

// sh runs a command, and takes no checkpoint.
func sh(t *testing.T, conn *sandbox.Conn, command string) string {
	t.Helper()
	env, err := conn.Env()
	require.NoError(t, err)
	result, err := wire.Exec.Call(t.Context(), conn.Session, wire.ExecRequest{Command: command, Env: env.Vars})
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, result.Stderr)
	return strings.TrimSpace(result.Stdout)
}

func listed(t *testing.T, m *sandbox.Manager, cfg *config.Loaded, filter sandbox.Filter) string {
	t.Helper()
	infos, _, err := m.Reader.List(t.Context(), cfg, filter)
	require.NoError(t, err)
	var words []string
	for _, info := range infos {
		words = append(words, info.Name+":"+info.Status)
	}
	return strings.Join(words, " ")
}

func environments(t *testing.T, site *sandboxtest.Site) int {
	t.Helper()
	found, err := site.Native.List(t.Context())
	require.NoError(t, err)
	return len(found)
}

func TestKey(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	key := func(m *sandbox.Manager, yaml string, ref sandbox.Ref) string {
		key, err := m.Key(t.Context(), site.Config(yaml), ref, sandbox.Choices{})
		require.NoError(t, err)
		return key
	}
	m := site.Manager(sandbox.Options{Run: "one"})
	plain := key(m, "", first)
	assert.Regexp(t, "^[0-9a-f]{32}$", plain)
	for _, same := range []string{
		"provider: native", "policy: {default: deny}", "resources: {pids: 99}",
		"workspace: {env: {A: b}, scripts: {t: u}, secrets: {T: {env: X}}, exclude: [x]}",
	} {
		assert.Equal(t, plain, key(m, same, first), same)
	}
	const git = "workspace: {source: {git: 'https://%sexample.com/r', token: {env: %s}}}"
	assert.Equal(t, key(m, fmt.Sprintf(git, "", "A"), first), key(m, fmt.Sprintf(git, "u:p@", "B"), first))

	seen := map[string]bool{plain: true}
	for _, other := range []string{
		key(m, "", sandbox.Ref{Name: "other"}), key(m, "", sandbox.Ref{Tenant: "u", Name: "default"}),
		key(m, "provider: local", first), key(m, "{provider: docker, image: a}", first), key(m, "{provider: docker, image: b}", first),
		key(m, "workspace: {setup: [a]}", first), key(m, "workspace: {root: /x}", first), key(m, "workspace: {source: {empty: true}}", first),
		key(m, "lifecycle: {reuse: none}", first), key(site.Manager(sandbox.Options{Run: "two"}), "lifecycle: {reuse: none}", first),
	} {
		assert.False(t, seen[other])
		seen[other] = true
	}
	assert.Equal(t, key(m, "{provider: docker, image: 'buildpack-deps:trixie'}", first), key(m, "provider: docker", first))
}

func TestWorkFollowsItsName(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("")
	_, err := m.Open(t.Context(), cfg, first)
	require.ErrorIs(t, err, errs.NotFound)
	conn := ensure(t, m, cfg)
	assert.Same(t, conn, ensure(t, m, site.Config("workspace: {env: {A: b}}")))
	assert.Equal(t, "b "+conn.Key, sh(t, conn, "echo $A $SANDBOX_MCP_ID; echo 1 > work; touch /tmp/outside"))

	_, err = m.Stop(t.Context(), cfg, first)
	require.NoError(t, err)
	assert.Equal(t, "default:stopped", listed(t, m, cfg, sandbox.Filter{}))
	sh(t, ensure(t, m, cfg), "test -e /tmp/outside; echo 2 >> work")

	moved := ensure(t, m, site.Config("provider: local"))
	assert.True(t, moved.Unisolated)
	assert.Zero(t, environments(t, site))
	sh(t, moved, "echo 3 >> work")

	cfg = site.Config("workspace: {setup: ['touch ~/set-up']}")
	conn = ensure(t, m, cfg)
	require.NoError(t, site.Native.Destroy(t.Context(), conn.Key))
	<-conn.Session.Done()
	conn = ensure(t, m, cfg)
	assert.Equal(t, "1\n2\n3", sh(t, conn, "test -e ~/set-up && cat work"))
	prepared, err := conn.Prepare(t.Context())
	require.NoError(t, err)
	assert.Contains(t, prepared.Notes[0], "rebuilt")

	_, err = m.Ensure(t.Context(), site.Config("workspace: {strategy: none}"), first)
	require.ErrorIs(t, err, errs.Conflict)
	work, err := m.Reader.Unapplied(t.Context(), cfg, first)
	require.NoError(t, err)
	assert.Len(t, work.Changed, 1)
	_, err = m.Destroy(t.Context(), cfg, first)
	require.NoError(t, err)
	assert.Empty(t, sh(t, ensure(t, m, cfg), "ls"))
}

func TestSetup(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m := site.Manager(sandbox.Options{})
	cfg := site.Config(`workspace: {setup: ["mkdir out; cd out; export W=ran; set -e", {parallel: ["echo $W > a", "echo $W > b"]}, "exit 0",
	  {parallel: ["true", "test -e mended || { printf no-such-thing >&2; exit 9; }"]}]}`)
	conn, err := m.Ensure(t.Context(), cfg, first)
	require.NoError(t, err)
	err = conn.SetUp(t.Context(), sandbox.SetupForCommand, 0, sandbox.Env{})
	require.ErrorContains(t, err, "step 4 of the set-up, `test -e mended")
	require.ErrorContains(t, err, "exit code 9")
	assert.True(t, strings.HasSuffix(err.Error(), "\nno-such-thing"), err)
	assert.Empty(t, sh(t, conn, "ls"), "what it wrote is taken back")

	foldertest.Put(t, site.Project, "mended", "")
	_, err = conn.Prepare(t.Context())
	require.NoError(t, err)
	var steps atomic.Int32
	err = conn.SetUp(sandbox.WithProgress(t.Context(), func(step string, _, _ int64) {
		if strings.HasPrefix(step, "set-up") {
			steps.Add(1)
		}
	}), sandbox.SetupForCommand, 0, sandbox.Env{})
	require.NoError(t, err)
	assert.Equal(t, int32(4), steps.Load())
	assert.Equal(t, "ran\nran", sh(t, conn, "cat out/a out/b"))
	_, err = conn.Workspace.Find(t.Context(), "setup")
	require.NoError(t, err)
}

func TestCommandsRunOnceAHangingSetUpIsKilled(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	conn, err := site.Manager(sandbox.Options{}).Ensure(t.Context(), site.Config("workspace: {setup: ['sleep 600']}"), first)
	require.NoError(t, err)
	var process string
	for found := false; !found; {
		err := conn.SetUp(t.Context(), sandbox.SetupForCommand, 10*time.Millisecond, sandbox.Env{})
		require.ErrorContains(t, err, "still running")
		_, process, found = strings.Cut(err.Error(), "it is the process ")
	}
	process, _, _ = strings.Cut(process, ":")
	_, err = wire.ProcessKill.Call(t.Context(), conn.Session, wire.ProcessRequest{Process: process})
	require.NoError(t, err)
	require.ErrorContains(t, conn.SetUp(t.Context(), sandbox.SetupForCommand, 0, sandbox.Env{}), "step 1 of the set-up")
	require.NoError(t, conn.SetUp(t.Context(), sandbox.SetupForCommand, 0, sandbox.Env{}))
}

// slowCreate has each Create wait until the test lets it go on.
type slowCreate struct {
	provider.Provider
	entered, proceed chan struct{}
}

func (p slowCreate) Create(ctx context.Context, spec provider.Spec) error {
	p.entered <- struct{}{}
	select {
	case <-p.proceed:
		return p.Provider.Create(ctx, spec)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (slowCreate) Close() error { return nil }

func TestMakingASandboxOutlastsItsCaller(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	slow := slowCreate{site.Native, make(chan struct{}, 2), make(chan struct{})}
	m, cfg := site.Manager(sandbox.Options{Providers: site.NativeAs(slow)}), site.Config("workspace: {setup: ['echo once >> log']}")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-slow.entered
		cancel()
	}()
	_, err := m.Ensure(ctx, cfg, first)
	require.ErrorIs(t, err, context.Canceled)

	close(slow.proceed)
	assert.Equal(t, "once", sh(t, ensure(t, m, cfg), "cat log"))
	assert.Empty(t, slow.entered, "the second call made no environment of its own")
}

func TestDestroyInterruptsTheMakingOfASandbox(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	slow, cfg := slowCreate{site.Native, make(chan struct{}), nil}, site.Config("")
	maker, failed := site.Manager(sandbox.Options{Providers: site.NativeAs(slow)}), make(chan error, 1)
	go func() {
		_, err := maker.Ensure(t.Context(), cfg, first)
		failed <- err
	}()
	<-slow.entered
	_, err := site.Manager(sandbox.Options{}).Destroy(t.Context(), cfg, first)
	require.NoError(t, err)
	require.ErrorContains(t, <-failed, "while it was being set up")
	names, err := maker.Reader.Names(t.Context(), cfg, "")
	require.NoError(t, err)
	assert.Empty(t, names)
}

func TestGitAndEmptySources(t *testing.T) {
	gittest.Isolate(t)
	site, origin := sandboxtest.New(t, ""), t.TempDir()
	gittest.Sh(t, origin, "git init -qb main; echo 1 > a; git add a; git commit -qm one; git branch old; echo 2 > a; git commit -qam two")
	m := site.Manager(sandbox.Options{})
	conn := ensure(t, m, site.Config("workspace: {source: {git: 'file://"+origin+"', ref: old, depth: 1}}"))
	assert.Equal(t, "/workspace\n1", sh(t, conn, "pwd -P; cat a; git status --short"))
	_, err := conn.Workspace.PlanApply(t.Context(), workspace.ApplyRequest{})
	require.ErrorIs(t, err, errs.Unavailable)
	clones, err := os.ReadDir(filepath.Join(site.State, "clones"))
	require.NoError(t, err)
	assert.Empty(t, clones)
	assert.Empty(t, sh(t, ensure(t, m, site.Config("workspace: {source: {empty: true}}")), "ls -A"))
}

func TestPools(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg := site.Config("{image: x, pools: [{name: small, provider: native, max_total: 3, max_per_user: 2}, {name: down, provider: docker}]}")
	managers := []*sandbox.Manager{site.Manager(sandbox.Options{}), site.Manager(sandbox.Options{})}
	create := func(tenant string) (made int) {
		results := make([]error, 4)
		var group sync.WaitGroup
		for i := range results {
			group.Go(func() {
				_, results[i] = managers[i%2].Create(t.Context(), cfg, sandbox.Ref{Tenant: tenant}, sandbox.Choices{Labels: map[string]string{"by": tenant}})
			})
		}
		group.Wait()
		for _, err := range results {
			if !errors.Is(err, errs.LimitExceeded) {
				require.NoError(t, err)
				made++
			}
		}
		return made
	}
	assert.Equal(t, []int{2, 1}, []int{create("a"), create("b")})

	m := managers[0]
	for choices, class := range map[*sandbox.Choices]error{
		{Pool: "down"}: errs.Unavailable, {Pool: "typo"}: errs.NotFound, {Lifecycle: "for ever"}: errs.InvalidArgument,
		{Image: "x"}: errs.InvalidArgument, {Labels: map[string]string{"sandbox-mcp.name": "x"}}: errs.InvalidArgument,
	} {
		_, err := m.Create(t.Context(), cfg, first, *choices)
		require.ErrorIs(t, err, class)
	}
	infos, notes, err := m.Reader.List(t.Context(), cfg, sandbox.Filter{Tenant: "b", Pool: "small", Labels: map[string]string{"by": "b"}})
	require.NoError(t, err)
	assert.Len(t, infos, 1)
	assert.Len(t, notes, 1, "a pool that is down does not stop the others")
	assert.Empty(t, listed(t, m, cfg, sandbox.Filter{Tenant: "b", Labels: map[string]string{"by": "a"}}))
	pools, err := m.Reader.Pools(t.Context(), cfg)
	require.NoError(t, err)
	assert.Equal(t, []int{3, 0}, []int{pools[0].Sandboxes, pools[1].Sandboxes})
}

func TestFork(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	m, cfg := site.Manager(sandbox.Options{}), site.Config("")
	conn := ensure(t, m, cfg)
	sh(t, conn, "echo now > work")
	for from, want := range map[string]string{"": "work", "base": ""} {
		fork, err := m.Fork(t.Context(), cfg, conn, from, "of-"+from, sandbox.Choices{})
		require.NoError(t, err)
		assert.Equal(t, want, sh(t, fork, "ls"))
	}
	for _, c := range []struct {
		from, name string
		class      error
	}{{"", "default", errs.Conflict}, {"absent", "new", errs.NotFound}, {"", "../up", errs.InvalidArgument}} {
		_, err := m.Fork(t.Context(), cfg, conn, c.from, c.name, sandbox.Choices{})
		require.ErrorIs(t, err, c.class)
	}
	assert.Equal(t, "default:running of-:running of-base:running", listed(t, m, cfg, sandbox.Filter{}))
}
