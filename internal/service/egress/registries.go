package egress

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
)

const (
	// registriesLife is how long an answer of the package managers is believed. Asking takes seconds.
	registriesLife = 24 * time.Hour
	registriesFile = "registries.json"
)

// Registries is the preset of that name: the registries that the user's own package managers report.
// They are asked only if the preset is on, and the answer is kept in the state folder. Use one for a
// process. The zero value is ready, and safe for parallel use.
type Registries struct {
	// Resolver finds the mirrors that have private addresses. The default is the system's.
	Resolver Resolver

	mu      sync.Mutex
	loaded  *config.Loaded // what the fields below were made for
	expires time.Time
	policy  *policy.Policy
	env     map[string]string
}

// Policy returns the policy to judge connections by: the loaded one, with the preset's hosts if it is on.
func (r *Registries) Policy(ctx context.Context, loaded *config.Loaded) (*policy.Policy, error) {
	if !loaded.UsesRegistries() {
		return loaded.Policy, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.refresh(ctx, loaded)
	return r.policy, err
}

// Env returns the variables that point a sandbox's npm, pip and go at the user's registries, without
// credentials, or none if the preset is off. Lay the configured variables over them.
func (r *Registries) Env(ctx context.Context, loaded *config.Loaded) (map[string]string, error) {
	if !loaded.UsesRegistries() {
		return nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.refresh(ctx, loaded)
	return maps.Clone(r.env), err
}

func (r *Registries) refresh(ctx context.Context, loaded *config.Loaded) error {
	if r.loaded == loaded && time.Now().Before(r.expires) {
		return nil
	}
	// The answer outlives the request that needed it first, so that request must not cut it short.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), surveyTimeout)
	defer cancel()
	found := cachedSurvey(ctx, loaded.Places)
	compiled, err := loaded.PolicyWithRegistries(r.withAddresses(ctx, found.Hosts))
	if err != nil {
		return err
	}
	r.loaded, r.expires, r.policy, r.env = loaded, found.Time.Add(registriesLife), compiled, found.Env
	return nil
}

// withAddresses adds the addresses of mirrors on a private network, which only a rule for the address
// opens. A link-local one is never a registry, and may be a cloud's metadata service.
func (r *Registries) withAddresses(ctx context.Context, hosts []string) []string {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeoutWithUpstream)
	defer cancel()
	resolver := cmp.Or[Resolver](r.Resolver, net.DefaultResolver)
	more := make([][]string, len(hosts))
	var lookups sync.WaitGroup
	for i, host := range hosts {
		to, err := targetOf(&url.URL{Host: host})
		if err != nil || to.fixedAddresses() != nil {
			continue
		}
		lookups.Go(func() {
			addresses, _ := resolver.LookupNetIP(ctx, "ip", to.host) // a name that does not resolve needs no address rule
			for _, addr := range addresses {
				if addr = addr.Unmap(); policy.Private(addr) && (addr.IsGlobalUnicast() || addr.IsLoopback()) {
					more[i] = append(more[i], policy.HostPort(addr.String(), to.port))
				}
			}
		})
	}
	lookups.Wait()
	return slices.Concat(append(more, hosts)...)
}

func cachedSurvey(ctx context.Context, places config.Places) survey {
	path, key := filepath.Join(places.StateDir, registriesFile), settingsKey(places)
	var found survey
	if raw, err := os.ReadFile(path); err == nil && json.Unmarshal(raw, &found) == nil &&
		found.Key == key && time.Since(found.Time).Abs() < registriesLife {
		return found
	}
	found = takeSurvey(ctx, places)
	found.Key, found.Time = key, time.Now()
	// The cache only saves time: one that cannot be written, or is read half written, means asking again.
	if raw, err := json.Marshal(found); err == nil && ctx.Err() == nil && os.MkdirAll(places.StateDir, 0o700) == nil {
		_ = os.WriteFile(path, raw, 0o600)
	}
	return found
}

// settingsKey changes when one of the package managers' usual variables or files does.
func settingsKey(places config.Places) string {
	hash := sha256.New()
	const version = 2 // of what a survey leaves out
	fmt.Fprintln(hash, version, pathOutside(places.Project))
	for _, variable := range slices.Sorted(slices.Values(os.Environ())) {
		has := func(prefix string) bool { return strings.HasPrefix(strings.ToUpper(variable), prefix) }
		if slices.ContainsFunc([]string{"NPM_CONFIG_", "PIP_", "GOPROXY=", "GOSUMDB=", "GOENV=", "CARGO_", "MAVEN_"}, has) {
			fmt.Fprintln(hash, variable)
		}
	}
	for _, name := range []string{".npmrc", ".config/pip/pip.conf", ".pip/pip.conf", ".config/go/env", ".cargo/config.toml", ".cargo/registry/index", ".m2/settings.xml"} {
		if info, err := os.Stat(filepath.Join(places.Home, name)); err == nil {
			fmt.Fprintln(hash, name, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}
