package merge_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

func TestTreesFollowRenames(t *testing.T) {
	// In these states @ stands for the lines that make two versions similar. Paths with "skip" are not included,
	// and those with "cache" cannot move. The new base is the source unless a case gives another.
	lines := func(text string) treetest.Files {
		return state(strings.ReplaceAll(text, "@", ",one,two,three,four,five,"))
	}
	for name, c := range map[string]struct {
		base, source, target, want, newBase, conflicts, unmarked string
		how                                                      merge.Resolution
	}{
		"by the source":       {base: "d/a=1@1", source: "e/b=2@1", target: "d/a=1@2", want: "e/b=2@2"},
		"by the target":       {base: "d/a=1@1", source: "d/a=2@1", target: "e/b=1@2", want: "e/b=2@2"},
		"by both":             {base: "a=1@1", source: "b=2@1", target: "b=1@2", want: "b=2@2"},
		"binary and mode":     {base: "a=\x001", source: "b=" + exe + "\x001", target: "a=\x002", want: "b=" + exe + "\x002"},
		"into a folder":       {base: "a=1@1", source: "a/b=1@1", target: "a=1@2", want: "a/b=1@2"},
		"out of a folder":     {base: "a/b=1@1", source: "a=1@1", target: "a/b=1@2", want: "a=1@2"},
		"not to a cache":      {base: "a=1@1", source: "a=2@1", target: "cache=1@1", conflicts: "a"},
		"not by being empty":  {base: "a=", source: "b=", target: "a=1", conflicts: "a"},
		"onto another's file": {base: "a=1@1", source: "b=1@1", target: "a=1@2 b=own", conflicts: "a b"},

		"others left out":   {base: "a=1@1 skip=1", source: "b=1@1 skip=2", target: "a=1@2 skip=1", want: "b=1@2 skip=1", newBase: "b=1@1 skip=1"},
		"old path left out": {base: "skip=1@1", source: "b=1@1", target: "skip=1@2", want: "skip=1@2 b=1@1", newBase: "skip=1@1 b=1@1"},
		"new path left out": {base: "a=1@1", source: "skip/b=1@1", target: "a=1@2", conflicts: "a"},
		"edit left out":     {base: "skip=1@1", source: "skip=2@1", target: "b=1@1", want: "b=1@1", newBase: "skip=1@1"},
		"to another path":   {base: "a=1@1", source: "a=2@1", target: "skip=1@1", want: "skip=2@1"},

		"same line":   {how: merge.Markers, base: "a=@1,", source: "b=@2,", target: "a=@3,", want: "b=@<<<<<<<,3,=======,2,>>>>>>>,", conflicts: "b"},
		"cannot mark": {how: merge.Markers, base: "a=\x00@1", source: "b=\x00@2", target: "a=\x00@3", want: "a=\x00@3", newBase: "a=\x00@1", conflicts: "a b", unmarked: "a b"},

		"two names":         {base: "a=1@1", source: "b=1@1", target: "c=1@1", conflicts: "a b c"},
		"two names, open":   {how: merge.Markers, base: "a=1@1", source: "b=1@1", target: "c=1@1", want: "c=1@1", newBase: "a=1@1", conflicts: "a b c", unmarked: "a b c"},
		"two names, source": {how: merge.KeepSource, base: "a=1@1", source: "b=2@1", target: "c/c=1@2", want: "b=2@2", conflicts: "a b c/c"},
		"two names, target": {how: merge.KeepTarget, base: "a=1@1", source: "b/b=2@1", target: "c=1@2", want: "c=2@2", conflicts: "a b/b c"},

		"deleted by the target":   {base: "a=1@1", source: "b=1@1", conflicts: "a b"},
		"deleted by the source":   {base: "a=1@1", target: "b=1@1", conflicts: "a b"},
		"source's rename wins":    {how: merge.KeepSource, base: "a=1@1", source: "b=1@1", want: "b=1@1", conflicts: "a b"},
		"source's deletion wins":  {how: merge.KeepSource, base: "a=1@1", target: "b=1@1", conflicts: "a b"},
		"target's rename wins":    {how: merge.KeepTarget, base: "a=1@1", target: "b=1@1", want: "b=1@1", conflicts: "a b"},
		"target's deletion wins":  {how: merge.KeepTarget, base: "a=1@1", source: "b=1@1", conflicts: "a b"},
		"added in a moved folder": {base: "d/a=1", source: "d/a=1 d/n=2", target: "e/a=1 d/cache/x=1", conflicts: "d/n"},
		"source's file follows":   {how: merge.Markers, base: "d/a=1", source: "d/a=1 d/n=2", target: "e/a=1", want: "e/a=1 e/n=2", conflicts: "e/n"},
		"target's files follow":   {how: merge.Markers, base: "d/a=1", source: "e/a=1", target: "d/a=1 d/n=2 d/s/m=3", want: "e/a=1 e/n=2 e/s/m=3", conflicts: "e/n e/s/m"},
		"its own side wins":       {how: merge.KeepTarget, base: "d/a=1", source: "e/a=1", target: "d/a=1 d/n=2", want: "e/a=1 d/n=2", conflicts: "d/n"},
		"its place is taken":      {how: merge.Markers, base: "d/a=1", source: "e/a=1 e/n=3", target: "d/a=1 d/n=2", want: "e/a=1 e/n=3 d/n=2", conflicts: "d/n"},
		"folder moved in part":    {base: "d/a=1 d/skip=2", source: "e/a=1 e/skip=2", target: "d/a=1 d/skip=2 d/n=3", want: "e/a=1 d/skip=2 d/n=3", newBase: "e/a=1 d/skip=2"},
	} {
		t.Run(name, func(t *testing.T) {
			store, asked := treetest.New(t), map[string]bool{}
			base, source, target := store.Build(lines(c.base), 1), store.Build(lines(c.source), 2), store.Build(lines(c.target), 3)
			result, err := merge.Trees(t.Context(), store, base, source, target, merge.Options{
				OnConflict: c.how,
				Movable:    func(d tree.Delta) bool { return !strings.HasSuffix(d.Path, "cache") },
				Include: func(d tree.Delta) bool {
					assert.False(t, asked[d.Path], "asked twice about %s", d.Path)
					asked[d.Path] = true
					return !strings.HasSuffix(d.Path, "skip")
				},
			})
			require.NoError(t, err)
			require.Equal(t, c.conflicts, strings.Join(result.Conflicts, " "))
			if c.how == merge.Fail && c.conflicts != "" {
				assert.Equal(t, merge.Result{Root: target, Base: base, Conflicts: result.Conflicts, Unmarked: result.Unmarked}, result)
				return
			}
			assert.Equal(t, lines(c.want), store.Describe(result.Root))
			assert.Equal(t, c.unmarked, strings.Join(result.Unmarked, " "))
			if c.newBase == "" {
				assert.Equal(t, source, result.Base)
			} else {
				assert.Equal(t, lines(c.newBase), store.Describe(result.Base))
			}
		})
	}
}

// A mover makes projects, and changes them as people do. No two lines that it writes are equal.
type mover struct {
	*rand.Rand
	written int
}

func (m *mover) line() string {
	m.written++
	return fmt.Sprintf("line %d%s\n", m.written, strings.Repeat(" x", m.IntN(40)))
}

func (m *mover) content() (text string) {
	for range 4 + m.IntN(12) {
		text += m.line()
	}
	return text
}

func (m *mover) path() string {
	return tree.Join([]string{"", "a", "b", "a/s", "c/s"}[m.IntN(5)], fmt.Sprint("f", m.IntN(12)))
}

func (m *mover) edit(text string, edits int) string {
	lines := slices.Collect(strings.Lines(text))
	for range edits {
		lines[m.IntN(len(lines))] = m.line()
	}
	return strings.Join(lines, "")
}

func (m *mover) change(files treetest.Files) treetest.Files {
	files = maps.Clone(files)
	for range 1 + m.IntN(3) {
		paths := slices.Sorted(maps.Keys(files))
		if len(paths) == 0 {
			break
		}
		path, other := paths[m.IntN(len(paths))], m.path()
		switch text, kind := files[path], m.IntN(10); {
		case kind < 3:
			files[path] = m.edit(text, 1)
		case kind < 4:
			delete(files, path)
		case files[other] != "":
		case kind < 6:
			files[other] = m.content()
		case kind < 9:
			delete(files, path)
			files[other] = m.edit(text, []int{0, 1, 1, 6}[m.IntN(4)])
		default:
			dir, _ := tree.Split(path)
			to := fmt.Sprint("moved", m.IntN(2))
			for _, inside := range paths {
				if text := files[inside]; dir != "" && tree.Within(inside, dir) {
					delete(files, inside)
					files[to+inside[len(dir):]] = text
				}
			}
		}
	}
	return files
}

// importCommit writes a commit for git fast-import.
func importCommit(script *strings.Builder, branch, parent string, files treetest.Files) {
	fmt.Fprintf(script, "commit refs/heads/%s\ncommitter T <t@example.com> 0 +0000\ndata %d\n%[1]s\n", branch, len(branch))
	if parent != "" {
		fmt.Fprintf(script, "from refs/heads/%s\ndeleteall\n", parent)
	}
	for path, text := range files {
		if text != folder {
			fmt.Fprintf(script, "M 644 inline %s\ndata %d\n%s\n", path, len(text), text)
		}
	}
}

func TestRenamesAgreeWithGit(t *testing.T) {
	testenv.Slow(t)
	gittest.Isolate(t)
	const cases = 300
	var (
		script strings.Builder
		store  = treetest.New(t)
		dir    = t.TempDir()
		ours   [cases]struct{ renames, merge string }
	)
	for seed := range cases {
		m, b := &mover{Rand: rand.New(rand.NewPCG(uint64(seed), 14))}, treetest.Files{}
		for range 2 + m.IntN(6) {
			b[m.path()] = m.content()
		}
		s, g := m.change(b), m.change(b)
		importCommit(&script, fmt.Sprint("base", seed), "", b)
		importCommit(&script, fmt.Sprint("source", seed), fmt.Sprint("base", seed), s)
		importCommit(&script, fmt.Sprint("target", seed), fmt.Sprint("base", seed), g)
		base, source, target := store.Build(b, 1), store.Build(s, 2), store.Build(g, 3)

		renames, err := merge.Renames(t.Context(), store, base, source, nil)
		require.NoError(t, err)
		for _, r := range renames {
			ours[seed].renames += fmt.Sprintf("R%03d\t%s\t%s\n", r.Similarity, r.From, r.To)
		}
		results := map[merge.Resolution]merge.Result{}
		for _, how := range []merge.Resolution{merge.Fail, merge.KeepSource, merge.KeepTarget} {
			results[how], err = merge.Trees(t.Context(), store, base, source, target, merge.Options{OnConflict: how, Movable: func(tree.Delta) bool { return true }})
			require.NoError(t, err)
			if how != merge.Fail || len(results[how].Conflicts) == 0 {
				require.Equal(t, s, store.Describe(results[how].Base), "seed %d", seed)
			}
		}
		// The side that wins keeps every line that it wrote.
		for how, side := range map[merge.Resolution]treetest.Files{merge.KeepSource: s, merge.KeepTarget: g} {
			old, merged := fmt.Sprint(b), fmt.Sprint(store.Describe(results[how].Root))
			for line := range strings.Lines(strings.Join(slices.Collect(maps.Values(side)), "")) {
				require.True(t, strings.Contains(old, line) || strings.Contains(merged, line), "seed %d lost %q", seed, line)
			}
		}
		ours[seed].merge = "conflict\n"
		if len(results[merge.Fail].Conflicts) == 0 {
			importCommit(&script, fmt.Sprint("merged", seed), "", store.Describe(results[merge.Fail].Root))
			ours[seed].merge = "equal\n"
		}
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "script"), []byte(script.String()), 0o644))
	out := gittest.Sh(t, dir, fmt.Sprintf(`git init -q; git fast-import --quiet <script
		for i in $(seq 0 %d); do
			git diff-tree -r -M --name-status --diff-filter=R base$i source$i
			if ! merged=$(git merge-tree --write-tree target$i source$i); then echo conflict
			elif git diff-tree --quiet $merged merged$i -- 2>/dev/null; then echo equal
			else echo "another merge"; fi
			printf ';'
		done`, cases-1))
	answers := strings.Split(out, ";")
	for seed, own := range ours {
		assert.Equal(t, answers[seed], own.renames+own.merge, "seed %d", seed)
	}
}

func TestRenamesAreSoughtWithinBounds(t *testing.T) {
	store, from, to := treetest.New(t), treetest.Files{}, treetest.Files{}
	for i := range 1001 {
		from[fmt.Sprint("old", i)], to[fmt.Sprint("new", i)] = fmt.Sprint("a line that all have\nold", i), fmt.Sprint("a line that all have\nnew", i)
	}
	from["equal"], to["same"], from["a/name"], to["b/name"] = "1", "1", "1\n2\n3\n4\n", "1\n2\n3\n4\n5\n"
	renames, err := merge.Renames(t.Context(), store, store.Build(from, 1), store.Build(to, 1), nil)
	require.NoError(t, err)
	require.Len(t, renames, 2)
	assert.Equal(t, []string{"a/name", "equal"}, []string{renames[0].From, renames[1].From})
	assert.Less(t, store.Reads, 10)
}
