package splice

import (
	"encoding/json"
	"fmt"
	"strings"
)

// maxDepth is far beyond any settings file, and bounds the parser's stack.
const maxDepth = 200

// A jsonNode is a value and the place where it is written.
type jsonNode struct {
	brackets // for a plain value, only its span
	value    datum
	keys     []string // of an object, one for each item
	children []*jsonNode
}

type jsonParser struct {
	src string
	at  int
}

// parseJSON returns the object that src holds, or nil if it holds only comments and space.
func parseJSON(src string) (root *jsonNode, err error) {
	p := &jsonParser{src: src}
	if p.next() == '{' {
		if root, err = p.node(0); err != nil {
			return nil, err
		}
	}
	if p.next(); p.at < len(src) {
		return nil, p.expected("one JSON object and nothing else")
	}
	return root, nil
}

func (p *jsonParser) expected(what string) error {
	return fmt.Errorf("line %d: expected %s", 1+strings.Count(p.src[:p.at], "\n"), what)
}

// next moves over space and comments, and returns the byte that follows, or 0 at the end.
func (p *jsonParser) next() byte {
	for {
		p.at = skip(p.src, p.at, spaces)
		rest := p.src[p.at:]
		switch {
		case rest == "":
			return 0
		case strings.HasPrefix(rest, "//"):
			p.at = endOfLine(p.src, p.at)
		case strings.HasPrefix(rest, "/*") && strings.Contains(rest[2:], "*/"):
			p.at += len("/*") + strings.Index(rest[2:], "*/") + len("*/")
		default:
			return rest[0]
		}
	}
}

func (p *jsonParser) node(depth int) (*jsonNode, error) {
	switch first := p.next(); {
	case depth > maxDepth:
		return nil, p.expected("less nesting")
	case first == '{':
		return p.container('}', depth)
	case first == '[':
		return p.container(']', depth)
	}
	return p.plain()
}

// plain reads a string, number, boolean or null.
func (p *jsonParser) plain() (*jsonNode, error) {
	end := skip(p.src, p.at, "+-.0123456789Eaeflnrstu")
	if strings.HasPrefix(p.src[p.at:], `"`) {
		for end = p.at + 1; end < len(p.src) && p.src[end] != '"'; end++ {
			if p.src[end] == '\\' {
				end++
			}
		}
		end = min(end+1, len(p.src))
	}
	var value any
	if json.Unmarshal([]byte(p.src[p.at:end]), &value) != nil {
		return nil, p.expected("a JSON value")
	}
	n := &jsonNode{brackets: brackets{span: span{p.at, end}}, value: datumOf(value)}
	p.at = end
	return n, nil
}

func (p *jsonParser) container(closing byte, depth int) (*jsonNode, error) {
	n := &jsonNode{brackets: brackets{span: span{start: p.at}}}
	for p.at++; p.next() != closing; {
		if len(n.items) > 0 && n.items[len(n.items)-1].comma == noComma {
			return nil, p.expected("a comma or " + string(closing))
		}
		start := p.at
		if closing == '}' {
			key, err := p.key()
			if err != nil {
				return nil, err
			}
			n.keys = append(n.keys, key)
		}
		child, err := p.node(depth + 1)
		if err != nil {
			return nil, err
		}
		n.children = append(n.children, child)
		n.items = append(n.items, item{span{start, child.end}, noComma})
		if p.next() == ',' {
			n.items[len(n.items)-1].comma = p.at
			p.at++
		}
	}
	p.at++
	n.end, n.value = p.at, n.gather(closing)
	return n, nil
}

func (p *jsonParser) key() (string, error) {
	if p.next() != '"' {
		return "", p.expected("a key in double quotes, or }")
	}
	n, err := p.plain()
	if err != nil {
		return "", err
	}
	if p.next() != ':' {
		return "", p.expected("a colon")
	}
	p.at++
	return n.value.text, nil
}

// gather returns a container's value. Of two equal keys the later counts, as it does for the clients.
func (n *jsonNode) gather(closing byte) datum {
	if closing == ']' {
		list := make([]datum, len(n.children))
		for i, child := range n.children {
			list[i] = child.value
		}
		return datum{kind: kindList, items: list}
	}
	table := make(map[string]datum, len(n.children))
	for i, child := range n.children {
		table[n.keys[i]] = child.value
	}
	return datum{kind: kindTable, keys: table}
}

// indexOf returns the item that counts for a key, or -1.
func (n *jsonNode) indexOf(key string) int {
	i := len(n.keys) - 1
	for i >= 0 && n.keys[i] != key {
		i--
	}
	return i
}

// findJSON returns the node at path in a text that is known to parse, or nil.
func findJSON(src string, path Path) *jsonNode {
	n, _ := parseJSON(src)
	for _, key := range path {
		if n == nil || n.indexOf(key) < 0 {
			return nil
		}
		n = n.children[n.indexOf(key)]
	}
	return n
}
