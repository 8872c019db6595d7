package team

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestMain(m *testing.M) {
	// Replicas in this process must not read the configuration of whoever runs the tests.
	os.Setenv("XDG_CONFIG_HOME", filepath.Join(os.TempDir(), "absent-"+rand.Text()))
	m.Run()
}

// A deployment is a store and a configuration, with any number of replicas.
type deployment struct {
	*e2e.World
	t               testing.TB
	database, blobs string
}

func embedded(t testing.TB) *deployment {
	d := &deployment{World: e2e.New(t), t: t}
	t.Cleanup(d.removeEnvironments)
	d.configure("")
	return d
}

func shared(t testing.TB) *deployment {
	database, blobs := storetest.Shared(t)
	d := &deployment{World: e2e.New(t), t: t, database: database, blobs: blobs}
	t.Cleanup(d.removeEnvironments)
	for _, name := range []string{"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} {
		d.Env = append(d.Env, name+"="+testenv.NeedEnv(t, name))
	}
	d.configure("")
	return d
}

// removeEnvironments removes the native environments of all tenants, whose cgroups would outlive the state folder.
func (d *deployment) removeEnvironments() {
	p, err := native.Kind.Open(provider.Engine{}, provider.Host{StateDir: d.State})
	require.NoError(d.t, err)
	defer p.Close()
	all, _ := p.List(context.Background()) // A test may have taken the folder away.
	for _, environment := range all {
		require.NoError(d.t, p.Destroy(context.Background(), environment.ID))
	}
}

func onEachStore(t *testing.T, test func(*testing.T, *deployment)) {
	t.Parallel()
	for name, fresh := range map[string]func(testing.TB) *deployment{"embedded": embedded, "shared": shared} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, fresh(t))
		})
	}
}

func (d *deployment) configure(yaml string) {
	d.Configure(fmt.Sprintf("store: {database: %q, blobs: %q}\n%s", d.database, d.blobs, yaml))
}

func (d *deployment) token(user string, more ...string) string {
	return strings.TrimSuffix(d.Run(append([]string{"token", "create", "--user", user}, more...)...), "\n")
}

type replica struct {
	t            testing.TB
	url, metrics string
	log          *testenv.Log

	// These are for one in this process.
	drain func()
	done  chan error
	// This is for the real binary.
	cmd *exec.Cmd
}

func (d *deployment) awaitListening(r *replica) *replica {
	d.t.Helper()
	d.t.Cleanup(func() {
		if d.t.Failed() {
			d.t.Logf("a replica's log:\n%s", r.log)
		}
	})
	d.Await("the replica listens", func() bool {
		for line := range strings.Lines(r.log.String()) {
			var entry struct{ Msg, URL, Metrics string }
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == "listening" {
				r.url, r.metrics = entry.URL, entry.Metrics
			}
		}
		return r.url != ""
	})
	return r
}

// replica starts one in this process, where the race detector sees it.
func (d *deployment) replica(o Options) *replica {
	d.t.Helper()
	ctx, drain := context.WithCancel(context.Background())
	r := &replica{t: d.t, log: &testenv.Log{}, drain: drain, done: make(chan error, 1)}
	o.Address, o.Log = "127.0.0.1:0", slog.New(slog.NewJSONHandler(r.log, nil))
	o.Rate, o.Burst = cmp.Or(o.Rate, DefaultRate), cmp.Or(o.Burst, DefaultBurst)
	s, err := New(o)
	require.NoError(d.t, err)
	flags := config.Flags{Project: d.Project, StateDir: d.State, Config: filepath.Join(d.Root, "config.yaml")}
	svc := service.New(s.ServiceOptions(ClosingPreviews(service.Options{Flags: flags, Log: o.Log, Binary: testenv.Binary(d.t)})))
	go func() {
		defer close(r.done)
		err := s.Serve(ctx, svc)
		r.done <- cmp.Or(err, svc.Close(context.Background(), sandbox.Ending{}))
	}()
	d.t.Cleanup(func() { drain(); <-r.done })
	return d.awaitListening(r)
}

// process starts the real binary.
func (d *deployment) process(flags ...string) *replica {
	d.t.Helper()
	r := &replica{t: d.t, log: &testenv.Log{}}
	r.cmd = d.Command(context.Background(), append([]string{"serve", "--http", "127.0.0.1:0"}, flags...)...)
	r.cmd.Stderr = r.log
	require.NoError(d.t, r.cmd.Start())
	d.t.Cleanup(func() { _, _ = r.cmd.Process.Signal(os.Interrupt), r.cmd.Wait() })
	return d.awaitListening(r)
}

func (r *replica) at(path string) string { return strings.TrimSuffix(r.url, mcpPath) + path }

func (r *replica) host() string { return strings.Split(r.url, "/")[2] }

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// balance sends each request to the next replica, whatever its URL says.
func balance(t testing.TB, replicas ...*replica) *http.Client {
	var mu sync.Mutex
	next, direct := 0, &http.Transport{}
	t.Cleanup(direct.CloseIdleConnections)
	return &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
			r = r.Clone(r.Context())
			mu.Lock()
			r.URL.Host, next = replicas[next].host(), (next+1)%len(replicas)
			mu.Unlock()
			return direct.RoundTrip(r)
		}),
	}
}

// connect returns an MCP client whose requests go to each replica in turn.
func connect(secret string, options e2e.ClientOptions, replicas ...*replica) *e2e.Client {
	t := replicas[0].t
	t.Helper()
	over, err := transport.NewStreamableHTTP(replicas[0].url, transport.WithHTTPBasicClient(balance(t, replicas...)),
		transport.WithHTTPHeaders(map[string]string{"Authorization": "Bearer " + secret}))
	require.NoError(t, err)
	return e2e.Connect(t, over, options)
}

func (r *replica) as(secret string) *e2e.Client { return connect(secret, e2e.ClientOptions{}, r) }

type answer struct {
	status int
	header http.Header
	body   string
}

// open sends a request to this replica, whatever its URL says. The headers are names and values in turn.
func (r *replica) open(method, address, body string, headers ...string) *http.Response {
	r.t.Helper()
	request, err := http.NewRequestWithContext(r.t.Context(), method, address, strings.NewReader(body))
	require.NoError(r.t, err)
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	response, err := balance(r.t, r).Do(request)
	require.NoError(r.t, err)
	return response
}

func (r *replica) send(method, address, body string, headers ...string) answer {
	r.t.Helper()
	response := r.open(method, address, body, headers...)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return answer{response.StatusCode, response.Header, string(content)}
}

func (r *replica) get(address string, headers ...string) answer {
	r.t.Helper()
	return r.send(http.MethodGet, address, "", headers...)
}

const modernMeta = `"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}`

func modernHeaders(secret, method string) []string {
	return []string{"Authorization", "Bearer " + secret, "Mcp-Protocol-Version", e2e.Modern, methodHeader, method}
}

// list is the cheapest request that needs a token.
func (r *replica) list(secret string, headers ...string) answer {
	r.t.Helper()
	body := `{"jsonrpc":"2.0","id":1,"method":"tools/list","params":{` + modernMeta + `}}`
	return r.send(http.MethodPost, r.url, body, append(modernHeaders(secret, "tools/list"), headers...)...)
}
