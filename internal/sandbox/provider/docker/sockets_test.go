package docker

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFindsTheEngineThatRuns(t *testing.T) {
	t.Parallel()
	// The path of a socket must be short.
	home, err := os.MkdirTemp("/tmp", "[h]")
	require.NoError(t, err)
	defer os.RemoveAll(home)
	getenv := environment("HOME="+home, "TMPDIR="+home+"/T", "XDG_RUNTIME_DIR="+home+"/run")
	// This machine's own engines are left out, so that the test dials none of them.
	choose := func(system string) string {
		ours := slices.DeleteFunc(usualSockets(system, getenv), func(path string) bool { return !strings.HasPrefix(path, home) })
		return strings.TrimPrefix(chooseSocket(ours), home+"/")
	}
	listen := func(name string) *net.UnixListener {
		path := filepath.Join(home, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		require.NoError(t, err)
		listener.SetUnlinkOnClose(false)
		return listener
	}

	// Each engine leaves its socket behind for the later ones to pass over.
	for _, name := range []string{
		".orbstack/run/docker.sock", ".docker/run/docker.sock", ".docker/desktop/docker.sock", ".rd/docker.sock",
		".colima/default/docker.sock", ".colima/work/docker.sock", ".config/colima/default/docker.sock",
		"run/docker.sock", "run/podman/podman.sock", "T/podman/podman-machine-default-api.sock",
		".local/share/containers/podman/machine/podman.sock", ".local/share/containers/podman/machine/qemu/podman.sock",
	} {
		listener := listen(name)
		assert.Equal(t, name, choose("darwin"))
		require.NoError(t, listener.Close())
		if strings.Contains(name, "orbstack") {
			assert.Equal(t, name, choose("darwin"), "an engine that has stopped is the one to name")
		}
	}

	const inTemp = "T/podman/other-api.sock"
	defer listen(inTemp).Close()
	assert.NotEqual(t, inTemp, choose("linux"))
	require.NoError(t, os.Chmod(home+"/T", 0o777))
	assert.NotEqual(t, inTemp, choose("darwin"), "another user could have made it")

	moved := usualSockets("darwin", environment("COLIMA_HOME=/vm"))
	assert.Equal(t, defaultSocket, moved[0])
	assert.Contains(t, moved, "/vm/default/docker.sock")
}
