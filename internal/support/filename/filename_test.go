package filename_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/filename"
)

func TestFold(t *testing.T) {
	for a, b := range map[string]string{
		"README": "readme", "CAF\u00c9": "cafe\u0301", ".hu\u017f\u212ay": ".husky", "Stra\u00dfe": "STRASSE", ".g\u200cit": ".git", "\u03c2": "\u03a3",
	} {
		assert.Equal(t, filename.Fold(a), filename.Fold(b), a)
	}
	assert.NotEqual(t, filename.Fold("cafe"), filename.Fold("caf\u00e9"))
}

func TestCompose(t *testing.T) {
	for name, want := range map[string]string{
		"": "", "cafe\u0301.txt": "caf\u00e9.txt", "\u1112\u1161\u11ab": "\ud55c", "\ufa19e\u0301": "\ufa19\u00e9", "\u0301a\xff": "\u0301a\xff",
	} {
		assert.Equal(t, want, filename.Compose(name))
	}
}

// Package workspace has the tests on a file system that ignores case.
func TestBothSpellingsInOneFolder(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/a", nil, 0o600))
	if os.Link(dir+"/a", dir+"/A") != nil {
		t.Skip("this file system ignores case")
	}
	assert.False(t, filename.Collide(dir, "b", "B"))
	assert.False(t, filename.IgnoresCase(dir+"/not/yet"))
	assert.Equal(t, "a", filename.Stored(dir, "a"))
}
