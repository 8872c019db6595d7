package wire

// ProcessActivity helps to tell a call's changes from those of background processes.
const ProcessActivity Method[None, Activity] = "process.activity"

// MaxActiveCommands bounds [Activity.Commands].
const MaxActiveCommands = 32

// Activity says what may have written the files that changed. Its times are nanoseconds on the
// guest's clock, or zero for never.
type Activity struct {
	Now int64
	// Background is until when processes may have run that no call waited for.
	Background int64 `cbor:",omitempty"`
	// Foreground is Now if a call is waiting for its command, and else when the last command ended by itself
	// that took longer than its call would wait.
	Foreground int64    `cbor:",omitempty"`
	Commands   []string `cbor:",omitempty"` // the start of each that is running
}
