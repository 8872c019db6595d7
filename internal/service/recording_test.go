package service_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/testenv"
)

// holdUpCheckpoints takes the sandbox's lease, so that a checkpoint lasts as long as the test likes.
func holdUpCheckpoints(t *testing.T, svc *service.Service) (release func()) {
	t.Helper()
	conn, err := service.ConnOf(t.Context(), svc, agent())
	require.NoError(t, err)
	history := conn.Workspace.History
	lease, err := history.Store.AwaitWriter(t.Context(), history.ID())
	require.NoError(t, err)
	t.Cleanup(lease.Release)
	return lease.Release
}

func TestASlowCheckpointGoesOnInTheBackground(t *testing.T) {
	testenv.Slow(t)
	_, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "true")
	release := holdUpCheckpoints(t, svc)

	slow, err := svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "echo work > made", WaitSeconds: new(1.0)})
	require.NoError(t, err)
	assert.Empty(t, slow.Checkpoint)
	assert.Contains(t, strings.Join(slow.Notices, " "), "still being taken")

	beside, err := svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "true", WaitSeconds: new(0.2)})
	require.NoError(t, err)
	assert.Contains(t, strings.Join(beside.Notices, " "), "An earlier call's checkpoint")

	release()
	next := run(t, svc, agent(), "rm made")
	assert.Regexp(t, `The checkpoint of "exec: echo work > made" is done: \w+, with 1 changed file, such as made`, strings.Join(next.Notices, " "))
	require.NoError(t, failure(svc.Restore(t.Context(), agent(), service.RestoreRequest{Checkpoint: "previous"})))
	assert.Equal(t, "work\n", run(t, svc, agent(), "cat made").Stdout)
}

func TestALateCheckpointIsReportedOnANewConnection(t *testing.T) {
	testenv.Slow(t)
	_, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "true")
	conn, err := service.ConnOf(t.Context(), svc, agent())
	require.NoError(t, err)
	release := holdUpCheckpoints(t, svc)
	require.NoError(t, failure(svc.Exec(t.Context(), agent(), service.ExecRequest{Command: "touch made", WaitSeconds: new(1.0)})))

	require.NoError(t, conn.Session.Close())
	release()
	assert.Contains(t, strings.Join(run(t, svc, agent(), "test -e made").Notices, " "), `checkpoint of "exec: touch made"`)
}

func TestACancelledSnapshotOutlivesItsCallAndItsServer(t *testing.T) {
	testenv.Slow(t)
	w, svc := start(t, service.Options{}, "")
	run(t, svc, agent(), "true")
	release := holdUpCheckpoints(t, svc)

	for {
		// A call that is cancelled before it has begun its snapshot takes none.
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		_, err := svc.Snapshot(ctx, agent(), service.SnapshotRequest{Label: "wanted"})
		cancel()
		require.Error(t, err)
		if strings.Contains(err.Error(), "goes on in the background") {
			break
		}
	}
	go release()
	require.NoError(t, svc.Close(t.Context(), sandbox.Ending{}))
	assert.Contains(t, w.Run("history"), "wanted")
}
