package config

import (
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// Schema returns the JSON Schema of a configuration file, for editors. It has the usual spelling of
// each word; the loader accepts any letter case.
func Schema() string {
	schema := put(mapNode(), "$schema", stringNode("http://json-schema.org/draft-07/schema#"))
	put(schema, "title", stringNode("sandbox-mcp configuration"))
	schema.Content = append(schema.Content, objectSchema(reflect.TypeFor[Config](), field{}).Content...)
	secret := put(mapNode(), "anyOf", listNode(typeSchema("string"), objectSchema(reflect.TypeFor[Secret](), field{})))
	return indentJSON(put(schema, "definitions", put(mapNode(), "secret", secret)), "  ")
}

func schemaOf(typ reflect.Type, f field) *yaml.Node {
	switch typ {
	case reflect.TypeFor[Secret]():
		return put(mapNode(), "allOf", listNode(put(mapNode(), "$ref", stringNode("#/definitions/secret"))))
	case reflect.TypeFor[Step]():
		return put(mapNode(), "anyOf", listNode(typeSchema("string"), objectSchema(typ, f)))
	case reflect.TypeFor[Size](), reflect.TypeFor[time.Duration]():
		return typeSchema("string", "integer")
	}
	switch typ.Kind() {
	case reflect.Struct:
		return objectSchema(typ, f)
	case reflect.Map:
		return put(typeSchema("object", "null"), "additionalProperties", schemaOf(typ.Elem(), f))
	case reflect.Slice:
		list := put(typeSchema("array", "null"), "items", schemaOf(typ.Elem(), f))
		if typ.Elem().Kind() == reflect.Struct {
			return list
		}
		return put(mapNode(), "anyOf", listNode(list, schemaOf(typ.Elem(), f)))
	case reflect.Pointer:
		return schemaOf(typ.Elem(), f)
	case reflect.Bool:
		return typeSchema("boolean")
	case reflect.Float64:
		return typeSchema("number")
	case reflect.Int, reflect.Int64:
		return put(typeSchema("integer"), "minimum", bareNode(0))
	}
	if len(f.enum) > 0 {
		return put(mapNode(), "enum", stringsNode(f.enum))
	}
	return typeSchema("string", "number", "boolean", "null")
}

func objectSchema(typ reflect.Type, parent field) *yaml.Node {
	properties, defaults := mapNode(), defaultsOf(typ)
	for _, f := range fieldsOf(typ, parent) {
		property := put(schemaOf(f.typ, f), "description", stringNode(f.doc))
		if value := defaults.Field(f.index); !value.IsZero() && value.Kind() != reflect.Struct {
			put(property, "default", encode(value, f))
		}
		put(properties, f.name, property)
	}
	return put(put(typeSchema("object", "null"), "additionalProperties", bareNode(false)), "properties", properties)
}

func typeSchema(types ...string) *yaml.Node {
	if len(types) == 1 {
		return put(mapNode(), "type", stringNode(types[0]))
	}
	return put(mapNode(), "type", stringsNode(types))
}

func stringsNode(values []string) *yaml.Node {
	list := listNode()
	for _, value := range values {
		list.Content = append(list.Content, stringNode(value))
	}
	return list
}

// The values of the kind tag.
const (
	kindPath    = "path"
	kindCommand = "command"
	kindURL     = "url"
	kindRule    = "rule"
	kindHost    = "host"
)

// A field is a key, as the tags of its struct field describe it.
type field struct {
	index    int
	typ      reflect.Type
	name     string
	doc      string
	kind     string
	merge    string
	enum     []string
	harmless bool
}

// fieldsOf lists the keys of a struct. They inherit the kind and harmless tags of the key that holds it.
func fieldsOf(typ reflect.Type, parent field) []field {
	var fields []field
	for i := range typ.NumField() {
		f := typ.Field(i)
		if !f.IsExported() {
			continue
		}
		kind, ok := f.Tag.Lookup("kind")
		if !ok {
			kind = parent.kind
		}
		fields = append(fields, field{
			index: i, typ: f.Type, kind: kind,
			name: f.Tag.Get("json"), doc: f.Tag.Get("doc"), merge: f.Tag.Get("merge"),
			enum:     enumWords(f.Tag.Get("enum")),
			harmless: parent.harmless || f.Tag.Get("harmless") != "",
		})
	}
	return fields
}

func enumWords(tag string) []string {
	if tag == "PROVIDERS" {
		return providerNames
	}
	return strings.FieldsFunc(tag, func(r rune) bool { return r == ',' })
}

// needsTrust reports whether an untrusted file may set nothing in or below the key.
func (f field) needsTrust() bool {
	if f.harmless || f.typ.Kind() != reflect.Struct {
		return !f.harmless
	}
	return !slices.ContainsFunc(fieldsOf(f.typ, f), func(child field) bool { return child.harmless })
}

// eachKey visits every key below typ, with NAME for the keys of a map and [] for the items of a list.
func eachKey(typ reflect.Type, key string, parent field, visit func(key string, f field)) {
	switch {
	case typ == reflect.TypeFor[Secret]():
	case typ.Kind() == reflect.Map:
		eachKey(typ.Elem(), key+".NAME", parent, visit)
	case typ.Kind() == reflect.Slice:
		eachKey(typ.Elem(), key+"[]", parent, visit)
	case typ.Kind() == reflect.Struct:
		for _, f := range fieldsOf(typ, parent) {
			visit(childKey(key, f.name), f)
			eachKey(f.typ, childKey(key, f.name), f, visit)
		}
	}
}
