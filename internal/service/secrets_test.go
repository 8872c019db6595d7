package service_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
)

func TestASecretStaysMaskedOnceItHasChanged(t *testing.T) {
	const plain = "workspace:\n  setup: ['test -f kept || echo $TOKEN > kept']\n"
	w, svc := start(t, service.Options{}, plain+"  secrets: {TOKEN: {file: token}}\n")
	w.Put(w.Root+"/token", "made-up-first")
	run(t, svc, agent(), "true")
	w.Put(w.Root+"/token", "made-up-second")
	assert.Equal(t, "***\n***\n", run(t, svc, agent(), "echo $TOKEN >> kept; cat kept").Stdout)

	w.Configure(plain)
	var streamed strings.Builder
	require.NoError(t, failure(svc.Stream(t.Context(), agent(), service.StreamRequest{Command: "cat kept", Stdout: &streamed})))
	assert.Equal(t, "***\n***\n", streamed.String())

	require.NoError(t, failure(svc.Fork(t.Context(), agent(), service.ForkRequest{Name: "fork"})))
	read, err := svc.Read(t.Context(), agent(), service.ReadRequest{Target: service.Target{Sandbox: "fork"}, Path: "kept"})
	require.NoError(t, err)
	assert.Equal(t, "***\n***\n", read.Content)

	run(t, svc, agent(), "grep made-up-first kept")
	entries, err := svc.Audit(t.Context(), person(), service.AuditRequest{})
	require.NoError(t, err)
	assert.Contains(t, fmt.Sprint(entries), "grep *** kept")
	assert.NotContains(t, fmt.Sprint(entries), "made-up")
}
