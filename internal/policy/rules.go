package policy

// A Decision is the answer for one action. The zero value means "not set".
type Decision string

// The decisions, from the loosest to the strictest.
const (
	Allow Decision = "allow"
	Ask   Decision = "ask"
	Deny  Decision = "deny"
)

// Stricter returns the stricter of two decisions.
func Stricter(a, b Decision) Decision {
	if b.rank() > a.rank() {
		return b
	}
	return a
}

func (d Decision) rank() int {
	switch d {
	case Allow:
		return 1
	case Ask:
		return 2
	case Deny:
		return 3
	}
	return 0
}

// Lists holds patterns by the decision that they give.
type Lists struct {
	Allow []string `json:"allow,omitempty"`
	Ask   []string `json:"ask,omitempty"`
	Deny  []string `json:"deny,omitempty"`
}

// Capabilities decide whole kinds of action. Leave one unset unless the user set it: an explicit
// value is stronger than the same value reached through the default.
type Capabilities struct {
	FileWrite Decision `json:"file_write,omitempty"`
	Network   Decision `json:"network,omitempty"`
	Apply     Decision `json:"apply,omitempty"`
}

// Rules is one policy block, as written. The zero value asks for everything.
type Rules struct {
	Default      Decision     `json:"default,omitempty"`
	Commands     Lists        `json:"commands,omitzero"`
	Capabilities Capabilities `json:"capabilities,omitzero"`
	Hosts        Lists        `json:"hosts,omitzero"`
	HostTools    Lists        `json:"host_tools,omitzero"`
	SafeEnv      []string     `json:"safe_env,omitempty"` // more harmless variable names; * is a wildcard
}

// Starter returns the rules for an isolated sandbox whose user wrote none: what the sandbox contains
// is allowed, and what leaves it asks.
func Starter() Rules {
	return Rules{Default: Allow, Capabilities: Capabilities{FileWrite: Allow, Network: Ask, Apply: Ask}}
}

// AskAll returns the rules for a user who wrote none where commands reach the real project or host.
func AskAll() Rules { return Rules{Default: Ask} }

// Grants are what a person approved for good. They turn ask into allow and never touch a deny.
// Each entry is literal: * is no wildcard here.
type Grants struct {
	Commands   []string `json:"commands,omitempty"`    // one command, or a whole line
	FileWrites []string `json:"file_writes,omitempty"` // for the write and edit tools; from the workspace's root
	Hosts      []string `json:"hosts,omitempty"`       // host:port
	HostTools  []string `json:"host_tools,omitempty"`
	Apply      bool     `json:"apply,omitempty"`
}

// IsZero reports whether nothing is granted.
func (g Grants) IsZero() bool { return len(g.Entries()) == 0 }

// Entries lists the grants for a person, as "commands: git push origin".
func (g Grants) Entries() []string {
	var out []string
	add := func(key string, values []string) {
		for _, v := range values {
			out = append(out, key+": "+v)
		}
	}
	add("commands", g.Commands)
	add("file_writes", g.FileWrites)
	add("hosts", g.Hosts)
	add("host_tools", g.HostTools)
	if g.Apply {
		out = append(out, "apply: true")
	}
	return out
}

// With returns the union of two sets of grants, in order and without repeats.
func (g Grants) With(more Grants) Grants {
	return Grants{
		Commands:   union(g.Commands, more.Commands),
		FileWrites: union(g.FileWrites, more.FileWrites),
		Hosts:      union(g.Hosts, more.Hosts),
		HostTools:  union(g.HostTools, more.HostTools),
		Apply:      g.Apply || more.Apply,
	}
}

func union(lists ...[]string) []string {
	var out []string
	seen := map[string]bool{}
	for _, list := range lists {
		for _, s := range list {
			if !seen[s] {
				seen[s] = true
				out = append(out, s)
			}
		}
	}
	return out
}

// A Spec is everything that a [Policy] is made from.
type Spec struct {
	Rules   Rules             // the merged trusted rules, or else [Starter] or [AskAll]
	Scripts map[string]string // trusted scripts by name
	Grants  Grants

	// DefaultHint is added to the reason of the first part that asks by default, where the user may not expect that.
	DefaultHint string

	// Root is the workspace's path, and Start is the folder in it where relative paths begin. They let a grant
	// match a file however a call writes its path.
	Root, Start string

	// Untrusted is the policy block of a project file that is not trusted, or nil. It is judged
	// beside Rules, and the stricter answer wins.
	Untrusted *Rules
	// UntrustedScripts are that file's scripts. They can be run, but an allow rule for a script's name does not
	// allow its commands. One replaces a trusted script of the same name.
	UntrustedScripts map[string]string
}

// A Warning names a rule that cannot do what its author meant.
type Warning struct {
	Key       string // such as "commands.deny"
	Pattern   string
	Message   string // a full sentence that names the rule
	Untrusted bool   // the rule is in [Spec.Untrusted]
}

func (w Warning) String() string { return w.Message }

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
