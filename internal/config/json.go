package config

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
)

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
