package merge_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/gittest"
)

func deltas(t *testing.T, store *treetest.Store, from, to treetest.Files) (all []tree.Delta) {
	require.NoError(t, tree.Diff(t.Context(), store, store.Build(from, 1), store.Build(to, 2), func(d tree.Delta) error {
		all = append(all, d)
		return nil
	}))
	return all
}

func patch(t *testing.T, from, to treetest.Files) (text string, omitted []string) {
	var out strings.Builder
	store := treetest.New(t)
	changes := deltas(t, store, from, to)
	renames, err := merge.RenamesAmong(t.Context(), store, changes)
	require.NoError(t, err)
	omitted, err = merge.WritePatch(t.Context(), &out, merge.Exact, store, changes, renames...)
	require.NoError(t, err)
	require.True(t, utf8.ValidString(out.String()))
	return out.String(), omitted
}

func requireGitApplies(t *testing.T, from, to treetest.Files) {
	text, _ := patch(t, from, to)
	store, file := treetest.New(t), filepath.Join(t.TempDir(), "patch")
	dir := store.Write(store.Build(from, 0))
	require.NoError(t, os.WriteFile(file, []byte(text), 0o644))
	gittest.Sh(t, dir, "umask 022; git apply "+file)
	require.Equal(t, to, store.Describe(store.Scan(dir)))
}

func TestGitAppliesEveryKindOfChange(t *testing.T) {
	gittest.Isolate(t)
	noise := make([]byte, 3000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	values := []string{"", "a\n", "a", "a\r\nb\r\n", "caf\xe9\n", string(noise), exe + "a\n", exe + "\x00", link + "x", link + "y\xff"}
	from, to := treetest.Files{}, treetest.Files{}
	for i, a := range values {
		from[fmt.Sprint("gone ", i)], to[fmt.Sprint("new ", i)] = a, a
		from[fmt.Sprint("file", i)], to[fmt.Sprint("file", i, "/in")] = a, a
		from[fmt.Sprint("dir", i, "/in")], to[fmt.Sprint("dir", i)] = a, a
		for j, b := range values {
			from[fmt.Sprint(i, "-", j)], to[fmt.Sprint(i, "-", j)] = a, b
		}
	}
	for _, name := range []string{"with space ", "tab\there", "new\nline", `quo"te\`, "é ü", "\x1b[0m", "a b/c b/d"} {
		from[name], to[name] = "1\n", "2\n"
		from["mode "+name], to["mode "+name], to["empty "+name] = "1", exe+"1", ""
	}
	requireGitApplies(t, from, to)
}

func TestGitAppliesRenames(t *testing.T) {
	gittest.Isolate(t)
	from, to := treetest.Files{}, treetest.Files{}
	for i, name := range []string{"plain", "with space ", "tab\there", `quo"te\`, "é ü", "a b/c b/d"} {
		content := strings.Repeat(fmt.Sprintln("line", i), 9)
		from["text "+name], to["new/text "+name] = content, exe+content+"more\n"
		from["binary "+name], to["new/binary "+name] = "\x00"+strings.ToUpper(content), "\x00"+strings.ToUpper(content)+"more"
		from["link "+name], to["new/link "+name] = link+name, link+name
	}
	from["file"], to["file/in"], from["dir/in"], to["dir"] = "1\n2\n3\n", "1\n2\n3\n4\n", "5\n6\n7\n", "5\n6\n7\n8\n"
	text, _ := patch(t, from, to)
	assert.Equal(t, len(from), strings.Count(text, "\nrename from "))
	requireGitApplies(t, from, to)
}

func TestGitAppliesRandomEdits(t *testing.T) {
	gittest.Isolate(t)
	from, to := treetest.Files{}, treetest.Files{}
	for seed := range uint64(200) {
		s := newScribe(seed)
		lines := s.lines(s.IntN(80))
		from[fmt.Sprint(seed)], to[fmt.Sprint(seed)] = string(s.join(lines)), string(s.join(s.edit(lines)))
	}
	requireGitApplies(t, from, to)
}

func TestPatchText(t *testing.T) {
	text, _ := patch(t, state("a=1,2,3,4,5, same=1 mode=1"), state("a=1,2,3,4,x same=1 mode="+private+"1"))
	assert.Equal(t, "diff --git a/a b/a\nindex 8a1218a..d685242 100644\n--- a/a\n+++ b/a\n@@ -2,4 +2,4 @@\n 2\n 3\n 4\n-5\n+x\n\\ No newline at end of file\n", text)
}

func TestHugeFilesAreNamedButLeftOut(t *testing.T) {
	text, omitted := patch(t, nil, treetest.Files{"huge": strings.Repeat("\x00", 16<<20+1)})
	assert.Equal(t, []string{"huge"}, omitted)
	assert.Equal(t, "diff --git a/huge b/huge\nnew file mode 100644\nBinary files /dev/null and b/huge differ\n", text)
}

func TestCount(t *testing.T) {
	store := treetest.New(t)
	changes := deltas(t, store, state("a=1,2, b=\x00 c=1,2, d=1"), state("a=1,x,y, b=1 d="+exe+"1"))
	for i, want := range []merge.Stat{{Added: 2, Deleted: 1}, {Binary: true}, {Deleted: 2}, {}} {
		stat, err := merge.Count(t.Context(), store, changes[i])
		require.NoError(t, err)
		assert.Equal(t, want, stat)
	}
	store.Lose("1\n2\n")
	_, err := merge.WritePatch(t.Context(), &strings.Builder{}, merge.Exact, store, changes)
	require.ErrorIs(t, err, errs.Corrupt)
}

// The lines around a change in a client's settings may hold its secrets.
func TestUnifiedShowsOnlyChangedLines(t *testing.T) {
	assert.Equal(t, "--- f\n+++ f\n@@ -1 +1 @@\n-a\n+b\n@@ -2,0 +3 @@\n+c\n", merge.Unified("f", "a\nsecret\n", "b\nsecret\nc\n"))
}

func TestAPersonSeesTextThatIsNotUTF8(t *testing.T) {
	const wide = "\xff\xfea\x00\n\x00"
	for _, c := range []struct{ from, to, want string }{
		{"caf\xe9\n", "th\xe9\n", "-caf\xe9\n+th\xe9\n"},
		{wide, wide + "\xe9\x00\n\x00", " a\n+é\n"},
		{wide, "a\n", "\\ Converted from UTF-16LE to 8-bit text\n"},
		{"", "\xff\xfe;rm x\n", "+\xff\xfe;rm x\n"},
		{wide + "\x00\xd8", wide + "\x01\xd8", "Binary files a/file and b/file differ\n"},
		{"a", "\x00", "Binary files a/file and b/file differ\n"},
	} {
		var out strings.Builder
		store := treetest.New(t)
		_, err := merge.WritePatch(t.Context(), &out, merge.Readable, store, deltas(t, store, treetest.Files{"file": c.from}, treetest.Files{"file": c.to}))
		require.NoError(t, err)
		assert.True(t, strings.HasSuffix(out.String(), c.want), "%q", out.String())
	}
}
