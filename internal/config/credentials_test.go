package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

func loadCredentials(t *testing.T, file, entries string) (*Loaded, error) {
	root := t.TempDir()
	places := Places{Project: root, Home: filepath.Join(root, "home"), StateDir: filepath.Join(root, "state"), UserFile: filepath.Join(root, "user.yaml")}
	require.NoError(t, os.WriteFile(filepath.Join(root, file), []byte("credentials: {"+entries+"}"), 0o600))
	return Load(places)
}

func TestTheGitHubPresetIsReadOnlyAndRunsOutsideTheProject(t *testing.T) {
	loaded, err := loadCredentials(t, "user.yaml", "GitHub.com: {preset: github}")
	require.NoError(t, err)
	credential := loaded.Config.Credentials["GitHub.com"]
	assert.Equal(t, "github.com:443", credential.Address())
	assert.Equal(t, []string{"gh", "auth", "token", "--hostname", "github.com"}, credential.Command)
	assert.Equal(t, loaded.Places.Home, credential.CommandDir())
	assert.Equal(t, "deny", credential.Writes)
}

func TestAnUntrustedFileSetsNoCredential(t *testing.T) {
	for _, entries := range []string{"a.test: {secret: {env: X}}", "github.com: {writes: allow}"} {
		_, err := loadCredentials(t, "sandbox-mcp.yaml", entries)
		require.ErrorIs(t, err, errs.Denied)
		assert.ErrorContains(t, err, "sets credentials")
	}
}

func TestACredentialForTheLoopbackIsWarnedOf(t *testing.T) {
	loaded, err := loadCredentials(t, "user.yaml", `"localhost:8443": {secret: {env: X}}`)
	require.NoError(t, err)
	require.Len(t, loaded.Warnings, 1)
	assert.Contains(t, loaded.Warnings[0], "bridge.routes")
}

func TestBadCredentials(t *testing.T) {
	for entries, want := range map[string]string{
		`"*.a.test": {secret: x}`:                          "one host",
		`"https://a.test": {secret: x}`:                    "one host",
		`a.test: {secret: x}, "A.test:443": {secret: x}`:   "same host",
		`a.test: {preset: npm}`:                            "exactly one of secret and command",
		`a.test: {secret: x, command: [y]}`:                "exactly one of secret and command",
		`a.test: {secret: {env: X, prefix: "Bearer "}}`:    "no prefix",
		`a.test: {secret: x, header: User-Agent}`:          "authentication header",
		`a.test: {secret: x, user: u, scheme: Token}`:      "only one of user and scheme",
		`a.test: {secret: x, rules: {deny: [/admin]}}`:     "a method in capitals",
		`a.test: {secret: x, rules: {deny: ["get /a"]}}`:   "a method in capitals",
		`a.test: {secret: x, rules: {deny: ["GET /a?b"]}}`: "without a query",
	} {
		_, err := loadCredentials(t, "user.yaml", entries)
		assert.ErrorContains(t, err, want, entries)
	}
}

func TestACredentialIsOnlyForItsTenants(t *testing.T) {
	credential := Credential{Tenants: []string{"acme/*", "bob", "idp|7"}}
	for tenant, want := range map[string]bool{
		"": true, "acme/ann": true, "bob": true, "other/bob": false, "acme": false,
		"idp%7C7": true, "idp%257C7": false, "acme%2Fann": false, "acme/a%2Fb": true,
	} {
		assert.Equal(t, want, credential.IsFor(tenant), tenant)
	}
	assert.False(t, Credential{}.IsFor("bob"))
	assert.True(t, Credential{Tenants: []string{"*"}}.IsFor("acme/ann"))
}
