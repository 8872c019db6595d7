package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/cli/doctor"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

type doctorOptions struct{ fix, yes bool }

func newDoctorCommand(g *globals) *cobra.Command {
	var opts doctorOptions
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that sandboxes can run here, and say how to mend what is wrong",
		Long: `Check each provider, and name the one that would be used. Then report the limits, toolchains and caches that a
sandbox gets, the inotify limits, the disk and the configuration. Exits with 1 if sandboxes cannot run.

With --fix, show each remedy that is a command, ask, run it, and check again. That covers Ubuntu's AppArmor profile,
kernel settings and the state folder's mode. What to trust, show to a sandbox or delete stays your decision.`,
		Example: "  sandbox-mcp doctor\n  sandbox-mcp doctor --fix\n  sandbox-mcp doctor --json",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runDoctor(cmd.Context(), g, opts) },
	}
	cmd.Flags().BoolVar(&opts.fix, "fix", false, "carry out the remedies, after asking")
	cmd.Flags().BoolVarP(&opts.yes, "yes", "y", false, "with --fix, do not ask")
	return cmd
}

func runDoctor(ctx context.Context, g *globals, opts doctorOptions) error {
	if opts.yes && !opts.fix {
		return errs.InvalidArgument.Errorf("--yes answers the questions of --fix; give both, or neither")
	}
	places, err := config.Locate(g.flags)
	if err != nil {
		return err
	}
	in := doctor.Input{Places: places, System: os.DirFS("/")}
	if in.Binary, err = os.Executable(); err != nil {
		return err
	}
	if resolved, err := filepath.EvalSymlinks(in.Binary); err == nil {
		in.Binary = resolved
	}
	in.Config, in.ConfigError = config.Load(places)
	loaded := in.Config
	if in.ConfigError != nil {
		// The machine can still be examined, as the defaults would use it.
		in.Config, loaded = nil, &config.Loaded{Config: config.Default(), Places: places}
	}
	in.Providers = providersToExamine(loaded)

	report := doctor.Run(ctx, in)
	var unmended error
	if opts.fix {
		report, unmended = runFixes(ctx, g, in.Binary, report, opts.yes)
	}
	if err := cmp.Or(g.show(report, report.Write), unmended); err != nil || report.OK {
		return err
	}
	return exitStatus(exitFailure)
}

// runFixes offers each fix of a report, and returns the report as it is afterwards. It gives an error if nobody could be
// asked, or if a fix that ran did not work.
func runFixes(ctx context.Context, g *globals, binary string, report doctor.Report, yes bool) (doctor.Report, error) {
	if len(report.Fixable()) == 0 {
		g.note("There is nothing that --fix can mend.")
		return report, nil
	}
	var ran []string
	for _, f := range report.Fixable() {
		shown := text.Visible(fmt.Sprintf("%s: %s\nThe remedy is to run:\n\n%s\n\n", f.Subject, f.Detail, f.Fix))
		if yes {
			fmt.Fprint(g.stderr, shown)
		} else {
			answer, err := g.ask(ctx, shown+"Run it? [y/N] ")
			if errors.Is(err, errNoAnswer) {
				err = errs.ApprovalRequired.Errorf("nobody answered on a terminal; read the remedies, then run `%s doctor --fix --yes`", program)
			}
			if err != nil {
				return report, err
			}
			if !isYes(answer) {
				continue
			}
		}
		script := exec.CommandContext(ctx, "/bin/sh", "-ec", f.Fix)
		script.Stdout, script.Stderr = g.stderr, g.stderr
		if err := script.Run(); err != nil {
			g.note("That failed: %v.", err)
		}
		ran = append(ran, f.Subject)
	}
	if len(ran) == 0 {
		return report, nil
	}

	// An AppArmor profile holds only for processes that start after it is loaded, so a new one examines the machine.
	again := exec.CommandContext(ctx, binary, append(slices.Clone(os.Args[1:]), "--fix=false", "--yes=false", "--json")...)
	again.Stderr = g.stderr
	output, errRun := again.Output() // It exits with 1 if sandboxes still cannot run.
	var after doctor.Report
	if err := json.Unmarshal(output, &after); err != nil {
		return report, errs.Unavailable.Errorf("cannot check the remedies: %w; run `%s doctor`", cmp.Or(errRun, err), program)
	}
	var left []string
	for _, f := range after.Fixable() {
		if slices.Contains(ran, f.Subject) {
			left = append(left, f.Subject)
		}
	}
	if len(left) > 0 {
		return after, errs.Unavailable.Errorf("the remedy for %s did not work; see what it printed, and docs/troubleshooting.md", strings.Join(left, " and "))
	}
	g.note("Mended: %s. Restart any sandbox-mcp server that is running.", strings.Join(ran, ", "))
	return after, nil
}

// providersToExamine returns every provider as the default pool would use it, and then the other pools.
// A provider that runs elsewhere, such as on a cluster, is contacted only if the configuration names it.
func providersToExamine(loaded *config.Loaded) (all []doctor.Provider) {
	pools := loaded.Config.Pools
	if len(pools) == 0 {
		pools = []config.Pool{{Provider: loaded.Config.Provider}}
	}
	for _, kind := range service.Providers {
		candidate := kind.Name == pools[0].Provider || kind.Properties.Auto && pools[0].Provider == config.ProviderAuto
		pool := config.Pool{Provider: kind.Name}
		if candidate {
			pool.Address = pools[0].Address
		} else if !kind.Properties.Auto && !kind.Properties.OnHost {
			continue
		}
		p := providerOfPool(loaded, pool)
		p.Candidate = candidate
		all = append(all, p)
	}
	for _, pool := range pools[1:] {
		if pool.Provider != config.ProviderAuto {
			p := providerOfPool(loaded, pool)
			p.Name = "pool " + pool.Name
			all = append(all, p)
		}
	}
	return all
}

// An inspector is a provider that runs native sandboxes, here or on another machine.
type inspector interface {
	Inspect(ctx context.Context, project string, limits provider.Resources) (native.Inspection, error)
}

func providerOfPool(loaded *config.Loaded, pool config.Pool) doctor.Provider {
	kind := service.Providers.Get(pool.Provider)
	kind.Properties = kind.PropertiesOf(kind.EngineAt(&loaded.Config, pool.Address))
	p := doctor.Provider{Name: pool.Provider, Unisolated: kind.Properties.Unisolated}
	p.Slow = pool.Provider == config.ProviderSSH || pool.Provider == config.ProviderCommand
	var spec provider.Spec
	if kind.Properties.RunsImage {
		image, why, err := sandbox.ChooseImage(loaded, kind)
		spec.Image, p.Image = image, func() (string, string, error) { return image, why, err }
	}
	p.Check = func(ctx context.Context) error {
		opened, err := service.OpenProvider(loaded, pool)
		if err != nil {
			return err
		}
		defer opened.Close()
		return opened.Check(ctx, spec)
	}
	if pool.Provider == config.ProviderNative || pool.Provider == config.ProviderSSH {
		p.Inspect = func(ctx context.Context) (native.Inspection, error) {
			opened, err := service.OpenProvider(loaded, pool)
			if err != nil {
				return native.Inspection{}, err
			}
			defer opened.Close()
			r := loaded.Config.Resources
			limits := provider.Resources{Memory: int64(r.Memory), CPUs: r.CPUs, PIDs: r.PIDs}
			return opened.(inspector).Inspect(ctx, loaded.Config.Workspace.Source.Path, limits)
		}
	}
	return p
}
