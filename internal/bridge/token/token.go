// Package token issues and checks the tokens with which a sandbox calls back to the host.
//
// A token opens one door of one sandbox, for one purpose. Only its hash is stored, and hashes are
// compared in constant time. Any process on the same store can check it. It expires once it has gone
// unused for its lifetime, so a holder that is at work is never cut off.
package token

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/service/auth/bearer"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	// Lifetime is how long the access and route tokens of a new grant last without use. It is over a
	// day, since a harness reads them once and cannot refresh.
	Lifetime = 36 * time.Hour
	// RefreshedLifetime is the same for an access token whose holder has shown that it can refresh.
	RefreshedLifetime = time.Hour
	// RefreshLifetime is the same for a refresh token.
	RefreshLifetime = 7 * 24 * time.Hour

	// Prefix starts every token, so that one is recognised where it does not belong.
	Prefix = "sbxb_"

	maxRefreshed = 16 // live refreshed tokens of one grant; the oldest gives way
	renewEvery   = time.Minute
	recordKind   = "bridge-token"
)

// A Purpose is what a token is good for.
type Purpose string

// The purposes.
const (
	Access  Purpose = "access"  // lists and calls tools
	Refresh Purpose = "refresh" // gets access tokens
	Route   Purpose = "route"   // uses routes, and stands in their URLs
)

// ErrInvalid is the one answer for a token that is unknown, expired, revoked or meant for something else.
var ErrInvalid = errs.Denied.Errorf("the token is missing, wrong, expired, revoked or meant for something else")

// A Scope says where tokens are good.
type Scope struct {
	Tenant  string
	Sandbox string // the name of its history
	Door    string // differs for each environment, and for each bridge to the outside
}

// A Grant is the tokens that are issued together.
type Grant struct {
	Access, Refresh, Route string
}

// A stored grant holds no token. Its JSON form is part of the state format.
type stored struct {
	ID     string `json:"id"`
	Door   string `json:"door"`
	Hashes []hash `json:"hashes"`
}

type hash struct {
	Purpose  Purpose       `json:"purpose"`
	Sum      bearer.Hash   `json:"sum"`
	Lifetime time.Duration `json:"lifetime"`
	UsedAt   time.Time     `json:"used_at"`
}

func (h hash) live(now time.Time) bool { return now.Before(h.UsedAt.Add(h.Lifetime)) }

// A Keeper holds no state of its own, and is safe for parallel use.
type Keeper struct {
	store  record.Store
	grants record.Table[stored]
	scope  Scope
}

// NewKeeper returns the keeper of a scope.
func NewKeeper(store record.Store, scope Scope) *Keeper {
	return &Keeper{store: store, grants: record.NewTable[stored](store, recordKind), scope: scope}
}

// prefix starts the ids of the sandbox's records, whatever their door.
func (k *Keeper) prefix() string { return string(bearer.Sum(k.scope.Sandbox)[:32]) + "/" }

// mint adds a token to the grant, whose name the token carries.
func (s *stored) mint(purpose Purpose, lifetime time.Duration, now time.Time) string {
	_, name, _ := strings.Cut(s.ID, "/")
	token := bearer.New(Prefix, name)
	s.Hashes = append(s.Hashes, hash{purpose, bearer.Sum(token), lifetime, now})
	return token
}

// Issue makes a grant, at the cost of one write.
func (k *Keeper) Issue(ctx context.Context) (Grant, error) {
	now, err := k.store.Now(ctx)
	if err != nil {
		return Grant{}, err
	}
	s := stored{ID: k.prefix() + bearer.NewID(), Door: k.scope.Door}
	grant := Grant{Access: s.mint(Access, Lifetime, now), Refresh: s.mint(Refresh, RefreshLifetime, now), Route: s.mint(Route, Lifetime, now)}
	return grant, k.grants.Put(ctx, k.scope.Tenant, s.ID, s)
}

// Check returns [ErrInvalid] unless the token is live and has this purpose. It counts as a use.
func (k *Keeper) Check(ctx context.Context, purpose Purpose, token string) error {
	id, found, now, err := k.find(ctx, purpose, token)
	if err != nil || now.Sub(found.UsedAt) < renewEvery {
		return err
	}
	return k.use(ctx, id, purpose, token, now, func(*stored) {})
}

// Refresh returns a new access token for a refresh token. Earlier ones last until they expire.
func (k *Keeper) Refresh(ctx context.Context, refresh string) (access string, err error) {
	id, _, now, err := k.find(ctx, Refresh, refresh)
	if err != nil {
		return "", err
	}
	err = k.use(ctx, id, Refresh, refresh, now, func(s *stored) {
		s.Hashes = slices.DeleteFunc(s.Hashes, func(h hash) bool { return !h.live(now) })
		oldest := slices.IndexFunc(s.Hashes, func(h hash) bool { return h.Lifetime == RefreshedLifetime })
		if oldest >= 0 && len(s.Hashes)-oldest >= maxRefreshed {
			s.Hashes = slices.Delete(s.Hashes, oldest, oldest+1)
		}
		access = s.mint(Access, RefreshedLifetime, now)
	})
	return access, err
}

func (k *Keeper) find(ctx context.Context, purpose Purpose, token string) (id string, found *hash, now time.Time, err error) {
	name := bearer.ID(Prefix, token)
	if name == "" {
		return "", nil, now, ErrInvalid
	}
	id = k.prefix() + name
	s, err := k.grants.Get(ctx, k.scope.Tenant, id)
	if err == nil {
		now, err = k.store.Now(ctx)
	}
	if found = k.match(s, purpose, token, now); err == nil && found == nil {
		err = ErrInvalid
	}
	return id, found, now, err
}

func (k *Keeper) match(s *stored, purpose Purpose, token string, now time.Time) *hash {
	if s == nil || s.Door != k.scope.Door {
		return nil
	}
	for i, h := range s.Hashes {
		if h.Sum.Matches(token) && h.Purpose == purpose && h.live(now) {
			return &s.Hashes[i]
		}
	}
	return nil
}

// use looks again within the update, so that it cannot bring back what was revoked meanwhile. A
// harness may use only its route for days and then call a tool, so the tokens that were issued
// together are renewed together.
func (k *Keeper) use(ctx context.Context, id string, purpose Purpose, token string, now time.Time, more func(*stored)) error {
	return k.grants.Update(ctx, k.scope.Tenant, id, func(s *stored) (*stored, error) {
		used := k.match(s, purpose, token, now)
		if used == nil {
			return nil, ErrInvalid
		}
		for i, h := range s.Hashes {
			if used.Lifetime == Lifetime && h.Lifetime == Lifetime && h.live(now) {
				s.Hashes[i].UsedAt = now
			}
		}
		used.UsedAt = now
		more(s)
		return s, nil
	})
}

// Revoke ends the tokens of the scope's door.
func (k *Keeper) Revoke(ctx context.Context) error {
	return k.remove(ctx, k.prefix(), func(s stored) bool { return s.Door == k.scope.Door })
}

// RevokeAll ends the tokens of the scope's sandbox, whatever their door.
func (k *Keeper) RevokeAll(ctx context.Context) error {
	// Raw rows, so that a damaged record is no obstacle to the others.
	rows, err := k.store.List(ctx, record.Key{Kind: recordKind, Tenant: k.scope.Tenant, ID: k.prefix()})
	for _, row := range rows {
		err = cmp.Or(k.grants.Delete(ctx, row.Tenant, row.ID), err)
	}
	return err
}

// Sweep deletes the tenant's grants that have nothing live.
func (k *Keeper) Sweep(ctx context.Context) error {
	now, err := k.store.Now(ctx)
	if err != nil {
		return err
	}
	return k.remove(ctx, "", func(s stored) bool {
		return !slices.ContainsFunc(s.Hashes, func(h hash) bool { return h.live(now) })
	})
}

func (k *Keeper) remove(ctx context.Context, prefix string, doomed func(stored) bool) error {
	all, err := k.grants.List(ctx, k.scope.Tenant, prefix)
	for _, s := range all {
		if doomed(s) {
			err = cmp.Or(k.grants.Delete(ctx, k.scope.Tenant, s.ID), err)
		}
	}
	return err
}
