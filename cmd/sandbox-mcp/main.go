// Command sandbox-mcp gives coding agents sandboxes. The same program runs inside them, as the guest.
package main

import (
	"os"
	"path/filepath"

	"sandbox-mcp/internal/cli"
	"sandbox-mcp/internal/cli/launch/claude/relay"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/native"
)

func main() {
	if name := filepath.Base(os.Args[0]); name == relay.ShellName || name == relay.ToolsName {
		os.Exit(relay.Main(os.Args))
	}
	os.Exit(run(os.Args[1:]))
}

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
		paceCollector()
	}
	return cli.Main(args)
}
