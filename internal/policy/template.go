package policy

import (
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// A template is a literal line that others are compared with, word for word: a script, a grant, or an
// allow pattern without *. Spacing, comments and needless quotes make no difference.
type template struct {
	*analysis
	items []item // nil if it does not parse
}

func newTemplate(text string) template {
	a, err := analyse(text, nil, "")
	if err != nil {
		return template{analysis: a}
	}
	return template{a, a.items()}
}

// A similarity says how closely a command matches one of a template.
type similarity int

const (
	different similarity = iota
	wrapped              // inside a wrapper that only deny and ask rules look through
	decorated            // with a harmless wrapper or assignment, or a further redirection
	identical
)

// compare returns how closely an item matches the template's item want. Inherited assignments are ignored.
func compare(want, it item, l *layer) similarity {
	hasRedirects := all(want.redirects, func(r redirect) bool {
		return slices.ContainsFunc(it.redirects, func(other redirect) bool { return other.key == r.key })
	})
	same := want.negated == it.negated &&
		slices.EqualFunc(want.redirects, it.redirects, func(a, b redirect) bool { return a.key == b.key })
	switch {
	case !hasRedirects || (want.command == nil) != (it.command == nil):
		return different
	case want.command == nil && !sameCompound(want.stmt.Cmd, it.stmt.Cmd):
		return different
	case want.command == nil && same:
		return identical
	case want.command == nil:
		return wrapped
	}
	best, wanted := different, want.command.forms[0]
	for i, f := range it.command.forms {
		own := f.assigns[it.command.inherited:]
		has := func(list []word) func(word) bool {
			return func(w word) bool { return slices.ContainsFunc(list, func(o word) bool { return o.key() == w.key() }) }
		}
		switch {
		case !sameWords(wanted.words, f.words) || !all(wanted.assigns, has(f.assigns)):
		case i == 0 && same && sameWords(wanted.assigns, own):
			return identical
		case f.harmless && want.negated == it.negated && all(own, func(w word) bool { return has(wanted.assigns)(w) || l.harmlessAssign(w) }):
			best = decorated
		default:
			best = max(best, wrapped)
		}
	}
	return best
}

func sameWords(a, b []word) bool {
	return slices.EqualFunc(a, b, func(x, y word) bool { return x.text == y.text && x.key() == y.key() })
}

func sameCompound(a, b syntax.Command) bool {
	if a == nil || b == nil {
		return a == b
	}
	printed := func(cmd syntax.Command) string {
		var out strings.Builder
		if syntax.NewPrinter(syntax.SingleLine(true)).Print(&out, cmd) != nil {
			return ""
		}
		return out.String()
	}
	text := printed(a)
	return text != "" && text == printed(b)
}

// at compares the template with the items that start at i, and returns the lowest similarity among them.
func (t template) at(items []item, i int, l *layer) similarity {
	if len(t.items) == 0 || i+len(t.items) > len(items) {
		return different
	}
	least := identical
	for k, want := range t.items {
		if k < len(t.items)-1 && want.next != items[i+k].next {
			return different
		}
		if least = min(least, compare(want, items[i+k], l)); least == different {
			break
		}
	}
	return least
}

func (t template) equals(items []item, l *layer) bool {
	return len(items) == len(t.items) && t.at(items, 0, l) == identical
}

// equalsLine is equals for a whole line, which need not parse.
func (t template) equalsLine(a *analysis, l *layer) bool {
	return t.equals(a.items(), l) || strings.TrimSpace(string(t.source)) == strings.TrimSpace(string(a.source))
}

// standsAlone reports whether the run at i runs as the template would. In `a || b && c`, the c can run
// without the b.
func (t template) standsAlone(items []item, i int) bool {
	inner := t.items[:len(t.items)-1]
	switch {
	case len(items) == len(t.items) || all(inner, func(it item) bool { return it.next == "|" }):
		return true
	case !all(inner, func(it item) bool { return it.next == "|" || it.next == "&&" }):
		return false
	}
	return (i == 0 || (items[i-1].next != "|" && items[i-1].next != "||")) && items[i+len(inner)].next != "|"
}
