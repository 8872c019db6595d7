package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
)

// errNobody says that a question got no answer: there is no terminal, or its input has ended.
var errNobody = errors.New("nobody to ask")

// maxAnswer is the longest line that a terminal delivers.
const maxAnswer = 4096

// ask puts a question to the person at the terminal, and returns the answer in lower case. Piped
// input is never taken for an answer, and is left unread.
func (a *app) ask(ctx context.Context, question string) (string, error) {
	in, out := a.stdin, a.stderr
	if !isTerminal(in) {
		if !isTerminal(out) {
			return "", errNobody
		}
		tty, err := os.Open("/dev/tty")
		if err != nil {
			return "", errNobody
		}
		defer tty.Close()
		in = tty
	}
	if inBackground(in) {
		return "", errNobody
	}
	if !isTerminal(out) {
		out = in // the question must be seen where it is answered
	}
	if _, err := fmt.Fprint(out, question); err != nil {
		return "", errNobody
	}
	answer, err := readAnswer(ctx, in)
	if err != nil {
		fmt.Fprintln(out)
	}
	return answer, err
}

// readAnswer relies on a terminal giving one line to a read, so nothing typed after it is lost.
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
			return "", errNobody
		}
		return strings.ToLower(strings.TrimSpace(line)), nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func isYes(answer string) bool { return answer == "y" || answer == "yes" }

// askApproval lets the user settle an approval in place, and reports whether they did. Repeat the call
// after a no as well: that uses up the denial, which would otherwise meet their next try.
func (a *app) askApproval(ctx context.Context, svc *service.Service, approval gate.Approval) (bool, error) {
	var question strings.Builder
	writeApproval(&question, approval)
	if approval.Always.IsZero() {
		question.WriteString("Approve? [y/N] ")
	} else {
		question.WriteString("Approve? [y/N/always] ")
	}
	answer, err := a.ask(ctx, question.String())
	always := !approval.Always.IsZero() && (answer == "a" || answer == "always")
	switch {
	case errors.Is(err, errNobody):
		return false, nil
	case err != nil:
		return false, err
	case always || isYes(answer):
		_, err = svc.Approve(ctx, a.caller(), approval.ID, always)
	default:
		_, err = svc.Deny(ctx, a.caller(), approval.ID)
	}
	return err == nil, err
}
