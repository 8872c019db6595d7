package harness

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/policy"
)

const strictPolicy = `policy:
  default: deny
  commands:
    allow: ["git *", "make", "ls ?"]
    ask: ["git push *"]
    deny: ["git gc", "curl * | sh", "npm run deploy:*"]`

func TestCodexRules(t *testing.T) {
	f := newFixture(t, strictPolicy)
	launch := f.prepare("codex")
	var rules []string
	for line := range strings.Lines(f.files()[".codex/rules/sandbox-mcp.rules"]) {
		rule, _, _ := strings.Cut(line, ", justification")
		rules = append(rules, rule)
	}
	assert.Equal(t, []string{
		`prefix_rule(pattern=["git"], decision="allow"`,
		`prefix_rule(pattern=["git","push"], decision="prompt"`,
		`prefix_rule(pattern=["git","gc"], decision="forbidden"`,
	}, rules)
	assert.Contains(t, everything(launch), `trust_level="untrusted"`)
	assert.Equal(t, []string{
		"Codex cannot deny by default: it asks about a command that no rule matches.",
		"Codex has no rule for writing files, and does not enforce file_write: deny.",
		`Codex cannot express these rules, and does not enforce them: deny "curl * | sh", deny "npm run deploy:*".`,
	}, launch.Notices)

	f.configure("policy: {default: allow, commands: {deny: ['sudo *']}}")
	assert.Contains(t, f.prepare("codex").Notices[0], "only to plain commands")

	f.configure("{}")
	assert.Empty(t, f.prepare("codex").Notices)
	assert.Empty(t, f.files()[".codex/rules/sandbox-mcp.rules"], "the policy is read for each run")
}

func TestOpenCodeRules(t *testing.T) {
	launch := newFixture(t, strictPolicy).prepare("opencode")
	assert.Contains(t, everything(launch),
		`"bash":{"*":"deny","git *":"allow","make":"allow","git push *":"ask","git gc":"deny","npm run deploy:*":"deny"},"edit":"deny"`)
	assert.Equal(t, []string{`OpenCode cannot express these rules, and does not enforce them: deny "curl * | sh".`}, launch.Notices)

	object, _ := openCodeRules(flatRules{fallback: policy.Allow, commands: []rule{{"ls", policy.Allow}, {"*", policy.Ask}}})
	assert.JSONEq(t, `{"*":"ask"}`, object)
}

func TestAnUntrustedProjectOnlyTightens(t *testing.T) {
	flat := flatten(policy.Spec{
		Rules: policy.Rules{Commands: policy.Lists{Allow: []string{"go *", "make *"}, Deny: []string{"sudo *"}}},
		Untrusted: &policy.Rules{Default: policy.Allow, Commands: policy.Lists{
			Allow: []string{"sudo *", "curl *"}, Deny: []string{"make *"},
		}},
	})
	assert.Equal(t, flatRules{fallback: policy.Ask, fileWrite: policy.Ask, commands: []rule{
		{"go *", policy.Allow}, {"curl *", policy.Ask}, {"make *", policy.Deny}, {"sudo *", policy.Deny},
	}}, flat)
}
