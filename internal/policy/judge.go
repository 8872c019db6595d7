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
		if c.allowances = append(c.allowances, p); !strings.Contains(text, "*") {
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
	for i := range l.restrictions {
		if rule := &l.restrictions[i]; rule.decision.rank() > r.decision.rank() && slices.ContainsFunc(p.forms, rule.restricts) {
			r = rule.ruling
		}
	}
	return r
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

// unknown returns the ruling on a command of which it cannot be known what it runs, if it is one.
func (l *layer) unknown(p *part) ruling {
	why := p.unknown
	for i := 0; i < len(l.restrictions) && why == ""; i++ {
		if rule := &l.restrictions[i]; slices.ContainsFunc(p.forms, rule.mightRestrict) && !slices.ContainsFunc(p.forms, rule.restricts) {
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

// A judgement is one layer's view of one line.
type judgement struct {
	*layer
	*analysis
	vouched  []ruling // for each part, the allow rule that vouches for it, if any
	findings []finding
}

// judge returns a ruling for each part, which is zero for one that has no say of its own. If vouch is
// set, an allow rule vouches for the whole line.
func (l *layer) judge(a *analysis, vouch ruling) ([]ruling, []finding) {
	j := judgement{layer: l, analysis: a, vouched: slices.Repeat([]ruling{vouch}, len(a.parts))}
	j.findings = l.lineFindings(a)
	for _, seq := range a.lists {
		j.matchTemplates(seq)
	}
	rulings := make([]ruling, len(a.parts))
	var open map[*part]bool // the shells that allow sees through
	substance, harmlessEnv := len(j.findings) > 0, l.allHarmless(a.env)
	for i, p := range a.parts {
		r, opens := j.part(p, j.vouched[i], p.shell == nil || open[p.shell])
		if opens {
			if open == nil {
				open = map[*part]bool{}
			}
			open[p] = true
		}
		if !p.denyOnly || r.decision == Deny {
			rulings[i] = r
			substance = substance || (r.decision != "" && r != neutralRuling() && (p.kind == KindCommand || harmlessEnv))
		}
	}
	if !substance {
		j.judgeIdleLine(rulings, vouch)
	}
	return rulings, j.findings
}

// judgeIdleLine gives the default to a line that has only neutral parts, or none.
func (j *judgement) judgeIdleLine(rulings []ruling, vouch ruling) {
	r := ruling{j.Default, "default", "no rule matches any part of the line, and the default is " + string(j.Default)}
	if vouch.decision != "" {
		r = vouch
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

// part judges one part. Unless allow can see it, only what tightens counts: the command around it is
// matched as written.
func (j *judgement) part(p *part, vouch ruling, visible bool) (r ruling, opens bool) {
	orVouched := func(r ruling) ruling {
		if vouch.decision != "" && r.rule == "default" {
			return vouch
		}
		return r
	}
	switch p.kind {
	case KindFileWrite:
		return orVouched(j.fileWrite()), false
	case KindNetwork:
		return orVouched(j.network()), false
	}
	if r = j.restriction(p).stricter(orVouched(j.unknown(p))); !visible || r.decision.rank() > Allow.rank() || p.unknown != "" {
		return r, false
	}
	if allowed := j.allowance(p); allowed.decision != "" {
		return allowed, false
	}
	switch {
	case vouch.decision != "":
		return vouch, false
	case p.opens != nil && j.allHarmless(p.opens.assigns):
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
	mayVouch := !seq.denyOnly && j.allHarmless(seq.items[0].prefix)
	for _, exact := range j.exact {
		if mayVouch && seq.isLine && exact.equals(seq.items, j.layer) {
			j.vouch(seq.items[0].from, seq.items[len(seq.items)-1].to, exact.ruling)
		}
	}
	for _, s := range j.scripts {
		for i := range seq.items {
			switch like := s.at(seq.items, i, j.layer); {
			case like == unlike:
			case s.ruling.decision == Deny || (s.ruling.decision == Ask && !seq.denyOnly):
				j.findings = append(j.findings, finding{s.ruling, s.text})
			case s.ruling.decision == Allow && like >= decorated && mayVouch && s.standsAlone(seq.items, i):
				j.vouchRun(s, seq.items[i:])
			}
		}
	}
}

func (j *judgement) vouchRun(s scriptRule, items []item) {
	for k, want := range s.items {
		it := items[k]
		if compare(want, it, j.layer) == identical {
			j.vouch(it.from, it.to, s.ruling)
			continue
		}
		// What decorates it may hold parts that are not the script's.
		own := s.parts[want.from:want.to]
		for i := it.from; i < it.to; i++ {
			if p := j.parts[i]; p == it.command || slices.ContainsFunc(own, p.sameAs) {
				j.vouch(i, i+1, s.ruling)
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

func (j *judgement) vouch(from, to int, r ruling) {
	for i := from; i < to; i++ {
		j.vouched[i] = r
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
