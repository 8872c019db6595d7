package tools

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// maxQuoted is how many characters of a bad name or value an error repeats.
const maxQuoted = 60

// A param describes an argument. Its type is that of the input's field with the same JSON name.
type param struct {
	name     string
	doc      string
	required bool
	enum     []string
	items    []param // of each object in a list
}

func fieldsOf(t reflect.Type) map[string]reflect.StructField {
	fields := map[string]reflect.StructField{}
	for _, field := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
			fields[name] = field
		}
	}
	return fields
}

// A schema is the small part of JSON Schema that every client accepts: one type for each property, and no
// references.
type schema struct {
	Type        string            `json:"type"`
	Description string            `json:"description,omitempty"`
	Enum        []string          `json:"enum,omitempty"`
	Items       *schema           `json:"items,omitempty"`
	Values      *schema           `json:"additionalProperties,omitempty"`
	Properties  map[string]schema `json:"properties,omitempty"`
	Required    []string          `json:"required,omitempty"`
}

func schemaOf(t reflect.Type) schema {
	switch t.Kind() {
	case reflect.Pointer:
		return schemaOf(t.Elem())
	case reflect.Bool:
		return schema{Type: "boolean"}
	case reflect.Int, reflect.Int64:
		return schema{Type: "integer"}
	case reflect.Float64:
		return schema{Type: "number"}
	case reflect.Slice:
		return schema{Type: "array", Items: new(schemaOf(t.Elem()))}
	case reflect.Map:
		return schema{Type: "object", Values: new(schemaOf(t.Elem()))}
	case reflect.Struct:
		return schema{Type: "object"}
	default:
		return schema{Type: "string"}
	}
}

func (s schema) String() string {
	switch {
	case s.Items != nil:
		return "array of " + s.Items.Type + "s"
	case s.Values != nil:
		return "object of " + s.Values.Type + "s"
	}
	return s.Type
}

func (s schema) remedy() string {
	switch s.Type {
	case "array":
		if s.Items.Type == "object" {
			return "write it as [{…}, {…}], without quotes around it"
		}
		return `write it as ["a", "b"]`
	case "object":
		return `write it as {"NAME": "value"}, with each value in quotes`
	case "boolean":
		return "write true or false, without quotes"
	case "integer":
		return "write a whole number of at most 15 digits, without quotes"
	case "number":
		return "write the number alone, without quotes"
	}
	return "write it as one text in quotes"
}

func (s spec) schema(fields map[string]reflect.StructField) json.RawMessage {
	encoded, _ := json.Marshal(objectOf(s.params, fields)) // strings and maps of them always encode
	return encoded
}

func objectOf(params []param, fields map[string]reflect.StructField) schema {
	object := schema{Type: "object", Properties: map[string]schema{}}
	for _, p := range params {
		property := schemaOf(fields[p.name].Type)
		property.Description, property.Enum = p.doc, p.enum
		if p.items != nil {
			property.Items = new(objectOf(p.items, fieldsOf(fields[p.name].Type.Elem())))
		}
		object.Properties[p.name] = property
		if p.required {
			object.Required = append(object.Required, p.name)
		}
	}
	return object
}

// decode fills input. Unlike encoding/json, it matches names case-sensitively. A null counts as left out, since
// models send one for an argument that they do not need.
func (s spec) decode(arguments json.RawMessage, fields map[string]reflect.StructField, input reflect.Value) error {
	var given map[string]json.RawMessage
	if len(arguments) > 0 && json.Unmarshal(arguments, &given) != nil {
		return errs.InvalidArgument.Errorf("the arguments of %s must be a JSON object", s.name)
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if _, known := fields[name]; !known {
			return s.unknown(name, given)
		}
	}
	for _, p := range s.params {
		raw := given[p.name]
		if raw == nil || isNull(raw) {
			if p.required {
				return errs.InvalidArgument.Errorf("%s needs the argument %q", s.name, p.name)
			}
			continue
		}
		if err := p.decode(raw, input.FieldByIndex(fields[p.name].Index)); err != nil {
			return err
		}
	}
	return nil
}

// unknown returns the error for an unknown argument. It prefers to suggest a required argument that is missing:
// "cmd" is spelled more like "cwd", but surely means "command".
func (s spec) unknown(name string, given map[string]json.RawMessage) error {
	var names, missing []string
	for _, p := range s.params {
		names = append(names, p.name)
		if p.required && given[p.name] == nil {
			missing = append(missing, p.name)
		}
	}
	name, hint := text.Shorten(name, maxQuoted), ""
	stem, _, _ := strings.Cut(name, "_") // as in old_string and timeout_ms
	if nearest := cmp.Or(text.Nearest(name, missing), text.Nearest(name, names), text.Nearest(stem+"_", names)); nearest != "" {
		hint = ` (did you mean "` + nearest + `"?)`
	}
	return errs.InvalidArgument.Errorf("%s has no argument %q%s; it takes %s", s.name, name, hint, strings.Join(names, ", "))
}

func (p param) decode(raw json.RawMessage, field reflect.Value) error {
	var items []json.RawMessage
	if p.items != nil && json.Unmarshal(raw, &items) == nil {
		field.Set(reflect.MakeSlice(field.Type(), len(items), len(items)))
		fields := fieldsOf(field.Type().Elem())
		for i, item := range items {
			if err := (spec{name: fmt.Sprintf("%s[%d]", p.name, i), params: p.items}).decode(item, fields, field.Index(i)); err != nil {
				return err
			}
		}
		return nil
	}
	if !decodeValue(raw, field) {
		want := schemaOf(field.Type())
		return errs.InvalidArgument.Errorf("the argument %q must be of type %s, and is %s; %s", p.name, want, kindOf(raw, want), want.remedy())
	}
	if p.enum != nil && (p.required || field.String() != "") && !slices.Contains(p.enum, field.String()) {
		return errs.InvalidArgument.Errorf("the argument %q must be one of %s, and is %q",
			p.name, strings.Join(p.enum, ", "), text.Shorten(field.String(), maxQuoted))
	}
	return nil
}

func decodeValue(raw json.RawMessage, field reflect.Value) bool {
	const maxExact = 1 << 53
	switch field.Kind() {
	case reflect.Int, reflect.Int64: // to JSON Schema, 5.0 is an integer
		var number float64
		if json.Unmarshal(raw, &number) != nil || number != math.Trunc(number) || math.Abs(number) > maxExact {
			return false
		}
		field.SetInt(int64(number))
		return true
	case reflect.Slice:
		var elements []json.RawMessage
		if json.Unmarshal(raw, &elements) != nil || slices.ContainsFunc(elements, isNull) {
			return false
		}
	case reflect.Map:
		var members map[string]json.RawMessage
		if json.Unmarshal(raw, &members) != nil || slices.ContainsFunc(slices.Collect(maps.Values(members)), isNull) {
			return false
		}
	}
	return json.Unmarshal(raw, field.Addr().Interface()) == nil
}

func isNull(raw json.RawMessage) bool { return bytes.Equal(raw, []byte("null")) }

// kindOf describes a value for an error. It quotes no text, since the arguments have not been masked.
func kindOf(raw json.RawMessage, want schema) string {
	var kind string
	switch raw[0] {
	case '"':
		kind = "a string"
	case '[':
		kind = "an array"
	case '{':
		kind = "an object"
	default:
		return text.Shorten(string(raw), maxQuoted)
	}
	if kind == "an "+want.Type {
		kind += " that holds something else"
	}
	return kind
}
