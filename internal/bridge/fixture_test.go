package bridge_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/test/e2e"
)

const (
	allowAll = "policy: {default: allow, host_tools: {allow: ['*']}}\n"
	sayTool  = "say: {description: Say it, command: [printf, 'host says %s', '{text}'], input: {text: {}}}"
	secret   = "made-up-s3cr3t-value"
	poll     = 5 * time.Millisecond
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == serverArgument {
		os.Exit(serveOnStdio())
	}
	home, err := os.MkdirTemp("", "home")
	if err != nil || os.Setenv("XDG_CONFIG_HOME", home) != nil || os.Setenv("TEST_KEY", secret) != nil {
		os.Exit(1)
	}
	code := m.Run()
	_ = os.RemoveAll(home)
	os.Exit(code)
}

// A host is a project with a bridge to the outside, in this process.
type host struct {
	*bridge.Remote
	t       *testing.T
	svc     *service.Service
	project string
	file    string
	web     *http.Client
}

func person() service.Caller { return service.Caller{User: true} }

func newHost(t *testing.T, yaml string) *host {
	h := &host{t: t, project: t.TempDir(), file: filepath.Join(t.TempDir(), "config.yaml")}
	h.web = &http.Client{Transport: &http.Transport{}, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	h.configure(yaml)
	h.svc = service.New(service.Options{Flags: config.Flags{Project: h.project, WorkDir: h.project, Config: h.file, StateDir: t.TempDir()}})
	t.Cleanup(func() { require.NoError(t, h.svc.Close(context.Background(), sandbox.Ending{})) })
	return h
}

func (h *host) open(options bridge.RemoteOptions) *host {
	remote, err := bridge.Open(h.t.Context(), h.svc, service.Caller{}, options)
	require.NoError(h.t, err)
	h.Remote = remote
	h.t.Cleanup(func() { _ = remote.Close(context.Background()) })
	return h
}

func start(t *testing.T, yaml string) *host { return newHost(t, yaml).open(bridge.RemoteOptions{}) }

func (h *host) configure(yaml string) {
	require.NoError(h.t, os.WriteFile(h.file, []byte(yaml), 0o600))
}

func (h *host) client() *e2e.Client { return h.connect("", e2e.ClientOptions{}) }

func (h *host) connect(query string, options e2e.ClientOptions) *e2e.Client {
	over, err := transport.NewStreamableHTTP(h.Access.URL+query, transport.WithHTTPBasicClient(h.web),
		transport.WithHTTPHeaders(map[string]string{"Authorization": "Bearer " + h.Access.Token}))
	require.NoError(h.t, err)
	return e2e.Connect(h.t, over, options)
}

func (h *host) request(method, url, body string, headers ...string) *http.Request {
	request, err := http.NewRequestWithContext(h.t.Context(), method, url, strings.NewReader(body))
	require.NoError(h.t, err)
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	return request
}

type answer struct {
	status int
	header http.Header
	body   string
}

func (h *host) send(method, url, body string, headers ...string) answer {
	response, err := h.web.Do(h.request(method, url, body, headers...))
	require.NoError(h.t, err)
	defer response.Body.Close()
	raw, err := io.ReadAll(response.Body)
	require.NoError(h.t, err)
	return answer{response.StatusCode, response.Header, string(raw)}
}

func callBody(tool string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":%q}}`, tool)
}

func (h *host) audit(kind audit.Kind) []audit.Entry {
	entries, err := h.svc.Audit(h.t.Context(), person(), service.AuditRequest{Kind: string(kind)})
	require.NoError(h.t, err)
	return entries
}

func (h *host) approve(id string) {
	_, err := h.svc.Approve(h.t.Context(), person(), id, false)
	require.NoError(h.t, err)
}

func toolNames(t *testing.T, c *e2e.Client) (names []string) {
	listed, err := c.MCP.ListTools(t.Context(), mcp.ListToolsRequest{})
	require.NoError(t, err)
	for _, tool := range listed.Tools {
		names = append(names, tool.Name)
	}
	return names
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, e2e.Timeout, poll)
}
