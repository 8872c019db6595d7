package policy

import (
	"fmt"
	"slices"
	"strings"
)

// Warnings lists the rules that can never decide, or that surely mean something else.
func (p *Policy) Warnings() []Warning {
	var warnings []Warning
	for _, l := range p.layers {
		check := func(section string, lists Lists, fault func(Decision, string) string) {
			for decision, pattern := range lists.all {
				if why := fault(decision, pattern); why != "" {
					key := section + "." + string(decision)
					warnings = append(warnings, Warning{key, pattern, fmt.Sprintf("the rule %q in %s %s", pattern, key, why), l.untrusted})
				}
			}
		}
		check("commands", l.Commands, func(d Decision, text string) string { return l.commandFault(d, text, p.scripts[text] != nil) })
		check("hosts", l.Hosts, l.hostFault)
		check("host_tools", l.HostTools, l.hostToolFault)
	}
	return warnings
}

func shadowed(by Decision, pattern string) string {
	return fmt.Sprintf("can never decide: the %s rule %q matches all that it does", by, pattern)
}

// anything turns a pattern into a text that only an equally wide pattern matches.
func anything(pattern string) string { return strings.ReplaceAll(pattern, "*", computedMark) }

func (l *layer) commandFault(decision Decision, text string, isScript bool) string {
	p := compilePattern(ruling{}, text)
	switch {
	case strings.TrimSpace(text) == "":
		return "can never decide: it is empty"
	case decision == Allow && p.shape != simpleShape && strings.Contains(text, "*"):
		return "can never decide: an allow rule with * matches one command, without operators or redirections; allow each command by itself"
	}
	if r := l.overruling(p, text); r.decision.rank() > decision.rank() {
		return shadowed(r.decision, r.rule)
	}
	if decision == Deny && !isScript && onlyOf(text, alphanumeric+"_-./") && !slices.Contains(l.Commands.Deny, text+" *") {
		return fmt.Sprintf("matches only the bare command; to deny it with arguments too, write %q", text+" *")
	}
	return ""
}

// overruling returns the strictest deny or ask rule that matches whatever a pattern does.
func (l *layer) overruling(p pattern, text string) ruling {
	var r ruling
	for _, other := range l.restrictions {
		bare, open := strings.CutSuffix(string(p.whole), " *")
		if other.whole.matches(anything(string(p.whole))) && (!open || other.whole.matches(anything(bare))) {
			r = r.stricter(other.ruling)
		}
	}
	if a, err := analyse(text, nil, ""); err == nil && len(a.parts) > 0 && !strings.Contains(text, "*") {
		r = r.stricter(l.restriction(a.parts[0]))
		for _, part := range a.parts {
			if found := l.restriction(part); found.decision == Deny {
				r = r.stricter(found)
			}
		}
	}
	return r
}

func (l *layer) hostFault(decision Decision, pattern string) string {
	r, _ := compileHost(decision, pattern) // New has checked it
	for _, other := range l.hosts {
		byName := other.name != "" && r.name != "" && wildcard(other.name, anything(r.name))
		byRange := other.addresses.Contains(r.addresses.Addr()) && other.addresses.Bits() <= r.addresses.Bits()
		if other.decision.rank() > decision.rank() && (other.port == 0 || other.port == r.port) && (byName || byRange) {
			return shadowed(other.decision, other.source)
		}
	}
	return ""
}

func (l *layer) hostToolFault(decision Decision, pattern string) string {
	for by, other := range l.HostTools.all {
		if by.rank() > decision.rank() && wildcard(other, anything(pattern)) {
			return shadowed(by, other)
		}
	}
	return ""
}
