package providertest

import (
	"context"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

func streams(t *testing.T, f fixture) {
	ctx, box := t.Context(), Start(t, f.provider, f.spec())
	result := box.Try("echo out; echo err >&2; exit 7")
	assert.Equal(t, []any{"out\n", "err\n", 7}, []any{result.Stdout, result.Stderr, result.ExitCode})

	sent := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	path := wire.Path{Name: "random"}
	_, err := wire.Write.Call(ctx, box.Session, wire.WriteRequest{Path: path, Content: sent})
	require.NoError(t, err)
	file, _, err := wire.Open(ctx, box.Session, wire.OpenRequest{Path: path})
	require.NoError(t, err)
	defer file.Close()
	received, err := io.ReadAll(file)
	require.NoError(t, err)
	assert.Zero(t, strings.Compare(string(sent), string(received)), "the stream carries every byte")

	result, err = wire.Exec.Call(ctx, box.Session, wire.ExecRequest{Command: "test -t 0 && echo terminal > /dev/tty", TTY: true})
	require.NoError(t, err)
	assert.Contains(t, result.Stdout, "terminal")

	listener, err := wire.Listen(ctx, box.Session, "test", 0)
	require.NoError(t, err)
	defer listener.Close()
	client, err := wire.Dial(ctx, box.Session, listener.Port())
	require.NoError(t, err, "the loopback is up")
	defer client.Close()
	server, err := listener.Accept()
	require.NoError(t, err)
	require.NoError(t, server.Close())
}

func bind(t *testing.T, f fixture) {
	spec := f.spec()
	spec.Bind, spec.ReadOnly = t.TempDir(), []string{"folder/fixed", "absent"}
	if !f.Binds {
		require.ErrorIs(t, f.provider.Create(t.Context(), spec), errs.InvalidArgument)
		assert.Empty(t, find(t, f.provider, spec.ID).ID)
		return
	}
	fixed := filepath.Join(spec.Bind, "folder/fixed")
	require.NoError(t, os.Mkdir(filepath.Dir(fixed), 0o755))
	require.NoError(t, os.WriteFile(fixed, []byte("mine"), 0o644))
	box := Start(t, f.provider, spec)
	box.Sh("cp folder/fixed folder/copy")
	if !f.Unisolated {
		for _, command := range []string{"echo x > folder/fixed", "rm -f folder/fixed", "mv folder/fixed folder/moved", "chmod 777 folder/fixed"} {
			assert.NotZero(t, box.Try(command).ExitCode, command)
		}
	}
	require.NoError(t, f.provider.Destroy(t.Context(), spec.ID))
	for _, path := range []string{fixed, filepath.Join(spec.Bind, "folder/copy")} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, "mine", string(content))
	}
}

func onHost(t *testing.T, f fixture) {
	spec := f.spec()
	Create(t, f.provider, spec)
	workspace, state := f.provider.Folders(spec.ID)
	assert.DirExists(t, state)
	require.NoError(t, os.WriteFile(filepath.Join(workspace, "from-host"), []byte("filled"), 0o644))
	assert.Equal(t, "filled", Connect(t, f.provider, spec).Sh("cat from-host; touch from-inside"))
	assert.FileExists(t, filepath.Join(workspace, "from-inside"))

	require.NoError(t, f.provider.Stop(t.Context(), spec.ID))
	require.NoError(t, os.RemoveAll(workspace))
	_, err := f.provider.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.NotFound, "lost files are not passed off as an empty workspace")
	require.NoError(t, f.provider.Destroy(context.Background(), spec.ID))
	assert.NoDirExists(t, state)
}

func isolation(t *testing.T, f fixture) {
	canary := filepath.Join(t.TempDir(), "canary")
	require.NoError(t, os.WriteFile(canary, nil, 0o644))
	spec, other := f.spec(), f.spec()
	other.Root = "/workspace"
	box, neighbour := Start(t, f.provider, spec), Start(t, f.provider, other)

	assert.Equal(t, spec.Root, box.Info().Root)
	assert.Equal(t, spec.Root+"\n", box.Sh("test /workspace/ -ef . && pwd -P"))
	if !f.MountsTwice {
		assert.Equal(t, spec.Root+"\n", box.Sh("cd /workspace && pwd -P"))
	}
	assert.Equal(t, "/workspace\n", neighbour.Sh("pwd -P"))
	box.Sh("test ! -e '" + canary + "'")
	assert.NotContains(t, box.Sh("cat /proc/[0-9]*/cmdline 2>/dev/null; true"), filepath.Base(os.Args[0]))
	assert.Contains(t, box.Sh("cat /proc/self/status"), "NoNewPrivs:\t1")
	// To root, busybox calls every file writable.
	box.Sh("test ! -w /proc/sys/kernel/core_pattern || grep -q ' /proc/sys proc ro,' /proc/mounts")
	if f.NoNetwork {
		assert.Empty(t, box.Sh("tail -n +2 /proc/net/route"), "no route leads out")
	}

	box.Sh(`touch mine /tmp/mine "$HOME/mine" /dev/shm/mine; sleep 301 >/dev/null 2>&1 &`)
	neighbour.Sh(`for path in mine /tmp/mine "$HOME/mine" /dev/shm/mine; do test ! -e "$path" || exit 1; done`)
	assert.Zero(t, neighbour.Info().Processes)
}

func limits(t *testing.T, f fixture) {
	spec := f.spec()
	spec.Resources = provider.Resources{Memory: 128 << 20, CPUs: 1.5}
	box := Start(t, f.provider, spec)
	inForce := box.Info().Limits
	assert.Equal(t, spec.Resources.Memory, inForce.Memory)
	assert.InDelta(t, spec.Resources.CPUs, inForce.CPUs, 0.01)

	result := box.Try("dd if=/dev/zero of=/dev/null bs=300M count=1 iflag=fullblock")
	assert.NotZero(t, result.ExitCode)
	assert.Contains(t, strings.Join(result.Limits, " "), "memory")
	assert.Equal(t, "alive\n", box.Sh("echo alive"))
}
