package clients

import (
	"cmp"
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
)

const codexRules = `
def both(words, decision):
    for tool in ["npm", "pnpm"]:
        prefix_rule(pattern = [tool] + words, decision = decision)

both(["run", "test"], "allow")
both([["publish", "unpublish"]], "forbidden")
prefix_rule(pattern = ["git"], match = ["git status"], not_match = [["gitk"]])
prefix_rule(["git", ["push", "reset"]], "prompt", justification = "shared")
[prefix_rule(["git", "push", flag], "forbidden") for flag in ("--force", "--%s" % "mirror")]
prefix_rule(["say", "a b", "$x;"], "forbidden")
prefix_rule(["say", "it's"])
prefix_rule(["rm"])
prefix_rule(["rm", "-rf", "*"], "forbidden")
prefix_rule(["sh", "-c", "ls"])
host_executable(name = "git", paths = ["/usr/bin/git"])
network_rule(host = "a.example", protocol = "https", decision = "allow")
`

func TestImportAgreesWithCodex(t *testing.T) {
	w := newWorld(t)
	rules := w.Put(filepath.Join(w.Home, ".codex/rules/default.rules"), codexRules)
	// Codex gives no decision where no rule matches, and then asks.
	w.Put(filepath.Join(w.Home, ".config/sandbox-mcp/config.yaml"), "policy: {default: ask}\n")
	w.Run("policy", "import", "codex", "--write", "--system-dir", w.Root)
	decisions := func(words []string) (codex, ours policy.Decision) {
		var answer struct{ Decision string }
		require.NoError(t, json.Unmarshal([]byte(w.client(nil, "codex", append([]string{"execpolicy", "check", "-r", rules, "--"}, words...)...)), &answer))
		codex = cmp.Or(map[string]policy.Decision{"allow": policy.Allow, "forbidden": policy.Deny}[answer.Decision], policy.Ask)
		var verdict policy.Verdict
		require.NoError(t, json.Unmarshal([]byte(w.Run(append([]string{"policy", "check", "--json", "--"}, words...)...)), &verdict))
		return codex, verdict.Decision
	}
	for _, words := range [][]string{
		{"npm", "run", "test"}, {"pnpm", "run", "test", "-v"}, {"npm", "run", "test:unit"}, {"pnpm", "unpublish", "a"}, {"git"}, {"gitk"},
		{"git", "reset", "a"}, {"git", "push", "--mirror"}, {"say", "a b", "$x;", "c"}, {"say", "it's"}, {"sh", "-c", "ls"}, {"sh", "-c", "ls ; make"},
	} {
		codex, ours := decisions(words)
		assert.Equal(t, codex, ours, words)
	}
	// Codex sees only how a command starts, and we cannot tell a star from a wildcard.
	for _, words := range [][]string{{"git", "-C", "a", "push"}, {"git", "push", "origin", "+main"}, {"rm", "a"}} {
		codex, ours := decisions(words)
		assert.NotEqual(t, codex, policy.Stricter(codex, ours), words)
	}
}
