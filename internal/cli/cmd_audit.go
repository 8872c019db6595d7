package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/store/audit"
)

type auditOptions struct {
	service.AuditRequest
	age time.Duration
}

func newAuditCommand(g *globals) *cobra.Command {
	var opts auditOptions
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Show the record of decisions, approvals, commands and connections",
		Long: `Show the project's record of decisions, approvals, commands and connections, oldest first. It covers every
sandbox unless --sandbox names one. With --json each entry is one line.`,
		Example: `  sandbox-mcp audit --since 1h --decision deny
  sandbox-mcp audit --kind connection --json | jq -r .subject`,
		Args: needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return runAudit(cmd.Context(), g, opts) },
	}
	cmd.Flags().IntVarP(&opts.Limit, "limit", "n", 0, "only the newest this many")
	cmd.Flags().Var(durationValue{&opts.age}, "since", "only those of this last stretch of time")
	choiceFlag(cmd, &opts.Decision, "decision", "only those with this decision of the policy, or answer of a person", "allow", "ask", "deny", "approved", "denied")
	cmd.Flags().BoolVar(&opts.AllProjects, "all-projects", false, "those of every project")
	choiceFlag(cmd, &opts.Kind, "kind", "only those of this kind",
		string(audit.Decision), string(audit.Approval), string(audit.Command), string(audit.Connection), string(audit.HostTool))
	return cmd
}

func runAudit(ctx context.Context, g *globals, opts auditOptions) error {
	opts.Sandbox = g.namedSandbox()
	if opts.age > 0 {
		opts.Since = time.Now().Add(-opts.age)
	}
	entries, err := g.service().Audit(ctx, g.caller(), opts.AuditRequest)
	if err != nil {
		return err
	}
	if !g.json {
		return g.show(nil, func(w io.Writer) { writeAudit(w, entries, opts.AllProjects) })
	}
	for _, entry := range entries {
		if err := g.printJSON(entry); err != nil {
			return err
		}
	}
	return nil
}

func writeAudit(w io.Writer, entries []audit.Entry, withProject bool) {
	rows := [][]string{{"TIME", "SANDBOX", "CLIENT", "KIND", "TOOL", "OUTCOME", "SUBJECT"}}
	for _, e := range entries {
		outcome := e.Decision
		if e.ExitCode != nil {
			outcome = strings.TrimSpace(fmt.Sprintf("%s exit %d", outcome, *e.ExitCode))
		}
		if withProject {
			e.Sandbox = e.Project + ":" + e.Sandbox
		}
		if e.Rule != "" && e.Decision != "allow" {
			e.Subject += "  (" + e.Rule + ")"
		}
		rows = append(rows, []string{stamp(e.Time), e.Sandbox, e.Client, string(e.Kind), e.Tool, outcome, e.Subject})
	}
	writeTable(w, rows)
}
