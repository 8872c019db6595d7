package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/support/errs"
)

const (
	// maxFileBytes bounds a file, both as it is saved and after its aliases are expanded.
	maxFileBytes = int64(MiB)
	// maxDepth is far more than any key needs. It also ends an alias that contains itself.
	maxDepth = 32
)

// A document is a parsed file. It is known to be small enough to walk with its aliases expanded.
type document struct {
	path   string
	lines  []string   // without their ends
	root   *yaml.Node // nil if the file sets nothing
	isJSON bool
}

func parseDocument(path string, raw []byte) (*document, error) {
	source := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(decodeText(raw))
	doc := &document{path: path, lines: strings.Split(source, "\n"), isJSON: json.Valid([]byte(source))}
	err := doc.checkCharacters()
	switch {
	case err != nil:
	case doc.isJSON: // YAML parsers refuse some JSON, such as an escaped surrogate pair
		doc.root, err = parseJSON(source)
	default:
		err = doc.parseYAML()
	}
	if err != nil {
		return nil, err
	}
	if budget := maxFileBytes; doc.root != nil && !fits(doc.root, &budget, maxDepth) {
		return nil, errs.LimitExceeded.Errorf("%s is past the limit of %s and %d levels once its aliases are expanded; make it smaller",
			path, Size(maxFileBytes), maxDepth)
	}
	return doc, nil
}

func (d *document) errorAt(line int, format string, args ...any) error {
	return origin{file: d.path, line: line}.errorf(format, args...)
}

func (d *document) checkCharacters() error {
	for i, line := range d.lines {
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return d.errorAt(i+1, "the text is neither UTF-8 nor UTF-16 with a byte-order mark; save the file as UTF-8")
		}
		// YAML takes the two separators for line ends, so they could hide a key inside what looks like a comment.
		for _, r := range line {
			if !d.isJSON && ((unicode.IsControl(r) && r != '\t') || r == '\u2028' || r == '\u2029') {
				return d.errorAt(i+1, "there is a control character, %U; remove it", r)
			}
		}
	}
	return nil
}

func (d *document) parseYAML() error {
	// The parser refuses a tab before a comment or on a blank line, where it can mean nothing.
	lines := slices.Clone(d.lines)
	for i, line := range lines {
		if strings.HasPrefix(line, "\t") && isBlankOrComment(line) {
			lines[i] = strings.TrimSpace(line)
		}
	}
	decoder := yaml.NewDecoder(strings.NewReader(strings.Join(lines, "\n")))
	for {
		var node yaml.Node
		switch err := decoder.Decode(&node); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return d.syntaxError(err)
		case len(node.Content) == 0 || isNull(node.Content[0]):
		case d.root != nil:
			return d.errorAt(node.Line, "a second document starts here; remove the --- and join the two")
		default:
			d.root = node.Content[0]
		}
	}
}

// syntaxError gives the parser's error the file's name, and a remedy.
func (d *document) syntaxError(err error) error {
	message, line := strings.TrimPrefix(err.Error(), "yaml: "), 1
	if strings.Contains(message, "max depth") {
		return errs.LimitExceeded.Errorf("%s is nested past the limit of %d levels; make it flatter", d.path, maxDepth)
	}
	// The parser gives the line only in the text of its error. For an unknown alias it gives none, and for a
	// tab it gives the line of the value before.
	if rest, ok := strings.CutPrefix(message, "line "); ok {
		number, after, _ := strings.Cut(rest, ": ")
		line, _ = strconv.Atoi(number)
		message = after
	} else if rest, ok := strings.CutPrefix(message, "unknown anchor '"); ok {
		name, _, _ := strings.Cut(rest, "'")
		line = 1 + slices.IndexFunc(d.lines, func(s string) bool { return strings.Contains(s, "*"+name) })
	}
	if strings.Contains(message, "tab character") {
		for line < len(d.lines) && !strings.Contains(d.lines[line-1], "\t") {
			line++
		}
	}
	return d.errorAt(line, "%s; check the quotes, brackets and indentation (spaces, not tabs) from this line on, "+
		"and put a value in quotes if it starts with * or holds \": \"", message)
}

func isBlankOrComment(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line[0] == '#'
}

// fits reports whether a tree, with its aliases expanded, is within a budget of bytes and a depth. It stops as soon
// as either is exceeded.
func fits(node *yaml.Node, budget *int64, depth int) bool {
	node = target(node)
	*budget -= int64(len(node.Value)) + 1
	if *budget < 0 || depth < 0 {
		return false
	}
	for _, child := range node.Content {
		if !fits(child, budget, depth-1) {
			return false
		}
	}
	return true
}

// target follows an alias.
func target(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }

// An entry is a key of a map, with its value.
type entry struct{ key, value *yaml.Node }

// entries returns a map's own entries, then those that << merges in and that it does not have itself.
func (d *document) entries(node *yaml.Node) ([]entry, error) {
	var own []entry
	var merged []*yaml.Node
	seen := map[string]int{}
	for i := 0; i+1 < len(node.Content); i += 2 {
		key, value := target(node.Content[i]), target(node.Content[i+1])
		if key.Kind != yaml.ScalarNode {
			return nil, d.errorAt(key.Line, "a key must be plain text; put a value that starts with { or [ in quotes")
		}
		if first, repeated := seen[key.Value]; repeated {
			return nil, d.errorAt(key.Line, "the key %q is repeated (a duplicate of line %d); keep one, or join the two", key.Value, first)
		}
		seen[key.Value] = key.Line
		if key.Tag == "!!merge" {
			merged = items(value)
		} else {
			own = append(own, entry{key, value})
		}
	}
	for _, other := range merged {
		other = target(other)
		if other.Kind != yaml.MappingNode {
			return nil, d.errorAt(other.Line, "<< merges only maps")
		}
		more, err := d.entries(other)
		if err != nil {
			return nil, err
		}
		for _, e := range more {
			if _, has := seen[e.key.Value]; !has {
				seen[e.key.Value] = e.key.Line
				own = append(own, e)
			}
		}
	}
	return own, nil
}

// items returns a list's items. Anything else stands for a list of one.
func items(node *yaml.Node) []*yaml.Node {
	if node.Kind == yaml.SequenceNode {
		return node.Content
	}
	return []*yaml.Node{node}
}

// An origin is the place where a value was set. The zero value is the default.
type origin struct {
	file      string
	line      int
	untrusted bool
}

func (o origin) String() string {
	if o.line == 0 {
		return o.file
	}
	return fmt.Sprintf("%s:%d", o.file, o.line)
}

func (o origin) errorf(format string, args ...any) error {
	return errs.InvalidArgument.Errorf("%s: %w", o, fmt.Errorf(format, args...))
}

// origins maps keys, such as pools[0].name, to where they were set.
type origins map[string]origin

// near returns the origin of a key. If the key was not set, it returns that of the nearest enclosing key that was.
func (o origins) near(key string) origin {
	for {
		end := strings.LastIndexAny(key, ".[")
		if at, ok := o[key]; ok || end < 0 {
			return at
		}
		key = key[:end]
	}
}

func itemKey(list string, i int) string { return list + "[" + strconv.Itoa(i) + "]" }

func childKey(parent, name string) string {
	if parent == "" {
		return name
	}
	return parent + "." + name
}

// parseJSON reads valid JSON into the tree that YAML gives, with line numbers.
func parseJSON(source string) (*yaml.Node, error) {
	decoder := json.NewDecoder(strings.NewReader(source))
	decoder.UseNumber()
	top := &yaml.Node{}
	open := []*yaml.Node{top}
	for line, offset := 1, int64(0); len(open) > 1 || len(top.Content) == 0; {
		token, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		line += strings.Count(source[offset:decoder.InputOffset()], "\n")
		offset = decoder.InputOffset()
		if token == json.Delim('}') || token == json.Delim(']') {
			open = open[:len(open)-1]
			continue
		}
		node, parent := jsonNode(token), open[len(open)-1]
		node.Line = line
		parent.Content = append(parent.Content, node)
		if node.Kind != yaml.ScalarNode {
			open = append(open, node)
		}
	}
	if isNull(top.Content[0]) {
		return nil, nil
	}
	return top.Content[0], nil
}

func jsonNode(token json.Token) *yaml.Node {
	switch token {
	case json.Delim('{'):
		return &yaml.Node{Kind: yaml.MappingNode}
	case json.Delim('['):
		return &yaml.Node{Kind: yaml.SequenceNode}
	case nil:
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null", Value: "null"}
	}
	if s, ok := token.(string); ok {
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: s, Style: yaml.DoubleQuotedStyle}
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(token)}
}

// formatJSON writes a tree that has no alias as JSON on one line, with the keys in their order.
func formatJSON(node *yaml.Node) string {
	var parts []string
	switch {
	case node.Kind == yaml.MappingNode:
		for i := 0; i < len(node.Content); i += 2 {
			parts = append(parts, formatJSON(node.Content[i])+": "+formatJSON(node.Content[i+1]))
		}
		return "{" + strings.Join(parts, ", ") + "}"
	case node.Kind == yaml.SequenceNode:
		for _, item := range node.Content {
			parts = append(parts, formatJSON(item))
		}
		return "[" + strings.Join(parts, ", ") + "]"
	case node.Tag != "!!str":
		return node.Value
	}
	var quoted strings.Builder
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(node.Value) // a string always encodes
	return strings.TrimSpace(quoted.String())
}

func indentJSON(node *yaml.Node, indent string) string {
	var out bytes.Buffer
	_ = json.Indent(&out, []byte(formatJSON(node)), "", indent) // formatJSON's output is valid
	return out.String() + "\n"
}

func stringNode(s string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: s}
}

// bareNode is a number or a boolean.
func bareNode(value any) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(value)}
}

func listNode(content ...*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.SequenceNode, Content: content}
}

func mapNode() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

// put adds an entry to a map, and returns the map.
func put(node *yaml.Node, key string, value *yaml.Node) *yaml.Node {
	node.Content = append(node.Content, stringNode(key), value)
	return node
}
