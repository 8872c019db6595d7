// Package hosttool runs a configured command of the host as a tool.
//
// Arguments are checked against the tool's input. A value fills a whole argument, never passes a shell,
// and never becomes the program or an option. Output is masked before it is cut, and a call that is
// given up ends the command's process group.
package hosttool

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxArgument is what Linux takes in one argument, less its NUL.
	maxArgument = 128<<10 - 1
	maxQuoted   = 60
	// maxExact is the greatest whole number up to which a float64 holds them all.
	maxExact = 1 << 53
)

// A Call is a command with its arguments filled in.
type Call struct {
	Argv  []string
	Input []byte // the arguments and defaults as a JSON object, in one spelling

	tool config.HostTool
}

// Bind checks a call's arguments, which are a JSON object. A bad one is [errs.InvalidArgument], by name.
func Bind(tool config.HostTool, arguments json.RawMessage) (Call, error) {
	given := map[string]json.RawMessage{}
	if len(arguments) > 0 && json.Unmarshal(arguments, &given) != nil {
		return Call{}, errs.InvalidArgument.Errorf("the arguments must be a JSON object")
	}
	names := slices.Sorted(maps.Keys(tool.Input))
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if !slices.Contains(names, name) {
			return Call{}, errs.InvalidArgument.Errorf("there is no argument %q; the tool takes %s", text.Shorten(name, maxQuoted), listed(names))
		}
	}
	input, words := map[string]json.RawMessage{}, map[string][]string{}
	for _, name := range names {
		param, raw := tool.Input[name], given[name]
		if raw == nil || string(raw) == "null" {
			if param.IsRequired() {
				return Call{}, errs.InvalidArgument.Errorf("the argument %q is required", name)
			}
			if param.Default == nil {
				continue
			}
			raw = FromText(param.Type, *param.Default)
		}
		var err error
		if input[name], words[name], err = check(param, raw); err != nil {
			return Call{}, errs.InvalidArgument.Errorf("the argument %q %w", name, err)
		}
	}
	argv, err := fill(tool, words)
	return Call{Argv: argv, Input: Encode(input), tool: tool}, err
}

func listed(names []string) string {
	if len(names) == 0 {
		return "none"
	}
	return strings.Join(names, ", ")
}

// FromText returns the JSON for a value of a type that was written as text. Text that does not fit the
// type stays a string, for the check to refuse.
func FromText(kind, value string) json.RawMessage {
	if kind != "string" && json.Valid([]byte(value)) {
		return json.RawMessage(value)
	}
	return Encode(value)
}

// Encode returns the JSON of plain data, with keys in order and no more escapes than JSON needs, since
// a person may have to read it.
func Encode(value any) json.RawMessage {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // Plain data cannot fail.
	return bytes.TrimSpace(encoded.Bytes())
}

// check returns a value in its one spelling, as JSON and as the words of a command line.
func check(param config.Param, raw json.RawMessage) (json.RawMessage, []string, error) {
	if param.Type != "array" {
		word, err := scalar(param, raw)
		return FromText(param.Type, word), []string{word}, err
	}
	var elements []json.RawMessage
	if json.Unmarshal(raw, &elements) != nil {
		return nil, nil, errors.New("must be an array")
	}
	param.Type = param.Items.Type
	words := make([]string, len(elements))
	for i, element := range elements {
		var err error
		if words[i], err = scalar(param, element); err != nil {
			return nil, nil, fmt.Errorf("has an element that %w", err)
		}
		elements[i] = FromText(param.Type, words[i])
	}
	return Encode(elements), words, nil
}

func scalar(param config.Param, raw json.RawMessage) (word string, err error) {
	word = string(raw)
	switch param.Type {
	case "string":
		word, err = checkString(param, raw)
	case "boolean":
		if word != "true" && word != "false" {
			err = errors.New("must be true or false")
		}
	default:
		word, err = checkNumber(param, word)
	}
	if err == nil && len(param.Enum) > 0 && !slices.Contains(param.Enum, word) {
		err = fmt.Errorf("must be one of %s", listed(param.Enum))
	}
	return word, err
}

func checkString(param config.Param, raw json.RawMessage) (value string, _ error) {
	if raw[0] != '"' || json.Unmarshal(raw, &value) != nil {
		return "", errors.New("must be a string")
	}
	if param.MaxLength > 0 && utf8.RuneCountInString(value) > param.MaxLength {
		return "", fmt.Errorf("must have at most %d characters", param.MaxLength)
	}
	if matched, _ := regexp.MatchString(param.Pattern, value); !matched {
		return "", fmt.Errorf("must match %s", param.Pattern)
	}
	return value, nil
}

func checkNumber(param config.Param, word string) (string, error) {
	value, err := strconv.ParseFloat(word, 64)
	whole, errWhole := strconv.ParseInt(word, 10, 64)
	switch {
	case param.Type == "integer" && errWhole != nil && (err != nil || value != math.Trunc(value) || math.Abs(value) > maxExact):
		return "", errors.New("must be an integer")
	case err != nil:
		return "", errors.New("must be a number")
	case param.Minimum != nil && value < *param.Minimum:
		return "", fmt.Errorf("must be at least %v", *param.Minimum)
	case param.Maximum != nil && value > *param.Maximum:
		return "", fmt.Errorf("must be at most %v", *param.Maximum)
	case errWhole == nil:
		return strconv.FormatInt(whole, 10), nil
	}
	return strconv.FormatFloat(value, 'f', -1, 64), nil
}

// fill replaces each argument that is exactly {NAME}. One whose value was left out is dropped.
func fill(tool config.HostTool, values map[string][]string) ([]string, error) {
	argv := []string{tool.Command[0]}
	for _, word := range tool.Command[1:] {
		name := strings.TrimSuffix(strings.TrimPrefix(word, "{"), "}")
		if _, declared := tool.Input[name]; !declared || word != "{"+name+"}" {
			argv = append(argv, word)
			continue
		}
		for _, value := range values[name] {
			switch {
			// Even after "--", since programs such as ssh and npm hand what follows to another.
			case strings.HasPrefix(value, "-"):
				return nil, errs.InvalidArgument.Errorf("the argument %q must not start with \"-\", which the program would take for an option", name)
			case strings.ContainsRune(value, 0):
				return nil, errs.InvalidArgument.Errorf("the argument %q holds a NUL byte, which no command line can", name)
			case len(value) > maxArgument:
				return nil, errs.LimitExceeded.Errorf("the argument %q is over the %s that a command line takes; send less", name, text.Size(maxArgument+1))
			}
		}
		argv = append(argv, values[name]...)
	}
	return argv, nil
}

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
