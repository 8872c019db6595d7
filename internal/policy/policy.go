// Package policy decides whether an action is allowed, needs approval or is denied. It does no I/O.
//
// A shell line is parsed and split into parts: its simple commands, and the redirections that write a file or open
// a connection. Every part is judged, and the strictest decision is the verdict.
//
// A command has several forms: as it is written, and with each wrapper taken off, so `sudo timeout 5 rm x` is also
// `timeout 5 rm x` and `rm x`. Deny and ask rules are tried on every form. Allow rules are tried only on the forms
// that are reached through harmless wrappers and variables. A line that does not parse is never allowed because its
// beginning does.
//
// To follow [Policy.Command], read command.go, then analysis.go, which finds the parts without looking at any rule,
// and then judge.go, which applies the rules to them.
package policy

import (
	"cmp"
	"maps"
	"net/netip"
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
	defaultHint string
}

// A layer is one policy block. Each layer judges an action by itself, and the strictest answer wins.
type layer struct {
	Rules
	commandRules
	untrusted bool
	hosts     []hostRule // strictest first
	// hostPorts are asked about although no rule names them: see [Policy.WithHostPorts].
	hostPorts []netip.AddrPort
}

// New compiles a policy. A bad decision or host pattern is [errs.InvalidArgument].
func New(spec Spec) (*Policy, error) {
	p := &Policy{grants: spec.Grants, scripts: map[string]*script{}, root: spec.Root, start: spec.Start, defaultHint: spec.DefaultHint}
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
	return p.WithHostPorts(LoopbackAddresses(spec.Grants.Hosts...)...), nil
}

func newLayer(rules Rules, untrusted bool) (*layer, error) {
	c := rules.Capabilities
	settings := map[string]Decision{"default": rules.Default, "file_write": c.FileWrite, "network": c.Network, "apply": c.Apply}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if d := settings[key]; d != "" && d.rank() == 0 {
			return nil, errs.InvalidArgument.Errorf("the policy's %s is %q; use allow, ask or deny", key, d)
		}
	}
	rules.Default = cmp.Or(rules.Default, Ask)
	hosts, err := compileHosts(rules.Hosts)
	return &layer{Rules: rules, commandRules: compileCommands(rules.Commands), untrusted: untrusted, hosts: hosts}, err
}

// FileWrite judges a tool's write to a file in the sandbox.
func (p *Policy) FileWrite(name string) Verdict {
	file := p.fromRoot(p.start, name)
	granted := slices.ContainsFunc(p.grants.FileWrites, func(g string) bool { return p.fromRoot("", g) == file })
	return p.withHint(p.decide(KindFileWrite, name, granted, (*layer).fileWrite)).withAlways(Grants{FileWrites: []string{file}})
}

// fromRoot turns a path that is relative to a folder of the workspace into one that is relative to its root.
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

// Apply judges writing a sandbox's changes to the project. The caller adds [Verdict.MustAsk] for files that make
// programs on the host run something.
func (p *Policy) Apply() Verdict {
	return p.decide(KindApply, "apply", p.grants.Apply, func(l *layer) ruling {
		return capability("apply", l.Capabilities.Apply, l.atLeastAsk("apply"))
	}).withAlways(Grants{Apply: true})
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
	}).withAlways(Grants{HostTools: []string{name}})
}

// decide gives an action with one part the strictest ruling of the layers.
func (p *Policy) decide(kind Kind, subject string, granted bool, judge func(*layer) ruling) Verdict {
	var r ruling
	for _, l := range p.layers {
		r = r.stricter(l.withOrigin(judge(l)))
	}
	return verdictOf(r.withGrant(granted).part(kind, subject))
}

// withHint adds [Spec.DefaultHint] to a verdict, once.
func (p *Policy) withHint(v Verdict) Verdict {
	i := slices.IndexFunc(v.Parts, func(part Part) bool { return part.Decision == Ask && part.Rule == "default" })
	if i >= 0 && p.defaultHint != "" {
		v.Parts[i].Reason += "; " + p.defaultHint
	}
	return v
}
