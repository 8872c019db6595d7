// Package policy decides whether an action is allowed, needs approval or is denied. It does no I/O.
//
// A shell line is parsed, every part of it is judged, and the strictest part decides. Deny and ask
// rules see through every construct that the package recognises; allow rules see only through what is
// harmless. A line that does not parse is never judged by the part that did.
package policy

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// A Policy is compiled rules. It never changes, and is safe for parallel use.
type Policy struct {
	layers  []*layer // the user's rules, then perhaps an untrusted project's
	scripts map[string]*script
	grants  Grants
	granted []template // grants.Commands

	root, start string
}

// A layer is one policy block, which is judged by itself.
type layer struct {
	Rules
	commandRules
	untrusted bool
	hosts     []hostRule // strictest first
}

// New compiles a policy. A bad decision or host pattern is [errs.InvalidArgument].
func New(spec Spec) (*Policy, error) {
	p := &Policy{grants: spec.Grants, scripts: map[string]*script{}, root: spec.Root, start: spec.Start}
	scripts := compileScripts(spec.Scripts, spec.UntrustedScripts)
	for _, s := range scripts {
		p.scripts[s.name] = s
	}
	for _, line := range spec.Grants.Commands {
		p.granted = append(p.granted, newTemplate(line))
	}
	for i, rules := range []*Rules{&spec.Rules, spec.Untrusted} {
		if rules == nil {
			continue
		}
		l, err := newLayer(*rules, i > 0)
		if err != nil {
			return nil, err
		}
		l.linkScripts(scripts)
		p.layers = append(p.layers, l)
	}
	return p, nil
}

func newLayer(rules Rules, untrusted bool) (*layer, error) {
	c := rules.Capabilities
	settings := map[string]Decision{"default": rules.Default, "file_write": c.FileWrite, "network": c.Network, "apply": c.Apply}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if d := settings[key]; d != "" && d.rank() == 0 {
			return nil, errs.InvalidArgument.Errorf("the policy's %s is %q; use allow, ask or deny", key, d)
		}
	}
	rules.Default = rules.Default.or(Ask)
	hosts, err := compileHosts(rules.Hosts)
	return &layer{Rules: rules, commandRules: compileCommands(rules.Commands), untrusted: untrusted, hosts: hosts}, err
}

// FileWrite judges a tool's write to a file in the sandbox.
func (p *Policy) FileWrite(name string) Verdict {
	file := p.fromRoot(p.start, name)
	granted := slices.ContainsFunc(p.grants.FileWrites, func(g string) bool { return p.fromRoot("", g) == file })
	return p.decide(KindFileWrite, name, granted, (*layer).fileWrite).settledBy(Grants{FileWrites: []string{file}})
}

// fromRoot spells a path that begins in a folder of the workspace as one that begins at its root.
func (p *Policy) fromRoot(folder, name string) string {
	for strings.HasPrefix(name, "../") && folder != "" && folder != "." {
		folder, name = path.Dir(folder), name[len("../"):]
	}
	if !path.IsAbs(name) && !strings.HasPrefix(name, "~/") {
		name = cmp.Or(folder, ".") + "/" + name
	}
	// Any other ".." stays, since it may follow a link.
	elements := slices.DeleteFunc(strings.Split(name, "/"), func(e string) bool { return e == "" || e == "." })
	if path.IsAbs(name) {
		return strings.TrimPrefix("/"+strings.Join(elements, "/"), cmp.Or(p.root, "/")+"/")
	}
	return strings.Join(elements, "/")
}

// Apply judges writing a sandbox's changes to the project. Add [Verdict.MustAsk] for files that
// steer programs on the host.
func (p *Policy) Apply() Verdict {
	return p.decide(KindApply, "apply", p.grants.Apply, func(l *layer) ruling {
		return capability("apply", l.Capabilities.Apply, l.atLeastAsk("apply"))
	}).settledBy(Grants{Apply: true})
}

// HostTool judges a sandbox's call of a tool on the host.
func (p *Policy) HostTool(name string) Verdict {
	return p.decide(KindHostTool, name, slices.Contains(p.grants.HostTools, name), func(l *layer) ruling {
		for decision, pattern := range l.HostTools.all {
			if wildcard(pattern, name) {
				return matched(decision, pattern)
			}
		}
		return l.atLeastAsk("a host tool")
	}).settledBy(Grants{HostTools: []string{name}})
}

// decide gives an action with one part the strictest ruling of the layers.
func (p *Policy) decide(kind Kind, subject string, granted bool, judge func(*layer) ruling) Verdict {
	var r ruling
	for _, l := range p.layers {
		r = r.stricter(l.sign(judge(l)))
	}
	return verdictOf(r.settle(granted).part(kind, subject))
}

func (v Verdict) settledBy(g Grants) Verdict {
	if v.Decision == Ask {
		v.Always = g
	}
	return v
}

// all yields the patterns, strictest first.
func (l Lists) all(yield func(Decision, string) bool) {
	for i, patterns := range [][]string{l.Deny, l.Ask, l.Allow} {
		for _, pattern := range patterns {
			if !yield([]Decision{Deny, Ask, Allow}[i], pattern) {
				return
			}
		}
	}
}

// A ruling is a decision with its cause. The zero value is looser than any other.
type ruling struct {
	decision     Decision
	rule, reason string
}

func matched(d Decision, pattern string) ruling {
	return ruling{d, pattern, fmt.Sprintf(`matches the %s rule "%s"`, d, pattern)}
}

func capability(name string, set Decision, fallback ruling) ruling {
	if set == "" {
		return fallback
	}
	return ruling{set, name, "the " + name + " capability is " + string(set)}
}

func (r ruling) stricter(other ruling) ruling {
	if other.decision.rank() > r.decision.rank() {
		return other
	}
	return r
}

func (r ruling) settle(granted bool) ruling {
	if granted && r.decision == Ask {
		return ruling{Allow, "grant", "a person approved it for good"}
	}
	return r
}

func (r ruling) part(kind Kind, text string) Part {
	return Part{Kind: kind, Text: text, Decision: r.decision, Rule: r.rule, Reason: r.reason}
}

// sign says whose rule it was, where the user might not know it.
func (l *layer) sign(r ruling) ruling {
	if l.untrusted && r.decision != "" {
		r.reason += " (in the project's own policy)"
	}
	return r
}

func (l *layer) fallback() ruling {
	return ruling{l.Default, "default", "no rule matches, and the default is " + string(l.Default)}
}

func (l *layer) atLeastAsk(what string) ruling {
	if l.Default == Deny {
		return l.fallback()
	}
	return ruling{Ask, "default", what + " asks unless the policy allows it"}
}

func (l *layer) fileWrite() ruling {
	unset := ruling{l.Default, "default", "file_write is not set, and the default is " + string(l.Default)}
	return capability("file_write", l.Capabilities.FileWrite, unset)
}

func (l *layer) network() ruling {
	unset := ruling{l.Default, "default", "network is not set, and the default is " + string(l.Default)}
	return capability("network", l.Capabilities.Network, unset)
}
