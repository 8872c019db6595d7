package config

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

var update = flag.Bool("update", false, "rewrite the generated files")

const (
	schemaFile    = "../../docs/config.schema.json"
	referenceFile = "../../docs/reference/configuration.md"
	referenceMark = "<!-- Generated from here on: go test ./internal/config -update -->\n"
)

func readText(t *testing.T, path string) string {
	raw, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(raw)
}

func TestGeneratedFilesAreCurrent(t *testing.T) {
	prose, _, found := strings.Cut(readText(t, referenceFile), referenceMark)
	require.True(t, found)
	for path, want := range map[string]string{schemaFile: Schema(), referenceFile: prose + referenceMark + reference()} {
		if *update {
			require.NoError(t, os.WriteFile(path, []byte(want), 0o644))
		}
		assert.Equal(t, want, readText(t, path), "run: go test ./internal/config -update")
	}
}

// reference lists every key, in one table for each section.
func reference() string {
	const header = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n"
	defaults := map[string]string{}
	l := newLoaded(Places{})
	for _, setting := range l.Report().Settings {
		defaults[setting.Key] = "`" + strings.Trim(string(setting.Value), `"`) + "`"
	}
	var out strings.Builder
	out.WriteString("\n" + header)
	eachKey(reflect.TypeFor[Config](), "", field{}, func(key string, f field) {
		if !strings.Contains(key, ".") && f.typ.Kind() != reflect.String {
			fmt.Fprintf(&out, "\n### %s\n\n%s\n\n%s", key, f.doc, header)
		} else if f.typ.Kind() != reflect.Struct || f.typ == reflect.TypeFor[Secret]() || f.merge != "" {
			fmt.Fprintf(&out, "| `%s` | %s | %s | %s |\n", key, describe(f.typ, f), defaults[key], f.doc)
		}
	})
	return out.String()
}

func describe(typ reflect.Type, f field) string {
	named := map[reflect.Type]string{
		reflect.TypeFor[Secret](): "secret", reflect.TypeFor[Size](): "size", reflect.TypeFor[time.Duration](): "time",
		reflect.TypeFor[bool](): "`true`, `false`", reflect.TypeFor[int](): "count", reflect.TypeFor[int64](): "count", reflect.TypeFor[float64](): "number",
	}
	switch {
	case named[typ] != "":
		return named[typ]
	case typ.Kind() == reflect.Pointer:
		return describe(typ.Elem(), f)
	case f.kind == kindCommand:
		return "command"
	case typ.Kind() == reflect.Slice:
		return "list of " + describe(typ.Elem(), f)
	case typ.Kind() == reflect.Map:
		return "name to " + describe(typ.Elem(), f)
	case typ.Kind() == reflect.Struct:
		return "map"
	case len(f.enum) > 0:
		return "`" + strings.Join(f.enum, "`, `") + "`"
	case f.kind != "":
		return f.kind
	}
	return "text"
}

func TestSchemaAgreesWithTheLoader(t *testing.T) {
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(Schema()))
	require.NoError(t, err)
	compiler := jsonschema.NewCompiler()
	require.NoError(t, compiler.AddResource("config.json", document))
	schema, err := compiler.Compile("config.json")
	require.NoError(t, err)
	validate := func(text string) error {
		var value any
		require.NoError(t, yaml.Unmarshal([]byte(text), &value))
		return schema.Validate(value)
	}
	for _, text := range []string{sample(t), "policy: {commands: {deny: sudo *}}"} {
		require.NoError(t, validate(text), text)
	}
	for _, text := range []string{"imgae: a", "provider: dokcer", "policy: {commands: {denny: []}}", "workspace: {secrets: {A: {evn: A}}}", "resources: {pids: -1}"} {
		require.Error(t, validate(text), text)
	}
}
