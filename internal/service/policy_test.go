package service_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/testenv"
)

func TestAGrantedConnectionEndsWhenAnotherProjectCleansUp(t *testing.T) {
	testenv.NeedProgram(t, "curl")
	host := testenv.Origin(t, http.NotFoundHandler())
	w, svc := start(t, service.Options{}, fmt.Sprintf(
		"lifecycle: {policy: longrunning, max_lifetime: 1ms}\npolicy: {default: allow, hosts: {ask: '%s'}}\n", host.Listener.Addr()))
	connect := func() []service.Connection { return run(t, svc, agent(), "curl -s "+host.URL+"; true").Approvals }
	waiting := connect()
	require.Len(t, waiting, 1)
	require.NoError(t, failure(svc.Approve(t.Context(), person(), waiting[0].Approval, false)))
	require.Empty(t, connect())

	require.NoError(t, failure(svc.Stop(t.Context(), agent(), service.Target{})))
	require.Contains(t, w.Run("--project", t.TempDir(), "gc"), "Evicted default")
	assert.Len(t, connect(), 1)
}

func TestOneResultCarriesTheWarningsOfAConfiguration(t *testing.T) {
	const mistaken = "policy: {default: allow, commands: {ask: ['id *'], deny: [git push]}}\n"
	w, svc := start(t, service.Options{Serving: true}, mistaken)
	asked := failure(svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "id"}))
	assert.Contains(t, fmt.Sprint(service.FailureOf(asked).Noticed()), `"git push *"`)
	assert.Contains(t, fmt.Sprint(run(t, svc, agent(), "true").Noticed()), `"git push *"`)
	assert.Empty(t, run(t, svc, agent(), "true").Noticed())
	w.Configure(mistaken + "# edited\n")
	assert.NotEmpty(t, run(t, svc, agent(), "true").Noticed())
}
