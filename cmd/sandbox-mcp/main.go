// Command sandbox-mcp gives coding agents sandboxes. The same program runs inside them, as the guest.
package main

import (
	"os"

	"sandbox-mcp/internal/cli"
	_ "sandbox-mcp/internal/cli/launch/claude/relay" // takes over if the program was started under one of its names
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/initheap"
)

func main() { os.Exit(run(os.Args[1:])) }

// run looks for a sandbox's own commands first, so that they pay nothing for the command line.
func run(args []string) int {
	if len(args) > 0 {
		switch args[0] {
		case "guest":
			initheap.Done()
			return guest.Main(args[1:])
		case native.InitCommand:
			initheap.Done()
			return native.Init(args[1:])
		case remote.ServeCommand:
			initheap.Done()
			return remote.Serve(args[1:])
		case hosted.PortCommand:
			initheap.Done()
			return hosted.ServePort(args[1:])
		case local.InitCommand:
			initheap.Done()
			return local.Init()
		case sandbox.HangUpCommand:
			initheap.Done()
			return sandbox.HangUp(service.Providers)
		}
	}
	if os.Getenv("GOGC") == "" {
		paceCollector()
	} else {
		initheap.Done()
	}
	return cli.Main(args)
}
