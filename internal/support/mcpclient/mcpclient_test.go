package mcpclient_test

import (
	"context"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/mcpclient"
)

// diesOfACall shakes hands, and ends once it has read a request.
const diesOfACall = `read -r initialize
id=${initialize#*'"id":'}
echo '{"jsonrpc":"2.0","id":'"${id%%,*}"',"result":{"protocolVersion":"2025-06-18","capabilities":{},"serverInfo":{"name":"a","version":"1"}}}'
read -r initialized
read -r call`

func TestOnlyACallAfterTheEndIsUnsent(t *testing.T) {
	conn, err := mcpclient.Spawn(t.Context(), "1", func(life context.Context) (*exec.Cmd, error) {
		return hostcmd.New(life, syscall.SIGKILL, []string{"sh", "-c", diesOfACall}), nil
	})
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Call(t.Context(), "tool", nil)
	require.True(t, mcpclient.Broken(err), err)
	require.NotErrorIs(t, err, mcpclient.ErrUnsent)

	_, err = conn.Call(t.Context(), "tool", nil)
	require.True(t, mcpclient.Broken(err), err)
	require.ErrorIs(t, err, mcpclient.ErrUnsent)
}
