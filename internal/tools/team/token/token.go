// Package token keeps the bearer tokens of a team's server.
//
// Only a token's hash is stored. Nothing is cached, so a revocation holds at once in every process.
// The tokens of other doors are kept elsewhere, and never pass here.
package token

import (
	"cmp"
	"context"
	"slices"
	"time"

	"sandbox-mcp/internal/service/auth/bearer"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// Prefix starts every token, so that a scanner for secrets can know one.
const Prefix = "sbxteam_"

const kind = "team-token"

// Info is all about a token but its secret.
type Info struct {
	ID string `json:"id"`
	Identity
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

type stored struct {
	Info
	Hash bearer.Hash `json:"hash"`
}

// A Table is the tokens of one store. They are kept under no tenant, since a token is what finds one.
type Table struct {
	records record.Store
	tokens  record.Table[stored]
}

// In returns the tokens of a store.
func In(records record.Store) Table { return Table{records, record.NewTable[stored](records, kind)} }

// Create makes a token, which cannot be shown again. A lifetime of zero never ends.
func (t Table) Create(ctx context.Context, owner Identity, lifetime time.Duration) (secret string, _ Info, _ error) {
	if err := owner.Check(); err != nil {
		return "", Info{}, err
	}
	now, err := t.records.Now(ctx)
	if err != nil {
		return "", Info{}, err
	}
	info := Info{ID: bearer.NewID(), Identity: owner, CreatedAt: now.UTC()}
	if lifetime != 0 {
		info.ExpiresAt = info.CreatedAt.Add(lifetime)
	}
	secret = bearer.New(Prefix, info.ID)
	return secret, info, t.tokens.Put(ctx, "", info.ID, stored{info, bearer.Sum(secret)})
}

// Check returns the token with this secret, or nil if no live one has it.
func (t Table) Check(ctx context.Context, secret string) (*Info, error) {
	id := bearer.ID(Prefix, secret)
	if id == "" {
		return nil, nil
	}
	found, err := t.live(ctx, id)
	if found == nil || !found.Hash.Matches(secret) {
		return nil, err
	}
	return &found.Info, nil
}

// Get returns the live token with this id, or nil.
func (t Table) Get(ctx context.Context, id string) (*Info, error) {
	found, err := t.live(ctx, id)
	if found == nil {
		return nil, err
	}
	return &found.Info, nil
}

func (t Table) live(ctx context.Context, id string) (*stored, error) {
	found, err := t.tokens.Get(ctx, "", id)
	if found == nil || found.ExpiresAt.IsZero() {
		return found, err
	}
	now, err := t.records.Now(ctx)
	if err != nil || !found.LiveAt(now) {
		return nil, err
	}
	return found, nil
}

// LiveAt reports whether the token has yet to expire.
func (i Info) LiveAt(now time.Time) bool { return i.ExpiresAt.IsZero() || now.Before(i.ExpiresAt) }

// A Filter selects tokens. A zero field matches all.
type Filter struct {
	ID   string
	User string
	Org  *string // "" is no organisation
}

func (f Filter) matches(i Info) bool {
	return (f.ID == "" || f.ID == i.ID) && (f.User == "" || f.User == i.User) && (f.Org == nil || *f.Org == i.Org)
}

// List returns tokens, the expired too, by organisation, user and age. If some records are damaged it
// returns the others, and the error.
func (t Table) List(ctx context.Context, filter Filter) ([]Info, error) {
	all, err := t.tokens.List(ctx, "", filter.ID)
	infos := []Info{}
	for _, s := range all {
		if filter.matches(s.Info) {
			infos = append(infos, s.Info)
		}
	}
	slices.SortFunc(infos, func(a, b Info) int {
		return cmp.Or(cmp.Compare(a.Org, b.Org), cmp.Compare(a.User, b.User), a.CreatedAt.Compare(b.CreatedAt))
	})
	return infos, err
}

// Revoke deletes the tokens that match, and returns them. Finding none is [errs.NotFound].
func (t Table) Revoke(ctx context.Context, filter Filter) ([]Info, error) {
	if filter == (Filter{}) {
		return nil, errs.InvalidArgument.Errorf("nothing is named to revoke; give a token's id, --user or --org")
	}
	// Another token's damage must not keep these alive.
	found, errList := t.List(ctx, filter)
	if len(found) == 0 {
		return nil, cmp.Or(errList, errs.NotFound.Errorf("no token matches; `sandbox-mcp token list` shows them all"))
	}
	for i, info := range found {
		if err := t.tokens.Delete(ctx, "", info.ID); err != nil {
			return found[:i], err
		}
	}
	return found, errList
}
