package config

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// maxAligned is the widest setting that still lines up its origin with the others.
const maxAligned = 56

// A Setting is one value of the effective configuration.
type Setting struct {
	Key    string          `json:"key"`    // such as policy.commands.deny[0]
	Value  json.RawMessage `json:"value"`  // with secrets and passwords masked
	Origin string          `json:"origin"` // FILE:LINE, "default" or "starter policy"
}

// A Report is the effective configuration as the config command shows it. It holds no secret.
type Report struct {
	Project  string          `json:"project"`
	StateDir string          `json:"state_dir"`
	Files    []File          `json:"files"`
	Config   json.RawMessage `json:"config"` // in the shape of a file
	Settings []Setting       `json:"settings"`
	Warnings []string        `json:"warnings,omitempty"`
}

// Report lists every value that is set, with where it came from.
func (l *Loaded) Report() Report {
	tree := encode(reflect.ValueOf(l.Config), field{})
	if l.Spec.Untrusted != nil {
		put(tree, untrustedPolicyKey, encode(reflect.ValueOf(l.untrustedPolicy), field{}))
	}
	return Report{
		Project: l.Places.Project, StateDir: l.Places.StateDir, Files: append([]File{}, l.Files...), Warnings: l.Warnings,
		Config: json.RawMessage(formatJSON(tree)), Settings: l.settings(tree, ""),
	}
}

// String gives the report for a terminal, with control characters made visible.
func (r Report) String() string {
	lines := []string{"# project: " + r.Project, "# state folder: " + r.StateDir}
	for _, file := range r.Files {
		line := fmt.Sprintf("# %s file: %s", file.Role, file.Path)
		if !file.Trusted {
			line += " (not trusted: its policy is judged beside yours, and the stricter answer wins)"
		}
		lines = append(lines, line)
	}
	for _, s := range r.Settings {
		lines = append(lines, fmt.Sprintf("%-*s  # %s", maxAligned, s.Key+": "+string(s.Value), s.Origin))
	}
	for _, warning := range r.Warnings {
		lines = append(lines, "# warning: "+warning)
	}
	var out strings.Builder
	for _, line := range lines {
		out.WriteString(text.Line(line) + "\n")
	}
	return out.String()
}

func (l *Loaded) settings(node *yaml.Node, key string) []Setting {
	var settings []Setting
	switch {
	case node.Kind == yaml.MappingNode && node.Style != yaml.FlowStyle && !strings.HasSuffix(key, "]"):
		for i := 0; i < len(node.Content); i += 2 {
			settings = append(settings, l.settings(node.Content[i+1], childKey(key, node.Content[i].Value))...)
		}
	case node.Kind == yaml.SequenceNode && node.Style != yaml.FlowStyle:
		for i, item := range node.Content {
			settings = append(settings, l.settings(item, itemKey(key, i))...)
		}
	default:
		settings = []Setting{{Key: key, Value: json.RawMessage(formatJSON(node)), Origin: l.describeOrigin(key)}}
	}
	return settings
}

func (l *Loaded) describeOrigin(key string) string {
	at, set := l.origins[key]
	_, written := l.origins["policy"]
	switch {
	case set && at.untrusted:
		return at.String() + " (untrusted)"
	case set:
		return at.String()
	case (!written || l.Config.Policy.Extends != "") && strings.HasPrefix(key, "policy."):
		return "starter policy"
	}
	return "default"
}

// encode turns a value into the tree that a file would hold, with secrets masked. It leaves out what
// is empty, and gives flow style to what is one setting although it has parts.
func encode(v reflect.Value, f field) *yaml.Node {
	switch value := v.Interface().(type) {
	case Secret:
		if value.literal != nil {
			return stringNode(mask.Placeholder)
		}
		node := encodeStruct(v, f)
		node.Style = yaml.FlowStyle
		return node
	case Step:
		if value.Run != "" {
			return stringNode(value.Run)
		}
	case Size:
		return stringNode(value.String())
	case time.Duration:
		return stringNode(formatDuration(value))
	case string:
		if f.kind == kindURL {
			value = maskURL(value)
		}
		node := stringNode(value)
		if f.kind == kindRule {
			node.Style = yaml.DoubleQuotedStyle // without quotes, a comma or a dash may be refused as a slip
		}
		return node
	}
	switch v.Kind() {
	case reflect.Struct:
		return encodeStruct(v, f)
	case reflect.Pointer:
		return encode(v.Elem(), f)
	case reflect.Map:
		node, values := mapNode(), map[string]reflect.Value{}
		for key, value := range v.Seq2() {
			values[key.String()] = value
		}
		for _, name := range sortedKeys(values) {
			put(node, name, encode(values[name], f))
		}
		return node
	case reflect.Slice:
		node := listNode()
		for _, item := range v.Seq2() {
			node.Content = append(node.Content, encode(item, f))
		}
		if f.kind == kindCommand {
			node.Style = yaml.FlowStyle
		}
		return node
	}
	return bareNode(v.Interface())
}

func encodeStruct(v reflect.Value, parent field) *yaml.Node {
	node := mapNode()
	defaults := defaultsOf(v.Type())
	for _, f := range fieldsOf(v.Type(), parent) {
		if value := v.Field(f.index); !value.IsZero() || !defaults.Field(f.index).IsZero() {
			put(node, f.name, encode(value, f))
		}
	}
	return node
}

// defaultsOf returns the section of the defaults that has this type, or else a zero value.
func defaultsOf(typ reflect.Type) reflect.Value {
	all := reflect.ValueOf(Default())
	if typ == all.Type() {
		return all
	}
	for i := range all.NumField() {
		if all.Field(i).Type() == typ {
			return all.Field(i)
		}
	}
	return reflect.Zero(typ)
}

// maskURL hides the credentials in an address, even in one that does not parse.
func maskURL(address string) string {
	scheme, rest, isURL := strings.Cut(address, "://")
	if !isURL {
		return address
	}
	if at := strings.LastIndex(rest, "@"); at >= 0 {
		rest = mask.Placeholder + rest[at:]
	}
	if before, query, ok := strings.Cut(rest, "?"); ok {
		pairs := strings.Split(query, "&")
		for i, pair := range pairs {
			if name, _, _ := strings.Cut(pair, "="); matchesAny(strings.ToLower(name), "*pass* *secret* *token* *key* *auth* sig*") {
				pairs[i] = name + "=" + mask.Placeholder
			}
		}
		rest = before + "?" + strings.Join(pairs, "&")
	}
	return scheme + "://" + rest
}
