package policy

import (
	"slices"
	"strings"
)

// wildcard reports whether the whole of s matches pattern, in which * stands for any bytes.
func wildcard(pattern, s string) bool {
	head, rest, starred := strings.Cut(pattern, "*")
	if !starred {
		return pattern == s
	}
	s, ok := strings.CutPrefix(s, head)
	for ok {
		var piece string
		if piece, rest, starred = strings.Cut(rest, "*"); !starred {
			return strings.HasSuffix(s, piece)
		}
		_, s, ok = strings.Cut(s, piece)
	}
	return false
}

// A glob is a pattern's text, in which * stands for any bytes and no two stars are neighbours. A final
// " *" also matches nothing at all.
type glob string

func newGlob(s string) glob {
	for strings.Contains(s, "**") {
		s = strings.ReplaceAll(s, "**", "*")
	}
	return glob(s)
}

func (g glob) matches(s string) bool {
	bare, open := strings.CutSuffix(string(g), " *")
	return wildcard(string(g), s) || (open && wildcard(bare, s))
}

// states are the offsets in a glob, in order, that the text read so far can have reached. They let one pass match a
// text that has several readings.
type states []int

func (g glob) start() states { return g.enter(nil, 0) }

func (g glob) enter(to states, at int) states {
	if len(to) == 0 || to[len(to)-1] < at {
		to = append(to, at)
	}
	if at < len(g) && g[at] == '*' && to[len(to)-1] == at {
		to = append(to, at+1)
	}
	return to
}

func (g glob) feed(from states, s string) states {
	var buffers [2]states
	for i := 0; i < len(s) && len(from) > 0; i++ {
		to := buffers[i%2][:0]
		for _, at := range from {
			switch {
			case at == len(g):
			case g[at] == '*':
				to = g.enter(to, at)
			case g[at] == s[i]:
				to = g.enter(to, at+1)
			}
		}
		from, buffers[i%2] = to, to
	}
	return from
}

func (g glob) accepts(s states) bool {
	return slices.Contains(s, len(g)) || (strings.HasSuffix(string(g), " *") && slices.Contains(s, len(g)-2))
}

func (s states) or(other states) states {
	if len(other) == 0 {
		return s
	}
	both := slices.Concat(s, other)
	slices.Sort(both)
	return slices.Compact(both)
}

// mightMatch reports whether a computed word stands where the glob has a word other than *, with all
// earlier words matching.
func (g glob) mightMatch(words []word) bool {
	at := g.start()
	for i, w := range words {
		if i > 0 && w.computed && slices.ContainsFunc(at, func(k int) bool { return g.wantsWord(k, w) }) {
			return true
		}
		at = g.feed(g.feed(at, w.text), " ")
		if len(at) == 0 {
			break
		}
	}
	return false
}

func (g glob) wantsWord(at int, w word) bool {
	if at == 0 || at == len(g) || g[at-1] != ' ' {
		return false
	}
	wanted, _, _ := strings.Cut(string(g[at:]), " ")
	if w.isMessage && strings.HasPrefix(strings.TrimLeft(wanted, "*"), "-") {
		return false
	}
	if wanted == "*" || !w.isPath() {
		return wanted != "*"
	}
	// A path's end is known, so it can be the wanted word only if the two ends agree.
	end := w.text[strings.Index(w.text, computedMark)+1:]
	star := strings.LastIndexByte(wanted, '*')
	return strings.HasSuffix(wanted[star+1:], end) || (star >= 0 && strings.HasSuffix(end, wanted[star+1:]))
}
