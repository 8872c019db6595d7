package sprites

import (
	"encoding/json"
	"io"
	"slices"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/support/errs"
)

// The first byte of a binary message says what the rest is.
const (
	frameStdin  = 0
	frameStdout = 1
	frameStderr = 2
	frameExit   = 3
)

const (
	maxMessage = 16 << 20
	maxOutput  = 64 << 10
	maxWrite   = 32 << 10 // the service does not say how long a message may be
)

// A command is the standard input and output of a program in a sprite.
type command struct {
	client *hosted.Client
	socket *websocket.Conn

	// Only Read changes these.
	stdout, stderr []byte
	exited         bool
	exitCode       int
}

// Read ends with the command, and not with the socket, which the service keeps open for some seconds more.
func (c *command) Read(p []byte) (int, error) {
	for len(c.stdout) == 0 {
		if c.exited && c.exitCode != 0 {
			return 0, errs.Unavailable.Errorf("the sprite's command ended with code %d: %s", c.exitCode, c.client.Quote(string(c.stderr)))
		} else if c.exited {
			return 0, io.EOF
		}
		kind, message, err := c.socket.ReadMessage()
		if err != nil {
			return 0, io.ErrUnexpectedEOF
		}
		c.take(kind, message)
	}
	n := copy(p, c.stdout)
	c.stdout = c.stdout[n:]
	return n, nil
}

func (c *command) take(kind int, message []byte) {
	switch {
	case kind == websocket.TextMessage:
		var notice struct {
			Type     string `json:"type"`
			ExitCode int    `json:"exit_code"`
		}
		if json.Unmarshal(message, &notice) == nil && notice.Type == "exit" {
			c.exited, c.exitCode = true, notice.ExitCode
		}
	case len(message) == 0:
	case message[0] == frameStdout:
		c.stdout = message[1:]
	case message[0] == frameStderr && len(c.stderr) < maxOutput:
		c.stderr = append(c.stderr, message[1:]...)
	case message[0] == frameExit:
		c.exited = true
		if len(message) > 1 {
			c.exitCode = int(message[1])
		}
	}
}

func (c *command) Write(p []byte) (n int, _ error) {
	for part := range slices.Chunk(p, maxWrite) {
		if err := c.socket.WriteMessage(websocket.BinaryMessage, append([]byte{frameStdin}, part...)); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

func (c *command) Close() error { return c.socket.Close() }
