// Package credentials adds the user's secrets to a sandbox's HTTPS requests, at the proxy.
//
// A value goes only into its authentication header, only to its host and port, and only over verified TLS. Each
// request is judged and audited first. No redirect is followed, and the value is masked in the answer. The sandbox
// gets a placeholder, and for each host the certificate of an authority that can vouch for no other.
package credentials

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/record"
)

// Placeholder stands for a value inside a sandbox.
const Placeholder = "sandbox-mcp-placeholder"

// A Keeper holds what the sandboxes of one project share. It is safe for parallel use.
type Keeper struct {
	life        context.Context
	authorities record.Table[authority]
	secrets     *secrets.List
	printed     sync.Map // what commands have printed: *printed, by tenant, folder and command
}

// NewKeeper returns a keeper that has its authorities in records, and adds the values that it uses to a list.
// The end of life stops its commands.
func NewKeeper(life context.Context, records record.Store, list *secrets.List) *Keeper {
	return &Keeper{life: life, authorities: record.NewTable[authority](records, authorityKind), secrets: list}
}

// A Sandbox is the one whose requests are served.
type Sandbox struct {
	*Keeper
	Tenant string
	// Config returns the configuration in force. It is called for each request.
	Config func() (*config.Loaded, error)
	// Use takes an action through the gate, and calls run if it is allowed. from is the client's address.
	// The text of its error is masked.
	Use func(ctx context.Context, loaded *config.Loaded, from string, action gate.Action, run func() error) error
}

// A site is a host and port that gets a credential. A preset may give one credential several.
type site struct {
	config.Credential
	address string
}

func (s site) host() string {
	host, _, _ := net.SplitHostPort(s.address) // it was joined from the two
	return host
}

// sites returns the tenant's sites by address. A host's own entry wins over another's preset, even if it is not for the tenant.
func (s *Sandbox) sites(loaded *config.Loaded) map[string]site {
	sites := map[string]site{}
	for _, credential := range loaded.Config.Credentials {
		for _, address := range moreAddresses(credential) {
			if _, taken := sites[address]; !taken {
				sites[address] = site{credential, address}
			}
		}
		sites[credential.Address()] = site{credential, credential.Address()}
	}
	maps.DeleteFunc(sites, func(_ string, at site) bool { return !at.IsFor(s.Tenant) })
	return sites
}

// Inside returns what the sandbox needs: the certificates to trust, in PEM, and the variables that hold a
// placeholder. Both are empty if it has no credentials.
func (s *Sandbox) Inside(ctx context.Context, loaded *config.Loaded) (authorities []byte, variables map[string]string, _ error) {
	sites := s.sites(loaded)
	variables = map[string]string{}
	for _, address := range slices.Sorted(maps.Keys(sites)) {
		at := sites[address]
		ca, err := s.authority(ctx, s.Tenant, at.host())
		if err != nil {
			return nil, nil, err
		}
		authorities = append(authorities, ca.pem()...)
		for _, name := range slices.Concat(at.Variables, presetVariables(at.Credential)) {
			variables[name] = Placeholder
		}
	}
	return authorities, variables, nil
}

func (s *Sandbox) siteAt(host string, port int) (_ *config.Loaded, _ site, found bool, _ error) {
	loaded, err := s.Config()
	if err != nil {
		return nil, site{}, false, err
	}
	at, found := s.sites(loaded)[policy.HostPort(host, port)]
	return loaded, at, found, nil
}
