package cli

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools"
	"sandbox-mcp/internal/tools/team"
)

// spareThreads lets a team server run more goroutines at once than it has cores. Go would queue a light call behind
// others' heavy work, while the kernel lets a thread that has slept go first.
const spareThreads = 6

type serveOptions struct {
	http    bool // a flag of the HTTP server was given
	team    team.Options
	tunnel  bool
	scratch string
}

func newServeCommand(g *globals) *cobra.Command {
	var opts serveOptions
	httpFlags := teamFlags(&opts.team)
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the MCP server",
		Long: `Run the MCP server on standard input and output. An agent's client starts this command; see install.

Without --sandbox it takes the first of default, default-2, ... that no other agent is using. Without --project each
call goes to the project that the client is in, as its MCP roots say, or else to the one in which the server started.

Logs go to standard error. The end of the input, SIGINT and SIGTERM all finish the run in order.

With --http it serves a team at /mcp instead. Each request needs a token, which names its user; see token and
--oidc-issuer. Logs are then JSON, and a signal starts a drain.`,
		Example: `  sandbox-mcp serve
  sandbox-mcp serve --project ~/src/shop --sandbox review
  sandbox-mcp serve --http :8443 --tls-cert cert.pem --tls-key key.pem --public-url https://mcp.example.com:8443`,
		Args:        needs(0, 0),
		Annotations: map[string]string{stdoutIsProtocol: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			// Any of these flags counts, so that none is ignored in silence.
			httpFlags.VisitAll(func(flag *pflag.Flag) { opts.http = opts.http || flag.Changed })
			return runServe(cmd.Context(), g, opts)
		},
	}
	cmd.Flags().AddFlagSet(httpFlags)
	cmd.Flags().BoolVar(&opts.tunnel, "ngrok", false, "also open the bridge, and nothing else, through ngrok, with the token in $NGROK_AUTHTOKEN")
	cmd.Flags().StringVar(&opts.scratch, "scratch", "", "work on this `folder` while there is no project, instead of refusing calls")
	return cmd
}

func teamFlags(o *team.Options) *pflag.FlagSet {
	o.DrainTimeout, o.Memory = team.DefaultDrainTimeout, team.DefaultMemory
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringVar(&o.Address, "http", "", "serve a team over HTTP at this `address`, such as 127.0.0.1:8080")
	flags.StringVar(&o.TLSCert, "tls-cert", "", "the `file` with the certificate chain, in PEM; read again when it changes")
	flags.StringVar(&o.TLSKey, "tls-key", "", "the `file` with its private key")
	flags.BoolVar(&o.PlainHTTP, "plain-http", false, "do without TLS beyond the loopback, as behind a proxy that speaks it")
	flags.StringArrayVar(&o.PublicURLs, "public-url", nil, "a `URL` under which clients reach the server; can be repeated")
	flags.StringVar(&o.PreviewURL, "preview-url", "", "the wildcard `URL` of previews, such as https://*.preview.example.net")
	flags.StringVar(&o.SignIn.URL, "oidc-issuer", "", "let users sign in at the OpenID Connect issuer with this `URL`")
	flags.StringArrayVar(&o.SignIn.Audiences, "oidc-audience", nil, "an `audience` that access tokens may have (default: the server's URL, with /mcp); can be repeated")
	flags.StringArrayVar(&o.SignIn.Scopes, "oidc-scope", nil, "a `scope` that access tokens must have; can be repeated")
	flags.StringVar(&o.SignIn.UserClaim, "oidc-user-claim", "", "the `claim` that names the user (default: sub)")
	flags.StringVar(&o.SignIn.OrgClaim, "oidc-org-claim", "", "the `claim` that names the organisation (default: none)")
	flags.StringVar(&o.Metrics, "metrics", "", "serve /metrics and the probes at this `address`, without TLS or tokens")
	flags.Float64Var(&o.Rate, "rate", team.DefaultRate, "how many `requests` a second each user may send to this replica")
	flags.IntVar(&o.Burst, "burst", team.DefaultBurst, "how many `requests` may come at once, beyond that rate")
	flags.Var(sizeValue{&o.Memory}, "memory", "how much memory this replica's heavy work and large requests share")
	flags.Var(durationValue{&o.DrainDelay}, "drain-delay", "how long to serve on after a signal, while /readyz fails")
	flags.Var(durationValue{&o.DrainTimeout}, "drain-timeout", "how long then to wait for the calls at work")
	flags.BoolVar(&o.AllowUnisolated, "allow-unisolated", false, "permit a provider without isolation, such as local, with which every user can reach this machine and the others' work")
	return flags
}

func runServe(ctx context.Context, g *globals, opts serveOptions) error {
	switch {
	case g.identity.User != "":
		return errs.InvalidArgument.Errorf("a server's users come from their tokens; leave out --user and --org")
	case !opts.http && os.Getenv(launch.SecretVariable) != "":
		return launch.ServeNoTools(ctx, buildVersion().Version, g.stdin, g.stdout)
	case !opts.http:
		return serveStdio(ctx, g, opts)
	case opts.scratch != "":
		return errs.InvalidArgument.Errorf("--scratch is only for a server on standard input; leave it out")
	case opts.team.Address == "":
		return errs.InvalidArgument.Errorf("the flags of the HTTP server need its address; add --http HOST:PORT")
	}
	log := slog.New(slog.NewJSONHandler(g.stderr, nil))
	opts.team.Version, opts.team.Sandbox, opts.team.Log = buildVersion().Version, g.sandbox, log
	server, err := team.New(opts.team)
	if err != nil {
		return err
	}
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + spareThreads)
	}
	g.svc = service.New(server.ServiceOptions(g.serviceOptions(log)))
	return withTunnel(ctx, g, opts, log, func() error { return server.Serve(ctx, g.svc) })
}

// serveStdio serves one client until it leaves. Clients end their servers with a signal, so here a signal
// finishes the run and does not abort it.
func serveStdio(ctx context.Context, g *globals, opts serveOptions) error {
	if opts.scratch != "" && !filepath.IsAbs(opts.scratch) {
		return errs.InvalidArgument.Errorf("a client may start the server in any folder; give --scratch an absolute path")
	}
	log := g.logger(slog.LevelInfo)
	options := g.serviceOptions(log)
	options.Serving = true
	g.svc = service.New(options)
	err := withTunnel(ctx, g, opts, log, func() error {
		if isTerminal(g.stdin) {
			g.note("Waiting for an MCP client on standard input. To add this server to one, run `%s install`.", program)
		}
		return tools.ServeStdio(ctx, g.svc, tools.Options{
			Version: buildVersion().Version, Log: log, Sandbox: g.namedSandbox(), Project: g.flags.Project, Scratch: opts.scratch,
		}, g.stdin, g.stdout)
	})
	if g.stdoutClosed(err) {
		err = nil
	}
	return errors.Join(err, g.closeService(ctx, sandbox.Ending{Err: err}))
}

// withTunnel calls serve. With --ngrok it also keeps the bridge, and nothing else, open through ngrok
// until serve returns. If the tunnel ends earlier, the server goes on.
func withTunnel(ctx context.Context, g *globals, opts serveOptions, log *slog.Logger, serve func() error) error {
	if !opts.tunnel {
		return serve()
	}
	remote, err := openBridge(ctx, g, bridge.RemoteOptions{Tunnel: true, Log: log})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var closing sync.WaitGroup
	defer closing.Wait()
	defer cancel()
	closing.Go(func() {
		if err := awaitBridge(ctx, remote); err != nil {
			log.Warn("the bridge has closed", "error", err)
		}
	})
	file, err := saveAccess(g.service(), remote.Access)
	if err != nil {
		return err
	}
	defer os.Remove(file)
	log.Info("the bridge is open", "url", remote.Access.URL, "tokens", file)
	return serve()
}

// saveAccess writes the bridge's tokens to a file that only the user can read, and returns its path. They
// cannot be printed: standard output carries the protocol, and clients keep what goes to standard error.
func saveAccess(svc *service.Service, access bridge.Access) (string, error) {
	loaded, err := svc.Config(service.Caller{})
	if err != nil {
		return "", err
	}
	file, err := os.CreateTemp(loaded.Places.StateDir, "bridge-*.json")
	if err != nil {
		return "", err
	}
	if err := errors.Join(json.NewEncoder(file).Encode(access), file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return file.Name(), nil
}
