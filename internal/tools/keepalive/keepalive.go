// Package keepalive keeps a proxy from dropping a response that is slow to come.
package keepalive

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"
)

const (
	// Usual is well within the minute after which many proxies drop a silent connection.
	Usual       = 20 * time.Second
	eventStream = "text/event-stream"
)

// Every calls send at each interval, for which zero is [Usual]. Its stop waits for a send in progress.
func Every(interval time.Duration, send func()) (stop func()) {
	ticker, done := time.NewTicker(cmp.Or(interval, Usual)), make(chan struct{})
	var sending sync.WaitGroup
	sending.Go(func() {
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				send()
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		sending.Wait()
	}
}

// Wrap returns the writer for an MCP handler, which must write each event in one piece. Call finish once the handler
// has returned.
func Wrap(w http.ResponseWriter, interval time.Duration) (_ http.ResponseWriter, finish func()) {
	stream := &eventWriter{ResponseWriter: w, header: http.Header{}}
	stop := Every(interval, stream.keepAlive)
	return stream, func() {
		stop()
		stream.finish()
	}
}

// An eventWriter turns an MCP response that is slow to come into an event stream, in which comments
// keep the connection alive.
type eventWriter struct {
	http.ResponseWriter
	header http.Header // the handler's own, which it changes without the lock

	mu      sync.Mutex
	started bool // a status has been sent
	events  bool // and it announced an event stream
	wrap    bool // but the handler writes plain JSON
	held    bytes.Buffer
}

func (w *eventWriter) Header() http.Header { return w.header }

func (w *eventWriter) WriteHeader(status int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(status)
}

func (w *eventWriter) start(status int) {
	events := w.header.Get("Content-Type") == eventStream
	if !w.started {
		maps.Copy(w.ResponseWriter.Header(), w.header)
		w.ResponseWriter.WriteHeader(status)
		w.started, w.events = true, events
	}
	w.wrap = w.events && !events
}

func (w *eventWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(http.StatusOK)
	if w.wrap {
		return w.held.Write(p)
	}
	return w.ResponseWriter.Write(p)
}

func (w *eventWriter) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.started {
		flush(w.ResponseWriter)
	}
}

func (w *eventWriter) keepAlive() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.started {
		w.ResponseWriter.Header().Set("Content-Type", eventStream)
		w.ResponseWriter.Header().Set("Cache-Control", "no-store")
		w.started, w.events = true, true
	}
	if w.events {
		_, _ = io.WriteString(w.ResponseWriter, ": waiting\n\n") // A caller that has gone ends the request's context.
		flush(w.ResponseWriter)
	}
}

// finish runs once the handler and the keep-alives have ended.
func (w *eventWriter) finish() {
	if message := bytes.TrimSpace(w.held.Bytes()); len(message) > 0 {
		_, _ = fmt.Fprintf(w.ResponseWriter, "event: message\ndata: %s\n\n", message)
	}
}

func flush(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() }
