package tools

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"runtime/debug"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools/elicit"
	"sandbox-mcp/internal/tools/reply"
)

func definitions() []tool {
	return []tool{
		execTool(), processTool(), readTool(), writeTool(), editTool(), searchTool(), snapshotTool(),
		restoreTool(), historyTool(), diffTool(), applyTool(), pullTool(), sandboxTool(), previewTool(),
	}
}

// Names lists the tools.
func Names() (names []string) {
	for _, t := range definitions() {
		names = append(names, t.name)
	}
	return names
}

// An effect is what a tool may do, as its annotations tell it.
type effect uint8

const (
	readOnly    effect = 1 << iota
	destructive        // it may overwrite or delete, and not only add
	idempotent
	openWorld
)

// A spec is the part of a tool that a client sees.
type spec struct {
	name        string
	description string
	effect      effect
	params      []param // besides the sandbox, which every tool takes
}

// A tool is a spec together with its input and output types and its handler.
type tool struct {
	spec
	input, output reflect.Type // the reference page lists the output's fields
	// bind checks the arguments, and returns the call, which may run more than once.
	bind func(json.RawMessage) (invocation, error)
}

type invocation func(context.Context, *service.Service, service.Caller) (*mcp.CallToolResult, error)

type noticed interface{ Noticed() []string }

// define makes a tool from its description, the operation that it runs, and the rendering of the result. The
// operation's request is the tool's typed input: each of s.params names one of its JSON fields.
func define[In any, Out noticed](
	s spec,
	run func(*service.Service, context.Context, service.Caller, In) (Out, error),
	render func(*printer, In, Out),
) tool {
	s.params = append(s.params, param{name: "sandbox", doc: "Sandbox name, if not the default"})
	t := tool{spec: s, input: reflect.TypeFor[In](), output: reflect.TypeFor[Out]()}
	fields := fieldsOf(t.input)
	t.bind = func(arguments json.RawMessage) (invocation, error) {
		var in In
		if err := s.decode(arguments, fields, reflect.ValueOf(&in).Elem()); err != nil {
			return nil, err
		}
		return func(ctx context.Context, svc *service.Service, caller service.Caller) (*mcp.CallToolResult, error) {
			capWait(ctx, in)
			out, err := run(svc, ctx, caller, in)
			if err != nil {
				return nil, err
			}
			var p printer
			render(&p, in, out)
			result := reply.Success(p.String(), out, out.Noticed()...)
			result.Content = append(result.Content, p.images...)
			return result, nil
		}, nil
	}
	return t
}

func (t tool) describe() mcp.Tool {
	described := mcp.NewToolWithRawSchema(t.name, t.description, t.schema(fieldsOf(t.input)))
	has := func(e effect) *bool { return new(t.effect&e != 0) }
	described.Annotations = mcp.ToolAnnotation{ReadOnlyHint: has(readOnly), DestructiveHint: has(destructive), OpenWorldHint: has(openWorld)}
	if t.effect&idempotent != 0 {
		described.Annotations.IdempotentHint = has(idempotent)
	}
	// Claude Code otherwise hides a tool behind a search, and the model takes the built-in one.
	described.Meta = &mcp.Meta{}
	described.Meta.SetMetaField("anthropic/alwaysLoad", true)
	return described
}

func (s *Server) handler(t tool) server.ToolHandlerFunc {
	return func(ctx context.Context, request mcp.CallToolRequest) (result *mcp.CallToolResult, _ error) {
		defer func() {
			if cause := recover(); cause != nil {
				s.options.Log.Error("a tool panicked", "tool", t.name, "cause", fmt.Sprint(cause), "stack", string(debug.Stack()))
				result = reply.Failure(errs.Internal.Errorf("%s failed on a bug, which the server's log describes; please report it", t.name))
			}
		}()
		result, err := s.call(ctx, t, request)
		if err != nil {
			return reply.Failure(err), nil
		}
		return result, nil
	}
}

func (s *Server) call(ctx context.Context, t tool, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	if err := ctx.Err(); err != nil {
		return nil, errs.Unavailable.Errorf("the call was cancelled before it began: %w", err)
	}
	invoke, err := t.bind(request.Params.RawArguments)
	if err != nil {
		return nil, err
	}
	caller := s.caller(ctx)
	if s.options.Caller != nil {
		return s.run(ctx, caller, request, invoke), nil
	}

	// The one local client's roots say which project the call is for.
	if question := askForRoots(ctx, request); question != nil {
		return question, nil
	}
	here, err := s.follower.locate(request)
	if err != nil {
		return nil, err
	}
	caller.WorkDir = here.workDir
	result := s.run(ctx, caller, request, invoke)
	switch {
	case !result.NeedsInput() && ctx.Err() == nil: // The model reads neither a question nor a cancelled call's result.
		reply.AddNotices(result, s.follower.notices(ctx, here))
	case result.NeedsInput() && elicit.ClientOf(ctx).Capabilities.Roots != nil:
		// The request that brings the answer must name its project too.
		result.InputRequests[rootsInput] = mcp.NewRootsInputRequest()
	}
	return result, nil
}

// run runs a call whose caller is known, with its progress and its approval.
func (s *Server) run(ctx context.Context, caller service.Caller, request mcp.CallToolRequest, invoke invocation) *mcp.CallToolResult {
	if meta := request.Params.Meta; meta != nil && meta.ProgressToken != nil {
		progress := startProgress(ctx, s.mcp, meta.ProgressToken)
		defer progress.stop()
		caller.Progress = progress.report
	}
	result, err := s.calls.Run(ctx, caller, request, func(ctx context.Context, caller service.Caller) (*mcp.CallToolResult, error) {
		return elicit.Run(ctx, s.service, caller, request, func() (*mcp.CallToolResult, error) { return invoke(ctx, s.service, caller) })
	})
	if err != nil {
		return reply.Failure(err)
	}
	return result
}
