package text

import "strings"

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
