package cli

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/cli/doctor"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/service"
)

func newDoctorCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check that sandboxes can run here, and say how to mend what is wrong",
		Long: `Check each provider, and name the one that would be used. Then report the limits, toolchains and caches that a
sandbox gets, the inotify limits, the disk and the configuration. Exits with 1 if sandboxes cannot run.`,
		Example: "  sandbox-mcp doctor\n  sandbox-mcp doctor --json",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runDoctor(cmd.Context(), g) },
	}
}

func runDoctor(ctx context.Context, g *globals) error {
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
	if err := g.show(report, report.Write); err != nil || report.OK {
		return err
	}
	return exitStatus(exitFailure)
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

func providerOfPool(loaded *config.Loaded, pool config.Pool) doctor.Provider {
	p := doctor.Provider{Name: pool.Provider}
	p.Check = func(ctx context.Context) error {
		opened, err := service.OpenProvider(loaded, pool)
		if err != nil {
			return err
		}
		defer opened.Close()
		return opened.Check(ctx, provider.Spec{Image: loaded.Config.Image})
	}
	if pool.Provider == config.ProviderNative {
		p.Inspect = func(ctx context.Context) (native.Inspection, error) {
			opened, err := service.OpenProvider(loaded, pool)
			if err != nil {
				return native.Inspection{}, err
			}
			defer opened.Close()
			r := loaded.Config.Resources
			limits := provider.Resources{Memory: int64(r.Memory), CPUs: r.CPUs, PIDs: r.PIDs}
			return opened.(*native.Provider).Inspect(ctx, loaded.Config.Workspace.Source.Path, limits)
		}
	}
	return p
}
