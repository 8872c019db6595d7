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
		check := func(section string, lists Lists, problem func(Decision, string) string) {
			for decision, pattern := range lists.all {
				if why := problem(decision, pattern); why != "" {
					key := section + "." + string(decision)
					warnings = append(warnings, Warning{key, pattern, fmt.Sprintf("the rule %q in %s %s", pattern, key, why), l.untrusted})
				}
			}
		}
		check("commands", l.Commands, func(d Decision, text string) string { return l.commandWarning(d, text, p.scripts[text] != nil) })
		check("hosts", l.Hosts, l.hostWarning)
		check("host_tools", l.HostTools, l.hostToolWarning)
	}
	return warnings
}

func shadowed(by Decision, pattern string) string {
	return fmt.Sprintf("can never decide: the %s rule %q matches all that it does", by, pattern)
}

// widestText turns a pattern into a text that another pattern matches only if it matches everything that this one
// does.
func widestText(pattern string) string { return strings.ReplaceAll(pattern, "*", computedMark) }

func (l *layer) commandWarning(decision Decision, text string, isScript bool) string {
	p := compilePattern(ruling{}, text)
	switch {
	case strings.TrimSpace(text) == "":
		return "can never decide: it is empty"
	case decision == Allow && p.shape != simpleShape && strings.Contains(text, "*"):
		return "can never decide: an allow rule with * matches one command, without operators or redirections; allow each command by itself"
	}
	if r := l.shadowingRule(p, text); r.decision.rank() > decision.rank() {
		return shadowed(r.decision, r.rule)
	}
	if why := wrongNotation(text); why != "" {
		return why
	}
	// An ask rule that misses a command matters only if something else then allows that command.
	bare := decision == Deny || (decision == Ask && (l.Default == Allow || len(l.Commands.Allow) > 0))
	if bare && !isScript && usuallyHasArguments(text) && l.shadowingRule(compilePattern(ruling{}, text+" *"), text+" *").decision.rank() < decision.rank() {
		return fmt.Sprintf("matches only the bare command; to match it with arguments too, write %q", text+" *")
	}
	return ""
}

// usuallyHasArguments reports whether a rule is a program, one with its subcommand, or ends in an option.
func usuallyHasArguments(text string) bool {
	words := strings.Fields(text)
	last := words[len(words)-1]
	return onlyOf(text, alphanumeric+"_-./ ") &&
		(len(words) == 1 || (last[0] == '-' && len(last) > 1) || (len(words) == 2 && hasSubcommands(words[0]) && onlyOf(last, alphanumeric+"-")))
}

func hasSubcommands(program string) bool {
	return slices.Contains(strings.Fields("git gh npm pnpm yarn pip uv cargo go docker kubectl helm terraform aws gcloud apt apt-get brew"), program)
}

// wrongNotation says which other notation for "any arguments" a rule seems to use, or returns "".
func wrongNotation(text string) string {
	for _, end := range []string{":*", " .*", " ...", " <args>"} {
		start, ok := strings.CutSuffix(text, end)
		// `npm run test:*` and `rm -rf .*` mean what they say.
		if ok && strings.TrimSpace(start) != "" && usuallyHasArguments(start) && (end != " .*" || !strings.HasPrefix(start, "rm")) {
			return fmt.Sprintf("matches the %q as it stands; for any arguments, write %q", strings.Trim(end, " *"), start+" *")
		}
	}
	if strings.Contains(text, "*, ") {
		return "is one rule, with its comma; write several as a list"
	}
	if first, _, _ := strings.Cut(text, " "); len(first) > 2 && strings.ContainsAny(first[:1], "{[") {
		return "matches its brackets as they stand, since only * is special; write one rule for each command"
	}
	if _, err := source(text).parse(); err != nil && strings.Contains(err.Error(), "closing quote") && !strings.HasPrefix(text, "*") {
		return "has a quote that is not closed, and matches it as it stands; remove it"
	}
	return ""
}

// shadowingRule returns the strictest deny or ask rule that matches everything that a pattern matches.
func (l *layer) shadowingRule(p pattern, text string) ruling {
	var r ruling
	for _, other := range l.restrictions {
		bare, open := strings.CutSuffix(string(p.whole), " *")
		if other.whole.matches(widestText(string(p.whole))) && (!open || other.whole.matches(widestText(bare))) {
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

func (l *layer) hostWarning(decision Decision, pattern string) string {
	r, _ := compileHost(decision, pattern) // New has checked it
	switch {
	case strings.HasPrefix(r.name, "."):
		return fmt.Sprintf("can never decide: no name starts with a dot; for the names below it, write %q", "*"+strings.TrimSpace(pattern))
	case onlyOf(r.name, "0123456789"):
		return fmt.Sprintf("can never decide: it has no host; for a port of this machine, write %q", "127.0.0.1:"+r.name)
	case onlyOf(r.name, "0123456789.*") && !onlyOf(r.name, ".*"):
		return "is taken as a name, so it opens no private address and stops no name that leads there; write an address, or a range such as 10.0.0.0/8"
	}
	for _, other := range l.hosts {
		byName := other.name != "" && r.name != "" && wildcard(other.name, widestText(r.name))
		byRange := other.addresses.Contains(r.addresses.Addr()) && other.addresses.Bits() <= r.addresses.Bits()
		if other.decision.rank() > decision.rank() && (other.port == 0 || other.port == r.port) && (byName || byRange) {
			return shadowed(other.decision, other.source)
		}
	}
	return ""
}

func (l *layer) hostToolWarning(decision Decision, pattern string) string {
	for by, other := range l.HostTools.all {
		if by.rank() > decision.rank() && wildcard(other, widestText(pattern)) {
			return shadowed(by, other)
		}
	}
	return ""
}
