package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
)

// The size of a terminal that does not know its own.
const defaultRows, defaultCols = 24, 80

func terminalSize(terminal *os.File) wire.Size {
	size, err := unix.IoctlGetWinsize(int(terminal.Fd()), unix.TIOCGWINSZ)
	if err != nil || size.Col == 0 {
		return wire.Size{Rows: defaultRows, Cols: defaultCols}
	}
	return wire.Size{Rows: size.Row, Cols: size.Col}
}

// inBackground reports whether f is this process's terminal and another job is in its foreground. To
// read from it would stop the process.
func inBackground(f *os.File) bool {
	foreground, err := unix.IoctlGetInt(int(f.Fd()), unix.TIOCGPGRP)
	return err == nil && foreground != 0 && foreground != syscall.Getpgrp()
}

// input is what a command in the sandbox reads, or nil for nothing.
func (s *streams) input() io.Reader {
	if inBackground(s.stdin) {
		return nil
	}
	return s.stdin
}

// lendTerminal connects the user's terminal to a command that has one of its own. Changes of size are
// passed on, and once the command has started so is every key, Ctrl-C too. Until then the terminal is left
// as it is, for a progress bar or a question. Call restore when the command has ended.
func (s *streams) lendTerminal(request *service.StreamRequest) (restore func()) {
	s.terminal.share(request)
	if !request.TTY || !isTerminal(s.stdin) || inBackground(s.stdin) {
		return func() {}
	}
	redraw := make(chan struct{}, 1)
	sizes, stopSizes := watchSize(s.stdin, redraw)
	request.Size, request.Resize = terminalSize(s.stdin), sizes

	started := request.Started
	request.Started = func() {
		started()
		s.terminal.makeRaw(s.stdin, redraw)
	}
	return func() {
		stopSizes()
		s.terminal.restore()
	}
}

// A sharedTerminal is the user's terminal, which a question can borrow from an attached command.
type sharedTerminal struct {
	mu     sync.Mutex // held for each read or write of the command's, and for a whole question
	raw    *os.File   // set while it is in raw mode
	saved  *term.State
	redraw chan<- struct{} // has the command draw its screen again
}

// share makes those of a command's streams that are the terminal give way to a question.
func (t *sharedTerminal) share(request *service.StreamRequest) {
	if file, ok := request.Stdin.(*os.File); ok && isTerminal(file) {
		request.Stdin = sharedStream{t, file}
	}
	for _, output := range []*io.Writer{&request.Stdout, &request.Stderr} {
		if file, ok := (*output).(*os.File); ok && isTerminal(file) {
			*output = sharedStream{t, file}
		}
	}
}

func (t *sharedTerminal) makeRaw(file *os.File, redraw chan<- struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if saved, err := term.MakeRaw(int(file.Fd())); err == nil { // Without it, input still arrives line by line.
		t.raw, t.saved, t.redraw = file, saved, redraw
	}
}

func (t *sharedTerminal) restore() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.raw != nil {
		_ = term.Restore(int(t.raw.Fd()), t.saved) // It fails only if the terminal is gone.
		t.raw = nil
	}
}

// borrow puts the terminal in its usual mode, and keeps the command from it. So the command can neither read an answer
// nor write over its question.
func (t *sharedTerminal) borrow() (giveBack func()) {
	t.mu.Lock()
	if t.raw == nil {
		return t.mu.Unlock
	}
	_ = term.Restore(int(t.raw.Fd()), t.saved) // These fail only if the terminal is gone.
	return func() {
		defer t.mu.Unlock()
		_, _ = term.MakeRaw(int(t.raw.Fd()))
		select {
		case t.redraw <- struct{}{}:
		default:
		}
	}
}

type sharedStream struct {
	terminal *sharedTerminal
	file     *os.File
}

func (s sharedStream) Write(p []byte) (int, error) {
	s.terminal.mu.Lock()
	defer s.terminal.mu.Unlock()
	return s.file.Write(p)
}

// Read never blocks in the file's own Read, which would take the answer to a later question.
func (s sharedStream) Read(p []byte) (int, error) {
	for {
		hasInput(s.file, time.Hour)
		s.terminal.mu.Lock()
		if hasInput(s.file, 0) {
			defer s.terminal.mu.Unlock()
			return s.file.Read(p)
		}
		s.terminal.mu.Unlock()
	}
}

// hasInput waits until a Read would not block, and reports whether it is so. It uses select, since on macOS poll does
// not work for terminals.
func hasInput(terminal *os.File, wait time.Duration) bool {
	fd, timeout := int(terminal.Fd()), unix.NsecToTimeval(wait.Nanoseconds())
	var set unix.FdSet
	set.Set(fd)
	ready, err := unix.Select(fd+1, &set, nil, nil, &timeout)
	return ready > 0 || (err != nil && !errors.Is(err, unix.EINTR))
}

// watchSize sends a terminal's size each time that it changes. On redraw it sends a narrower one for a moment, since
// only a change of size makes a full-screen program draw everything.
func watchSize(terminal *os.File, redraw <-chan struct{}) (_ <-chan wire.Size, stop func()) {
	const moment = 200 * time.Millisecond
	changed, sizes, done := make(chan os.Signal, 1), make(chan wire.Size), make(chan struct{})
	signal.Notify(changed, syscall.SIGWINCH)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		var widen <-chan time.Time
		for {
			var narrower uint16
			select {
			case <-changed:
			case <-widen:
			case <-redraw:
				narrower, widen = 1, time.After(moment)
			case <-done:
				return
			}
			size := terminalSize(terminal)
			size.Cols -= narrower
			select {
			case sizes <- size:
			case <-done:
				return
			}
		}
	})
	return sizes, func() {
		signal.Stop(changed)
		close(done)
		watcher.Wait()
	}
}

// errNoAnswer says that a question got no answer: there is no terminal, or its input has ended.
var errNoAnswer = errors.New("nobody to ask")

// maxAnswer is the longest line that a terminal delivers.
const maxAnswer = 4096

// ask puts a question to the person at the terminal, and returns the answer in lower case. Piped
// input is never taken for an answer, and is left unread.
func (s *streams) ask(ctx context.Context, question string) (string, error) {
	in, out := s.stdin, s.stderr
	if !isTerminal(in) {
		if !isTerminal(out) {
			return "", errNoAnswer
		}
		tty, err := os.Open("/dev/tty")
		if err != nil {
			return "", errNoAnswer
		}
		defer tty.Close()
		in = tty
	}
	if inBackground(in) {
		return "", errNoAnswer
	}
	if !isTerminal(out) {
		out = in // the question must be seen where it is answered
	}
	if _, err := fmt.Fprint(out, question); err != nil {
		return "", errNoAnswer
	}
	answer, err := readAnswer(ctx, in)
	if err != nil {
		fmt.Fprintln(out)
	}
	return answer, err
}

// readAnswer reads one line. A terminal delivers one line for each read, so nothing typed after it is lost.
func readAnswer(ctx context.Context, terminal *os.File) (string, error) {
	const cancelPoll = 100 * time.Millisecond
	for !hasInput(terminal, cancelPoll) {
		if err := ctx.Err(); err != nil {
			return "", err
		}
	}
	line := make([]byte, maxAnswer)
	n, _ := terminal.Read(line)
	if n == 0 {
		return "", errNoAnswer
	}
	// A full-screen program may have asked the terminal to report released keys and changes of focus.
	answer := regexp.MustCompile(`\x1b\[[0-?]*[@-~]`).ReplaceAllString(string(line[:n]), "")
	return strings.ToLower(strings.TrimSpace(answer)), nil
}

func isYes(answer string) bool { return answer == "y" || answer == "yes" }
