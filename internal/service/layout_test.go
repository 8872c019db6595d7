package service

import (
	"io/fs"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

func TestLayout(t *testing.T) {
	l := layout{root: "/home/u/repo", start: "app"}
	for name, want := range map[string]string{
		"a": "app/a", ".": "app", "..": "", "../b/": "b", "/home/u/repo": "", "/home/u/repo/c": "c", "/workspace/d": "d", "../../repo/e": "e",
	} {
		inside, err := l.inWorkspace(name)
		require.NoError(t, err)
		assert.Equal(t, want, inside)
		again, err := l.inWorkspace(l.shown(inside))
		require.NoError(t, err)
		assert.Equal(t, want, again)
	}
	for _, name := range []string{"../..", "/home/u/repository", "/workspace/../etc", "/"} {
		_, err := l.inWorkspace(name)
		require.ErrorIs(t, err, errs.InvalidArgument, name)
	}
	assert.Equal(t, []string{"app", "app/link/..", "/tmp"}, []string{l.folder(""), l.folder("link/.."), l.folder("/tmp")})

	elsewhere := layout{root: "/state/w", standIn: "/home/u/repo"}
	for name, want := range map[string]string{"/home/u/repo/a": "/state/w/a", "/workspace": "/state/w", "/tmp/a": "/tmp/a", "a": "a"} {
		assert.Equal(t, want, elsewhere.file(name).Name)
	}
}

func TestModes(t *testing.T) {
	assert.Equal(t, fs.ModeSetuid|fs.ModeSticky|0o750, fileMode(0o5750))
	assert.Equal(t, "2644", octal(fileMode(0o2644)|fs.ModeDir))
}

func TestPagesAddUpToTheWhole(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		pieces := rapid.SliceOf(rapid.StringOf(rapid.RuneFrom([]rune("a語\n")))).Draw(t, "pieces")
		size, whole := rapid.IntRange(utf8.UTFMax, 20).Draw(t, "size"), ""
		for more := true; more; {
			var page string
			page, more = firstPage(strings.Join(pieces, "")[len(whole):], size)
			require.True(t, utf8.ValidString(page))
			require.LessOrEqual(t, len(page), size)
			require.False(t, more && page == "")
			whole += page
		}
		require.Equal(t, strings.Join(pieces, ""), whole)
	})
}
