// Package ignore decides which paths git ignores, and matches plain lists in gitignore syntax.
//
// Paths are relative to the root, with forward slashes. Every input may come from a sandbox, so sizes
// are bounded and no pattern takes more than quadratic time. In doubt a path is not ignored: showing a
// file too many loses no work.
//
// It is written by hand because git cannot do the job: the folder may be a stored checkpoint, git may not be
// installed, and running it in an untrusted repository runs that repository's configuration. The answers
// also depend on git's index and on nested repositories, which a matcher of patterns alone does not know.
package ignore

import (
	"slices"
	"strings"
)

// maxPattern is the longest line that counts as a pattern. No path that Linux takes is longer.
const maxPattern = 4096

// Patterns is a list in gitignore syntax. A nil one is empty. It is safe for parallel use.
type Patterns struct{ rules []rule }

// A rule is one line.
type rule struct {
	segments []segment
	anchored bool // it describes the whole path, not just the last name
	dirOnly  bool
	negated  bool
}

// Compile returns the patterns in lines, leaving out blank lines, comments and malformed patterns.
func Compile(lines []string) *Patterns { return compile(lines, false) }

// Lines splits the content of an ignore file for [Compile].
func Lines(data []byte) []string {
	var lines []string
	for line := range strings.SplitSeq(strings.TrimPrefix(string(data), "\xef\xbb\xbf"), "\n") {
		if line = strings.TrimSuffix(line, "\r"); line != "" && line[0] != '#' {
			lines = append(lines, line)
		}
	}
	return lines
}

func compile(lines []string, fold bool) *Patterns {
	p := &Patterns{}
	for _, line := range lines {
		if r, ok := parseRule(line, fold); ok {
			p.rules = append(p.rules, r)
		}
	}
	return p
}

func parseRule(line string, fold bool) (r rule, ok bool) {
	line, _, _ = strings.Cut(line, "\x00")
	if line = trimSpaces(line); line == "" || line[0] == '#' || len(line) > maxPattern {
		return r, false
	}
	line, r.negated = strings.CutPrefix(line, "!")
	line, r.dirOnly = strings.CutSuffix(line, "/")
	r.anchored = strings.Contains(line, "/")
	r.segments, ok = parseGlob(strings.TrimPrefix(line, "/"), fold)
	return r, ok
}

// trimSpaces drops the spaces at the end of a line, up to one that a backslash protects.
func trimSpaces(line string) string {
	end := 0
	for i := 0; i < len(line); i++ {
		if line[i] == '\\' {
			i++
		} else if line[i] == ' ' {
			continue
		}
		end = min(i+1, len(line))
	}
	return line[:end]
}

// Empty reports whether p can match nothing.
func (p *Patterns) Empty() bool { return p == nil || len(p.rules) == 0 }

// Match reports whether the patterns select path, or a folder above it.
func (p *Patterns) Match(path string, isDir bool) bool {
	if p.Empty() {
		return false
	}
	for i := range len(path) {
		if path[i] == '/' && p.MatchEntry(path[:i], true) {
			return true
		}
	}
	return p.MatchEntry(path, isDir)
}

// MatchEntry is [Patterns.Match] for a walk, which knows that no folder above path matches.
func (p *Patterns) MatchEntry(path string, isDir bool) bool {
	matched, _ := p.decide(path, isDir)
	return matched
}

// decide gives the answer of the last rule that matches path, if there is one.
func (p *Patterns) decide(path string, isDir bool) (matched, decided bool) {
	if p.Empty() || path == "" {
		return false, false
	}
	name := path[strings.LastIndexByte(path, '/')+1:]
	for _, r := range slices.Backward(p.rules) {
		if r.dirOnly && !isDir {
			continue
		}
		if r.anchored && matchPath(r.segments, path) || !r.anchored && r.segments[0].match(name) {
			return !r.negated, true
		}
	}
	return false, false
}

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
