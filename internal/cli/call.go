package cli

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/tools/team"
)

const (
	// clientName stands for the command line in the audit log.
	clientName = "cli"

	// closeTimeout leaves room for the last checkpoint of a large workspace, and still ends a process
	// whose engine hangs.
	closeTimeout = 2 * time.Minute
)

// An operation has the shape of the service's methods, as in (*service.Service).Info.
type operation[Req, Res any] func(*service.Service, context.Context, service.Caller, Req) (Res, error)

// perform is the whole of a command that makes one call and prints its result.
func perform[Req, Res any](ctx context.Context, a *app, op operation[Req, Res], request Req, render func(io.Writer, Res)) error {
	return a.withService(ctx, func(svc *service.Service) error {
		result, err := call(ctx, a, svc, op, request)
		if err != nil {
			return err
		}
		defer a.notices(result)
		return a.show(result, func(w io.Writer) { render(w, result) })
	})
}

// call makes one call as the user, with a progress bar, and asks in place if it needs approval.
func call[Req, Res any](ctx context.Context, a *app, svc *service.Service, op operation[Req, Res], request Req) (result Res, err error) {
	err = a.attempt(ctx, svc, func(caller service.Caller, _ *progress) error {
		result, err = op(svc, ctx, caller, request)
		return err
	})
	return result, err
}

// attempt runs try, and runs it again each time that the user answers an approval that it needs.
// try must stop the progress bar before it prints.
func (a *app) attempt(ctx context.Context, svc *service.Service, try func(service.Caller, *progress) error) error {
	for {
		caller, bar := a.caller(), newProgress(a.stderr)
		if isTerminal(a.stderr) {
			caller.Progress = bar.update
		}
		err := try(caller, bar)
		bar.stop()
		waiting, ok := errors.AsType[*gate.ApprovalError](err)
		if !ok {
			return err
		}
		answered, errAsk := a.askApproval(ctx, svc, waiting.Approval)
		if errAsk != nil {
			return errAsk
		}
		if !answered {
			return err
		}
	}
}

// caller is the person at the command line.
func (a *app) caller() service.Caller {
	return service.Caller{Tenant: a.identity.Tenant(), Client: clientName, User: true, Sandbox: a.sandbox}
}

// withService lends work a service for a command that is not a run: its failure or interruption has
// no effect on a sandbox.
func (a *app) withService(ctx context.Context, work func(*service.Service) error) error {
	svc := service.New(a.serviceOptions())
	err := work(svc)
	return errors.Join(err, closeService(ctx, svc, sandbox.Ending{}))
}

// withRun lends work a service for a run, whose outcome the lifecycle acts on. A signal aborts it.
func (a *app) withRun(ctx context.Context, work func(*service.Service) error) error {
	options := a.serviceOptions()
	options.Run = true
	svc := service.New(options)
	err := work(svc)
	var outcome sandbox.Ending
	if _, exited := errors.AsType[exitStatus](err); interruptedBy(ctx) != 0 {
		outcome.Aborted = true
	} else if !exited && !a.readerLeft(err) {
		outcome.Err = err
	}
	if errClose := closeService(ctx, svc, outcome); errClose != nil {
		// The exit code stays the command's.
		a.note("%s: %s", program, errClose)
	}
	return err
}

func (a *app) serviceOptions() service.Options { return a.serviceOptionsWith(a.logger(slog.LevelWarn)) }

func (a *app) serviceOptionsWith(log *slog.Logger) service.Options {
	return bridge.Install(team.ClosingPreviews(service.Options{Flags: a.flags, Log: log}), buildVersion().Version)
}

func closeService(ctx context.Context, svc *service.Service, outcome sandbox.Ending) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	return svc.Close(ctx, outcome)
}

// logger writes to standard error. Its handler quotes whatever is not printable.
func (a *app) logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: level}))
}

// load reads the configuration, for a command that needs no sandbox.
func (a *app) load() (*config.Loaded, error) {
	places, err := config.Locate(a.flags)
	if err != nil {
		return nil, err
	}
	return config.Load(places)
}
