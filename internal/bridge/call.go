package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/bridge/upstream"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/reply"
)

const (
	// listTimeout is less than the 30 s that a client waits, so that one server which hangs does not hide all tools.
	listTimeout = 20 * time.Second
	maxQuoted   = 80
)

// list returns the tools in order of name, and what kept any server from giving its own.
func (e *endpoint) list(ctx context.Context) (tools []mcp.Tool, problems []string) {
	tools = []mcp.Tool{}
	loaded, err := e.link.Config()
	if err != nil {
		return tools, []string{err.Error()}
	}
	settings := &loaded.Config.Bridge
	masker := e.link.HostMasker(ctx, loaded)
	e.servers.Retain(settings.Servers)
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	names := slices.Sorted(maps.Keys(settings.Servers))
	offered, failed := make([][]mcp.Tool, len(names)), make([]error, len(names))
	var listing sync.WaitGroup
	for i, name := range names {
		listing.Go(func() { offered[i], failed[i] = e.servers.List(ctx, loaded, name) })
	}
	listing.Wait()
	for name, tool := range settings.Tools {
		tools = append(tools, hosttool.Describe(name, tool))
	}
	for i, server := range names {
		if failed[i] != nil {
			problems = append(problems, masker.Mask(failed[i].Error()))
			e.log.Warn("the bridge lacks a server's tools", "server", server, "error", problems[len(problems)-1])
		}
		for _, tool := range offered[i] {
			tool.Name = server + "_" + tool.Name
			if _, shadowed := settings.Tools[tool.Name]; !shadowed && serverOf(settings, tool.Name) == server {
				tools = append(tools, maskedDefinition(tool, masker))
			}
		}
	}
	tools = slices.DeleteFunc(tools, func(t mcp.Tool) bool { return t.Name == PermissionTool })
	slices.SortFunc(tools, func(a, b mcp.Tool) int { return cmp.Compare(a.Name, b.Name) })
	return tools, problems
}

// serverOf returns the server with the longest name that a tool's name starts with, or "".
func serverOf(settings *config.Bridge, tool string) (server string) {
	for name := range settings.Servers {
		if strings.HasPrefix(tool, name+"_") && len(name) > len(server) {
			server = name
		}
	}
	return server
}

// A plan is a call whose arguments have been checked.
type plan struct {
	arguments []byte // in one spelling, which is what is shown, approved and sent
	target    string // what they go to
	timeout   time.Duration
	run       func(context.Context, *mask.Masker) (output, error)
}

// An output is what a tool gave: a command's result, or a server's text and media.
type output struct {
	Command *hosttool.Result
	Text    string
	Media   []mcp.Content `mask:"-"`
}

// call runs a tool, if the gate lets it. Its result and its error are masked.
func (e *endpoint) call(ctx context.Context, name string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	loaded, err := e.link.Config()
	if err != nil {
		return nil, err
	}
	settings, shortName := &loaded.Config.Bridge, text.Shorten(name, maxQuoted)
	e.servers.Retain(settings.Servers)
	var p plan
	release := func() {}
	defer func() { release() }()
	out, err := service.Perform(ctx, e.link, service.Step[output]{
		Config: loaded, Client: clientName, Tool: shortName, OnHost: true, ReadsProject: true,
		Judge: func() (action gate.Action, err error) {
			_, isCommand := settings.Tools[name]
			action = gate.Action{Subject: name, Verdict: loaded.Policy.HostTool(name)}
			switch {
			case !isCommand && serverOf(settings, name) == "":
				err = unknownTool(name, slices.Sorted(maps.Keys(settings.Tools)))
			case action.Verdict.Decision == policy.Deny:
				return action, nil // No server is started for a call that is denied.
			case isCommand:
				p, err = planCommand(loaded, name, arguments)
			default:
				p, err = e.planProxied(ctx, loaded, name, arguments)
			}
			if err != nil {
				return action, err
			}
			action.Subject, action.Detail, action.Digest = name+" "+string(p.arguments), p.target, gate.Digest(name, string(p.arguments), p.target)
			// The slot comes before the gate, so that a call which gets none does not use up its approval.
			select {
			case e.slots <- struct{}{}:
				release = func() { <-e.slots }
				return action, nil
			case <-time.After(p.timeout):
				return action, errs.LimitExceeded.Errorf("this sandbox is already running %d tools on the host, which is the limit; call again later", maxCalls)
			case <-ctx.Done():
				return action, errs.Unavailable.Errorf("%w", context.Cause(ctx))
			}
		},
		Run: func(masker *mask.Masker) (output, *audit.Entry, error) { return p.carryOut(ctx, shortName, masker) },
	})
	if err != nil {
		return nil, err
	}
	if out.Command != nil {
		return reply.Success(commandText(*out.Command, p.timeout), *out.Command, staleNotice(loaded)...), nil
	}
	object := proxiedResult{serverOf(settings, name), utf8.RuneCountInString(out.Text) > reply.MaxText}
	result := reply.Success(cmp.Or(out.Text, "(no text)"), object, staleNotice(loaded)...)
	result.Content = append(result.Content, out.Media...)
	return result, nil
}

// carryOut runs the plan within its timeout, and describes its end for the audit log.
func (p plan) carryOut(ctx context.Context, name string, masker *mask.Masker) (output, *audit.Entry, error) {
	limited, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	started := time.Now()
	out, err := p.run(limited, masker)
	end := &audit.Entry{Kind: audit.HostTool, DurationMS: time.Since(started).Milliseconds()}
	if out.Command != nil {
		end.ExitCode = new(out.Command.ExitCode)
		if out.Command.TimedOut {
			end.Detail = "timed out"
		}
	}
	switch {
	case ctx.Err() != nil:
		err = errs.Unavailable.Errorf("the call was cancelled")
	case err != nil && errors.Is(limited.Err(), context.DeadlineExceeded):
		err = errs.LimitExceeded.Errorf("%s timed out after %s; the user can raise its timeout in the configuration", name, p.timeout)
	}
	if err != nil {
		end.Detail = err.Error()
	}
	return out, end, err
}

func unknownTool(name string, known []string) error {
	remedy := "list the tools to see their names"
	name = text.Shorten(name, maxQuoted)
	if nearest := text.Nearest(name, known); nearest != "" {
		remedy = fmt.Sprintf("did you mean %q?", nearest)
	}
	return errs.NotFound.Errorf("the bridge has no tool %q; %s", name, remedy)
}

func planCommand(loaded *config.Loaded, name string, arguments json.RawMessage) (plan, error) {
	tool := loaded.Config.Bridge.Tools[name]
	call, err := hosttool.Bind(tool, arguments)
	if err != nil {
		return plan{}, fmt.Errorf("%s: %w", name, err)
	}
	run := func(ctx context.Context, masker *mask.Masker) (output, error) {
		result, err := call.Run(ctx, loaded, masker)
		if err != nil {
			return output{}, fmt.Errorf("%s: %w", name, err)
		}
		return output{Command: &result}, nil
	}
	return plan{arguments: call.Input, target: "Runs on the host: " + text.Join(call.Argv), timeout: tool.Timeout, run: run}, nil
}

// staleNotice leaves out why the file does not load, since that may quote it.
func staleNotice(loaded *config.Loaded) []string {
	if loaded.Stale == "" {
		return nil
	}
	return []string{"The host's configuration no longer loads, so the last good one stays in force."}
}

// commandText is the standard output alone, unless the command failed.
func commandText(result hosttool.Result, timeout time.Duration) string {
	if result.ExitCode == 0 && !result.TimedOut {
		return cmp.Or(result.Stdout, "(no output)")
	}
	var lines []string
	if result.Stdout != "" {
		lines = append(lines, strings.TrimSuffix(result.Stdout, "\n"))
	}
	if result.Stderr != "" {
		lines = append(lines, "[stderr]", strings.TrimSuffix(result.Stderr, "\n"))
	}
	if result.TimedOut {
		lines = append(lines, fmt.Sprintf("[timed out after %s]", timeout))
	}
	return strings.Join(append(lines, fmt.Sprintf("[exit code %d]\n", result.ExitCode)), "\n")
}

// maxMedia is how many bytes of images and audio, in base64, one result passes on.
const maxMedia = 5 << 20

// A proxiedResult is the object of a server's result.
type proxiedResult struct {
	Server    string `json:"server"`
	Truncated bool   `json:"truncated,omitempty"`
}

func (e *endpoint) planProxied(ctx context.Context, loaded *config.Loaded, name string, arguments json.RawMessage) (plan, error) {
	server := serverOf(&loaded.Config.Bridge, name)
	settings, tool := loaded.Config.Bridge.Servers[server], strings.TrimPrefix(name, server+"_")
	ctx, cancel := context.WithTimeout(ctx, max(settings.Timeout, listTimeout))
	defer cancel()
	definition, err := e.servers.Find(ctx, loaded, server, tool)
	if err != nil {
		return plan{}, err
	}
	if definition == nil {
		return plan{}, unknownTool(name, nil)
	}
	checked, err := upstream.Check(*definition, arguments)
	if err != nil {
		return plan{}, fmt.Errorf("%s: %w", name, err)
	}
	run := func(ctx context.Context, masker *mask.Masker) (output, error) {
		result, err := e.servers.Call(ctx, loaded, server, tool, checked)
		if err != nil {
			return output{}, err
		}
		body, media := flatten(result)
		if result.IsError {
			return output{}, errs.Internal.Errorf("%s failed: %s", name, masker.Mask(body)) // This goes in the audit log too.
		}
		return output{Text: body, Media: media}, nil
	}
	return plan{arguments: checked, target: "Goes to the MCP server " + server + ": " + whereIs(settings), timeout: settings.Timeout, run: run}, nil
}

func whereIs(server config.Server) string {
	if address, err := url.Parse(server.URL); err == nil && server.URL != "" {
		return address.Scheme + "://" + address.Host + address.Path
	}
	return text.Join(server.Command)
}

// flatten splits a server's result into text, which can be masked and cut, and media.
func flatten(result *mcp.CallToolResult) (body string, media []mcp.Content) {
	var parts []string
	room := maxMedia
	keep := func(content mcp.Content, kind, data string) {
		if len(data) > room {
			parts = append(parts, fmt.Sprintf("[%s was left out: a result holds at most %s of media]", kind, text.Size(maxMedia)))
			return
		}
		room, media = room-len(data), append(media, content)
	}
	for _, content := range result.Content {
		switch c := content.(type) {
		case mcp.TextContent:
			parts = append(parts, c.Text)
		case mcp.ImageContent:
			keep(mcp.NewImageContent(c.Data, c.MIMEType), "an image", c.Data)
		case mcp.AudioContent:
			keep(mcp.NewAudioContent(c.Data, c.MIMEType), "a sound", c.Data)
		case mcp.ResourceLink:
			parts = append(parts, cmp.Or(c.Name, "link")+": "+c.URI)
		case mcp.EmbeddedResource:
			if resource, ok := c.Resource.(mcp.TextResourceContents); ok {
				parts = append(parts, resource.Text)
			} else {
				parts = append(parts, "[a binary resource was left out]")
			}
		}
	}
	if len(parts) == 0 && result.StructuredContent != nil {
		encoded, _ := json.Marshal(result.StructuredContent) // It came from JSON.
		parts = append(parts, string(encoded))
	}
	return strings.Join(parts, "\n"), media
}

// maskedDefinition keeps only what holds through the bridge. An output schema, for one, would promise
// structured content.
func maskedDefinition(tool mcp.Tool, masker *mask.Masker) mcp.Tool {
	schema := json.RawMessage(masker.Mask(string(upstream.Schema(tool))))
	if !json.Valid(schema) {
		schema = json.RawMessage(`{"type":"object"}`)
	}
	tool.Annotations.Title = masker.Mask(tool.Annotations.Title)
	return mcp.Tool{
		Name: tool.Name, Title: masker.Mask(tool.Title), Description: masker.Mask(tool.Description), RawInputSchema: schema, Annotations: tool.Annotations,
	}
}
