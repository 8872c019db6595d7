package cli

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/text"
)

func newApprovalsCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "approvals",
		Short:   "Show what waits for your approval",
		Long:    "Show, in full, each action of this project that waits for your approval.",
		Example: "  sandbox-mcp approvals",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runApprovals(cmd.Context(), g) },
	}
}

func runApprovals(ctx context.Context, g *globals) error {
	waiting, err := g.service().Approvals(ctx, g.caller())
	if err != nil {
		return err
	}
	ofTenants, err := g.service().TenantApprovals(ctx, g.caller())
	if err != nil {
		return err
	}
	waiting = append(waiting, ofTenants...)
	elsewhere, err := g.service().WorktreeApprovals(ctx, g.caller())
	if err != nil {
		return err
	}
	result := struct {
		Approvals []gate.Approval `json:"approvals"`
		Worktrees map[string]int  `json:"worktrees,omitempty"` // how many wait in each of the other checkouts
	}{append([]gate.Approval{}, waiting...), elsewhere}
	return g.show(result, func(w io.Writer) {
		if len(waiting) > 0 || len(elsewhere) == 0 {
			writeApprovals(w, waiting)
		}
		for _, folder := range slices.Sorted(maps.Keys(elsewhere)) {
			writeLine(w, "The checkout %s has %s waiting: see `%s --project %s approvals`.", folder, text.Count(elsewhere[folder], "approval"), program, text.Quote(folder))
		}
	})
}

func newApproveCommand(g *globals) *cobra.Command {
	var always bool
	cmd := &cobra.Command{
		Use:   "approve ID",
		Short: "Let an action that waits run",
		Long: `Let an action that waits run once, when the agent tries it again. The approval of a connection covers its
host and port for the life of the sandbox and its forks. A connection that you refused can still be approved, by the id
in the audit log.`,
		Example:           "  sandbox-mcp approve 7k2m9qxd\n  sandbox-mcp approve 7k2m9qxd --always",
		Args:              needs(1, 1),
		ValidArgsFunction: complete(g, approvalIDs),
		RunE:              func(cmd *cobra.Command, args []string) error { return runApprove(cmd.Context(), g, args[0], always) },
	}
	cmd.Flags().BoolVar(&always, "always", false, "also allow exactly this from now on, in this project, by a rule in your own configuration")
	return cmd
}

func runApprove(ctx context.Context, g *globals, id string, always bool) error {
	approval, err := g.service().Approve(ctx, g.caller(), id, always)
	if err != nil {
		return err
	}
	return g.show(approval, func(w io.Writer) {
		writeAnswered(w, "Approved", approval)
		if always {
			writeLine(w, "From now on, this project allows %s.", strings.Join(approval.Always.Entries(), "; "))
		}
	})
}

func newDenyCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:               "deny ID",
		Short:             "Refuse an action that waits",
		Example:           "  sandbox-mcp deny 7k2m9qxd",
		Args:              needs(1, 1),
		ValidArgsFunction: complete(g, approvalIDs),
		RunE: func(cmd *cobra.Command, args []string) error {
			return perform(cmd.Context(), g, (*service.Service).Deny, args[0], func(w io.Writer, approval gate.Approval) {
				writeAnswered(w, "Denied", approval)
			})
		},
	}
}

func writeApprovals(w io.Writer, waiting []gate.Approval) {
	if len(waiting) == 0 {
		writeLine(w, "Nothing waits for approval.")
		return
	}
	for _, approval := range waiting {
		writeApproval(w, approval)
		fmt.Fprintln(w)
	}
	writeLine(w, "Answer with `%[1]s approve ID` or `%[1]s deny ID`.", program)
}

// writeApproval writes all that a person needs to decide. Nothing is cut.
func writeApproval(w io.Writer, approval gate.Approval) {
	writeLine(w, "%s  %s in the sandbox %s needs approval (expires %s)", approval.ID, approval.Tool, approval.Sandbox, stamp(approval.ExpiresAt))
	if approval.Tenant != "" {
		writeLine(w, "  for the user: %s", text.Line(approval.Tenant))
	}
	if approval.Question != "" {
		writeLine(w, "  %s", text.Line(approval.Question))
	}
	writeIndented(w, "  | ", approval.Subject)
	writeIndented(w, "  : ", approval.Detail)
	if approval.Command != "" {
		writeLine(w, "  for the command: %s", text.Line(approval.Command))
	}
	writeParts(w, approval.Parts)
	if !approval.Always.IsZero() {
		writeLine(w, "  always would allow %s", strings.Join(approval.Always.Entries(), "; "))
	}
}

func writeAnswered(w io.Writer, verb string, approval gate.Approval) {
	writeLine(w, "%s %s in the sandbox %s:", verb, approval.Tool, approval.Sandbox)
	writeIndented(w, "  | ", approval.Subject)
}
