package local

import (
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// Init is the process that a [Provider] starts. It becomes the guest, and returns the exit code.
func Init() int { return onhost.Exit(serve()) }

func serve() error {
	var s settings
	if _, err := onhost.Inherit(&s); err != nil {
		return err
	}
	listener, err := onhost.Ready()
	if err != nil {
		return err
	}
	return guest.Run(guest.Options{Root: s.Root, State: s.State, Listener: listener, Linger: s.Linger, Notes: s.Notes})
}
