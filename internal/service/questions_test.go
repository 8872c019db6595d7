package service_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// startAsking returns a service, and a command that makes a connection which needs approval.
func startAsking(t *testing.T) (_ *e2e.World, _ *service.Service, curl string) {
	t.Helper()
	testenv.NeedProgram(t, "curl")
	origin := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }))
	w, svc := start(t, service.Options{}, fmt.Sprintf("policy: {default: allow, hosts: {ask: [%q]}}", origin.Listener.Addr()))
	return w, svc, "curl -fsS " + origin.URL
}

// silent returns a caller whose person does something else in place of answering.
func silent(instead func(gate.Approval)) service.Caller {
	caller := agent()
	caller.Ask = func(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
		instead(approval)
		<-ctx.Done()
		return gate.Dismissed, ctx.Err()
	}
	return caller
}

func TestACancelledCallWithdrawsItsQuestion(t *testing.T) {
	w, svc, curl := startAsking(t)
	ctx, cancel := context.WithCancel(t.Context())
	sleep := e2e.UniqueSleep()
	_, err := svc.Exec(ctx, silent(func(gate.Approval) { cancel() }), service.ExecRequest{Command: sleep + " & " + curl})
	require.ErrorIs(t, err, context.Canceled)
	w.Await("the command's end", func() bool { return !e2e.Running(sleep) })

	willing := agent()
	willing.Ask = func(context.Context, gate.Approval) (gate.Reply, error) { return gate.Yes, nil }
	assert.Equal(t, "hello", run(t, svc, willing, curl).Stdout)
}

func TestAnAnswerElsewhereWithdrawsTheQuestion(t *testing.T) {
	_, svc, curl := startAsking(t)
	caller := silent(func(approval gate.Approval) {
		assert.NoError(t, failure(svc.Approve(t.Context(), person(), approval.ID, false)))
	})
	assert.Equal(t, "hello", run(t, svc, caller, curl).Stdout)
}

func TestARefusalBetweenCallsCanBeTakenBack(t *testing.T) {
	w, svc, curl := startAsking(t)
	asked := make(chan gate.Approval, 1)
	caller := agent()
	caller.AsksAnyTime = true
	caller.Ask = func(_ context.Context, approval gate.Approval) (gate.Reply, error) {
		asked <- approval
		return gate.No, nil
	}
	started, err := svc.Exec(t.Context(), caller, service.ExecRequest{Command: "until test -e go; do sleep 0.05; done; " + curl, Background: true})
	require.NoError(t, err)
	w.Run("exec", "--", "touch go")
	approval := <-asked
	ended, err := svc.Process(t.Context(), caller, service.ProcessRequest{Action: service.ProcessWait, Process: started.Process})
	require.NoError(t, err)
	require.Len(t, ended.Refused, 1)
	assert.Empty(t, ended.Approvals)

	require.NoError(t, failure(svc.Approve(t.Context(), person(), approval.ID, false)))
	assert.Equal(t, "hello", run(t, svc, caller, curl).Stdout)
}
