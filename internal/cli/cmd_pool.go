package cli

import (
	"context"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
)

func newPoolCommand(g *globals) *cobra.Command {
	list := func(cmd *cobra.Command, _ []string) error { return runPoolList(cmd.Context(), g) }
	cmd := &cobra.Command{
		Use:     "pool",
		Short:   "List, add and remove the places where sandboxes run",
		Example: "  sandbox-mcp pool",
		Args:    needs(0, 0),
		RunE:    list,
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the pools", Example: "  sandbox-mcp pool list", Args: needs(0, 0), RunE: list},
		newPoolAddCommand(g), newPoolRemoveCommand(g),
	)
	return cmd
}

func runPoolList(ctx context.Context, g *globals) error {
	pools, err := g.service().Pools(ctx, g.caller())
	if err != nil {
		return err
	}
	loaded, err := g.service().Config(g.caller())
	if err != nil {
		return err
	}
	result := struct {
		Pools []service.Pool `json:"pools"`
	}{append([]service.Pool{}, pools...)}
	return g.show(result, func(w io.Writer) { writePools(w, &loaded.Config, pools) })
}

func newPoolAddCommand(g *globals) *cobra.Command {
	var pool service.Pool
	cmd := &cobra.Command{
		Use:     "add NAME",
		Short:   "Add a pool",
		Example: "  sandbox-mcp pool add big --provider docker --address tcp://builder:2376 --max-total 20",
		Args:    needs(1, 1),
		RunE:    func(cmd *cobra.Command, args []string) error { return runPoolAdd(cmd.Context(), g, pool, args[0]) },
	}
	providers := []string{config.ProviderAuto}
	for _, kind := range service.Providers {
		providers = append(providers, kind.Name)
	}
	choiceFlag(cmd, &pool.Provider, "provider", "its provider (default: the configured one)", providers...)
	cmd.Flags().StringVar(&pool.Address, "address", "", "the engine's `address`")
	cmd.Flags().IntVar(&pool.MaxTotal, "max-total", 0, "the most sandboxes in it (default: no limit)")
	cmd.Flags().IntVar(&pool.MaxPerUser, "max-per-user", 0, "the most sandboxes of one user in it (default: no limit)")
	return cmd
}

func runPoolAdd(ctx context.Context, g *globals, pool service.Pool, name string) error {
	pool.Name = name
	if err := g.service().AddPool(ctx, g.caller(), pool); err != nil {
		return err
	}
	return g.show(pool, func(w io.Writer) { writeLine(w, "Added the pool %s.", pool.Name) })
}

func newPoolRemoveCommand(g *globals) *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "remove NAME",
		Aliases: []string{"rm"},
		Short:   "Remove a pool",
		Example: "  sandbox-mcp pool remove big",
		Args:    needs(1, 1),
		RunE:    func(cmd *cobra.Command, args []string) error { return runPoolRemove(cmd.Context(), g, args[0], force) },
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "even if sandboxes run in it")
	return cmd
}

func runPoolRemove(ctx context.Context, g *globals, name string, force bool) error {
	if err := g.service().RemovePool(ctx, g.caller(), name, force); err != nil {
		return err
	}
	result := struct {
		Name string `json:"name"`
	}{name}
	return g.show(result, func(w io.Writer) { writeLine(w, "Removed the pool %s.", name) })
}

func writePools(w io.Writer, c *config.Config, pools []service.Pool) {
	limit := func(n int) string {
		if n == 0 {
			return "-"
		}
		return strconv.Itoa(n)
	}
	rows := [][]string{{"NAME", "PROVIDER", "SANDBOXES", "MAX TOTAL", "MAX PER USER", "ADDRESS"}}
	for _, p := range pools {
		if p.Default {
			p.Name += " (default)"
		}
		provider := providerOf(service.Sandbox{Provider: p.Provider, Unisolated: service.Unisolated(c, config.Pool{Provider: p.Provider})})
		rows = append(rows, []string{p.Name, provider, strconv.Itoa(p.Sandboxes), limit(p.MaxTotal), limit(p.MaxPerUser), p.Address})
	}
	writeTable(w, rows)
}
