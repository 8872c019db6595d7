package policy

import (
	"slices"
	"strings"
)

// A flagPattern is a pattern for a program whose flags mean the same in any order and grouping.
// A nil one matches nothing.
type flagPattern struct {
	letters string
	long    []string
	rest    glob // the pattern without those flags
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
	case words[0].is("git") && slices.Contains([]string{"push", "clean", "checkout", "switch", "branch", "tag", "add", "rm"}, words[1].text):
		names = []string{"--force", "-f"}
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

func compileFlags(words []word) *flagPattern {
	if !freeFlagOrder(words) || slices.ContainsFunc(words, func(w word) bool { return w.is("--") }) {
		return nil
	}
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
	if p == nil || !freeFlagOrder(words) {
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

// matches tries the words both as given and normalized, because a flag inside a wildcard, as in `git push -u
// *--force*`, is not normalized.
func (p *flagPattern) matches(words []word) bool {
	return p != nil && (p.matchesAsGiven(words) || p.matchesAsGiven(normalizeFlags(words)))
}

func (p *flagPattern) matchesAsGiven(words []word) bool {
	rest, extra, ok := p.without(words)
	if !ok {
		return false
	}
	if last := len(rest) - 1; rest[last].fromXargs && extra == "" && p.rest.matches(texts(rest[:last])) {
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
	return p != nil && slices.ContainsFunc([][]word{words, normalizeFlags(words)}, func(words []word) bool {
		rest, _, ok := p.without(words)
		return ok && p.rest.mightMatch(rest)
	})
}

// regroupFlags serves patterns with an operator, which are matched as text. For each group of short flags in the
// pattern that has the same letters as the command's flags, it returns the command rewritten with that group, so
// that `rm -f -r x` also reads as `rm -rf x`.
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
