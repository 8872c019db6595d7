package mask

import (
	"strings"
	"unicode/utf8"
)

// Converted returns a Masker that also hides what decode makes of each value's bytes. It leaves out values of plain
// ASCII, which read the same in the usual encodings.
func (m *Masker) Converted(decode func(string) string) *Masker {
	if m == nil {
		return nil
	}
	var converted []string
	for _, value := range m.values {
		if strings.ContainsFunc(value, func(r rune) bool { return r >= utf8.RuneSelf }) {
			converted = append(converted, decode(value))
		}
	}
	return m.With(converted...)
}
