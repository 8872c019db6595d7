package splice

import (
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// A tomlTable is a place where keys are written: the top of the file, a section, or an inline table.
type tomlTable struct {
	path   Path
	header span      // a section's whole line
	inline *brackets // or nil
	pairs  []tomlPair
}

// A tomlPair is a key with its value.
type tomlPair struct {
	span
	path  Path // from the top of the file
	value span
	list  brackets // the value, if it is a list of strings
}

// tomlTables finds where everything is written in a text that is known to parse. The top comes first.
func tomlTables(src string) []*tomlTable {
	current := &tomlTable{}
	tables := []*tomlTable{current}
	var parser unstable.Parser
	for parser.Reset([]byte(src)); parser.NextExpression(); {
		expr := parser.Expression()
		if expr.Kind == unstable.KeyValue {
			tables = append(tables, current.addPair(src, expr)...)
			continue
		}
		path, end := keyOf(expr)
		current = &tomlTable{path: path, header: span{startOfLine(src, end), endOfLine(src, end)}}
		tables = append(tables, current)
	}
	return tables
}

// addPair records a key with its value, and returns the inline tables in that.
func (t *tomlTable) addPair(src string, expr *unstable.Node) (inner []*tomlTable) {
	key, keyEnd := keyOf(expr)
	pair := tomlPair{span: spanOf(expr), path: slices.Concat(t.path, key)}
	pair.value = span{skip(src, keyEnd, blanks+"="), pair.end}
	contents := brackets{span: pair.value}
	if expr.Value().Kind == unstable.InlineTable {
		inner = []*tomlTable{{path: pair.path, inline: &contents}}
	}
	for children := expr.Value().Children(); children.Next(); {
		child := children.Node()
		if child.Kind == unstable.KeyValue {
			inner = append(inner, inner[0].addPair(src, child)...)
		}
		contents.items = append(contents.items, item{spanOf(child), commaAfter(src, spanOf(child).end)})
	}
	pair.list = contents
	t.pairs = append(t.pairs, pair)
	return inner
}

func spanOf(expr *unstable.Node) span {
	return span{int(expr.Raw.Offset), int(expr.Raw.Offset + expr.Raw.Length)}
}

// keyOf returns an expression's dotted key, and where it ends.
func keyOf(expr *unstable.Node) (path Path, end int) {
	for parts := expr.Key(); parts.Next(); {
		path, end = append(path, string(parts.Node().Data)), spanOf(parts.Node()).end
	}
	return path, end
}

func commaAfter(src string, at int) int {
	for at = skip(src, at, spaces); strings.HasPrefix(src[at:], "#"); {
		at = skip(src, endOfLine(src, at), spaces)
	}
	if strings.HasPrefix(src[at:], ",") {
		return at
	}
	return noComma
}

func findTOML(src string, path Path) (tomlPair, bool) {
	for _, table := range tomlTables(src) {
		for _, pair := range table.pairs {
			if slices.Equal(pair.path, path) {
				return pair, true
			}
		}
	}
	return tomlPair{}, false
}
