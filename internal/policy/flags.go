package policy

import (
	"slices"
	"strings"
)

// A flagPattern is a pattern for a program whose short flags mean the same in any order and grouping.
// A nil one matches nothing.
type flagPattern struct {
	letters string
	rest    glob // the pattern without its short flags
}

func freeFlagOrder(words []word) bool {
	if len(words) < 2 {
		return false
	}
	switch words[0].text {
	case "rm", "cp", "mv", "chmod", "chown":
		return true
	case "git": // its own options are not those of the subcommand: git -c, git switch -c
		return !strings.HasPrefix(words[1].text, "-")
	}
	return false
}

func isShortFlags(s string) bool { return strings.HasPrefix(s, "-") && onlyOf(s[1:], alphanumeric) }

// splitFlags separates the letters of short flags from the other words. It drops a "--".
func splitFlags(words []word) (letters string, rest []word) {
	var found []byte
	for i, w := range words {
		switch {
		case w.is("--"):
			return string(found), append(rest, words[i+1:]...)
		case isShortFlags(w.text):
			for _, c := range []byte(w.text[1:]) {
				if !slices.Contains(found, c) {
					found = append(found, c)
				}
			}
		default:
			rest = append(rest, w)
		}
	}
	return string(found), rest
}

func compileFlags(words []word) *flagPattern {
	if !freeFlagOrder(words) || slices.ContainsFunc(words, func(w word) bool { return w.is("--") }) {
		return nil
	}
	letters, rest := splitFlags(words)
	if letters == "" {
		return nil
	}
	return &flagPattern{letters: letters, rest: newGlob(raws(rest))}
}

// without returns the words other than flags, and the flags other than the pattern's. It fails if one
// of the pattern's is missing.
func (p *flagPattern) without(words []word) (rest []word, extra string, ok bool) {
	if p == nil || !freeFlagOrder(words) {
		return nil, "", false
	}
	extra, rest = splitFlags(words)
	for _, c := range p.letters {
		if !strings.ContainsRune(extra, c) {
			return nil, "", false
		}
		extra = strings.ReplaceAll(extra, string(c), "")
	}
	return rest, extra, true
}

func (p *flagPattern) matches(words []word) bool {
	rest, extra, ok := p.without(words)
	if !ok {
		return false
	}
	if last := len(rest) - 1; rest[last].added && extra == "" && p.rest.matches(texts(rest[:last])) {
		return true
	}
	if extra == "" {
		return p.rest.matches(texts(rest))
	}
	// Further flags must fall under a *: at the end, after the program or after its subcommand.
	return slices.ContainsFunc([]int{len(rest), 1, min(2, len(rest))}, func(at int) bool {
		return p.rest.matches(texts(slices.Concat(rest[:at], []word{{text: "-" + extra}}, rest[at:])))
	})
}

func (p *flagPattern) mightMatch(words []word) bool {
	rest, _, ok := p.without(words)
	return ok && p.rest.mightMatch(rest)
}

// regroupFlags returns the command with its short flags spelled as each group of the same letters in a
// pattern with an operator.
func regroupFlags(words []word, g glob) []string {
	if !freeFlagOrder(words) {
		return nil
	}
	letters, rest := splitFlags(words)
	at := 1
	if words[0].is("git") {
		at = min(2, len(rest))
	}
	var out []string
	for group := range strings.FieldsSeq(string(g)) {
		if isShortFlags(group) && onlyOf(letters, group[1:]) && onlyOf(group[1:], letters) {
			out = append(out, texts(slices.Concat(rest[:at], []word{{text: group}}, rest[at:])))
		}
	}
	return out
}
