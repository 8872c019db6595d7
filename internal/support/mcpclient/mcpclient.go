// Package mcpclient connects to another program's MCP server, on stdio or HTTP, in any revision.
//
// A message is bounded, the server is offered no capability, and a process's group ends with it.
package mcpclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxMessage = 16 << 20
	// exitTimeout is how long a server may take to exit after the end of its input.
	exitTimeout = 2 * time.Second
)

// A Conn is one connection to a server. On stdio it lasts as long as one process. It is safe for parallel use.
type Conn struct {
	client  *client.Client
	life    context.Context
	end     context.CancelFunc
	closing sync.Once

	// Only a process has these.
	exited chan struct{}
	exit   string       // how it ended; read it once exited is closed
	sent   atomic.Int64 // bytes that its input has taken
}

// Dial connects to a server on streamable HTTP.
func Dial(ctx context.Context, version, address string, headers map[string]string, over *http.Client) (*Conn, error) {
	return connect(ctx, version, func(*Conn) (transport.Interface, error) {
		return transport.NewStreamableHTTP(address, transport.WithHTTPBasicClient(over), transport.WithHTTPHeaders(headers),
			transport.WithHTTPMaxMessageBytes(maxMessage), transport.WithHTTPLogger(slog.New(slog.DiscardHandler)))
	})
}

// connect first tries the revisions that begin with a handshake. An older server ignores a request that comes
// before the handshake, or crashes on it, whereas a newer one refuses the handshake at once.
func connect(ctx context.Context, version string, open func(*Conn) (transport.Interface, error)) (*Conn, error) {
	for options := []client.ClientOption{client.WithLegacyProtocolOnly()}; ; options = nil { //nolint:staticcheck // Older servers need the handshake.
		c := &Conn{}
		c.life, c.end = context.WithCancel(context.Background())
		over, err := open(c)
		if err != nil {
			c.end()
			return nil, err
		}
		c.client = client.NewClient(over, options...)
		if err = c.client.Start(c.life); err == nil {
			_, err = c.client.Initialize(ctx, mcp.InitializeRequest{Params: mcp.InitializeParams{
				ClientInfo: mcp.Implementation{Name: "sandbox-mcp", Version: version},
			}})
		}
		if err == nil {
			return c, nil
		}
		died := errors.Is(err, transport.ErrTransportClosed) || errors.Is(err, ErrUnsent)
		c.Close()
		if options == nil || died || ctx.Err() != nil {
			return nil, c.Explain(err)
		}
	}
}

// Alive reports whether the connection has yet to end.
func (c *Conn) Alive() bool { return c.life.Err() == nil }

// List returns the server's tools.
func (c *Conn) List(ctx context.Context) ([]mcp.Tool, error) {
	defer c.endIfStuck(ctx)()
	listed, err := c.client.ListTools(ctx, mcp.ListToolsRequest{})
	if err != nil {
		return nil, err
	}
	return listed.Tools, nil
}

// Call calls a tool with arguments that are encoded as JSON.
func (c *Conn) Call(ctx context.Context, tool string, arguments any) (*mcp.CallToolResult, error) {
	defer c.endIfStuck(ctx)()
	before := c.sent.Load()
	result, err := c.client.CallTool(ctx, mcp.CallToolRequest{Params: mcp.CallToolParams{Name: tool, Arguments: arguments}})
	// mcp-go has one error for a process that ended before the request and for one that ended after it.
	if c.exited != nil && errors.Is(err, transport.ErrTransportClosed) && c.sent.Load() == before {
		err = transport.NewError(ErrUnsent)
	}
	return result, err
}

// endIfStuck ends the connection if a request does not return after its context has ended. That happens when it is
// written to a process that has stopped reading. Call stop when the request has returned.
func (c *Conn) endIfStuck(ctx context.Context) (stop func()) {
	returned := make(chan struct{})
	release := context.AfterFunc(ctx, func() {
		select {
		case <-returned:
		case <-time.After(exitTimeout):
			c.end()
		}
	})
	return func() {
		release()
		close(returned)
	}
}

// Broken reports whether a request failed because of its connection, which should then be closed.
func Broken(err error) bool {
	_, broken := errors.AsType[*transport.Error](err)
	return broken
}

// Close ends the connection, and waits for its process. It can be repeated.
func (c *Conn) Close() {
	c.closing.Do(func() {
		defer c.end()
		_ = c.client.Close()
		if c.exited == nil { // Nothing is left to do about a server that is gone.
			return
		}
		defer time.AfterFunc(exitTimeout, c.end).Stop()
		<-c.exited
	})
}

// Explain says why a connection, now closed, failed. It never quotes a URL, which may hold a key.
func (c *Conn) Explain(err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	if c.exited == nil {
		return err
	}
	return errs.Unavailable.Errorf("%w; it ended (%s), and the next call starts it again", err, c.exit)
}

// ErrUnsent marks a request that the server cannot have seen.
var ErrUnsent = errors.New("it no longer reads its input")

// Spawn starts a server on stdio, since mcp-go would neither bound a line nor end the process's group.
// prepare returns a command that leads a group and ends with life. If its Stderr is a [fmt.Stringer],
// [Conn.Explain] quotes that.
func Spawn(ctx context.Context, version string, prepare func(life context.Context) (*exec.Cmd, error)) (*Conn, error) {
	return connect(ctx, version, func(c *Conn) (transport.Interface, error) {
		cmd, err := prepare(c.life)
		if err != nil {
			return nil, err
		}
		// With an in-memory pipe, Wait returns only once all of the server's output has been read.
		output, sink := io.Pipe()
		cmd.Stdout = &lineLimit{to: sink, exceeded: c.end}
		input, err := cmd.StdinPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			return nil, fmt.Errorf("%w; the user must check its command in the configuration", err)
		}
		c.exited = make(chan struct{})
		go c.reap(cmd, sink)
		stdio := transport.NewIO(output, requests{input, output, &c.sent}, nil)
		transport.WithCommandLogger(slog.New(slog.DiscardHandler))(stdio)
		return stdio, nil
	})
}

func (c *Conn) reap(cmd *exec.Cmd, sink io.Closer) {
	defer close(c.exited)
	_ = cmd.Wait() // The state says more.
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	c.exit = cmd.ProcessState.String()
	if cmd.Stdout.(*lineLimit).length > maxMessage {
		c.exit = "a message was over the limit of " + text.Size(maxMessage)
	}
	if stderr, ok := cmd.Stderr.(fmt.Stringer); ok {
		if said := strings.TrimSpace(stderr.String()); said != "" {
			c.exit += "; it said: " + said
		}
	}
	c.end()
	_ = sink.Close()
}

// requests is a process's input. Closing it also lets go of the output, which then has no reader.
type requests struct {
	input  io.WriteCloser
	output io.Closer
	sent   *atomic.Int64
}

func (r requests) Write(p []byte) (int, error) {
	n, err := r.input.Write(p)
	r.sent.Add(int64(n))
	if n == 0 && (errors.Is(err, syscall.EPIPE) || errors.Is(err, os.ErrClosed)) {
		err = ErrUnsent
	}
	return n, err
}

func (r requests) Close() error { return errors.Join(r.input.Close(), r.output.Close()) }

// A lineLimit passes a stream on until a line is too long.
type lineLimit struct {
	to       io.Writer
	exceeded func()
	length   int
}

func (l *lineLimit) Write(p []byte) (int, error) {
	l.length += len(p)
	if bytes.IndexByte(p, '\n') >= 0 {
		l.length = len(p) - bytes.LastIndexByte(p, '\n')
	}
	if l.length > maxMessage {
		l.exceeded()
		return 0, io.ErrShortWrite
	}
	return l.to.Write(p)
}
