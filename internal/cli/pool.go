package cli

import (
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
)

func (a *app) poolCommand() *cobra.Command {
	list := func(cmd *cobra.Command, _ []string) error {
		return a.withService(cmd.Context(), func(svc *service.Service) error {
			pools, err := svc.Pools(cmd.Context(), a.caller())
			if err != nil {
				return err
			}
			result := struct {
				Pools []service.Pool `json:"pools"`
			}{append([]service.Pool{}, pools...)}
			return a.show(result, func(w io.Writer) { writePools(w, pools) })
		})
	}
	cmd := &cobra.Command{
		Use:     "pool",
		Short:   "List, add and remove the places where sandboxes run",
		Example: "  sandbox-mcp pool",
		Args:    needs(0, 0),
		RunE:    list,
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the pools", Example: "  sandbox-mcp pool list", Args: needs(0, 0), RunE: list},
		a.poolAddCommand(), a.poolRemoveCommand(),
	)
	return cmd
}

func (a *app) poolAddCommand() *cobra.Command {
	var pool service.Pool
	cmd := &cobra.Command{
		Use:     "add NAME",
		Short:   "Add a pool",
		Example: "  sandbox-mcp pool add big --provider docker --address tcp://builder:2376 --max-total 20",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			pool.Name = args[0]
			return a.withService(cmd.Context(), func(svc *service.Service) error {
				if err := svc.AddPool(cmd.Context(), a.caller(), pool); err != nil {
					return err
				}
				return a.show(pool, func(w io.Writer) { writeLine(w, "Added the pool %s.", pool.Name) })
			})
		},
	}
	choiceFlag(cmd, &pool.Provider, "provider", "its provider (default: the configured one)",
		config.ProviderAuto, config.ProviderNative, config.ProviderDocker, config.ProviderKubernetes, config.ProviderLocal)
	cmd.Flags().StringVar(&pool.Address, "address", "", "the engine's `address`")
	cmd.Flags().IntVar(&pool.MaxTotal, "max-total", 0, "the most sandboxes in it (default: no limit)")
	cmd.Flags().IntVar(&pool.MaxPerUser, "max-per-user", 0, "the most sandboxes of one user in it (default: no limit)")
	return cmd
}

func (a *app) poolRemoveCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "remove NAME",
		Aliases: []string{"rm"},
		Short:   "Remove a pool",
		Example: "  sandbox-mcp pool remove big",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withService(cmd.Context(), func(svc *service.Service) error {
				if err := svc.RemovePool(cmd.Context(), a.caller(), args[0], force); err != nil {
					return err
				}
				result := struct {
					Name string `json:"name"`
				}{args[0]}
				return a.show(result, func(w io.Writer) { writeLine(w, "Removed the pool %s.", args[0]) })
			})
		},
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "even if sandboxes run in it")
	return cmd
}

func writePools(w io.Writer, pools []service.Pool) {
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
		provider := providerOf(service.Sandbox{Provider: p.Provider, Unisolated: p.Provider == config.ProviderLocal})
		rows = append(rows, []string{p.Name, provider, strconv.Itoa(p.Sandboxes), limit(p.MaxTotal), limit(p.MaxPerUser), p.Address})
	}
	writeTable(w, rows)
}
