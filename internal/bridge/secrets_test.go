package bridge_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAHostToolDoesNotShowTheProjectsEnvFiles(t *testing.T) {
	t.Parallel()
	h := start(t, allowAll+"bridge: {tools: {show: {command: [cat, app/.env]}}}\n")
	require.NoError(t, os.Mkdir(filepath.Join(h.project, "app"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(h.project, ".gitignore"), []byte(".env\n"), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(h.project, "app/.env"), []byte("PORT=3000\nAPI_KEY=made4up\n"), 0o644))
	assert.Equal(t, "PORT=3000\nAPI_KEY=***\n", h.client().Call("show", nil).Text)
}
