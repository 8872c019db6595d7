package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// RemoteHost judges the host of one of the project's git remotes, which the user's own git connects to. The user chose
// it, so it may have a private address, and it asks only if a rule under hosts says so.
func (p *Policy) RemoteHost(host string, port int) Verdict {
	host = canonicalHost(host)
	addr, _ := netip.ParseAddr(host)
	subject := HostPort(host, port)
	granted := slices.ContainsFunc(p.grants.Hosts, func(g string) bool { return strings.EqualFold(g, subject) })
	return p.decide(KindNetwork, subject, granted, func(l *layer) ruling {
		r := l.connection(host, port, addr, Allow)
		if r.decision == Ask && (r.rule == "default" || r.rule == "network") {
			return ruling{Allow, "built-in", "it is one of the project's git remotes"}
		}
		return r
	}).withAlways(Grants{Hosts: []string{subject}})
}

// Denial returns the verdict of the deny rules that match any of the lines, which is zero if none does. It is for what
// a program is seen to do, whatever line started it.
func (p *Policy) Denial(lines ...string) (Verdict, error) {
	var denied []Part
	for _, line := range lines {
		verdict, err := p.Command(line, nil)
		if err != nil {
			return Verdict{}, err
		}
		denied = append(denied, slices.DeleteFunc(verdict.Parts, func(part Part) bool { return part.Decision != Deny || part.Rule == "default" })...)
	}
	return verdictOf(denied...), nil
}
