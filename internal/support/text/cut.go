package text

import "unicode/utf8"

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
