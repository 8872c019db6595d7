package tree_test

import (
	"io/fs"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/support/errs"
)

func file(content string) tree.Entry {
	return tree.Entry{Kind: tree.File, Mode: 0o644, Size: int64(len(content)), Hash: tree.Sum([]byte(content))}
}

func entries(t *testing.T, src tree.Source, root tree.Hash) map[string]tree.Entry {
	all := map[string]tree.Entry{}
	require.NoError(t, tree.Walk(t.Context(), src, root, func(path string, e tree.Entry) error {
		dir, name := tree.Split(path)
		require.Equal(t, name, e.Name)
		require.True(t, dir == "" || all[dir].Kind == tree.Dir, "a folder comes before its content")
		all[path] = e
		return nil
	}))
	return all
}

// edit makes one random change to a builder, and the same to a flat model of its files.
func edit(t *testing.T, chance *rand.Rand, b *tree.Builder, model map[string]tree.Hash) {
	path := ""
	for range 1 + chance.IntN(3) {
		path = tree.Join(path, []string{"a", "a.b", "\xff"}[chance.IntN(3)])
	}
	var e tree.Entry
	if chance.IntN(4) > 0 {
		e = file(strings.Repeat("x", chance.IntN(3)))
	}
	require.NoError(t, b.Set(t.Context(), path, e))
	maps.DeleteFunc(model, func(p string, _ tree.Hash) bool { return tree.Within(p, path) || e.Exists() && tree.Within(path, p) })
	if e.Exists() {
		model[path] = e.Hash
	}
}

func TestBuilderLookupAndDiffAgreeWithAFlatModel(t *testing.T) {
	ctx, chance := t.Context(), rand.New(rand.NewPCG(1, 2))
	store, model, root := treetest.NewMemory(treetest.NewMemory(nil)), map[string]tree.Hash{}, tree.Empty
	for range 300 {
		b := tree.NewBuilder(store, root)
		for range chance.IntN(4) {
			edit(t, chance, b, model)
		}
		next, err := b.Finish(ctx)
		require.NoError(t, err)

		all, files := entries(t, store, next), map[string]tree.Hash{}
		for path, e := range all {
			found, err := tree.Lookup(ctx, store, next, path)
			require.NoError(t, err)
			require.Equal(t, e, found)
			if e.IsLeaf() {
				files[path] = e.Hash
			} else {
				require.Len(t, entries(t, store, e.Hash), int(e.Count))
			}
		}
		require.Equal(t, model, files)

		patched := entries(t, store, root)
		require.NoError(t, tree.Diff(ctx, store, root, next, func(d tree.Delta) error {
			require.Equal(t, patched[d.Path], d.Old)
			require.NotEqual(t, d.Old, d.New)
			if patched[d.Path] = d.New; !d.New.Exists() {
				delete(patched, d.Path)
			}
			return nil
		}))
		require.Equal(t, all, patched)
		root = next
	}
}

func TestWalkSkipsStopsAndIsBounded(t *testing.T) {
	ctx, store := t.Context(), treetest.NewMemory(nil)
	root := tree.Empty
	for range tree.MaxDepth + 1 {
		root, _ = store.PutTree(ctx, tree.Tree{{Name: "d", Kind: tree.Dir, Hash: root}})
	}
	walk := func(root tree.Hash, answer error) error {
		return tree.Walk(ctx, store, root, func(string, tree.Entry) error { return answer })
	}
	require.ErrorIs(t, walk(root, nil), errs.LimitExceeded)
	require.NoError(t, walk(root, fs.SkipDir))
	require.ErrorIs(t, walk(root, errs.Denied), errs.Denied)
	require.ErrorIs(t, walk(tree.Hash{1}, nil), errs.NotFound)
	require.ErrorIs(t, tree.NewBuilder(store, root).Set(ctx, "../x", file("")), errs.InvalidArgument)
}

func TestOperation(t *testing.T) {
	dir, link := tree.Entry{Kind: tree.Dir}, tree.Entry{Kind: tree.Link, Target: "x"}
	touched, executable := file("a"), file("a")
	touched.MTime, executable.Mode = 1, 0o755
	for delta, want := range map[tree.Delta]tree.Operation{
		{New: file("a")}: tree.Added, {Old: dir, New: link}: tree.Added, {Old: link}: tree.Deleted, {Old: link, New: dir}: tree.Deleted,
		{Old: file("a"), New: file("b")}: tree.Modified, {Old: file("a"), New: executable}: tree.Modified, {Old: file("a"), New: link}: tree.Modified,
		{Old: file("a"), New: touched}: "", {New: dir}: "",
	} {
		require.Equal(t, want, delta.Operation(), "%+v", delta)
	}
}

func TestPaths(t *testing.T) {
	for _, path := range []string{"", "/a", "a/", "a//b", ".", "a/../b", "a\x00", strings.Repeat("a/", tree.MaxDepth) + "a"} {
		require.False(t, tree.ValidPath(path), path)
	}
	require.True(t, tree.ValidPath(".../\xff\n/ "))
	require.True(t, tree.Within("a", ""))
	require.False(t, tree.Within("ab", "a"))
	require.True(t, tree.InGit("a/.GIT/b"))
	require.False(t, tree.InGit(".github/x.git"))
}

func TestHashText(t *testing.T) {
	var hash tree.Hash
	text, err := tree.Empty.MarshalText()
	require.NoError(t, err)
	require.NoError(t, hash.UnmarshalText(text))
	require.Equal(t, tree.Empty, hash)
	for _, bad := range []string{"", "zz", strings.ToUpper(string(text)), string(text[2:])} {
		require.ErrorIs(t, hash.UnmarshalText([]byte(bad)), errs.InvalidArgument)
	}
}
