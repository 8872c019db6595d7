package config

import (
	"cmp"
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"sandbox-mcp/internal/policy"
)

// A Credential is a secret that the proxy adds to the requests for one host.
type Credential struct {
	Preset    string        `json:"preset" enum:"github,npm" doc:"A ready form, which knows the service's hosts, variables and reads."`
	Secret    Secret        `json:"secret" doc:"Where the value is."`
	Command   []string      `json:"command" kind:"command" doc:"A program that prints the value, in place of secret. For github the default is gh auth token."`
	CacheFor  time.Duration `json:"cache_for" doc:"How long the command's value is kept, unless the server answers 401. Unset, 15m."`
	Header    string        `json:"header" doc:"The header that carries the value. Unset, Authorization."`
	Scheme    string        `json:"scheme" doc:"The word before the value, or none. Unset, Bearer in Authorization, and none in another header."`
	User      string        `json:"user" doc:"A user name. With one, the value is the password of Basic authentication."`
	Variables []string      `json:"variables" doc:"Variables that hold a placeholder in the sandbox, for programs that want a token."`
	Reads     string        `json:"reads" enum:"allow,ask,deny" doc:"The decision on a request that changes nothing, where no rule matches. Unset, allow."`
	Writes    string        `json:"writes" enum:"allow,ask,deny" doc:"The decision on any other request, where no rule matches. Unset, deny."`
	Rules     Rules         `json:"rules" kind:"rule" doc:"Patterns for requests, each a method and a path."`
	CAFile    string        `json:"ca_file" kind:"path" doc:"A PEM file with more authorities for the server's certificate, such as a company's."`
	Tenants   []string      `json:"tenants" doc:"Who may use it on a team server: USER, ORG/USER, ORG/* or *. Unset, nobody."`

	address    string
	commandDir string
}

// The presets of a [Credential].
const (
	PresetGitHub = "github"
	PresetNPM    = "npm"
)

// SchemeNone is the scheme of a header that holds the bare value.
const SchemeNone = "none"

const defaultCacheFor = 15 * time.Minute

// Address returns the credential's host and port, as [policy.HostPort] spells them.
func (c Credential) Address() string { return c.address }

// CommandDir returns the folder to run the command in.
func (c Credential) CommandDir() string { return c.commandDir }

// RequestRules returns the rules that its requests are judged by.
func (c Credential) RequestRules() policy.RequestRules {
	return policy.RequestRules{Lists: policy.Lists(c.Rules), Reads: policy.Decision(c.Reads), Writes: policy.Decision(c.Writes)}
}

// IsFor reports whether a tenant may use the credential. Outside a team server the tenant is "", who always may.
func (c Credential) IsFor(tenant string) bool {
	return tenant == "" || namesTenant(c.Tenants, tenant)
}

// namesTenant compares the organisation and the user each by itself, as people write them. In a tenant they are escaped.
func namesTenant(patterns []string, tenant string) bool {
	fits := func(pattern, escaped string) bool {
		name, _ := url.PathUnescape(escaped)
		matched, _ := path.Match(pattern, name) // a malformed pattern matches nobody
		return matched || pattern == "*"
	}
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		return pattern == "*" || slices.EqualFunc(strings.Split(pattern, "/"), strings.Split(tenant, "/"), fits)
	})
}

func (c *checker) credentials(all map[string]Credential) {
	seen := map[string]bool{}
	for _, name := range sortedKeys(all) {
		key, credential := "credentials."+name, all[name]
		host, port, ok := splitCredentialHost(name)
		c.require(ok, key, "must be named by one host, with a port unless that is 443, as in api.example.com or npm.example.com:8443")
		credential.address = policy.HostPort(host, port)
		c.require(!seen[credential.address], key, "names the same host as another entry; keep one")
		seen[credential.address] = true

		if credential.Preset == PresetGitHub && credential.Secret.IsZero() && len(credential.Command) == 0 {
			credential.Command = []string{"gh", "auth", "token", "--hostname", strings.TrimSuffix(credential.address, ":443")}
		}
		c.credentialSource(key, &credential)
		c.credentialHeader(key, &credential)
		c.variables(key+".variables", credential.Variables)
		credential.Reads, credential.Writes = cmp.Or(credential.Reads, string(policy.Allow)), cmp.Or(credential.Writes, string(policy.Deny))
		for _, pattern := range slices.Concat(credential.Rules.Allow, credential.Rules.Ask, credential.Rules.Deny) {
			err := policy.CheckRequestPattern(pattern)
			c.require(err == nil, key+".rules", "has a bad rule: %v", err)
		}
		if addr, _ := netip.ParseAddr(host); addr.IsLoopback() || strings.EqualFold(host, "localhost") {
			c.warn(c.origins.near(key), "%s is on the loopback, for which programs bypass the proxy and so get no credential; use bridge.routes", key)
		}
		if c.Places.Team && len(credential.Tenants) == 0 {
			c.warn(c.origins.near(key), "%s has no tenants, so no user of this server gets it", key)
		}
		all[name] = credential
	}
}

func (c *checker) credentialSource(key string, credential *Credential) {
	c.require(count(!credential.Secret.IsZero(), len(credential.Command) > 0) == 1, key, "needs exactly one of secret and command")
	c.require(credential.Secret.Prefix == "", key+".secret", "takes no prefix here; Bearer is the default, and scheme sets another")
	if len(credential.Command) == 0 {
		return
	}
	c.command(key, credential.Command)
	credential.CacheFor = cmp.Or(credential.CacheFor, defaultCacheFor)
	// Many programs read settings or code from their folder. The user's own command serves every project, trusted or not.
	credential.commandDir = cmp.Or(c.Places.Home, "/")
	if slices.ContainsFunc(c.Files, func(f File) bool { return f.Role == RoleProject && f.Path == c.origins[key+".command"].file }) {
		credential.commandDir = c.Places.Project
	}
}

func (c *checker) credentialHeader(key string, credential *Credential) {
	const authorization = "Authorization"
	credential.Header = cmp.Or(credential.Header, authorization)
	// Servers log these or send them back, or they are about the connection.
	const others = "accept* connection content-* expect forwarded host origin proxy-* range referer te trailer transfer-encoding upgrade user-agent via x-forwarded-*"
	c.require(httpguts.ValidHeaderFieldName(credential.Header) && !matchesAny(strings.ToLower(credential.Header), others),
		key+".header", "must be the name of an authentication header, such as X-Api-Key")
	c.require(credential.Scheme == "" || httpguts.ValidHeaderFieldName(credential.Scheme), key+".scheme", "must be one word, such as Bearer")
	c.require(!strings.Contains(credential.User, ":"), key+".user", "cannot hold a colon")
	c.require(credential.User == "" || credential.Scheme == "", key, "takes only one of user and scheme")
	switch {
	case credential.User != "" || credential.Scheme != "":
	case strings.EqualFold(credential.Header, authorization):
		credential.Scheme = "Bearer"
	default:
		credential.Scheme = SchemeNone
	}
}

func splitCredentialHost(name string) (host string, port int, ok bool) {
	host, digits, err := net.SplitHostPort(name)
	if err != nil {
		host, digits = name, "443"
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	_, errAddr := netip.ParseAddr(host)
	isDomain := isName(host) && !slices.Contains(strings.Split(strings.TrimSuffix(host, "."), "."), "")
	return host, int(number), err == nil && number > 0 && (errAddr == nil || isDomain)
}
