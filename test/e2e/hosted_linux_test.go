package e2e_test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/sandbox/provider/hosted/hostedtest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// hostedWorld returns a world whose variables lead to a stand-in, and that has not chosen its provider yet.
func hostedWorld(t *testing.T, provider string) (*e2e.World, *hostedtest.Server) {
	testenv.Slow(t)
	testenv.NeedRoot(t)
	t.Parallel()
	server, err := hostedtest.Start(hostedtest.Options{Provider: provider, Guest: testenv.Binary(t)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	certificate, err := server.WriteCertificate()
	require.NoError(t, err)
	w := e2e.New(t)
	w.Env = append(w.Env, "SSL_CERT_FILE="+certificate)
	for name, value := range server.Variables() {
		w.Env = append(w.Env, name+"="+value)
	}
	w.Put("a.txt", "a\n")
	return w, server
}

func TestHostedAsksAtTheCommandLineBeforeTheFirstUpload(t *testing.T) {
	w, server := hostedWorld(t, "vercel")
	w.Run("exec", "--", "sh", "-c", "echo native >> a.txt")
	w.Configure("provider: vercel\n")
	assert.Contains(t, w.Run("doctor"), "each sandbox rents a machine")
	refused := w.Try("exec", "--", "true")
	require.NotZero(t, refused.Code)
	assert.Contains(t, refused.Stderr, "would leave this machine, with its history and its ignored files")
	assert.Empty(t, server.Machines())

	w.Run("approve", regexp.MustCompile(`approve (\w+)`).FindStringSubmatch(refused.Stderr)[1])
	assert.Equal(t, "a\nnative\n", w.Run("exec", "--", "cat", "a.txt"))
	w.Run("create", "second")
	assert.Len(t, server.Machines(), 2, "it asks once for a project")

	for path, content := range w.Fingerprint(w.State) {
		assert.False(t, strings.Contains(content, hostedtest.Token), "the token is in %s", path) //nolint:testifylint // NotContains would print the store.
	}
	own := w.Env
	w.Env = append(slices.Clip(own), "VERCEL_PROJECT_ID=prj_other")
	assert.Contains(t, w.Try("create", "third").Stderr, "account "+hostedtest.Team+"/prj_other", "it asks again for another account")
	assert.Contains(t, w.Try("rm", "--force").Stderr, "is in the account "+hostedtest.Team+"/"+hostedtest.Project)
	assert.Len(t, server.Machines(), 2)
	w.Env = own
	w.Run("rm", "--force", "--sandbox", "second")
	assert.Len(t, server.Machines(), 1)
}

func TestHostedAsksThroughTheClientBeforeTheFirstUpload(t *testing.T) {
	w, server := hostedWorld(t, "sprites")
	w.Configure("provider: sprites\n")
	var questions []string
	client := w.ServeTo(e2e.ClientOptions{Elicit: func(question mcp.ElicitationParams) mcp.ElicitationResponse {
		assert.Empty(t, server.Machines())
		questions = append(questions, question.Message)
		return mcp.ElicitationResponse{Action: mcp.ElicitationResponseActionAccept, Content: e2e.Args{"approve": len(questions) > 1}}
	}})
	assert.Contains(t, client.Try("exec", e2e.Args{"command": "true"}).Text, "the user refused")
	assert.Equal(t, "a\n", client.Sh("cat a.txt"))
	client.Sh("true")
	require.Len(t, questions, 2)
	assert.Contains(t, questions[0], "Send the whole project, ignored files included, to the hosted service sprites?")
}

func TestHostedAsksOnceMoreInACallThatWasJustApproved(t *testing.T) {
	w, _ := hostedWorld(t, "sprites")
	w.Configure("{provider: sprites, policy: {commands: {ask: ['cat *']}}}")
	var questions []string
	client := w.ServeTo(e2e.ClientOptions{Elicit: func(question mcp.ElicitationParams) mcp.ElicitationResponse {
		questions = append(questions, question.Message)
		return mcp.ElicitationResponse{Action: mcp.ElicitationResponseActionAccept, Content: e2e.Args{"approve": true}}
	}})
	assert.Equal(t, "a\n", client.Sh("cat a.txt"))
	require.Len(t, questions, 2)
	assert.Contains(t, questions[1], "Send the whole project")
}

func TestHostedMachineIsFoundWithoutItsStore(t *testing.T) {
	w, server := hostedWorld(t, "vercel")
	w.Configure("{provider: vercel, hosted: {allow_upload: true}}")
	w.Run("exec", "--", "echo work > a.txt")
	key := strings.TrimSpace(w.Run("key"))
	require.NoError(t, os.RemoveAll(w.State))
	assert.Equal(t, "work\n", w.Run("exec", "--", "cat", "a.txt"))
	assert.Equal(t, map[string]bool{key: true}, server.Machines())

	// Another machine has a store of its own.
	w.Flags = append(w.Flags, "--state-dir", w.State+"-other")
	w.Run("gc")
	told := regexp.MustCompile(`adopt --store (\w+)`).FindStringSubmatch(w.Try("ls").Stderr)
	require.NotEmpty(t, told)
	assert.Contains(t, server.Machines(), key)
	w.Run("adopt", "--store", told[1])
	assert.Equal(t, "work\n", w.Run("exec", "--", "cat", "a.txt"))
	assert.NotContains(t, server.Machines(), key)
}

func TestLookingKeepsNoHostedMachineOn(t *testing.T) {
	w, server := hostedWorld(t, "daytona")
	w.Configure("{provider: daytona, hosted: {allow_upload: true}}")
	client := w.Serve()
	key := strings.TrimSpace(client.Sh("echo $SANDBOX_MCP_ID"))
	assert.Contains(t, w.Run("ls"), "running")
	client.Process.Close()
	for range 2 {
		server.Age(key, hosted.OffAfter*3/4)
		assert.Contains(t, w.Run("status"), "stopped")
	}
	assert.Equal(t, map[string]bool{key: false}, server.Machines())
}

func TestUntrustedProjectCannotChooseAHostedService(t *testing.T) {
	w, server := hostedWorld(t, "daytona")
	for _, setting := range []string{"provider: daytona", "pools: [{name: far, provider: daytona, address: '" + server.URL + "'}]", "hosted: {allow_upload: true}"} {
		w.Put("sandbox-mcp.yaml", setting)
		refused := w.Try("exec", "--", "true")
		assert.NotZero(t, refused.Code)
		assert.Contains(t, refused.Stderr, "sandbox-mcp trust")
		w.Try("ls")
	}
	assert.Empty(t, server.Requests())
}

func TestHostedCommandSurvivesADrop(t *testing.T) {
	for _, provider := range []string{"sprites", "daytona", "vercel"} {
		t.Run(provider, func(t *testing.T) {
			w, server := hostedWorld(t, provider)
			w.Configure("{provider: " + provider + ", hosted: {allow_upload: true}}")
			client := w.Serve()
			client.Sh("mkfifo /tmp/pipe")
			client.Call("exec", e2e.Args{"command": "echo alive > /tmp/pipe", "background": true})
			server.Drop()
			assert.Equal(t, "alive\n", client.Sh("cat /tmp/pipe"))
		})
	}
}

func TestHostedWorkOutlivesTheTimeLimitAndAKilledServer(t *testing.T) {
	w, server := hostedWorld(t, "vercel")
	w.Configure("{provider: vercel, hosted: {allow_upload: true}, lifecycle: {snapshot: none}}")
	client := w.Serve()
	key := strings.TrimSpace(client.Sh("echo work > a.txt; echo $SANDBOX_MCP_ID"))
	server.Age(key, hostedtest.SessionLimit)
	assert.Equal(t, "work\n", client.Sh("cat a.txt; echo more >> a.txt"))

	client.Process.Signal(os.Kill)
	server.Age(key, hosted.OffAfter+time.Minute)
	assert.Equal(t, map[string]bool{key: false}, server.Machines())
	assert.Equal(t, "work\nmore\n", w.Run("exec", "--", "cat", "a.txt"))
}
