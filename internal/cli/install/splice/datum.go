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
	kindText
	kindOther // a number, boolean, time or null
)

// A datum is what a file means at one place, whatever its syntax. The zero value is a missing one.
type datum struct {
	kind  kind
	keys  map[string]datum
	items []datum
	text  string // of a value that is neither table nor list
}

// datumOf takes what a JSON or TOML decoder gave for a value of unknown shape.
func datumOf(decoded any) datum {
	switch value := reflect.ValueOf(decoded); value.Kind() {
	case reflect.Map:
		table := datum{kind: kindTable, keys: map[string]datum{}}
		for key, child := range value.Seq2() {
			table.keys[key.String()] = datumOf(child.Interface())
		}
		return table
	case reflect.Slice:
		list := datum{kind: kindList}
		for _, child := range value.Seq2() {
			list.items = append(list.items, datumOf(child.Interface()))
		}
		return list
	case reflect.String:
		return datum{kind: kindText, text: value.String()}
	default:
		return datum{kind: kindOther, text: fmt.Sprint(decoded)}
	}
}

func (d datum) at(path Path) datum {
	for _, key := range path {
		d = d.keys[key]
	}
	return d
}

func (d datum) isText(text string) bool { return d.kind == kindText && d.text == text }

// leavesOutside spells each value that is no table, and does not lie under skip.
func (d datum) leavesOutside(skip Path) map[string]string {
	leaves := map[string]string{}
	var visit func(Path, datum)
	visit = func(path Path, value datum) {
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
