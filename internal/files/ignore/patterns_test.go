package ignore_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/files/ignore"
)

func TestPatterns(t *testing.T) {
	for _, c := range []struct {
		lines, path string
		isDir, want bool
	}{
		{"data/", "data", true, true},
		{"data/", "data", false, false},
		{"data/", "a/data/b/c", false, true},
		{"/data", "a/data", true, false},
		{"*.o\n!keep.o", "a/keep.o", false, false},
		{"a/\n!a/keep", "a/keep", false, true},
		{"a/**", "a", true, false},
		{"a/**/b", "a/b", false, true},
		{"\xef\xbb\xbfa\r\n", "a", false, true},
		{"a\\ ", "a ", false, true},
		{"a  ", "a", false, true},
		{"#a\n\\#b", "#b", false, true},
		{"[[:nothing:]]", "n", false, false},
		{"*", "", true, false},
	} {
		got := ignore.Compile(ignore.Lines([]byte(c.lines))).Match(c.path, c.isDir)
		assert.Equal(t, c.want, got, "%q on %q", c.lines, c.path)
	}
	assert.False(t, (*ignore.Patterns)(nil).Match("a", false))
	assert.True(t, ignore.Compile([]string{"", "# note", "[open"}).Empty())
}

func TestPatternsThatBacktrackStillEnd(t *testing.T) {
	patterns := ignore.Compile([]string{strings.Repeat("*a", 100) + "b", strings.Repeat("**/a/", 100) + "b"})
	assert.False(t, patterns.Match(strings.Repeat("a", 255), false))
	assert.False(t, patterns.Match(strings.Repeat("a/", 400)+"c", false))
}

func FuzzPatterns(f *testing.F) {
	f.Add("a/**/[!b-d[:alpha:]]\\*\n!x/", "a/b/c")
	f.Fuzz(func(_ *testing.T, lines, path string) {
		ignore.Compile(ignore.Lines([]byte(lines))).Match(path, false)
	})
}
