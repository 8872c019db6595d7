package e2e_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// A hostService is a server on the host that a sandbox may want to reach.
type hostService struct {
	address, curl string
	hits          atomic.Int32
}

func newHostService(t *testing.T) *hostService {
	t.Helper()
	testenv.NeedProgram(t, "curl")
	s := &hostService{}
	server := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		s.hits.Add(1)
		_, _ = io.WriteString(w, "hello")
	}))
	s.address, s.curl = server.Listener.Addr().String(), `curl -fsS --noproxy "" -x "$HTTP_PROXY" `+server.URL
	return s
}

// askingWorld has a service that the policy asks about.
func askingWorld(t *testing.T) (*e2e.World, *hostService) {
	t.Helper()
	w, s := world(t), newHostService(t)
	w.Configure(fmt.Sprintf("policy: {default: allow, hosts: {ask: [%q]}}\n", s.address))
	return w, s
}

// A person answers questions, each after meanwhile has returned.
type person struct {
	reply     mcp.ElicitationResponse
	meanwhile func()

	mu    sync.Mutex
	asked []string
}

func approving(meanwhile func()) *person {
	return &person{reply: mcp.ElicitationResponse{Action: "accept", Content: args{"approve": true}}, meanwhile: meanwhile}
}

func (p *person) answer(question mcp.ElicitationParams) mcp.ElicitationResponse {
	p.mu.Lock()
	p.asked = append(p.asked, question.Message)
	p.mu.Unlock()
	if p.meanwhile != nil {
		p.meanwhile()
	}
	return p.reply
}

// onlyQuestion returns the three lines of it that every client shows.
func (p *person) onlyQuestion(t *testing.T) string {
	t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	require.Len(t, p.asked, 1)
	return strings.Join(strings.Split(p.asked[0], "\n")[:3], "\n")
}

func TestAConnectionIsHeldForOneQuestion(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w, s := askingWorld(t)
		p := approving(nil)
		c := w.ServeTo(e2e.ClientOptions{Revision: revision, Elicit: p.answer, Roots: []string{w.Project}})
		c.Call("exec", args{"command": "sleep 1000", "background": true})

		out := c.Sh(fmt.Sprintf("echo ran >> log; for i in 1 2 3; do %[1]s & %[1]s --proxytunnel & done; wait; cat log", s.curl))
		assert.Equal(t, strings.Repeat("hello", 6)+"ran\n", out)
		assert.Contains(t, p.onlyQuestion(t), s.address+"\nFor the command: echo ran")
		assert.NotContains(t, p.onlyQuestion(t), "sleep 1000")

		c.Call("sandbox", args{"action": "fork", "name": "fork"})
		assert.Equal(t, "hello", c.Call("exec", args{"command": s.curl, "sandbox": "fork"}).Stdout)
		p.onlyQuestion(t)
		assert.NotZero(t, w.Try("exec", "--sandbox", "other", "--", s.curl).Code, "it is not the project's")
	})
}

func TestAConnectionApprovedForTheProject(t *testing.T) {
	w, s := askingWorld(t)
	w.ServeTo(e2e.ClientOptions{Elicit: e2e.Answer("accept", args{"approve": true, "project": true})}).Sh(s.curl)
	assert.Equal(t, "hello", w.Run("exec", "--sandbox", "other", "--", s.curl))
}

func TestADeclinedConnectionStaysRefused(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w, s := askingWorld(t)
		p := &person{reply: mcp.ElicitationResponse{Action: "decline"}}
		c := w.ServeTo(e2e.ClientOptions{Revision: revision, Elicit: p.answer})
		c.Exec(s.curl)
		c.Call("sandbox", args{"action": "fork", "name": "fork"})
		for _, name := range []string{"default", "fork"} {
			result := c.Call("exec", args{"command": s.curl, "sandbox": name})
			assert.Contains(t, result.Text, "was refused by the user")
			assert.NotRegexp(t, "refused.*refused", result.Text)
			assert.NotContains(t, result.Text, "sandbox-mcp approve")
		}
		p.onlyQuestion(t)
		assert.Zero(t, s.hits.Load())
		assert.Contains(t, w.Run("approvals"), "Nothing waits")
	})
}

func TestADismissedQuestionIsPutOnceForACommand(t *testing.T) {
	w, s := askingWorld(t)
	p := &person{reply: mcp.ElicitationResponse{Action: "cancel"}}
	c := w.ServeTo(e2e.ClientOptions{Elicit: p.answer})
	result := c.Exec(s.curl + "; " + s.curl)
	p.onlyQuestion(t)
	require.Len(t, result.Approvals, 1)
	w.Run("approve", result.Approvals[0].ID)
	assert.Equal(t, "hello", c.Sh(s.curl))
}

func TestAskingTakesNoneOfACommandsTime(t *testing.T) {
	testenv.Slow(t)
	const limit = 8 * time.Second
	w, s := askingWorld(t)
	c := w.ServeTo(e2e.ClientOptions{Elicit: approving(func() { time.Sleep(limit + time.Second) }).answer})
	result := c.Call("exec", args{"command": s.curl, "timeout_seconds": limit.Seconds(), "wait_seconds": limit.Seconds() - 1})
	assert.Equal(t, new(0), result.ExitCode, result.Text)
}

func TestAQuestionOutlastsACommandThatGivesUp(t *testing.T) {
	w, s := askingWorld(t)
	c := w.ServeTo(e2e.ClientOptions{More: []client.ClientOption{client.WithManualInputRoundTrips()}, Elicit: approving(nil).answer})
	request := e2e.Request("exec", args{"command": s.curl + " & until test -e stop; do sleep 0.05; done; kill $!; echo gave-up"})
	asked, err := c.MCP.CallTool(t.Context(), request)
	require.NoError(t, err)
	require.True(t, asked.NeedsInput())
	assert.Contains(t, w.Run("approvals"), s.address)
	w.Run("exec", "--", "touch stop")
	w.Await("the command's end", func() bool { return strings.Count(w.Run("audit", "--kind", "command", "--json"), `"exit_code"`) == 2 })

	request.Params.RequestState = asked.RequestState
	request.Params.InputResponses = mcp.InputResponses{
		"approval": mcp.NewElicitationInputResponse(mcp.ElicitationResult{ElicitationResponse: approving(nil).reply}),
	}
	answered, err := c.MCP.CallTool(t.Context(), request)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)gave-up.*The user approved the connection`, e2e.Parse(t, answered).Text)

	again, err := c.MCP.CallTool(t.Context(), request)
	require.NoError(t, err)
	e2e.Parse(t, again).Refused(t, "not_found", "was not run again")
	assert.Equal(t, "hello", c.Sh(s.curl))
}

func TestABackgroundProcessAsksInTheNextCall(t *testing.T) {
	w, s := askingWorld(t)
	p := approving(nil)
	c := w.ServeTo(e2e.ClientOptions{Elicit: p.answer})
	started := c.Call("exec", args{"command": "until test -e go; do sleep 0.05; done; " + s.curl, "background": true})
	w.Run("exec", "--", "touch go")
	w.Await("the held connection", func() bool { return strings.Contains(w.Run("approvals"), "for the command: until test") })
	assert.Equal(t, "hello", c.Call("process", args{"action": "wait", "process": started.Process}).Stdout)
	p.onlyQuestion(t)
}

func TestTheSetUpAsks(t *testing.T) {
	w, s := world(t), newHostService(t)
	w.Configure(fmt.Sprintf("policy: {default: allow, hosts: {ask: [%q]}}\nworkspace: {setup: [%q]}\n", s.address, s.curl+" > fetched"))
	p := approving(nil)
	assert.Equal(t, "hello", w.ServeTo(e2e.ClientOptions{Elicit: p.answer}).Sh("cat fetched"))
	assert.Contains(t, p.onlyQuestion(t), "workspace.setup: curl")
}

// The first server carries the connections, and the second started the commands.
func TestParallelCallsShareAQuestionInTheirOwnClient(t *testing.T) {
	w, s := askingWorld(t)
	bystander := approving(nil)
	w.ServeTo(e2e.ClientOptions{Elicit: bystander.answer}).Sh("true")
	p := approving(func() {
		w.Await("both connections", func() bool { return strings.Count(w.Run("audit", "--kind", "connection"), s.address) >= 2 })
	})
	c := w.ServeTo(e2e.ClientOptions{Elicit: p.answer})
	var calls sync.WaitGroup
	for range 2 {
		calls.Go(func() { assert.Equal(t, "hello", c.Exec(s.curl).Stdout) })
	}
	calls.Wait()
	p.onlyQuestion(t)
	assert.Empty(t, bystander.asked)
}

func TestAClientThatLeavesEndsItsHeldCommand(t *testing.T) {
	w, s := askingWorld(t)
	sleep := e2e.UniqueSleep()
	c := w.ServeTo(e2e.ClientOptions{More: []client.ClientOption{client.WithManualInputRoundTrips()}, Elicit: approving(nil).answer})
	asked, err := c.MCP.CallTool(t.Context(), e2e.Request("exec", args{"command": sleep + " & " + s.curl}))
	require.NoError(t, err)
	require.True(t, asked.NeedsInput())
	c.Process.Close()
	assert.True(t, c.Process.Cmd.ProcessState.Success())
	assert.False(t, e2e.Running(sleep))
	assert.Zero(t, s.hits.Load())
}

func TestTheReviewPageAnswersAHeldConnection(t *testing.T) {
	w, s := askingWorld(t)
	ui := w.Command(t.Context(), "ui")
	var printed testenv.Log
	ui.Stdout = &printed
	require.NoError(t, ui.Start())
	t.Cleanup(func() { _ = ui.Wait() })
	w.Await("the page", func() bool { return strings.Contains(printed.String(), "\n") })
	page, err := url.Parse(regexp.MustCompile(`http\S+`).FindString(printed.String()))
	require.NoError(t, err)
	post := func(operation, body string) string {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+page.Host+"/api/"+operation, strings.NewReader(body))
		require.NoError(t, err)
		request.Header.Set("Authorization", "Bearer "+page.Query().Get("token"))
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		defer response.Body.Close()
		answer, _ := io.ReadAll(response.Body)
		return string(answer)
	}

	c := w.Serve()
	c.Sh("true")
	post("approvals", "{}")
	started := c.Call("exec", args{"command": s.curl, "background": true})
	var listed string
	w.Await("the question", func() bool {
		listed = post("approvals", "{}")
		return strings.Contains(listed, `"command":"curl`)
	})
	assert.Contains(t, c.Call("process", args{"action": "wait", "process": started.Process, "wait_seconds": 0}).Text, "yet to answer")
	post("approve", fmt.Sprintf(`{"approval":%q}`, strings.Split(listed, `"`)[3]))
	assert.Equal(t, "hello", c.Call("process", args{"action": "wait", "process": started.Process}).Stdout)
}

func TestOneQuestionCoversAllRegistries(t *testing.T) {
	testenv.Slow(t)
	w, npm, pip, other := world(t), newHostService(t), newHostService(t), newHostService(t)
	w.Put(w.Home+"/.npmrc", "registry=http://"+npm.address+"/\n")
	w.Env = append(w.Env, "PIP_INDEX_URL=http://"+pip.address+"/simple")
	p := approving(nil)
	c := w.ServeTo(e2e.ClientOptions{Elicit: p.answer})
	assert.Equal(t, "hellohello", c.Sh("curl -fsS http://"+npm.address+" && "+pip.curl))
	assert.Regexp(t, `your package registries.*\n.*`+pip.address, p.onlyQuestion(t))
	assert.NotContains(t, p.onlyQuestion(t), "localhost", "each registry is named once")

	assert.Contains(t, c.Exec(other.curl).Text, "no hosts rule names it")
	c.Process.Close()
	w.Configure("policy: {default: allow, capabilities: {network: deny}}\n")
	assert.NotZero(t, *w.ServeTo(e2e.ClientOptions{Elicit: p.answer}).Exec(pip.curl).ExitCode)
	p.onlyQuestion(t)
}
