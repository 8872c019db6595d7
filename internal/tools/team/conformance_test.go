package team

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// The suite's other scenarios need fixture tools. It sends no token, so a proxy adds one.
func TestMCPConformance(t *testing.T) {
	t.Parallel()
	suite, d := testenv.NeedEnv(t, "TEST_CONFORMANCE"), embedded(t)
	ann, one, two := d.token("ann"), d.replica(Options{}), d.replica(Options{})
	forward := &httputil.ReverseProxy{Transport: balance(t, one, two).Transport, Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme = "http"
		r.Out.Header.Set("Authorization", "Bearer "+ann)
	}}
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex() // The answer may begin before the transport has seen the body's end.
		forward.ServeHTTP(w, r)
	}))
	defer proxy.Close()
	for _, scenario := range []string{
		"server-initialize", "ping", "tools-list", "server-sse-multiple-streams",
		"resources-list", "resources-subscribe", "resources-unsubscribe", "dns-rebinding-protection",
	} {
		t.Run(scenario, func(t *testing.T) {
			run := exec.CommandContext(t.Context(), suite, "server", "--url", proxy.URL+mcpPath, "--scenario", scenario)
			run.Dir, run.Env = t.TempDir(), d.Env
			output, err := run.CombinedOutput()
			require.NoError(t, err, "%s", output)
			require.Regexp(t, `Passed: [1-9].* 0 failed, 0 warnings`, string(output))
		})
	}
}
