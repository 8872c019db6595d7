package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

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
