package preview

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"mime"
	"net/http"
	"strings"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/errs"
)

// MaxMessage bounds one WebSocket message or event from a sandbox.
const MaxMessage = 16 << 20

const eventStreamType = "text/event-stream"

func address(scheme string, port int, path string) string {
	return scheme + "://" + innerHost(port) + "/" + strings.TrimPrefix(path, "/")
}

// AttachWebSocket opens a WebSocket to a path on a port. The socket outlives ctx. The header may be nil.
func AttachWebSocket(ctx context.Context, dial Dial, port int, path string, header http.Header) (*websocket.Conn, error) {
	dialer := websocket.Dialer{NetDialContext: dial.to(port), HandshakeTimeout: headerTimeout}
	socket, response, err := dialer.DialContext(ctx, address("ws", port, path), header)
	if response != nil {
		_ = response.Body.Close()
	}
	if errors.Is(err, websocket.ErrBadHandshake) {
		return nil, errs.Unavailable.Errorf("%s on port %d is no WebSocket: it answered with status %d", path, port, response.StatusCode)
	} else if err != nil {
		return nil, errs.Unavailable.Errorf("attach to %s on port %d: %w", path, port, err)
	}
	socket.SetReadLimit(MaxMessage)
	return socket, nil
}

// An Event is a server-sent event.
type Event struct {
	ID   string // the last one that the server gave
	Type string // "message" unless the server says otherwise
	Data string
}

// An EventStream is an open stream of server-sent events.
type EventStream struct {
	body    io.ReadCloser
	lines   *bufio.Scanner
	lastID  string
	afterCR bool
}

// AttachEvents opens an event stream at a path on a port, for as long as ctx lasts. The header may be nil.
func AttachEvents(ctx context.Context, dial Dial, port int, path string, header http.Header) (*EventStream, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address("http", port, path), nil)
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("attach to %s: %w", path, err)
	}
	request.Header.Set("Accept", eventStreamType)
	maps.Copy(request.Header, header)
	response, err := transport(dial, port).RoundTrip(request)
	if err != nil {
		return nil, errs.Unavailable.Errorf("attach to %s on port %d: %w", path, port, err)
	}
	if kind, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type")); response.StatusCode != http.StatusOK || kind != eventStreamType {
		_ = response.Body.Close()
		return nil, errs.Unavailable.Errorf("%s on port %d is no event stream: it answered with status %d and type %.80q", path, port, response.StatusCode, kind)
	}
	stream := &EventStream{body: response.Body, lines: bufio.NewScanner(response.Body)}
	stream.lines.Buffer(nil, MaxMessage)
	stream.lines.Split(stream.splitLine)
	return stream, nil
}

// splitLine ends a line at CR, LF or both, without waiting to see what follows a CR.
func (s *EventStream) splitLine(data []byte, _ bool) (advance int, line []byte, err error) {
	start := 0
	if s.afterCR && bytes.HasPrefix(data, []byte{'\n'}) {
		start = 1
	}
	length := bytes.IndexAny(data[start:], "\r\n")
	if length < 0 {
		return 0, nil, nil
	}
	s.afterCR = data[start+length] == '\r'
	return start + length + 1, data[start : start+length], nil
}

// Next waits for an event. It gives io.EOF at the stream's end.
func (s *EventStream) Next() (Event, error) {
	var kind string
	var data strings.Builder
	for data.Len() <= MaxMessage && s.lines.Scan() {
		line := strings.TrimPrefix(s.lines.Text(), "\ufeff")
		field, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimPrefix(value, " "); {
		case line == "" && data.Len() > 0:
			return Event{ID: s.lastID, Type: cmp.Or(kind, "message"), Data: strings.TrimSuffix(data.String(), "\n")}, nil
		case line == "":
			kind = ""
		case field == "data":
			data.WriteString(value + "\n")
		case field == "event":
			kind = value
		case field == "id":
			s.lastID = value
		}
	}
	if data.Len() > MaxMessage || errors.Is(s.lines.Err(), bufio.ErrTooLong) {
		return Event{}, errs.LimitExceeded.Errorf("an event is larger than %d MiB", MaxMessage>>20)
	}
	return Event{}, cmp.Or(s.lines.Err(), io.EOF)
}

// Close ends the stream.
func (s *EventStream) Close() error { return s.body.Close() }
