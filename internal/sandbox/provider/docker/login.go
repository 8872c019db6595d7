package docker

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/registry"

	"sandbox-mcp/internal/support/text"
)

const (
	credentialHelperTimeout = time.Minute // a keychain may ask its owner first
	tokenUser               = "<token>"   // a helper's way to say that the secret is an identity token
)

// hub returns the registry of an image that names none, and the name that its login is kept under.
func hub() (domain, server string) {
	name, _ := reference.ParseNormalizedNamed("image") // It is valid.
	domain = reference.Domain(name)
	return domain, "https://index." + domain + "/v1/"
}

type storedLogin struct {
	Auth          string `json:"auth"`
	Username      string `json:"username"`
	Password      string `json:"password"`
	IdentityToken string `json:"identitytoken"`
	RegistryToken string `json:"registrytoken"`
}

// login finds the user's credentials for one registry. They are empty if there are none.
func login(ctx context.Context, domain string, getenv func(string) string) (registry.AuthConfig, error) {
	config, err := readConfig(getenv)
	if err != nil {
		return registry.AuthConfig{}, err
	}
	server := domain
	if hubDomain, hubServer := hub(); domain == hubDomain {
		server = hubServer
	}
	helper, named := config.CredHelpers[server]
	if !named {
		helper = config.CredsStore
	}
	if helper != "" {
		return askCredentialHelper(ctx, helper, server)
	}
	for _, name := range append([]string{server}, slices.Sorted(maps.Keys(config.Auths))...) {
		if stored, ok := config.Auths[name]; ok && hostOf(name) == hostOf(server) {
			return stored.decode(server)
		}
	}
	return registry.AuthConfig{}, nil
}

func hostOf(server string) string {
	host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(server, "https://"), "http://"), "/")
	return host
}

func (s storedLogin) decode(server string) (registry.AuthConfig, error) {
	if s.Auth != "" {
		pair, err := base64.StdEncoding.DecodeString(s.Auth)
		if err != nil {
			return registry.AuthConfig{}, fmt.Errorf("the entry for %s in config.json is not base64", server)
		}
		s.Username, s.Password, _ = strings.Cut(string(pair), ":")
	}
	return registry.AuthConfig{
		ServerAddress: server, Username: s.Username, Password: s.Password, IdentityToken: s.IdentityToken, RegistryToken: s.RegistryToken,
	}, nil
}

func askCredentialHelper(ctx context.Context, helper, server string) (registry.AuthConfig, error) {
	ctx, cancel := context.WithTimeout(ctx, credentialHelperTimeout)
	defer cancel()
	program := "docker-credential-" + helper
	command := exec.CommandContext(ctx, program, "get")
	command.Stdin, command.WaitDelay = strings.NewReader(server), time.Second
	output, err := command.Output()
	if err != nil && bytes.Contains(output, []byte("credentials not found")) {
		return registry.AuthConfig{}, nil
	} else if err != nil {
		// A helper reports a failure on its standard output, but so it does a secret.
		if bytes.ContainsRune(output, '{') {
			output = nil
		}
		return registry.AuthConfig{}, fmt.Errorf("%s: %w %s", program, err, text.Head(strings.TrimSpace(string(output)), maxErrorText))
	}
	var answer struct{ Username, Secret string }
	if json.Unmarshal(output, &answer) != nil {
		return registry.AuthConfig{}, fmt.Errorf("%s did not answer in JSON", program)
	}
	if answer.Username == tokenUser {
		return registry.AuthConfig{ServerAddress: server, IdentityToken: answer.Secret}, nil
	}
	return registry.AuthConfig{ServerAddress: server, Username: answer.Username, Password: answer.Secret}, nil
}
