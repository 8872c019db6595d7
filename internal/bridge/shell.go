package bridge

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/bridge/upstream"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/keepalive"
	"sandbox-mcp/internal/tools/reply"
)

const (
	scriptName = "host-tool"
	// refusedExit is the exit code for a call that did not run, or whose server failed.
	refusedExit = 125

	shellUsage = `usage: host-tool [--json] list
       host-tool [--json] call TOOL [NAME=VALUE ...]     (a VALUE that is no string is JSON, as ["a","b"])
       host-tool [--json] call TOOL '{"NAME": VALUE}'    (or - to read that from standard input)
`
)

// script is a client for any POSIX shell. It only carries the command line, which is read here.
//
//go:embed host-tool.sh
var script string

func installScript(ctx context.Context, session *wire.Session, folder string) error {
	_, err := wire.Write.Call(ctx, session, wire.WriteRequest{
		Path: wire.Path{Name: folder + "/" + scriptName}, Content: []byte(script), Mode: new(fs.FileMode(0o755)),
	})
	return err
}

// serveShell always answers a command line with 200, since wget shows no other body.
func (e *endpoint) serveShell(w http.ResponseWriter, r *http.Request, body []byte) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if r.Method != http.MethodPost {
		_, _ = io.WriteString(w, script)
		return
	}
	words, err := readWords(string(body))
	var output string
	var code int
	if err == nil {
		stop := keepalive.Every(e.keepAlive, func() {
			_, _ = io.WriteString(w, "\n") // A caller that has gone ends the request's context.
			flush(w)
		})
		output, code, err = e.runWords(r.Context(), words)
		stop()
	}
	if err != nil {
		_, _ = fmt.Fprintf(w, "%d err\n%s\n", refusedExit, textOf(reply.Failure(err)))
		return
	}
	_, _ = fmt.Fprintf(w, "%d out\n%s", code, output)
}

func readWords(body string) (words []string, _ error) {
	for line := range strings.FieldsSeq(body) {
		word, err := hex.DecodeString(strings.TrimSuffix(line, "."))
		if err != nil {
			return nil, errs.InvalidArgument.Errorf("this path is for the command %s, which a GET of it returns", scriptName)
		}
		words = append(words, string(word))
	}
	return words, nil
}

func (e *endpoint) runWords(ctx context.Context, words []string) (output string, code int, err error) {
	asJSON := slices.Contains(words, "--json")
	words = slices.DeleteFunc(words, func(w string) bool { return w == "--json" })
	switch {
	case len(words) == 0 || slices.Contains([]string{"help", "-h", "--help"}, words[0]):
		return shellUsage, 0, nil
	case len(words) == 1 && words[0] == "list":
		tools, problems := e.list(ctx)
		if asJSON {
			return string(hosttool.Encode(tools)) + "\n", 0, nil
		}
		return listing(tools, problems), 0, nil
	case len(words) < 2 || words[0] != "call":
		return "", 0, errs.InvalidArgument.Errorf("%s", strings.TrimSpace(shellUsage))
	}
	var result *mcp.CallToolResult
	arguments, err := e.argumentsOf(ctx, words[1], words[2:])
	if err == nil {
		result, err = e.call(ctx, words[1], arguments)
	}
	if err != nil && !asJSON {
		return "", 0, err
	} else if err != nil {
		result, code = reply.Failure(err), refusedExit
	}
	ran, isCommand := result.Meta.AdditionalFields[reply.Key].(hosttool.Result)
	code = cmp.Or(code, ran.ExitCode)
	switch {
	case asJSON:
		return string(hosttool.Encode(result)) + "\n", code, nil
	case isCommand && code == 0:
		return ran.Stdout, 0, nil
	}
	return textOf(result), code, nil
}

// textOf takes a result of package reply, which starts with its text.
func textOf(result *mcp.CallToolResult) string { return result.Content[0].(mcp.TextContent).Text }

// A signature is what a shell's user needs of a tool's schema.
type signature struct {
	Properties map[string]struct {
		Type json.RawMessage `json:"type"`
	} `json:"properties"`
	Required []string `json:"required"`
}

func signatureOf(tool mcp.Tool) (s signature) {
	_ = json.Unmarshal(upstream.Schema(tool), &s) // What does not fit is left out.
	return s
}

// kind is "string" for an argument that has no one type.
func (s signature) kind(argument string) string {
	kind := "string"
	_ = json.Unmarshal(s.Properties[argument].Type, &kind)
	return kind
}

func (e *endpoint) argumentsOf(ctx context.Context, tool string, words []string) (json.RawMessage, error) {
	if len(words) == 1 && strings.HasPrefix(strings.TrimSpace(words[0]), "{") {
		return json.RawMessage(words[0]), nil
	}
	takes, values := e.signature(ctx, tool), map[string]json.RawMessage{}
	for _, word := range words {
		name, value, paired := strings.Cut(word, "=")
		if !paired || values[name] != nil {
			return nil, errs.InvalidArgument.Errorf("give each argument once, as NAME=VALUE, and not as %q", text.Shorten(word, maxQuoted))
		}
		values[name] = hosttool.FromText(takes.kind(name), value)
	}
	return hosttool.Encode(values), nil
}

// signature is empty for a tool that cannot be found, which its call then reports.
func (e *endpoint) signature(ctx context.Context, name string) signature {
	loaded, err := e.link.Config()
	if err != nil {
		return signature{}
	}
	if tool, ok := loaded.Config.Bridge.Tools[name]; ok {
		return signatureOf(hosttool.Describe(name, tool))
	}
	if server := serverOf(&loaded.Config.Bridge, name); server != "" {
		ctx, cancel := context.WithTimeout(ctx, listTimeout)
		defer cancel()
		if tool, _ := e.servers.Find(ctx, loaded, server, name[len(server)+1:]); tool != nil {
			return signatureOf(*tool)
		}
	}
	return signature{}
}

func listing(tools []mcp.Tool, problems []string) string {
	var out strings.Builder
	for _, tool := range tools {
		out.WriteString(tool.Name)
		takes := signatureOf(tool)
		for _, name := range slices.Sorted(maps.Keys(takes.Properties)) {
			form := " [%s=%s]"
			if slices.Contains(takes.Required, name) {
				form = " %s=%s"
			}
			fmt.Fprintf(&out, form, name, strings.ToUpper(takes.kind(name)))
		}
		out.WriteString("\n")
		for line := range strings.Lines(strings.TrimSpace(tool.Description)) {
			out.WriteString("    " + strings.TrimSpace(line) + "\n")
		}
	}
	for _, problem := range problems {
		out.WriteString("Note: " + problem + "\n")
	}
	return text.Visible(out.String())
}
