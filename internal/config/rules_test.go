package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
)

func TestExtendsStarter(t *testing.T) {
	const extends = "policy: {extends: starter, commands: {deny: ['sudo *']}}\n"
	for name, c := range map[string]struct {
		user, named, found    string
		command, file, remote policy.Decision
	}{
		"alone":                      {extends, "", "", policy.Allow, policy.Allow, policy.Ask},
		"without isolation":          {extends, "provider: local", "", policy.Ask, policy.Ask, policy.Ask},
		"under a file with no block": {extends, "image: a", "", policy.Allow, policy.Allow, policy.Ask},
		"under a block that asks":    {extends, "policy: {commands: {allow: [ls]}}", "", policy.Ask, policy.Ask, policy.Ask},
		"under a block that denies":  {extends, "policy: {default: deny}", "", policy.Deny, policy.Deny, policy.Deny},
		"over a block that denies":   {"policy: {default: deny}", extends, "", policy.Deny, policy.Deny, policy.Deny},
		"untrusted":                  {"policy: {default: allow}", "", extends, policy.Allow, policy.Allow, policy.Allow},
		"untrusted, over asking":     {"policy: {}", "", extends, policy.Ask, policy.Ask, policy.Ask},
	} {
		f := newFixture(t).user(c.user).found(c.found)
		if c.named != "" {
			f.named(c.named)
		}
		l := f.load()
		assert.Equal(t, []policy.Decision{policy.Deny, c.command, c.file, c.remote},
			[]policy.Decision{decide(t, l, "sudo ls"), decide(t, l, "make"), l.Policy.FileWrite("f").Decision, l.Policy.Host("a.example", 443).Decision}, name)
	}
}

func TestAnUnexpectedDefaultIsExplained(t *testing.T) {
	const hosts = "\npolicy: {hosts: {allow: [a.example]}}"
	reasons := func(f *fixture) (first, second string) {
		v, err := f.load().Policy.Command("make && ls", nil)
		require.NoError(t, err)
		return v.Parts[0].Reason, v.Parts[1].Reason
	}
	f := newFixture(t).user(hosts)
	first, second := reasons(f)
	assert.Contains(t, first, `add "extends: starter" to the one at `+f.UserFile+":2")
	assert.NotContains(t, second, "extends", "once is enough")
	assert.Contains(t, f.load().Policy.FileWrite("f").Parts[0].Reason, "extends")

	first, _ = reasons(newFixture(t).found(hosts))
	assert.Contains(t, first, "sandbox-mcp.yaml:2")

	for _, meant := range []string{"policy: {default: ask}", "policy: {commands: {allow: [pwd]}}", "provider: local" + hosts} {
		first, _ = reasons(newFixture(t).user(meant).found(hosts))
		assert.NotContains(t, first, "extends", meant)
	}
}

func TestAddRules(t *testing.T) {
	everywhere := Patterns{Commands: Rules{Deny: []string{"sudo *", "-x, *,"}}}
	here := Patterns{Commands: Rules{Ask: []string{"make deploy *"}}}
	f := newFixture(t).user("# Mine.\r\nimage: a # why\r\n")
	for _, want := range []bool{true, false} {
		_, changed, err := f.load().AddRules(everywhere, here)
		require.NoError(t, err)
		assert.Equal(t, want, changed)
	}
	assert.Contains(t, f.userText(), "# Mine.\r\nimage: a # why\r\npolicy:\r\n  extends: starter\r\n")
	l := f.load()
	assert.Equal(t, []policy.Decision{policy.Deny, policy.Ask, policy.Allow}, []policy.Decision{decide(t, l, "sudo ls"), decide(t, l, "make deploy"), decide(t, l, "make")})
	f.Project = t.TempDir()
	assert.Equal(t, policy.Allow, decide(t, f.load(), "make deploy"), "in another project")

	f = newFixture(t).user("policy:\n  commands:\n    deny:\n      - sudo * # never\n\n  # Hosts.\n  presets: [registries]\n")
	_, _, err := f.load().AddRules(everywhere, Patterns{})
	require.NoError(t, err)
	assert.Equal(t, "policy:\n  commands:\n    deny:\n      - sudo * # never\n      - \"-x, *,\"\n\n  # Hosts.\n  presets: [registries]\n", f.userText())
	assert.Equal(t, policy.Ask, decide(t, f.load(), "make"), "a block that asked still does")
}
