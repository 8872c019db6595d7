package config

import (
	"path/filepath"
	"reflect"
	"slices"
	"strings"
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
