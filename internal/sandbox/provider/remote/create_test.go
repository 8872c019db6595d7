package remote

import (
	"context"
	"io"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/test/testenv"
)

func TestACreateThatTheHostDoesNotConfirmLeavesNothing(t *testing.T) {
	testenv.NeedNamespaces(t)
	binary, folder := testenv.Binary(t), t.TempDir()
	start := func() (*Session, *hostcmd.Stream) {
		stream, err := hostcmd.Start(func(ctx context.Context) *exec.Cmd {
			cmd := hostcmd.New(ctx, syscall.SIGKILL, []string{binary, ServeCommand, folder})
			cmd.Env = []string{"HOME=" + t.TempDir()}
			return cmd
		})
		require.NoError(t, err)
		t.Cleanup(stream.Abort)
		return NewSession(stream), stream
	}
	listed := func() []provider.Environment {
		session, _ := start()
		answer, err := session.Ask(Request{Verb: List})
		require.NoError(t, err)
		return answer.Environments
	}

	session, stream := start()
	require.NoError(t, session.send(Request{Verb: Create, ID: "lost", Root: provider.DefaultRoot}))
	require.NoError(t, session.receive(&Answer{}))
	require.Len(t, listed(), 1)
	require.NoError(t, stream.CloseWrite())
	_, _ = io.Copy(io.Discard, session) // It ends with the program's failure.
	assert.Empty(t, listed())
}
