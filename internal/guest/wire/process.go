package wire

import (
	"context"
	"io"
	"strings"
	"time"
)

// Limits of commands.
const (
	MaxCommand     = 1 << 20
	MaxOutput      = 64 << 20 // stored for one process; beyond it, the start and end are kept
	DefaultExcerpt = 24_000
	MaxExcerpt     = 1 << 20
)

// Methods about processes. Any connection may use any process. An unknown one is errs.NotFound.
const (
	// Exec starts a command and waits for it. If the call is cancelled or its connection lost before
	// it returns, the command ends with every descendant.
	Exec Method[ExecRequest, Result] = "exec"

	// ProcessList gives the running commands and the ended ones whose output is kept, oldest first, and then the daemons.
	ProcessList Method[None, []ProcessInfo] = "process.list"

	// ProcessOutput gives a page of a process's output.
	ProcessOutput Method[OutputRequest, Result] = "process.output"

	// ProcessWait waits for a process. Cancelling the call leaves the process alone.
	ProcessWait Method[WaitRequest, Result] = "process.wait"

	// ProcessInput writes to a process's standard input. A closed one is errs.Conflict.
	ProcessInput Method[InputRequest, Result] = "process.input"

	// ProcessKill ends a process and every descendant, also those of a command that has exited. It takes a
	// daemon's id too, which no other method does.
	ProcessKill Method[ProcessRequest, Result] = "process.kill"

	// ProcessSignal sends a signal to a command's process group.
	ProcessSignal Method[SignalRequest, None] = "process.signal"

	// ProcessResize sets the size of a process's terminal.
	ProcessResize Method[ResizeRequest, None] = "process.resize"

	// KillOwned ends the processes that were started with this Owner, and their descendants.
	KillOwned Method[string, None] = "process.kill-owned"

	// PostNotice adds a notice to the results of the commands that are running.
	PostNotice Method[Notice, None] = "notice"

	// Attach is the method behind [Start].
	Attach StreamMethod[ExecRequest] = "attach"
)

// An ExecRequest describes a command. Set Command or Argv.
type ExecRequest struct {
	Command string   // for a fresh bash -c, or sh -c where there is no bash
	Argv    []string // a program, found on the command's PATH, and its arguments
	Dir     string   // a relative one starts at the workspace's root
	Env     []string // NAME=value, on top of the guest's own; the last of a name wins
	Secrets []string // values to mask in the output, before it is stored
	Owner   string   // any text, for [KillOwned]
	Title   string   // what people are shown in place of the command, if set
	Call    string   // any text, for [Question]

	// MinFreeDisk, if not nil, sets the bytes that all commands must leave free from now on. Zero is a default.
	MinFreeDisk *int64

	Stdin      []byte // input ends after it, unless Background or TTY is set
	TTY        bool   // all output is then Stdout
	Size       Size   // of the terminal; zero is a default
	Background bool   // return at once

	Timeout time.Duration // end the command after this; zero is never
	Wait    time.Duration // return after this, and let it run on; zero waits to the end
	Excerpt int           // bytes of output in the result, both streams together; zero is DefaultExcerpt
}

// Size is a terminal's size in characters.
type Size struct{ Rows, Cols uint16 }

// A Result is the state of a process.
type Result struct {
	// Process is empty if the command ended by itself within its call and all its output is here.
	Process  string
	Running  bool
	ExitCode int // 128+N after signal N
	TimedOut bool
	Killed   bool // by ProcessKill, or because its call was cancelled
	Duration time.Duration

	// Long output has its start and end, around a line that says how much is left out. No cut splits
	// a character, but a command may print bytes that are not UTF-8.
	Stdout, Stderr string
	Truncated      bool
	Masked         bool // the output held a secret

	Beside bool // processes of another command may have run since the call before this command's

	Limits  []string // a sentence for each resource limit that was hit while it ran
	Notices []Notice
	Waiting []string // a sentence for each approval that it is held for

	Matched bool // ProcessWait: the pattern was found

	// ProcessOutput alone sets these.
	NextOffset               int   // the offset of the next page, or zero
	StdoutLines, StderrLines []int // with a pattern, the number of each line given
}

// A Notice tells of a connection that the host refused.
type Notice struct {
	Host     string
	Port     int
	Text     string
	Approval string // the id of a pending approval, if any
}

// ProcessInfo is a line of [ProcessList].
type ProcessInfo struct {
	Process     string
	Command     string // its start, with secrets masked
	Running     bool
	ExitCode    int
	TimedOut    bool
	TTY         bool
	Started     time.Time
	Duration    time.Duration
	OutputBytes int64
	Daemon      bool // it is no command, but a process that has outlived the one that started it
}

// A ProcessRequest names a process.
type ProcessRequest struct{ Process string }

// An OutputRequest selects lines, from each of the two streams. With none of Offset, Limit and Pattern,
// it is the first page.
type OutputRequest struct {
	Process string
	Offset  int    // the first line to look at, from 1
	Limit   int    // lines to give; zero is as many as fit
	Pattern string // RE2
	Excerpt int
}

// A WaitRequest waits until a process ends, or Wait has passed (zero is never), or a line that it
// printed since its last input matches Pattern.
type WaitRequest struct {
	Process string
	Wait    time.Duration
	Pattern string
}

// An InputRequest writes to a process, and then waits up to Wait for it to answer or end.
type InputRequest struct {
	Process string
	Data    []byte
	Close   bool // on a terminal, this types the end-of-file character
	Wait    time.Duration
}

// A SignalRequest names a signal as in "SIGINT", since numbers differ between systems.
type SignalRequest struct{ Process, Signal string }

// A ResizeRequest gives a terminal's new size.
type ResizeRequest struct {
	Process string
	Size    Size
}

// An AttachEvent is a message from the guest on an [Attach] stream: first Process, then output, then Result.
type AttachEvent struct {
	Process        string  `cbor:",omitempty"`
	Stdout, Stderr []byte  `cbor:",omitempty"`
	Result         *Result `cbor:",omitempty"`
}

// MaxActiveCommands bounds [Activity.Commands].
const MaxActiveCommands = 32

// Activity says what may have written the files that changed. Its times are nanoseconds on the
// guest's clock, or zero for never.
type Activity struct {
	Now int64
	// Background is the latest time at which a process may have run that no call was waiting for.
	Background int64 `cbor:",omitempty"`
	// Foreground is Now while a call is waiting for its command. Otherwise it is the last time that a command ended by
	// itself after its call had stopped waiting.
	Foreground int64    `cbor:",omitempty"`
	Commands   []string `cbor:",omitempty"` // the start of each that is running
}

// NamesEditor reports whether a NAME=value chooses an editor. A command without a terminal inherits no such variable.
func NamesEditor(variable string) bool {
	name, _, _ := strings.Cut(variable, "=")
	return name == "EDITOR" || name == "VISUAL" || name == "GIT_EDITOR" || name == "GIT_SEQUENCE_EDITOR"
}

// A Command is a process whose input and output are streamed.
type Command struct {
	Process string // its id, for the other methods

	session *Session
	stream  *Stream
}

// Start runs a command with its input open. Background and Wait are ignored. If ctx ends, or Close is
// called, before the command does, it ends with every descendant. Call Wait or Close.
func Start(ctx context.Context, s *Session, request ExecRequest) (*Command, error) {
	stream, err := Attach.Open(ctx, s, request)
	if err != nil {
		return nil, err
	}
	return newCommand(s, stream)
}

func newCommand(s *Session, stream *Stream) (*Command, error) {
	var first AttachEvent
	if err := stream.recvOne(&first); err != nil {
		_ = stream.Close()
		return nil, err
	}
	return &Command{Process: first.Process, session: s, stream: stream}, nil
}

// Write writes to the command's standard input.
func (c *Command) Write(p []byte) (int, error) { return c.stream.Write(p) }

// CloseWrite ends the command's standard input.
func (c *Command) CloseWrite() error { return c.stream.CloseWrite() }

// Signal sends a signal, named as in "SIGINT".
func (c *Command) Signal(ctx context.Context, name string) error {
	_, err := ProcessSignal.Call(ctx, c.session, SignalRequest{Process: c.Process, Signal: name})
	return err
}

// Resize sets the size of the command's terminal.
func (c *Command) Resize(ctx context.Context, size Size) error {
	_, err := ProcessResize.Call(ctx, c.session, ResizeRequest{Process: c.Process, Size: size})
	return err
}

// Wait copies all output until the command exits; a slow writer slows the command. The result holds
// an excerpt of it as well.
func (c *Command) Wait(stdout, stderr io.Writer) (Result, error) {
	defer c.Close()
	for {
		var event AttachEvent
		err := c.stream.recvOne(&event)
		if err == nil && len(event.Stdout) > 0 {
			_, err = stdout.Write(event.Stdout)
		}
		if err == nil && len(event.Stderr) > 0 {
			_, err = stderr.Write(event.Stderr)
		}
		if err != nil {
			return Result{}, err
		}
		if event.Result != nil {
			return *event.Result, nil
		}
	}
}

// Close ends the command if it is still running. It can be repeated.
func (c *Command) Close() error { return c.stream.Close() }
