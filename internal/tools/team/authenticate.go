package team

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/auth/oidc"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	// metadataPath is that of RFC 9728. Clients look for it with the path of MCP behind it, and then without.
	metadataPath = "/.well-known/oauth-protected-resource"

	plainChallenge = `Bearer realm="sandbox-mcp"`
)

// newIssuer returns nil if the options ask for no sign-in.
func newIssuer(o oidc.Options, at site) (*oidc.Issuer, error) {
	switch {
	case reflect.ValueOf(o).IsZero():
		return nil, nil
	case o.URL == "":
		return nil, errs.InvalidArgument.Errorf("sign-in needs an issuer; add --oidc-issuer URL")
	case len(at.public) == 0 && !at.private():
		return nil, errs.InvalidArgument.Errorf("access tokens are made for a server's URL; add --public-url")
	}
	return oidc.New(o)
}

// urls returns the URLs of MCP on a server that listens at an address. They never come from a request, whose sender
// could then pick the audience.
func (s site) urls(listening net.Addr) (urls []string) {
	for _, origin := range s.public {
		urls = append(urls, origin+mcpPath)
	}
	if _, port, _ := net.SplitHostPort(listening.String()); len(urls) == 0 {
		urls = append(urls, s.scheme+"://"+listening.String()+mcpPath, s.scheme+"://localhost:"+port+mcpPath)
	}
	return urls
}

// urlFor returns the one of the server's URLs that a request was sent to, or else the first.
func (s *Server) urlFor(r *http.Request) string {
	i := slices.IndexFunc(s.urls, func(address string) bool {
		scheme, _, _ := strings.Cut(address, ":")
		asked := auth.ParseOrigin(scheme + "://" + r.Host)
		return asked != nil && asked.String()+mcpPath == address
	})
	return s.urls[max(i, 0)]
}

func (s *Server) isMetadata(r *http.Request) bool {
	return s.issuer != nil && r.Method == http.MethodGet && strings.TrimSuffix(r.URL.Path, mcpPath) == metadataPath
}

// serveMetadata tells a client where to sign in.
func (s *Server) serveMetadata(x *exchange, r *http.Request) error {
	if err := s.site.checkNames(r); err != nil {
		return err
	}
	x.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(x).Encode(struct {
		Resource string   `json:"resource"`
		Name     string   `json:"resource_name"`
		Issuers  []string `json:"authorization_servers"`
		Scopes   []string `json:"scopes_supported,omitempty"`
		Methods  []string `json:"bearer_methods_supported"`
	}{s.urlFor(r), "sandbox-mcp", []string{s.issuer.URL}, s.issuer.Scopes, []string{"header"}}) // The client has left.
	return nil
}

// challenge returns a refusal that leads a client to the issuer, if there is one. The code is one of RFC 6750's, or empty.
func (s *Server) challenge(r *http.Request, status int, code string, err error) error {
	refused := &refusal{status: status, challenge: plainChallenge, err: err}
	if s.issuer == nil {
		return refused
	}
	if code != "" {
		refused.challenge += fmt.Sprintf(", error=%q", code)
	}
	if len(s.issuer.Scopes) > 0 {
		refused.challenge += fmt.Sprintf(", scope=%q", strings.Join(s.issuer.Scopes, " "))
	}
	refused.challenge += fmt.Sprintf(", resource_metadata=%q", strings.TrimSuffix(s.urlFor(r), mcpPath)+metadataPath+mcpPath)
	return refused
}

// authenticate sets the exchange's token.
func (s *Server) authenticate(x *exchange, r *http.Request) (record.Store, error) {
	bearer, remedy := auth.Bearer(r), "the server's operator makes one with `sandbox-mcp token create`"
	if s.issuer != nil {
		remedy = "sign in from your MCP client"
	}
	missing := errs.Denied.Errorf("this needs a live bearer token; %s", remedy)
	switch isTeams := strings.HasPrefix(bearer, auth.TeamPrefix); {
	case bearer == "" || !isTeams && s.issuer == nil:
		return nil, s.challenge(r, http.StatusUnauthorized, "", missing)
	case !isTeams:
		records, err := s.signIn(r.Context(), x, bearer)
		switch {
		case errors.Is(err, oidc.ErrInvalid), errors.Is(err, auth.ErrRevoked):
			err = s.challenge(r, http.StatusUnauthorized, "invalid_token", err)
		case errors.Is(err, oidc.ErrScope):
			err = s.challenge(r, http.StatusForbidden, "insufficient_scope", err)
		case errors.Is(err, errs.Denied): // Signing in again would not help.
			err = &refusal{status: http.StatusForbidden, err: err}
		}
		return records, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), storeTimeout)
	defer cancel()
	records, err := s.records(ctx)
	if err == nil {
		x.secret = bearer
		x.token, err = auth.NewTeamTokens(records).Check(ctx, bearer)
	}
	if err == nil && x.token == nil {
		err = s.challenge(r, http.StatusUnauthorized, "invalid_token", missing)
	}
	return records, err
}

func (s *Server) signIn(ctx context.Context, x *exchange, accessToken string) (_ record.Store, err error) {
	x.signIn, err = s.issuer.Check(ctx, accessToken, s.urls)
	if errors.Is(err, errs.Unavailable) {
		// The log gets both, and the client only the first.
		return nil, fmt.Errorf("%w: %w", &refusal{status: http.StatusServiceUnavailable, retryAfter: 1, err: errs.Unavailable.Errorf(
			"the server cannot get its issuer's keys now, and did nothing; try again soon, or tell its operator")}, err)
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	records, err := s.records(ctx)
	if err == nil {
		x.token, x.secret, err = auth.NewTeamTokens(records).SignIn(ctx, x.signIn)
	}
	return records, err
}

// isOwnToken reports whether an Authorization header holds a token that is meant for this server.
func (s *Server) isOwnToken(header string) bool {
	return strings.Contains(header, auth.TeamPrefix) ||
		s.issuer != nil && slices.ContainsFunc(strings.Fields(header), func(word string) bool { return s.issuer.IsFor(word, s.urls) })
}

// endWithAccessToken ends a stream when its access token expires, and the client then comes back with a new one.
// A call is not ended so, since that would lose its work.
func (x *exchange) endWithAccessToken(active *activeRequest) (stop func() bool) {
	if x.signIn.ExpiresAt.IsZero() {
		return func() bool { return false }
	}
	return time.AfterFunc(time.Until(x.signIn.ExpiresAt), active.cancel).Stop
}

// followKeys keeps the issuer's keys fresh. The server runs without them too, for the sake of its own tokens.
func (s *Server) followKeys(ctx context.Context) {
	for {
		if err := s.issuer.Refresh(ctx); err != nil && ctx.Err() == nil {
			s.log.Warn("the issuer's keys cannot be fetched, so only those that are known already sign users in", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(oidc.RefreshEvery):
		}
	}
}
