package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"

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
	if !request.TTY || !isTerminal(s.stdin) || inBackground(s.stdin) {
		return func() {}
	}
	sizes, stopSizes := watchSize(s.stdin)
	request.Size, request.Resize = terminalSize(s.stdin), sizes

	var saved *term.State
	started := request.Started
	request.Started = func() {
		started()
		saved, _ = term.MakeRaw(int(s.stdin.Fd())) // without it, input still arrives line by line
	}
	return func() {
		stopSizes()
		if saved != nil {
			_ = term.Restore(int(s.stdin.Fd()), saved) // it fails only if the terminal is gone
		}
	}
}

// watchSize sends a terminal's size each time that it changes.
func watchSize(terminal *os.File) (_ <-chan wire.Size, stop func()) {
	changed, sizes, done := make(chan os.Signal, 1), make(chan wire.Size), make(chan struct{})
	signal.Notify(changed, syscall.SIGWINCH)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-changed:
			case <-done:
				return
			}
			select {
			case sizes <- terminalSize(terminal):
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
func readAnswer(ctx context.Context, terminal io.Reader) (string, error) {
	lines := make(chan string, 1)
	// A read cannot be cancelled. If ctx ends first the process is about to end, and the read with it.
	go func() {
		line := make([]byte, maxAnswer)
		n, _ := terminal.Read(line)
		lines <- string(line[:n])
	}()
	select {
	case line := <-lines:
		if line == "" {
			return "", errNoAnswer
		}
		return strings.ToLower(strings.TrimSpace(line)), nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func isYes(answer string) bool { return answer == "y" || answer == "yes" }
