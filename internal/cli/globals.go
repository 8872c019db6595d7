package cli

import (
	"context"
	"log/slog"
	"os"
	"time"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/tools/team"
)

const (
	// clientName stands for the command line in the audit log.
	clientName = "cli"

	// closeTimeout leaves room for the last checkpoint of a large workspace, and still ends a process
	// whose engine hangs.
	closeTimeout = 2 * time.Minute
)

// globals is what all commands share: the global flags, the standard streams and the service.
type globals struct {
	streams

	flags        config.Flags
	sandbox      string
	sandboxNamed bool          // --sandbox was given
	identity     auth.Identity // the user of a team's server for whom the operator acts, if any
	validated    bool          // the command line is known to be well formed

	svc *service.Service // nil until a command needs it
}

func newGlobals() *globals {
	return &globals{streams: streams{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}}
}

// caller is the person at the command line.
func (g *globals) caller() service.Caller {
	return service.Caller{Tenant: g.identity.Tenant(), Client: clientName, User: true, Sandbox: g.sandbox}
}

// namedSandbox returns the value of --sandbox, or "" if the flag was not given.
func (g *globals) namedSandbox() string {
	if !g.sandboxNamed {
		return ""
	}
	return g.sandbox
}

// service returns the service, and opens it on first use. [Main] closes it. The command's failure or
// interruption has no effect on a sandbox, unless the command uses [asRun].
func (g *globals) service() *service.Service {
	if g.svc == nil {
		g.svc = service.New(g.serviceOptions(g.logger(slog.LevelWarn)))
	}
	return g.svc
}

func (g *globals) serviceOptions(log *slog.Logger) service.Options {
	return bridge.Install(team.ClosingPreviews(service.Options{Flags: g.flags, Log: log}), buildVersion().Version)
}

// closeService closes the service if it is open, even when ctx has ended.
func (g *globals) closeService(ctx context.Context, ending sandbox.Ending) error {
	svc := g.svc
	if svc == nil {
		return nil
	}
	g.svc = nil
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	return svc.Close(ctx, ending)
}
