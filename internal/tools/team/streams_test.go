package team

import (
	"bufio"
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func modernExec(secret, command string) (body string, headers []string) {
	body = strings.Replace(execMessage(command), `"name"`, modernMeta+`,"name"`, 1)
	return body, append(modernHeaders(secret, "tools/call"), "Mcp-Name", "exec")
}

// start sends a request whose answer nobody reads, and returns what drops its connection.
func (r *replica) start(body string, headers ...string) (drop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.url, strings.NewReader(body))
	require.NoError(r.t, err)
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	client, ended := balance(r.t, r), make(chan struct{})
	go func() {
		defer close(ended)
		if response, err := client.Do(request); err == nil {
			<-ctx.Done()
			response.Body.Close()
		}
	}()
	return func() { cancel(); <-ended }
}

func TestADroppedConnectionCancelsOnlyWhereTheRevisionSaysSo(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	d.configure(asksForTouch)
	ann, r := d.token("ann"), d.replica(Options{})
	inSession, other := r.initialize(ann), r.as(ann)
	running := func(body string, headers []string, sleep string) (drop func()) {
		drop = r.start(body, headers...)
		d.Await("the command runs", func() bool { return e2e.Running(sleep) })
		return drop
	}
	kept, ended := e2e.UniqueSleep(), e2e.UniqueSleep()
	running(execMessage(kept), inSession, kept)()
	body, headers := modernExec(ann, ended)
	running(body, headers, ended)()
	d.Await("2026-07-28 takes it for a cancellation", func() bool { return !e2e.Running(ended) })
	other.Sh("true")
	require.True(t, e2e.Running(kept))

	r.send(http.MethodPost, r.url, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":7}}`, inSession...)
	d.Await("the client can still cancel it", func() bool { return !e2e.Running(kept) })

	// A question that may never have arrived is not waited for.
	call := r.open(http.MethodPost, r.url, execMessage("touch made"), inSession...)
	require.Contains(t, nextEvent(t, bufio.NewReader(call.Body)), "elicitation/create")
	call.Body.Close()
	d.Await("the call ends", func() bool { return strings.Contains(r.log.String(), `"outcome":"approval_required"`) })

	running(execMessage(kept), inSession, kept)()
	d.Run("token", "revoke", "--user", "ann")
	d.Await("it ends with its token", func() bool { return !e2e.Running(kept) })

	running(execMessage(ended), r.initialize(d.token("bob")), ended)()
	r.drain()
	require.NoError(t, <-r.done, "a call without a connection does not hold up the server's end")
}

func TestQuietStreamsGetKeepAlives(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{})
	const command = "until [ -e go ]; do sleep 0.5; done; echo finished"
	modern, headers := modernExec(ann, command)
	listen := message(1, "subscriptions/listen", `{`+modernMeta+`,"notifications":{"resourceSubscriptions":["sandbox://events"]}}`)
	type opened struct {
		events *bufio.Reader
		isCall bool
	}
	streams := make(chan opened, 3)
	open := func(body string, headers []string) {
		response := r.open(http.MethodPost, r.url, body, headers...) //nolint:bodyclose // The test's end cancels it.
		streams <- opened{bufio.NewReader(response.Body), body != listen}
	}
	go open(modern, headers)
	go open(execMessage(command), r.initialize(ann))
	go open(listen, modernHeaders(ann, "subscriptions/listen"))
	var calls []*bufio.Reader
	for range cap(streams) {
		stream := <-streams
		for line := ""; !strings.HasPrefix(line, ":"); {
			var err error
			line, err = stream.events.ReadString('\n')
			require.NoError(t, err)
		}
		if stream.isCall {
			calls = append(calls, stream.events)
		}
	}
	r.as(ann).Sh("touch go")
	for _, events := range calls {
		require.Contains(t, nextEvent(t, events), "finished")
	}
}
