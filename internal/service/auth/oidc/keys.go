package oidc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
)

const (
	// RefreshEvery is how often [Issuer.Refresh] should run. It bounds how long a withdrawn key is trusted.
	RefreshEvery = 5 * time.Minute
	// fetchGap is the least time between two fetches, since anyone can cause one with a made-up token.
	fetchGap     = time.Second
	fetchTimeout = 10 * time.Second
	maxDocument  = 1 << 20
	maxRedirects = 5
)

// verify returns a token's payload if one of the issuer's keys signed it. It looks for new keys before it gives up.
func (i *Issuer) verify(ctx context.Context, token *jose.JSONWebSignature) ([]byte, error) {
	if payload, ok := i.tryKeys(token); ok {
		return payload, nil
	}
	if err := i.Refresh(ctx); err != nil {
		return nil, err
	}
	if payload, ok := i.tryKeys(token); ok {
		return payload, nil
	}
	return nil, invalid("none of the issuer's keys signed it")
}

func (i *Issuer) tryKeys(token *jose.JSONWebSignature) ([]byte, bool) {
	keys, header := i.keys.Load(), token.Signatures[0].Header
	if keys == nil {
		return nil, false
	}
	for _, key := range *keys {
		if header.KeyID != "" && header.KeyID != key.KeyID || key.Algorithm != "" && key.Algorithm != header.Algorithm {
			continue
		}
		if payload, err := token.Verify(key); err == nil {
			return payload, true
		}
	}
	return nil, false
}

// Refresh fetches the issuer's keys. If it fails, the last ones stay. Parallel calls share one fetch.
func (i *Issuer) Refresh(ctx context.Context) error {
	fetch := i.fetches.DoChan("", func() (any, error) {
		// Others may be waiting, so the fetch outlives its first caller.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout)
		defer cancel()
		if err := i.pace.Wait(ctx); err != nil {
			return nil, err
		}
		return nil, i.fetchKeys(ctx)
	})
	select {
	case <-ctx.Done():
		return ctx.Err()
	case result := <-fetch:
		if result.Err != nil {
			return errs.Unavailable.Errorf("get the keys of %s: %w", i.URL, result.Err)
		}
		return nil
	}
}

func (i *Issuer) fetchKeys(ctx context.Context) error {
	var discovery struct {
		Issuer string `json:"issuer"`
		Keys   string `json:"jwks_uri"`
	}
	if err := i.get(ctx, strings.TrimSuffix(i.URL, "/")+"/.well-known/openid-configuration", &discovery); err != nil {
		return err
	}
	if discovery.Issuer != i.URL {
		return fmt.Errorf("it calls itself %.200q; give --oidc-issuer exactly that", discovery.Issuer)
	}
	var set struct {
		Keys []json.RawMessage `json:"keys"`
	}
	if err := i.get(ctx, discovery.Keys, &set); err != nil {
		return err
	}
	var keys []jose.JSONWebKey
	for _, raw := range set.Keys {
		var key jose.JSONWebKey
		// A key of an unknown kind must not spoil the others.
		if key.UnmarshalJSON(raw) == nil && key.IsPublic() && key.Use != "enc" {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 {
		return fmt.Errorf("%.200q has no public key for signatures", discovery.Keys)
	}
	i.keys.Store(&keys)
	return nil
}

func (i *Issuer) get(ctx context.Context, address string, document any) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	check := func(next *http.Request, earlier []*http.Request) error {
		if len(earlier) > maxRedirects {
			return errors.New("it redirects too often")
		}
		if !isSecure(next.URL) || next.URL.Scheme == "http" && !strings.HasPrefix(i.URL, "http:") {
			return fmt.Errorf("%.200q is not an https URL", next.URL)
		}
		return nil
	}
	if err := check(request, nil); err != nil {
		return err
	}
	response, err := (&http.Client{CheckRedirect: check}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%.200q answers %s", address, response.Status)
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxDocument)).Decode(document); err != nil {
		return fmt.Errorf("%.200q is not the JSON that OpenID Connect asks for: %w", address, err)
	}
	return nil
}

// isSecure reports whether nobody on the network can change what a URL returns.
func isSecure(u *url.URL) bool {
	return u.Scheme == "https" && u.Host != "" || u.Scheme == "http" && auth.IsLoopback(u.Hostname())
}
