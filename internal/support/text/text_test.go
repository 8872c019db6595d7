package text

import (
	"os/exec"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/test/testenv/property"
)

func TestVisible(t *testing.T) {
	for in, out := range map[string]string{
		"é 世界 \\ \ufffd\n\t": "é 世界 \\ \ufffd\n\t", "\x1b[2Ja\rb\x00\x7f": `\x1b[2Ja\rb\x00\x7f`, "\u009b\u202e\u2066\u200b\u2028": `\u009b\u202e\u2066\u200b\u2028`,
		"a\xff\xc3": `a\xff\xc3`, "\U000e0041": `\U000e0041`,
	} {
		assert.Equal(t, out, Visible(in))
	}
	assert.Equal(t, `a\n\tb`, Line("a\n\tb"))
}

func TestCutsKeepCharactersWhole(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		s, n := rapid.String().Draw(t, "s"), rapid.IntRange(0, 20).Draw(t, "n")
		for _, piece := range []string{Head(s, n), Tail(s, n)} {
			require.True(t, utf8.ValidString(piece))
			require.LessOrEqual(t, len(piece), n)
			require.Greater(t, len(piece), min(n, len(s))-utf8.UTFMax)
		}
		require.True(t, strings.HasPrefix(s, Head(s, n)) && strings.HasSuffix(s, Tail(s, n)))
		require.Equal(t, min(n, utf8.RuneCountInString(s)), utf8.RuneCountInString(Shorten(s, n)))
	})
	noise := strings.Repeat("\x80", 20)
	assert.Len(t, Head(noise, 9)+Tail(noise, 9), 18)
	assert.Equal(t, "é世…", Shorten("é世界x", 3))
}

func TestNearest(t *testing.T) {
	keys := []string{"allow", "ask", "deny", "command", "timeout_seconds"}
	for word, want := range map[string]string{
		"denny": "deny", "ALLOW": "allow", "aks": "ask", "timeout": "timeout_seconds", "cmd": "command", "zebra": "", "": "", strings.Repeat("a", 999): "",
	} {
		assert.Equal(t, want, Nearest(word, keys), word)
	}
}

func TestNumbers(t *testing.T) {
	for bytes, want := range map[int64]string{0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", 1<<20 - 1: "1 MiB", 20 << 30: "20 GiB", 1<<63 - 1: "8 EiB"} {
		assert.Equal(t, want, Size(bytes))
	}
	assert.Equal(t, "1 file, 0 files", Count(1, "file")+", "+Count(0, "file"))
}

func TestJoinSurvivesTheShell(t *testing.T) {
	args := []string{"", "a b", "it's", "$x", "*", "~", "a=b", "#", "{a,b}", "\n", `\`, "é"}
	out, err := exec.Command("sh", "-c", Join(append([]string{"printf", "%s|"}, args...))).Output()
	require.NoError(t, err)
	assert.Equal(t, strings.Join(args, "|")+"|", string(out))
	assert.Equal(t, "'A=1' B=2, 'if' if", Join([]string{"A=1", "B=2"})+", "+Join([]string{"if", "if"}))
}

func TestSome(t *testing.T) {
	assert.Equal(t, `a\n, b`, Some([]string{"a\n", "b"}, 2))
	assert.Equal(t, "a and 2 more", Some([]string{"a", "b", "c"}, 1))
}

func TestHeadWriter(t *testing.T) {
	w := HeadWriter{Limit: 3}
	for i, piece := range []string{"ab", "c", "de"} {
		n, err := w.Write([]byte(piece))
		assert.True(t, n == len(piece) && err == nil)
		assert.Equal(t, i == 2, w.Cut)
	}
	assert.Equal(t, "abc", w.String())
}
