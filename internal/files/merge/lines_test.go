package merge_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/test/testenv/gittest"
)

// A scribe writes and edits random text. Few distinct lines make many equally short differences.
type scribe struct {
	*rand.Rand
	distinct int
	end      string
}

func newScribe(seed uint64) scribe {
	r := rand.New(rand.NewPCG(seed, 3))
	return scribe{r, []int{2, 5, 20, 1000}[r.IntN(4)], []string{"\n", "\n", "\r\n"}[r.IntN(3)]}
}

func (s scribe) lines(n int) []string {
	lines := make([]string, n)
	for i := range lines {
		lines[i] = []string{fmt.Sprint("line ", s.IntN(s.distinct)), "", "}"}[max(0, s.IntN(8)-5)] + s.end
	}
	return lines
}

func (s scribe) edit(lines []string) []string {
	lines = slices.Clone(lines)
	for range s.IntN(5) {
		at, reach := s.IntN(len(lines)+1), []int{3, 3, 20}[s.IntN(3)]
		lines = slices.Replace(lines, at, min(len(lines), at+s.IntN(reach)), s.lines(s.IntN(reach))...)
	}
	return lines
}

func (s scribe) join(lines []string) []byte {
	text := strings.Join(lines, "")
	if s.IntN(8) == 0 {
		text = strings.TrimSuffix(text, s.end)
	}
	return []byte(text)
}

func TestLinesAgreeWithGit(t *testing.T) {
	gittest.Isolate(t)
	const cases = 400
	dir, script, merged := t.TempDir(), "", make([]string, cases)
	for seed := range cases {
		s := newScribe(uint64(seed))
		base := s.lines(s.IntN(80))
		shared := base
		if s.IntN(3) == 0 {
			shared = s.edit(base)
		}
		texts := [][]byte{s.join(base), s.join(s.edit(shared)), s.join(s.edit(shared))}
		for i, text := range texts {
			require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(seed, "-", i)), text, 0o644))
		}
		how := max(merge.Markers, merge.Resolution(s.IntN(6)-2))
		flag := map[merge.Resolution]string{merge.KeepSource: "--theirs", merge.KeepTarget: "--ours"}[how]
		script += fmt.Sprintf("git merge-file %s -L ours -L base -L theirs %d-2 %[2]d-0 %[2]d-1 || :\n", flag, seed)
		out, conflicts := merge.Lines(texts[0], texts[1], texts[2], merge.Options{OnConflict: how, SourceLabel: "theirs", TargetLabel: "ours"})
		if merged[seed] = string(out); how == merge.Markers {
			assert.Equal(t, strings.Count(merged[seed], "======="), conflicts)
		}
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "script"), []byte(script), 0o644))
	gittest.Sh(t, dir, ". ./script")
	for seed, got := range merged {
		want, err := os.ReadFile(filepath.Join(dir, fmt.Sprint(seed, "-2")))
		require.NoError(t, err)
		require.Equal(t, string(want), got, "seed %d", seed)
	}
}

func TestLinesOfAHugeRewrite(t *testing.T) {
	s := scribe{rand.New(rand.NewPCG(1, 4)), 50, "\n"}
	const anchor = "a line that is found nowhere else\n"
	body, rewrite := strings.Join(s.lines(4000), ""), strings.Join(s.lines(4000), "")
	merged, conflicts := merge.Lines([]byte("old\n"+anchor+body), []byte("old\n"+anchor+rewrite), []byte("new\n"+anchor+body), merge.Options{})
	assert.Zero(t, conflicts)
	assert.Zero(t, strings.Compare("new\n"+anchor+rewrite, string(merged)))
}

func TestIsText(t *testing.T) {
	assert.True(t, merge.IsText([]byte("caf\xe9\r\n")))
	assert.False(t, merge.IsText([]byte("a\x00")))
	assert.False(t, merge.IsText(bytes.Repeat([]byte("\n"), 2<<20)))
}

func FuzzLines(f *testing.F) {
	f.Add([]byte("a\nb\nc\n"), []byte("a\nB\r\nc"), []byte("\x00\nb\nc\n\n"))
	f.Fuzz(func(t *testing.T, base, source, target []byte) {
		for _, c := range [][4][]byte{{base, source, base, source}, {base, base, target, target}, {base, source, source, source}} {
			merged, conflicts := merge.Lines(c[0], c[1], c[2], merge.Options{})
			require.Zero(t, conflicts)
			require.Equal(t, string(c[3]), string(merged))
		}
		merged, _ := merge.Lines(base, source, target, merge.Options{})
		for line := range bytes.Lines(slices.Concat(source, []byte("\n"), target)) {
			if line = bytes.TrimSuffix(line, []byte("\n")); !bytes.Contains(base, line) {
				require.True(t, bytes.Contains(merged, line), "the new line %q is lost", line)
			}
		}
	})
}

func BenchmarkLinesWorstCase(b *testing.B) {
	s := scribe{rand.New(rand.NewPCG(1, 5)), 50, "\n"}
	base, source, target := s.join(s.lines(1<<20)), s.join(s.lines(1<<20)), s.join(s.lines(1<<20))
	for b.Loop() {
		merge.Lines(base, source, target, merge.Options{})
	}
}
