package codex

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/url"
	"path"
	"sync"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

// The protocol is JSON-RPC without the "jsonrpc" key, with one message in each WebSocket frame.

// maxMessage leaves room for the largest file that can be read, in base64.
const maxMessage = 2 * wire.MaxEdit

// The error codes.
const (
	codeNotFound      = -32004
	codeInvalid       = -32600
	codeUnknownMethod = -32601
	codeInternal      = -32603
)

var errUnknownMethod = errors.New("sandbox-mcp does not offer this method")

// A request without an id is a notification.
type request struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
}

// A message is an answer or a notification of ours.
type message struct {
	ID     json.RawMessage `json:"id,omitempty"`
	Result any             `json:"result,omitempty"`
	Error  *failure        `json:"error,omitempty"`
	Method string          `json:"method,omitempty"`
	Params any             `json:"params,omitempty"`
}

type failure struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

type empty struct{}

// A fileURL is an absolute path, which the protocol spells as a URL.
type fileURL string

func (f fileURL) MarshalText() ([]byte, error) {
	return []byte((&url.URL{Scheme: "file", Path: string(f)}).String()), nil
}

func (f *fileURL) UnmarshalText(spelled []byte) error {
	parsed, err := url.Parse(string(spelled))
	if err != nil || parsed.Scheme != "file" || parsed.Host != "" || !path.IsAbs(parsed.Path) {
		return errs.InvalidArgument.Errorf("%q is no URL of a file", spelled)
	}
	*f = fileURL(path.Clean(parsed.Path))
	return nil
}

// A connection serves Codex's requests, each in a goroutine of its own.
type connection struct {
	*executor
	socket *websocket.Conn
	work   sync.WaitGroup

	sending sync.Mutex

	processesMu sync.Mutex
	processes   map[string]*process // by Codex's id
}

// serve returns when Codex has gone or ctx has ended, and every step has been recorded.
func (c *connection) serve(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer c.work.Wait()
	defer cancel()
	context.AfterFunc(ctx, func() { _ = c.socket.Close() })
	c.socket.SetReadLimit(maxMessage)
	for {
		var r request
		if err := c.socket.ReadJSON(&r); err != nil {
			return
		}
		if r.ID == nil {
			continue // The only notification is "initialized".
		}
		c.work.Go(func() {
			result, err := c.answer(ctx, r)
			if err != nil {
				c.send(message{ID: r.ID, Error: c.failureOf(err)})
				return
			}
			c.send(message{ID: r.ID, Result: result})
		})
	}
}

// answer is the list of the methods that Codex may call.
func (c *connection) answer(ctx context.Context, r request) (any, error) {
	switch r.Method {
	case "initialize":
		return call(ctx, r, c.initialize)
	case "environment/info":
		return c.describe(), nil
	case "environment/status":
		return status{"ready"}, nil
	case "environmentConfig/read":
		return noConfiguration(), nil
	case "process/start":
		return call(ctx, r, c.startProcess)
	case "process/read":
		return call(ctx, r, c.readProcess)
	case "process/write":
		return call(ctx, r, c.writeProcess)
	case "process/signal":
		return call(ctx, r, c.interruptProcess)
	case "process/terminate":
		return call(ctx, r, c.terminateProcess)
	case "fs/getMetadata":
		return call(ctx, r, c.getMetadata)
	case "fs/canonicalize":
		return call(ctx, r, c.canonicalize)
	case "fs/walk":
		return call(ctx, r, c.walk)
	case "fs/readFile":
		return call(ctx, r, c.readFile)
	case "fs/writeFile":
		return call(ctx, r, c.writeFile)
	case "fs/remove":
		return call(ctx, r, c.remove)
	}
	c.Log.Warn("refused an unknown request of Codex's", "method", r.Method)
	return nil, errUnknownMethod
}

func call[Params, Result any](ctx context.Context, r request, method func(context.Context, Params) (Result, error)) (any, error) {
	var params Params
	if err := json.Unmarshal(r.Params, &params); err != nil {
		return nil, errs.InvalidArgument.Errorf("the parameters of %s: %w", r.Method, err)
	}
	return method(ctx, params)
}

func (c *connection) failureOf(err error) *failure {
	described := service.FailureOf(err)
	c.keep(described.Notes)
	code := codeInternal
	switch {
	case errors.Is(err, errUnknownMethod):
		code = codeUnknownMethod
	case described.Code == errs.NotFound:
		code = codeNotFound
	case described.Code == errs.InvalidArgument:
		code = codeInvalid
	}
	return &failure{code, described.Message}
}

func (c *connection) send(m message) {
	c.sending.Lock()
	defer c.sending.Unlock()
	_ = c.socket.WriteJSON(m) // If the connection is lost, serve notices.
}

type initializeRequest struct {
	ResumeSessionID string `json:"resumeSessionId"`
}

type initializeResult struct {
	SessionID   string      `json:"sessionId"`
	Environment environment `json:"environmentInfo"`
}

type status struct {
	Status string `json:"status"`
}

type environment struct {
	Shell struct {
		Name string `json:"name"`
		Path string `json:"path"`
	} `json:"shell"`
	Cwd          fileURL `json:"cwd"`
	Capabilities struct {
		ConfigRead bool `json:"environmentConfigRead"`
	} `json:"capabilities"`
}

func (c *connection) initialize(_ context.Context, r initializeRequest) (initializeResult, error) {
	if r.ResumeSessionID != "" {
		return initializeResult{}, errs.InvalidArgument.Errorf("unknown session id %s", r.ResumeSessionID)
	}
	c.markConnected()
	return initializeResult{rand.Text(), c.describe()}, nil
}

func (c *connection) describe() environment {
	described := environment{Cwd: fileURL(c.start)}
	described.Shell.Name, described.Shell.Path = "bash", "/bin/bash"
	// Without this capability, Codex would look for its configuration among the sandbox's files.
	described.Capabilities.ConfigRead = true
	return described
}

type configuration struct {
	CodexHome    fileURL `json:"codexHomeDir"`
	Config       layers  `json:"config"`
	Requirements layers  `json:"requirements"`
}

type layers struct {
	Layers              [0]empty `json:"layers"`
	CloudInsertionIndex int      `json:"cloudInsertionIndex"`
}

// noConfiguration is all that Codex learns of settings in the sandbox, since the model can write any file there.
func noConfiguration() configuration { return configuration{CodexHome: "/nonexistent"} }
