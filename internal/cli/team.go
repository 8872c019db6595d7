package cli

import (
	"context"
	"errors"
	"log/slog"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools/team"
)

func webFlags(o *team.Options) *pflag.FlagSet {
	o.DrainTimeout = team.DefaultDrainTimeout
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringVar(&o.Address, "http", "", "serve a team over HTTP at this `address`, such as 127.0.0.1:8080")
	flags.StringVar(&o.TLSCert, "tls-cert", "", "the `file` with the certificate chain, in PEM; read again when it changes")
	flags.StringVar(&o.TLSKey, "tls-key", "", "the `file` with its private key")
	flags.BoolVar(&o.PlainHTTP, "plain-http", false, "do without TLS beyond the loopback, as behind a proxy that speaks it")
	flags.StringArrayVar(&o.PublicURLs, "public-url", nil, "a `URL` under which clients reach the server; can be repeated")
	flags.StringVar(&o.PreviewURL, "preview-url", "", "the wildcard `URL` of previews, such as https://*.preview.example.net")
	flags.StringVar(&o.Metrics, "metrics", "", "serve /metrics and the probes at this `address`, without TLS or tokens")
	flags.Float64Var(&o.Rate, "rate", team.DefaultRate, "how many `requests` a second each user may send to this replica")
	flags.IntVar(&o.Burst, "burst", team.DefaultBurst, "how many `requests` may come at once, beyond that rate")
	flags.Var(durationValue{&o.DrainDelay}, "drain-delay", "how long to serve on after a signal, while /readyz fails")
	flags.Var(durationValue{&o.DrainTimeout}, "drain-timeout", "how long then to wait for the calls at work")
	flags.BoolVar(&o.AllowUnisolated, "allow-unisolated", false, "permit the provider local, with which every user can reach this machine and the others' work")
	return flags
}

func addWebFlags(cmd *cobra.Command, o *team.Options) { cmd.Flags().AddFlagSet(webFlags(o)) }

// webFlagsGiven counts any of them, so that none is ignored in silence.
func webFlagsGiven(cmd *cobra.Command) (given bool) {
	webFlags(&team.Options{}).VisitAll(func(flag *pflag.Flag) { given = given || cmd.Flags().Changed(flag.Name) })
	return given
}

func (a *app) serveTeam(ctx context.Context, web team.Options, tunnel bool) error {
	if web.Address == "" {
		return errs.InvalidArgument.Errorf("the flags of the HTTP server need its address; add --http HOST:PORT")
	}
	web.Version, web.Sandbox, web.Log = buildVersion().Version, a.sandbox, slog.New(slog.NewJSONHandler(a.stderr, nil))
	server, err := team.New(web)
	if err != nil {
		return err
	}
	svc := service.New(server.Equip(a.serviceOptionsWith(web.Log)))
	open := a.besideTunnel(tunnel, func(ctx context.Context, svc *service.Service, _ *slog.Logger) error { return server.Serve(ctx, svc) })
	return errors.Join(open(ctx, svc, web.Log), closeService(ctx, svc, sandbox.Ending{}))
}
