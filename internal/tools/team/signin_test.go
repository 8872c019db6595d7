package team

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service/auth/oidc"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestTheOfficialClientsSignInAtARealIssuer(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	folder, d := testenv.NeedEnv(t, "TEST_OIDC"), embedded(t)
	node := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), filepath.Join(folder, "node/bin/node"), args...)
		cmd.Env = []string{"TEST_OIDC=" + folder}
		return cmd
	}
	issuer, log := node("testdata/issuer.mjs", "3"), &testenv.Log{}
	issuer.Stdout, issuer.Stderr = log, log
	require.NoError(t, issuer.Start())
	t.Cleanup(func() { _ = issuer.Wait() })
	var found []string
	d.Await("the issuer listens", func() bool {
		found = regexp.MustCompile(`issuer (http\S+)\n`).FindStringSubmatch(log.String())
		return found != nil
	})
	r := d.process("--oidc-issuer", found[1], "--oidc-scope", "sandbox", "--oidc-org-claim", "org")
	for library, user := range map[string]string{"sdk": "ann", "client": "bob"} {
		t.Run(library, func(t *testing.T) {
			t.Parallel()
			output, err := node("testdata/client.mjs", library, r.url, user).CombinedOutput()
			require.NoError(t, err, "%s\n%s", output, log)
			require.Contains(t, d.Run("audit", "--user", user, "--org", "acme"), "note.txt")
			require.NotContains(t, r.log.String(), "eyJ", "the log holds no token")
		})
	}
}

const publicURL = "https://mcp.example.com"

// A standInIssuer signs whatever a test wants, which a real one would not.
type standInIssuer struct {
	*httptest.Server
	t   *testing.T
	key atomic.Pointer[ed25519.PrivateKey] // nil while it is down
}

func newStandInIssuer(t *testing.T) *standInIssuer {
	i := &standInIssuer{t: t}
	i.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key := i.key.Load(); key == nil {
			http.Error(w, "down", http.StatusBadGateway)
		} else if r.URL.Path == "/keys" {
			public, _ := jose.JSONWebKey{Key: key.Public()}.MarshalJSON()
			fmt.Fprintf(w, `{"keys": [{"kty": "unknown"}, %s]}`, public)
		} else {
			fmt.Fprintf(w, `{"issuer": %q, "jwks_uri": "%[1]s/keys"}`, i.URL)
		}
	}))
	t.Cleanup(i.Close)
	i.rotate()
	return i
}

func (i *standInIssuer) rotate() {
	_, key, _ := ed25519.GenerateKey(nil)
	i.key.Store(&key)
}

func (i *standInIssuer) options() Options {
	return Options{PublicURLs: []string{publicURL}, PreviewURL: "http://*.preview.test", SignIn: oidc.Options{
		URL: i.URL, Scopes: []string{"sandbox"}, UserClaim: "email", OrgClaim: "org",
	}}
}

// sign returns a good token of ann's, but for the changes: names and JSON in turn, where "" leaves the claim out.
func (i *standInIssuer) sign(kind string, changes ...string) string {
	claims := map[string]json.RawMessage{}
	good := []string{
		"iss", `"` + i.URL + `"`, "aud", `"` + publicURL + `/mcp"`, "iat", after(-10), "exp", after(600),
		"sub", `"1"`, "email", `"ann"`, "org", `"acme"`, "scope", `"openid sandbox"`,
	}
	for pairs := slices.Concat(good, changes); len(pairs) > 0; pairs = pairs[2:] {
		if claims[pairs[0]] = json.RawMessage(pairs[1]); pairs[1] == "" {
			delete(claims, pairs[0])
		}
	}
	payload, err := json.Marshal(claims)
	require.NoError(i.t, err)
	encode := base64.RawURLEncoding.EncodeToString
	signed := encode(fmt.Appendf(nil, `{"alg": "EdDSA", "typ": %q}`, kind)) + "." + encode(payload)
	return signed + "." + encode(ed25519.Sign(*i.key.Load(), []byte(signed)))
}

func (i *standInIssuer) token(changes ...string) string { return i.sign("at+jwt", changes...) }

func after(seconds int64) string { return fmt.Sprint(time.Now().Unix() + seconds) }

func TestAClientIsLedToTheIssuer(t *testing.T) {
	t.Parallel()
	d, issuer := embedded(t), newStandInIssuer(t)
	options := issuer.options()
	options.PublicURLs = append(options.PublicURLs, "https://second.example.com")
	r := d.replica(options)
	for host, origin := range map[string]string{r.host(): publicURL, "second.example.com:443": "https://second.example.com"} {
		require.Equal(t, `Bearer realm="sandbox-mcp", scope="sandbox", resource_metadata="`+origin+`/.well-known/oauth-protected-resource/mcp"`,
			r.get(r.url, "Host", host).header.Get("WWW-Authenticate"))
		for _, path := range []string{metadataPath, metadataPath + mcpPath} {
			require.JSONEq(t, `{"resource": "`+origin+`/mcp", "resource_name": "sandbox-mcp", "authorization_servers": ["`+issuer.URL+`"],
				"scopes_supported": ["sandbox"], "bearer_methods_supported": ["header"]}`, r.get(r.at(path), "Host", host).body)
		}
	}
	require.Equal(t, http.StatusForbidden, r.get(r.at(metadataPath), "Host", "other.example").status)
	without := d.replica(Options{})
	require.Equal(t, http.StatusNotFound, without.get(without.at(metadataPath)).status)
	require.Equal(t, http.StatusUnauthorized, without.list(issuer.token()).status)
}

func TestOnlyALiveAccessTokenForThisServerSignsIn(t *testing.T) {
	t.Parallel()
	d, issuer := embedded(t), newStandInIssuer(t)
	r := d.replica(issuer.options())
	for _, token := range []string{
		issuer.token(), issuer.sign("JWT", "scope", "", "scp", `["sandbox"]`), d.token("ann"),
		issuer.token("org", `["acme"]`, "aud", `["other", "`+publicURL+`/mcp"]`, "iat", after(30), "email_verified", "true"),
	} {
		got := r.list(token)
		require.Equal(t, http.StatusOK, got.status, got.body)
	}
	payload := strings.Split(issuer.token(), ".")[1]
	const invalid, scope, account = `401 error="invalid_token"`, `403 error="insufficient_scope"`, "403 "
	for name, c := range map[string]struct{ token, want, reason string }{
		"opaque":                {"abc", invalid, "not a JWT"},
		"unsigned":              {"eyJhbGciOiJub25lIn0." + payload + ".", invalid, "not a JWT"},
		"another's key":         {newStandInIssuer(t).token("iss", `"`+issuer.URL+`"`), invalid, "keys signed"},
		"another issuer":        {issuer.token("iss", `"`+issuer.URL+`/"`), invalid, "trusts"},
		"another audience":      {issuer.token("aud", `"`+r.url+`"`), invalid, "audience"},
		"no audience":           {issuer.token("aud", ""), invalid, "audience"},
		"expired":               {issuer.token("exp", after(-1)), invalid, "expired"},
		"endless":               {issuer.token("exp", ""), invalid, "lacks"},
		"early":                 {issuer.token("nbf", after(600)), invalid, "not valid yet"},
		"an ID token":           {issuer.sign("JWT", "scope", ""), invalid, "ID token"},
		"an ID token and scope": {issuer.sign("JWT", "at_hash", `"x"`), invalid, "ID token"},
		"bound to a key":        {issuer.token("cnf", "{}"), invalid, "bound"},
		"a like scope":          {issuer.token("scope", `"sandboxes"`), scope, "sandbox;"},
		"no organisation":       {issuer.token("org", "", "Org", `"acme"`), account, "one name"},
		"an empty organisation": {issuer.token("org", `""`), account, "one name"},
		"two organisations":     {issuer.token("org", `["acme", "other"]`), account, "one name"},
		"a number":              {issuer.token("email", "7"), account, "one name"},
		"a space":               {issuer.token("email", `"ann "`), account, "one name"},
		"half a character":      {issuer.token("email", `"ann\ud800"`), account, "one name"},
		"not verified":          {issuer.token("email_verified", "false"), account, "verified"},
		"another's name":        {issuer.token("sub", `"2"`), account, "--forget"},
	} {
		got := r.list(c.token)
		code := regexp.MustCompile(`error="\w+"`).FindString(got.header.Get("WWW-Authenticate"))
		assert.Equal(t, c.want, fmt.Sprint(got.status, " ", code), name)
		assert.Contains(t, got.body, c.reason, name)
	}
	d.Run("token", "revoke", "--user", "ann", "--org", "acme", "--forget")
	require.Equal(t, http.StatusOK, r.list(issuer.token("sub", `"2"`)).status)
}

func TestSignInFollowsTheIssuersKeys(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d, issuer := embedded(t), newStandInIssuer(t)
	old, key := issuer.token(), issuer.key.Swap(nil)
	r := d.replica(issuer.options())
	require.Equal(t, http.StatusOK, r.list(d.token("bob")).status)
	refused := r.list(old)
	require.Equal(t, http.StatusServiceUnavailable, refused.status, "a 401 would make the client drop its tokens")
	require.Contains(t, refused.body, "issuer's keys")
	require.Contains(t, r.log.String(), "502 Bad Gateway")

	issuer.key.Store(key)
	require.Equal(t, http.StatusOK, r.list(old).status)
	issuer.key.Store(nil)
	require.Equal(t, http.StatusOK, r.list(old).status)

	issuer.rotate()
	require.Equal(t, http.StatusOK, r.list(issuer.token()).status)
	require.Equal(t, http.StatusUnauthorized, r.list(old).status)
}

func TestASignInOutlivesItsAccessTokensUntilItIsRevoked(t *testing.T) {
	testenv.Slow(t)
	onEachStore(t, func(t *testing.T, d *deployment) {
		issuer := newStandInIssuer(t)
		one, two := d.replica(issuer.options()), d.replica(issuer.options())
		first, refreshed, port := issuer.token(), issuer.token("exp", after(900)), e2e.Args{"port": 8000}
		serveEcho(t, d, one.as(first))
		address := one.as(first).Call("preview", port).URL
		require.Equal(t, address, two.as(refreshed).Call("preview", port).URL)
		require.Contains(t, one.as(d.token("ann", "--org", "acme")).Exec("ls").Stdout, "echo.py")

		bare, _, _ := strings.Cut(address, "?")
		bob, apps := issuer.token("sub", `"2"`, "email", `"bob"`), issuer.token("aud", `"app"`)
		require.Equal(t, http.StatusUnauthorized, two.get(bare, "Authorization", "Bearer "+bob).status)
		for address, token := range map[string]string{bare: refreshed, address: bob} {
			echoed := two.get(address, "Authorization", "Bearer "+token).body
			require.Contains(t, echoed, "echo /")
			require.NotContains(t, echoed, "Bearer")
		}
		require.Contains(t, two.get(address, "Authorization", "Bearer "+apps).body, apps)

		listen := func(token string) *http.Response {
			body := `{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen","params":{"notifications":{"toolsListChanged":true},` + modernMeta + `}}`
			return two.open(http.MethodPost, two.url, body, modernHeaders(token, "subscriptions/listen")...)
		}
		expiring, open := listen(issuer.token("exp", after(2))), listen(refreshed)
		defer expiring.Body.Close()
		defer open.Body.Close()
		require.Equal(t, http.StatusOK, open.StatusCode)
		_, _ = io.Copy(io.Discard, expiring.Body)

		require.Regexp(t, `ACCOUNT\n(?s:.*)bob +acme .* 2\n`, d.Run("token", "list"))
		d.Run("token", "revoke", "--user", "ann")
		_, _ = io.Copy(io.Discard, open.Body)
		require.Contains(t, two.list(refreshed).body, "revoked")
		require.Equal(t, http.StatusOK, two.list(bob).status)
		require.Equal(t, http.StatusForbidden, two.list(issuer.token("sub", `"3"`, "iat", after(5))).status)

		require.NotEqual(t, address, two.as(issuer.token("iat", after(5))).Call("preview", port).URL)
		require.Equal(t, http.StatusUnauthorized, one.get(address).status)
		require.Equal(t, http.StatusUnauthorized, one.list(first).status)
	})
}

func TestOptionsOfSignInAreChecked(t *testing.T) {
	t.Parallel()
	const issuer = "https://login.example.com"
	for remedy, o := range map[string]Options{
		"add --oidc-issuer": {Address: "127.0.0.1:0", SignIn: oidc.Options{OrgClaim: "org"}},
		"https URL":         {Address: "127.0.0.1:0", SignIn: oidc.Options{URL: "http://login.example.com"}},
		"once for each":     {Address: "127.0.0.1:0", SignIn: oidc.Options{URL: issuer, Scopes: []string{"a b"}}},
		"add --public-url":  {Address: ":0", PlainHTTP: true, SignIn: oidc.Options{URL: issuer}},
	} {
		o.Rate, o.Burst = DefaultRate, DefaultBurst
		_, err := New(o)
		assert.ErrorContains(t, err, remedy)
	}
}
