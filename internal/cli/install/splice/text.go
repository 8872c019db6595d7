package splice

import (
	"encoding/json"
	"strconv"
	"strings"
)

const (
	blanks = " \t"
	spaces = " \t\r\n"
)

// A span is the bytes from start up to end.
type span struct{ start, end int }

func (s span) replace(src, with string) string { return src[:s.start] + with + src[s.end:] }

func insert(src string, at int, with string) string { return span{at, at}.replace(src, with) }

// lineEnding returns the line end that a text uses.
func lineEnding(src string) string {
	if first, _, found := strings.Cut(src, "\n"); found && strings.HasSuffix(first, "\r") {
		return "\r\n"
	}
	return "\n"
}

func startOfLine(src string, at int) int { return strings.LastIndexByte(src[:at], '\n') + 1 }

// endOfLine returns where the line end after at begins.
func endOfLine(src string, at int) int {
	rest, _, _ := strings.Cut(src[at:], "\n")
	return at + len(strings.TrimSuffix(rest, "\r"))
}

// indentAt returns the blanks that start the line around at.
func indentAt(src string, at int) string {
	line := src[startOfLine(src, at):at]
	return line[:len(line)-len(strings.TrimLeft(line, blanks))]
}

// skipBack returns at, moved back over any of the characters.
func skipBack(src string, at int, characters string) int {
	return len(strings.TrimRight(src[:at], characters))
}

// skip returns at, moved forward over any of the characters.
func skip(src string, at int, characters string) int {
	return len(src) - len(strings.TrimLeft(src[at:], characters))
}

// quote writes a string in a form that is valid in both JSON and TOML.
func quote(s string) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(s) // a string always encodes
	return strings.ReplaceAll(strings.TrimSuffix(out.String(), "\n"), "\x7f", `\u007f`)
}

// formatValue writes any value but an object, in a form that is valid in both JSON and TOML.
func formatValue(value Value) string {
	switch value := value.(type) {
	case String:
		return quote(string(value))
	case Bool:
		return strconv.FormatBool(bool(value))
	case Int:
		return strconv.FormatInt(int64(value), 10)
	case Strings:
		quoted := make([]string, len(value))
		for i, word := range value {
			quoted[i] = quote(word)
		}
		return "[" + strings.Join(quoted, ", ") + "]"
	default:
		raw, _ := value.(Raw)
		return string(raw)
	}
}
