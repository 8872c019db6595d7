package policy

import (
	"slices"
	"strings"
)

// commandRules are a layer's compiled commands.
type commandRules struct {
	restrictions []pattern // deny and ask
	allowances   []pattern
	exact        []exactRule // the allow patterns without *
	scripts      []scriptRule
}

type exactRule struct {
	template
	ruling ruling
}

func compileCommands(lists Lists) commandRules {
	var c commandRules
	for decision, text := range lists.all {
		p := compilePattern(matched(decision, text), text)
		if decision != Allow {
			c.restrictions = append(c.restrictions, p)
			continue
		}
		c.allowances = append(c.allowances, p)
		if !strings.Contains(text, "*") {
			c.exact = append(c.exact, exactRule{newTemplate(text), p.ruling})
		}
	}
	return c
}

// A finding is a deny or ask rule that matched more than one part: a pipeline, a line or a script.
type finding struct {
	ruling
	text string
}

// restriction returns the strictest deny or ask rule that matches a command, if any does.
func (l *layer) restriction(p *part) ruling {
	var r ruling
	forms := l.formsOf(p)
	for i := range l.restrictions {
		if rule := &l.restrictions[i]; rule.decision.rank() > r.decision.rank() && slices.ContainsFunc(forms, rule.restricts) {
			r = rule.ruling
		}
	}
	return r
}

// formsOf returns the forms of a command that deny and ask rules are tried on. A push with --force-with-lease counts
// as one with --force, unless a rule that names the former matches it: its author tells the two apart.
func (l *layer) formsOf(p *part) []form {
	hasLease := func(f form) bool { return f.git.has(forceWithLease) }
	if !slices.ContainsFunc(p.forms, hasLease) {
		return p.forms
	}
	named := slices.ContainsFunc(slices.Concat(l.restrictions, l.allowances), func(rule pattern) bool {
		return strings.Contains(rule.rule, forceWithLease) && slices.ContainsFunc(p.forms, func(f form) bool {
			return rule.allows(f, l) || (rule.decision != Allow && rule.restricts(f))
		})
	})
	forms := slices.Clone(p.forms)
	for i, f := range forms {
		if named && hasLease(f) {
			forms[i].git = f.git.withLeaseApart()
		}
	}
	return forms
}

// allowance returns the first allow rule that matches a command, if any does.
func (l *layer) allowance(p *part) ruling {
	for i := range l.allowances {
		for _, f := range p.forms {
			if l.allowances[i].allows(f, l) {
				return l.allowances[i].ruling
			}
		}
	}
	return ruling{}
}

// unknown returns the ruling on a command whose program or arguments are not known until it runs. For any other
// command it returns the zero ruling.
func (l *layer) unknown(p *part) ruling {
	why, forms := p.unknown, l.formsOf(p)
	for i := 0; i < len(l.restrictions) && why == ""; i++ {
		if rule := &l.restrictions[i]; slices.ContainsFunc(forms, rule.mightRestrict) && !slices.ContainsFunc(forms, rule.restricts) {
			why = "a word that is computed at run time might match the " + string(rule.decision) + ` rule "` + rule.rule + `"`
		}
	}
	switch {
	case why == "":
		return ruling{}
	case l.Default == Allow && len(l.restrictions) > 0:
		return ruling{Ask, "default", why + ", so the deny and ask rules cannot be checked"}
	}
	return ruling{l.Default, "default", why + ", and the default is " + string(l.Default)}
}

// A judgement applies one layer's rules to one line.
type judgement struct {
	*layer
	*analysis
	coveredBy []ruling // for each part, the allow rule for a whole line or script that holds it, if any
	findings  []finding
}

// judge returns a ruling for each part. The ruling is zero if the shell command around the part decides for it.
// covering is the allow rule that equals the whole line, if there is one.
func (l *layer) judge(a *analysis, covering ruling) ([]ruling, []finding) {
	j := judgement{layer: l, analysis: a, coveredBy: slices.Repeat([]ruling{covering}, len(a.parts))}
	j.findings = l.lineFindings(a)
	for _, seq := range a.lists {
		j.matchTemplates(seq)
	}
	rulings := make([]ruling, len(a.parts))
	var open map[*part]bool // the shells on whose text allow rules are tried
	decided, harmlessEnv := len(j.findings) > 0, l.allHarmless(a.env)
	for i, p := range a.parts {
		r, opens := j.part(p, j.coveredBy[i], p.shell == nil || open[p.shell])
		if opens {
			if open == nil {
				open = map[*part]bool{}
			}
			open[p] = true
		}
		if !p.denyOnly || r.decision == Deny {
			rulings[i] = r
			decided = decided || (r.decision != "" && r != neutralRuling() && (p.kind == KindCommand || harmlessEnv))
		}
	}
	if !decided {
		j.judgeNeutralLine(rulings, covering)
	}
	return rulings, j.findings
}

// judgeNeutralLine gives the default to a line that has only neutral parts, or none.
func (j *judgement) judgeNeutralLine(rulings []ruling, covering ruling) {
	r := ruling{j.Default, "default", "no rule matches any part of the line, and the default is " + string(j.Default)}
	if covering.decision != "" {
		r = covering
	}
	if !slices.Contains(rulings, neutralRuling()) {
		j.findings = append(j.findings, finding{r, strings.TrimSpace(string(j.source))})
	}
	for i := range rulings {
		if rulings[i] == neutralRuling() {
			rulings[i] = r
		}
	}
}

func neutralRuling() ruling { return ruling{Allow, "neutral", "only steers the shell"} }

// part judges one part. If the part is not visible to allow rules, only deny and ask rules count, and the shell
// command around it is matched as written. opens reports that the part is a shell whose text is visible.
func (j *judgement) part(p *part, covering ruling, visible bool) (r ruling, opens bool) {
	orCovered := func(r ruling) ruling {
		if covering.decision != "" && r.rule == "default" {
			return covering
		}
		return r
	}
	switch p.kind {
	case KindFileWrite:
		return orCovered(j.fileWrite()), false
	case KindNetwork:
		return orCovered(j.network()), false
	}
	r = j.restriction(p).stricter(orCovered(j.unknown(p)))
	if !visible || r.decision.rank() > Allow.rank() || p.unknown != "" {
		return r, false
	}
	if allowed := j.allowance(p); allowed.decision != "" {
		return allowed, false
	}
	switch {
	case covering.decision != "":
		return covering, false
	case p.shellForm != nil && j.allHarmless(p.shellForm.assigns):
		return r, true
	case j.neutral(p):
		return neutralRuling(), false
	}
	return j.fallback(), false
}

// matchTemplates finds the scripts and the exact allow patterns in a sequence.
func (j *judgement) matchTemplates(seq *sequence) {
	if len(seq.items) == 0 {
		return
	}
	mayCover := !seq.denyOnly && j.allHarmless(seq.items[0].prefix)
	for _, exact := range j.exact {
		if mayCover && seq.isLine && exact.equals(seq.items, j.layer) {
			j.cover(seq.items[0].from, seq.items[len(seq.items)-1].to, exact.ruling)
		}
	}
	for _, s := range j.scripts {
		for i := range seq.items {
			switch like := s.at(seq.items, i, j.layer); {
			case like == different:
			case s.ruling.decision == Deny || (s.ruling.decision == Ask && !seq.denyOnly):
				j.findings = append(j.findings, finding{s.ruling, s.text})
			case s.ruling.decision == Allow && like >= decorated && mayCover && s.standsAlone(seq.items, i):
				j.coverScript(s, seq.items[i:])
			}
		}
	}
}

// coverScript lets the rule that allows a script allow the parts of items that make up that script.
func (j *judgement) coverScript(s scriptRule, items []item) {
	for k, want := range s.items {
		it := items[k]
		if compare(want, it, j.layer) == identical {
			j.cover(it.from, it.to, s.ruling)
			continue
		}
		// The added assignments and redirections may hold parts that are not the script's, and those are not
		// covered.
		own := s.parts[want.from:want.to]
		for i := it.from; i < it.to; i++ {
			if p := j.parts[i]; p == it.command || slices.ContainsFunc(own, p.sameAs) {
				j.cover(i, i+1, s.ruling)
			}
		}
	}
}

func (p *part) sameAs(other *part) bool {
	if p.kind != other.kind || p.text != other.text {
		return false
	}
	return len(p.forms) == 0 || len(other.forms) == 0 || sameWords(p.forms[0].words, other.forms[0].words)
}

func (j *judgement) cover(from, to int, r ruling) {
	for i := from; i < to; i++ {
		j.coveredBy[i] = r
	}
}

// lineFindings tries the deny and ask patterns that have an operator.
func (l *layer) lineFindings(a *analysis) []finding {
	var found []finding
	for i := range l.restrictions {
		if p := &l.restrictions[i]; p.shape == textShape && p.whole.matches(collapse(string(a.source))) {
			found = append(found, finding{p.ruling, string(a.source)})
		}
	}
	for _, seq := range a.lists {
		found = append(found, l.operatorFindings(a, seq)...)
	}
	return found
}

func (l *layer) operatorFindings(a *analysis, seq *sequence) []finding {
	var found []finding
	for i := range l.restrictions {
		p := &l.restrictions[i]
		if p.shape != operatorShape || len(seq.items) == 0 || (seq.denyOnly && p.decision != Deny) {
			continue
		}
		if items := p.findIn(a, seq); items != nil {
			from, to := items[0].stmt.Pos().Offset(), items[len(items)-1].stmt.End().Offset()
			to = min(to, uint(len(seq.source)))
			found = append(found, finding{p.ruling, strings.TrimRight(string(seq.source[min(from, to):to]), "; ")})
		}
	}
	return found
}

// findIn returns the first pipeline of a sequence that the pattern matches, or all its items, or nil.
func (p *pattern) findIn(a *analysis, seq *sequence) []item {
	start := 0
	for i, it := range seq.items {
		if it.next == "|" {
			continue
		}
		if pipeline := seq.items[start : i+1]; p.matchesRun(a, seq, pipeline, false) {
			return pipeline
		}
		start = i + 1
	}
	if len(seq.items) > 1 && p.matchesRun(a, seq, seq.items, true) {
		return seq.items
	}
	return nil
}
