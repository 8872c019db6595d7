package splice

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

type tomlSyntax struct{}

func (tomlSyntax) decode(src string) (node, error) {
	var tree any
	err := toml.Unmarshal([]byte(src), &tree)
	if located, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := located.Position()
		err = fmt.Errorf("line %d: %w", line, err)
	}
	return node{kind: kindTable, keys: nodeOf(tree).keys}, err
}

func (tomlSyntax) raw(src string, path Path) Raw {
	pair, _ := findTOML(src, path)
	return Raw(src[pair.value.start:pair.value.end])
}

func (tomlSyntax) set(src string, path Path, value Value) string {
	if pair, ok := findTOML(src, path); ok {
		return pair.value.replace(src, formatTOML(value))
	}
	var parent *tomlTable // the innermost table above path that is written out
	for _, table := range tomlTables(src) {
		if path.Under(table.path) && (parent == nil || len(table.path) > len(parent.path)) {
			parent = table
		}
	}
	depth := len(parent.path)
	if depth == len(path) {
		return src // a section cannot become a plain value, and the caller's check refuses the edit
	}
	line := formatKey(path[depth:]) + " = " + formatTOML(value)
	// TOML forbids a section for a table that dotted keys have begun.
	dotted := slices.ContainsFunc(parent.pairs, func(pair tomlPair) bool { return pair.path.Under(path[:depth+1]) })
	object, isObject := value.(Object)
	switch {
	case parent.inline != nil:
		return parent.inline.add(src, line, defaultStep)
	case dotted || !isObject && depth == len(path)-1:
		return parent.addLine(src, line)
	case isObject:
		return addSection(src, path, object)
	}
	return addSection(src, path[:len(path)-1], Object{{path[len(path)-1], value}})
}

// addLine writes a line after the table's last one.
func (t *tomlTable) addLine(src, line string) string {
	last := t.header
	if len(t.pairs) > 0 {
		last = t.pairs[len(t.pairs)-1].span
	} else if len(t.path) == 0 {
		return line + lineEnding(src) + src
	}
	return insert(src, endOfLine(src, last.end), lineEnding(src)+indentAt(src, last.start)+line)
}

// addSection appends a section, after an empty line.
func addSection(src string, path Path, object Object) string {
	for len(object) == 1 { // [a.b], not [a] with b = {...}
		inner, ok := object[0].Value.(Object)
		if !ok {
			break
		}
		path, object = path.Key(object[0].Key), inner
	}
	newline := lineEnding(src)
	section := "[" + formatKey(path) + "]"
	for _, field := range object {
		section += newline + formatKey(Path{field.Key}) + " = " + formatTOML(field.Value)
	}
	if src == "" {
		return section + newline
	}
	return insert(src, endBefore(src, len(src)), newline+newline+section)
}

func (tomlSyntax) remove(src string, path Path) string {
	for before := ""; src != before; {
		before, src = src, removeLast(src, path)
	}
	return src
}

// removeLast removes the last key or header under path, so that a section is empty before it goes.
func removeLast(src string, path Path) string {
	for _, table := range slices.Backward(tomlTables(src)) {
		for i, pair := range slices.Backward(table.pairs) {
			switch {
			case !pair.path.Under(path):
			case table.inline != nil:
				return table.inline.remove(src, i)
			default:
				return removeLines(src, startOfLine(src, pair.start), endOfLine(src, pair.end))
			}
		}
		if table.inline == nil && table.path.Under(path) {
			start := table.header.start
			if above := endBefore(src, start); above == startOfLine(src, above) {
				start = above // together with the empty line above it
			}
			return removeLines(src, start, table.header.end)
		}
	}
	return src
}

// removeLines removes whole lines with one line end: the one before them, where there is one.
func removeLines(src string, start, end int) string {
	if start > 0 {
		return span{endBefore(src, start), end}.replace(src, "")
	}
	return strings.TrimPrefix(strings.TrimPrefix(src[end:], "\r"), "\n")
}

// endBefore returns at, moved back over one line end.
func endBefore(src string, at int) int {
	return len(strings.TrimSuffix(strings.TrimSuffix(src[:at], "\n"), "\r"))
}

func (tomlSyntax) addItem(src string, path Path, item string) string {
	pair, ok := findTOML(src, path)
	if !ok || !pair.isStrings(src) {
		return src
	}
	return pair.list.add(src, quote(item), defaultStep)
}

func (tomlSyntax) removeItem(src string, path Path, index int) string {
	pair, ok := findTOML(src, path)
	if !ok || !pair.isStrings(src) {
		return src
	}
	return pair.list.remove(src, index)
}

// isStrings reports whether a list holds only strings. The parser does not say where other items end.
func (p tomlPair) isStrings(src string) bool {
	return !slices.ContainsFunc(p.list.items, func(i item) bool {
		return i.start < p.value.start || !strings.ContainsAny(src[i.start:i.start+1], `"'`)
	})
}

func formatKey(path Path) string {
	const bare = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"
	parts := slices.Clone(path)
	for i, part := range parts {
		if part == "" || strings.Trim(part, bare) != "" {
			parts[i] = quote(part)
		}
	}
	return parts.String()
}

func formatTOML(value Value) string {
	object, ok := value.(Object)
	if !ok {
		return formatValue(value)
	}
	pairs := make([]string, len(object))
	for i, field := range object {
		pairs[i] = formatKey(Path{field.Key}) + " = " + formatTOML(field.Value)
	}
	return "{ " + strings.Join(pairs, ", ") + " }"
}
