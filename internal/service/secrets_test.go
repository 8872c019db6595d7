package service_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/testenv"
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

const (
	makeEnv = "mkdir app; echo .env > .gitignore; echo API_TOKEN=made-up-$((1000+234))-value > app/.env; "
	hidden  = "API_TOKEN=***\n"
)

func TestANewEnvFileIsMaskedPastTheLimit(t *testing.T) {
	_, svc := start(t, service.Options{}, "workspace: {max_size: 1MiB}\n")
	assert.Equal(t, hidden, run(t, svc, agent(), makeEnv+"truncate -s 1T big; cat app/.env").Stdout)
}

func TestTheEnvFileOfAFailedSetUpIsMasked(t *testing.T) {
	const setup = "workspace: {setup: ['" + makeEnv + "cat app/.env; exit 1']}\n"
	_, svc := start(t, service.Options{}, setup)
	require.ErrorContains(t, failure(svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "true"})), strings.TrimSpace(hidden))
	require.ErrorContains(t, failure(svc.Create(t.Context(), agent(), service.CreateRequest{Name: "other"})), strings.TrimSpace(hidden))
}

func TestANewEnvFileIsMaskedBehindASlowCheckpoint(t *testing.T) {
	testenv.Slow(t)
	_, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "true")
	defer holdUpCheckpoints(t, svc)()
	require.NoError(t, failure(svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "touch slow", WaitSeconds: new(1.0)})))

	result, err := svc.Exec(t.Context(), agent(), service.ExecRequest{Command: makeEnv + "cat app/.env", WaitSeconds: new(4.0)})
	require.NoError(t, err)
	assert.Empty(t, result.Checkpoint)
	assert.Equal(t, hidden, result.Stdout)
}

func TestCleaningUpAnotherProjectForgetsNoSecret(t *testing.T) {
	w, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), makeEnv)
	run(t, svc, agent(), "mv app/.env backup")

	other := []string{"--project", t.TempDir(), "--config", w.Put(w.Root+"/other.yaml", "lifecycle: {idle_timeout: 1ms}\n")}
	w.Run(append(other, "exec", "true")...)
	w.Run(append(other, "stop")...)
	cleaned, err := svc.GC(t.Context(), person(), service.GCRequest{})
	require.NoError(t, err)
	require.Equal(t, []string{"default"}, cleaned.Removed)
	assert.Equal(t, hidden, run(t, svc, agent(), "cat backup").Stdout)
}
