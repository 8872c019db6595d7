// Package mcpclient connects to another program's MCP server, on stdio or HTTP, in any revision.
//
// A message is bounded, the server is offered no capability, and a process's group ends with it.
package mcpclient

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/support/errs"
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
