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
