package tools

import (
	"context"
	"fmt"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	actionList    = "list"
	actionCreate  = "create"
	actionFork    = "fork"
	actionInfo    = "info"
	actionStop    = "stop"
	actionStart   = "start"
	actionDestroy = "destroy"
)

type sandboxInput struct {
	service.Target
	Action     string `json:"action"`
	Name       string `json:"name"`
	Checkpoint string `json:"checkpoint"`
	Pool       string `json:"pool"`
	Lifecycle  string `json:"lifecycle"`
}

// A sandboxOutput is one sandbox or the list.
type sandboxOutput struct {
	*service.Sandbox
	Sandboxes []service.Sandbox `json:"sandboxes,omitzero"`
	Notices   []string          `json:"notices,omitempty"`
}

func (o sandboxOutput) Noticed() []string { return o.Notices }

func sandboxTool() tool {
	return define(spec{
		name: "sandbox",
		description: "Manage sandboxes. fork copies one with its work, to try alternatives side by side; create starts from the project. " +
			"Pass the new name as sandbox to other tools. stop keeps the files; destroy deletes files and history.",
		effect: destructive,
		params: []param{
			{name: "action", required: true, enum: []string{actionList, actionCreate, actionFork, actionInfo, actionStop, actionStart, actionDestroy}},
			{name: "name", doc: "create, fork: the new sandbox's name"},
			{name: "checkpoint", doc: "fork: where to start (default now)"},
			{name: "pool", doc: "create, fork: a configured place to run"},
			{name: "lifecycle", enum: []string{
				config.LifecycleOneshot, config.LifecycleSession, config.LifecycleLongRunning, config.LifecyclePersistent,
			}},
		},
	}, manageSandbox, renderSandbox)
}

//nolint:revive // the order is that of a method expression of the service
func manageSandbox(svc *service.Service, ctx context.Context, caller service.Caller, in sandboxInput) (sandboxOutput, error) {
	target, err := in.target()
	if err != nil {
		return sandboxOutput{}, err
	}
	var sandbox service.Sandbox
	switch in.Action {
	case actionList:
		listed, err := svc.List(ctx, caller, service.ListRequest{Pool: in.Pool})
		return sandboxOutput{Sandboxes: listed.Sandboxes, Notices: listed.Notices}, err
	case actionCreate:
		sandbox, err = svc.Create(ctx, caller, service.CreateRequest{Name: in.Name, Pool: in.Pool, Lifecycle: in.Lifecycle})
	case actionFork:
		sandbox, err = svc.Fork(ctx, caller, service.ForkRequest{
			Target: target, Name: in.Name, Checkpoint: in.Checkpoint, Pool: in.Pool, Lifecycle: in.Lifecycle,
		})
	case actionInfo:
		sandbox, err = svc.Info(ctx, caller, target)
	case actionStop:
		sandbox, err = svc.Stop(ctx, caller, target)
	case actionStart:
		sandbox, err = svc.Start(ctx, caller, target)
	case actionDestroy:
		sandbox, err = svc.Destroy(ctx, caller, service.DestroyRequest{Target: target})
	}
	return sandboxOutput{Sandbox: &sandbox, Notices: sandbox.Notices}, err
}

// target returns the sandbox to act on, and refuses any argument that the action would ignore. Above all, a destroy
// that gives a name must never destroy the default sandbox instead.
func (in sandboxInput) target() (service.Target, error) {
	makes := in.Action == actionCreate || in.Action == actionFork
	var unused string
	switch {
	case in.Checkpoint != "" && in.Action != actionFork:
		unused = "checkpoint"
	case in.Lifecycle != "" && !makes:
		unused = "lifecycle"
	case in.Pool != "" && !makes && in.Action != actionList:
		unused = "pool"
	case makes || in.Name == "":
		return in.Target, nil
	case in.Action != actionList && (in.Sandbox == "" || in.Sandbox == in.Name):
		return service.Target{Sandbox: in.Name}, nil
	default:
		unused = "name"
	}
	return in.Target, errs.InvalidArgument.Errorf("the argument %q does not go with this call of action %q; leave it out", unused, in.Action)
}

func renderSandbox(p *printer, _ sandboxInput, out sandboxOutput) {
	if out.Sandbox != nil {
		p.line("%s", describeSandbox(*out.Sandbox))
	}
	for _, sandbox := range out.Sandboxes {
		p.line("%s", describeSandbox(sandbox))
	}
	if p.Len() == 0 {
		p.line("There are no sandboxes yet. The default one is made on first use.")
	}
}

func describeSandbox(sandbox service.Sandbox) string {
	if sandbox.Status == service.StatusDestroyed {
		return sandbox.Name + ": destroyed, with its history"
	}
	provider := sandbox.Provider
	if sandbox.Unisolated {
		provider += " (no isolation)"
	}
	if sandbox.Image != "" {
		provider += ", image " + text.Line(sandbox.Image)
	}
	var limits string
	if sandbox.Limits != (service.Limits{}) {
		limits = "; limits in force: " + sandbox.Limits.String()
	}
	return fmt.Sprintf("%s: %s, provider %s, lifecycle %s, processes %d, key %s%s",
		sandbox.Name, sandbox.Status, provider, sandbox.Lifecycle, sandbox.Processes, sandbox.Key, limits)
}

func previewTool() tool {
	return define(spec{
		name:        "preview",
		description: "Give the user a URL for a port on which a server in the sandbox listens. Start that server with exec and background.",
		effect:      idempotent,
		params: []param{
			{name: "port", required: true},
			{name: "protocol", doc: "Default http", enum: []string{"http", "tcp", "vnc"}},
			{name: "host_port", doc: "Only if the user asks for one"},
			{name: "close"},
		},
	}, (*service.Service).Preview, func(p *printer, request service.PreviewRequest, r service.PreviewResult) {
		if request.Close {
			p.line("Port %d of the sandbox has no preview now.", request.Port)
		} else {
			p.line("Port %d of the sandbox is at %s. If the sandbox stops, call preview again.", request.Port, r.URL)
		}
	})
}
