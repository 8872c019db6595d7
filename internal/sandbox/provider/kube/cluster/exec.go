package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	"k8s.io/client-go/transport"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// protocol is the first that can end a command's input. Kubernetes has had it since 1.30.
const protocol = "v5.channel.k8s.io"

// The first byte of each message names its channel.
const (
	stdinChannel  = 0
	stdoutChannel = 1
	stderrChannel = 2
	statusChannel = 3
	closeChannel  = 255
)

const (
	maxMessage = 32 << 10

	// pingInterval is that of kubectl. Proxies drop a stream that is quiet.
	pingInterval = 5 * time.Second
	// maxUnanswered counts pings and not time, so that a process that was suspended keeps its streams.
	maxUnanswered = 12
)

// A Stream is the input and output of a command in a container. One goroutine may read while others write. It
// must be read, or it cannot hear the answers to its pings.
type Stream struct {
	conn *websocket.Conn

	output io.Reader // the rest of the present message
	stderr bytes.Buffer
	end    error

	writing    sync.Mutex
	unanswered atomic.Int32 // pings since anything came
	stopPings  func()
}

// Exec starts a command in a container of the pod at path. The stream outlives ctx.
func (c *Client) Exec(ctx context.Context, path, container string, command ...string) (*Stream, error) {
	bounded, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	query := url.Values{"container": {container}, "command": command, "stdin": {"true"}, "stdout": {"true"}, "stderr": {"true"}}
	request, err := http.NewRequestWithContext(bounded, http.MethodGet, c.server+path+"/exec?"+query.Encode(), nil)
	if err != nil {
		return nil, err
	}
	dialer := websocket.Dialer{
		Proxy: c.config.Proxy, NetDialContext: c.connections.Load().DialContext, TLSClientConfig: c.tls,
		Subprotocols: []string{protocol}, WriteBufferSize: 1 + maxMessage,
	}
	stream := &Stream{}
	upgrade, err := transport.HTTPWrappersForConfig(c.config, roundTripper(func(r *http.Request) (response *http.Response, err error) {
		stream.conn, response, err = dialer.DialContext(r.Context(), "ws"+strings.TrimPrefix(r.URL.String(), "http"), r.Header)
		if response != nil {
			return response, nil
		}
		return nil, err
	}))
	if err != nil {
		return nil, c.unreachable(ctx, err)
	}
	response, err := upgrade.RoundTrip(request)
	if err != nil {
		return nil, c.unreachable(ctx, err)
	}
	defer response.Body.Close()
	if stream.conn == nil {
		return nil, fmt.Errorf("exec, which needs WebSockets and Kubernetes 1.30 or later: %w", c.refused(response))
	}
	stream.conn.SetPongHandler(func(string) error {
		stream.unanswered.Store(0)
		return nil
	})
	pinging, stop := context.WithCancel(context.WithoutCancel(ctx))
	stream.stopPings = stop
	go stream.ping(pinging, c.pingEvery)
	return stream, nil
}

// ping drops a connection that has gone silent. TCP's own keep-alive would not, while a ping is under way.
func (s *Stream) ping(ctx context.Context, interval time.Duration) {
	for poll.Sleep(ctx, interval) == nil {
		if s.unanswered.Add(1) > maxUnanswered {
			_ = s.conn.Close()
			return
		}
		if s.conn.WriteControl(websocket.PingMessage, nil, time.Time{}) != nil {
			return // Read reports it.
		}
	}
}

// Read gives the command's standard output. After that comes io.EOF if the command succeeded, and
// else an error with the start of its standard error.
func (s *Stream) Read(p []byte) (int, error) {
	for s.end == nil {
		if s.output == nil {
			s.end = s.next()
			continue
		}
		n, err := s.output.Read(p)
		if err != nil { // One that is not the message's end comes again from the connection.
			s.output = nil
		}
		if n > 0 || len(p) == 0 {
			return n, nil
		}
	}
	return 0, s.end
}

func (s *Stream) next() error {
	_, message, err := s.conn.NextReader()
	if unanswered := s.unanswered.Swap(0); err != nil && unanswered > maxUnanswered {
		return s.failure("the connection to the pod has gone silent")
	} else if err != nil {
		return s.failure("the connection to the pod ended: " + err.Error())
	}
	var channel [1]byte
	if _, err := io.ReadFull(message, channel[:]); err != nil {
		return nil //nolint:nilerr // An empty message means nothing, and a broken connection shows at the next.
	}
	switch channel[0] {
	case stdoutChannel:
		s.output = message
	case stderrChannel:
		_, _ = io.CopyN(&s.stderr, message, int64(maxErrorText-s.stderr.Len()))
	case statusChannel:
		var outcome struct {
			Status  string `json:"status"`
			Message string `json:"message"`
		}
		if err := json.NewDecoder(io.LimitReader(message, maxErrorText)).Decode(&outcome); errors.Is(err, io.EOF) {
			return nil
		}
		if outcome.Status == "Success" {
			return io.EOF
		}
		return s.failure(outcome.Message)
	}
	return nil
}

func (s *Stream) failure(reason string) error {
	if said := strings.TrimSpace(s.stderr.String()); said != "" {
		return errs.Unavailable.Errorf("%q (%s)", said, reason)
	}
	return errs.Unavailable.Errorf("%s", reason)
}

// Write feeds the command's standard input.
func (s *Stream) Write(p []byte) (written int, err error) {
	for written < len(p) {
		part := p[written:min(len(p), written+maxMessage)]
		if err := s.send(stdinChannel, part); err != nil {
			return written, err
		}
		written += len(part)
	}
	return written, nil
}

// CloseWrite ends the command's standard input.
func (s *Stream) CloseWrite() error { return s.send(closeChannel, []byte{stdinChannel}) }

func (s *Stream) send(channel byte, payload []byte) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	message, err := s.conn.NextWriter(websocket.BinaryMessage)
	if err != nil {
		return err
	}
	_, _ = message.Write([]byte{channel}) // Close repeats a failure.
	_, _ = message.Write(payload)
	return message.Close()
}

// Close drops the connection, which ends the command's input and interrupts Read and Write.
func (s *Stream) Close() error {
	s.stopPings()
	return s.conn.Close()
}
