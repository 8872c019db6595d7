package bridge

import (
	"net/url"
	"os"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/text"
)

const (
	// minInherited is the length under which an inherited variable is taken for a setting.
	minInherited = 8
	// minUnnamed is the length from which a bare value is taken for a secret, whatever its name.
	minUnnamed = 20
)

// maskerOf hides every secret that the configuration names, and the credentials that host commands
// inherit from this process.
func maskerOf(c *config.Config) *text.Masker {
	values := slices.Concat(secretValues(c.Workspace.Secrets), secretValues(map[string]config.Secret{"token": c.Workspace.Source.Token}))
	for _, tool := range c.Bridge.Tools {
		values = append(values, secretValues(tool.Env)...)
	}
	for _, server := range c.Bridge.Servers {
		values = slices.Concat(values, secretValues(server.Env), secretValues(server.Headers), urlSecrets(server.URL))
	}
	for _, route := range c.Bridge.Routes {
		values = append(values, routeSecrets(route)...)
	}
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); len(value) >= minInherited && namesCredential(name) {
			values = append(values, value)
		}
	}
	return text.NewMasker(values...)
}

func routeSecrets(route config.Route) []string {
	return append(secretValues(route.Headers), urlSecrets(route.URL)...)
}

// secretValues leaves out the bare values that are plain settings, such as an API's version: masking
// those would garble results. A secret that cannot be read has reached nothing either.
func secretValues(secrets map[string]config.Secret) []string {
	var values []string
	for name, secret := range secrets {
		value, err := secret.Resolve()
		if bare := secret.Env == "" && secret.File == ""; err != nil || bare && len(value) < minUnnamed && !namesCredential(name) {
			continue
		}
		value = strings.TrimPrefix(value, secret.Prefix)
		if scheme, rest, _ := strings.Cut(value, " "); slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) && rest != "" {
			value = rest
		}
		values = append(values, value)
	}
	return values
}

func urlSecrets(address string) []string {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil
	}
	password, _ := parsed.User.Password()
	values := []string{password}
	for name, given := range parsed.Query() {
		if namesCredential(name) {
			values = append(values, given...)
		}
	}
	return values
}

func namesCredential(name string) bool {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return r == '_' || r == '-' || r == '.' })
	return slices.ContainsFunc(words, func(word string) bool {
		return slices.ContainsFunc([]string{"token", "secret", "password", "passwd", "key", "authorization", "cookie", "credential"}, func(end string) bool {
			return strings.HasSuffix(word, end)
		})
	})
}
