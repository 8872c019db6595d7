package service_test

import (
	"bytes"
	"cmp"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestACallThatPresumedWronglyRunsOnce(t *testing.T) {
	w, svc := start(t, service.Options{}, e2e.OpenPolicy)
	w.Put(".gitignore", ".env\n")
	w.Put(".env", "API_KEY=made4up4first\n")
	ctx, version := t.Context(), 0
	run(t, svc, agent(), "true")
	conn, err := service.ConnOf(ctx, svc, agent())
	require.NoError(t, err)
	// As a background process would, it changes the secret between two calls.
	changeSecret := func() {
		version++
		for _, name := range []string{".env", "copy"} {
			write := wire.WriteRequest{Path: wire.Path{Name: name}, Content: fmt.Appendf(nil, "API_KEY=made4up4%d\nend\n", version)}
			require.NoError(t, failure(wire.Write.Call(ctx, conn.Session, write)))
		}
	}
	const shown = "API_KEY=***\nend\n"

	changeSecret()
	assert.Equal(t, shown, run(t, svc, agent(), "cat copy; rm .env; echo ran >>runs").Stdout)

	changeSecret()
	read, err := svc.Read(ctx, agent(), service.ReadRequest{Path: "copy"})
	require.NoError(t, err)
	assert.Equal(t, shown, read.Content)

	changeSecret()
	var output bytes.Buffer
	require.NoError(t, failure(svc.Stream(ctx, person(), service.StreamRequest{Command: "cat copy; echo ran >>runs", Stdout: &output})))
	assert.Equal(t, shown, output.String())

	changeSecret()
	require.NoError(t, failure(svc.Write(ctx, agent(), service.WriteRequest{Path: "copy", Content: shown})))
	run(t, svc, agent(), "cmp copy .env")

	require.NoError(t, failure(wire.Shutdown.Call(ctx, conn.Session, wire.None{})))
	<-conn.Session.Done()
	assert.Equal(t, "ran\nran\nran\n", run(t, svc, agent(), "echo ran >>runs; cat runs").Stdout)
	entries, err := svc.Audit(ctx, person(), service.AuditRequest{})
	require.NoError(t, err)
	for _, entry := range entries {
		assert.NotContains(t, entry.Detail, wire.ErrNotRun.Error())
	}
}

func TestCallsAtOnceInAWatchedWorkspaceLoseNoWrite(t *testing.T) {
	testenv.Slow(t)
	w, svc := start(t, service.Options{}, e2e.OpenPolicy)
	for i := range 250 { // A smaller folder is not watched.
		w.Put(fmt.Sprint("files/", i), "text\n")
	}
	run(t, svc, agent(), "true")
	run(t, svc, agent(), "true")
	assert.Empty(t, run(t, svc, agent(), "echo x >gone; rm gone").Checkpoint)

	const writers, rounds = 3, 5
	var group sync.WaitGroup
	for writer := range writers {
		group.Go(func() {
			for round := range rounds {
				name := fmt.Sprint("files/", writer)
				result, err := svc.Exec(t.Context(), agent(), service.ExecRequest{Command: fmt.Sprintf("echo %d >%s", round, name)})
				stored, errRead := svc.Read(t.Context(), agent(), service.ReadRequest{Path: name, Checkpoint: cmp.Or(result.Checkpoint, "none")})
				if assert.NoError(t, cmp.Or(err, errRead)) {
					assert.Equal(t, fmt.Sprintln(round), stored.Content)
				}
			}
		})
	}
	group.Wait()
}
