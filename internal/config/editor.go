package config

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/support/errs"
)

// An editor changes a document by inserting and deleting whole lines, so that every other line stays as its author
// typed it. Only an entry in flow style, or a JSON file, is rewritten. As a check, each change is also made to the
// syntax tree, and is refused unless the new lines parse to that tree.
type editor struct{ doc *document }

// add appends to the list at path those of the items that are not there.
func (e *editor) add(path []string, added ...*yaml.Node) error {
	return e.change(path, func(old *yaml.Node) *yaml.Node {
		if old == nil {
			return listNode(added...)
		}
		missing := slices.DeleteFunc(slices.Clone(added), func(item *yaml.Node) bool {
			return slices.ContainsFunc(items(old), func(other *yaml.Node) bool { return sameTree(other, item) })
		})
		if len(missing) == 0 {
			return old
		}
		return withItems(old, slices.Concat(items(old), missing))
	})
}

// merge adds a tree at path: lists gain the items that they lack, and other values are set.
func (e *editor) merge(path []string, tree *yaml.Node) error {
	switch tree.Kind {
	case yaml.SequenceNode:
		return e.add(path, tree.Content...)
	case yaml.ScalarNode:
		return e.set(path, tree)
	}
	for i := 0; i < len(tree.Content); i += 2 {
		if err := e.merge(append(slices.Clip(path), tree.Content[i].Value), tree.Content[i+1]); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes an item of the list at path.
func (e *editor) remove(path []string, i int) error {
	return e.change(path, func(old *yaml.Node) *yaml.Node {
		return withItems(old, slices.Delete(slices.Clone(items(old)), i, i+1))
	})
}

func (e *editor) set(path []string, value *yaml.Node) error {
	return e.change(path, func(old *yaml.Node) *yaml.Node {
		if old != nil && sameTree(old, value) {
			return old
		}
		return value
	})
}

func withItems(old *yaml.Node, content []*yaml.Node) *yaml.Node {
	list := listNode(content...)
	if old.Kind == yaml.SequenceNode {
		list.Style, list.LineComment = old.Style, old.LineComment
	}
	return list
}

func (e *editor) change(path []string, update func(old *yaml.Node) *yaml.Node) error {
	byHand := errs.Conflict.Errorf("%s is written in a way that cannot be edited safely, as with anchors; change %s in it by hand",
		e.doc.path, strings.Join(path, "."))
	root, ok := withUpdate(e.doc.root, path, update)
	if !ok {
		return byHand
	}
	if root == e.doc.root {
		return nil
	}
	var source string
	switch {
	case e.doc.isJSON:
		source = indentJSON(root, e.jsonIndent())
	case e.doc.root == nil:
		source = strings.Join(e.splice(e.end(), e.end(), 0, root), "\n")
	case !isBlock(e.doc.root):
		source = strings.Join(e.splice(e.doc.root.Line-1, e.trim(e.end()), 0, uncommented(root)), "\n")
	default:
		source = strings.Join(e.spliceMap(e.doc.root, root, e.end()), "\n")
	}
	doc, err := parseDocument(e.doc.path, []byte(source))
	if err != nil || doc.root == nil || !sameTree(doc.root, root) {
		return byHand
	}
	e.doc = doc
	return nil
}

// withUpdate returns a copy of a tree with the value at path updated. The copy shares all other nodes. It fails if
// an anchor or alias on the path would let the change affect other keys, or depend on them.
func withUpdate(node *yaml.Node, path []string, update func(*yaml.Node) *yaml.Node) (*yaml.Node, bool) {
	if node != nil && isNull(node) {
		node = nil
	}
	if _, merges := lookup(node, "<<"); merges != nil || (node != nil && (node.Anchor != "" || node.Kind == yaml.AliasNode)) {
		return nil, false
	}
	if len(path) == 0 {
		return update(node), true
	}
	i, old := lookup(node, path[0])
	value, ok := withUpdate(old, path[1:], update)
	if !ok || value == old {
		return node, ok
	}
	changed := *cmp.Or(node, mapNode())
	changed.Content = slices.Clone(changed.Content)
	if old == nil {
		if len(changed.Content) == 0 {
			changed.Style = 0
		}
		return put(&changed, path[0], value), true
	}
	changed.Content[i+1] = value
	return &changed, true
}

// spliceMap returns the document's lines after one change to a block map: old and changed differ in exactly one
// entry. The old map ends before the line with index end.
func (e *editor) spliceMap(old, changed *yaml.Node, end int) []string {
	indent := old.Content[0].Column - 1
	for i := 0; i < len(old.Content); i += 2 {
		key, was, is := old.Content[i], old.Content[i+1], changed.Content[i+1]
		if was == is {
			continue
		}
		if i+2 < len(old.Content) {
			end = old.Content[i+2].Line - 1
		}
		end = e.trim(end)
		switch {
		case isBlock(was) && was.Kind == yaml.MappingNode && is.Kind == yaml.MappingNode:
			return e.spliceMap(was, is, end)
		case isBlock(was) && was.Kind == yaml.SequenceNode:
			return e.spliceList(was, is, end)
		case isNull(was) && was.Value == "" && is.Kind != yaml.ScalarNode:
			return e.splice(key.Line, key.Line, indent+2, is)
		}
		return e.splice(key.Line-1, end, indent, &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{uncommented(key), uncommented(is)}})
	}
	return e.splice(end, end, indent, &yaml.Node{Kind: yaml.MappingNode, Content: changed.Content[len(old.Content):]})
}

// spliceList is spliceMap for a block list that gained items at its end or lost one.
func (e *editor) spliceList(old, changed *yaml.Node, end int) []string {
	if len(changed.Content) > len(old.Content) {
		return e.splice(end, end, old.Column-1, listNode(changed.Content[len(old.Content):]...))
	}
	i := slices.IndexFunc(old.Content, func(item *yaml.Node) bool { return !slices.Contains(changed.Content, item) })
	if i+1 < len(old.Content) {
		end = e.trim(e.dashLine(old.Content[i+1]))
	}
	return slices.Delete(slices.Clone(e.doc.lines), e.dashLine(old.Content[i]), end)
}

// dashLine returns the index of the line on which an item's dash stands.
func (e *editor) dashLine(item *yaml.Node) int {
	i := item.Line - 1
	for i > 0 && !strings.HasPrefix(strings.TrimSpace(e.doc.lines[i]), "-") {
		i--
	}
	return i
}

// splice returns the lines with those from start to end replaced by a node.
func (e *editor) splice(start, end, indent int, node *yaml.Node) []string {
	var lines []string
	for line := range strings.Lines(formatYAML(node)) {
		lines = append(lines, strings.Repeat(" ", indent)+strings.TrimSuffix(line, "\n"))
	}
	if end == len(e.doc.lines) {
		lines = append(lines, "")
	}
	return slices.Concat(e.doc.lines[:start], lines, e.doc.lines[end:])
}

func formatYAML(node *yaml.Node) string {
	var out strings.Builder
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	_ = encoder.Encode(quoted(node)) // a failure shows as lines that do not parse to the tree
	return out.String()
}

// quoted puts new text that has line ends or the like on one line, with escapes.
func quoted(node *yaml.Node) *yaml.Node {
	if node.Line == 0 && strings.ContainsFunc(node.Value, func(r rune) bool { return !unicode.IsPrint(r) }) {
		node.Style = yaml.DoubleQuotedStyle
	}
	for _, child := range node.Content {
		quoted(child)
	}
	return node
}

// end returns the index of the line after the document's last, before any closing mark.
func (e *editor) end() int {
	lines := e.doc.lines
	for i, line := range lines {
		afterContent := e.doc.root != nil && i >= e.doc.root.Line
		if strings.HasPrefix(line, "...") || (afterContent && strings.HasPrefix(line, "---")) {
			return i
		}
	}
	if lines[len(lines)-1] == "" {
		return len(lines) - 1
	}
	return len(lines)
}

// trim moves an end up over blank lines and comments, which belong to what follows.
func (e *editor) trim(end int) int {
	for end > 0 && isBlankOrComment(e.doc.lines[end-1]) {
		end--
	}
	return end
}

func (e *editor) jsonIndent() string {
	for _, line := range e.doc.lines {
		if rest := strings.TrimLeft(line, " \t"); rest != line && rest != "" {
			return line[:len(line)-len(rest)]
		}
	}
	return "  "
}

// uncommented drops the comments above and below a node, whose lines are not replaced.
func uncommented(node *yaml.Node) *yaml.Node {
	bare := *node
	bare.HeadComment, bare.FootComment = "", ""
	return &bare
}

func isBlock(node *yaml.Node) bool {
	return node.Kind != yaml.ScalarNode && node.Style&yaml.FlowStyle == 0
}

// lookup returns the index of a map's key and its value, or a nil value.
func lookup(node *yaml.Node, key string) (int, *yaml.Node) {
	for i := 0; node != nil && node.Kind == yaml.MappingNode && i < len(node.Content); i += 2 {
		if node.Content[i].Value == key {
			return i, node.Content[i+1]
		}
	}
	return 0, nil
}

// sameTree reports whether two trees mean the same. An empty list equals no value.
func sameTree(a, b *yaml.Node) bool {
	a, b = target(a), target(b)
	empty := func(n *yaml.Node) bool { return isNull(n) || (n.Kind == yaml.SequenceNode && len(n.Content) == 0) }
	if empty(a) || empty(b) {
		return empty(a) && empty(b)
	}
	return a.Kind == b.Kind && a.Value == b.Value && slices.EqualFunc(a.Content, b.Content, sameTree)
}
