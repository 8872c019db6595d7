package secrets

import (
	"net/url"
	"os"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/mask"
)

const (
	// minNamed is the length under which a variable is taken for a setting, whatever its name.
	minNamed = 8
	// minUnnamed is the length from which a bare value is taken for a secret, whatever its name.
	minUnnamed = 20
)

// values are what a configuration's secrets hold, by where they are masked.
type values struct {
	everywhere []string
	onHost     []string // all of them, including those above
}

// fixedValues reads all that cannot change while this process runs: bare values, variables, the credentials
// in addresses, and those that a program would inherit. It returns the secrets in files unread.
func fixedValues(c *config.Config) (fixed values, files []config.KeyedSecret) {
	var others []config.KeyedSecret
	for _, s := range c.Secrets() {
		if s.File != "" {
			files = append(files, s)
		} else {
			others = append(others, s)
		}
	}
	fixed = valuesOf(others)
	for _, server := range c.Bridge.Servers {
		fixed.onHost = append(fixed.onHost, credentialsIn(server.URL)...)
	}
	for _, route := range c.Bridge.Routes {
		fixed.onHost = append(fixed.onHost, credentialsIn(route.URL)...)
	}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		if len(value) >= minNamed && mask.NamesCredential(name) {
			fixed.onHost = append(fixed.onHost, value)
		}
	}
	return fixed, files
}

func valuesOf(secrets []config.KeyedSecret) (v values) {
	for _, s := range secrets {
		value := valueOf(s)
		v.onHost = append(v.onHost, value)
		// What stays on the host is often a plain word, such as a region, and masking it would garble a sandbox's output.
		looksSecret := len(value) >= minNamed && (s.File != "" || hasCredentialName(s))
		if value != "" && (looksSecret || strings.HasPrefix(s.Key, "workspace.")) {
			v.everywhere = append(v.everywhere, value)
		}
	}
	return v
}

// ForRoute returns the masker for a route's answers, which hides only that route's secrets. The answers are
// a server's data, which no other secret has reached.
func ForRoute(route config.Route) *mask.Masker {
	masked := credentialsIn(route.URL)
	for name, secret := range route.Headers {
		masked = append(masked, valueOf(config.KeyedSecret{Secret: secret, Key: name}))
	}
	return mask.New(masked...)
}

// valueOf returns "" for a bare value that is a plain setting, such as an API's version, and for a secret
// that cannot be read, which has reached nothing either.
func valueOf(s config.KeyedSecret) string {
	value, err := s.Resolve()
	bare := s.Env == "" && s.File == ""
	setting := bare && len(value) < minUnnamed && !hasCredentialName(s) && !strings.HasPrefix(s.Key, "workspace.secrets.")
	if err != nil || setting {
		return ""
	}
	value = strings.TrimPrefix(value, s.Prefix)
	scheme, rest, _ := strings.Cut(value, " ")
	if slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) && rest != "" {
		return rest
	}
	return value
}

func hasCredentialName(s config.KeyedSecret) bool {
	name := s.Key[strings.LastIndexByte(s.Key, '.')+1:]
	return mask.NamesCredential(name) || mask.NamesCredential(s.Env)
}

func credentialsIn(address string) []string {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil
	}
	password, _ := parsed.User.Password()
	found := []string{password}
	for name, given := range parsed.Query() {
		if mask.NamesCredential(name) {
			found = append(found, given...)
		}
	}
	return found
}
