package preview

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

const (
	tunnelBuffer = 32 << 10
	acceptPause  = 50 * time.Millisecond
)

func serveTCP(ctx context.Context, listener net.Listener, target Target) {
	var connections sync.WaitGroup
	defer connections.Wait()
	for {
		outer, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // Out of descriptors, for now.
			time.Sleep(acceptPause)
			continue
		}
		connections.Go(func() {
			defer outer.Close()
			if inner, err := target.Dial(ctx, target.Port); err == nil {
				join(ctx, outer, inner)
			}
		})
	}
}

// join copies both ways and closes both. An end that can close its writing half alone is told of the
// other's end in that way.
func join(ctx context.Context, a, b io.ReadWriteCloser) {
	closeBoth := func() { _, _ = a.Close(), b.Close() }
	defer closeBoth()
	defer context.AfterFunc(ctx, closeBoth)()
	forward := func(to, from io.ReadWriteCloser) {
		_, err := io.Copy(to, from)
		if half, ok := to.(interface{ CloseWrite() error }); err != nil || !ok || half.CloseWrite() != nil {
			closeBoth()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { forward(a, b) })
	forward(b, a)
	back.Wait()
}

// tunnel carries a port's bytes in the binary messages of a WebSocket, at any path.
func tunnel(target Target) http.Handler {
	upgrader := websocket.Upgrader{
		Subprotocols:    []string{"binary"}, // Older versions of noVNC insist on it.
		ReadBufferSize:  tunnelBuffer,
		WriteBufferSize: tunnelBuffer,
		CheckOrigin:     func(*http.Request) bool { return true }, // The server in front has checked it.
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !websocket.IsWebSocketUpgrade(r) {
			http.Error(w, "This is a WebSocket. Give its URL to noVNC, or to another WebSocket client.", http.StatusUpgradeRequired)
			return
		}
		inner, err := target.Dial(r.Context(), target.Port)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer inner.Close()
		if socket, err := upgrader.Upgrade(w, r, nil); err == nil {
			join(r.Context(), &messages{socket: socket}, inner)
		}
	})
}

// messages is a WebSocket as a stream of bytes.
type messages struct {
	socket  *websocket.Conn
	current io.Reader
}

func (m *messages) Read(p []byte) (n int, err error) {
	if m.current == nil {
		if _, m.current, err = m.socket.NextReader(); err != nil {
			return 0, err
		}
	}
	if n, err = m.current.Read(p); errors.Is(err, io.EOF) {
		m.current, err = nil, nil
	}
	return n, err
}

func (m *messages) Write(p []byte) (int, error) {
	if err := m.socket.WriteMessage(websocket.BinaryMessage, p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (m *messages) Close() error {
	goodbye := websocket.FormatCloseMessage(websocket.CloseNormalClosure, "")
	_ = m.socket.WriteControl(websocket.CloseMessage, goodbye, time.Now().Add(time.Second))
	return m.socket.Close()
}
