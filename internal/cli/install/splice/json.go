package splice

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/scanner"
	"unicode/utf8"

	"github.com/tailscale/hujson"
)

const (
	defaultStep = "  "

	// maxDepth is far beyond any settings file. hujson has no limit of its own, and would overflow the stack.
	maxDepth = 200
)

// jsonSyntax takes the places of values from hujson, and edits the text itself. hujson's Patch and Format
// would not follow the file's indentation and line ends.
type jsonSyntax struct{}

func (jsonSyntax) decode(src string) (node, error) {
	empty, err := checkJSONShape(src)
	if err != nil {
		return node{}, err
	}
	if empty {
		src += "\n{}"
	}
	root, err := parseJSON(src)
	if err != nil {
		// hujson quotes a bad literal in full, and it may be another server's secret.
		message, _, badLiteral := strings.Cut(strings.TrimPrefix(err.Error(), "hujson: "), "invalid literal")
		if badLiteral {
			message += "expected a JSON value"
		}
		return node{}, errors.New(message)
	}
	root.Standardize()
	var tree any
	err = json.Unmarshal(root.Pack(), &tree)
	return nodeOf(tree), err
}

// checkJSONShape reports whether src holds only comments and space. Otherwise src must start an object,
// and stay within maxDepth.
func checkJSONShape(src string) (empty bool, err error) {
	var tokens scanner.Scanner
	tokens.Init(strings.NewReader(src))
	tokens.Mode = scanner.ScanStrings | scanner.ScanComments | scanner.SkipComments
	tokens.Error = func(*scanner.Scanner, string) {} // hujson reports bad syntax
	first := tokens.Scan()
	if first == scanner.EOF {
		return true, nil
	}
	if first != '{' {
		return false, fmt.Errorf("line %d: expected one JSON object and nothing else", tokens.Line)
	}
	for depth := 0; depth <= maxDepth; {
		switch tokens.Scan() {
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		case scanner.EOF:
			return false, nil
		}
	}
	return false, fmt.Errorf("line %d: expected less nesting", tokens.Line)
}

// parseJSON also accepts two things that the clients do and hujson does not: a comment that is not UTF-8,
// and a last comment with no line end. The offsets in the result hold for src.
func parseJSON(src string) (hujson.Value, error) {
	text := []byte(src)
	for i, r := range src {
		if r == utf8.RuneError && !strings.HasPrefix(src[i:], string(r)) {
			text[i] = '?'
		}
	}
	if strings.Contains(src[startOfLine(src, len(src)):], "//") {
		text = append(text, '\n')
	}
	return hujson.Parse(text)
}

// findJSON returns the value at path in a text that has been decoded, or nil.
func findJSON(src string, path Path) *hujson.Value {
	root, err := parseJSON(src)
	if err != nil {
		return nil // it holds only comments and space
	}
	found := &root
	for _, key := range path {
		if _, found = memberOf(found, key); found == nil {
			break
		}
	}
	return found
}

// memberOf returns the index and value of a key, or nil. Of two equal keys the later counts, as it does for the clients.
func memberOf(parent *hujson.Value, key string) (int, *hujson.Value) {
	if object, ok := parent.Value.(*hujson.Object); ok {
		for i, member := range slices.Backward(object.Members) {
			if member.Name.Value.(hujson.Literal).String() == key {
				return i, &member.Value
			}
		}
	}
	return 0, nil
}

// jsonBrackets returns where the object or array at path and its items are written.
func jsonBrackets(src string, path Path) brackets {
	found := findJSON(src, path)
	b := brackets{span: span{found.StartOffset, found.EndOffset}}
	add := func(start int, value hujson.Value) {
		comma := value.EndOffset + len(value.AfterExtra)
		if src[comma] != ',' {
			comma = noComma
		}
		b.items = append(b.items, item{span{start, value.EndOffset}, comma})
	}
	switch container := found.Value.(type) {
	case *hujson.Object:
		for _, member := range container.Members {
			add(member.Name.StartOffset, member.Value)
		}
	case *hujson.Array:
		for _, element := range container.Elements {
			add(element.StartOffset, element)
		}
	}
	return b
}

func (jsonSyntax) raw(src string, path Path) Raw {
	if found := findJSON(src, path); found != nil {
		return Raw(src[found.StartOffset:found.EndOffset])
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
	if old := findJSON(src, path); old != nil {
		return span{old.StartOffset, old.EndOffset}.replace(src, formatJSON(value, "", ""))
	}
	step, key := jsonStep(src), path[len(path)-1]
	parent := jsonBrackets(src, path[:len(path)-1])
	// An empty object is spread over lines, unless it stands in a file that is all on one line.
	if len(parent.items) == 0 && !parent.multiline(src) && (len(path) == 1 || jsonBrackets(src, nil).multiline(src)) {
		src = insert(src, parent.end-1, newline+indentAt(src, parent.start))
		parent = jsonBrackets(src, path[:len(path)-1])
	}
	margin := ""
	if parent.multiline(src) {
		margin = newline + parent.itemIndent(src, step)
	}
	return parent.add(src, quote(key)+": "+formatJSON(value, margin, step), step)
}

func (jsonSyntax) remove(src string, path Path) string {
	parent, key := path[:len(path)-1], path[len(path)-1]
	// An earlier key of the same name would count once the later one is gone.
	for findJSON(src, path) != nil {
		index, _ := memberOf(findJSON(src, parent), key)
		src = jsonBrackets(src, parent).remove(src, index)
	}
	return src
}

func (jsonSyntax) addItem(src string, path Path, item string) string {
	return jsonBrackets(src, path).add(src, quote(item), jsonStep(src))
}

func (jsonSyntax) removeItem(src string, path Path, index int) string {
	return jsonBrackets(src, path).remove(src, index)
}

// jsonStep returns one level of the file's indentation.
func jsonStep(src string) string {
	return cmp.Or(jsonBrackets(src, nil).itemIndent(src, ""), defaultStep)
}

// formatJSON writes a value. margin is a line end with the value's indentation, or "" to keep it on one line.
func formatJSON(value Value, margin, step string) string {
	object, ok := value.(Object)
	if !ok {
		return formatValue(value)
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
		members[i] = quote(field.Key) + ": " + formatJSON(field.Value, inner, step)
	}
	return "{" + inner + strings.Join(members, ","+cmp.Or(inner, " ")) + margin + "}"
}
