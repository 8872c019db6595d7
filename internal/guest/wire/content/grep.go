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
	pattern     *regexp.Regexp
	beyondASCII bool   // the pattern has other characters
	needle      []byte // in lower case; every match holds it, and looking for it is far quicker
	charset     Charset
	context     int
	reader      *bufio.Reader
	line        []byte
	lowered     []byte
}

// NewGrep compiles the request's RE2 pattern.
func NewGrep(request wire.SearchRequest) (*Grep, error) {
	charset, err := LookupCharset(request.Charset)
	if err != nil {
		return nil, err
	}
	pattern := request.Pattern
	compiled, err := regexp.Compile(pattern)
	if err == nil && request.IgnoreCase {
		compiled, err = regexp.Compile("(?i)" + pattern)
	}
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("pattern is not an RE2 expression: %w; put a backslash before a sign that stands for itself, or use glob to find files by name", err)
	}
	g := &Grep{pattern: compiled, beyondASCII: !isASCII(pattern), charset: charset, context: request.Context, reader: bufio.NewReaderSize(nil, bufferSize)}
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

// Find calls found, until that returns false, with each line of r that matches and the lines of context around it.
// It passes over a binary file unless told otherwise. The matches have no Path. unreadable reports that the pattern
// may have missed text which is not UTF-8.
func (g *Grep) Find(r io.Reader, binaryToo bool, found func(wire.Match) bool) (unreadable bool, _ error) {
	g.reader.Reset(r)
	start, err := peek(g.reader)
	if err != nil {
		return false, err
	}
	lines := g.charset.of(start).reader(g.reader)
	if start, err = peek(lines); err != nil || (!isText(start) && !binaryToo) {
		return false, err
	}
	var held []wire.Match // the lines to show if the next one matches
	for number, lastMatch := 1, 0; ; number++ {
		line, err := g.nextLine(lines, &unreadable)
		if errors.Is(err, io.EOF) {
			return unreadable, nil
		} else if err != nil {
			return unreadable, err
		}
		if line.Context && g.context == 0 {
			continue
		}
		line.Line = number
		held = append(held[max(len(held)-g.context, 0):], line)
		if !line.Context {
			lastMatch = number
		} else if lastMatch == 0 || number > lastMatch+g.context {
			continue
		}
		for _, line := range held {
			if !found(line) {
				return unreadable, nil
			}
		}
		held = held[:0]
	}
}

// nextLine reads a line, and returns its first match, or else its start as context.
func (g *Grep) nextLine(lines *bufio.Reader, unreadable *bool) (_ wire.Match, err error) {
	result := wire.Match{Context: true}
	for first := true; first || !endsLine(g.line); first = false {
		if g.line, err = readLine(lines, g.line[:0], maxGrepPiece); errors.Is(err, io.EOF) && !first {
			break
		} else if err != nil {
			return result, err
		}
		piece := bytes.TrimSuffix(bytes.TrimSuffix(g.line, []byte{'\n'}), []byte{'\r'})
		if g.beyondASCII && len(g.line) < maxGrepPiece && first && !utf8.Valid(piece) {
			*unreadable = true
		}
		if at := g.match(piece); at >= 0 && result.Context {
			result = wire.Match{Text: excerpt(string(piece), at)}
		} else if first && g.context > 0 {
			result.Text = excerpt(string(piece), 0)
		}
	}
	return result, nil
}

// match returns the offset of the first match, or -1.
func (g *Grep) match(line []byte) int {
	if len(g.needle) > 0 && g.lacksNeedle(line) {
		return -1
	}
	if at := g.pattern.FindIndex(line); at != nil {
		return at[0]
	}
	return -1
}

// excerpt returns a short line whole, and of a long one the part around an offset.
func excerpt(line string, at int) string {
	if len(line) <= maxMatchText {
		return line
	}
	before := text.Tail(line[:at], maxMatchText/4)
	rest := text.Head(line[at:], maxMatchText-len(before))
	if at+len(rest) < len(line) {
		rest += "…"
	}
	if len(before) < at {
		before = "…" + before
	}
	return before + rest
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
