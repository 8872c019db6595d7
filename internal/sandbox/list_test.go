package sandbox_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/sandboxtest"
)

func TestATenantIsToldOfSandboxesFromAnotherSource(t *testing.T) {
	site := sandboxtest.New(t, t.TempDir())
	m := site.Manager(sandbox.Options{})
	before := site.Config("workspace: {source: {empty: true}}")
	_, err := m.Ensure(t.Context(), before, sandbox.Ref{Tenant: "ann", Name: "old"})
	require.NoError(t, err)
	_, notes, err := m.Reader.List(t.Context(), before, sandbox.Filter{Tenant: "ann"})
	require.NoError(t, err)
	assert.Empty(t, notes)

	after := site.Config("workspace: {source: {git: 'https://git.example/new'}}")
	_, notes, err = m.Reader.List(t.Context(), after, sandbox.Filter{Tenant: "ann"})
	require.NoError(t, err)
	require.Len(t, notes, 1)
	assert.Contains(t, notes[0], "(old)")
	_, notes, err = m.Reader.List(t.Context(), after, sandbox.Filter{Tenant: "bob"})
	require.NoError(t, err)
	assert.Empty(t, notes)
}
