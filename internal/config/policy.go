package config

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
)

// maxCheckedRules bounds the search for useless rules, which compares each with every other.
const maxCheckedRules = 500

// Policy is a policy block as it was written. Decide with the compiled one in [Loaded].
type Policy struct {
	Default      string       `json:"default" enum:"allow,ask,deny" doc:"The decision where no rule matches. In a policy block it is ask unless set."`
	Commands     Rules        `json:"commands" kind:"rule" doc:"Patterns for commands."`
	Capabilities Capabilities `json:"capabilities" doc:"Decisions for whole kinds of action."`
	Hosts        Rules        `json:"hosts" kind:"host" doc:"Patterns for hosts, each with an optional port."`
	HostTools    Rules        `json:"host_tools" kind:"rule" doc:"Patterns for the names of host tools."`
	SafeEnv      []string     `json:"safe_env" doc:"More variables that an allowed command may be given."`
	Presets      []string     `json:"presets" enum:"registries" doc:"Named sets of hosts to allow. registries is those that your package managers report."`
}

// PresetRegistries allows the registries that the user's own package managers report.
const PresetRegistries = "registries"

// Rules are patterns by decision.
type Rules struct {
	Allow []string `json:"allow" doc:"What is allowed."`
	Ask   []string `json:"ask" merge:"add" doc:"What needs approval. Adds up across files."`
	Deny  []string `json:"deny" merge:"add" doc:"What is refused. Adds up across files."`
}

// Capabilities are decisions for whole kinds of action. An empty one is not set.
type Capabilities struct {
	FileWrite string `json:"file_write" enum:"allow,ask,deny" doc:"Writing files. Falls to default."`
	Network   string `json:"network" enum:"allow,ask,deny" doc:"Connecting to a public host that no rule names. Falls to default."`
	Apply     string `json:"apply" enum:"allow,ask,deny" doc:"Applying changes to the project. Falls to ask, or to deny if that is the default."`
}

// A Project holds what the user has approved for good in one project. A grant allows what would otherwise ask. It
// never lifts a denial, and does not count as a policy block.
type Project struct {
	Commands   []string `json:"commands" doc:"Commands that need no approval, matched exactly."`
	FileWrites []string `json:"file_writes" doc:"Paths that may be written without approval, from the top of the project."`
	Hosts      []string `json:"hosts" doc:"Hosts, each with its port, that need no approval."`
	HostTools  []string `json:"host_tools" doc:"Host tools that need no approval."`
	Apply      bool     `json:"apply" doc:"Whether apply needs no approval."`
}

func (p Policy) rules() policy.Rules {
	return policy.Rules{
		Default:   policy.Decision(p.Default),
		Commands:  policy.Lists(p.Commands),
		Hosts:     policy.Lists(p.Hosts),
		HostTools: policy.Lists(p.HostTools),
		SafeEnv:   p.SafeEnv,
		Capabilities: policy.Capabilities{
			FileWrite: policy.Decision(p.Capabilities.FileWrite),
			Network:   policy.Decision(p.Capabilities.Network),
			Apply:     policy.Decision(p.Capabilities.Apply),
		},
	}
}

func (p Policy) patterns() int {
	n := 0
	for _, rules := range []Rules{p.Commands, p.Hosts, p.HostTools} {
		n += len(rules.Allow) + len(rules.Ask) + len(rules.Deny)
	}
	return n
}

// loosens reports whether a block explicitly allows something that the user's block seems not to. It is only an
// estimate, for a warning.
func (p Policy) loosens(users Policy) bool {
	const allow = string(policy.Allow)
	adds := func(these, those []string) bool {
		return slices.ContainsFunc(these, func(entry string) bool { return !slices.Contains(those, entry) })
	}
	c, theirs := p.Capabilities, users.Capabilities
	return (users.Default != allow && (p.Default == allow || adds(p.Commands.Allow, users.Commands.Allow))) ||
		(c.FileWrite == allow && cmp.Or(theirs.FileWrite, users.Default) != allow) ||
		(cmp.Or(theirs.Network, users.Default) != allow && (c.Network == allow || adds(p.Presets, users.Presets))) ||
		(c.Apply == allow && theirs.Apply != allow) ||
		adds(p.Hosts.Allow, users.Hosts.Allow) || adds(p.HostTools.Allow, users.HostTools.Allow)
}

// builtInPolicy returns, as a block, one of the policies that apply when no file has one. They have no patterns.
func builtInPolicy(rules policy.Rules) Policy {
	c := rules.Capabilities
	return Policy{
		Default:      string(rules.Default),
		Capabilities: Capabilities{FileWrite: string(c.FileWrite), Network: string(c.Network), Apply: string(c.Apply)},
	}
}

// PolicyWithRegistries returns the policy in which the registries preset, wherever it is switched on,
// allows these host patterns.
func (l *Loaded) PolicyWithRegistries(hosts []string) (*policy.Policy, error) {
	spec := l.Spec
	if l.UsesRegistries() {
		spec.Rules.Hosts.Allow = slices.Concat(spec.Rules.Hosts.Allow, hosts)
	}
	if slices.Contains(l.untrustedPolicy.Presets, PresetRegistries) {
		rules := *spec.Untrusted
		rules.Hosts.Allow = slices.Concat(rules.Hosts.Allow, hosts)
		spec.Untrusted = &rules
	}
	return policy.New(spec)
}

// UsesRegistries reports whether the user, or a file that they trust, switched on the registries preset.
func (l *Loaded) UsesRegistries() bool {
	return slices.Contains(l.Config.Policy.Presets, PresetRegistries)
}

func (l *Loaded) compilePolicy() error {
	if _, written := l.origins["policy"]; !written {
		l.Config.Policy = builtInPolicy(policy.Starter())
		if !l.Config.isolated() {
			l.Config.Policy = builtInPolicy(policy.AskAll())
		}
	}
	l.Config.Policy.Default = cmp.Or(l.Config.Policy.Default, string(policy.Ask)) // so that the report shows it
	l.Spec.Rules, l.Spec.Grants = l.Config.Policy.rules(), l.grants()
	w := &l.Config.Workspace
	l.Spec.Root = cmp.Or(w.Root, w.Source.Path)
	if w.Source.Path == l.Places.Project {
		l.Spec.Start = l.Places.Start
	}
	if _, written := l.origins[untrustedPolicyKey]; written {
		l.untrustedPolicy.Default = cmp.Or(l.untrustedPolicy.Default, string(policy.Ask))
		l.Spec.Untrusted = new(l.untrustedPolicy.rules())
	}
	var err error
	if l.Policy, err = policy.New(l.Spec); err != nil {
		return err
	}
	if l.Config.Policy.patterns()+l.untrustedPolicy.patterns() > maxCheckedRules {
		l.warn(origin{}, "the policy has more than %d rules, so they are not checked for ones that can never decide", maxCheckedRules)
		return nil
	}
	for _, warning := range l.Policy.Warnings() {
		l.warn(l.originOfRule(warning), "%s", warning.Message)
	}
	return nil
}

func (l *Loaded) originOfRule(warning policy.Warning) origin {
	key, block := "policy", l.Config.Policy
	if warning.Untrusted {
		key, block = untrustedPolicyKey, l.untrustedPolicy
	}
	patterns := map[string][]string{}
	for name, rules := range map[string]Rules{"commands": block.Commands, "hosts": block.Hosts, "host_tools": block.HostTools} {
		patterns[name+".allow"], patterns[name+".ask"], patterns[name+".deny"] = rules.Allow, rules.Ask, rules.Deny
	}
	return l.origins.near(itemKey(key+"."+warning.Key, slices.Index(patterns[warning.Key], warning.Pattern)))
}

// grants gathers what was approved for this project, under any spelling of its folder. A project that has moved is
// matched by its id, and also by its new path unless another project had that path first.
func (l *Loaded) grants() policy.Grants {
	ownsPath := l.known.Get(l.Places.Project).ID == "" && !strings.HasPrefix(l.ProjectID, l.Places.Project+"#")
	var grants policy.Grants
	for _, folder := range sortedKeys(l.Config.Projects) {
		path := expandHome(folder, l.Places.Home)
		resolved, _ := filepath.EvalSymlinks(path) // An id need not exist.
		if path == l.ProjectID || resolved == l.ProjectID || ownsPath && resolved == l.Places.Project {
			grants = grants.With(policy.Grants(l.Config.Projects[folder]))
		}
	}
	return grants
}

// isolated reports whether every sandbox keeps its commands away from the host and the real project.
// Any pool counts, because a call may name it.
func (c *Config) isolated() bool {
	local := func(p Pool) bool { return p.Provider == ProviderLocal }
	return c.Provider != ProviderLocal && c.Workspace.Strategy != StrategyNone && !slices.ContainsFunc(c.Pools, local)
}
