// Package upstream keeps connections to the user's MCP servers, on stdio or HTTP.
//
// A server is started when it is first needed, and again after it dies or its settings change. A call
// that may have reached it is never repeated. It is offered no capability, so it can ask nothing of a
// sandbox. Errors are not masked.
package upstream

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/santhosh-tekuri/jsonschema/v6"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mcpclient"
)

// A Set is safe for parallel use. It must be closed, once no call is in progress.
type Set struct {
	version string
	secrets *secrets.List
	http    *http.Client
	closing sync.WaitGroup

	mu    sync.Mutex
	slots map[string]*slot
}

// A slot holds one server's connection.
type slot struct {
	lock    chan struct{} // unlike a mutex, a caller can give up waiting for it
	current *connection
	removed bool
}

// NewSet returns a set that has started nothing.
func NewSet(version string, over http.RoundTripper, hidden *secrets.List) *Set {
	// A redirect would take the secret headers along.
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Set{version: version, secrets: hidden, http: &http.Client{Transport: over, CheckRedirect: noRedirects}, slots: map[string]*slot{}}
}

// Retain stops the servers that are not among these.
func (s *Set) Retain(servers map[string]config.Server) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, entry := range s.slots {
		if _, kept := servers[name]; kept {
			continue
		}
		delete(s.slots, name)
		s.closing.Go(func() {
			entry.lock <- struct{}{}
			defer func() { <-entry.lock }()
			entry.removed = true
			if entry.current != nil {
				entry.current.Close()
			}
		})
	}
}

// Close stops every server, and waits for them.
func (s *Set) Close() {
	s.Retain(nil)
	s.closing.Wait()
}

func (s *Set) connection(ctx context.Context, loaded *config.Loaded, name string) (*connection, error) {
	s.mu.Lock()
	entry := s.slots[name]
	if entry == nil {
		entry = &slot{lock: make(chan struct{}, 1)}
		s.slots[name] = entry
	}
	s.mu.Unlock()
	select {
	case entry.lock <- struct{}{}:
		defer func() { <-entry.lock }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if entry.removed {
		return nil, errors.New("it was taken out of the configuration")
	}
	settings := loaded.Config.Bridge.Servers[name]
	fingerprint, err := fingerprintOf(settings)
	if err != nil {
		return nil, err
	}
	if old := entry.current; old != nil && old.fingerprint == fingerprint && old.Alive() {
		return old, nil
	} else if old != nil {
		old.Close()
	}
	conn, err := s.connect(ctx, loaded, settings)
	if err != nil {
		return nil, err
	}
	entry.current = &connection{Conn: conn, fingerprint: fingerprint}
	return entry.current, nil
}

// fingerprintOf covers the values of secrets, so that a rotated one takes effect.
func fingerprintOf(settings config.Server) (string, error) {
	env, errEnv := config.ResolveAll(settings.Env)
	headers, err := config.ResolveAll(settings.Headers)
	return string(hosttool.Encode([]any{settings.Command, settings.URL, env, headers})), errors.Join(errEnv, err)
}

// use runs work on a live connection. It does so once more if the first try is known to have done
// nothing, or if the work is harmless.
func use[R any](ctx context.Context, s *Set, loaded *config.Loaded, name string, harmless bool, work func(*connection) (R, error)) (result R, _ error) {
	for first := true; ; first = false {
		c, err := s.connection(ctx, loaded, name)
		if err != nil {
			return result, failure(name, err)
		}
		if result, err = work(c); err == nil {
			return result, nil
		}
		if !mcpclient.Broken(err) || ctx.Err() != nil {
			return result, failure(name, err)
		}
		c.Close()
		if unsent := errors.Is(err, transport.ErrSessionTerminated) || errors.Is(err, mcpclient.ErrUnsent); !first || !harmless && !unsent {
			return result, failure(name, c.Explain(err))
		}
	}
}

func failure(name string, err error) error {
	class := errs.ClassOf(err)
	if errors.Is(err, mcp.ErrInvalidParams) {
		class = errs.InvalidArgument
	} else if class == errs.Internal {
		class = errs.Unavailable
	}
	return class.Errorf("the MCP server %s: %w", name, err)
}

// List asks a server for its tools, which have the names that it gives them.
func (s *Set) List(ctx context.Context, loaded *config.Loaded, server string) ([]mcp.Tool, error) {
	return use(ctx, s, loaded, server, true, func(c *connection) ([]mcp.Tool, error) { return c.list(ctx) })
}

// Find returns one tool, or nil. It asks the server only for a tool that it has not seen.
func (s *Set) Find(ctx context.Context, loaded *config.Loaded, server, tool string) (*mcp.Tool, error) {
	named := func(t mcp.Tool) bool { return t.Name == tool }
	tools, err := use(ctx, s, loaded, server, true, func(c *connection) ([]mcp.Tool, error) {
		if known := c.tools.Load(); known != nil && slices.ContainsFunc(*known, named) {
			return *known, nil
		}
		return c.list(ctx)
	})
	if i := slices.IndexFunc(tools, named); i >= 0 {
		return &tools[i], nil
	}
	return nil, err
}

// Call calls a tool.
func (s *Set) Call(ctx context.Context, loaded *config.Loaded, server, tool string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	return use(ctx, s, loaded, server, false, func(c *connection) (*mcp.CallToolResult, error) {
		return c.Call(ctx, tool, arguments)
	})
}

const maxStderr = 2000

// A connection is one life of a server, with what is known of it.
type connection struct {
	*mcpclient.Conn
	fingerprint string
	tools       atomic.Pointer[[]mcp.Tool]
}

func (s *Set) connect(ctx context.Context, loaded *config.Loaded, settings config.Server) (*mcpclient.Conn, error) {
	if settings.URL == "" {
		return mcpclient.Spawn(ctx, s.version, func(life context.Context) (*exec.Cmd, error) {
			cmd, err := hosttool.Prepare(life, loaded, settings.Command, settings.Command, settings.Env)
			if err == nil {
				cmd.Stderr = hosttool.NewExcerpt(maxStderr, s.secrets.ForHost(loaded))
			}
			return cmd, err
		})
	}
	headers, err := config.ResolveAll(settings.Headers)
	if err != nil {
		return nil, err
	}
	return mcpclient.Dial(ctx, s.version, settings.URL, headers, s.http)
}

func (c *connection) list(ctx context.Context) ([]mcp.Tool, error) {
	tools, err := c.List(ctx)
	if err == nil {
		c.tools.Store(&tools)
	}
	return tools, err
}

// Schema returns the JSON Schema of a tool's arguments.
func Schema(tool mcp.Tool) json.RawMessage {
	if tool.RawInputSchema != nil {
		return tool.RawInputSchema
	}
	return hosttool.Encode(tool.InputSchema)
}

// Check validates arguments, and returns them in one spelling, so that the server cannot read them
// otherwise than the person who approves them. A schema that does not compile is left to its server.
func Check(tool mcp.Tool, arguments json.RawMessage) (json.RawMessage, error) {
	if len(arguments) == 0 || string(arguments) == "null" {
		arguments = json.RawMessage("{}")
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(arguments))
	canonical := hosttool.Encode(value)
	if err != nil || canonical[0] != '{' {
		return nil, errs.InvalidArgument.Errorf("the arguments must be a JSON object")
	}
	if schema := compile(Schema(tool)); schema != nil {
		if err := schema.Validate(value); err != nil {
			_, reasons, _ := strings.Cut(err.Error(), "\n") // the first line names the schema
			return nil, errs.InvalidArgument.Errorf("the arguments do not fit the tool's schema:\n%s", reasons)
		}
	}
	return canonical, nil
}

func compile(raw json.RawMessage) *jsonschema.Schema {
	const location = "mem:///input.json"
	compiler := jsonschema.NewCompiler()
	compiler.UseLoader(jsonschema.SchemeURLLoader{}) // the default would read the files that a $ref names
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(raw))
	if err != nil || compiler.AddResource(location, document) != nil {
		return nil
	}
	schema, _ := compiler.Compile(location)
	return schema
}
