package ignore

import "strings"

// A segment is the part of a pattern between two slashes.
type segment struct {
	tokens []token
	deep   bool // any number of names, or none
}

// A token is a star, or stands for one byte.
type token struct {
	set     *byteSet // nil for a star or a literal
	literal byte
	star    bool
}

type byteSet [4]uint64

func (s *byteSet) add(c byte)      { s[c>>6] |= 1 << (c & 63) }
func (s *byteSet) has(c byte) bool { return s[c>>6]&(1<<(c&63)) != 0 }

func (s *byteSet) addRange(low, high byte) {
	for c := int(low); c <= int(high); c++ {
		s.add(byte(c))
	}
}

// parseGlob compiles a pattern. With fold it is meant for text in lower case.
func parseGlob(pattern string, fold bool) ([]segment, bool) {
	var (
		segments []segment
		tokens   []token
	)
	for i := 0; i < len(pattern); i++ {
		t := token{literal: pattern[i]}
		switch t.literal {
		case '*':
			t.star = true
		case '?':
			t.set = &byteSet{^uint64(0), ^uint64(0), ^uint64(0), ^uint64(0)}
		case '[':
			if t.set, i = parseSet(pattern, i+1, fold); t.set == nil {
				return nil, false
			}
		case '\\':
			i++
			if i == len(pattern) {
				return nil, false
			}
			t.literal = pattern[i]
		}
		if fold {
			t.literal = lowerByte(t.literal)
		}
		if t.literal == '/' {
			segments, tokens = append(segments, newSegment(tokens)), nil
		} else {
			tokens = append(tokens, t)
		}
	}
	last := newSegment(tokens)
	if last.deep {
		// At the end, two stars stand for what is inside a folder: one name at least.
		return append(segments, segment{tokens: tokens[:1]}, last), true
	}
	return append(segments, last), true
}

func newSegment(tokens []token) segment {
	deep := len(tokens) >= 2
	for _, t := range tokens {
		deep = deep && t.star
	}
	return segment{tokens: tokens, deep: deep}
}

// parseSet reads a bracket expression from after its opening bracket, and returns the position of the
// closing one. The set is nil if the expression is malformed.
func parseSet(pattern string, i int, fold bool) (*byteSet, int) {
	set := new(byteSet)
	negated := i < len(pattern) && (pattern[i] == '!' || pattern[i] == '^')
	if negated {
		i++
	}
	var previous byte // where a range would start, or 0
	for first := i; i < len(pattern); i++ {
		c := pattern[i]
		if c == ']' && i > first {
			return finishSet(set, negated, fold), i
		}
		if name, ok := className(pattern[i:]); ok {
			if !addClass(set, name) {
				break
			}
			previous, i = 0, i+len("[::]")+len(name)-1
			continue
		}
		isRange := c == '-' && previous != 0 && i+1 < len(pattern) && pattern[i+1] != ']'
		if isRange {
			i++
		}
		if pattern[i] == '\\' && i+1 < len(pattern) {
			i++
		}
		if isRange {
			set.addRange(previous, pattern[i])
			previous = 0
		} else {
			previous = pattern[i]
			set.add(previous)
		}
	}
	return nil, i
}

func finishSet(set *byteSet, negated, fold bool) *byteSet {
	for c := byte('A'); fold && c <= 'Z'; c++ {
		if set.has(c) {
			set.add(lowerByte(c))
		}
	}
	if negated {
		for i := range set {
			set[i] = ^set[i]
		}
	}
	return set
}

// className returns the name if text starts like "[:alpha:]".
func className(text string) (string, bool) {
	rest, opens := strings.CutPrefix(text, "[:")
	if !opens {
		return "", false
	}
	inside, _, closes := strings.Cut(rest, "]")
	name, named := strings.CutSuffix(inside, ":")
	return name, closes && named
}

func addClass(set *byteSet, name string) bool {
	// Each pair of bytes is a range.
	ranges, ok := map[string]string{
		"alnum": "09AZaz", "alpha": "AZaz", "blank": "  \t\t", "cntrl": "\x00\x1f\x7f\x7f",
		"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~",
		"space": "\t\n\r\r  ", "upper": "AZ", "xdigit": "09AFaf",
	}[name]
	for ; ranges != ""; ranges = ranges[2:] {
		set.addRange(ranges[0], ranges[1])
	}
	return ok
}

// match reports whether the segment matches a name. It backtracks only to the latest star, which is enough and
// keeps the time quadratic.
func (s segment) match(name string) bool {
	next, star, resume := 0, -1, 0
	for i := 0; i < len(name); {
		switch more := next < len(s.tokens); {
		case more && s.tokens[next].star:
			star, resume = next, i
			next++
		case more && s.tokens[next].takes(name[i]):
			next++
			i++
		case star < 0:
			return false
		default:
			resume++
			next, i = star+1, resume
		}
	}
	for next < len(s.tokens) && s.tokens[next].star {
		next++
	}
	return next == len(s.tokens)
}

func (t token) takes(c byte) bool {
	if t.set != nil {
		return t.set.has(c)
	}
	return t.literal == c
}

// matchPath matches a path name by name, with the same backtracking as [segment.match].
func matchPath(segments []segment, path string) bool {
	next, deep, resume := 0, -1, ""
	for path != "" {
		name, rest, _ := strings.Cut(path, "/")
		switch more := next < len(segments); {
		case more && segments[next].deep:
			deep, resume = next, path
			next++
		case more && segments[next].match(name):
			next, path = next+1, rest
		case deep < 0:
			return false
		default:
			_, resume, _ = strings.Cut(resume, "/")
			next, path = deep+1, resume
		}
	}
	for next < len(segments) && segments[next].deep {
		next++
	}
	return next == len(segments)
}

func lowerByte(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

// lower folds ASCII letters alone, as git does, and so keeps the length and any other bytes.
func lower(text string) string {
	out := []byte(text)
	for i, c := range out {
		out[i] = lowerByte(c)
	}
	return string(out)
}
