package gitrepo

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv/gittest"
)

const awkwardConfig = "\xef\xbb\xbf# note\n[Core] Bare\r\n\tempty =\n[a \"B \\\"c\\\\.d\"]\nk = one  two ; note\nk=\" x#\\t\\n\" \\\n y\n[old.Style]\nk = v"

func TestConfigIsReadAndWrittenAsGitReadsIt(t *testing.T) {
	dir := gittest.Isolate(t)
	parsed, whole := parseConfig(awkwardConfig)
	require.True(t, whole)
	for _, text := range []string{awkwardConfig, string(parsed.encode())} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o644))
		t.Setenv("GIT_CONFIG_GLOBAL", filepath.Join(dir, "file"))
		listed, err := listConfig(t.Context(), dir)
		require.NoError(t, err)
		assert.Equal(t, parsed, listed.config[:len(parsed)]) // The rest are this program's own flags.
	}
	for _, broken := range []string{"k = v", "[a", "[a \"b]", "[a]\nk = \"v", "[a]\nk = \\x", "[a]\n= v", "[a]\nk v"} {
		_, whole := parseConfig(broken)
		assert.False(t, whole, broken)
	}
}

func TestScrubURLs(t *testing.T) {
	for text, want := range map[string]string{
		"git@example.com:a/b@c":                  "git@example.com:a/b@c",
		"https://example.com/a@b":                "https://example.com/a@b",
		"HTTP://u:p@ss@example.com:80/a?t=x end": "HTTP://example.com:80/a end",
		"ssh://git:p@a/b,https://t@c/d":          "ssh://git@a/b,https://c/d",
		"://@://":                                "://@://",
	} {
		assert.Equal(t, want, scrubURLs(text))
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(awkwardConfig)
	f.Add("[remote \"o\"]\nurl = https://u:p@example.com/?a")
	f.Fuzz(func(t *testing.T, text string) {
		scrubConfig(text)
		parsed, _ := parseConfig(text)
		again, whole := parseConfig(string(parsed.encode()))
		require.True(t, whole)
		require.Equal(t, parsed, again)
	})
}
