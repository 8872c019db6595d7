package policy

import (
	"maps"
	"slices"
	"strings"
)

// maxShownValue is the longest value of an extra variable that is shown in the text of each part.
const maxShownValue = 200

// Command judges a shell line that will run with the extra variables env. Run the verdict's Command,
// not line. The only error is [errs.LimitExceeded].
func (p *Policy) Command(line string, env map[string]string) (Verdict, error) {
	return p.CommandWithInput(line, env, "")
}

// CommandWithInput is [Policy.Command] for a line whose standard input is known. A shell that would
// read it is judged by that text.
func (p *Policy) CommandWithInput(line string, env map[string]string, stdin string) (Verdict, error) {
	typed, err := analyse(line, envWords(env), stdin)
	if err != nil {
		return Verdict{}, err
	}
	expanded, trusted, err := p.expand(typed)
	run := typed
	if err == nil && expanded != line {
		run, err = analyse(expanded, typed.env, stdin)
	}
	if err != nil {
		return Verdict{}, err
	}
	rulings := make([]ruling, len(run.parts))
	var findings []finding
	for _, l := range p.layers {
		own, found := l.judge(run, l.wholeLineRule(run, typed, trusted))
		if run != typed {
			found = append(found, l.typedFindings(typed, own)...)
		}
		for i, r := range own {
			rulings[i] = rulings[i].stricter(l.withOrigin(r))
		}
		for _, f := range found {
			findings = append(findings, finding{l.withOrigin(f.ruling), f.text})
		}
	}
	return p.withHint(p.verdict(run, rulings, findings)), nil
}

func envWords(env map[string]string) []word {
	var words []word
	for _, name := range slices.Sorted(maps.Keys(env)) {
		w := word{text: name + "=" + env[name], source: quote(name) + "=" + quote(env[name])}
		w.raw = w.text
		if len(env[name]) > maxShownValue {
			w.raw = name + "=…"
		}
		words = append(words, w)
	}
	return words
}

// wholeLineRule returns the allow rule without * that equals the whole line, either as it runs or, if all its
// scripts are trusted, as it was typed.
func (l *layer) wholeLineRule(run, typed *analysis, trusted bool) ruling {
	for _, exact := range l.exact {
		if (exact.equalsLine(run, l) || (trusted && run != typed && exact.equalsLine(typed, l))) && l.allHarmless(run.env) {
			return exact.ruling
		}
	}
	return ruling{}
}

// typedFindings returns the deny and ask rules that match the line only before its scripts are
// expanded, such as `CI=1 deploy` or `build | tee *`.
func (l *layer) typedFindings(typed *analysis, known []ruling) []finding {
	found := l.lineFindings(typed)
	for _, part := range typed.parts {
		if r := l.restriction(part); r.decision != "" && !part.denyOnly {
			found = append(found, finding{r, part.text})
		}
	}
	rules := map[string]bool{}
	for _, r := range known {
		rules[string(r.decision)+r.rule] = true
	}
	return slices.DeleteFunc(found, func(f finding) bool { return rules[string(f.decision)+f.rule] })
}

// verdict lists each distinct ruling once, applies the grants to those that ask, and works out what an answer of
// "always" would grant.
func (p *Policy) verdict(a *analysis, rulings []ruling, findings []finding) Verdict {
	canGrantLine := p.canGrantLine(a)
	lineGranted := canGrantLine && slices.ContainsFunc(p.granted, func(t template) bool { return t.equalsLine(a, p.layers[0]) })
	var parts []Part
	var narrow []string
	needsLine := false
	seen := map[Part]bool{}
	add := func(part Part, grant string) {
		if seen[part] {
			return
		}
		seen[part] = true
		parts = append(parts, part)
		if part.Decision == Ask {
			narrow = append(narrow, grant)
			needsLine = needsLine || grant == ""
		}
	}
	for i, r := range rulings {
		part, grant := a.parts[i], ""
		if r.decision == Ask {
			grant, r = part.grant(), r.withGrant(lineGranted || p.grantsPart(part))
		}
		if r.decision != "" {
			add(r.part(part.kind, part.text), grant)
		}
	}
	for _, f := range findings {
		add(f.withGrant(lineGranted).part(KindCommand, f.text), "")
	}
	v := verdictOf(parts...)
	v.Command = string(a.source)
	switch {
	case !needsLine:
		return v.withAlways(Grants{Commands: union(narrow)})
	case canGrantLine && strings.TrimSpace(v.Command) != "":
		return v.withAlways(Grants{Commands: []string{strings.TrimSpace(v.Command)}})
	}
	return v
}

// canGrantLine reports whether the line's text alone determines what it does. A line with input, or with variables
// that are not harmless, cannot be granted by its text.
func (p *Policy) canGrantLine(a *analysis) bool {
	return !a.hasInput && all(p.layers, func(l *layer) bool { return l.allHarmless(a.env) })
}

// grant returns the command as a line of its own, or "" if its meaning depends on what is around it.
func (p *part) grant() string {
	if len(p.forms) == 0 || p.unknown != "" || p.hasInput {
		return ""
	}
	words := slices.Concat(p.forms[0].assigns, p.forms[0].words)
	if slices.ContainsFunc(words, isComputed) {
		return ""
	}
	return sources(words)
}

func (p *Policy) grantsPart(part *part) bool {
	return len(p.granted) > 0 && part.grant() != "" && slices.ContainsFunc(p.granted, func(t template) bool {
		if len(t.items) != 1 || t.items[0].command == nil || len(t.items[0].redirects) > 0 {
			return false
		}
		want, f := t.items[0].command.forms[0], part.forms[0]
		return sameWords(want.words, f.words) && sameWords(want.assigns, f.assigns)
	})
}
