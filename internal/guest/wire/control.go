package wire

import (
	"runtime"
	"time"
)

// Methods about the guest itself.
const (
	// Info is the heartbeat. It does not count as activity.
	Info Method[None, GuestInfo] = "info"

	// SetLinger says whether the guest outlives its last connection.
	SetLinger Method[bool, None] = "linger"

	// Shutdown ends every process and answers; the guest then exits. An error that wraps [ErrLost] means the same.
	Shutdown Method[None, None] = "shutdown"

	// Getenv gives those of the named variables that the guest's environment has.
	Getenv Method[[]string, map[string]string] = "getenv"

	// Watch streams [Events] for the workspace. The first is empty, and says that watching has begun.
	// After CloseWrite come the events of all that has happened so far, and then io.EOF.
	Watch StreamMethod[WatchRequest] = "watch"
)

// SecretVariable may give a guest a secret, where commands see the same files and sockets as it does.
// Its state is then the folder of that name in the state folder, which the provider makes unlistable, and
// the provider starts each stream with the secret's bytes. Commands do not inherit the variable.
const SecretVariable = "SANDBOX_MCP_GUEST_SECRET"

// GuestInfo describes a running guest.
type GuestInfo struct {
	Instance    string        // differs after each start
	Processes   int           // live processes, without the guest's own
	Commands    int           // running commands
	Idle        time.Duration // since the last call or end of a command; zero while one runs
	Connections int
	Linger      bool
	System      string // as [System] gives it there
	Root        string
	Home        string
	HomeInDoubt bool   // a power cut may have damaged it; see [HomeUnpackRequest]
	Path        string // the PATH of its own environment
	GitLFS      bool   // git-lfs is on that PATH
	Limits      Limits
	Quota       Quota
	Notes       []string // from the provider, such as why a limit is not in force
}

// System names the operating system and the processor that this program runs on.
const System = runtime.GOOS + "/" + runtime.GOARCH

// Limits are the resource limits in force. Zero is none.
type Limits struct {
	Memory int64 // bytes
	CPUs   float64
	PIDs   int64
}

// A WatchRequest subscribes to file events. Subscribers share one watcher, with the first one's patterns.
type WatchRequest struct {
	Hooks   bool     // of such subscribers, only the one on the oldest connection gets events
	Ignore  []string // the user's global ignore patterns
	Exclude []string // gitignore syntax
}

// Events is a batch of merged file events.
type Events struct {
	Events []Event
	Missed bool // some were dropped before these
}

// An Event is a change to a file or link.
type Event struct {
	Type string // create, change or delete
	Path string // relative to the workspace's root
	Time time.Time
}
