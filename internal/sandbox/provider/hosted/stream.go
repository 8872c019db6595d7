package hosted

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/gorilla/websocket"
)

const (
	dialTimeout = 30 * time.Second
	bufferSize  = 64 << 10

	// Port is where a machine accepts streams, if its service has no stream of its own.
	Port = 7391
	// secretHeader is not Authorization, which a service's proxy may take for itself.
	secretHeader = "X-Sandbox-Mcp-Secret"
)

// DialPort is [Machine.Dial] for a service that publishes [Port] at a URL. The header is what its proxy asks for.
//
// Anybody may find that URL, so each stream has a secret of its own. The machine learns its digest through the
// service's API, which shows that the caller has the token. The token itself is not sent to the port.
func (c *Client) DialPort(ctx context.Context, m Machine, address string, header http.Header) (io.ReadWriteCloser, error) {
	secret := rand.Text()
	if err := c.RunOn(ctx, m, "open the sandbox's port", guestWord+" "+PortCommand+" "+digest(secret)); err != nil {
		return nil, err
	}
	header.Set(secretHeader, secret)
	socket, err := c.openSocket(ctx, Request{Path: address}, header)
	if err != nil {
		return nil, err
	}
	return &stream{socket: socket}, nil
}

func digest(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

// A stream carries bytes in the binary messages of a WebSocket.
type stream struct {
	socket  *websocket.Conn
	message io.Reader // the one that is being read
}

func (s *stream) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil && len(p) > 0 {
		if s.message == nil {
			if _, s.message, err = s.socket.NextReader(); err != nil {
				return 0, io.EOF // However the socket ended, the other side is gone.
			}
		}
		if n, err = s.message.Read(p); errors.Is(err, io.EOF) {
			s.message, err = nil, nil
		}
	}
	return n, err
}

func (s *stream) Write(p []byte) (int, error) {
	if err := s.socket.WriteMessage(websocket.BinaryMessage, p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (s *stream) Close() error { return s.socket.Close() }
