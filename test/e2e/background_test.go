package e2e_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestATypedBackgroundCommandSaysWhenItCannotLast(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	w := e2e.New(t)
	const warning = "it stops within seconds"
	assert.Contains(t, w.Try("exec", "--background", "--", "cat").Stderr, warning)
	assert.NotContains(t, w.Serve().Call("exec", e2e.Args{"command": "cat", "background": true}).Text, warning)
	w.Run("create", "lasting", "--lifecycle", "longrunning")
	assert.Empty(t, w.Try("exec", "--sandbox", "lasting", "--background", "--", "cat").Stderr)
}
