package merge_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/support/errs"
)

const (
	folder  = treetest.Folder
	link    = treetest.Link
	exe     = treetest.Executable
	private = treetest.Private
)

// state reads "path=value path=value", in which a comma stands for a newline.
func state(text string) treetest.Files {
	files := treetest.Files{}
	for field := range strings.FieldsSeq(text) {
		path, value, _ := strings.Cut(field, "=")
		files[path] = strings.ReplaceAll(value, ",", "\n")
	}
	return files
}

func TestTrees(t *testing.T) {
	// The new base is the source unless a case gives another. Paths with "skip" are not included.
	for name, c := range map[string]struct {
		base, source, target, want, newBase, conflicts string
		how                                            merge.Resolution
	}{
		"separate files":           {base: "a=1 b=1 c=1", source: "a=2 b=1 d/e=1", target: "a=1 b=2 c=1", want: "a=2 b=2 d/e=1"},
		"separate lines":           {base: "a=1,2,3,", source: "a=x,2,3,", target: "a=1,2,y,", want: "a=x,2,y,"},
		"the same change":          {base: "a=1 b=1", source: "a=2 c=1", target: "a=2 c=1", want: "a=2 c=1"},
		"mode and binary":          {base: "a=\x00", source: "a=\x001", target: "a=" + exe + "\x00", want: "a=" + exe + "\x001"},
		"mode and content":         {base: "a=1", source: "a=" + exe + "1", target: "a=2", want: "a=" + exe + "2"},
		"empty folders":            {base: "a=" + folder + " c/f=1", source: "b/b=" + folder + " c=" + folder, target: "a=" + folder + " c/f=1", want: "b/b=" + folder + " c=" + folder},
		"file to folder":           {base: "a=1", source: "a/b=1", target: "a=1", want: "a/b=1"},
		"folder to link":           {base: "a/b/c=1", source: "a=" + link + "x", target: "a/b/c=1", want: "a=" + link + "x"},
		"deleted folder to file":   {base: "a/b=1", source: "a=1", want: "a=1"},
		"deleted folder, added to": {base: "a/b=1", target: "a/b=1 a/c=1", want: "a/c=1"},
		"added to, deleted folder": {base: "a/b=1", source: "a/b=1 a/c=1", want: "a/c=1"},
		"deleted, now a folder":    {base: "a=1", target: "a/b=1", want: "a/b=1"},
		"emptied, now a link":      {base: "a/b=1 a/c=1", source: "a/b=1", target: "a=" + link + "x", want: "a=" + link + "x"},
		"left out":                 {base: "skip=1", source: "skip=2 a/skip/f=1 b=1", target: "skip=1", want: "skip=1 b=1", newBase: "skip=1 b=1"},
		"left out, folder deleted": {base: "a/b=1 a/skip=1", target: "a/b=1 a/skip=1", want: "a/skip=1", newBase: "a/skip=1"},
		"yields":                   {base: "yield1=1 yield2=1,2,3", source: "yield1=2 yield2=x,2,3", target: "yield1=1 yield2=1,2,y", want: "yield1=2 yield2=1,2,y", newBase: "yield1=2 yield2=1,2,3"},

		"same line":            {base: "a=1", source: "a=2 b=1", target: "a=3", conflicts: "a"},
		"both added":           {source: "a=1 b=1", target: "a=2 b=" + exe + "1", conflicts: "a b"},
		"deleted and modified": {base: "a=1 d/b=1", source: "d/b=2", target: "a=2", conflicts: "a d/b"},
		"binary and links":     {base: "a=\x00 l=" + link + "1", source: "a=\x001 l=" + link + "2", target: "a=\x002 l=" + link + "3", conflicts: "a l"},
		"beneath a link":       {base: "a/b=1", source: "a/b=2 a/c=1 n/f=1", target: "a=" + link + "/ n=" + link + "/", conflicts: "a n"},
		"file over new work":   {base: "a/b=1 c/skip=1", source: "a=1 c=1", target: "a/b=2 c/skip=1", conflicts: "a c"},

		"markers":       {how: merge.Markers, base: "a=1,", source: "a=2,", target: "a=3,", want: "a=<<<<<<<,3,=======,2,>>>>>>>,", conflicts: "a"},
		"cannot mark":   {how: merge.Markers, base: "a=\x00 m=1", source: "a=\x001 b=1 m=" + exe + "1", target: "a=\x002 m=" + private + "1", want: "a=\x002 b=1 m=" + private + "1", newBase: "a=\x00 b=1 m=1", conflicts: "a m"},
		"keep source":   {how: merge.KeepSource, base: "a=1,2,3, b=1", source: "a=x,2,3,", target: "a=y,2,z, b=2", want: "a=x,2,z,", conflicts: "a b"},
		"keep target":   {how: merge.KeepTarget, base: "a=1,2,3, b=1", source: "a=x,2,z,", target: "a=y,2,3, b=2", want: "a=y,2,z, b=2", conflicts: "a b"},
		"source folder": {how: merge.KeepSource, base: "a/b=1 a/c=1", source: "a/b=2 a/c=1 a/skip=1", target: "a=1", want: "a/b=2 a/c=1", newBase: "a/b=2 a/c=1", conflicts: "a"},
	} {
		t.Run(name, func(t *testing.T) {
			store := treetest.New(t)
			base, source, target := store.Build(state(c.base), 1), store.Build(state(c.source), 2), store.Build(state(c.target), 3)
			result, err := merge.Trees(t.Context(), store, base, source, target, merge.Options{
				OnConflict: c.how,
				Include:    func(d tree.Delta) bool { return !strings.HasSuffix(d.Path, "skip") },
				Yield:      func(d tree.Delta) bool { return strings.HasPrefix(d.Path, "yield") },
			})
			require.NoError(t, err)
			require.Equal(t, c.conflicts, strings.Join(result.Conflicts, " "))
			if c.how == merge.Fail && c.conflicts != "" {
				assert.Equal(t, merge.Result{Root: target, Base: base, Conflicts: result.Conflicts, Unmarked: result.Unmarked}, result)
				return
			}
			assert.Equal(t, state(c.want), store.Describe(result.Root))
			if c.newBase == "" {
				assert.Equal(t, source, result.Base)
			} else {
				assert.Equal(t, state(c.newBase), store.Describe(result.Base))
			}
			assert.Equal(t, name == "cannot mark", len(result.Unmarked) > 0)
		})
	}
}

// mutate changes a state at random, swapping files, links and folders.
func mutate(r *rand.Rand, files treetest.Files, edits int, values ...string) treetest.Files {
	files = maps.Clone(files)
	for range edits {
		path := ""
		for range 1 + r.IntN(3) {
			path = tree.Join(path, string(rune('a'+r.IntN(3))))
		}
		maps.DeleteFunc(files, func(other, _ string) bool { return tree.Within(other, path) || tree.Within(path, other) })
		if i := r.IntN(len(values) + 1); i < len(values) {
			files[path] = values[i]
		}
	}
	return files
}

func TestTreesLoseNoChange(t *testing.T) {
	for seed := range uint64(600) {
		r, store := rand.New(rand.NewPCG(seed, 6)), treetest.New(t)
		b := mutate(r, treetest.Files{}, 12, "base", exe+"base", link+"base", folder)
		s, g := mutate(r, b, r.IntN(4), "source", link+"source", folder), mutate(r, b, r.IntN(4), "target", link+"target", folder)
		base, source, target := store.Build(b, 1), store.Build(s, 2), store.Build(g, 3)
		how := []merge.Resolution{merge.Fail, merge.KeepSource, merge.KeepTarget}[seed%3]
		result, err := merge.Trees(t.Context(), store, base, source, target, merge.Options{OnConflict: how})
		require.NoError(t, err)
		clean := len(result.Conflicts) == 0
		if !clean && how == merge.Fail {
			continue
		}
		require.Equal(t, source, result.Base, "seed %d", seed)
		merged := store.Describe(result.Root)
		holds := func(side treetest.Files, mark string) {
			for path, value := range side {
				if strings.HasSuffix(value, mark) {
					require.True(t, strings.HasSuffix(merged[path], mark), "seed %d, %s", seed, path)
				}
			}
			for path, value := range merged {
				require.False(t, strings.HasSuffix(value, "base") && side[path] == "" && clean, "seed %d: %s came back", seed, path)
			}
		}
		if clean || how == merge.KeepSource {
			holds(s, "source")
		}
		if clean || how == merge.KeepTarget {
			holds(g, "target")
		}
		forward, err := merge.Trees(t.Context(), store, base, source, base, merge.Options{})
		require.NoError(t, err)
		require.Equal(t, s, store.Describe(forward.Root), "seed %d", seed)
	}
}

func TestTreesCostWhatDiffers(t *testing.T) {
	store, files := treetest.New(t), treetest.Files{}
	for i := range 200 {
		files[fmt.Sprintf("%d/f", i)] = "1"
	}
	base, target := store.Build(files, 1), store.Build(files, 2)
	files["7/f"] = "2"
	source := store.Build(files, 1)
	store.Reads = 0
	result, err := merge.Trees(t.Context(), store, base, source, target, merge.Options{})
	require.NoError(t, err)
	assert.Equal(t, []tree.Change{{Path: "7/f", Operation: tree.Modified}}, result.Changes)
	assert.Less(t, store.Reads, 20)

	result, err = merge.Trees(t.Context(), store, base, target, source, merge.Options{})
	require.NoError(t, err)
	assert.Equal(t, merge.Result{Root: source, Base: target}, result, "new times change the base alone")
}

func TestTreesStopAtDamage(t *testing.T) {
	store := treetest.New(t)
	base, source, target := store.Build(state("d/a=1"), 0), store.Build(state("d/a=2"), 0), store.Build(state("d/a=3"), 0)
	store.Lose("1")
	_, err := merge.Trees(t.Context(), store, base, source, target, merge.Options{})
	require.ErrorIs(t, err, errs.Corrupt)
}
