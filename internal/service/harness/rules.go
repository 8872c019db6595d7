package harness

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/text"
)

// shellSyntax is what makes a pattern more than a list of words.
const shellSyntax = "|&;<>()$`'\"\\\n"

// A rule is a pattern for commands, with its decision.
type rule struct {
	pattern  string
	decision policy.Decision
}

// flatRules is a policy for a harness that judges by a list of its own.
type flatRules struct {
	commands            []rule // from the loosest to the strictest
	fallback, fileWrite policy.Decision
}

// flatten merges the user's rules with those of a project that is not trusted, never to the looser side.
func flatten(spec policy.Spec) flatRules {
	layers := []policy.Rules{spec.Rules}
	if spec.Untrusted != nil {
		layers = append(layers, *spec.Untrusted)
	}
	flat := flatRules{fallback: policy.Allow, fileWrite: policy.Allow}
	decisions := map[string]policy.Decision{}
	var patterns []string
	for _, layer := range layers {
		flat.fallback = policy.Stricter(flat.fallback, cmp.Or(layer.Default, policy.Ask))
		flat.fileWrite = policy.Stricter(flat.fileWrite, cmp.Or(layer.Capabilities.FileWrite, layer.Default, policy.Ask))
		patterns = slices.Concat(patterns, layer.Commands.Allow, layer.Commands.Ask, layer.Commands.Deny)
	}
	for _, pattern := range patterns {
		decisions[pattern] = policy.Allow
		for _, layer := range layers {
			decisions[pattern] = policy.Stricter(decisions[pattern], decisionOf(layer, pattern))
		}
	}
	for _, decision := range []policy.Decision{policy.Allow, policy.Ask, policy.Deny} {
		for _, pattern := range patterns {
			if decisions[pattern] == decision {
				flat.commands = append(flat.commands, rule{pattern, decision})
				delete(decisions, pattern)
			}
		}
	}
	return flat
}

func decisionOf(layer policy.Rules, pattern string) policy.Decision {
	switch {
	case slices.Contains(layer.Commands.Deny, pattern):
		return policy.Deny
	case slices.Contains(layer.Commands.Ask, pattern):
		return policy.Ask
	case slices.Contains(layer.Commands.Allow, pattern):
		return policy.Allow
	}
	return cmp.Or(layer.Default, policy.Ask)
}

// noteUnenforced names the deny and ask rules among those that a harness could not be given. An allow
// rule that is left out only makes it stricter.
func (r *run) noteUnenforced(rules []rule) {
	var named []string
	for _, lost := range rules {
		if lost.decision != policy.Allow {
			named = append(named, fmt.Sprintf("%s %q", lost.decision, text.Shorten(lost.pattern, 80)))
		}
	}
	if len(named) > 0 {
		r.note(fmt.Sprintf("%s cannot express these rules, and does not enforce them: %s.", r.title, strings.Join(named, ", ")))
	}
}
