// Package oidc checks the access tokens of an OpenID Connect issuer.
//
// It accepts only a JWT that the issuer has signed for this server, that is live, and that shows itself to be an
// access token. Claims are taken exactly as they are written, so two different ones never give the same identity.
package oidc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/json" // It tells letter case apart, and refuses a name that is given twice.
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
)

// clockSkew is how far the issuer's clock may be ahead. An expired token gets no such grace, as its client can refresh.
const clockSkew = time.Minute

// Two reasons for a refusal, which have their own answers in HTTP. Any other [errs.Denied] is about the account.
var (
	ErrInvalid = errors.New("the access token is refused")
	ErrScope   = errors.New("the access token lacks a scope")
)

func invalid(format string, args ...any) error {
	return errs.Denied.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Options say whose tokens are accepted. Errors name them by their flags.
type Options struct {
	URL       string   // of the issuer, as its tokens have it
	Audiences []string // a token must be for one; empty leaves them to the caller of [Issuer.Check]
	Scopes    []string // a token must have all
	UserClaim string   // empty is sub
	OrgClaim  string   // empty puts users in no organisation
}

// An Issuer checks tokens. It is safe for parallel use.
type Issuer struct {
	Options
	keys    atomic.Pointer[[]jose.JSONWebKey]
	fetches singleflight.Group
	pace    *rate.Limiter
}

// New checks the options. It does no I/O.
func New(o Options) (*Issuer, error) {
	if u, err := url.Parse(o.URL); err != nil || !isSecure(u) || u.User != nil || strings.ContainsAny(o.URL, "?#") {
		return nil, errs.InvalidArgument.Errorf("--oidc-issuer must be the issuer's https URL, such as https://login.example.com")
	}
	if slices.Contains(o.Audiences, "") {
		return nil, errs.InvalidArgument.Errorf("--oidc-audience is empty; name the audience, or leave the flag out")
	}
	for _, scope := range o.Scopes {
		if scope == "" || strings.ContainsFunc(scope, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' || r == '\\' }) {
			return nil, errs.InvalidArgument.Errorf("--oidc-scope %q is not a scope; give the flag once for each", scope)
		}
	}
	o.UserClaim = cmp.Or(o.UserClaim, "sub")
	return &Issuer{Options: o, pace: rate.NewLimiter(rate.Every(fetchGap), 1)}, nil
}

type claims struct {
	jwt.Claims
	Scope *words `json:"scope"`
	Scp   *words `json:"scp"`

	ClientID string `json:"client_id"`
	Azp      string `json:"azp"`

	EmailVerified   json.RawMessage `json:"email_verified"`
	AccessTokenHash json.RawMessage `json:"at_hash"` // only an ID token has one
	Confirmation    json.RawMessage `json:"cnf"`
}

// words is a list of strings, or one string with spaces between them.
type words []string

func (w *words) UnmarshalJSON(data []byte) error {
	var joined string
	if json.Unmarshal(data, &joined) != nil {
		return json.Unmarshal(data, (*[]string)(w))
	}
	*w = strings.Split(joined, " ")
	return nil
}

// parse reads a token, and does not check its signature.
func parse(token string) (*jose.JSONWebSignature, claims, error) {
	var c claims
	signed, err := jose.ParseSignedCompact(token, []jose.SignatureAlgorithm{
		jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
	})
	if err != nil || json.Unmarshal(signed.UnsafePayloadWithoutVerification(), &c) != nil {
		return nil, c, invalid("it is not a JWT with a public-key signature; have the issuer give such access tokens for this server")
	}
	return signed, c, nil
}

func (i *Issuer) audiences(fallback []string) []string {
	if len(i.Audiences) > 0 {
		return i.Audiences
	}
	return fallback
}

// IsFor reports whether a token says that it is for this server, which has these URLs. It may be forged.
func (i *Issuer) IsFor(token string, urls []string) bool {
	_, c, err := parse(token)
	return err == nil && slices.ContainsFunc(i.audiences(urls), c.Audience.Contains)
}

// Check returns what a token proves to the server with these URLs. It fails with [errs.Unavailable] if it needs
// keys that it cannot get.
func (i *Issuer) Check(ctx context.Context, token string, urls []string) (auth.SignIn, error) {
	signed, c, err := parse(token)
	if err != nil {
		return auth.SignIn{}, err
	}
	// These come first, so that a token which is no good anyway causes no fetch of keys.
	if err := i.checkClaims(signed, c, i.audiences(urls)); err != nil {
		return auth.SignIn{}, err
	}
	payload, err := i.verify(ctx, signed)
	if err != nil {
		return auth.SignIn{}, err
	}
	for _, scope := range i.Scopes {
		if !slices.Contains(*cmp.Or(c.Scope, c.Scp, &words{}), scope) {
			return auth.SignIn{}, errs.Denied.Errorf("%w, %s; sign in again, or ask the issuer's operator for it", ErrScope, scope)
		}
	}
	identity, err := i.identity(payload, c)
	return auth.SignIn{
		Identity: identity, Account: auth.Account{Issuer: c.Issuer, Subject: c.Subject},
		Client: cmp.Or(c.ClientID, c.Azp), IssuedAt: c.IssuedAt.Time(), ExpiresAt: c.Expiry.Time(),
	}, err
}

func (i *Issuer) checkClaims(signed *jose.JSONWebSignature, c claims, audiences []string) error {
	kind, _ := signed.Signatures[0].Header.ExtraHeaders[jose.HeaderType].(string)
	kind = strings.TrimPrefix(strings.ToLower(kind), "application/")
	// Many issuers do not yet set the type of RFC 9068. Their access tokens have scopes, and their ID tokens have none.
	isAccess := kind == "at+jwt" || (kind == "jwt" || kind == "") && cmp.Or(c.Scope, c.Scp) != nil && c.AccessTokenHash == nil
	switch now := time.Now(); {
	case c.Issuer != i.URL:
		return invalid("it is from %.200q, and this server trusts %s", c.Issuer, i.URL)
	case !slices.ContainsFunc(audiences, c.Audience.Contains):
		return invalid("its audience is %.200q, and must be %s", strings.Join(c.Audience, " "), strings.Join(audiences, " or "))
	case !isAccess:
		return invalid("it may be an ID token, since it has neither the type at+jwt nor scopes; send the access token")
	case c.Confirmation != nil:
		return invalid("it is bound to a key, and this server takes only bearer tokens")
	case c.Subject == "" || c.IssuedAt == nil || c.Expiry == nil:
		return invalid("it lacks one of the claims sub, iat and exp")
	case !now.Before(c.Expiry.Time()):
		return invalid("it has expired")
	case c.ValidateWithLeeway(jwt.Expected{Time: now}, clockSkew) != nil:
		return invalid("it is not valid yet; check the clocks of the server and the issuer")
	}
	return nil
}

func (i *Issuer) identity(payload []byte, c claims) (who auth.Identity, err error) {
	var all map[string]json.RawMessage
	if err := json.Unmarshal(payload, &all); err != nil {
		return who, invalid("its claims cannot be read")
	}
	if who.User, err = name(all, i.UserClaim); err != nil {
		return who, err
	}
	if i.OrgClaim != "" {
		if who.Org, err = name(all, i.OrgClaim); err != nil {
			return who, err
		}
	}
	if verified := strings.Trim(string(c.EmailVerified), `"`); i.UserClaim == "email" && verified != "" && verified != "true" {
		return who, errs.Denied.Errorf("the issuer has not verified your email address; verify it, and sign in again")
	}
	return who, nil
}

// name returns a claim that is a string, or a list of just one.
func name(all map[string]json.RawMessage, claim string) (string, error) {
	var values jwt.Audience // It has just that form.
	// The decoder puts the replacement character for whatever is not valid Unicode, which would make two names one.
	if json.Unmarshal(all[claim], &values) != nil || len(values) != 1 || strings.ContainsRune(values[0], utf8.RuneError) ||
		(auth.Identity{User: values[0]}).Check() != nil {
		return "", errs.Denied.Errorf("the access token's claim %q must be one name of up to 128 bytes of printable text; ask the issuer's operator to set it", claim)
	}
	return values[0], nil
}
