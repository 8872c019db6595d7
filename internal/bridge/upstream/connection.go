package upstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/text"
)

const (
	maxMessage = 16 << 20
	maxStderr  = 2000
	// exitPatience is how long a server may take to exit after the end of its input.
	exitPatience = time.Second
)

// errUnsent marks a request that the server cannot have seen.
var errUnsent = errors.New("it no longer reads its input")

// A connection is one life of a server.
type connection struct {
	client      *client.Client
	fingerprint string
	tools       atomic.Pointer[[]mcp.Tool]
	life        context.Context
	end         context.CancelFunc
	close       func() // waits, and can be repeated

	// Only a process has these.
	exited chan struct{}
	exit   string // how it ended; read it after close
}

// connect tries the handshake first. Older servers ignore or die of a request that comes before it,
// whereas one that has no handshake says so at once.
func (s *Set) connect(ctx context.Context, loaded *config.Loaded, settings config.Server) (*connection, error) {
	for options := []client.ClientOption{client.WithLegacyProtocolOnly()}; ; options = nil { //nolint:staticcheck // Older servers need the handshake.
		c, err := s.open(loaded, settings, options)
		if err != nil {
			return nil, err
		}
		if err = c.client.Start(c.life); err == nil {
			_, err = c.client.Initialize(ctx, mcp.InitializeRequest{Params: mcp.InitializeParams{
				ClientInfo: mcp.Implementation{Name: "sandbox-mcp", Version: s.version},
			}})
		}
		if err == nil {
			return c, nil
		}
		died := errors.Is(err, transport.ErrTransportClosed) || errors.Is(err, errUnsent)
		if c.close(); options == nil || died || ctx.Err() != nil {
			return nil, c.explain(err)
		}
	}
}

func (s *Set) open(loaded *config.Loaded, settings config.Server, options []client.ClientOption) (*connection, error) {
	c := &connection{}
	c.life, c.end = context.WithCancel(context.Background())
	var over transport.Interface
	headers, err := config.ResolveAll(settings.Headers)
	if err == nil && settings.URL == "" {
		over, err = c.spawn(loaded, settings)
	} else if err == nil {
		over, err = transport.NewStreamableHTTP(settings.URL, transport.WithHTTPBasicClient(s.http), transport.WithHTTPHeaders(headers),
			transport.WithHTTPMaxMessageBytes(maxMessage), transport.WithHTTPLogger(slog.New(slog.DiscardHandler)))
	}
	if err != nil {
		c.end()
		return nil, err
	}
	c.client = client.NewClient(over, options...)
	c.close = sync.OnceFunc(func() {
		defer c.end()
		if _ = c.client.Close(); c.exited == nil { // Nothing is left to do about a server that is gone.
			return
		}
		defer time.AfterFunc(exitPatience, c.end).Stop()
		<-c.exited
	})
	return c, nil
}

// spawn starts the process itself, since mcp-go would neither bound a line nor end the process's group.
func (c *connection) spawn(loaded *config.Loaded, settings config.Server) (transport.Interface, error) {
	cmd, err := hosttool.Prepare(c.life, loaded, settings.Command, settings.Command, settings.Env)
	if err != nil {
		return nil, err
	}
	// An in-memory pipe, so that Wait lets the last words of a server be read.
	output, sink := io.Pipe()
	stderr := hosttool.NewExcerpt(maxStderr, maskerOf(settings))
	cmd.Stdout, cmd.Stderr = &lineLimit{to: sink, exceeded: c.end}, stderr
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("%w; the user must check bridge.servers in the configuration", err)
	}
	c.exited = make(chan struct{})
	go c.reap(cmd, sink, stderr)
	stdio := transport.NewIO(output, requests{input, output}, nil)
	transport.WithCommandLogger(slog.New(slog.DiscardHandler))(stdio)
	return stdio, nil
}

// maskerOf leaves out bare values, which are often plain words.
func maskerOf(settings config.Server) *text.Masker {
	secrets := slices.Collect(maps.Values(settings.Env))
	return config.MaskerOf(slices.DeleteFunc(secrets, func(s config.Secret) bool { return s.Env == "" && s.File == "" }))
}

func (c *connection) reap(cmd *exec.Cmd, sink io.Closer, stderr fmt.Stringer) {
	defer close(c.exited)
	_ = cmd.Wait() // The state says more.
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	if c.exit = cmd.ProcessState.String(); cmd.Stdout.(*lineLimit).length > maxMessage {
		c.exit = "a message was over the limit of " + text.Size(maxMessage)
	}
	if said := strings.TrimSpace(stderr.String()); said != "" {
		c.exit += "; it said: " + said
	}
	c.end()
	_ = sink.Close()
}

// guard ends the connection if a request outlasts its context, as one does that is written to a process
// which has stopped reading. Call stop when the request has returned.
func (c *connection) guard(ctx context.Context) (stop func()) {
	returned := make(chan struct{})
	release := context.AfterFunc(ctx, func() {
		select {
		case <-returned:
		case <-time.After(exitPatience):
			c.end()
		}
	})
	return func() {
		release()
		close(returned)
	}
}

// explain says why a connection, now closed, failed. It never quotes a URL, which may hold a key.
func (c *connection) explain(err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	if c.exited == nil {
		return err
	}
	return errs.Unavailable.Errorf("%w; it ended (%s), and the next call starts it again", err, c.exit)
}

func (c *connection) list(ctx context.Context) ([]mcp.Tool, error) {
	listed, err := c.client.ListTools(ctx, mcp.ListToolsRequest{})
	if err != nil {
		return nil, err
	}
	c.tools.Store(&listed.Tools)
	return listed.Tools, nil
}

// requests is a process's input. Closing it also lets go of the output, which then has no reader.
type requests struct {
	input  io.WriteCloser
	output io.Closer
}

func (r requests) Write(p []byte) (int, error) {
	n, err := r.input.Write(p)
	if n == 0 && (errors.Is(err, syscall.EPIPE) || errors.Is(err, os.ErrClosed)) {
		err = errUnsent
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
	if l.length += len(p); bytes.IndexByte(p, '\n') >= 0 {
		l.length = len(p) - bytes.LastIndexByte(p, '\n')
	}
	if l.length > maxMessage {
		l.exceeded()
		return 0, io.ErrShortWrite
	}
	return l.to.Write(p)
}
