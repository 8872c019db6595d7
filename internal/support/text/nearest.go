package text

import "strings"

// maxWord bounds the work on a word that no one could have typed by mistake.
const maxWord = 128

// Nearest returns the candidate that word most likely meant, or "" if none is close. Letter case is
// ignored, and the earlier candidate wins a tie.
func Nearest(word string, candidates []string) string {
	if word == "" || len(word) > maxWord {
		return ""
	}
	word = strings.ToLower(word)
	best, least := "", maxWord
	for _, candidate := range candidates {
		lower := strings.ToLower(candidate)
		d := distance([]rune(word), []rune(lower))
		within := min(len(word), len(lower)) >= 3 && (strings.Contains(lower, word) || strings.Contains(word, lower))
		if near := d <= max(1, (len(word)+1)/3) || within || abbreviates(word, lower); near && d < least {
			best, least = candidate, d
		}
	}
	return best
}

// abbreviates reports whether short is long with letters left out, as "cmd" is of "command".
func abbreviates(short, long string) bool {
	if len(short) < 3 || long == "" || short[0] != long[0] {
		return false
	}
	for i := range len(long) {
		if short != "" && short[0] == long[i] {
			short = short[1:]
		}
	}
	return short == ""
}

// distance counts insertions, deletions, replacements and swaps of neighbours.
func distance(a, b []rune) int {
	older, prev, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range prev {
		prev[j] = j
	}
	for i := range a {
		row[0] = i + 1
		for j := range b {
			replace := prev[j]
			if a[i] != b[j] {
				replace++
			}
			row[j+1] = min(replace, prev[j+1]+1, row[j]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
		older, prev, row = prev, row, older
	}
	return prev[len(b)]
}
