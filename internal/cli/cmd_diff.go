package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/guest/wire/content"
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

type diffOptions struct {
	from, to, color, charset string
	namesOnly, stat          bool
}

func newDiffCommand(g *globals) *cobra.Command {
	opts := diffOptions{color: colorAuto}
	cmd := &cobra.Command{
		Use:   "diff [PATH...]",
		Short: "Show what changed in the sandbox",
		Long: `Show what changed in the sandbox, as a patch. Ignored files are left out unless PATH names them.

--from and --to also take the name of another sandbox, for its present files. Where a checkpoint has the
same name, it means the checkpoint, and sandbox:NAME means the sandbox.

A file or pipe gets the exact bytes, which git apply takes. A terminal, --color=always and --charset
get a form for reading: it has UTF-16 as text, and escapes for control characters and for bytes that
are not UTF-8.`,
		Example: `  sandbox-mcp diff
  sandbox-mcp diff --stat
  sandbox-mcp --sandbox try-b diff --from try-a
  sandbox-mcp diff --from green --name-status
  sandbox-mcp diff --from project src/ > fix.patch`,
		RunE: func(cmd *cobra.Command, args []string) error { return runDiff(cmd.Context(), g, opts, args) },
	}
	cmd.Flags().StringVar(&opts.from, "from", "", "the older `checkpoint`, another sandbox, or project for your present files (default: base)")
	cmd.Flags().StringVar(&opts.to, "to", "", "the newer `checkpoint`, or another sandbox (default: now)")
	cmd.Flags().BoolVar(&opts.namesOnly, "name-status", false, "list the changed files, with no patch")
	cmd.Flags().StringVar(&opts.charset, "charset", "", "show lines that are not UTF-8 as text in this `encoding`, such as shift_jis")
	cmd.Flags().BoolVar(&opts.stat, "stat", false, "count the changed lines of each file, with no patch")
	cmd.MarkFlagsMutuallyExclusive("stat", "name-status")
	choiceFlag(cmd, &opts.color, "color", "when to colour", colorAuto, colorAlways, colorNever)
	_ = cmd.RegisterFlagCompletionFunc("from", complete(g, diffSides))
	_ = cmd.RegisterFlagCompletionFunc("to", complete(g, diffSides))
	return cmd
}

func runDiff(ctx context.Context, g *globals, opts diffOptions, paths []string) error {
	charset, err := content.LookupCharset(opts.charset)
	if err != nil {
		return err
	}
	terminal := isTerminal(g.stdout)
	colored := opts.color == colorAlways || opts.color == colorAuto && terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	request := service.DiffRequest{Paths: paths, From: opts.from, To: opts.to, Whole: true, Stat: opts.stat}
	if !g.json && (terminal || colored || opts.charset != "") {
		request.Style = merge.Readable
	}
	result, err := withApprovals(ctx, g, func(caller service.Caller, _ *progress) (service.DiffResult, error) {
		result, err := g.service().Diff(ctx, caller, request)
		if err == nil && result.ChangedCount == 0 {
			result.Notices = append(result.Notices, workElsewhere(ctx, g, caller)...)
		}
		return result, err
	})
	if err != nil {
		return err
	}
	return g.show(result, func(w io.Writer) {
		switch {
		case opts.stat:
			writeStats(w, result.Stats, colored)
		case opts.namesOnly:
			writeChanges(w, result.Changes)
		case request.Style == merge.Readable:
			writePatch(w, result.Patch, charset, colored)
		default:
			_, _ = io.WriteString(w, result.Patch) // the flush reports a failure
		}
	})
}

func diffSides(ctx context.Context, g *globals) []string {
	return append(checkpointNames(ctx, g), sandboxNames(ctx, g)...)
}

// writeStats writes a line for each file and a sum, as git diff --stat does.
func writeStats(w io.Writer, stats []service.FileStat, colored bool) {
	const maxBar, maxPadding = 40, 60
	if len(stats) == 0 {
		return
	}
	var names []string
	var width, most, added, deleted int
	for _, stat := range stats {
		name := text.Line(stat.Path)
		if stat.From != "" {
			name = text.Line(stat.From) + " => " + name
		}
		names = append(names, name)
		width, most = max(width, min(utf8.RuneCountInString(name), maxPadding)), max(most, stat.Added+stat.Deleted)
		added, deleted = added+stat.Added, deleted+stat.Deleted
	}
	bar := func(sign, color string, lines int) string {
		if lines == 0 {
			return ""
		}
		signs := strings.Repeat(sign, max(lines*maxBar/max(most, maxBar), 1))
		if colored {
			return color + signs + plain
		}
		return signs
	}
	for i, stat := range stats {
		count := fmt.Sprintf("%*d %s%s", len(strconv.Itoa(most)), stat.Added+stat.Deleted, bar("+", green, stat.Added), bar("-", red, stat.Deleted))
		if stat.Binary {
			count = "Bin"
		}
		fmt.Fprintf(w, " %-*s | %s\n", width, names[i], strings.TrimRight(count, " "))
	}
	writeLine(w, " %s changed, %s(+), %s(-)", text.Count(len(stats), "file"), text.Count(added, "insertion"), text.Count(deleted, "deletion"))
}

// workElsewhere returns a notice for each other sandbox that has work, if none was named. It is for a
// command that found nothing to show.
func workElsewhere(ctx context.Context, g *globals, caller service.Caller) (notices []string) {
	if g.sandboxNamed {
		return nil
	}
	found, err := g.service().OtherWork(ctx, caller)
	if err != nil {
		return []string{fmt.Sprintf("The other sandboxes could not be looked at: %v.", err)}
	}
	for _, work := range found {
		notices = append(notices, fmt.Sprintf("The sandbox %[1]s has %[2]s; reach it with --sandbox %[1]s.", work.Sandbox, work.Summary))
	}
	return notices
}

// writePatch writes a patch for a person to read.
func writePatch(w io.Writer, patch string, charset content.Charset, colored bool) {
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
		if !utf8.ValidString(line) {
			line = charset.Decode(line)
		}
		line = text.Visible(strings.TrimSuffix(line, "\n"))
		if colored && color != "" {
			line = color + line + plain
		}
		_, _ = io.WriteString(w, line+"\n") // the flush reports a failure
	}
}
