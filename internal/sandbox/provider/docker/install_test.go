package docker

import (
	"archive/tar"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/providertest"
)

func TestAGuestThatAPowerCutEmptiedIsSentAgain(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{Binary: otherBuild(t)}), newSpec()
	providertest.Start(t, p, spec).Sh("echo kept > /tmp/file")
	require.NoError(t, p.Stop(t.Context(), spec.ID))
	guest, err := guestbin.Find(p.options.Binary, p.info.Load().Architecture)
	require.NoError(t, err)
	volume := p.guestVolume(guest, p.info.Load(), "")
	helperContainer, remove, err := p.createHelperContainer(t.Context(), spec.ID, volume+"-aide", busybox, guestMount(volume, false))
	require.NoError(t, err)
	file, _, err := p.installed(t.Context(), helperContainer, guest)
	require.NoError(t, err)
	require.NoError(t, p.put(t.Context(), helperContainer, guestFolder, item{Header: tar.Header{Name: file}}))
	remove()

	assert.Equal(t, "kept\n", providertest.Connect(t, p, spec).Sh("cat /tmp/file"))
	require.NoError(t, p.Destroy(t.Context(), spec.ID))
	require.NoError(t, p.api.VolumeRemove(t.Context(), volume, false))
}
