package guest

import (
	"os"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/watch"
)

// spoolFolder holds, in the state folder, what was read while the writers were paused.
const spoolFolder = "spool"

// scanOptions tells a scan about the processes that may be writing. A pause starts and ends within the
// scan, which never waits for the host, so no host can leave the processes stopped.
func (w workspace) scanOptions(request wire.ScanRequest, spool *folder.Spool) folder.ScanOptions {
	started := w.table.Started()
	busy := w.busy()
	quiet := func() bool { return !busy && w.table.Started() == started }
	options := folder.ScanOptions{
		Rules: request.Rules, Watch: true,
		Full: request.Full || busy, // Events are not proven complete while something may be writing.
		Processes: func() []int {
			switch {
			case quiet():
				return nil
			case os.Getpid() == 1:
				return watch.AllProcesses()
			default:
				return w.table.PIDs()
			}
		},
	}
	if !request.Outline {
		options.Steady = &folder.Steady{Quiet: quiet, Pause: w.table.Pause, Spool: spool, Changing: request.Changing}
	}
	return options
}
