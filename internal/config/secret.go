package config

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
)

// maxSecretBytes is what one variable of a process's environment can hold on Linux.
const maxSecretBytes = 128 << 10

// A Secret says where a value is to be found. In a file it is {env: NAME}, {file: PATH} or the bare
// value. However it is printed or encoded, a bare value does not show.
type Secret struct {
	Env    string `json:"env" doc:"The server's variable that holds the value."`
	File   string `json:"file" kind:"path" doc:"The file that holds the value."`
	Prefix string `json:"prefix" doc:"Text to put before the value, such as \"Bearer \"."`

	// literal is a pointer so that even fmt's reflection, which skips String below an unexported
	// field, prints an address.
	literal *string
}

// Literal returns a secret whose value is given.
func Literal(value string) Secret { return Secret{literal: &value} }

// IsZero reports whether the secret is not set.
func (s Secret) IsZero() bool { return s == Secret{} }

// Resolve reads the value now, and returns it after the prefix. An unset secret gives "". A missing
// variable or file is [errs.Unavailable].
func (s Secret) Resolve() (string, error) {
	switch {
	case s.literal != nil:
		return *s.literal, nil
	case s.Env != "":
		value := os.Getenv(s.Env)
		if value == "" {
			return "", errs.Unavailable.Errorf("the variable %s, which holds a secret, is not set; set it where sandbox-mcp starts", s.Env)
		}
		return s.Prefix + value, nil
	case s.File != "":
		raw, err := readRegular(s.File, maxSecretBytes)
		if err != nil {
			return "", errs.Unavailable.Errorf("read a secret: %w; create the file, or correct its path in the configuration", err)
		}
		return s.Prefix + strings.TrimRight(decodeText(raw), "\r\n"), nil
	}
	return "", nil
}

// ResolveAll resolves each secret of a map. An error names the key.
func ResolveAll(secrets map[string]Secret) (map[string]string, error) {
	values := make(map[string]string, len(secrets))
	for _, name := range sortedKeys(secrets) {
		value, err := secrets[name].Resolve()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		values[name] = value
	}
	return values, nil
}

// ValuesOf reads secrets now, without their prefix. It passes over one that cannot be read.
func ValuesOf(secrets []Secret) []string {
	var values []string
	for _, secret := range secrets {
		if value, err := secret.Resolve(); err == nil && value != "" {
			values = append(values, strings.TrimPrefix(value, secret.Prefix))
		}
	}
	return values
}

// String describes the reference, never the value.
func (s Secret) String() string {
	switch {
	case s.literal != nil:
		return mask.Placeholder
	case s.Env != "":
		return "{env: " + s.Env + "}"
	case s.File != "":
		return "{file: " + s.File + "}"
	}
	return ""
}

// MarshalJSON encodes the reference, never the value.
func (s Secret) MarshalJSON() ([]byte, error) {
	if s.literal != nil {
		return json.Marshal(mask.Placeholder)
	}
	return json.Marshal(struct {
		Env    string `json:"env,omitempty"`
		File   string `json:"file,omitempty"`
		Prefix string `json:"prefix,omitempty"`
	}{s.Env, s.File, s.Prefix})
}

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

// Excluded returns the patterns of what is never copied into a sandbox: workspace.exclude, and the files of secrets that
// lie in the source folder.
func (l *Loaded) Excluded() []string {
	w := &l.Config.Workspace
	patterns := slices.Clip(w.Exclude)
	if w.Source.Path == "" || w.Strategy == StrategyNone {
		return patterns // With none there is no copy, and only a checkpoint could bring the file back.
	}
	var files []string
	for _, secret := range l.Config.Secrets() {
		if secret.File == "" {
			continue
		}
		// The content is where links lead. A file that is absent may be made later.
		source, _ := filepath.EvalSymlinks(w.Source.Path)
		target, err := filepath.EvalSymlinks(secret.File)
		if err != nil {
			source, target = w.Source.Path, secret.File
		}
		if name, inside := strings.CutPrefix(target, source+"/"); inside {
			files = append(files, "/"+strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, ` `, `\ `).Replace(name))
		}
	}
	slices.Sort(files)
	return append(patterns, slices.Compact(files)...) // They come last, so that no "!" pattern brings one back.
}
