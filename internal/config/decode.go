package config

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/support/text"
)

// A decoder lays one document over a Config. Maps are merged, a list replaces the earlier one unless its merge tag
// is "add", and a key with no value sets nothing.
type decoder struct {
	*document
	places  Places
	role    Role
	origins origins

	warnings   []string
	privileged []string   // the keys that need trust, each with its line
	commands   [][]string // the programs that the document would run on the host
}

func (d *decoder) at(node *yaml.Node) origin { return origin{file: d.path, line: node.Line} }

func (d *decoder) warn(node *yaml.Node, format string, args ...any) {
	d.warnings = append(d.warnings, d.at(node).String()+": "+fmt.Sprintf(format, args...))
}

func (d *decoder) into(config *Config) error {
	if d.root == nil {
		return nil
	}
	return d.decode(d.root, reflect.ValueOf(config).Elem(), "", field{})
}

func (d *decoder) decode(node *yaml.Node, v reflect.Value, key string, f field) error {
	if node.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(node.Tag, "!!") {
		return d.errorAt(node.Line, "%s: a value that starts with ! is a tag in YAML; put it in quotes", key)
	}
	switch value := v.Addr().Interface().(type) {
	case *Secret:
		return d.secret(node, value, key)
	case *Step:
		if node.Kind == yaml.ScalarNode {
			value.Run = node.Value
			return nil
		}
	}
	switch v.Kind() {
	case reflect.Struct:
		return d.structure(node, v, key, f)
	case reflect.Map:
		return d.mapping(node, v, key, f)
	case reflect.Slice:
		return d.list(node, v, key, f)
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return d.decode(node, v.Elem(), key, f)
	}
	return d.scalar(node, v, key, f)
}

func (d *decoder) structure(node *yaml.Node, v reflect.Value, key string, parent field) error {
	fields := fieldsOf(v.Type(), parent)
	if node.Kind != yaml.MappingNode {
		what := key
		if key == "" {
			what = "the file"
		}
		return d.errorAt(node.Line, "%s must be a map of \"key: value\" lines, with a space after each colon; its keys are %s",
			what, strings.Join(fieldNames(fields), ", "))
	}
	entries, err := d.entries(node)
	if err != nil {
		return err
	}
	if parent.merge == "whole" {
		v.SetZero()
	}
	for _, e := range entries {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == e.key.Value })
		if i < 0 {
			return d.unknownKey(e.key, key, fields)
		}
		if err := d.member(e, v, childKey(key, e.key.Value), fields[i], parent); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) member(e entry, v reflect.Value, key string, f, parent field) error {
	if key == "projects" && d.role != RoleUser {
		return d.errorAt(e.key.Line, "projects belongs in your own file, %s; move it there", d.places.UserFile)
	}
	if f.needsTrust() && (parent.typ == nil || !parent.needsTrust()) {
		d.privileged = append(d.privileged, fmt.Sprintf("%s (line %d)", key, e.key.Line))
	}
	if isNull(e.value) && key != "policy" {
		return nil
	}
	d.origins[key] = d.at(e.key)
	if isNull(e.value) {
		d.warn(e.key, "policy is empty, and an empty policy block asks about everything; remove the line for the starter policy")
		return nil
	}
	return d.decode(e.value, v.Field(f.index), key, f)
}

func (d *decoder) unknownKey(node *yaml.Node, parent string, fields []field) error {
	names := fieldNames(fields)
	var hints []string
	if nearest := text.Nearest(node.Value, names); nearest != "" {
		hints = append(hints, fmt.Sprintf("did you mean %q?", nearest))
	}
	// A valid name in the wrong place usually means that the indentation is wrong.
	var elsewhere []string
	eachKey(reflect.TypeFor[Config](), "", field{}, func(key string, f field) {
		if f.name == node.Value {
			elsewhere = append(elsewhere, key)
		}
	})
	if len(elsewhere) > 0 {
		hints = append(hints, "it is a key in "+strings.Join(elsewhere, ", ")+", so check the indentation;")
	}
	hints = append(hints, "the keys here are "+strings.Join(names, ", "))
	return d.errorAt(node.Line, "unknown key %q; %s", childKey(parent, text.Shorten(node.Value, maxQuoted)), strings.Join(hints, " "))
}

func fieldNames(fields []field) []string {
	names := make([]string, len(fields))
	for i, f := range fields {
		names[i] = f.name
	}
	return names
}

func (d *decoder) mapping(node *yaml.Node, v reflect.Value, key string, f field) error {
	if node.Kind != yaml.MappingNode {
		return d.errorAt(node.Line, "%s must be a map; write it as {NAME: value}, with a space after the colon", key)
	}
	entries, err := d.entries(node)
	if err != nil {
		return err
	}
	if v.IsNil() {
		v.Set(reflect.MakeMap(v.Type()))
	}
	for _, e := range entries {
		name, child := reflect.ValueOf(e.key.Value), childKey(key, e.key.Value)
		value := reflect.New(v.Type().Elem()).Elem()
		if old := v.MapIndex(name); old.IsValid() && value.Kind() == reflect.Struct {
			value.Set(old)
		}
		d.origins[child] = d.at(e.key)
		if !isNull(e.value) {
			if err := d.decode(e.value, value, child, f); err != nil {
				return err
			}
		}
		v.SetMapIndex(name, value)
	}
	return nil
}

func (d *decoder) list(node *yaml.Node, v reflect.Value, key string, f field) error {
	if f.merge != "add" {
		v.SetZero()
	}
	if err := d.checkListOfOne(node, key, f); err != nil {
		return err
	}
	for _, item := range items(node) {
		child, value := itemKey(key, v.Len()), reflect.New(v.Type().Elem()).Elem()
		d.origins[child] = d.at(item)
		item = target(item)
		if isNull(item) {
			return d.errorAt(item.Line, "%s has an item with no value; remove it, or put it in quotes", key)
		}
		if err := d.decode(item, value, child, f); err != nil {
			return err
		}
		v.Set(reflect.Append(v, value))
	}
	if f.kind == kindCommand && v.Len() > 0 {
		command := v.Interface().([]string)
		if strings.Contains(command[0], "/") {
			command[0] = d.hostPath(command[0])
		}
		d.commands = append(d.commands, command)
	}
	return nil
}

// checkListOfOne looks for one string that was meant as several.
func (d *decoder) checkListOfOne(node *yaml.Node, key string, f field) error {
	switch {
	case node.Kind != yaml.ScalarNode:
	case f.kind == kindCommand && strings.Contains(node.Value, " "):
		d.warn(node, "%s is taken as the name of one program, spaces included; write [program, argument] to give arguments", key)
	case f.kind == kindRule && node.Style == 0 && strings.Contains(node.Value, ", "):
		return d.errorAt(node.Line, "%s could be one rule or several; write a list as [a, b], or put the one rule in quotes", key)
	}
	return nil
}

func (d *decoder) secret(node *yaml.Node, secret *Secret, key string) error {
	*secret = Secret{}
	if node.Kind == yaml.ScalarNode {
		*secret = Literal(node.Value)
		if strings.HasPrefix(node.Value, "$") || strings.Contains(node.Value, "${") {
			d.warn(node, "%s is taken as it stands, since variables are not expanded; write {env: NAME} to read one", key)
		}
		return nil
	}
	if err := d.structure(node, reflect.ValueOf(secret).Elem(), key, field{typ: reflect.TypeFor[Secret]()}); err != nil {
		return err
	}
	if (secret.Env == "") == (secret.File == "") {
		return d.errorAt(node.Line, "%s needs exactly one of env and file", key)
	}
	return nil
}
