// Package text prepares strings for people and models to read. It makes hidden characters visible, shortens without
// splitting a character, formats sizes and lists, suggests spellings and quotes for the shell. It does no I/O.
package text

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Visible returns s with nothing left that a terminal would obey or a reader would miss. Control
// characters, direction marks, zero-width characters and invalid bytes become escapes such as \x1b
// and \u202e. Newlines and tabs stay.
func Visible(s string) string { return escape(s, true) }

// Line is [Visible] for a single line: newlines and tabs become \n and \t too.
func Line(s string) string { return escape(s, false) }

func escape(s string, keepLayout bool) string {
	var out strings.Builder
	copied := 0
	for i := 0; i < len(s); {
		r, size := utf8.DecodeRuneInString(s[i:])
		invalid := r == utf8.RuneError && size == 1
		if layout := r == '\n' || r == '\t'; invalid || (hidden(r) && (!layout || !keepLayout)) {
			out.WriteString(s[copied:i])
			out.WriteString(spell(r, s[i], size))
			copied = i + size
		}
		i += size
	}
	if copied == 0 {
		return s
	}
	return out.String() + s[copied:]
}

func hidden(r rune) bool {
	if r < utf8.RuneSelf {
		return r < ' ' || r == 0x7f
	}
	return unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp, unicode.Other_Default_Ignorable_Code_Point)
}

func spell(r rune, first byte, size int) string {
	switch {
	case r == '\n':
		return `\n`
	case r == '\r':
		return `\r`
	case r == '\t':
		return `\t`
	case size == 1:
		return fmt.Sprintf(`\x%02x`, first)
	case r > 0xffff:
		return fmt.Sprintf(`\U%08x`, r)
	}
	return fmt.Sprintf(`\u%04x`, r)
}

// Head returns the longest start of s that has at most n bytes and splits no character.
func Head(s string, n int) string {
	if len(s) <= n {
		return s
	}
	n = max(n, 0)
	for i := n; i >= 0 && i > n-utf8.UTFMax; i-- {
		if utf8.RuneStart(s[i]) {
			return s[:i]
		}
	}
	return s[:n]
}

// Tail returns the longest end of s that has at most n bytes and splits no character.
func Tail(s string, n int) string {
	if len(s) <= n {
		return s
	}
	start := len(s) - max(n, 0)
	for i := start; i < start+utf8.UTFMax; i++ {
		if i == len(s) || utf8.RuneStart(s[i]) {
			return s[i:]
		}
	}
	return s[start:]
}

// Shorten returns s if it has at most n characters, and else its start and "…", n characters in all.
func Shorten(s string, n int) string {
	if n <= 0 {
		return ""
	}
	count, last := 0, 0
	for i := range s {
		if count == n {
			return s[:last] + "…"
		}
		count, last = count+1, i
	}
	return s
}

// A HeadWriter keeps the first Limit bytes that are written to it, and drops the rest.
type HeadWriter struct {
	Limit int
	Cut   bool // whether it dropped any

	head []byte
}

func (w *HeadWriter) Write(p []byte) (int, error) {
	room := min(len(p), w.Limit-len(w.head))
	w.head, w.Cut = append(w.head, p[:room]...), w.Cut || room < len(p)
	return len(p), nil
}

func (w *HeadWriter) String() string { return string(w.head) }

// Size spells a number of bytes for a person: "512 B", "1.5 KiB", "20 GiB".
func Size(bytes int64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%d B", bytes)
	}
	value, unit := float64(bytes)/1024, 0
	for ; value >= 1023.95; unit++ { // what would round to 1024.0 takes the next unit
		value /= 1024
	}
	return fmt.Sprintf("%s %ciB", strings.TrimSuffix(fmt.Sprintf("%.1f", value), ".0"), "KMGTPE"[unit])
}

// Count spells a number of things whose plural ends in s: "1 file", "3 files".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Some names the first limit items of a list on one line, and counts the rest: "a, b and 3 more".
func Some(items []string, limit int) string {
	listed := Line(strings.Join(items[:min(len(items), limit)], ", "))
	if more := len(items) - limit; more > 0 {
		return fmt.Sprintf("%s and %d more", listed, more)
	}
	return listed
}
