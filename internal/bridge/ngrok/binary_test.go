package ngrok_test

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/bridge/ngrok"
	"sandbox-mcp/internal/bridge/ngrok/ngroktest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// tunnelWorld has no network but loopback, so a binary that ignored its setting could not reach the real service.
func tunnelWorld(t *testing.T) (*e2e.World, *ngroktest.Service) {
	t.Parallel()
	testenv.NeedOffline(t)
	w, service := e2e.New(t), ngroktest.Start(t)
	w.Env = append(w.Env, ngrok.TokenVariable+"="+ngroktest.Token)
	w.Configure(`policy: {host_tools: {allow: [say]}}
bridge: {` + service.Setting() + `, tools: {say: {command: [sh, -c, 'printf "host says hi$NGROK_AUTHTOKEN"']}}}`)
	return w, service
}

// callFromAfar knows nothing but what the user hands to a sandbox elsewhere.
func callFromAfar(t *testing.T, service *ngroktest.Service, access bridge.Access) {
	require.Equal(t, "https://"+ngroktest.Host+"/mcp", access.URL)
	refused, err := service.Client().Post(access.URL, "application/json", nil)
	require.NoError(t, err)
	require.NoError(t, refused.Body.Close())
	assert.Equal(t, http.StatusUnauthorized, refused.StatusCode)

	access.Headers["Authorization"] = "Bearer " + access.Token
	over, err := transport.NewStreamableHTTP(access.URL, transport.WithHTTPBasicClient(service.Client()), transport.WithHTTPHeaders(access.Headers))
	require.NoError(t, err)
	caller := e2e.Connect(t, over, e2e.ClientOptions{})
	assert.Equal(t, "host says hi", caller.Call("say", nil).Text)
	caller.Try("exec", e2e.Args{"command": "true"}).Refused(t, "not_found")
}

func TestTheBridgeCommand(t *testing.T) {
	w, service := tunnelWorld(t)
	var log testenv.Log
	command := w.Command(t.Context(), "bridge", "--ngrok", "--json")
	command.Stderr = &log
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	var access bridge.Access
	require.NoError(t, json.NewDecoder(stdout).Decode(&access), &log)
	callFromAfar(t, service, access)

	require.NoError(t, command.Process.Signal(os.Interrupt))
	require.NoError(t, command.Wait(), &log)
	requireGone(t, service)
	assert.NotContains(t, log.String(), ngroktest.Token)
}

func TestBesideTheServer(t *testing.T) {
	w, service := tunnelWorld(t)
	server := w.Serve("--ngrok")
	files, err := filepath.Glob(filepath.Join(w.State, "bridge-*.json"))
	require.NoError(t, err)
	require.Len(t, files, 1)
	var access bridge.Access
	require.NoError(t, json.Unmarshal([]byte(w.Get(files[0])), &access))
	callFromAfar(t, service, access)

	server.Process.Close()
	assert.Zero(t, server.Process.Cmd.ProcessState.ExitCode())
	requireGone(t, service)
	assert.NoFileExists(t, files[0])
}

// This one is here because it listens on every address, which is harmless only with no network.
func TestAPortInPlaceOfATunnel(t *testing.T) {
	w, _ := tunnelWorld(t)
	w.Configure("{}")
	assert.Contains(t, w.Try("bridge", "--listen", "8700").Stderr, "HOST:PORT")
	var log testenv.Log
	command := w.Command(t.Context(), "bridge", "--listen", ":0")
	command.Stderr = &log
	require.NoError(t, command.Start())
	w.Await("the bridge opens", func() bool { return strings.Contains(log.String(), "Ctrl-C") })
	require.NoError(t, command.Process.Signal(os.Interrupt))
	require.NoError(t, command.Wait())
	assert.Contains(t, log.String(), "in clear")
	assert.Contains(t, log.String(), "nothing to offer")
}
