package auth

import (
	"context"
	"errors"
	"time"

	"sandbox-mcp/internal/support/errs"
)

// signInSuffix is how much of a sign-in's id follows its record's id. A revocation changes that part, and so ends
// whatever hangs on the id, as deleting a token does.
const signInSuffix = 6

// ErrRevoked refuses an access token that is older than the revocation of its user.
var ErrRevoked = errors.New("the server's operator has revoked this sign-in; sign in again")

// An Account is a user at an OpenID Connect issuer.
type Account struct {
	Issuer  string `json:"issuer,omitempty"`
	Subject string `json:"subject,omitempty"`
}

// A SignIn is what a valid access token says.
type SignIn struct {
	Identity
	Account
	Client              string // the program that got it; may be empty
	IssuedAt, ExpiresAt time.Time
}

// SignIn returns the one team token that stands for all of a tenant's access tokens, and a secret that lasts as long.
// Nobody is given that secret, and it opens nothing by itself.
//
// The first account to sign in as a tenant keeps it, so an issuer that gives a name to someone else does not give
// away that name's work. Only a change of issuer, which is the operator's doing, or [TeamTokens.Forget] frees it.
func (t TeamTokens) SignIn(ctx context.Context, in SignIn) (_ *TeamToken, secret string, _ error) {
	id := signInID(in.Identity)
	found, err := t.table.Get(ctx, "", id)
	if err == nil {
		err = found.admits(in)
	}
	if err != nil {
		return nil, "", err
	}
	if found != nil && found.Account == in.Account && found.ExpiresAt.IsZero() {
		return &found.TeamToken, found.Seed, nil
	}
	now, err := t.table.store.Now(ctx)
	if err != nil {
		return nil, "", err
	}
	err = t.table.Update(ctx, "", id, func(old *teamRecord) (*teamRecord, error) {
		if found = old; old == nil {
			found = &teamRecord{TeamToken: TeamToken{Identity: in.Identity, CreatedAt: now.UTC()}}
			found.renew()
		}
		err := old.admits(in)
		found.Account, found.ExpiresAt = in.Account, time.Time{}
		return found, err
	})
	if err != nil {
		return nil, "", err
	}
	return &found.TeamToken, found.Seed, nil
}

func signInID(who Identity) string { return string(Sum(who.Tenant()))[:idLength] }

func (r *teamRecord) renew() {
	r.ID, r.Seed = signInID(r.Identity)+random(signInSuffix), random(secretLength)
}

// admits checks a sign-in against its tenant's record, which may be nil.
func (r *teamRecord) admits(in SignIn) error {
	switch {
	case r == nil:
		return nil
	case r.Identity != in.Identity || r.Issuer == in.Issuer && r.Subject != in.Subject:
		return errs.Denied.Errorf("another account has signed in as %q before; if the name is now yours, ask the server's operator to run "+
			"`sandbox-mcp token revoke %s --forget`", in.User, r.ID)
	case !in.IssuedAt.After(r.RevokedAt):
		return errs.Denied.Errorf("%w", ErrRevoked)
	}
	return nil
}

// endSignIn refuses the access tokens that a tenant has got so far.
func (t TeamTokens) endSignIn(ctx context.Context, id string) error {
	now, err := t.table.store.Now(ctx)
	if err != nil {
		return err
	}
	return t.table.Update(ctx, "", recordID(id), func(r *teamRecord) (*teamRecord, error) {
		if r != nil {
			r.RevokedAt, r.ExpiresAt = now.UTC(), now.UTC()
			r.renew()
		}
		return r, nil
	})
}
