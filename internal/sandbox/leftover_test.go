package sandbox_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A trip has a sandbox with checkpointed work on a machine that can be away. The native engine stands for that machine.
type trip struct {
	site        *sandboxtest.Site
	there, here *config.Loaded
	conn        *sandbox.Conn
	first       *sandbox.Manager
}

func newTrip(t *testing.T) trip {
	t.Helper()
	site := sandboxtest.New(t, "")
	tr := trip{site: site, there: site.Config("provider: native"), here: site.Config("provider: local")}
	tr.first = tr.manager(false)
	tr.conn = ensure(t, tr.first, tr.there)
	sh(t, tr.conn, "echo saved >work")
	_, err := tr.conn.Workspace.Record(t.Context(), workspace.Cause{})
	require.NoError(t, err)
	return tr
}

func (tr trip) manager(away bool) *sandbox.Manager {
	kinds := tr.site.Providers()
	kinds[0].Engine = func(*config.Config, string) provider.Engine { return provider.Engine{Address: "builder"} }
	if away {
		kinds[0].Open = func(provider.Engine, provider.Host) (provider.Provider, error) {
			return nil, errs.Unavailable.Errorf("the machine is away")
		}
	}
	return tr.site.Manager(sandbox.Options{Providers: kinds})
}

func (tr trip) gc(t *testing.T, m *sandbox.Manager, dryRun bool) string {
	t.Helper()
	cleaned, err := m.Cleaner.CleanUp(t.Context(), tr.here, sandbox.CleanUpOptions{DryRun: dryRun})
	require.NoError(t, err)
	return strings.Join(cleaned.Notes, "\n")
}

func TestGCCollectsWhatWasLeftOnAMachineThatWasAway(t *testing.T) {
	t.Parallel()
	tr := newTrip(t)
	require.NoError(t, tr.first.Close())
	away, back := tr.manager(true), tr.manager(false)
	conn := ensure(t, away, tr.here)
	assert.Contains(t, tr.gc(t, away, false), "still left there: the machine is away")
	assert.Contains(t, tr.gc(t, back, true), "would be deleted")
	assert.Equal(t, 1, environments(t, tr.site))

	assert.Regexp(t, `was deleted\.$`, tr.gc(t, back, false))
	assert.Zero(t, environments(t, tr.site))
	assert.Empty(t, tr.gc(t, away, false))
	assert.Equal(t, "default:running", listed(t, back, tr.here, sandbox.Filter{}))
	assert.Equal(t, "saved", sh(t, conn, "cat work"))
}

func TestGCKeepsWhatOnlyALeftoverHas(t *testing.T) {
	t.Parallel()
	tr := newTrip(t)
	sh(t, tr.conn, "echo late >work")
	require.NoError(t, tr.first.Close())
	conn := ensure(t, tr.manager(true), tr.here)

	back := tr.manager(false)
	_, name, found := strings.Cut(tr.gc(t, back, false), "are now the sandbox ")
	require.True(t, found)
	assert.Zero(t, environments(t, tr.site))
	assert.Contains(t, listed(t, back, tr.here, sandbox.Filter{}), strings.Trim(name, `".`)+":stopped")
	kept, err := back.Open(t.Context(), tr.here, sandbox.Ref{Name: strings.Trim(name, `".`)})
	require.NoError(t, err)
	assert.Equal(t, "late", sh(t, kept, "cat work"))
	assert.Equal(t, "saved", sh(t, conn, "cat work"))
}

func TestASandboxThatWasDestroyedWhileItsMachineWasAwayStaysSo(t *testing.T) {
	t.Parallel()
	tr := newTrip(t)
	require.NoError(t, tr.first.Close())
	_, err := tr.manager(true).Destroy(t.Context(), tr.here, first)
	require.NoError(t, err)

	back := tr.manager(false)
	assert.Empty(t, listed(t, back, tr.there, sandbox.Filter{}))
	conn := ensure(t, back, tr.there)
	sh(t, conn, "test ! -e work && echo new >work")
	assert.Empty(t, tr.gc(t, back, false), "the new environment has the same key, and is no leftover")
	assert.Equal(t, "new", sh(t, conn, "cat work"))
}
