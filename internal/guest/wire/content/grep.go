package content

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"regexp"
	"regexp/syntax"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxMatchText = 400
	maxGrepPiece = 4 << 20 // a longer line is searched in pieces
)

// A Grep searches one file after another. It is not safe for concurrent use.
type Grep struct {
	pattern *regexp.Regexp
	needle  []byte // in lower case; every match holds it, and looking for it is far quicker
	reader  *bufio.Reader
	line    []byte
	lowered []byte
}

// NewGrep compiles an RE2 pattern.
func NewGrep(pattern string, ignoreCase bool) (*Grep, error) {
	compiled, err := regexp.Compile(pattern)
	if err == nil && ignoreCase {
		compiled, err = regexp.Compile("(?i)" + pattern)
	}
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("pattern is not an RE2 expression: %w", err)
	}
	g := &Grep{pattern: compiled, reader: bufio.NewReaderSize(nil, bufferSize)}
	if prefix, _ := compiled.LiteralPrefix(); prefix == "" {
		parsed, _ := syntax.Parse(compiled.String(), syntax.Perl)
		g.needle = []byte(strings.ToLower(requiredLiteral(parsed)))
	}
	return g, nil
}

func requiredLiteral(re *syntax.Regexp) string {
	longest := ""
	switch re.Op {
	case syntax.OpLiteral:
		if literal := string(re.Rune); len(literal) == len(re.Rune) {
			return literal
		}
	case syntax.OpConcat, syntax.OpCapture, syntax.OpPlus:
		for _, sub := range re.Sub {
			if literal := requiredLiteral(sub); len(literal) > len(longest) {
				longest = literal
			}
		}
	}
	return longest
}

// Find calls found, until that returns false, with each line of r that matches. It passes over a
// binary file unless told otherwise. The matches have no Path.
func (g *Grep) Find(r io.Reader, binaryToo bool, found func(wire.Match) bool) error {
	g.reader.Reset(r)
	start, err := peek(g.reader)
	encoding, isText := sniff(start)
	if err != nil || (!isText && !binaryToo) {
		return err
	}
	if bytes.HasPrefix(start, []byte(byteOrderMark)) {
		_, _ = g.reader.Discard(len(byteOrderMark))
	}
	lines := encoding.narrow(g.reader)
	for number, last := 1, 0; ; {
		if g.line, err = readLine(lines, g.line[:0], maxGrepPiece); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if shown, ok := g.match(g.line); ok && number != last {
			last = number
			if !found(wire.Match{Line: number, Text: shown}) {
				return nil
			}
		}
		if endsLine(g.line) {
			number++
		}
	}
}

func (g *Grep) match(line []byte) (string, bool) {
	line = bytes.TrimSuffix(bytes.TrimSuffix(line, []byte{'\n'}), []byte{'\r'})
	if len(g.needle) > 0 && g.lacksNeedle(line) {
		return "", false
	}
	if !utf8.Valid(line) {
		line = []byte(plain.decode(line))
	}
	at := g.pattern.FindIndex(line)
	if at == nil {
		return "", false
	}
	shown := string(line)
	if len(shown) <= maxMatchText {
		return shown, true
	}
	before := text.Tail(shown[:at[0]], maxMatchText/4)
	rest := text.Head(shown[at[0]:], maxMatchText-len(before))
	if at[0]+len(rest) < len(shown) {
		rest += "…"
	}
	if len(before) < at[0] {
		before = "…" + before
	}
	return before + rest, true
}

// lacksNeedle judges only ASCII, since a few other letters fold to it.
func (g *Grep) lacksNeedle(line []byte) bool {
	g.lowered = append(g.lowered[:0], line...)
	for i, b := range line {
		if b >= utf8.RuneSelf {
			return false
		}
		if b >= 'A' && b <= 'Z' {
			g.lowered[i] = b + 'a' - 'A'
		}
	}
	return !bytes.Contains(g.lowered, g.needle)
}
