package bridge_test

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// shell runs the script with nothing on its PATH but a shell, one way to reach the host, and the tools
// that it names. With busybox, all of them are that.
func (h *host) shell(t *testing.T, carrier string) func(stdin string, args ...string) e2e.Exit {
	bin := t.TempDir()
	for _, name := range []string{"sh", "od", "tr", "cat", "printf", strings.Replace(carrier, "busybox", "wget", 1)} {
		program := name
		if carrier == "busybox" {
			program = carrier
		}
		require.NoError(t, os.Symlink(testenv.NeedProgram(t, program), filepath.Join(bin, name)))
	}
	script := filepath.Join(bin, "host-tool")
	served := h.send(http.MethodGet, strings.TrimSuffix(h.Access.URL, "mcp")+"host-tool", "", "Authorization", "Bearer "+h.Access.Token)
	require.NoError(t, os.WriteFile(script, []byte(served.body), 0o600))
	return func(stdin string, args ...string) e2e.Exit {
		var stdout, stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), filepath.Join(bin, "sh"), append([]string{script}, args...)...)
		cmd.Env = []string{"PATH=" + bin, bridge.URLVariable + "=" + h.Access.URL, bridge.TokenVariable + "=" + h.Access.Token}
		cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
		_ = cmd.Run()
		return e2e.Exit{Code: cmd.ProcessState.ExitCode(), Stdout: stdout.String(), Stderr: stderr.String()}
	}
}

func TestTheShellsClient(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	h := newHost(t, allowAll+"bridge: {servers: {docs: "+stdioServer(t, "")+"}, tools: {"+sayTool+`, fail: {command: [sh, -c, "sleep 0.05; exit 3"]}}}`)
	h.open(bridge.RemoteOptions{KeepAlive: 10 * time.Millisecond})
	for _, carrier := range []string{"curl", "wget", "bash", "busybox"} {
		t.Run(carrier, func(t *testing.T) {
			run := h.shell(t, carrier)
			assert.Contains(t, run("").Stdout, "usage")
			assert.Contains(t, run("", "list").Stdout, "docs_act how=STRING [size=NUMBER]\n    Uses ***\n")
			assert.Contains(t, run("", "--json", "list").Stdout, `"inputSchema"`)
			assert.Equal(t, e2e.Exit{Stdout: "host says 'é\" =\\\n*\n"}, run("", "call", "say", "text='é\" =\\\n*\n"))
			assert.Equal(t, "host says 12", run("", "call", "say", "text=12").Stdout)
			assert.Equal(t, "host says in", run(`{"text": "in"}`, "call", "say", "-").Stdout)
			assert.Equal(t, "aaa", run("", "call", "docs_act", "how=long", "size=3").Stdout)
			assert.Equal(t, 3, run("", "call", "fail").Code)
			assert.Contains(t, run("", "call", "say", "--json").Stdout, `"code":"invalid_argument"`)
			for _, wrong := range [][]string{{"say"}, {"call", "say", "hi"}, {"call", "say", "{"}, {"call", "other"}} {
				refused := run("", wrong...)
				assert.Equal(t, 125, refused.Code)
				assert.Contains(t, refused.Stderr, "Error (")
			}
			good := h.Access.Token
			h.Access.Token = "wrong"
			assert.Equal(t, 125, run("", "list").Code)
			h.Access.Token = good
		})
	}
}
