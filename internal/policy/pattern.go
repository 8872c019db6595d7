package policy

import (
	"slices"
	"strings"
)

// A pattern is a compiled entry of commands.
type pattern struct {
	ruling
	shape shape
	whole glob

	// These are for a simple pattern.
	assigns []glob
	words   glob
	flags   flagMatcher // or nil
	// commands are those in a pattern with an operator whose flags have other spellings.
	commands []pattern
	// hasSyntax says that the pattern holds an expansion or a compound command. Deny and ask rules then also
	// compare it with the line as it is written.
	hasSyntax bool
}

// A shape says what a pattern is tried on.
type shape int

const (
	simpleShape   shape = iota // each command
	operatorShape              // each line and pipeline
	textShape                  // the line's text: it has an operator but is no shell line itself
)

func compilePattern(r ruling, text string) pattern {
	p := pattern{ruling: r}
	a, err := analyse(text, nil, "")
	items := a.items()
	switch {
	case err != nil || len(items) == 0 || hasComment(text, items):
		p.whole = newGlob(collapse(text))
		if strings.ContainsAny(text, "|&;<>`") || strings.Contains(text, "$(") {
			p.shape = textShape
		}
		p.words = p.whole
	case len(items) == 1 && items[0].command != nil && len(items[0].redirects) == 0 && items[0].next == ";" && !items[0].negated:
		f := items[0].command.forms[0]
		for _, assign := range f.assigns {
			p.assigns = append(p.assigns, newGlob(assign.raw))
		}
		p.whole, p.words, p.flags = newGlob(items[0].command.text), newGlob(raws(f.words)), compileFlags(f.words)
		p.hasSyntax = strings.ContainsAny(string(p.whole), "$`({?[")
	default:
		p.shape, p.whole = operatorShape, newGlob(operatorText(a.source, items))
		p.hasSyntax = slices.ContainsFunc(items, func(it item) bool { return it.command == nil }) || strings.ContainsAny(text, "$`({?[")
		for _, it := range items {
			if it.command == nil {
				continue
			}
			words := it.command.forms[0].words
			if flags := compileFlags(words); flags != nil {
				p.commands = append(p.commands, pattern{words: newGlob(raws(words)), flags: flags})
			}
		}
	}
	return p
}

// hasComment reports whether the parser dropped the end of a pattern such as `echo #*`.
func hasComment(text string, items []item) bool {
	end := min(int(items[len(items)-1].stmt.End().Offset()), len(text))
	return strings.HasPrefix(strings.TrimSpace(text[end:]), "#")
}

// items returns the line's own commands, or nil if it does not parse.
func (a *analysis) items() []item {
	if len(a.lists) == 0 || a.lists[0].denyOnly {
		return nil
	}
	return a.lists[0].items
}

func operatorText(s source, items []item) string {
	var out strings.Builder
	for i, it := range items {
		if i > 0 {
			out.WriteByte(' ')
		}
		out.WriteString(it.written(s))
		for _, r := range it.redirects {
			out.WriteString(strings.TrimSuffix(r.text, r.target.text) + r.target.raw)
		}
		if i < len(items)-1 || it.next == "&" {
			out.WriteString(" " + operatorMark + it.next)
		}
	}
	return out.String()
}

func (it item) written(s source) string {
	switch {
	case it.command != nil:
		return it.command.text
	case it.stmt.Cmd == nil:
		return ""
	}
	return collapse(s.of(it.stmt.Cmd))
}

// matchesWritten tries the pattern on a form's assignments and words as one text. It does so only if the pattern
// has an assignment or starts with *, since `go*` must not match `gopath=x rm`.
func (p *pattern) matchesWritten(f form) bool {
	if len(f.assigns) == 0 || (len(p.assigns) == 0 && !strings.HasPrefix(string(p.whole), "*")) {
		return false
	}
	return p.whole.matches(strings.TrimSuffix(texts(f.assigns)+" "+f.text, " "))
}

// hasAssignments reports whether the form has each assignment that the pattern names.
func (p *pattern) hasAssignments(f form) bool {
	return all(p.assigns, func(g glob) bool {
		return slices.ContainsFunc(f.assigns, func(w word) bool { return wildcard(string(g), w.text) })
	})
}

// allows tries an allow pattern on a form.
func (p *pattern) allows(f form, l *layer) bool {
	if !f.harmless || p.shape != simpleShape {
		return false
	}
	accounted := func(w word) bool {
		return l.harmlessAssign(w) || slices.ContainsFunc(p.assigns, func(g glob) bool { return wildcard(string(g), w.text) })
	}
	return (p.words.matches(f.text) && p.hasAssignments(f) && all(f.assigns, accounted)) || p.matchesWritten(f)
}

// restricts tries a deny or ask pattern on a form.
func (p *pattern) restricts(f form) bool {
	if p.shape != simpleShape {
		return false
	}
	f = f.forRestrictions()
	if p.matchesWritten(f) || (p.hasSyntax && p.whole.matches(raws(slices.Concat(f.assigns, f.words)))) {
		return true
	}
	if !p.hasAssignments(f) {
		return false
	}
	if bare, ok := f.withoutXargsWords(); p.words.matches(f.text) || (ok && p.words.matches(bare)) {
		return true
	}
	anyCommand := p.words == "" && strings.HasSuffix(string(p.whole), "*") // as in LD_PRELOAD=*
	return anyCommand || (p.hasSyntax && p.words.matches(raws(f.words))) || (p.flags != nil && p.flags.matches(f))
}

// mightRestrict reports whether a deny or ask pattern could match a form, for some value of its computed words.
func (p *pattern) mightRestrict(f form) bool {
	if p.shape != simpleShape {
		return false
	}
	f = f.forRestrictions()
	possible := all(p.assigns, func(g glob) bool {
		return slices.ContainsFunc(f.assigns, func(w word) bool {
			return wildcard(string(g), w.text) || (w.computed && strings.HasPrefix(string(g), assignedName(w)+"="))
		})
	})
	if !possible || (len(p.assigns) > 0 && (p.words == "" || p.words.matches(f.text)) && !p.hasAssignments(f)) {
		return possible
	}
	return slices.ContainsFunc(f.words, isComputed) && (p.words.mightMatch(f.words) || (p.flags != nil && p.flags.mightMatch(f)))
}

// matchesRun tries a pattern with an operator on items. If anchored is set, the pattern must match all of them.
// Otherwise any consecutive items will do.
func (p *pattern) matchesRun(a *analysis, seq *sequence, items []item, anchored bool) bool {
	if len(items) == 1 && len(items[0].redirects) == 0 && items[0].next != "&" && !p.hasSyntax {
		return false // there is no operator to match
	}
	g := p.whole
	at := g.start()
	for i, it := range items {
		if !anchored {
			at = at.or(g.start())
		}
		at = p.feedItem(at, a, seq, it)
		after := g.feed(at, " "+operatorMark+it.next)
		if (!anchored || i == len(items)-1) && (g.accepts(at) || (it.next == "&" && g.accepts(after))) {
			return true
		}
		at = g.feed(after, " ")
		if anchored && len(at) == 0 {
			break
		}
	}
	return false
}

// feedItem advances by any reading of an item: any form of any command in it, with or without each
// assignment and redirection.
func (p *pattern) feedItem(from states, a *analysis, seq *sequence, it item) states {
	g := p.whole
	var to states
	if len(from) == 0 {
		return nil
	}
	if p.hasSyntax || it.command == nil && it.from == it.to {
		to = g.feed(from, it.written(seq.source))
	}
	for _, inner := range a.parts[it.from:it.to] {
		if len(inner.forms) == 0 {
			to = to.or(g.feed(from, computedMark))
		}
		for _, f := range inner.forms {
			at := from
			for _, assign := range f.assigns {
				at = at.or(g.feed(at, assign.text+" "))
			}
			to = to.or(g.feed(at, f.forRestrictions().text))
			// A command that is one of the pattern's in another spelling also reads as the pattern spells it.
			for _, own := range p.commands {
				if own.flags.matches(f) {
					to = to.or(g.feed(at, string(own.words)))
				}
			}
		}
	}
	for _, r := range it.redirects {
		to = to.or(g.feed(to, r.text))
		if p.hasSyntax {
			to = to.or(g.feed(to, strings.TrimSuffix(r.text, r.target.text)+r.target.raw))
		}
	}
	return to
}
