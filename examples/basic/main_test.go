package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

func TestExample(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedNamespaces(t)
	testenv.NeedProgram(t, "go")
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	require.NoError(t, run(t.Context(), testenv.Binary(t)))
}
