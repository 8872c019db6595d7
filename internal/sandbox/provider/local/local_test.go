package local_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == local.InitCommand {
		os.Exit(local.Init())
	}
	os.Exit(m.Run())
}

func open(t *testing.T, options local.Options) (*local.Provider, provider.Spec) {
	options.StateDir = t.TempDir()
	p := local.New(options)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p, provider.Spec{ID: providertest.NewID(), Root: "/workspace"}
}

func TestConformance(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	state := filepath.Join(t.TempDir(), strings.Repeat("longer than a socket's path ", 5))
	providertest.Run(t, providertest.Subject{
		New:        func(*testing.T) provider.Provider { return local.New(local.Options{StateDir: state}) },
		Properties: local.Kind.Properties, Binds: true,
	})
}

func TestSaysWhatItIs(t *testing.T) {
	t.Parallel()
	p, spec := open(t, local.Options{Environ: []string{"PATH=/usr/bin:/bin", "TMPDIR=/tmp", "API_KEY=CANARY"}})
	spec.Resources.PIDs, spec.Mounts = 100, []string{"/usr"}
	box := providertest.Start(t, p, spec)
	workspace, _ := p.Folders(spec.ID)
	workspace, err := filepath.EvalSymlinks(workspace)
	require.NoError(t, err)
	assert.Equal(t, workspace, box.Info().Root)
	assert.NotContains(t, box.Sh("env"), "CANARY")
	assert.Regexp(t, "no isolation.*limits.*read-only", strings.Join(box.Info().Notes, " "))
}

func TestStopEndsCommands(t *testing.T) {
	t.Parallel()
	p, spec := open(t, local.Options{})
	pid, err := strconv.Atoi(strings.TrimSpace(providertest.Start(t, p, spec).Sh("sleep 300 >/dev/null 2>&1 & echo $!")))
	require.NoError(t, err)
	require.NoError(t, p.Stop(t.Context(), spec.ID))
	assert.Eventually(t, func() bool { return syscall.Kill(pid, 0) != nil }, time.Minute, 10*time.Millisecond)
}

func TestGuestThatCannotStart(t *testing.T) {
	t.Parallel()
	p, spec := open(t, local.Options{Binary: "/bin/sh"})
	providertest.Create(t, p, spec)
	_, err := p.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.Unavailable)
	assert.ErrorContains(t, err, local.InitCommand, "it quotes what the program said")
}

func TestBadKey(t *testing.T) {
	t.Parallel()
	p, spec := open(t, local.Options{})
	for _, spec.ID = range []string{"", "..", "a/b"} {
		require.ErrorIs(t, p.Create(t.Context(), spec), errs.InvalidArgument)
		require.ErrorIs(t, p.Destroy(t.Context(), spec.ID), errs.InvalidArgument)
	}
}
