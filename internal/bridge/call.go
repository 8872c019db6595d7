package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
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
func (d *door) list(ctx context.Context) (tools []mcp.Tool, problems []string) {
	tools = []mcp.Tool{}
	loaded, err := d.link.Config()
	if err != nil {
		return tools, []string{err.Error()}
	}
	settings := &loaded.Config.Bridge
	masker := d.link.HostMasker(ctx, loaded)
	d.servers.Retain(settings.Servers)
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	names := slices.Sorted(maps.Keys(settings.Servers))
	offered, failed := make([][]mcp.Tool, len(names)), make([]error, len(names))
	var listing sync.WaitGroup
	for i, name := range names {
		listing.Go(func() { offered[i], failed[i] = d.servers.List(ctx, loaded, name) })
	}
	listing.Wait()
	for name, tool := range settings.Tools {
		tools = append(tools, hosttool.Describe(name, tool))
	}
	for i, server := range names {
		if failed[i] != nil {
			problems = append(problems, masker.Mask(failed[i].Error()))
			d.log.Warn("the bridge lacks a server's tools", "server", server, "error", problems[len(problems)-1])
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
func (d *door) call(ctx context.Context, name string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	loaded, err := d.link.Config()
	if err != nil {
		return nil, err
	}
	settings, shortName := &loaded.Config.Bridge, text.Shorten(name, maxQuoted)
	d.servers.Retain(settings.Servers)
	var p plan
	release := func() {}
	defer func() { release() }()
	out, err := service.Perform(ctx, d.link, service.Step[output]{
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
				p, err = d.planProxied(ctx, loaded, name, arguments)
			}
			if err != nil {
				return action, err
			}
			action.Subject, action.Detail, action.Digest = name+" "+string(p.arguments), p.target, gate.Digest(name, string(p.arguments), p.target)
			// The slot comes before the gate, so that a call which gets none does not use up its approval.
			select {
			case d.slots <- struct{}{}:
				release = func() { <-d.slots }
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
