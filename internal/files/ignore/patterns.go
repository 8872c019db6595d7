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
