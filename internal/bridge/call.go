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

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// listPatience keeps one server that hangs from costing a client, which waits 30 s, all its tools.
	listPatience = 20 * time.Second
	// lastWords is how long a call whose caller has gone may take to record what it did.
	lastWords = 10 * time.Second
	maxQuoted = 80
)

// list returns the tools in order of name, and what kept any server from giving its own.
func (d *door) list(ctx context.Context) (tools []mcp.Tool, problems []string) {
	tools = []mcp.Tool{}
	loaded, err := d.link.Config()
	if err != nil {
		return tools, []string{err.Error()}
	}
	settings := &loaded.Config.Bridge
	masker, _ := d.link.Maskers(ctx, loaded)
	d.servers.Retain(settings.Servers)
	ctx, cancel := context.WithTimeout(ctx, listPatience)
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
	// run notes how the call ended in the entry.
	run func(context.Context, *audit.Entry) (*mcp.CallToolResult, error)
}

// call runs a tool, if the gate lets it. Its result and its error are masked.
func (d *door) call(ctx context.Context, name string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	loaded, err := d.link.Config()
	if err != nil {
		return nil, err
	}
	masker, records := d.link.Maskers(ctx, loaded)
	result, err := d.admit(ctx, loaded, masker, records, name, arguments)
	if err != nil {
		return nil, maskedError{err, masker.MaskCut(err.Error())}
	}
	return result, nil
}

type maskedError struct {
	cause   error
	message string
}

func (e maskedError) Error() string { return e.message }
func (e maskedError) Unwrap() error { return e.cause }

func (d *door) admit(ctx context.Context, loaded *config.Loaded, masker, records *text.Masker, name string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	settings := &loaded.Config.Bridge
	d.servers.Retain(settings.Servers)
	_, isCommand := settings.Tools[name]
	if !isCommand && serverOf(settings, name) == "" {
		return nil, unknownTool(name, slices.Sorted(maps.Keys(settings.Tools)))
	}
	action := gate.Action{
		Scope: d.link.Scope, Client: clientName, Tool: text.Shorten(name, maxQuoted), Subject: name, Verdict: loaded.Policy.HostTool(name), Masker: records,
	}
	if action.Verdict.Decision == policy.Deny { // before a server is started on its account
		return nil, d.link.Gate.Check(ctx, action)
	}
	planner := d.planProxied
	if isCommand {
		planner = d.planCommand
	}
	p, err := planner(ctx, loaded, masker, name, arguments)
	if err != nil {
		return nil, err
	}
	action.Subject, action.Detail, action.Digest = name+" "+string(p.arguments), p.target, gate.Digest(name, string(p.arguments), p.target)
	select {
	case d.slots <- struct{}{}:
		defer func() { <-d.slots }()
	case <-time.After(p.timeout):
		return nil, errs.LimitExceeded.Errorf("this sandbox is already running %d tools on the host, which is the limit; call again later", maxCalls)
	case <-ctx.Done():
		return nil, errs.Unavailable.Errorf("%w", context.Cause(ctx))
	}
	if err := d.link.Gate.Check(ctx, action); err != nil {
		return nil, err
	}
	return d.carryOut(ctx, action, p)
}

func (d *door) carryOut(ctx context.Context, action gate.Action, p plan) (*mcp.CallToolResult, error) {
	entry := audit.Entry{
		Tenant: action.Tenant, Project: action.Project, Sandbox: action.Sandbox, Kind: audit.HostTool,
		Client: clientName, Tool: action.Tool, Subject: action.Masker.Mask(action.Subject),
	}
	limited, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	started := time.Now()
	result, err := p.run(limited, &entry)
	switch entry.DurationMS = time.Since(started).Milliseconds(); {
	case ctx.Err() != nil:
		err = errs.Unavailable.Errorf("the call was cancelled")
	case err != nil && errors.Is(limited.Err(), context.DeadlineExceeded):
		err = errs.LimitExceeded.Errorf("%s timed out after %s; the user can raise its timeout in the configuration", action.Tool, p.timeout)
	}
	if err != nil {
		entry.Detail = action.Masker.Mask(err.Error())
	}
	recording, stop := context.WithTimeout(context.WithoutCancel(ctx), lastWords)
	defer stop()
	if err := d.link.Store.Audit().Append(recording, entry); err != nil {
		d.log.Warn("the audit log lacks the end of a host tool's call", "tool", action.Tool, "error", err)
	}
	return result, err
}

func unknownTool(name string, known []string) error {
	remedy := "list the tools to see their names"
	if name = text.Shorten(name, maxQuoted); text.Nearest(name, known) != "" {
		remedy = fmt.Sprintf("did you mean %q?", text.Nearest(name, known))
	}
	return errs.NotFound.Errorf("the bridge has no tool %q; %s", name, remedy)
}
