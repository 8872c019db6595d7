package output

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/test/testenv/property"
)

const lineSize = 1000

func line(number int) string { return fmt.Sprintf("%-*d\n", lineSize-1, number) }

func filled(t *testing.T, store *Store, lines int) *Log {
	log := store.NewLog()
	t.Cleanup(log.Close)
	filler := []byte(line(0))
	for number := 1; number <= lines; number++ {
		copy(filler, fmt.Sprint(number))
		log.Append(Stdout, filler)
	}
	return log
}

func TestExcerptsFitAndSplitNoCharacter(t *testing.T) {
	store := NewStore(t.TempDir())
	property.Check(t, func(t *rapid.T) {
		log := store.NewLog()
		defer log.Close()
		var texts [2]string
		for stream := range texts {
			texts[stream] = strings.Repeat(rapid.StringMatching(`[a語😀\n]{0,9}`).Draw(t, "unit"), rapid.IntRange(0, 30_000).Draw(t, "count"))
			log.Append(Stream(stream), []byte(texts[stream]))
		}
		budget := rapid.IntRange(256, 300_000).Draw(t, "budget")
		stdout, stderr, truncated := log.Excerpt(budget, false)
		require.LessOrEqual(t, len(stdout)+len(stderr), budget)
		require.Equal(t, len(texts[Stdout])+len(texts[Stderr]) > budget, truncated)
		for stream, got := range []string{stdout, stderr} {
			require.True(t, utf8.ValidString(got))
			head, rest, cut := strings.Cut(got, "[...")
			_, tail, _ := strings.Cut(rest, "...]\n")
			require.True(t, cut || got == texts[stream])
			require.True(t, strings.HasPrefix(texts[stream], strings.TrimSuffix(head, "\n")) && strings.HasSuffix(texts[stream], tail))
		}
	})
}

func TestHalfACharacterWaitsForItsRest(t *testing.T) {
	log := NewStore("").NewLog()
	log.Append(Stdout, []byte("a語"[:3]))
	stdout, _, _ := log.Excerpt(1000, true)
	assert.Equal(t, "a", stdout)
}

func TestPagesAddUpToTheOutput(t *testing.T) {
	log := filled(t, NewStore(t.TempDir()), 500)
	log.Append(Stderr, []byte("no newline"))
	var got, want strings.Builder
	for query := (Query{Offset: 1, Budget: 7500}); query.Offset > 0; {
		stdout, stderr := log.Pages(t.Context(), query)
		assert.Equal(t, query.Offset == 1, stderr.Text == "no newline")
		got.WriteString(stdout.Text)
		query.Offset = stdout.Next
	}
	for number := range 500 {
		want.WriteString(line(number + 1))
	}
	assert.Equal(t, want.String(), got.String())

	stdout, _ := log.Pages(t.Context(), Query{Offset: 200, Limit: 2, Pattern: regexp.MustCompile(`^\d+77 +$`), Budget: 9000})
	assert.Equal(t, Page{Text: line(277) + line(377), Numbers: []int{277, 377}, Next: 477}, stdout)
}

func TestAFloodKeepsBothEndsAndTrueLineNumbers(t *testing.T) {
	const lines = 2 * wire.MaxOutput / lineSize
	dir := t.TempDir()
	log := filled(t, NewStore(dir), lines)
	for range 200 {
		log.Append(Stderr, []byte(line(0)))
	}
	info, err := log.file.Stat()
	require.NoError(t, err)
	assert.LessOrEqual(t, info.Size(), int64(wire.MaxOutput))
	left, _ := os.ReadDir(dir)
	assert.Empty(t, left)
	for _, number := range []int{1, lines / 5, lines - lines/5, lines} {
		stdout, _ := log.Pages(t.Context(), Query{Offset: number, Limit: 1, Budget: 9000})
		assert.Equal(t, line(number), stdout.Text)
	}
	stdout, _ := log.Pages(t.Context(), Query{Offset: lines / 2, Limit: 1, Budget: 9000})
	assert.Contains(t, stdout.Text, "bytes were not kept")
	assert.True(t, stdout.Cut)
	_, stderr := log.Pages(t.Context(), Query{Offset: 100, Limit: 1, Budget: 9000})
	assert.Equal(t, line(0), stderr.Text)
}

func TestWithoutRoomTheEndsStay(t *testing.T) {
	full := NewStore(t.TempDir())
	full.blocks.Store(maxStoreBlocks - 3)
	require.True(t, full.NearlyFull())
	for _, store := range []*Store{full, NewStore(filepath.Join(t.TempDir(), "absent"))} {
		before := store.blocks.Load()
		log := filled(t, store, 900)
		stdout, _, truncated := log.Excerpt(wire.MaxExcerpt, false)
		assert.True(t, truncated && strings.HasPrefix(stdout, line(1)) && strings.HasSuffix(stdout, line(900)))
		assert.Equal(t, store == full, log.OnDisk())
		assert.LessOrEqual(t, store.blocks.Load(), int64(maxStoreBlocks))
		log.Close()
		assert.Equal(t, before, store.blocks.Load())
	}
}

func TestOneEndlessLine(t *testing.T) {
	log := NewStore(t.TempDir()).NewLog()
	defer log.Close()
	filler := strings.Repeat("語", maxPiece)
	log.Append(Stdout, []byte(filler+"needle"+filler+"\nnext\n"))
	stdout, _ := log.Pages(t.Context(), Query{Budget: 1000})
	assert.True(t, stdout.Cut && len(stdout.Text) <= 1000 && utf8.ValidString(stdout.Text))
	stdout, _ = log.Pages(t.Context(), Query{Budget: 1000, Pattern: regexp.MustCompile("needle")})
	assert.Contains(t, stdout.Text, "needle")
	assert.True(t, len(stdout.Text) <= 1000 && utf8.ValidString(stdout.Text))
}

func TestFindSeesALineThatArrivesInParts(t *testing.T) {
	log, pattern := NewStore("").NewLog(), regexp.MustCompile("^ready$")
	var mark Mark
	log.Append(Stderr, []byte("one\nrea"))
	assert.False(t, log.Find(t.Context(), &mark, pattern))
	changed := log.Changed()
	log.Append(Stderr, []byte("dy\r\n"))
	<-changed
	assert.True(t, log.Find(t.Context(), &mark, pattern))
}
