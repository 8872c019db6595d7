// Package remote runs the native provider on another machine, over any byte stream.
//
// A provider puts the guest there, runs `GUEST remote-serve FOLDER` once for each call, and gives that program's
// standard input and output to a [Session]. A Create whose answer is lost leaves nothing behind, and a sandbox
// outlives the program that started it.
package remote

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/fxamacker/cbor/v2"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// Mark starts each line of the protocol. Other lines, such as a login shell's banner, are passed over. Both sides
// are the same build, so the protocol has no version.
const Mark = "sandbox-mcp-remote "

// maxMessage counts the lines before a message too. A listing has a few KiB for each environment.
const maxMessage = 64 << 20

// NoGuest is the line that a script prints in place of running the guest, if that is not there.
const NoGuest = Mark + "missing"

// ErrNoGuest is the error of a request that [NoGuest] answered.
var ErrNoGuest = errors.New("the guest is missing")

// A Verb names a method of the native provider.
type Verb string

// The verbs.
const (
	Check      Verb = "check"
	Inspect    Verb = "inspect"
	Create     Verb = "create"
	keep       Verb = "keep"    // follows the answer to Create
	Connect    Verb = "connect" // after its answer, the session is the guest's stream
	Stop       Verb = "stop"
	Destroy    Verb = "destroy"
	List       Verb = "list"
	DiskUse    Verb = "disk use"
	CopyCaches Verb = "copy caches"
)

// A Request is one call of a provider's method.
type Request struct {
	Verb   Verb
	Home   string // the user's home folder on the host
	Parent string // for CopyCaches

	// These are those of [provider.Spec].
	ID, Root, Project string
	Labels            map[string]string
	Mounts, Hidden    []string
	Resources         provider.Resources
	Linger, NoStart   bool
}

// NewRequest returns the request for a spec. Home is the user's home folder on this machine.
func NewRequest(verb Verb, spec provider.Spec, home string) Request {
	return Request{
		Verb: verb, Home: home, ID: spec.ID, Labels: spec.Labels, Root: spec.Root, Project: spec.Project,
		Mounts: spec.Mounts, Hidden: spec.Hidden, Resources: spec.Resources, Linger: spec.Linger, NoStart: spec.NoStart,
	}
}

// An Answer is the result of a request.
type Answer struct {
	Error   string
	Class   errs.Class
	Stopped bool // the error is [provider.ErrStopped]

	Environments []provider.Environment
	Size         int64
	Left         []string
	Inspection   native.Inspection
}

func (a Answer) withError(err error) Answer {
	if err != nil {
		a.Error, a.Class, a.Stopped = err.Error(), errs.ClassOf(err), errors.Is(err, provider.ErrStopped)
	}
	return a
}

func (a Answer) err() error {
	switch {
	case a.Error == "":
		return nil
	case a.Stopped:
		return provider.ErrStopped
	}
	class := errs.Unavailable
	switch a.Class {
	case errs.InvalidArgument, errs.NotFound, errs.Conflict, errs.LimitExceeded:
		class = a.Class
	default: // The other machine cannot ask for an approval.
	}
	return class.Errorf("%s", text.Visible(a.Error))
}

// A Session is the stream to one run of the program on the other side. After the answer to [Connect], it is the
// stream to the guest.
type Session struct {
	io.WriteCloser
	reader *bufio.Reader
}

// NewSession returns a session that owns the stream.
func NewSession(stream io.ReadWriteCloser) *Session {
	return &Session{WriteCloser: stream, reader: bufio.NewReader(stream)}
}

func (s *Session) Read(p []byte) (int, error) { return s.reader.Read(p) }

// Ask carries out the session's one request. Closing the stream interrupts it.
func (s *Session) Ask(r Request) (Answer, error) {
	s.Begin(r)
	return s.Finish(r)
}

// Begin is the first half of [Session.Ask], which waits for nothing.
func (s *Session) Begin(r Request) {
	_ = s.send(r) // If the other side has ended, the read explains more.
}

// Finish is the second half.
func (s *Session) Finish(r Request) (answer Answer, _ error) {
	if err := s.receive(&answer); err != nil {
		return answer, err
	}
	if err := answer.err(); err != nil || r.Verb != Create {
		return answer, err
	}
	return s.Ask(Request{Verb: keep})
}

// NextLine returns the next line that starts with [Mark], without that.
func (s *Session) NextLine() (string, error) {
	var line []byte
	for total := 0; total < maxMessage; {
		part, err := s.reader.ReadSlice('\n')
		line, total = append(line, part...), total+len(part)
		if errors.Is(err, bufio.ErrBufferFull) {
			continue
		} else if err != nil {
			return "", err
		}
		if marked, ok := bytes.CutPrefix(line, []byte(Mark)); ok {
			return strings.TrimSpace(string(marked)), nil
		}
		line = line[:0]
	}
	return "", fmt.Errorf("it printed over %s and no answer", text.Size(maxMessage))
}

// send writes a message as one line, in CBOR and base64.
func (s *Session) send(message any) error {
	encoded, err := cbor.Marshal(message)
	if err == nil {
		_, err = fmt.Fprintf(s, "\n%s%s\n", Mark, base64.StdEncoding.EncodeToString(encoded))
	}
	return err
}

func (s *Session) receive(message any) error {
	line, err := s.NextLine()
	if err != nil {
		return err
	}
	if Mark+line == NoGuest {
		return ErrNoGuest
	}
	encoded, err := base64.StdEncoding.DecodeString(line)
	if err != nil {
		return err
	}
	mode, err := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode() // Paths may hold any bytes.
	if err != nil {
		return err
	}
	return mode.Unmarshal(encoded, message)
}
