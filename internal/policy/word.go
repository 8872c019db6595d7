package policy

import (
	"cmp"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// These two bytes mark what is not plain text. No line that parses holds them, so no pattern can match them
// literally.
const (
	computedMark = "\x00" // stands for text that is known only at run time
	operatorMark = "\r"   // precedes an operator, to tell it from the same characters in quotes
)

// A word is one shell word with its quotes removed.
type word struct {
	text   string // what patterns see: the computed stretch, if any, is one computedMark
	raw    string // the same with expansions as written
	source string // with its quotes

	computed       bool
	splits         bool // it may become any number of words
	hasPlaceholder bool // fixed text into which xargs or find puts a name
	fromXargs      bool // it stands for the words that xargs appends, perhaps none
	pipe           bool // a process substitution
	isMessage      bool // git takes it as a message, so it is never a flag
}

func fixedWord(s string) word { return word{text: s, raw: s, source: quote(s)} }

func (w word) is(s string) bool { return !w.computed && w.text == s }

// isPath reports whether the word is one path whose last element is fixed.
func (w word) isPath() bool {
	return !w.splits && strings.LastIndexByte(w.text, '/') > strings.Index(w.text, computedMark)
}

// key is equal for two words only if the shell makes the same of them.
func (w word) key() string {
	if w.computed || strings.HasPrefix(w.source, "~") {
		return operatorMark + w.source
	}
	return w.text
}

// variable returns the name that the word assigns to, if it has the shape NAME=value.
func (w word) variable() (string, bool) {
	name, _, ok := strings.Cut(w.text, "=")
	return name, ok && name != "" && !strings.Contains(name, computedMark)
}

func join(words []word, field func(word) string) string {
	if len(words) == 1 {
		return field(words[0])
	}
	var out strings.Builder
	for i, w := range words {
		if i > 0 {
			out.WriteByte(' ')
		}
		out.WriteString(field(w))
	}
	return out.String()
}

func texts(words []word) string   { return join(words, func(w word) string { return w.text }) }
func raws(words []word) string    { return join(words, func(w word) string { return w.raw }) }
func sources(words []word) string { return join(words, func(w word) string { return w.source }) }

func isComputed(w word) bool { return w.computed }

// A quoting says how the shell reads the literal text of a word.
type quoting int

const (
	unquoted     quoting = iota
	assigned             // unquoted, but neither split nor globbed
	doubleQuoted         // a backslash escapes only $ ` " and itself
	heredoc              // the same, except that it does not escape "
)

// A wordBuilder unquotes a word and finds the stretch of it that is computed.
type wordBuilder struct {
	source   source
	raw      []byte
	from, to int // the computed stretch of raw; to is 0 if there is none
	splits   bool
	bracket  int // 1 + the offset of an unquoted [
	braces   []brace
}

type brace struct {
	at      int
	expands bool
}

func (s source) word(w *syntax.Word, q quoting) word {
	if lit, ok := w.Parts[0].(*syntax.Lit); ok && len(w.Parts) == 1 && !strings.ContainsAny(lit.Value, `\*?[{`) {
		return word{text: lit.Value, raw: lit.Value, source: lit.Value}
	}
	b := wordBuilder{source: s}
	b.parts(w.Parts, q)
	out := word{raw: string(b.raw), source: s.of(w), computed: b.to > 0, splits: b.splits}
	out.text = out.raw
	if out.computed {
		out.text = out.raw[:b.from] + computedMark + out.raw[b.to:]
	}
	_, out.pipe = w.Parts[0].(*syntax.ProcSubst)
	out.pipe = out.pipe && len(w.Parts) == 1
	return out
}

// words unquotes a command's arguments.
func (s source) words(args []*syntax.Word) []word {
	words := make([]word, 0, len(args))
	for _, arg := range args {
		if text, ok := s.plainString(arg.Parts[0]); ok && len(arg.Parts) == 1 && !strings.ContainsAny(text, "*?[") {
			for field := range strings.FieldsSeq(text) {
				words = append(words, fixedWord(field))
			}
			continue
		}
		words = append(words, s.word(arg, unquoted))
	}
	return words
}

// assignment returns NAME=value as one word, or the bare argument of a declaration.
func (s source) assignment(a *syntax.Assign) word {
	switch {
	case a.Name == nil:
		return s.word(a.Value, unquoted)
	case a.Naked && a.Index == nil:
		return fixedWord(a.Name.Value)
	case a.Index != nil || a.Array != nil:
		return word{text: a.Name.Value + "=" + computedMark, raw: s.of(a), source: s.of(a), computed: true}
	}
	var value word
	if a.Value != nil && len(a.Value.Parts) > 0 {
		value = s.word(a.Value, assigned)
	}
	name := a.Name.Value + "="
	if a.Append {
		name = a.Name.Value + "+="
	}
	return word{text: name + value.text, raw: name + value.raw, source: name + value.source, computed: value.computed}
}

func (b *wordBuilder) parts(parts []syntax.WordPart, q quoting) {
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			b.literal(part.Value, q)
		case *syntax.SglQuoted:
			if part.Dollar {
				b.raw = append(b.raw, decodeANSI(part.Value)...)
			} else {
				b.raw = append(b.raw, part.Value...)
			}
		case *syntax.DblQuoted:
			b.parts(part.Parts, doubleQuoted)
		default:
			b.expansion(part, q)
		}
	}
}

func (b *wordBuilder) expansion(part syntax.WordPart, q quoting) {
	if text, ok := b.source.plainString(part); ok && q != unquoted {
		b.raw = append(b.raw, text...)
		return
	}
	start, text := len(b.raw), cmp.Or(b.source.of(part), "…")
	b.raw = append(b.raw, text...)
	_, isParam := part.(*syntax.ParamExp)
	b.compute(start, q == unquoted || (isParam && strings.Contains(text, "@")))
}

// compute marks everything from start to the present end as computed.
func (b *wordBuilder) compute(start int, splits bool) {
	if b.to == 0 || start < b.from {
		b.from = start
	}
	b.to, b.splits = len(b.raw), b.splits || splits
}

func (b *wordBuilder) literal(s string, q quoting) {
	for i := 0; i < len(s); i++ {
		if s[i] == '\\' && i+1 < len(s) && escapes(s[i+1], q) {
			i++
			if s[i] != '\n' {
				b.raw = append(b.raw, s[i])
			}
			continue
		}
		b.raw = append(b.raw, s[i])
		if q == unquoted {
			b.special(s[i], i > 0 && s[i-1] == '.')
		}
	}
}

func escapes(c byte, q quoting) bool {
	return q <= assigned || c == '$' || c == '`' || c == '\\' || c == '\n' || (c == '"' && q == doubleQuoted)
}

// special notes the globs and brace expansions that the unquoted byte just added takes part in.
func (b *wordBuilder) special(c byte, afterDot bool) {
	at, open := len(b.raw)-1, len(b.braces)-1
	switch {
	case c == '*' || c == '?':
		b.compute(at, true)
	case c == '[' && b.bracket == 0:
		b.bracket = at + 1
	case c == ']' && b.bracket > 0:
		b.compute(b.bracket-1, true)
	case c == '{':
		b.braces = append(b.braces, brace{at: at})
	case open >= 0 && (c == ',' || (c == '.' && afterDot)):
		b.braces[open].expands = true
	case open >= 0 && c == '}':
		if b.braces[open].expands {
			b.compute(b.braces[open].at, true)
		}
		b.braces = b.braces[:open]
	}
}
