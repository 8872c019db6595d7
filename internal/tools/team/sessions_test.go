package team

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/tools/team/session"
	"sandbox-mcp/test/e2e"
)

func TestElicitationIsAnsweredOnAnotherReplica(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		d.configure(asksForTouch)
		ann, one, two := d.token("ann"), d.replica(Options{}), d.replica(Options{})
		for _, revision := range []string{e2e.Legacy, e2e.Modern} {
			answering := func(action mcp.ElicitationResponseAction, approve bool) e2e.Result {
				options := e2e.ClientOptions{Revision: revision, Elicit: e2e.Answer(action, e2e.Args{"approve": approve})}
				return connect(ann, options, one, two).Try("exec", e2e.Args{"command": "touch " + revision})
			}
			answering(mcp.ElicitationResponseActionAccept, false).Refused(t, "denied")
			answering(mcp.ElicitationResponseActionCancel, true).Refused(t, "approval_required")
			require.Equal(t, map[string]string{revision: "added"}, answering(mcp.ElicitationResponseActionAccept, true).Changes())
		}
	})
}

// initialize returns the headers of a new session.
func (r *replica) initialize(secret string) []string {
	headers := []string{"Authorization", "Bearer " + secret}
	hello := r.send(http.MethodPost, r.url, message(0, "initialize",
		`{"protocolVersion":"2025-06-18","capabilities":{"elicitation":{}},"clientInfo":{"name":"raw","version":"1"}}`), headers...)
	require.Contains(r.t, hello.body, `"protocolVersion":"2025-06-18"`)
	return append(headers, session.Header, hello.header.Get(session.Header))
}

func message(id int, method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":%q,"params":%s}`, id, method, params)
}

func execMessage(command string) string {
	return message(7, "tools/call", fmt.Sprintf(`{"name":"exec","arguments":{"command":%q}}`, command))
}

func nextEvent(t *testing.T, events *bufio.Reader) string {
	for {
		line, err := events.ReadString('\n')
		require.NoError(t, err)
		if data, ok := strings.CutPrefix(line, "data: "); ok {
			return data
		}
	}
}

func TestASessionIsOnEveryReplicaAndOneTenants(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		one, two := d.replica(Options{}), d.replica(Options{})
		ann, ping := one.initialize(d.token("ann")), message(1, "ping", "{}")
		post := func(r *replica, body string, headers ...string) int {
			return r.send(http.MethodPost, r.url, body, headers...).status
		}
		require.Equal(t, http.StatusOK, post(two, ping, ann...))
		require.Equal(t, http.StatusBadRequest, post(two, ping, ann[:2]...))
		require.Equal(t, http.StatusBadRequest, post(two, "["+ping+"]", ann...))
		require.Equal(t, http.StatusBadRequest, post(two, ping, append(ann, "Mcp-Protocol-Version", "1999")...))
		require.Equal(t, http.StatusUnsupportedMediaType, post(two, ping, append(ann, "Content-Type", "text/plain")...))
		bob := []string{"Authorization", "Bearer " + d.token("bob"), session.Header, ann[3]}
		for _, method := range []string{http.MethodPost, http.MethodGet, http.MethodDelete} {
			require.Equal(t, http.StatusNotFound, two.send(method, two.url, ping, bob...).status)
		}

		const uri = `{"uri":"sandbox://events"}`
		require.Equal(t, http.StatusOK, post(one, message(2, "resources/subscribe", uri), ann...))
		stream := two.open(http.MethodGet, two.url, "", ann...)
		defer stream.Body.Close()
		require.Equal(t, http.StatusOK, post(one, execMessage("echo > new"), ann...))
		require.Contains(t, nextEvent(t, bufio.NewReader(stream.Body)), "notifications/resources/updated")
		require.Equal(t, http.StatusOK, post(two, message(3, "resources/unsubscribe", uri), ann...))

		sleep, ended := e2e.UniqueSleep(), make(chan answer)
		go func() { ended <- one.send(http.MethodPost, one.url, execMessage(sleep), ann...) }()
		d.Await("the command runs", func() bool { return e2e.Running(sleep) })
		require.Equal(t, http.StatusAccepted, post(two, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":7}}`, ann...))
		require.NotContains(t, (<-ended).body, "result")
		d.Await("the command ends", func() bool { return !e2e.Running(sleep) })

		// A later call with the same id is not cancelled. Any notification makes it look at the session's cancellations.
		go func() {
			ended <- one.send(http.MethodPost, one.url, execMessage("touch began; until [ -e go ]; do sleep 0.02; done; echo again"), ann...)
		}()
		other := two.as(strings.TrimPrefix(ann[1], "Bearer "))
		other.Sh("until [ -e began ]; do sleep 0.02; done")
		require.Equal(t, http.StatusAccepted, post(one, `{"jsonrpc":"2.0","method":"notifications/initialized"}`, ann...))
		other.Sh("touch go")
		require.Contains(t, (<-ended).body, "again")

		require.Equal(t, http.StatusOK, two.send(http.MethodDelete, two.url, "", ann...).status)
		require.Equal(t, http.StatusNotFound, post(one, ping, ann...))
		_, err := io.ReadAll(stream.Body)
		require.NoError(t, err)
	})
}

func TestAQuestionIsOneSessionsAndEndsWithADrain(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.configure(asksForTouch)
	r := d.replica(Options{DrainTimeout: e2e.Timeout})
	ann, bob := r.initialize(d.token("ann")), r.initialize(d.token("bob"))
	call := r.open(http.MethodPost, r.url, execMessage("touch made"), ann...)
	defer call.Body.Close()
	events := bufio.NewReader(call.Body)
	var question struct{ ID string }
	require.NoError(t, json.Unmarshal([]byte(nextEvent(t, events)), &question))
	yes := fmt.Sprintf(`{"jsonrpc":"2.0","id":%q,"result":{"action":"accept","content":{"approve":true}}}`, question.ID)
	r.send(http.MethodPost, r.url, yes, bob...)
	r.drain()
	require.Contains(t, nextEvent(t, events), "notifications/cancelled")
	require.Contains(t, nextEvent(t, events), "approval_required")
}

func TestPreviousSparesTheChangeOfAClientThatIsStillThere(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{})
	other := r.initialize(ann)
	r.send(http.MethodPost, r.url, execMessage("echo > theirs"), other...)
	c, previous := r.as(ann), e2e.Args{"checkpoint": "previous"}
	c.Try("restore", previous).Refused(t, "conflict")
	r.send(http.MethodDelete, r.url, "", other...)
	d.Await("the other has gone", func() bool { return !c.Try("restore", previous).Failed })
}
