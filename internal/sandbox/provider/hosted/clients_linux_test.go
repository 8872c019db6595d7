package hosted_test

import (
	"net/http"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// The stand-ins are worth only as much as they resemble the services, so each must satisfy its vendor's own client.
func TestVendorsClientsAcceptTheStandIns(t *testing.T) {
	modules := testenv.NeedEnv(t, "SANDBOX_MCP_TEST_HOSTED_CLIENTS")
	each(t, func(t *testing.T, f *fixture) {
		script, err := os.Open("testdata/" + f.vendor.Provider + ".mjs")
		require.NoError(t, err)
		defer script.Close()
		certificate, err := f.WriteCertificate()
		require.NoError(t, err)

		// A script on standard input finds its modules in the working folder. It gets none of this process's variables,
		// and so no real token.
		node := exec.CommandContext(t.Context(), modules+"/node/bin/node", "--input-type=module")
		node.Dir, node.Stdin = modules, script
		node.Env = []string{"HOME=" + t.TempDir(), "NODE_EXTRA_CA_CERTS=" + certificate, "VERCEL_TELEMETRY_DISABLED=1", "DO_NOT_TRACK=1"}
		for name, value := range f.Variables() {
			node.Env = append(node.Env, name+"="+value)
		}
		f.FailNext("POST", http.StatusTooManyRequests)
		output, err := node.CombinedOutput()
		require.NoError(t, err, "%s", output)
		assert.Equal(t, "done\n", string(output))
		assert.Empty(t, f.Machines())
	})
}
