package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func newCpCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy files and folders into or out of a sandbox",
		Long: `Copy a file or folder between this machine and a sandbox. Write the sandbox's side as NAME:PATH, or as
:PATH for the one that --sandbox names. A destination that is a folder receives the source under its own
name. A link from a sandbox is never followed on this machine.`,
		Example: `  sandbox-mcp cp ~/Downloads/dump.sql :/tmp/
  sandbox-mcp cp try-2:dist ./dist-2`,
		Args: cobra.MatchAll(needs(2, 2), func(_ *cobra.Command, args []string) error {
			if isInSandbox(args[0]) == isInSandbox(args[1]) {
				return errors.New("exactly one side must be in a sandbox, as :PATH or NAME:PATH; start a path of this machine that has a colon with ./")
			}
			return nil
		}),
		RunE: func(cmd *cobra.Command, args []string) error { return runCp(cmd.Context(), g, args[0], args[1]) },
	}
}

func runCp(ctx context.Context, g *globals, source, destination string) error {
	op, host, inside := (*service.Service).CopyIn, source, destination
	if isInSandbox(source) {
		op, host, inside = (*service.Service).CopyOut, destination, source
	}
	name, path, _ := strings.Cut(inside, ":")
	request := service.CopyRequest{Target: service.Target{Sandbox: name}, HostPath: host, SandboxPath: cmp.Or(path, ".")}
	return perform(ctx, g, op, request, func(w io.Writer, r service.CopyResult) {
		writeLine(w, "Copied %s, %s.", text.Count(r.Files, "file"), text.Size(r.Bytes))
	})
}

// isInSandbox reports whether a word is NAME:PATH. As with scp, a slash before the colon makes it a path of this machine.
func isInSandbox(word string) bool {
	name, _, found := strings.Cut(word, ":")
	return found && !strings.Contains(name, "/")
}
