package hosttool

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/config"
)

type property struct {
	Type        string            `json:"type"`
	Description string            `json:"description,omitempty"`
	Enum        []json.RawMessage `json:"enum,omitempty"`
	Pattern     string            `json:"pattern,omitempty"`
	Minimum     *float64          `json:"minimum,omitempty"`
	Maximum     *float64          `json:"maximum,omitempty"`
	MaxLength   int               `json:"maxLength,omitempty"`
	Items       *property         `json:"items,omitempty"`
	Default     json.RawMessage   `json:"default,omitempty"`
}

// Describe returns a tool's definition. It has no annotations, since nothing is known of what the
// command does, and MCP's defaults assume the worst.
func Describe(name string, tool config.HostTool) mcp.Tool {
	schema := struct {
		Type       string              `json:"type"`
		Properties map[string]property `json:"properties"`
		Required   []string            `json:"required,omitempty"`
		Additional bool                `json:"additionalProperties"`
	}{Type: "object", Properties: map[string]property{}}
	for _, argument := range slices.Sorted(maps.Keys(tool.Input)) {
		param := tool.Input[argument]
		schema.Properties[argument] = describe(param)
		if param.IsRequired() {
			schema.Required = append(schema.Required, argument)
		}
	}
	return mcp.Tool{Name: name, Description: tool.Description, RawInputSchema: Encode(schema)}
}

// describe puts the constraints of an array on its elements.
func describe(param config.Param) property {
	value := property{Type: param.Type, Pattern: param.Pattern, Minimum: param.Minimum, Maximum: param.Maximum, MaxLength: param.MaxLength}
	if param.Type == "array" {
		value.Type = param.Items.Type
	}
	for _, choice := range param.Enum {
		value.Enum = append(value.Enum, FromText(value.Type, choice))
	}
	if param.Type == "array" {
		value = property{Type: param.Type, Items: new(value)}
	}
	value.Description = param.Description
	if param.Default != nil {
		value.Default = FromText(param.Type, *param.Default)
	}
	return value
}
