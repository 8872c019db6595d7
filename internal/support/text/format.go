package text

import (
	"fmt"
	"strings"
)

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

// Quote returns s as one word of any POSIX shell, unchanged if it needs no quotes.
func Quote(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%"
	if s != "" && strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// Join returns the shell line that runs exactly these arguments.
func Join(args []string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = Quote(arg)
	}
	if len(args) > 0 && words[0] == args[0] && specialFirst(args[0]) {
		words[0] = "'" + args[0] + "'"
	}
	return strings.Join(words, " ")
}

// specialFirst reports whether the shell would take a first word for an assignment or for syntax.
// "time" is left alone: the keyword does what its user means, and the program is often missing.
func specialFirst(word string) bool {
	switch word {
	case "if", "then", "elif", "else", "fi", "for", "while", "until", "do", "done", "case", "esac", "in", "select", "function", "coproc":
		return true
	}
	return strings.Contains(word, "=")
}
