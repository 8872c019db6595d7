package cli

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/service"
)

func TestJSONHidesNothingAndLosesNothing(t *testing.T) {
	const value = "é 日本 \x7f\u009b\u202e\U000e0041"
	encoded, err := json.Marshal(value)
	require.NoError(t, err)
	escaped := escapeHidden(string(encoded))
	assert.Equal(t, `"é 日本 \u007f\u009b\u202e\udb40\udc41"`, escaped)
	var decoded string
	require.NoError(t, json.Unmarshal([]byte(escaped), &decoded))
	assert.Equal(t, value, decoded)
}

func TestACellStaysInItsPlace(t *testing.T) {
	var out strings.Builder
	writeTable(&out, [][]string{{"A", "B"}, {"x\ty\n", ""}})
	assert.Equal(t, "A       B\nx\\ty\\n\n", out.String())
}

func TestALineLikeAHeaderIsColouredAsALine(t *testing.T) {
	var out strings.Builder
	writePatch(&out, "diff --git a/f b/f\n--- a/f\n@@ -1 +1 @@\n--- a comment\n+++ x\n same\n", content.Charset{}, true)
	assert.Equal(t, []string{
		bold + "diff --git a/f b/f" + plain, bold + "--- a/f" + plain, cyan + "@@ -1 +1 @@" + plain,
		red + "--- a comment" + plain, green + "+++ x" + plain, " same", "",
	}, strings.Split(out.String(), "\n"))
}

func TestProgressFollowsEachStepAndIsErased(t *testing.T) {
	c := newConsole(t)
	bar := newProgress(c.tty)
	bar.update(service.Progress{Message: "copying", Done: 1, Total: 4})
	c.await("25%")
	bar.update(service.Progress{Message: "copying", Done: 4, Total: 4})
	c.await("100%")
	bar.update(service.Progress{Message: "storing", Done: 2, Total: 4})
	c.await("50%")
	bar.update(service.Progress{Message: "make \x1b[2J"})
	c.await(`make \x1b[2J`)
	bar.stop()
	bar.stop()
	_, err := c.tty.WriteString("next")
	require.NoError(t, err)
	c.await(eraseLine + "next")
}
