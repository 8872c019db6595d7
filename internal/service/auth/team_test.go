package auth

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

func TestNoTwoIdentitiesShareATenant(t *testing.T) {
	names := rapid.StringOfN(rapid.SampledFrom([]rune("a/%2F")), 0, 4, -1)
	seen := map[string]Identity{"": {}}
	property.Check(t, func(t *rapid.T) {
		i := Identity{names.Draw(t, "user"), names.Draw(t, "org")}
		if other, taken := seen[i.Tenant()]; taken {
			require.Equal(t, other, i)
		}
		seen[i.Tenant()] = i
	})
	require.Equal(t, "acme/a%2Fb", Identity{"a/b", "acme"}.Tenant())
	for _, bad := range []Identity{{}, {Org: "acme"}, {User: "a\n"}, {User: " a"}, {User: "\xff"}, {"a", strings.Repeat("o", 129)}} {
		require.ErrorIs(t, bad.Check(), errs.InvalidArgument, bad)
	}
}

func TestATokensLife(t *testing.T) {
	ctx := t.Context()
	opened, err := store.Open(ctx, store.Options{Dir: t.TempDir()})
	require.NoError(t, err)
	defer opened.Close()
	tokens := NewTeamTokens(opened.Records())
	create := func(owner Identity, lifetime time.Duration) (string, TeamToken) {
		secret, info, err := tokens.Create(ctx, owner, lifetime)
		require.NoError(t, err)
		return secret, info
	}
	passes := func(secret string) bool {
		info, err := tokens.Check(ctx, secret)
		require.NoError(t, err)
		return info != nil
	}
	plain, info := create(Identity{User: "ann"}, 0)
	inAcme, _ := create(Identity{"ann", "acme"}, time.Hour)
	elsewhere, _ := create(Identity{"ann", "other"}, 0)
	expired, old := create(Identity{User: "bob"}, -time.Second)
	require.Equal(t, []bool{true, true, false}, []bool{passes(plain), passes(inAcme), passes(expired)})
	guessed, _ := newToken(TeamPrefix, info.ID)
	require.False(t, passes(guessed))
	found, err := tokens.Get(ctx, old.ID)
	require.NoError(t, err)
	require.Nil(t, found)

	rows, err := opened.Records().ListAll(ctx, teamKind)
	require.NoError(t, err)
	for _, row := range rows {
		require.NotContains(t, string(row.Value), strings.TrimPrefix(plain, TeamPrefix+info.ID))
	}

	_, err = tokens.Revoke(ctx, TeamFilter{ID: info.ID[:4]})
	require.ErrorIs(t, err, errs.NotFound)
	_, err = tokens.Revoke(ctx, TeamFilter{User: "ann", Org: new("")})
	require.NoError(t, err)
	require.Equal(t, []bool{false, true}, []bool{passes(plain), passes(inAcme)})
	revoked, err := tokens.Revoke(ctx, TeamFilter{User: "ann"})
	require.NoError(t, err)
	require.Len(t, revoked, 2)
	require.False(t, passes(elsewhere))
}
