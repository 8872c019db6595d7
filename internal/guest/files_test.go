package guest_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

func named(name string) wire.Path { return wire.Path{Name: name} }

func failure[Req, Res any](t *testing.T, s *wire.Session, method wire.Method[Req, Res], request Req) error {
	_, err := method.Call(t.Context(), s, request)
	return err
}

func TestWriteReadAndEdit(t *testing.T) {
	root := t.TempDir()
	s := guesttest.Start(t, root)
	assert.True(t, call(t, s, wire.Write, wire.WriteRequest{Path: named("a/b/c"), Content: []byte("one\n"), Mode: new(fs.FileMode(0o751))}).Created)
	sh(t, s, "ln -s a/b folder; ln -s folder/c link; ln -s new/target dangling")
	assert.False(t, call(t, s, wire.Write, wire.WriteRequest{Path: named("link"), Content: []byte("one\ntwo\n")}).Created)
	assert.True(t, call(t, s, wire.Write, wire.WriteRequest{Path: named("dangling"), Content: []byte("x")}).Created)
	assert.Equal(t, 2, call(t, s, wire.Edit, wire.EditRequest{Path: named("link"), Edits: []wire.Replacement{{Old: "two", New: "2"}}}).Line)
	assert.Equal(t, "x", sh(t, s, "test -L link && test -L dangling && cat new/target"))

	for _, path := range []wire.Path{named("a/b/c"), named(root + "/link"), named("folder/../b/c"), {Dir: "a", Name: "./b/c"}, {Dir: root + "/a/b", Name: "c"}} {
		assert.Equal(t, wire.ReadResult{Kind: wire.KindFile, Content: "one\n2\n", Size: 6, Mode: 0o751}, call(t, s, wire.Read, wire.ReadRequest{Path: path}))
	}
	assert.Equal(t, "bmU=", call(t, s, wire.Read, wire.ReadRequest{Path: named("link"), Base64: true, Offset: 1, Limit: 2}).Content)
	page := call(t, s, wire.Read, wire.ReadRequest{Path: named("."), Offset: 3, Limit: 1})
	assert.Equal(t, []any{wire.KindDirectory, "folder", "a/b", int64(4)}, []any{page.Kind, page.Entries[0].Name, page.Entries[0].Target, page.NextOffset})
}

func TestRefusalsChangeNothing(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	const listing = "ls -lAR"
	before := sh(t, s, "mkfifo pipe; mkdir folder; ln -s loop loop; echo x > file; dd of=huge bs=1 seek=1000000000 count=0;"+listing)
	for _, name := range []string{"pipe", "/dev/zero", "loop", "file/below", "", "a\x00", "new/" + strings.Repeat("n", 300) + "/"} {
		require.Error(t, failure(t, s, wire.Read, wire.ReadRequest{Path: named(name)}), name)
		require.Error(t, failure(t, s, wire.Edit, wire.EditRequest{Path: named(name), Edits: []wire.Replacement{{Old: "x"}}}), name)
		if !strings.HasPrefix(name, "/") {
			require.ErrorIs(t, failure(t, s, wire.Write, wire.WriteRequest{Path: named(name)}), errs.InvalidArgument, name)
		}
	}
	require.ErrorIs(t, failure(t, s, wire.Read, wire.ReadRequest{Path: named("pipe")}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Write, wire.WriteRequest{Path: named("x/y/" + strings.Repeat("n", 300))}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Write, wire.WriteRequest{Path: named("folder")}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Edit, wire.EditRequest{Path: named("folder"), Edits: []wire.Replacement{{Old: "x"}}}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Edit, wire.EditRequest{Path: named("huge"), Edits: []wire.Replacement{{Old: "x"}}}), errs.LimitExceeded)
	require.ErrorIs(t, failure(t, s, wire.Remove, wire.RemoveRequest{Path: named("."), All: true}), errs.InvalidArgument)
	err := failure(t, s, wire.Read, wire.ReadRequest{Path: named("absent.txt")})
	require.ErrorIs(t, err, errs.NotFound)
	require.ErrorContains(t, err, "absent.txt")
	assert.Equal(t, wire.KindBinary, call(t, s, wire.Read, wire.ReadRequest{Path: named("huge")}).Kind)
	assert.Equal(t, before, sh(t, s, listing))
}

func TestConcurrentEditsAllLand(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	sh(t, s, "echo end > file")
	var edits sync.WaitGroup
	for i := range 20 {
		edits.Go(func() {
			assert.NoError(t, failure(t, s, wire.Edit, wire.EditRequest{Path: named("file"), Edits: []wire.Replacement{{Old: "end", New: fmt.Sprint(i, "\nend")}}}))
		})
	}
	edits.Wait()
	assert.Equal(t, 21, strings.Count(sh(t, s, "cat file"), "\n"))
}

func TestStreamedFiles(t *testing.T) {
	root := t.TempDir()
	s := guesttest.Start(t, root)
	data, when := bytes.Repeat([]byte("0123456789"), 300_000), time.Unix(1e9, 5)
	_, err := wire.Create(t.Context(), s, wire.CreateRequest{Path: named("d/big"), ModTime: when}, bytes.NewReader(data))
	require.NoError(t, err)

	broken := errors.New("the source broke")
	_, err = wire.Create(t.Context(), s, wire.CreateRequest{Path: named("d/big")}, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(broken)))
	require.ErrorIs(t, err, broken)
	_, err = wire.Create(t.Context(), s, wire.CreateRequest{Path: named("d")}, strings.NewReader(""))
	require.ErrorIs(t, err, errs.InvalidArgument)
	_, _, err = wire.Open(t.Context(), s, wire.OpenRequest{Path: named("d")})
	require.ErrorIs(t, err, errs.InvalidArgument)

	file, info, err := wire.Open(t.Context(), s, wire.OpenRequest{Path: named("d/big")})
	require.NoError(t, err)
	defer file.Close()
	got, err := io.ReadAll(file)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got) && info.ModTime.Equal(when))
	eventually(t, func() bool {
		left, _ := os.ReadDir(root + "/d")
		return len(left) == 1
	})
}

func TestFolderOperations(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	call(t, s, wire.Mkdir, wire.MkdirRequest{Path: named("a/b"), Mode: 0o700})
	call(t, s, wire.Mkdir, wire.MkdirRequest{Path: named("a/b")})
	call(t, s, wire.Symlink, wire.SymlinkRequest{Path: named("a/link"), Target: "nowhere"})
	call(t, s, wire.Symlink, wire.SymlinkRequest{Path: named("a/link"), Target: "b"})
	assert.Equal(t, fs.ModeDir|0o700, call(t, s, wire.Stat, named("a/link")).Mode)
	assert.Equal(t, "b", call(t, s, wire.Lstat, named("a/link")).Target)
	entries, err := wire.ReadDir(t.Context(), s, named("a"))
	require.NoError(t, err)
	require.Len(t, entries, 2)
	assert.Equal(t, []string{"b", "link"}, []string{entries[0].Name, entries[1].Name})

	require.Error(t, failure(t, s, wire.Symlink, wire.SymlinkRequest{Path: named("a"), Target: "x"}))
	require.ErrorIs(t, failure(t, s, wire.Remove, wire.RemoveRequest{Path: named("a")}), errs.Conflict)
	call(t, s, wire.Remove, wire.RemoveRequest{Path: named("a/link")})
	call(t, s, wire.Stat, named("a/b"))
	call(t, s, wire.Remove, wire.RemoveRequest{Path: named("a"), All: true})
	assert.Empty(t, sh(t, s, "ls -A"))
}

func TestSearch(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	sh(t, s, `mkdir -p build src/deep .git many; echo build/ > .gitignore; mkfifo src/pipe; ln -s y.go src/link
		for f in build/x.go .git/note top.md src/deep/z.go env.local .sandbox-mcp-tmp-1; do echo needle > $f; done
		printf 'a\nNeedle\n' > src/y.go; printf 'needle\0' > src/blob; for n in $(seq 300); do echo hay > many/$n; done`)
	type request = wire.SearchRequest
	for want, r := range map[string]request{
		"src/deep/z.go:1 top.md:1":   {Pattern: "needle"},
		"src/deep/z.go:1 src/y.go:2": {Pattern: "needle", IgnoreCase: true, Glob: "*.go"},
		"src/deep/z.go src/y.go":     {Glob: "**/*.{go,rs}"},
		"src/deep/z.go":              {Glob: "deep/*", Path: named("src")},
		"top.md":                     {Glob: "*.MD", IgnoreCase: true},
		"build/x.go":                 {Glob: "build/*.go"},
		"env.local":                  {Glob: "env.local"},
		"top.md:1":                   {Pattern: "needle", Glob: "!*.go"},
		"build/x.go:1":               {Pattern: "needle", Path: named("build")},
		".git/note:1":                {Pattern: "needle", Path: named(".git")},
		"src/blob:1":                 {Pattern: "needle", Path: named("src/blob")},
		"deep/z.go:1":                {Pattern: "needle", Path: wire.Path{Dir: "src"}},
		"deep/z.go:1 ../top.md:1":    {Pattern: "needle", Path: wire.Path{Dir: "src", Name: ".."}},
		"many/1:1 many/10:1 ...":     {Pattern: "hay", MaxBytes: 50},
	} {
		r.Ignore = []string{"*.local"}
		result := call(t, s, wire.Search, r)
		got := result.Paths
		for _, match := range result.Matches {
			got = append(got, fmt.Sprint(match.Path, ":", match.Line))
		}
		if result.Truncated {
			got = append(got, "...")
		}
		assert.Equal(t, want, strings.Join(got, " "))
	}
	require.ErrorIs(t, failure(t, s, wire.Search, request{Pattern: "("}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Search, request{Glob: "["}), errs.InvalidArgument)
	require.ErrorIs(t, failure(t, s, wire.Search, request{Path: named("absent")}), errs.NotFound)
}

func TestSearchFindsAFileByItsOwnPath(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	names := []string{"app/[id]/page.tsx", "app/[[...slug]]/(shop)/page.tsx", "{{cookiecutter.name}}/{a,b}.py", "open[.txt", `back\slash[1]`, "[!x]/what?*.md"}
	for _, name := range names {
		call(t, s, wire.Write, wire.WriteRequest{Path: named(name)})
	}
	for _, name := range names {
		assert.Equal(t, []string{name}, call(t, s, wire.Search, wire.SearchRequest{Glob: name}).Paths)
	}
	for _, glob := range []string{"**/[id]/**", "app/[id]", "app/[id]/", "app/[id]/*.{ts,tsx}", "[a-c]pp/*/page.tsx"} {
		assert.Equal(t, names[:1], call(t, s, wire.Search, wire.SearchRequest{Glob: glob}).Paths, glob)
	}
}
