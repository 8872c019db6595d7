package auth

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	// GrantLifetime is how long the access and route tokens of a new grant last without use. It is over a
	// day, since a harness reads them once and cannot refresh.
	GrantLifetime = 36 * time.Hour
	// RefreshedLifetime is the same for an access token whose holder has shown that it can refresh.
	RefreshedLifetime = time.Hour
	// RefreshLifetime is the same for a refresh token.
	RefreshLifetime = 7 * 24 * time.Hour

	maxRefreshed = 16 // live refreshed tokens of one grant; the oldest gives way
	renewEvery   = time.Minute
	bridgeKind   = "bridge-token"
)

// A Purpose is what a token is good for.
type Purpose string

// The purposes.
const (
	Access  Purpose = "access"  // lists and calls tools
	Refresh Purpose = "refresh" // gets access tokens
	Route   Purpose = "route"   // uses routes, and stands in their URLs
)

// ErrInvalidToken is the one answer for a token that is unknown, expired, revoked or meant for something else.
var ErrInvalidToken = errs.Denied.Errorf("the token is missing, wrong, expired, revoked or meant for something else")

// A Scope says where tokens are good.
type Scope struct {
	Tenant   string
	Sandbox  string // the name of its history
	Endpoint string // differs for each environment, and for each bridge to the outside
}

// A Grant is the tokens that are issued together.
type Grant struct {
	Access, Refresh, Route string
}

// A grantRecord is what is kept of a grant: hashes, and no token. Its JSON form is part of the state format.
type grantRecord struct {
	ID       string       `json:"id"`
	Endpoint string       `json:"door"` // the stored name
	Hashes   []grantEntry `json:"hashes"`
}

type grantEntry struct {
	Purpose  Purpose       `json:"purpose"`
	Sum      Hash          `json:"sum"`
	Lifetime time.Duration `json:"lifetime"`
	UsedAt   time.Time     `json:"used_at"`
}

func (h grantEntry) live(now time.Time) bool { return now.Before(h.UsedAt.Add(h.Lifetime)) }

// BridgeTokens issues and checks the tokens with which a sandbox calls back to the host. A token is good
// for one scope and one purpose. It expires once it has gone unused for its lifetime, so a holder that is
// at work is never cut off. BridgeTokens holds no state of its own, and is safe for parallel use.
type BridgeTokens struct {
	grants   tokenTable[grantRecord]
	endpoint string
}

// NewBridgeTokens returns the tokens of a scope.
func NewBridgeTokens(store record.Store, scope Scope) *BridgeTokens {
	return &BridgeTokens{endpoint: scope.Endpoint, grants: tokenTable[grantRecord]{
		Table: record.NewTable[grantRecord](store, bridgeKind), store: store, tokenPrefix: BridgePrefix,
		tenant: scope.Tenant, idPrefix: string(Sum(scope.Sandbox)[:32]) + "/",
	}}
}

// mint adds a token to the grant, and returns it. The token carries the end of the grant's id.
func (s *grantRecord) mint(purpose Purpose, lifetime time.Duration, now time.Time) string {
	_, name, _ := strings.Cut(s.ID, "/")
	token, sum := newToken(BridgePrefix, name)
	s.Hashes = append(s.Hashes, grantEntry{purpose, sum, lifetime, now})
	return token
}

// Issue makes a grant, at the cost of one write.
func (b *BridgeTokens) Issue(ctx context.Context) (Grant, error) {
	now, err := b.grants.store.Now(ctx)
	if err != nil {
		return Grant{}, err
	}
	s := grantRecord{ID: b.grants.idPrefix + random(idLength), Endpoint: b.endpoint}
	grant := Grant{Access: s.mint(Access, GrantLifetime, now), Refresh: s.mint(Refresh, RefreshLifetime, now), Route: s.mint(Route, GrantLifetime, now)}
	return grant, b.grants.Put(ctx, b.grants.tenant, s.ID, s)
}

// Check returns [ErrInvalidToken] unless the token is live and has this purpose. It counts as a use.
func (b *BridgeTokens) Check(ctx context.Context, purpose Purpose, token string) error {
	id, found, now, err := b.find(ctx, purpose, token)
	if err != nil || now.Sub(found.UsedAt) < renewEvery {
		return err
	}
	return b.use(ctx, id, purpose, token, now, func(*grantRecord) {})
}

// Refresh returns a new access token for a refresh token. Earlier ones last until they expire.
func (b *BridgeTokens) Refresh(ctx context.Context, refresh string) (access string, err error) {
	id, _, now, err := b.find(ctx, Refresh, refresh)
	if err != nil {
		return "", err
	}
	err = b.use(ctx, id, Refresh, refresh, now, func(s *grantRecord) {
		s.Hashes = slices.DeleteFunc(s.Hashes, func(h grantEntry) bool { return !h.live(now) })
		oldest := slices.IndexFunc(s.Hashes, func(h grantEntry) bool { return h.Lifetime == RefreshedLifetime })
		if oldest >= 0 && len(s.Hashes)-oldest >= maxRefreshed {
			s.Hashes = slices.Delete(s.Hashes, oldest, oldest+1)
		}
		access = s.mint(Access, RefreshedLifetime, now)
	})
	return access, err
}

// find returns the id of a live token's grant, the token's entry in it, and the store's time.
func (b *BridgeTokens) find(ctx context.Context, purpose Purpose, token string) (id string, found *grantEntry, now time.Time, err error) {
	s, err := b.grants.lookup(ctx, token)
	if s == nil {
		return "", nil, now, cmp.Or(err, ErrInvalidToken)
	}
	if now, err = b.grants.store.Now(ctx); err != nil {
		return "", nil, now, err
	}
	if found = b.match(s, purpose, token, now); found == nil {
		return "", nil, now, ErrInvalidToken
	}
	return s.ID, found, now, nil
}

func (b *BridgeTokens) match(s *grantRecord, purpose Purpose, token string, now time.Time) *grantEntry {
	if s == nil || s.Endpoint != b.endpoint {
		return nil
	}
	for i, h := range s.Hashes {
		if h.Sum.Matches(token) && h.Purpose == purpose && h.live(now) {
			return &s.Hashes[i]
		}
	}
	return nil
}

// use renews a token, and lets the caller change its grant in the same update. It checks the token again
// there, so that it cannot bring back what was revoked meanwhile. A harness may use only its route for
// days and then call a tool, so the tokens that were issued together are renewed together.
func (b *BridgeTokens) use(ctx context.Context, id string, purpose Purpose, token string, now time.Time, change func(*grantRecord)) error {
	return b.grants.Update(ctx, b.grants.tenant, id, func(s *grantRecord) (*grantRecord, error) {
		used := b.match(s, purpose, token, now)
		if used == nil {
			return nil, ErrInvalidToken
		}
		for i, h := range s.Hashes {
			if used.Lifetime == GrantLifetime && h.Lifetime == GrantLifetime && h.live(now) {
				s.Hashes[i].UsedAt = now
			}
		}
		used.UsedAt = now
		change(s)
		return s, nil
	})
}

// Revoke ends the tokens of the scope's endpoint.
func (b *BridgeTokens) Revoke(ctx context.Context) error {
	return b.remove(ctx, b.grants.idPrefix, func(s grantRecord) bool { return s.Endpoint == b.endpoint })
}

// RevokeAll ends the tokens of the scope's sandbox, whatever their endpoint.
func (b *BridgeTokens) RevokeAll(ctx context.Context) error {
	// The rows are not decoded, so a damaged record is deleted like any other.
	rows, err := b.grants.store.List(ctx, record.Key{Kind: bridgeKind, Tenant: b.grants.tenant, ID: b.grants.idPrefix})
	for _, row := range rows {
		err = cmp.Or(b.grants.Delete(ctx, row.Tenant, row.ID), err)
	}
	return err
}

// Sweep deletes the tenant's grants that have nothing live.
func (b *BridgeTokens) Sweep(ctx context.Context) error {
	now, err := b.grants.store.Now(ctx)
	if err != nil {
		return err
	}
	return b.remove(ctx, "", func(s grantRecord) bool {
		return !slices.ContainsFunc(s.Hashes, func(h grantEntry) bool { return h.live(now) })
	})
}

func (b *BridgeTokens) remove(ctx context.Context, prefix string, matches func(grantRecord) bool) error {
	all, err := b.grants.List(ctx, b.grants.tenant, prefix)
	for _, s := range all {
		if matches(s) {
			err = cmp.Or(b.grants.Delete(ctx, b.grants.tenant, s.ID), err)
		}
	}
	return err
}
