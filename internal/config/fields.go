package config

import (
	"reflect"
	"slices"
	"strings"
)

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
			enum:     strings.FieldsFunc(f.Tag.Get("enum"), func(r rune) bool { return r == ',' }),
			harmless: parent.harmless || f.Tag.Get("harmless") != "",
		})
	}
	return fields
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
