package hosttool_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/test/testenv/property"
)

func sample() config.HostTool {
	optional := new(false)
	return config.HostTool{
		Command: []string{"{s}", "{s}", "--s={s}", "{other}", "--", "{n}", "{x}", "{b}", "{list}", "{colour}"},
		Input: map[string]config.Param{
			"s":      {Type: "string"},
			"n":      {Type: "integer", Default: new("7"), Maximum: new(100.0)},
			"x":      {Type: "number", Required: optional, Minimum: new(0.5)},
			"b":      {Type: "boolean", Required: optional},
			"list":   {Type: "array", Required: optional, Items: config.Items{Type: "string"}, MaxLength: 3},
			"colour": {Type: "string", Required: optional, Enum: []string{"red"}},
			"note":   {Type: "string", Required: optional, Pattern: "^-"},
		},
	}
}

func TestBindFillsWholeArguments(t *testing.T) {
	call, err := hosttool.Bind(sample(), json.RawMessage(`{"x": 1.50, "s": "old", "s": "{n} <a>", "b": true, "list": ["a b", ""], "colour": null, "note": "-v"}`))
	require.NoError(t, err)
	assert.Equal(t, []string{"{s}", "{n} <a>", "--s={s}", "{other}", "--", "7", "1.5", "true", "a b", ""}, call.Argv)
	const oneSpelling = `{"b":true,"list":["a b",""],"n":7,"note":"-v","s":"{n} <a>","x":1.5}` + "\n"
	assert.Equal(t, oneSpelling, string(call.Input)+"\n") //nolint:testifylint // The spelling is the point.
}

func TestBindRefusesByName(t *testing.T) {
	for arguments, says := range map[string]string{
		`[]`: "JSON object", `null`: `"s" is required`, `{"S": "a"}`: `no argument "S"`, `{"s": 1}`: `"s" must be a string`,
		`{"s": "--help"}`: "option", `{"s": "a\u0000"}`: "NUL", `{"s": "a", "n": -9}`: "option", `{"s": "a", "list": ["a", "-f"]}`: "option",
		`{"s": "a", "n": 1.5}`: "an integer", `{"s": "a", "n": "1"}`: "an integer", `{"s": "a", "n": 1e3}`: "at most 100",
		`{"s": "a", "x": 0}`: "at least", `{"s": "a", "x": 1e999}`: "a number", `{"s": "a", "b": "true"}`: "true or false",
		`{"s": "a", "list": "a"}`: "an array", `{"s": "a", "list": [null]}`: "a string", `{"s": "a", "list": ["long"]}`: "3 characters",
		`{"s": "a", "colour": "blue"}`: "one of red", `{"s": "a", "note": "a"}`: "must match",
	} {
		_, err := hosttool.Bind(sample(), json.RawMessage(arguments))
		require.ErrorIs(t, err, errs.InvalidArgument, arguments)
		require.ErrorContains(t, err, says, arguments)
	}
	_, err := hosttool.Bind(sample(), json.RawMessage(`{"s": "`+strings.Repeat("a", 128<<10)+`"}`))
	require.ErrorIs(t, err, errs.LimitExceeded)
}

func TestDescribe(t *testing.T) {
	assert.JSONEq(t, `{"type": "object", "additionalProperties": false, "required": ["s"], "properties": {
		"s": {"type": "string"}, "n": {"type": "integer", "default": 7, "maximum": 100}, "x": {"type": "number", "minimum": 0.5},
		"b": {"type": "boolean"}, "list": {"type": "array", "items": {"type": "string", "maxLength": 3}},
		"colour": {"type": "string", "enum": ["red"]}, "note": {"type": "string", "pattern": "^-"}}}`,
		string(hosttool.Describe("tool", sample()).RawInputSchema))
}

func TestAnExcerptShowsNoPartOfASecret(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		stream := strings.Join(rapid.SliceOf(rapid.SampledFrom([]string{"XYZZY", "a", "é\n"})).Draw(t, "stream"), "")
		excerpt := hosttool.NewExcerpt(20, mask.New("XYZZY"))
		for stream != "" {
			n := rapid.IntRange(1, len(stream)).Draw(t, "piece")
			_, _ = excerpt.Write([]byte(stream[:n]))
			stream = stream[n:]
		}
		kept := excerpt.String()
		require.False(t, strings.ContainsAny(kept, "XYZ"), kept)
		require.Less(t, len(kept), 60)
	})
}
