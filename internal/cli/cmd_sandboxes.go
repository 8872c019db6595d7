package cli

import (
	"cmp"
	"context"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func newLsCommand(g *globals) *cobra.Command {
	request := service.ListRequest{DiskUse: true}
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the project's sandboxes",
		Long:    "List the project's sandboxes. DISK is what their checkpoints and their own files take.",
		Example: "  sandbox-mcp ls\n  sandbox-mcp ls --label team=web --json",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return perform(cmd.Context(), g, (*service.Service).List, request, writeSandboxes)
		},
	}
	cmd.Flags().StringVar(&request.Pool, "pool", "", "only those in the pool of this `name`")
	cmd.Flags().Var(pairsValue{to: &request.Labels}, "label", "only those with this label (repeatable)")
	return cmd
}

func newInfoCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:               "info [NAME]",
		Short:             "Describe a sandbox",
		Example:           "  sandbox-mcp info\n  sandbox-mcp info try-2",
		Args:              needs(0, 1),
		ValidArgsFunction: complete(g, sandboxNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			return perform(cmd.Context(), g, (*service.Service).Info, service.Target{Sandbox: optional(args)}, writeSandbox)
		},
	}
}

func newKeyCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "key [NAME]",
		Short: "Print a sandbox's key",
		Long: `Print a sandbox's key, which names its folder, container or pod. It follows from the name, the project,
the configuration and the store, so the sandbox need not exist.`,
		Example:           `  docker stats "$(docker ps --quiet --filter name="$(sandbox-mcp key)")"`,
		Args:              needs(0, 1),
		ValidArgsFunction: complete(g, sandboxNames),
		RunE:              func(cmd *cobra.Command, args []string) error { return runKey(cmd.Context(), g, optional(args)) },
	}
}

func runKey(ctx context.Context, g *globals, name string) error {
	name = cmp.Or(name, g.sandbox)
	key, err := g.service().KeyOf(ctx, g.caller(), service.Target{Sandbox: name})
	if err != nil {
		return err
	}
	result := struct {
		Name string `json:"name"`
		Key  string `json:"key"`
	}{name, key}
	return g.show(result, func(w io.Writer) { writeLine(w, "%s", key) })
}

func writeSandboxes(w io.Writer, result service.ListResult) {
	rows := [][]string{{"NAME", "STATUS", "PROVIDER", "LIFECYCLE", "PROCESSES", "DISK", "LAST USED"}}
	for _, s := range result.Sandboxes {
		rows = append(rows, []string{s.Name, s.Status, providerOf(s), s.Lifecycle, strconv.Itoa(s.Processes), text.Size(s.DiskBytes), stamp(s.LastUsedAt)})
	}
	writeTable(w, rows)
}

func writeSandbox(w io.Writer, s service.Sandbox) {
	rows := [][]string{
		{"name", s.Name}, {"key", s.Key}, {"status", s.Status}, {"provider", providerOf(s)}, {"image", s.Image},
		{"pool", s.Pool}, {"lifecycle", s.Lifecycle}, {"workspace", s.Root}, {"processes", strconv.Itoa(s.Processes)},
		{"limits", s.Limits.String()}, {"created", stamp(s.CreatedAt)}, {"last used", stamp(s.LastUsedAt)},
	}
	if s.DiskBytes > 0 {
		rows = append(rows, []string{"disk", text.Size(s.DiskBytes)})
	}
	for _, name := range slices.Sorted(maps.Keys(s.Labels)) {
		rows = append(rows, []string{"label", name + "=" + s.Labels[name]})
	}
	writeTable(w, slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
}

func providerOf(s service.Sandbox) string {
	if s.Unisolated {
		return s.Provider + " (no isolation)"
	}
	return s.Provider
}
