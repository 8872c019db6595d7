package cli

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
)

// An operation has the shape of the service's methods, as in (*service.Service).Info.
type operation[Req, Res any] func(*service.Service, context.Context, service.Caller, Req) (Res, error)

// perform runs a command that makes one call and prints its result.
func perform[Req, Res any](ctx context.Context, g *globals, op operation[Req, Res], request Req, render func(io.Writer, Res)) error {
	result, err := call(ctx, g, op, request)
	if err != nil {
		return err
	}
	return g.show(result, func(w io.Writer) { render(w, result) })
}

// call makes one call as the user, with a progress bar, and asks in place if it needs approval.
func call[Req, Res any](ctx context.Context, g *globals, op operation[Req, Res], request Req) (Res, error) {
	return withApprovals(ctx, g, func(caller service.Caller, _ *progress) (Res, error) { return op(g.service(), ctx, caller, request) })
}

// withApprovals runs try. If that needs an approval, it asks the user at the terminal and runs try again.
// It does so after a no as well: the second try uses up the denial, which would otherwise refuse the
// user's next command. try must stop the progress bar before it prints.
func withApprovals[Res any](ctx context.Context, g *globals, try func(service.Caller, *progress) (Res, error)) (Res, error) {
	for {
		caller, bar := g.caller(), newProgress(g.stderr)
		if isTerminal(g.stderr) {
			caller.Progress = bar.update
		}
		caller.AsksOnTerminal = true
		caller.Ask = func(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
			bar.stop()
			return g.askBesideCommand(ctx, approval)
		}
		result, err := try(caller, bar)
		bar.stop()
		waiting, ok := errors.AsType[*gate.ApprovalError](err)
		if !ok {
			return result, err
		}
		errAsk := askApproval(ctx, g, waiting.Approval)
		if errors.Is(errAsk, errNoAnswer) {
			return result, err
		}
		if errAsk != nil {
			return result, errAsk
		}
	}
}

// askApproval lets the user approve or deny an action at the terminal.
func askApproval(ctx context.Context, g *globals, approval gate.Approval) error {
	var question strings.Builder
	writeApproval(&question, approval)
	if approval.Always.IsZero() {
		question.WriteString("Approve? [y/N] ")
	} else {
		question.WriteString("Approve? [y/N/always] ")
	}
	answer, err := g.ask(ctx, question.String())
	if err != nil {
		return err
	}
	always := !approval.Always.IsZero() && (answer == "a" || answer == "always")
	if always || isYes(answer) {
		_, err = g.service().Approve(ctx, g.caller(), approval.ID, always)
	} else {
		_, err = g.service().Deny(ctx, g.caller(), approval.ID)
	}
	return err
}

// askBesideCommand asks about something that a running command does. The user may be typing to that command, so only a
// clear answer counts.
func (s *streams) askBesideCommand(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
	choices := "[y]es"
	if approval.Tool == gate.ToolConnect {
		choices += " for this sandbox"
	}
	if !approval.Always.IsZero() {
		choices += ", [a]lways in this project"
	}
	choices = "Approve? " + choices + ", [n]o: "
	var question strings.Builder
	question.WriteString("\n")
	writeApproval(&question, approval)

	defer s.terminal.borrow()()
	for shown := question.String() + choices; ; shown = choices {
		answer, err := s.ask(ctx, shown)
		switch {
		case err != nil:
			return gate.Dismissed, err
		case isYes(answer):
			return gate.Yes, nil
		case answer == "n" || answer == "no":
			return gate.No, nil
		case (answer == "a" || answer == "always") && !approval.Always.IsZero():
			return gate.Always, nil
		}
	}
}

// asRun does work as a run, whose ending the sandbox's lifecycle acts on. A signal aborts the run.
// The service must not be open yet.
func asRun(ctx context.Context, g *globals, work func() error) error {
	options := g.serviceOptions(g.logger(slog.LevelWarn))
	options.Run = true
	g.svc = service.New(options)
	err := work()

	var ending sandbox.Ending
	_, exited := errors.AsType[exitStatus](err)
	if interruptedBy(ctx) != 0 {
		ending.Aborted = true
	} else if !exited && !g.stdoutClosed(err) {
		ending.Err = err
	}
	if errClose := g.closeService(ctx, ending); errClose != nil {
		// It is only reported, so that the exit code stays the command's.
		g.note("%s: %s", program, errClose)
	}
	return err
}
