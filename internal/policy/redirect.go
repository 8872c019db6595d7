package policy

import (
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// A redirect is one redirection of a command.
type redirect struct {
	kind   Kind   // the capability that it needs, or "" if it is free
	text   string // what patterns with an operator see
	key    string // equal only for the same redirection
	target word
}

func (s source) redirect(r *syntax.Redirect) redirect {
	target, op := s.word(r.Word, unquoted), r.Op.String()
	out := redirect{target: target, key: op + computedMark + target.key()}
	if r.N != nil {
		out.key = r.N.Value + out.key
	}
	writes := false
	switch r.Op {
	case syntax.Hdoc, syntax.DashHdoc:
		body := s.heredoc(r)
		out.key += computedMark + body.key()
	case syntax.RdrOut, syntax.RdrClob, syntax.RdrAll:
		writes, op = true, ">"
	case syntax.AppOut, syntax.AppAll:
		writes, op = true, ">>"
	case syntax.RdrInOut:
		writes = true
	case syntax.DplOut: // with anything but a descriptor it is &>
		if writes = !onlyOf(strings.TrimSuffix(target.text, "-")+"0", "0123456789"); writes {
			op = ">"
		}
	}
	out.text = " " + operatorMark + op + " " + target.text
	switch opens := writes || r.Op == syntax.RdrIn; {
	case opens && (strings.HasPrefix(target.text, "/dev/tcp/") || strings.HasPrefix(target.text, "/dev/udp/")):
		out.kind = KindNetwork
	case writes && !target.pipe && !isStreamDevice(target.text):
		out.kind = KindFileWrite
	}
	return out
}

func isStreamDevice(path string) bool {
	switch path {
	case "/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2":
		return true
	}
	return false
}

// An input is what a command would find on its standard input. Nil is a file, or nothing.
type input struct {
	text    string
	unknown string // why the text is not known, if so
	read    bool   // a shell has taken it
}

const (
	readsPipe    = "the shell reads a pipe"
	runsComputed = "it runs text that is computed at run time"
)

// input returns a command's standard input after one more redirection.
func (s source) input(r *syntax.Redirect, before *input) *input {
	if r.N != nil && r.N.Value != "0" {
		return before
	}
	var body word
	switch r.Op {
	case syntax.Hdoc, syntax.DashHdoc:
		body = s.heredoc(r)
	case syntax.WordHdoc:
		body = s.word(r.Word, assigned)
	case syntax.RdrIn, syntax.RdrInOut:
		return openInput(s.word(r.Word, unquoted), before)
	case syntax.DplIn:
		return &input{unknown: readsPipe}
	default:
		return before
	}
	if body.computed {
		return &input{unknown: runsComputed}
	}
	return &input{text: body.text}
}

// openInput returns what reading a path would give, where stdin is the present standard input.
func openInput(path word, stdin *input) *input {
	switch {
	case path.is("/dev/stdin") || path.is("/dev/fd/0") || path.is("/proc/self/fd/0"):
		return stdin
	case path.pipe || strings.HasPrefix(path.text, "/dev/fd/") || strings.HasPrefix(path.text, "/dev/tcp/"):
		return &input{unknown: readsPipe}
	}
	return nil
}
