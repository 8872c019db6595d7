package policy

import (
	"slices"
	"strings"
)

// A flagMatcher matches a deny or ask pattern with the commands that spell its flags in another way.
type flagMatcher interface {
	matches(f form) bool
	// mightMatch reports whether it could match, for some value of the form's computed words.
	mightMatch(f form) bool
}

// compileFlags returns nil if the pattern's words have no other spellings.
func compileFlags(words []word) flagMatcher {
	switch {
	case slices.ContainsFunc(words, func(w word) bool { return w.is("--") }):
		return nil
	case freeFlagOrder(words):
		return compileFileFlags(words)
	}
	return compileGitPattern(words)
}

// A flagPattern is a pattern for a program whose flags mean the same in any order and grouping.
type flagPattern struct {
	letters string
	long    []string
	rest    glob // the pattern without those flags
}

func freeFlagOrder(words []word) bool {
	return len(words) > 1 && slices.Contains([]string{"rm", "cp", "mv", "chmod", "chown"}, words[0].text)
}

func isShortFlags(s string) bool { return strings.HasPrefix(s, "-") && onlyOf(s[1:], alphanumeric) }

// normalizeFlags rewrites the flags that force or recurse to one spelling, such as --force to -f. It returns nil if
// nothing changes.
func normalizeFlags(words []word) (normalized []word) {
	var names []string
	switch {
	case len(words) < 2:
	case words[0].is("rm"), words[0].is("cp"), words[0].is("mv"):
		names = []string{"--force", "-f", "--recursive", "-r", "R", "r"}
	case words[0].is("chmod"), words[0].is("chown"):
		names = []string{"--recursive", "-R"}
	}
	for i := 1; i < len(words) && !words[i].is("--"); i++ {
		flag := words[i].text
		for k := 0; k < len(names); k += 2 {
			if flag == names[k] && flag[0] == '-' || isShortFlags(flag) {
				flag = strings.ReplaceAll(flag, names[k], names[k+1])
			}
		}
		if flag != words[i].text {
			if normalized == nil {
				normalized = slices.Clone(words)
			}
			normalized[i] = fixedWord(flag)
		}
	}
	return normalized
}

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

func compileFileFlags(words []word) flagMatcher {
	if normalized := normalizeFlags(words); normalized != nil {
		words = normalized
	}
	letters, rest := splitFlags(words)
	var long []string
	rest = slices.DeleteFunc(rest, func(w word) bool {
		isLong := strings.HasPrefix(w.text, "--") && !w.computed && !strings.Contains(w.text, "*")
		if isLong {
			long = append(long, w.text)
		}
		return isLong
	})
	if letters == "" && long == nil {
		return nil
	}
	return &flagPattern{letters: letters, long: long, rest: newGlob(raws(rest))}
}

// without returns the words other than flags, and the flags other than the pattern's. It fails if one
// of the pattern's is missing.
func (p *flagPattern) without(words []word) (rest []word, extra string, ok bool) {
	if !freeFlagOrder(words) {
		return nil, "", false
	}
	for _, flag := range p.long {
		at := slices.IndexFunc(words, func(w word) bool { return w.is(flag) || w.is("--") })
		if at < 0 || words[at].is("--") {
			return nil, "", false
		}
		words = slices.Concat(words[:at], words[at+1:])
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

// matches tries the words both as given and normalized, because a flag inside a wildcard, as in `rm -v
// *--force*`, is not normalized.
func (p *flagPattern) matches(f form) bool {
	return slices.ContainsFunc([][]word{f.words, normalizeFlags(f.words)}, func(words []word) bool {
		rest, extra, ok := p.without(words)
		if extra != "" {
			extra = "-" + extra
		}
		return ok && p.rest.matchesWithFlags(rest, extra, 1)
	})
}

func (p *flagPattern) mightMatch(f form) bool {
	return slices.ContainsFunc([][]word{f.words, normalizeFlags(f.words)}, func(words []word) bool {
		rest, _, ok := p.without(words)
		return ok && p.rest.mightMatch(rest)
	})
}

// matchesWithFlags matches words from which the flags were taken. The flags that the pattern does not name, extra,
// must fall under a *: at the end, after the first head words, or one word later.
func (g glob) matchesWithFlags(words []word, extra string, head int) bool {
	if extra == "" {
		last := len(words) - 1
		return g.matches(texts(words)) || (words[last].fromXargs && g.matches(texts(words[:last])))
	}
	return slices.ContainsFunc([]int{len(words), head, min(head+1, len(words))}, func(at int) bool {
		return g.matches(texts(slices.Concat(words[:at], []word{{text: extra}}, words[at:])))
	})
}
