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

// layOutTOML finds where everything is written in a text that is known to parse. The top comes first.
func layOutTOML(src string) []*tomlTable {
	current := &tomlTable{}
	tables := []*tomlTable{current}
	var parser unstable.Parser
	for parser.Reset([]byte(src)); parser.NextExpression(); {
		node := parser.Expression()
		if node.Kind == unstable.KeyValue {
			tables = append(tables, current.addPair(src, node)...)
			continue
		}
		path, end := keyOf(node)
		current = &tomlTable{path: path, header: span{startOfLine(src, end), endOfLine(src, end)}}
		tables = append(tables, current)
	}
	return tables
}

// addPair records a key with its value, and returns the inline tables in that.
func (t *tomlTable) addPair(src string, node *unstable.Node) (inner []*tomlTable) {
	key, keyEnd := keyOf(node)
	pair := tomlPair{span: spanOf(node), path: slices.Concat(t.path, key)}
	pair.value = span{skip(src, keyEnd, blanks+"="), pair.end}
	contents := brackets{span: pair.value}
	if node.Value().Kind == unstable.InlineTable {
		inner = []*tomlTable{{path: pair.path, inline: &contents}}
	}
	for children := node.Value().Children(); children.Next(); {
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

func spanOf(node *unstable.Node) span {
	return span{int(node.Raw.Offset), int(node.Raw.Offset + node.Raw.Length)}
}

// keyOf returns a node's dotted key, and where it ends.
func keyOf(node *unstable.Node) (path Path, end int) {
	for parts := node.Key(); parts.Next(); {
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
	for _, table := range layOutTOML(src) {
		for _, pair := range table.pairs {
			if slices.Equal(pair.path, path) {
				return pair, true
			}
		}
	}
	return tomlPair{}, false
}
