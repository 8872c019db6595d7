package bridge_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const showToken = `printf %s "$SANDBOX_MCP_BRIDGE_TOKEN"`

func sayWith(token string) string {
	return "SANDBOX_MCP_BRIDGE_TOKEN=" + token + " host-tool call say text=hi 2>/dev/null || echo refused"
}

func TestInsideASandbox(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "curl")
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.URL.Path, " ", r.Header.Get("X-Api-Key") == secret)
	}))
	t.Cleanup(model.Close)
	for _, provider := range []string{config.ProviderNative, config.ProviderLocal} {
		t.Run(provider, func(t *testing.T) {
			w := e2e.New(t)
			w.Configure(allowAll + fmt.Sprintf("provider: %s\nbridge: {tools: {%s}, routes: {my-model: {url: %q, headers: {x-api-key: {env: TEST_KEY}}}}}", provider, sayTool, model.URL))
			flags := config.Flags{Project: w.Project, WorkDir: w.Project, StateDir: w.State, Config: w.Flags[len(w.Flags)-1]}
			svc := service.New(bridge.Install(service.Options{Flags: flags, Binary: testenv.Binary(t)}, "test"))
			t.Cleanup(func() { require.NoError(t, svc.Close(context.Background(), sandbox.Ending{})) })
			sh := func(line string) string {
				result, err := svc.Exec(t.Context(), person(), service.ExecRequest{Command: line})
				require.NoError(t, err)
				assert.Empty(t, result.Changed)
				return result.Stdout + result.Stderr
			}
			assert.Equal(t, "host says hi", sh("host-tool call say text=hi"))
			assert.Equal(t, "/v1/messages true", sh(`curl -sS -H 'x-api-key: made-up' -d {} "$SANDBOX_MCP_ROUTE_MY_MODEL/v1/messages"`))
			assert.NotContains(t, sh("env"), secret)

			old := sh(showToken)
			_, err := svc.Destroy(t.Context(), person(), service.DestroyRequest{})
			require.NoError(t, err)
			assert.Equal(t, "refused\n", sh(sayWith(old)))
		})
	}
}

func TestAnyProcessChecksAnyToken(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	w.Configure(allowAll + "bridge: {tools: {" + sayTool + "}}")
	first := w.Serve()
	token := first.Sh(showToken)
	second := w.Serve()
	assert.Equal(t, "host says hi", second.Sh("host-tool call say text=hi"))
	first.Process.Close()
	assert.Equal(t, "host says hi", second.Sh(sayWith(token)))

	second.Call("sandbox", e2e.Args{"action": "fork", "name": "other"})
	assert.Equal(t, "refused\n", second.Call("exec", e2e.Args{"sandbox": "other", "command": sayWith(token)}).Stdout)
}

func TestNgrokNeedsAToken(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	for _, command := range []string{"bridge", "serve"} {
		refused := w.Try(command, "--ngrok")
		assert.NotZero(t, refused.Code)
		assert.Contains(t, refused.Stderr, "NGROK_AUTHTOKEN")
	}
}
