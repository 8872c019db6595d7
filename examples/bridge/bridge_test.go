// Package bridge_test runs the examples of the bridge as their comments say.
package bridge_test

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func world(t *testing.T, example string) *e2e.World {
	t.Parallel()
	w := e2e.New(t)
	yaml, err := os.ReadFile(filepath.Join(example, "sandbox-mcp.yaml"))
	require.NoError(t, err)
	w.Configure(string(yaml))
	w.Put("README", "A project.\n")
	w.Commit("Start the project")
	return w
}

func TestHostTool(t *testing.T) {
	testenv.Slow(t)
	w := world(t, "host-tool")
	assert.Equal(t, "Start the project\n", w.Run("exec", "--", "host-tool", "call", "recent", "count=3"))

	tag := []string{"exec", "--", "host-tool", "--json", "call", "tag", "name=v1.0.0"}
	var waiting struct {
		Meta map[string]e2e.Result `json:"_meta"`
	}
	require.NoError(t, json.Unmarshal([]byte(w.Try(tag...).Stdout), &waiting))
	assert.Empty(t, w.Git("tag"))
	w.Run("approve", waiting.Meta["sandbox-mcp/result"].Approval)
	w.Run(tag...)
	assert.Equal(t, "v1.0.0\n", w.Git("tag"))
}

func TestMCPServer(t *testing.T) {
	testenv.Slow(t)
	w := world(t, "mcp-server")
	bin := t.TempDir()
	output, err := exec.Command(testenv.NeedProgram(t, "go"), "build", "-o", filepath.Join(bin, "signer"), "./mcp-server").CombinedOutput()
	require.NoError(t, err, "%s", output)
	// The key, text and sum are the second test case of RFC 4231.
	w.Env = append(w.Env, "PATH="+bin+":"+os.Getenv("PATH"), "SIGNING_KEY=Jefe")
	assert.Equal(t, "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843\n",
		w.Run("exec", "--", "host-tool", "call", "signer_sign", "text=what do ya want for nothing?"))
}

func TestRemoteSandbox(t *testing.T) {
	testenv.Slow(t)
	w := world(t, "host-tool")
	testenv.NeedProgram(t, "curl")
	bridge := w.Command(t.Context(), "bridge")
	printed, err := bridge.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, bridge.Start())
	lines, pasted := bufio.NewScanner(printed), ""
	for range 3 {
		require.True(t, lines.Scan())
		pasted += lines.Text() + "\n"
	}

	agent := exec.CommandContext(t.Context(), "sh", "-c", pasted+"remote-sandbox/agent.sh")
	agent.Env = []string{"PATH=" + os.Getenv("PATH")}
	output, err := agent.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Regexp(t, `(?s)"text":"Start the project\\n".*token:\nStart the project\n$`, string(output))

	require.NoError(t, bridge.Process.Signal(os.Interrupt))
	require.NoError(t, bridge.Wait())
}
