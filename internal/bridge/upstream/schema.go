package upstream

import (
	"bytes"
	"encoding/json"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/santhosh-tekuri/jsonschema/v6"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/support/errs"
)

// Schema returns the JSON Schema of a tool's arguments.
func Schema(tool mcp.Tool) json.RawMessage {
	if tool.RawInputSchema != nil {
		return tool.RawInputSchema
	}
	return hosttool.Encode(tool.InputSchema)
}

// Check validates arguments, and returns them in one spelling, so that the server cannot read them
// otherwise than the person who approves them. A schema that does not compile is left to its server.
func Check(tool mcp.Tool, arguments json.RawMessage) (json.RawMessage, error) {
	if len(arguments) == 0 || string(arguments) == "null" {
		arguments = json.RawMessage("{}")
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(arguments))
	canonical := hosttool.Encode(value)
	if err != nil || canonical[0] != '{' {
		return nil, errs.InvalidArgument.Errorf("the arguments must be a JSON object")
	}
	if schema := compile(Schema(tool)); schema != nil {
		if err := schema.Validate(value); err != nil {
			_, reasons, _ := strings.Cut(err.Error(), "\n") // the first line names the schema
			return nil, errs.InvalidArgument.Errorf("the arguments do not fit the tool's schema:\n%s", reasons)
		}
	}
	return canonical, nil
}

func compile(raw json.RawMessage) *jsonschema.Schema {
	const location = "mem:///input.json"
	compiler := jsonschema.NewCompiler()
	compiler.UseLoader(jsonschema.SchemeURLLoader{}) // the default would read the files that a $ref names
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(raw))
	if err != nil || compiler.AddResource(location, document) != nil {
		return nil
	}
	schema, _ := compiler.Compile(location)
	return schema
}
