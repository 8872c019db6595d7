package splice

import (
	"cmp"
	"strings"
)

const defaultStep = "  "

type jsonSyntax struct{}

func (jsonSyntax) decode(src string) (datum, error) {
	root, err := parseJSON(src)
	if root == nil {
		return datum{kind: kindTable}, err
	}
	return root.value, nil
}

func (jsonSyntax) raw(src string, path Path) Raw {
	if n := findJSON(src, path); n != nil {
		return Raw(src[n.start:n.end])
	}
	return ""
}

func (jsonSyntax) set(src string, path Path, value Value) string {
	newline := lineEnding(src)
	if findJSON(src, nil) == nil {
		if src != "" && !strings.HasSuffix(src, "\n") {
			src += newline
		}
		src += "{}" + newline
	}
	step, key := jsonStep(src), path[len(path)-1]
	parent := findJSON(src, path[:len(path)-1])
	if i := parent.indexOf(key); i >= 0 {
		return parent.children[i].replace(src, spellJSON(value, "", ""))
	}
	if len(parent.items) == 0 && !parent.multiline(src) && (len(path) == 1 || findJSON(src, nil).multiline(src)) {
		src = insert(src, parent.end-1, newline+indentAt(src, parent.start))
		parent = findJSON(src, path[:len(path)-1])
	}
	margin := ""
	if parent.multiline(src) {
		margin = newline + parent.itemIndent(src, step)
	}
	return parent.add(src, quote(key)+": "+spellJSON(value, margin, step), step)
}

func (jsonSyntax) remove(src string, path Path) string {
	// An earlier key of the same name would count once the later one is gone.
	for findJSON(src, path) != nil {
		parent := findJSON(src, path[:len(path)-1])
		src = parent.remove(src, parent.indexOf(path[len(path)-1]))
	}
	return src
}

func (jsonSyntax) addItem(src string, path Path, item string) string {
	return findJSON(src, path).add(src, quote(item), jsonStep(src))
}

func (jsonSyntax) removeItem(src string, path Path, index int) string {
	return findJSON(src, path).remove(src, index)
}

// jsonStep returns one level of the file's indentation.
func jsonStep(src string) string {
	return cmp.Or(findJSON(src, nil).itemIndent(src, ""), defaultStep)
}

// spellJSON writes a value. margin starts a new line at its depth, or is empty to stay on one.
func spellJSON(value Value, margin, step string) string {
	object, ok := value.(Object)
	if !ok {
		return spell(value)
	}
	if len(object) == 0 {
		return "{}"
	}
	inner := ""
	if margin != "" {
		inner = margin + step
	}
	members := make([]string, len(object))
	for i, field := range object {
		members[i] = quote(field.Key) + ": " + spellJSON(field.Value, inner, step)
	}
	return "{" + inner + strings.Join(members, ","+cmp.Or(inner, " ")) + margin + "}"
}
