package policy

import (
	"slices"
	"strings"
)

// A gitPattern is a deny or ask pattern that may match git. Its flags are read anew with the options of each command
// that it is tried on, because its subcommand may be a *, and -n is --no-verify for commit but --dry-run for push.
type gitPattern struct {
	head      []word
	arguments []word
}

func compileGitPattern(words []word) flagMatcher {
	// Here a star is text like any other, and one that is attached to a flag becomes a word of its own.
	var plain []word
	for _, w := range words {
		flag := strings.Trim(w.raw, "*")
		if len(flag) < 2 || flag[0] != '-' {
			plain = append(plain, word{text: w.raw})
			continue
		}
		if w.raw[0] == '*' {
			plain = append(plain, word{text: "*"})
		}
		open := strings.HasSuffix(w.raw, "*")
		if open && flag[1] == '-' {
			flag += "*" // --force* also stands for --force-with-lease
		}
		plain = append(plain, word{text: flag})
		if open {
			plain = append(plain, word{text: "*"})
		}
	}
	n, _ := gitHead(plain)
	if len(plain) > 0 && strings.HasPrefix(plain[0].text, "*") {
		n = 1
	}
	if n == 0 || all(plain[n:], isStar) {
		return nil
	}
	return &gitPattern{head: plain[:n], arguments: plain[n:]}
}

func isStar(w word) bool { return w.text == "*" }

// without finds the pattern's flags in a command, and fails if one is missing. It returns the rest of the pattern,
// and whether the command has further flags.
func (p *gitPattern) without(c *gitCommand) (rest glob, extra, ok bool) {
	if c == nil || (len(p.head) > 1 && !strings.Contains(p.head[len(p.head)-1].text, "*") && !p.head[len(p.head)-1].is(c.subcommand)) {
		return "", false, false
	}
	wanted := c.parse(p.arguments)
	words := slices.Concat(p.head, wanted.operands)
	named := make([]bool, len(c.flags))
	for _, want := range wanted.flags {
		for _, name := range want.names {
			found := false
			for i, flag := range c.flags {
				hasName := slices.ContainsFunc(flag.names, func(has string) bool { return wildcard(name, has) })
				if hasName && (want.value.text == "" || wildcard(want.value.text, flag.value.text)) {
					found, named[i] = true, true
				}
			}
			if !found {
				return "", false, false
			}
		}
		// The star in `-m *` stands for the words after the value too.
		if strings.HasSuffix(want.value.text, "*") {
			words = append(words, word{text: "*"})
		}
	}
	if len(wanted.flags) > 0 {
		words = slices.CompactFunc(words, func(a, b word) bool { return isStar(a) && isStar(b) })
	}
	return newGlob(texts(words)), slices.Contains(named, false), true
}

func (p *gitPattern) matches(f form) bool {
	c := f.git
	rest, hasExtra, ok := p.without(c)
	if !ok {
		return false
	}
	extra := ""
	if hasExtra {
		extra = computedMark
	}
	// One of git's own options may have stood for a flag, so the pattern is also tried without them.
	return slices.ContainsFunc([][]word{c.head, {c.head[0], c.head[len(c.head)-1]}}, func(head []word) bool {
		return rest.matchesWithFlags(slices.Concat(head, c.operands), extra, len(head))
	})
}

func (p *gitPattern) mightMatch(f form) bool {
	rest, _, ok := p.without(f.git)
	return ok && rest.mightMatch(slices.Concat(f.git.head, f.git.operands))
}
