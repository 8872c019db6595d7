package preview

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/test/testenv"
)

// The test speaks RFB as noVNC does, as far as the first picture.
func TestVNCWithARealServer(t *testing.T) {
	const width, height = 320, 200
	server, port := testenv.NeedProgram(t, "Xtigervnc"), freePort(t)
	_, url := open(t, Target{Port: port, Protocol: VNC, Dial: throughGuest(t)})
	require.Regexp(t, `^ws://127\.0\.0\.1:\d+$`, url)
	assert.Equal(t, http.StatusUpgradeRequired, fetch(t, "http"+url[2:], "").status)

	_, err := wire.Exec.Call(t.Context(), guesttest.Start(t, t.TempDir()), wire.ExecRequest{Background: true, Command: fmt.Sprintf(
		"%s -displayfd 1 -nolisten unix -rfbport %d -localhost -SecurityTypes None -geometry %dx%d -depth 24", server, port, width, height)})
	require.NoError(t, err)
	var socket *websocket.Conn
	require.Eventually(t, func() bool {
		header := http.Header{"Sec-WebSocket-Protocol": {"binary"}, "Origin": {"http://localhost:6080"}}
		socket, err = dialSocket(url+"/websockify", header)
		return err == nil
	}, 30*time.Second, 20*time.Millisecond)
	defer socket.Close()
	assert.Equal(t, "binary", socket.Subprotocol())
	require.NoError(t, socket.SetReadDeadline(time.Now().Add(30*time.Second)))

	conn := &messages{socket: socket}
	exchange := func(send string, size int) []byte {
		_, err := io.WriteString(conn, send)
		require.NoError(t, err)
		reply := make([]byte, size)
		_, err = io.ReadFull(conn, reply)
		require.NoError(t, err)
		return reply
	}
	number := func(data []byte) int { return int(binary.BigEndian.Uint16(data)) }
	require.Equal(t, "RFB 003.008\n", string(exchange("", 12)))
	require.Equal(t, []byte{1, 1}, exchange("RFB 003.008\n", 2), "one kind of security: none")
	require.Equal(t, make([]byte, 4), exchange("\x01", 4))
	screen := exchange("\x01", 24)
	require.Equal(t, []int{width, height}, []int{number(screen), number(screen[2:])})
	exchange("", number(screen[22:])) // its name

	pixels := 0
	for range number(exchange("\x03\x00\x00\x00\x00\x00"+string(screen[:4]), 4)[2:]) {
		rectangle := exchange("", 12)
		area := number(rectangle[4:]) * number(rectangle[6:])
		exchange("", 4*area)
		pixels += area
	}
	assert.GreaterOrEqual(t, pixels, width*height)
}
