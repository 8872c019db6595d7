package bridge_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// The image has only busybox, whose wget ignores NO_PROXY. The route's server is on the host's loopback.
func TestInsideAContainer(t *testing.T) {
	t.Parallel()
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s %t", r.URL.Path, body, r.Header.Get("X-Api-Key") == secret)
	}))
	t.Cleanup(model.Close)
	for provider, engine := range map[string]func(*testing.T) string{
		"docker": func(t *testing.T) string { return "DOCKER_HOST=" + testenv.NeedEnv(t, "DOCKER_HOST") },
		"kubernetes": func(t *testing.T) string {
			return "KUBECONFIG=" + filepath.Join(testenv.NeedEnv(t, "KUBE_DIR"), "kubeconfig")
		},
	} {
		t.Run(provider, func(t *testing.T) {
			t.Parallel()
			variable, w := engine(t), e2e.New(t)
			w.Env = append(w.Env, variable, "TEST_KEY="+secret)
			w.Configure(allowAll + fmt.Sprintf(`provider: %s
image: localhost/busybox:test
kubernetes: {namespace: default, allow_open_network: true}
bridge: {tools: {%s}, routes: {model: {url: %q, headers: {x-api-key: {env: TEST_KEY}}}}}`, provider, sayTool, model.URL))
			c := w.Serve()
			assert.Equal(t, "host says hi", c.Sh("host-tool call say text=hi"))
			assert.Equal(t, "/v1/messages hello true", c.Sh(`wget -q -O - --post-data hello "$SANDBOX_MCP_ROUTE_MODEL/v1/messages"`))
			assert.Contains(t, c.Exec("wget -q "+model.URL).Text, "for the sandbox's own, bypass the proxy")
			assert.NotContains(t, c.Sh("env"), secret)
			assert.Equal(t, "refused\n", c.Sh(sayWith("wrong")))
		})
	}
}
