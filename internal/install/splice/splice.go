// Package splice edits another program's settings file, in TOML or in JSON with comments.
//
// An edit touches only the bytes of the value concerned, and follows the file's indentation and line
// ends. After each one the file is parsed again, and the edit is refused unless every other value is
// as it was.
package splice

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/errs"
)

const byteOrderMark = "\ufeff"

// A Path names a value by the keys that lead to it.
type Path []string

// Key returns the path of a key below p.
func (p Path) Key(key string) Path { return append(slices.Clone(p), key) }

func (p Path) String() string { return strings.Join(p, ".") }

// Under reports whether p is prefix or lies below it.
func (p Path) Under(prefix Path) bool {
	return len(p) >= len(prefix) && slices.Equal(p[:len(prefix)], prefix)
}

// A Value is a [String], [Bool], [Strings], [Object] or [Raw].
type Value interface{ value() }

type (
	// A String is text.
	String string
	// A Bool is true or false.
	Bool bool
	// Strings is a list of texts.
	Strings []string
	// An Object is a table, in the order in which it is written.
	Object []Field
	// Raw is a value as [Document.Raw] gave it.
	Raw string
)

func (String) value()  {}
func (Bool) value()    {}
func (Strings) value() {}
func (Object) value()  {}
func (Raw) value()     {}

// A Field is one key of an [Object].
type Field struct {
	Key   string
	Value Value
}

// A syntax parses and edits the text of one format. Its edits get only texts that it has decoded.
type syntax interface {
	// decode gives tables as map[string]any and lists as []any, since their shape is another program's.
	decode(src string) (map[string]any, error)
	raw(src string, path Path) Raw
	// set needs the parent of path to be a table.
	set(src string, path Path, value Value) string
	remove(src string, path Path) string
	// addItem and removeItem need path to be a list.
	addItem(src string, path Path, item string) string
	removeItem(src string, path Path, index int) string
}

// A Document is a file's text, as edited so far. An edit that fails leaves it unchanged.
type Document struct {
	syntax syntax
	mark   string
	src    string
	tree   map[string]any
}

// ParseJSON reads JSON that may have comments and trailing commas, or may be empty.
func ParseJSON(src string) (*Document, error) { return parse(jsonSyntax{}, src) }

// ParseTOML reads TOML.
func ParseTOML(src string) (*Document, error) { return parse(tomlSyntax{}, src) }

func parse(s syntax, src string) (*Document, error) {
	body := strings.TrimPrefix(src, byteOrderMark)
	tree, err := s.decode(body)
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("%w", err)
	}
	return &Document{syntax: s, mark: src[:len(src)-len(body)], src: body, tree: tree}, nil
}

// String returns the text.
func (d *Document) String() string { return d.mark + d.src }

// Has reports whether there is a value at path.
func (d *Document) Has(path Path) bool {
	_, ok := lookup(d.tree, path)
	return ok
}

// IsEmpty reports whether path holds a table or list with nothing in it.
func (d *Document) IsEmpty(path Path) bool {
	found, _ := lookup(d.tree, path)
	table, isTable := found.(map[string]any)
	list, isList := found.([]any)
	return isTable && len(table) == 0 || isList && len(list) == 0
}

// Words returns the text at path, or the texts of the list there.
func (d *Document) Words(path Path) (words []string) {
	found, _ := lookup(d.tree, path)
	list, ok := found.([]any)
	if !ok {
		list = []any{found}
	}
	for _, item := range list {
		if word, ok := item.(string); ok {
			words = append(words, word)
		}
	}
	return words
}

// Raw returns the value at path as it is written, or "" if there is none.
func (d *Document) Raw(path Path) Raw { return d.syntax.raw(d.src, path) }

// Holds reports whether path has this value, however it is spelled. A table may have more keys.
func (d *Document) Holds(path Path, value Value) bool {
	found, _ := lookup(d.tree, path)
	switch value := value.(type) {
	case String:
		return found == string(value)
	case Bool:
		return found == bool(value)
	case Strings:
		list, ok := found.([]any)
		return ok && slices.EqualFunc(list, value, func(item any, word string) bool { return item == word })
	case Object:
		_, ok := found.(map[string]any)
		return ok && !slices.ContainsFunc(value, func(f Field) bool { return !d.Holds(path.Key(f.Key), f.Value) })
	default:
		return d.Raw(path) == value
	}
}

// Set makes path hold value, and makes the tables above it. An [Object] is merged into a table that
// is there already.
func (d *Document) Set(path Path, value Value) error {
	if d.Holds(path, value) {
		return nil
	}
	parent := path[:len(path)-1]
	above, ok := lookup(d.tree, parent)
	if !ok {
		return d.Set(parent, Object{{path[len(parent)], value}})
	}
	if _, ok := above.(map[string]any); !ok {
		return errs.InvalidArgument.Errorf("%s is not a table of settings", parent)
	}
	if object, ok := value.(Object); ok && d.Has(path) {
		return d.merge(path, object)
	}
	return d.adopt(path, d.syntax.set(d.src, path, value), func(edited *Document) bool { return edited.Holds(path, value) })
}

func (d *Document) merge(path Path, object Object) error {
	edited := *d
	for _, field := range object {
		if err := edited.Set(path.Key(field.Key), field.Value); err != nil {
			return err
		}
	}
	*d = edited
	return nil
}

// Remove removes the value at path, if there is one.
func (d *Document) Remove(path Path) error {
	if !d.Has(path) {
		return nil
	}
	return d.adopt(path, d.syntax.remove(d.src, path), func(edited *Document) bool { return !edited.Has(path) })
}

// AddItem appends a text to the list at path, unless it is in it. It makes a list that is missing.
func (d *Document) AddItem(path Path, item string) error {
	found, ok := lookup(d.tree, path)
	if !ok {
		return d.Set(path, Strings{item})
	}
	if _, ok := found.([]any); !ok {
		return errs.InvalidArgument.Errorf("%s is not a list", path)
	}
	if slices.Contains(d.Words(path), item) {
		return nil
	}
	want := append(d.Words(path), item)
	return d.adopt(path, d.syntax.addItem(d.src, path, item), func(edited *Document) bool { return slices.Equal(edited.Words(path), want) })
}

// RemoveItem removes a text from the list at path, if it is in it.
func (d *Document) RemoveItem(path Path, item string) error {
	found, _ := lookup(d.tree, path)
	list, _ := found.([]any)
	index := slices.Index(list, any(item))
	if index < 0 {
		return nil
	}
	want := len(d.Words(path)) - 1
	return d.adopt(path, d.syntax.removeItem(d.src, path, index), func(edited *Document) bool { return len(edited.Words(path)) == want })
}

// adopt takes src as the text if it has the effect that was meant at path, and no other.
func (d *Document) adopt(path Path, src string, meant func(*Document) bool) error {
	tree, err := d.syntax.decode(src)
	edited := Document{syntax: d.syntax, mark: d.mark, src: src, tree: tree}
	if err != nil || !meant(&edited) || !maps.Equal(leavesOutside(d.tree, path), leavesOutside(tree, path)) {
		return errs.InvalidArgument.Errorf("%s is written in a way that cannot be edited without disturbing the rest", path)
	}
	*d = edited
	return nil
}

func lookup(tree map[string]any, path Path) (found any, ok bool) {
	found = tree
	for _, key := range path {
		table, _ := found.(map[string]any)
		if found, ok = table[key]; !ok {
			return nil, false
		}
	}
	return found, true
}

// leavesOutside spells each value of a tree that is no table, and does not lie under skip.
func leavesOutside(tree map[string]any, skip Path) map[string]string {
	leaves := map[string]string{}
	var visit func(Path, any)
	visit = func(path Path, value any) {
		table, isTable := value.(map[string]any)
		switch {
		case path.Under(skip):
		case isTable:
			for key, child := range table {
				visit(path.Key(key), child)
			}
		default:
			leaves[fmt.Sprintf("%q", []string(path))] = fmt.Sprint(value)
		}
	}
	visit(nil, tree)
	return leaves
}
