package guest

import (
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPreparingAPod(t *testing.T) {
	volume := t.TempDir()
	require.ErrorContains(t, podCommand([]string{"prepare", volume, "/home/x", "1"}), "did not arrive whole")
	assert.NoDirExists(t, filepath.Join(volume, "workspace"))

	self, err := os.Executable()
	require.NoError(t, err)
	info, err := os.Stat(self)
	require.NoError(t, err)
	require.NoError(t, podCommand([]string{"prepare", volume, "/home/x", strconv.FormatInt(info.Size(), 10)}))
	assert.DirExists(t, filepath.Join(volume, "workspace"))
	require.ErrorIs(t, podCommand([]string{"keep", "--root", "relative"}), errUsage)
}

func TestAPodsUserReplacesTheImages(t *testing.T) {
	file := filepath.Join(t.TempDir(), "group")
	require.NoError(t, os.WriteFile(file, []byte("root:x:0:\nnode:x:1000:\nsandbox:x:7:\nlast:x:9:"), 0o644))
	require.NoError(t, copyAccounts(file, file, "sandbox", "x", "1000", ""))
	content, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, "root:x:0:\nlast:x:9:\nsandbox:x:1000:\n", string(content))
}

func TestReach(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	assert.Equal(t, "open", reach(listener.Addr().String()))
	// Nothing listens on a caller's port, and unlike one that was freed, no other program can take it.
	caller, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer caller.Close()
	assert.Equal(t, "closed", reach(caller.LocalAddr().String()))
}
