package config

import (
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/text"
)

const (
	// minNamed is the length under which a variable is taken for a setting, whatever its name.
	minNamed = 8
	// minUnnamed is the length from which a bare value is taken for a secret, whatever its name.
	minUnnamed = 20
)

// A KeyedSecret is a secret with its place in the configuration.
type KeyedSecret struct {
	Secret
	Key string // such as bridge.tools.deploy.env.TOKEN; a list's items have no number
}

// Secrets lists every secret that is set. It goes by type, so that a new setting cannot be forgotten.
func (c *Config) Secrets() []KeyedSecret { return appendSecrets(nil, "", reflect.ValueOf(c).Elem()) }

func appendSecrets(found []KeyedSecret, key string, v reflect.Value) []KeyedSecret {
	below := func(name string) string { return strings.TrimPrefix(key+"."+name, ".") }
	switch v.Kind() {
	case reflect.Struct:
		if v.Type() == reflect.TypeFor[Secret]() {
			if secret, _ := reflect.TypeAssert[Secret](v); !secret.IsZero() {
				found = append(found, KeyedSecret{secret, key})
			}
			return found
		}
		for i := range v.NumField() {
			if field := v.Field(i); field.CanInterface() && !field.IsZero() {
				found = appendSecrets(found, below(v.Type().Field(i).Tag.Get("json")), field)
			}
		}
	case reflect.Map:
		for name, value := range v.Seq2() {
			found = appendSecrets(found, below(name.String()), value)
		}
	case reflect.Slice:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.String; i++ {
			found = appendSecrets(found, key, v.Index(i))
		}
	}
	return found
}

// ValuesToMask reads now what no result, log or record may show.
func (c *Config) ValuesToMask() []string {
	var values []string
	for _, s := range c.Secrets() {
		// What stays on the host is often a plain word, such as a region, and masking it would garble a sandbox's output.
		if value := s.valueToMask(); strings.HasPrefix(s.Key, "workspace.") || len(value) >= minNamed && (s.File != "" || s.hasCredentialName()) {
			values = append(values, value)
		}
	}
	return slices.DeleteFunc(values, func(value string) bool { return value == "" })
}

// HostValuesToMask reads now what the answer of a program or server on the host may not show: every
// secret, the credentials in addresses, and those that a program inherits from this process.
func (c *Config) HostValuesToMask() []string {
	var values []string
	for _, s := range c.Secrets() {
		values = append(values, s.valueToMask())
	}
	for _, server := range c.Bridge.Servers {
		values = append(values, credentialsIn(server.URL)...)
	}
	for _, route := range c.Bridge.Routes {
		values = append(values, credentialsIn(route.URL)...)
	}
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); len(value) >= minNamed && text.NamesCredential(name) {
			values = append(values, value)
		}
	}
	return values
}

// ValuesToMask reads now what the route's answers may not show. They are a server's data, which other
// secrets have not reached.
func (r Route) ValuesToMask() []string {
	values := credentialsIn(r.URL)
	for name, secret := range r.Headers {
		values = append(values, KeyedSecret{secret, name}.valueToMask())
	}
	return values
}

func (s KeyedSecret) hasCredentialName() bool {
	name := s.Key[strings.LastIndexByte(s.Key, '.')+1:]
	return text.NamesCredential(name) || text.NamesCredential(s.Env)
}

// valueToMask is "" for a bare value that is a plain setting, such as an API's version, and for a secret
// that cannot be read, which has reached nothing either.
func (s KeyedSecret) valueToMask() string {
	value, err := s.Resolve()
	setting := s.literal != nil && len(value) < minUnnamed && !s.hasCredentialName() && !strings.HasPrefix(s.Key, "workspace.secrets.")
	if err != nil || setting {
		return ""
	}
	value = strings.TrimPrefix(value, s.Prefix)
	if scheme, rest, _ := strings.Cut(value, " "); slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) && rest != "" {
		return rest
	}
	return value
}

func credentialsIn(address string) []string {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil
	}
	password, _ := parsed.User.Password()
	values := []string{password}
	for name, given := range parsed.Query() {
		if text.NamesCredential(name) {
			values = append(values, given...)
		}
	}
	return values
}

// PrivatePaths lists what no sandbox may see: the state folder, the configuration's own files, and
// those that hold its secrets.
func (l *Loaded) PrivatePaths() []string {
	paths := []string{l.Places.StateDir, l.Places.ConfigFile, l.Places.KeyFile}
	if l.Places.UserFile != "" {
		paths = append(paths, filepath.Dir(l.Places.UserFile))
	}
	for _, secret := range l.Config.Secrets() {
		paths = append(paths, secret.File)
	}
	slices.Sort(paths)
	return slices.DeleteFunc(slices.Compact(paths), func(path string) bool { return path == "" })
}
