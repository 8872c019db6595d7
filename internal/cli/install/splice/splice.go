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
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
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

// A Value is a [String], [Bool], [Int], [Strings], [Object] or [Raw].
type Value interface{ value() }

type (
	// A String is a string.
	String string
	// A Bool is true or false.
	Bool bool
	// An Int is a whole number.
	Int int64
	// Strings is a list of strings.
	Strings []string
	// An Object is a table, in the order in which it is written.
	Object []Field
	// Raw is a value as it is written, such as one that [Document.Raw] gave.
	Raw string
)

func (String) value()  {}
func (Bool) value()    {}
func (Int) value()     {}
func (Strings) value() {}
func (Object) value()  {}
func (Raw) value()     {}

// A Field is one key of an [Object].
type Field struct {
	Key   string
	Value Value
}

// A syntax parses and edits the text of one format. It is only asked to edit a text that it has decoded.
type syntax interface {
	// decode returns a table.
	decode(src string) (node, error)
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
	mark   string // the byte order mark, if the file has one
	src    string
	tree   node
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
func (d *Document) Has(path Path) bool { return d.tree.at(path).kind != kindMissing }

// IsEmpty reports whether path holds a table or list with nothing in it.
func (d *Document) IsEmpty(path Path) bool {
	found := d.tree.at(path)
	return (found.kind == kindTable || found.kind == kindList) && len(found.keys)+len(found.items) == 0
}

// Words returns the string at path, or the strings of the list there.
func (d *Document) Words(path Path) (words []string) {
	found := d.tree.at(path)
	for _, item := range append([]node{found}, found.items...) {
		if item.kind == kindString {
			words = append(words, item.text)
		}
	}
	return words
}

// Raw returns the value at path as it is written, or "" if there is none.
func (d *Document) Raw(path Path) Raw { return d.syntax.raw(d.src, path) }

// Holds reports whether path has this value, however it is spelled. A table may have more keys.
func (d *Document) Holds(path Path, value Value) bool {
	found := d.tree.at(path)
	switch value := value.(type) {
	case String:
		return found.isString(string(value))
	case Bool:
		return found.kind == kindOther && found.text == fmt.Sprint(value)
	case Int:
		number, err := strconv.ParseFloat(found.text, 64) // JSON's numbers are decoded as floats
		return found.kind == kindOther && err == nil && number == float64(value)
	case Strings:
		return found.kind == kindList && slices.EqualFunc(found.items, value, node.isString)
	case Object:
		return found.kind == kindTable && !slices.ContainsFunc(value, func(f Field) bool { return !d.Holds(path.Key(f.Key), f.Value) })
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
	if !d.Has(parent) {
		return d.Set(parent, Object{{path[len(parent)], value}})
	}
	if d.tree.at(parent).kind != kindTable {
		return errs.InvalidArgument.Errorf("%s is not a table of settings", parent)
	}
	if object, ok := value.(Object); ok && d.Has(path) {
		return d.merge(path, object)
	}
	return d.accept(path, d.syntax.set(d.src, path, value), func(edited *Document) bool { return edited.Holds(path, value) })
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
	return d.accept(path, d.syntax.remove(d.src, path), func(edited *Document) bool { return !edited.Has(path) })
}

// AddItem appends a string to the list at path, unless it is in it. It makes a list that is missing.
func (d *Document) AddItem(path Path, item string) error {
	if !d.Has(path) {
		return d.Set(path, Strings{item})
	}
	if d.tree.at(path).kind != kindList {
		return errs.InvalidArgument.Errorf("%s is not a list", path)
	}
	if slices.Contains(d.Words(path), item) {
		return nil
	}
	want := append(d.Words(path), item)
	return d.accept(path, d.syntax.addItem(d.src, path, item), func(edited *Document) bool { return slices.Equal(edited.Words(path), want) })
}

// RemoveItem removes a string from the list at path, if it is in it.
func (d *Document) RemoveItem(path Path, item string) error {
	index := slices.IndexFunc(d.tree.at(path).items, func(found node) bool { return found.isString(item) })
	if index < 0 {
		return nil
	}
	want := len(d.Words(path)) - 1
	return d.accept(path, d.syntax.removeItem(d.src, path, index), func(edited *Document) bool { return len(edited.Words(path)) == want })
}

// accept makes src the text, if it passes the check of the edit at path and leaves every other value as it was.
func (d *Document) accept(path Path, src string, check func(*Document) bool) error {
	tree, err := d.syntax.decode(src)
	edited := Document{syntax: d.syntax, mark: d.mark, src: src, tree: tree}
	if err != nil || !check(&edited) || !maps.Equal(d.tree.leavesOutside(path), tree.leavesOutside(path)) {
		return errs.InvalidArgument.Errorf("%s is written in a way that cannot be edited without disturbing the rest", path)
	}
	*d = edited
	return nil
}
