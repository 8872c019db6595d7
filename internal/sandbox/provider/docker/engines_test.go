package docker

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

func podman(tb testing.TB) Options {
	return Options{Address: testenv.NeedEnv(tb, "SANDBOX_MCP_TEST_PODMAN")}
}

func second(tb testing.TB) Options {
	return Options{Address: testenv.NeedEnv(tb, "SANDBOX_MCP_TEST_DOCKER")}
}

func TestPodmanConformance(t *testing.T) {
	t.Parallel()
	providertest.Run(t, providertest.Subject{
		New:   func(t *testing.T) provider.Provider { return open(t, podman(t)) },
		Image: busybox, Properties: Kind.Properties, NoNetwork: true, Binds: true, Limits: true,
	})
}

func TestPodmanIsNotTrustedWithARuntime(t *testing.T) {
	t.Parallel()
	options, spec := podman(t), newSpec()
	options.Runtime = "runsc"
	p := open(t, options)
	require.ErrorContains(t, p.Create(t.Context(), spec), "does not confirm the runtime")
	assertNothingLeft(t, p, spec.ID)
}

// gVisor's /proc, /dev/tty and cgroups are not those that the conformance suite expects.
func TestGVisor(t *testing.T) {
	t.Parallel()
	options, spec := second(t), newSpec()
	options.Runtime = "runsc"
	p := open(t, options)
	box := providertest.Start(t, p, spec)
	assert.Contains(t, box.Sh("echo kept > file; dmesg"), "gVisor")
	assert.Len(t, box.Info().Notes, 1, "the weaker guard is reported")
	assert.NotZero(t, box.Try("rm -f "+guestPath).ExitCode)
	assert.Contains(t, box.Sh("yes | "+guestPath+" guest relay --socket "+socketName+"; true"), "refused")

	require.NoError(t, p.Stop(t.Context(), spec.ID))
	assert.Equal(t, "kept\n", providertest.Connect(t, p, spec).Sh("cat /workspace/file"))
}
