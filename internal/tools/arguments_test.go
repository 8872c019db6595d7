package tools

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

func named(name string) tool {
	all := definitions()
	return all[slices.IndexFunc(all, func(t tool) bool { return t.name == name })]
}

func TestBadArgumentsAreNamed(t *testing.T) {
	for _, c := range []struct{ tool, arguments, want string }{
		{"exec", ``, `needs the argument "command"`},
		{"exec", `null`, `needs the argument "command"`},
		{"exec", `{"command":null}`, `needs the argument "command"`},
		{"exec", `["ls"]`, "must be a JSON object"},
		{"exec", `{"Command":"ls"}`, `no argument "Command" (did you mean "command"?)`},
		{"exec", `{"command":"ls","backgrnd":true}`, `did you mean "background"`},
		{"exec", `{"cmd":"ls"}`, `did you mean "command"`},
		{"exec", `{"command":"ls","timeout_ms":5}`, `did you mean "timeout_seconds"`},
		{"edit", `{"path":"a","old_string":"a","new_string":"b"}`, `"new_string" (did you mean "new_text"`},
		{"exec", `{"command":["ls"]}`, `"command" must be of type string, and is an array; write it as one text`},
		{"read", `{"path":"a","limit":"2"}`, `is a string; write a whole number of at most 15 digits, without quotes`},
		{"exec", `{"command":"ls","tty":"true"}`, `"tty" must be of type boolean, and is a string`},
		{"exec", `{"command":"ls","timeout_seconds":"5"}`, `"timeout_seconds" must be of type number`},
		{"exec", `{"command":"ls","env":{"A":1}}`, `"env" must be of type object of strings`},
		{"exec", `{"command":"ls","env":{"A": null}}`, `"env" must be of type object of strings`},
		{"read", `{"path":"a","limit":1.5}`, `"limit" must be of type integer, and is 1.5`},
		{"read", `{"path":"a","limit":1e300}`, `"limit" must be of type integer`},
		{"read", `{"path":"a","encoding":"hex"}`, `"encoding" must be one of text, base64`},
		{"write", `{"path":"a"}`, `needs the argument "content"`},
		{"write", `{"path":"a","content":"","mode":755}`, `"mode" must be of type string, and is 755`},
		{"edit", `{"path":"a","edits":[{"old_text":"b"}]}`, `edits[0] needs the argument "new_text"`},
		{"edit", `{"path":"a","edits":[{"old_text":"b","new_text":""},{"old_string":"b"}]}`, `edits[1] has no argument "old_string" (did you mean "old_text"?)`},
		{"edit", `{"path":"a","edits":"[]"}`, `"edits" must be of type array of objects, and is a string`},
		{"diff", `{"paths":"a"}`, `"paths" must be of type array of strings`},
		{"diff", `{"paths":["a", null]}`, `"paths" must be of type array of strings`},
		{"diff", `{"Whole":true}`, `no argument "Whole"`},
		{"process", `{"action":""}`, `"action" must be one of list`},
	} {
		_, err := named(c.tool).bind(json.RawMessage(c.arguments))
		require.ErrorIs(t, err, errs.InvalidArgument, c.arguments)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestArgumentsAsModelsSendThem(t *testing.T) {
	read, request := named("read"), service.ReadRequest{}
	arguments := `{"path":"a","offset":2.0,"limit":null,"encoding":"","sandbox":"b"}`
	require.NoError(t, read.decode(json.RawMessage(arguments), fieldsOf(read.input), reflect.ValueOf(&request).Elem()))
	assert.Equal(t, service.ReadRequest{Target: service.Target{Sandbox: "b"}, Path: "a", Offset: 2}, request)
}

func TestSandboxActionsIgnoreNoArgument(t *testing.T) {
	other := service.Target{Sandbox: "other"}
	for _, in := range []sandboxInput{
		{Action: actionDestroy, Name: "other"},
		{Action: actionStop, Target: other},
		{Action: actionInfo, Name: "other", Target: other},
		{Action: actionFork, Name: "new", Target: other, Checkpoint: "base", Pool: "p"},
	} {
		target, err := in.target()
		require.NoError(t, err)
		assert.Equal(t, other, target)
	}
	for want, in := range map[string]sandboxInput{
		"name":       {Action: actionDestroy, Name: "one", Target: other},
		"checkpoint": {Action: actionCreate, Checkpoint: "base"},
		"lifecycle":  {Action: actionStart, Lifecycle: "session"},
		"pool":       {Action: actionStop, Pool: "p"},
	} {
		_, err := in.target()
		assert.ErrorContains(t, err, `"`+want+`"`)
	}
}

func FuzzArguments(f *testing.F) {
	f.Add(`{"command":"ls","env":{"A":"b"},"wait_seconds":1}`)
	f.Add(`{"path":"a","offset":1e3,"paths":["x"]}`)
	all := definitions()
	f.Fuzz(func(t *testing.T, arguments string) {
		for _, tool := range all {
			if _, err := tool.bind(json.RawMessage(arguments)); err != nil {
				require.ErrorIs(t, err, errs.InvalidArgument)
			}
		}
	})
}
