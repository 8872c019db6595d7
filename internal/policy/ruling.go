package policy

import "fmt"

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

// withGrant turns an ask into an allow if a person has granted the action.
func (r ruling) withGrant(granted bool) ruling {
	if granted && r.decision == Ask {
		return ruling{Allow, "grant", "a person approved it for good"}
	}
	return r
}

func (r ruling) part(kind Kind, text string) Part {
	return Part{Kind: kind, Text: text, Decision: r.decision, Rule: r.rule, Reason: r.reason}
}

// withOrigin adds to the reason that the rule comes from an untrusted project, whose rules the user may not know.
func (l *layer) withOrigin(r ruling) ruling {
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
