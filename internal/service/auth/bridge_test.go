package auth

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/record"
)

type fixture struct {
	*BridgeTokens
	records record.Store
	grant   Grant
	pass    func(time.Duration)
}

func open(t testing.TB) fixture {
	var passed atomic.Int64
	start := time.Now()
	opened, err := store.Open(t.Context(), store.Options{Dir: t.TempDir(), Now: func() time.Time { return start.Add(time.Duration(passed.Load())) }})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, opened.Close()) })
	f := fixture{records: opened.RelaxedRecords(), pass: func(d time.Duration) { passed.Add(int64(d)) }}
	f.BridgeTokens = NewBridgeTokens(f.records, Scope{Sandbox: "a", Endpoint: "1"})
	f.grant, err = f.Issue(t.Context())
	require.NoError(t, err)
	return f
}

func (f fixture) rows(t *testing.T) []record.Row {
	rows, err := f.records.ListAll(t.Context(), "bridge-token")
	require.NoError(t, err)
	return rows
}

func TestATokenHasOneScopeAndPurpose(t *testing.T) {
	f, ctx := open(t), t.Context()
	require.NoError(t, NewBridgeTokens(f.records, Scope{Sandbox: "a", Endpoint: "1"}).Check(ctx, Access, f.grant.Access))
	for _, scope := range []Scope{{Sandbox: "b", Endpoint: "1"}, {Sandbox: "a", Endpoint: "2"}, {Tenant: "t", Sandbox: "a", Endpoint: "1"}} {
		require.ErrorIs(t, NewBridgeTokens(f.records, scope).Check(ctx, Access, f.grant.Access), ErrInvalidToken)
	}
	for _, wrong := range []string{"", BridgePrefix, BridgePrefix + strings.Repeat("\x00", 40), f.grant.Access + "A", f.grant.Access[:30], f.grant.Refresh, f.grant.Route} {
		require.ErrorIs(t, f.Check(ctx, Access, wrong), ErrInvalidToken)
	}
	_, err := f.Refresh(ctx, f.grant.Access)
	require.ErrorIs(t, err, ErrInvalidToken)
	for _, secret := range []string{f.grant.Access, f.grant.Refresh, f.grant.Route} {
		require.NotContains(t, string(f.rows(t)[0].Value), secret[len(secret)-20:])
	}
}

func TestUseKeepsATokenAlive(t *testing.T) {
	f, ctx := open(t), t.Context()
	for range 10 {
		f.pass(25 * time.Hour)
		require.NoError(t, f.Check(ctx, Route, f.grant.Route))
	}
	require.NoError(t, f.Check(ctx, Access, f.grant.Access))
	require.NoError(t, f.Sweep(ctx))
	require.Len(t, f.rows(t), 1)
	f.pass(GrantLifetime)
	require.ErrorIs(t, f.Check(ctx, Access, f.grant.Access), ErrInvalidToken)
	require.NoError(t, f.Sweep(ctx))
	require.Empty(t, f.rows(t))
}

func TestRefresh(t *testing.T) {
	f, ctx := open(t), t.Context()
	var fresh []string
	for range 17 {
		access, err := f.Refresh(ctx, f.grant.Refresh)
		require.NoError(t, err)
		fresh = append(fresh, access)
	}
	require.ErrorIs(t, f.Check(ctx, Access, fresh[0]), ErrInvalidToken)
	require.NoError(t, f.Check(ctx, Access, fresh[1]))
	require.NoError(t, f.Check(ctx, Access, f.grant.Access))

	f.pass(RefreshedLifetime)
	require.ErrorIs(t, f.Check(ctx, Access, fresh[1]), ErrInvalidToken)
	f.pass(GrantLifetime)
	access, err := f.Refresh(ctx, f.grant.Refresh)
	require.NoError(t, err)
	require.NoError(t, f.Check(ctx, Access, access))
	f.pass(RefreshLifetime)
	_, err = f.Refresh(ctx, f.grant.Refresh)
	require.ErrorIs(t, err, ErrInvalidToken)
}

func TestRevoke(t *testing.T) {
	f, ctx := open(t), t.Context()
	for _, scope := range []Scope{{Sandbox: "a", Endpoint: "2"}, {Sandbox: "b", Endpoint: "1"}} {
		_, err := NewBridgeTokens(f.records, scope).Issue(ctx)
		require.NoError(t, err)
	}
	require.NoError(t, f.Revoke(ctx))
	require.ErrorIs(t, f.Check(ctx, Access, f.grant.Access), ErrInvalidToken)
	require.Len(t, f.rows(t), 2)
	require.NoError(t, f.RevokeAll(ctx))
	require.Len(t, f.rows(t), 1)
}

func BenchmarkIssue(b *testing.B) {
	f := open(b)
	for b.Loop() {
		_, err := f.Issue(b.Context())
		require.NoError(b, err)
	}
}

func BenchmarkCheck(b *testing.B) {
	f := open(b)
	for b.Loop() {
		require.NoError(b, f.Check(b.Context(), Access, f.grant.Access))
	}
}
