package auth

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const teamKind = "team-token"

// A TeamToken describes a token of a team's server, without its secret. One with an account is a sign-in.
type TeamToken struct {
	ID string `json:"id"`
	Identity
	Account
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

type teamRecord struct {
	TeamToken
	Hash Hash `json:"hash,omitempty"`

	// A sign-in has these instead.
	Seed      string    `json:"seed,omitempty"`
	RevokedAt time.Time `json:"revoked_at,omitzero"`
}

// recordID returns the id of the record that holds a token.
func recordID(tokenID string) string { return tokenID[:min(len(tokenID), idLength)] }

// TeamTokens are the team tokens of one store. They are kept under no tenant, since the token is what
// tells the tenant.
type TeamTokens struct{ table tokenTable[teamRecord] }

// NewTeamTokens returns the team tokens of a store.
func NewTeamTokens(store record.Store) TeamTokens {
	return TeamTokens{tokenTable[teamRecord]{Table: record.NewTable[teamRecord](store, teamKind), store: store, tokenPrefix: TeamPrefix}}
}

// Create makes a token, which cannot be shown again. A lifetime of zero never ends.
func (t TeamTokens) Create(ctx context.Context, owner Identity, lifetime time.Duration) (secret string, _ TeamToken, _ error) {
	if err := owner.Check(); err != nil {
		return "", TeamToken{}, err
	}
	now, err := t.table.store.Now(ctx)
	if err != nil {
		return "", TeamToken{}, err
	}
	info := TeamToken{ID: random(idLength), Identity: owner, CreatedAt: now.UTC()}
	if lifetime != 0 {
		info.ExpiresAt = info.CreatedAt.Add(lifetime)
	}
	secret, hash := newToken(TeamPrefix, info.ID)
	return secret, info, t.table.Put(ctx, "", info.ID, teamRecord{TeamToken: info, Hash: hash})
}

// Check returns the token with this secret, or nil if no live one has it.
func (t TeamTokens) Check(ctx context.Context, secret string) (*TeamToken, error) {
	found, err := t.table.lookup(ctx, secret)
	if found == nil || !found.Hash.Matches(secret) {
		return nil, err
	}
	return t.unlessExpired(ctx, &found.TeamToken)
}

// Get returns the live token with this id, or nil.
func (t TeamTokens) Get(ctx context.Context, id string) (*TeamToken, error) {
	found, err := t.table.Get(ctx, "", recordID(id))
	if found == nil || found.ID != id {
		return nil, err
	}
	return t.unlessExpired(ctx, &found.TeamToken)
}

func (t TeamTokens) unlessExpired(ctx context.Context, token *TeamToken) (*TeamToken, error) {
	if token.ExpiresAt.IsZero() {
		return token, nil
	}
	now, err := t.table.store.Now(ctx)
	if err != nil || !token.LiveAt(now) {
		return nil, err
	}
	return token, nil
}

// LiveAt reports whether the token has yet to expire.
func (t TeamToken) LiveAt(now time.Time) bool { return t.ExpiresAt.IsZero() || now.Before(t.ExpiresAt) }

// A TeamFilter selects tokens. A zero field matches all.
type TeamFilter struct {
	ID   string
	User string
	Org  *string // "" is no organisation
}

func (f TeamFilter) matches(t TeamToken) bool {
	return (f.ID == "" || f.ID == t.ID) && (f.User == "" || f.User == t.User) && (f.Org == nil || *f.Org == t.Org)
}

// List returns tokens, expired ones included, by organisation, user and age. If some records are damaged it
// returns the others, and the error.
func (t TeamTokens) List(ctx context.Context, filter TeamFilter) ([]TeamToken, error) {
	all, err := t.table.List(ctx, "", recordID(filter.ID))
	infos := []TeamToken{}
	for _, s := range all {
		if filter.matches(s.TeamToken) {
			infos = append(infos, s.TeamToken)
		}
	}
	slices.SortFunc(infos, func(a, b TeamToken) int {
		return cmp.Or(cmp.Compare(a.Org, b.Org), cmp.Compare(a.User, b.User), a.CreatedAt.Compare(b.CreatedAt))
	})
	return infos, err
}

// Revoke deletes the tokens that match, and returns them. A sign-in stays, as an expired one, until its user comes
// with a newer access token. Finding none is [errs.NotFound].
func (t TeamTokens) Revoke(ctx context.Context, filter TeamFilter) ([]TeamToken, error) {
	return t.each(ctx, filter, func(token TeamToken) error {
		if token.Issuer != "" {
			return t.endSignIn(ctx, token.ID)
		}
		return t.table.Delete(ctx, "", token.ID)
	})
}

// Forget is [TeamTokens.Revoke], but deletes sign-ins too, so that any account may take their names.
func (t TeamTokens) Forget(ctx context.Context, filter TeamFilter) ([]TeamToken, error) {
	return t.each(ctx, filter, func(token TeamToken) error { return t.table.Delete(ctx, "", recordID(token.ID)) })
}

func (t TeamTokens) each(ctx context.Context, filter TeamFilter, revoke func(TeamToken) error) ([]TeamToken, error) {
	if filter == (TeamFilter{}) {
		return nil, errs.InvalidArgument.Errorf("nothing is named to revoke; give a token's id, --user or --org")
	}
	// A damaged record of another token must not keep these from being revoked.
	found, errList := t.List(ctx, filter)
	if len(found) == 0 {
		return nil, cmp.Or(errList, errs.NotFound.Errorf("no token matches; `sandbox-mcp token list` shows them all"))
	}
	for i, info := range found {
		if err := revoke(info); err != nil {
			return found[:i], err
		}
	}
	return found, errList
}

const maxName = 128

// An Identity is a user, in an organisation or in none. The same name in two organisations is two users.
type Identity struct {
	User string `json:"user"`
	Org  string `json:"org,omitempty"`
}

// Check refuses an identity that a token cannot have.
func (i Identity) Check() error {
	if i.User == "" {
		return errs.InvalidArgument.Errorf("no user is named; give --user NAME")
	}
	for _, name := range []string{i.User, i.Org} {
		hidden := strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
		if hidden || len(name) > maxName || !utf8.ValidString(name) || strings.TrimSpace(name) != name {
			return errs.InvalidArgument.Errorf("%.80q cannot name a user or an organisation: use up to %d bytes of printable text, with no space at either end", name, maxName)
		}
	}
	return nil
}

// Tenant returns the name under which the identity's state is stored, which is part of the state format.
// No two identities share one, since a slash in a name is escaped. Only the zero identity gives "".
func (i Identity) Tenant() string {
	if i.Org == "" {
		return url.PathEscape(i.User)
	}
	return url.PathEscape(i.Org) + "/" + url.PathEscape(i.User)
}
