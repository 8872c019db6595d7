package cli

import (
	"context"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const defaultGrace = 24 * time.Hour

func newGCCommand(g *globals) *cobra.Command {
	request := service.GCRequest{Grace: defaultGrace}
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Clean up idle sandboxes and free disk space",
		Long: `Stop, evict or destroy the sandboxes whose lifecycle says so, prune old automatic checkpoints, and free what no
checkpoint needs. It is safe beside running servers, and refuses a damaged store.`,
		Example: "  sandbox-mcp gc --dry-run\n  sandbox-mcp gc --grace 0s",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runGC(cmd.Context(), g, request) },
	}
	cmd.Flags().Var(durationValue{&request.Grace}, "grace", "keep what was stored more recently than this")
	cmd.Flags().BoolVarP(&request.DryRun, "dry-run", "n", false, "say what would go, and change nothing")
	return cmd
}

func runGC(ctx context.Context, g *globals, request service.GCRequest) error {
	return perform(ctx, g, (*service.Service).GC, request, func(w io.Writer, r service.GCResult) {
		stopped, evicted, destroyed, freed := "Stopped", "Evicted", "Destroyed", "Freed"
		if request.DryRun {
			stopped, evicted, destroyed, freed = "Would stop", "Would evict", "Would destroy", "Would free"
		}
		for _, name := range r.Stopped {
			writeLine(w, "%s %s.", stopped, name)
		}
		// Sandboxes of different projects may have the same name.
		withHistory := slices.Clone(r.Destroyed)
		for _, name := range r.Removed {
			if i := slices.Index(withHistory, name); i >= 0 {
				withHistory = slices.Delete(withHistory, i, i+1)
				writeLine(w, "%s %s.", destroyed, name)
			} else {
				writeLine(w, "%s %s; its history and home folder stay.", evicted, name)
			}
		}
		if r.SpareBytes > 0 {
			writeLine(w, "%s %s of copies that were kept for forks.", freed, text.Size(r.SpareBytes))
		}
		writeLine(w, "%s %s in %s.", freed, text.Size(r.FreedBytes), text.Count(r.Objects, "object"))
		if r.WaitingBytes > 0 {
			// The time is rounded up, so that a gc in the minute that is shown frees it all.
			writeLine(w, "Another %s is unused, but was stored recently. Run gc after %s to free it, or now with --grace 0s.",
				text.Size(r.WaitingBytes), r.WaitingUntil.Add(time.Minute).Local().Format("2006-01-02 15:04"))
		}
	})
}

func newVerifyCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "verify",
		Short:   "Check that every checkpoint can be restored",
		Long:    "Read the whole store back, and name any damage with the checkpoints that it affects. Damage gives exit code 9.",
		Example: "  sandbox-mcp verify",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runVerify(cmd.Context(), g) },
	}
}

func runVerify(ctx context.Context, g *globals) error {
	report, err := g.service().Verify(ctx, g.caller())
	if err != nil {
		return err
	}
	result := struct {
		Code errs.Class `json:"code,omitempty"`
		store.VerifyReport
	}{VerifyReport: report}
	if len(report.Damage) > 0 {
		result.Code = errs.Corrupt
	}
	if err := g.show(result, func(w io.Writer) { writeVerified(w, report) }); err != nil || result.Code == "" {
		return err
	}
	return exitStatus(exitCodeOf(result.Code))
}

func writeVerified(w io.Writer, report store.VerifyReport) {
	for _, damage := range report.Damage {
		writeLine(w, "damaged %s %s: %s", damage.Kind, damage.Subject, damage.Problem)
		if damage.Path != "" {
			writeLine(w, "  path: %s", damage.Path)
		}
		if len(damage.Checkpoints) > 0 {
			writeLine(w, "  checkpoints: %s", strings.Join(damage.Checkpoints, " "))
		}
	}
	found := "no damage"
	if len(report.Damage) > 0 {
		found = text.Count(len(report.Damage), "fault")
	}
	writeLine(w, "Read %s and %s (%s): %s.", text.Count(report.Checkpoints, "checkpoint"), text.Count(report.Objects, "object"), text.Size(report.Bytes), found)
	if len(report.Damage) > 0 {
		writeLine(w, "Damage is never restored or applied. Bring the store back from a backup, or save the work with cp and rm the sandbox.")
	}
}
