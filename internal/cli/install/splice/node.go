package splice

import (
	"fmt"
	"reflect"
)

type kind int

const (
	kindMissing kind = iota
	kindTable
	kindList
	kindString
	kindOther // a number, boolean, time or null
)

// A node is a decoded value of either format. The zero value stands for a missing one.
type node struct {
	kind  kind
	keys  map[string]node
	items []node
	text  string // of a value that is neither table nor list
}

// nodeOf converts what a JSON or TOML decoder has stored in an any.
func nodeOf(decoded any) node {
	switch value := reflect.ValueOf(decoded); value.Kind() {
	case reflect.Map:
		table := node{kind: kindTable, keys: map[string]node{}}
		for key, child := range value.Seq2() {
			table.keys[key.String()] = nodeOf(child.Interface())
		}
		return table
	case reflect.Slice:
		list := node{kind: kindList}
		for _, child := range value.Seq2() {
			list.items = append(list.items, nodeOf(child.Interface()))
		}
		return list
	case reflect.String:
		return node{kind: kindString, text: value.String()}
	default:
		return node{kind: kindOther, text: fmt.Sprint(decoded)}
	}
}

func (d node) at(path Path) node {
	for _, key := range path {
		d = d.keys[key]
	}
	return d
}

func (d node) isString(text string) bool { return d.kind == kindString && d.text == text }

// leavesOutside returns the text of each value by its path, apart from tables and what lies under skip.
func (d node) leavesOutside(skip Path) map[string]string {
	leaves := map[string]string{}
	var visit func(Path, node)
	visit = func(path Path, value node) {
		switch {
		case path.Under(skip):
		case value.kind == kindTable:
			for key, child := range value.keys {
				visit(path.Key(key), child)
			}
		default:
			leaves[fmt.Sprintf("%q", []string(path))] = fmt.Sprint(value)
		}
	}
	visit(nil, d)
	return leaves
}
