package config

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
)

// maxCheckedRules bounds the search for useless rules, which compares each with every other.
const maxCheckedRules = 500

// Policy is a policy block as it was written. Decide with the compiled one in [Loaded].
type Policy struct {
	Extends      string       `json:"extends" enum:"starter" doc:"With starter, what this block leaves open is decided as without a policy block. It has no effect once default is set."`
	Default      string       `json:"default" enum:"allow,ask,deny" doc:"The decision where no rule matches. In a policy block it is ask, unless it or extends is set."`
	Commands     Rules        `json:"commands" kind:"rule" doc:"Patterns for commands."`
	Capabilities Capabilities `json:"capabilities" doc:"Decisions for whole kinds of action."`
	Hosts        Rules        `json:"hosts" kind:"host" doc:"Patterns for hosts, each with an optional port."`
	HostTools    Rules        `json:"host_tools" kind:"rule" doc:"Patterns for the names of host tools."`
	SafeEnv      []string     `json:"safe_env" doc:"More variables that an allowed command may be given."`
	Presets      []string     `json:"presets" enum:"registries" doc:"Named sets of hosts to allow. registries is those that your package managers report."`
}

// PresetRegistries allows the registries that the user's own package managers report.
const PresetRegistries = "registries"

// extendsStarter is the one value of extends.
const extendsStarter = "starter"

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

// A Project holds the user's own grants and rules for one project. A grant allows what would otherwise ask, and
// never lifts a denial. Neither counts as a policy block.
type Project struct {
	Commands   []string `json:"commands" doc:"Commands that need no approval, matched exactly."`
	FileWrites []string `json:"file_writes" doc:"Paths that may be written without approval, from the top of the project."`
	Hosts      []string `json:"hosts" doc:"Hosts, each with its port, that need no approval."`
	HostTools  []string `json:"host_tools" doc:"Host tools that need no approval."`
	Apply      bool     `json:"apply" doc:"Whether apply needs no approval."`
	Rules      Patterns `json:"rules" doc:"Rules that are added to those of your policy, in this project alone."`
}

// Patterns are the rules of a policy, without its defaults.
type Patterns struct {
	Commands  Rules `json:"commands" kind:"rule" doc:"Patterns for commands."`
	Hosts     Rules `json:"hosts" kind:"host" doc:"Patterns for hosts, each with an optional port."`
	HostTools Rules `json:"host_tools" kind:"rule" doc:"Patterns for the names of host tools."`
}

// lists returns the lists of patterns by their keys, such as commands.deny.
func lists(commands, hosts, hostTools *Rules) map[string]*[]string {
	all := map[string]*[]string{}
	for name, rules := range map[string]*Rules{"commands": commands, "hosts": hosts, "host_tools": hostTools} {
		all[name+".allow"], all[name+".ask"], all[name+".deny"] = &rules.Allow, &rules.Ask, &rules.Deny
	}
	return all
}

func (p *Policy) lists() map[string]*[]string { return lists(&p.Commands, &p.Hosts, &p.HostTools) }

func (p *Patterns) lists() map[string]*[]string { return lists(&p.Commands, &p.Hosts, &p.HostTools) }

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

// fillFrom sets the default and the capabilities that a block leaves open.
func (p *Policy) fillFrom(rules policy.Rules) {
	c, from := &p.Capabilities, rules.Capabilities
	p.Default = cmp.Or(p.Default, string(rules.Default))
	c.FileWrite = cmp.Or(c.FileWrite, string(from.FileWrite))
	c.Network = cmp.Or(c.Network, string(from.Network))
	c.Apply = cmp.Or(c.Apply, string(from.Apply))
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
	users := &l.Config.Policy
	_, written := l.origins["policy"]
	switch {
	case users.Default != "":
	case !l.Config.isolated():
		users.fillFrom(policy.AskAll())
	case !written || users.Extends == extendsStarter:
		users.fillFrom(policy.Starter())
	default:
		l.askByDefault(users, "policy")
	}
	l.Spec.Rules, l.Spec.Grants = l.Config.Policy.rules(), l.grants()
	w := &l.Config.Workspace
	l.Spec.Root = cmp.Or(w.Root, w.Source.Path)
	if w.Source.Path == l.Places.Project {
		l.Spec.Start = l.Places.Start
	}
	if _, written := l.origins[untrustedPolicyKey]; written {
		block := &l.untrustedPolicy
		if block.Default == "" && block.Extends != extendsStarter {
			l.askByDefault(block, untrustedPolicyKey)
		}
		rules := block.rules()
		if rules.Default == "" {
			// The stricter answer wins, so to allow here is to leave the decision to the user's own policy.
			rules.Default, rules.Capabilities.Apply = policy.Allow, cmp.Or(rules.Capabilities.Apply, policy.Allow)
		}
		l.Spec.Untrusted = &rules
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

// askByDefault gives a block that has no default the default ask. Unless the block lists the commands that it allows,
// its author will hardly expect every command to ask, so prompts explain it.
func (l *Loaded) askByDefault(block *Policy, key string) {
	at := l.origins[key]
	// An untrusted block is not the cause while the user's own default asks too.
	isCause := !at.untrusted || l.Config.Policy.Default == string(policy.Allow)
	if isCause && l.origins[key+".commands.allow"].file != at.file {
		l.Spec.DefaultHint = fmt.Sprintf(`a policy block with no default asks about everything: add "extends: starter" to the one at %s`, at)
	}
	block.Default = string(policy.Ask)
}

func (l *Loaded) originOfRule(warning policy.Warning) origin {
	key, block := "policy", l.Config.Policy
	if warning.Untrusted {
		key, block = untrustedPolicyKey, l.untrustedPolicy
	}
	return l.origins.near(itemKey(key+"."+warning.Key, slices.Index(*block.lists()[warning.Key], warning.Pattern)))
}

// ownEntries returns the keys under projects that stand for this project, which may be any spelling of its folder. A
// project that has moved is matched by its id, and also by its new path unless another project had that path first.
func (l *Loaded) ownEntries() []string {
	ownsPath := l.known.Get(l.Places.Project).ID == "" && !strings.HasPrefix(l.ProjectID, l.Places.Project+"#")
	return slices.DeleteFunc(sortedKeys(l.Config.Projects), func(folder string) bool {
		path := expandHome(folder, l.Places.Home)
		resolved, _ := filepath.EvalSymlinks(path) // An id need not exist.
		return path != l.ProjectID && resolved != l.ProjectID && (!ownsPath || resolved != l.Places.Project)
	})
}

// grants gathers what was approved for this project.
func (l *Loaded) grants() policy.Grants {
	var grants policy.Grants
	for _, folder := range l.ownEntries() {
		p := l.Config.Projects[folder]
		grants = grants.With(policy.Grants{Commands: p.Commands, FileWrites: p.FileWrites, Hosts: p.Hosts, HostTools: p.HostTools, Apply: p.Apply})
	}
	return grants
}

// addProjectRules adds the user's rules for this project to their policy, as if they stood in its lists.
func (l *Loaded) addProjectRules() {
	for _, folder := range l.ownEntries() {
		rules, into := l.Config.Projects[folder].Rules, l.Config.Policy.lists()
		for key, patterns := range rules.lists() {
			for i, pattern := range *patterns {
				l.origins[itemKey("policy."+key, len(*into[key]))] = l.origins[itemKey("projects."+folder+".rules."+key, i)]
				*into[key] = append(*into[key], pattern)
			}
		}
	}
}

// isolated reports whether every sandbox keeps its commands away from the host and the real project.
// Any pool counts, because a call may name it.
func (c *Config) isolated() bool {
	open := func(p Pool) bool {
		return p.Provider == ProviderLocal || p.Provider == ProviderCommand && !c.Command.Isolated
	}
	return !open(Pool{Provider: c.Provider}) && c.Workspace.Strategy != StrategyNone && !slices.ContainsFunc(c.Pools, open)
}
