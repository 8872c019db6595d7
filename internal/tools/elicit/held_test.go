package elicit

import (
	"context"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
)

func TestPausedCallsAreBoundedForEachTenant(t *testing.T) {
	var calls Calls
	defer calls.Close()
	ask := func(tenant string) (*mcp.CallToolResult, error) {
		life, cancel := context.WithCancel(t.Context())
		call := &runningCall{tenant: tenant, cancel: cancel, questions: make(chan question), done: make(chan struct{})}
		calls.running.Go(func() {
			defer close(call.done)
			_, call.err = call.ask(life, gate.Approval{Tool: gate.ToolConnect, Subject: "a.example:443"})
		})
		return calls.await(t.Context(), call)
	}
	var last *mcp.CallToolResult
	for range maxPaused {
		var err error
		last, err = ask("ann")
		require.NoError(t, err)
	}

	_, err := ask("ann")
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, "32 calls already wait")
	require.ErrorContains(t, err, "a.example:443")
	other, err := ask("bob")
	require.NoError(t, err)
	assert.True(t, other.NeedsInput())

	calls.take(last.RequestState, "").cancel()
	_, err = ask("ann")
	require.NoError(t, err, "an answer makes room")
}

func TestATenantsLargeCallDoesNotOutliveItsRequest(t *testing.T) {
	small, large := mcp.CallToolRequest{}, mcp.CallToolRequest{}
	large.Params.Arguments = service.ExecRequest{Stdin: strings.Repeat("x", budget.Small)}
	assert.True(t, mayPause(service.Caller{Tenant: "ann"}, small))
	assert.False(t, mayPause(service.Caller{Tenant: "ann"}, large))
	assert.True(t, mayPause(service.Caller{}, large))
}
