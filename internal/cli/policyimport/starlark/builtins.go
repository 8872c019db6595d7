package starlark

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// TypeOf returns Starlark's name for a value's type.
func TypeOf(v Value) string {
	switch v := v.(type) {
	case nil:
		return "NoneType"
	case *List:
		if v.isTuple {
			return "tuple"
		}
		return "list"
	case *dict:
		return "dict"
	case *Function:
		return "function"
	default:
		return fmt.Sprintf("%T", v)
	}
}

func isTrue(v Value) bool {
	switch v := v.(type) {
	case *List:
		return len(v.Items) > 0
	case *dict:
		return len(v.keys) > 0
	default:
		return v != nil && v != false && v != 0 && v != ""
	}
}

// itemsOf returns a copy of what a loop over a value visits.
func (m *machine) itemsOf(v Value) ([]Value, error) {
	switch v := v.(type) {
	case *List:
		return slices.Clone(v.Items), m.spend(len(v.Items))
	case *dict:
		return slices.Clone(v.keys), m.spend(len(v.keys))
	default:
		return nil, fmt.Errorf("this %s is not a list", TypeOf(v))
	}
}

func (m *machine) extend(list *List, more Value) error {
	items, err := m.itemsOf(more)
	list.Items = append(list.Items, items...)
	return err
}

func function(call func(args []Value) (Value, error), parameters ...string) *Function {
	return &Function{Parameters: parameters, Call: call}
}

func (m *machine) builtins() map[string]Value {
	return map[string]Value{
		"None": nil, "True": true, "False": false,
		"print": function(func([]Value) (Value, error) { return false, nil }, "a?", "b?", "c?", "d?"),
		"str":   function(func(args []Value) (Value, error) { return spell(args[0]) }, "x"),
		"range": function(m.numbers, "start", "stop?"),
		"list": function(func(args []Value) (Value, error) {
			list := &List{}
			return list, m.extend(list, args[0])
		}, "x"),
		"len": function(func(args []Value) (Value, error) {
			items, err := m.itemsOf(args[0])
			return len(items), err
		}, "x"),
	}
}

func (m *machine) numbers(args []Value) (Value, error) {
	if args[1] == nil {
		args[0], args[1] = 0, args[0]
	}
	start, okStart := args[0].(int)
	stop, okStop := args[1].(int)
	if !okStart || !okStop {
		return nil, errors.New("range takes integers")
	}
	list, err := &List{}, m.spend(max(stop-start, 0))
	for i := start; err == nil && i < stop; i++ {
		list.Items = append(list.Items, i)
	}
	return list, err
}

func spell(v Value) (string, error) {
	switch v := v.(type) {
	case string:
		return v, nil
	case int:
		return strconv.Itoa(v), nil
	default:
		return "", unsupported("making a string of a %s", TypeOf(v))
	}
}

func (m *machine) method(receiver Value, name string) (Value, error) {
	var methods map[string]*Function
	switch r := receiver.(type) {
	case string:
		methods = m.stringMethods(r)
	case *List:
		if !r.isTuple {
			methods = map[string]*Function{
				"append": function(func(args []Value) (Value, error) { return nil, m.extend(r, &List{Items: args}) }, "x"),
				"extend": function(func(args []Value) (Value, error) { return nil, m.extend(r, args[0]) }, "x"),
			}
		}
	case *dict:
		copied := func(items []Value) (Value, error) { return &List{Items: slices.Clone(items)}, m.spend(len(items)) }
		methods = map[string]*Function{
			"keys":   function(func([]Value) (Value, error) { return copied(r.keys) }),
			"values": function(func([]Value) (Value, error) { return copied(r.values) }),
			"items": function(func([]Value) (Value, error) {
				var pairs []Value
				for i, key := range r.keys {
					pairs = append(pairs, &List{[]Value{key, r.values[i]}, true})
				}
				return copied(pairs)
			}),
		}
	}
	if methods[name] == nil {
		return nil, unsupported("%s.%s", TypeOf(receiver), name)
	}
	return methods[name], nil
}

func (m *machine) stringMethods(s string) map[string]*Function {
	test := func(has func(s, part string) bool) *Function {
		return function(func(args []Value) (Value, error) {
			part, err := spell(args[0])
			return has(s, part), err
		}, "x")
	}
	return map[string]*Function{
		"startswith": test(strings.HasPrefix),
		"endswith":   test(strings.HasSuffix),
		"split": function(func(args []Value) (Value, error) {
			words, list := strings.Fields(s), &List{}
			if separator, ok := args[0].(string); ok && separator != "" {
				words = strings.Split(s, separator)
			} else if args[0] != nil {
				return nil, errors.New("split takes a string that is not empty")
			}
			for _, word := range words {
				list.Items = append(list.Items, word)
			}
			return list, m.spend(len(s))
		}, "sep?"),
		"join": function(func(args []Value) (Value, error) {
			items, err := m.itemsOf(args[0])
			if err != nil || len(items) == 0 {
				return "", err
			}
			return m.fill(slices.Concat([]string{""}, slices.Repeat([]string{s}, len(items)-1), []string{""}), items)
		}, "x"),
		"format": function(func(args []Value) (Value, error) {
			pieces := strings.Split(s, "{}")
			if strings.ContainsAny(strings.Join(pieces, ""), "{}") || len(pieces)-1 > len(args) {
				return nil, unsupported("a format with more than a few plain {}")
			}
			return m.fill(pieces, args[:len(pieces)-1])
		}, "a?", "b?", "c?", "d?", "e?", "f?"),
	}
}

// interpolate is format % args.
func (m *machine) interpolate(format string, args Value) (Value, error) {
	pieces := strings.Split(strings.ReplaceAll(format, "%d", "%s"), "%s")
	if strings.Contains(strings.Join(pieces, ""), "%") {
		return nil, unsupported("a format with more than %%s and %%d")
	}
	if tuple, ok := args.(*List); ok && tuple.isTuple {
		return m.fill(pieces, tuple.Items)
	}
	return m.fill(pieces, []Value{args})
}

// fill puts a value between each two pieces.
func (m *machine) fill(pieces []string, values []Value) (Value, error) {
	if len(values) != len(pieces)-1 {
		return nil, fmt.Errorf("%d values do not fit a format with %d places", len(values), len(pieces)-1)
	}
	var out strings.Builder
	for i, piece := range pieces {
		if i > 0 {
			word, err := spell(values[i-1])
			if err != nil {
				return nil, err
			}
			piece = word + piece
		}
		if err := m.spend(len(piece)); err != nil {
			return nil, err
		}
		out.WriteString(piece)
	}
	return out.String(), nil
}
