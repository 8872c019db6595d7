package policy

import (
	"slices"
	"strings"
)

// A form is one way to read a command: as written, or with what wraps it taken away.
type form struct {
	assigns []word
	words   []word
	text    string // of the words
	// harmless says that only harmless wrappers were taken off. Allow rules are tried on such a form, provided
	// that its assignments are harmless too.
	harmless bool

	git *gitCommand // nil unless the form is a call of git
	// restricted is what deny and ask rules see in place of the form, or nil. It lacks the flags that a message only
	// mentions.
	restricted *form
}

// forRestrictions returns the form as deny and ask rules see it.
func (f form) forRestrictions() form {
	if f.restricted != nil {
		f.words, f.text = f.restricted.words, f.restricted.text
	}
	return f
}

func (f form) with(words []word, harmless bool) form {
	return form{assigns: f.assigns, words: words, harmless: f.harmless && harmless}
}

// withoutXargsWords returns the text that the form has if xargs adds no word.
func (f form) withoutXargsWords() (string, bool) {
	if n := len(f.words); n > 1 && f.words[n-1].fromXargs {
		return strings.TrimSuffix(f.text, " "+computedMark), true
	}
	return "", false
}

func (a *analysis) command(assigns, words []word, sc scope) *part {
	if len(sc.prefix) > 0 {
		assigns = slices.Concat(sc.prefix, assigns)
	}
	p := a.add(&part{kind: KindCommand, inherited: len(sc.prefix), text: raws(words)}, sc)
	if len(assigns) > 0 {
		p.text = strings.TrimSuffix(raws(assigns)+" "+p.text, " ")
	}
	a.spend(len(p.text))
	unwrapper{a, p, sc}.addForms(form{assigns: assigns, words: words, harmless: true})
	return p
}

// An unwrapper finds the forms of one command.
type unwrapper struct {
	*analysis
	part  *part
	scope scope
}

// record adds one form, unless a limit has been exceeded.
func (u unwrapper) record(f form) bool {
	const formCost = 16
	f.text = texts(f.words)
	if !u.spend(len(f.text) + len(f.assigns) + formCost) {
		return false
	}
	f.git, f.restricted = parseGit(f.words), nil
	if f.git != nil && len(f.git.messages) > 0 {
		words := f.git.hideMentions(f.words)
		f.restricted = &form{words: words, text: texts(words)}
	}
	u.part.forms = append(u.part.forms, f)
	return true
}

// addForms records a form, and then the forms of the commands that it runs.
func (u unwrapper) addForms(f form) {
	if !u.record(f) || len(f.words) == 0 {
		return
	}
	name := f.words[0]
	slash := strings.LastIndexByte(name.text, '/') + 1
	switch {
	case name.computed && !name.isPath():
		u.part.unknown = "the command's name is computed at run time"
	case slash > 0 && slash < len(name.text):
		folder := name.text[:slash]
		u.addForms(f.with(slices.Concat([]word{fixedWord(name.text[slash:])}, f.words[1:]), folder == "/bin/" || folder == "/usr/bin/"))
	default:
		u.unwrap(name.text, f)
	}
}

// inner records the command that a wrapper runs, if it has one.
func (u unwrapper) inner(f form) {
	if len(f.words) > 0 {
		u.nested(func() { u.addForms(f) })
	}
}
