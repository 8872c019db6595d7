package cli

import (
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// The words of --color.
const (
	colorAuto   = "auto"
	colorAlways = "always"
	colorNever  = "never"
)

// The colours are git's.
const (
	bold  = "\x1b[1m"
	red   = "\x1b[31m"
	green = "\x1b[32m"
	cyan  = "\x1b[36m"
	plain = "\x1b[0m"
)

func (a *app) diffCommand() *cobra.Command {
	request := service.DiffRequest{Whole: true}
	color, namesOnly := colorAuto, false
	cmd := &cobra.Command{
		Use:   "diff [PATH...]",
		Short: "Show what changed in the sandbox",
		Long: `Show what changed in the sandbox, as a patch. Ignored files are left out unless PATH names them.

A file or pipe gets the exact bytes, which git apply takes. A terminal gets colours, and control
characters as visible escapes.`,
		Example: `  sandbox-mcp diff
  sandbox-mcp diff --from green --name-status
  sandbox-mcp diff --from project src/ > fix.patch`,
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Paths = args
			terminal := isTerminal(a.stdout)
			colored := color == colorAlways || color == colorAuto && terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
			return perform(cmd.Context(), a, a.diff, request, func(w io.Writer, r service.DiffResult) {
				switch {
				case namesOnly:
					writeChanges(w, r.Changes)
				case terminal || colored:
					writePatch(w, r.Patch, colored)
				default:
					_, _ = io.WriteString(w, r.Patch) // the flush reports a failure
				}
			})
		},
	}
	cmd.Flags().StringVar(&request.From, "from", "", "the older `checkpoint`, or project for your present files (default: base)")
	cmd.Flags().StringVar(&request.To, "to", "", "the newer `checkpoint` (default: now)")
	cmd.Flags().BoolVar(&namesOnly, "name-status", false, "list the changed files, with no patch")
	choiceFlag(cmd, &color, "color", "when to colour", colorAuto, colorAlways, colorNever)
	_ = cmd.RegisterFlagCompletionFunc("from", a.completeCheckpoints)
	_ = cmd.RegisterFlagCompletionFunc("to", a.completeCheckpoints)
	return cmd
}

// writePatch writes a patch for a person to read.
func writePatch(w io.Writer, patch string, colored bool) {
	inHunks := false // there, "--- a" is a removed line and no header
	for line := range strings.Lines(patch) {
		var color string
		switch {
		case strings.HasPrefix(line, "diff --git "):
			inHunks, color = false, bold
		case strings.HasPrefix(line, "@@"):
			inHunks, color = true, cyan
		case !inHunks:
			color = bold
		case line[0] == '+':
			color = green
		case line[0] == '-':
			color = red
		}
		line = text.Visible(strings.TrimSuffix(line, "\n"))
		if colored && color != "" {
			line = color + line + plain
		}
		_, _ = io.WriteString(w, line+"\n") // the flush reports a failure
	}
}
