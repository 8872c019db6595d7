package session

import (
	"encoding/json"
	"io"
	"net/http"
)

const jsonType = "application/json"

// A stream is a response: plain JSON if it has one message, and otherwise server-sent events. It drops
// write errors, since they also end the request's context.
type stream struct {
	w    http.ResponseWriter
	open bool
}

func (s *stream) write(event string) {
	if !s.open {
		s.open = true
		s.w.Header().Set("Content-Type", "text/event-stream")
	}
	_, _ = io.WriteString(s.w, event)
	_ = http.NewResponseController(s.w).Flush()
}

func (s *stream) ping() { s.write(":\n\n") }

func (s *stream) send(message any) {
	if encoded, err := json.Marshal(message); err == nil {
		s.write("event: message\ndata: " + string(encoded) + "\n\n")
	}
}

// finish sends the last message. A cancelled call has none.
func (s *stream) finish(response any) {
	switch {
	case response == nil:
		s.ping()
	case s.open:
		s.send(response)
	default:
		s.w.Header().Set("Content-Type", jsonType)
		_ = json.NewEncoder(s.w).Encode(response)
	}
}
