// Command sandbox-mcp gives coding agents sandboxes. The same program runs inside them, as the guest.
package main

import (
	"os"
	"runtime/debug"

	"sandbox-mcp/internal/cli"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/local"
	"sandbox-mcp/internal/sandbox/native"
)

// gcPercent is below Go's 100, since most of a large heap is an index that lives long, and doubling it gains nothing.
const gcPercent = 30

func main() { os.Exit(run(os.Args[1:])) }

// run looks for a sandbox's own commands first, so that they pay nothing for the command line.
func run(args []string) int {
	if len(args) > 0 {
		switch args[0] {
		case "guest":
			return guest.Main(args[1:])
		case native.InitCommand:
			return native.Init(args[1:])
		case local.InitCommand:
			return local.Init()
		}
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	return cli.Main(args)
}
