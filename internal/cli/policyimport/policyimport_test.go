package policyimport

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/gittest"
)

const (
	userSettings = ".claude/settings.json"
	userRules    = ".codex/rules/default.rules"
	ourFile      = "config.yaml"
)

// A home is a home folder with a repository named project in it, and a folder named system.
type home struct {
	t      *testing.T
	places config.Places
}

func newHome(t *testing.T) home {
	dir, err := filepath.EvalSymlinks(gittest.Isolate(t))
	require.NoError(t, err)
	t.Setenv("CLAUDE_CONFIG_DIR", "")
	t.Setenv("CODEX_HOME", "")
	gittest.Sh(t, dir, "git init -q project")
	return home{t, config.Places{Home: dir, Project: dir + "/project", StateDir: dir + "/state", UserFile: filepath.Join(dir, ourFile)}}
}

func (h home) put(name, text string) home {
	path := filepath.Join(h.places.Home, name)
	require.NoError(h.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(h.t, os.WriteFile(path, []byte(text), 0o644))
	return h
}

func (h home) permissions(name string, lists policy.Lists) home {
	raw, err := json.Marshal(map[string]policy.Lists{"permissions": lists})
	require.NoError(h.t, err)
	return h.put(name, string(raw))
}

func (h home) load() *config.Loaded {
	loaded, err := config.Load(h.places)
	require.NoError(h.t, err)
	return loaded
}

func (h home) try(client string) (Result, error) {
	return Read(h.t.Context(), h.load(), client, filepath.Join(h.places.Home, "system"))
}

func (h home) read(client string) Result {
	result, err := h.try(client)
	require.NoError(h.t, err)
	return result
}

func skippedRules(result Result) []string {
	var rules []string
	for _, skipped := range result.Skipped {
		rules = append(rules, skipped.Rule)
	}
	return rules
}

func TestClaudeCommands(t *testing.T) {
	// For each rule: the pattern as an allow rule, and as a deny rule. "" is skipped.
	for written, want := range map[string][2]string{
		"Bash(npm run test:*)":         {"npm run test *", "npm run test *"},
		"Bash(npm run test:unit)":      {"npm run test:unit", "npm run test:unit"},
		"Bash(git * main)":             {"git * main", "git * main"},
		"Bash(timeout:*)":              {"timeout *", "timeout *"},
		"Bash":                         {"*", "*"},
		"*":                            {"", "*"},
		`Bash(python -c "print\(1\)")`: {`python -c "print(1)"`, `python -c "print(1)"`},
		"Bash(sh -c ls:*)":             {"sh -c ls", "sh -c ls *"},
		"Bash(git commit -m ':*)":      {"", "git commit -m *"},
		`Bash(python -c "*")`:          {"", `python -c "*"`},
		"Bash(rm *.o:*)":               {"", "rm *.o *"},
		"Bash(curl * | sh)":            {"", "curl * | sh"},
		`Bash(rm \*)`:                  {},
		"Bash(:*)":                     {},
		"Bash(ls":                      {},
		"Bash(^ls)":                    {},
		"Bash(run_in_background:true)": {},
		"WebSearch":                    {},
	} {
		h := newHome(t)
		allowed := h.permissions(userSettings, policy.Lists{Allow: []string{written}}).read("claude")
		denied := h.permissions(userSettings, policy.Lists{Deny: []string{written}}).read("claude")
		assert.Equal(t, want, [2]string{strings.Join(allowed.User.Commands.Allow, ""), strings.Join(denied.User.Commands.Deny, "")}, written)
		assert.Equal(t, [2]bool{want[0] == "", want[1] == ""}, [2]bool{len(allowed.Skipped) == 1, len(denied.Skipped) == 1}, written)
	}
}

func TestAnAllowedKeywordAllowsNothingElse(t *testing.T) {
	h := newHome(t).put(ourFile, "policy: {default: deny}")
	result := h.permissions(userSettings, policy.Lists{Allow: []string{"Bash(time:*)", "Bash(do:*)", "Bash(!:*)", "Bash(X=1:*)", "Bash(for:*)", "Bash(#:*)"}}).read("claude")
	_, _, err := h.load().AddRules(result.User, result.Project)
	require.NoError(t, err)
	verdict, err := h.load().Policy.Command("shred x", nil)
	require.NoError(t, err)
	assert.Equal(t, policy.Deny, verdict.Decision, verdict.Parts)
}

func TestASkippedRestrictionTakesTheAllowRulesThatItNarrowed(t *testing.T) {
	allow := []string{"Bash(rm:*)", "Bash(rmdir x)", "Bash(cat:*)", "Bash(make:*)"}
	for lost, want := range map[string][]string{
		`Bash(rm -rf \*)`:              {"rmdir x", "cat *", "make *"},
		"Read(./.env)":                 {"make *"},
		"Bash(run_in_background:true)": nil,
		"WebSearch":                    {"rm *", "rmdir x", "cat *", "make *"},
	} {
		result := newHome(t).permissions(userSettings, policy.Lists{Allow: allow}).permissions("project/"+userSettings, policy.Lists{Ask: []string{lost}}).read("claude")
		assert.Equal(t, want, result.User.Commands.Allow, lost)
		assert.Len(t, result.Skipped, 1+len(allow)-len(want), lost)
	}
}

func TestARepositoryGainsNoTrust(t *testing.T) {
	const local = "project/.claude/settings.local.json"
	h := newHome(t).permissions("project/"+userSettings, policy.Lists{Allow: []string{"Bash(curl:*)"}, Ask: []string{"Bash(ship:*)"}, Deny: []string{"Bash(sudo:*)"}})
	result := h.permissions(local, policy.Lists{Allow: []string{"Bash(make:*)"}}).read("claude")
	assert.Equal(t, config.Rules{Allow: []string{"make *"}, Ask: []string{"ship *"}, Deny: []string{"sudo *"}}, result.Project.Commands)
	assert.Zero(t, result.User)
	assert.Equal(t, []string{"Bash(curl:*)"}, skippedRules(result))

	assert.Empty(t, h.put(ourFile, "policy: {default: deny}").read("claude").Project.Commands.Ask, "to ask is looser than the user's default")

	for _, script := range []string{"git add -f .claude", "git rm -qr --cached .claude; mv .claude x; ln -s x .claude; git add .claude", "rm -rf .git"} {
		gittest.Sh(t, h.places.Project, script)
		assert.Empty(t, h.read("claude").Project.Commands.Allow, script)
	}

	h = newHome(t).put("project/"+userRules, `prefix_rule(["make"]); prefix_rule(["ship"], "prompt")`)
	assert.Equal(t, []string{"make *"}, h.read("codex").Project.Commands.Allow)
	gittest.Sh(t, h.places.Project, "git add .codex")
	assert.Equal(t, config.Rules{Ask: []string{"ship *"}}, h.read("codex").Project.Commands)
}

func TestClaudeHostsAndTools(t *testing.T) {
	result := newHome(t).put(ourFile, "bridge: {servers: {docs: {command: [a]}, db: {command: [a]}}, tools: {db_drop: {command: [a]}}}").put(userSettings, `{
		"permissions": {
			"allow": ["WebFetch(domain:a.example)", "mcp__docs", "mcp__db", "mcp__other__x", "mcp__sandbox"],
			"deny": ["WebFetch(domain:b.example)", "mcp__docs__purge"]},
		"sandbox": {"network": {"allowedDomains": ["*.c.example", "localhost", "10.0.0.1"], "deniedDomains": ["x.c.example"]}},
		"hooks": {"PreToolUse": [{}]}}`).read("claude")
	assert.Equal(t, config.Patterns{
		Hosts:     config.Rules{Allow: []string{"*.c.example"}, Deny: []string{"b.example", "x.c.example"}},
		HostTools: config.Rules{Allow: []string{"docs_*"}, Deny: []string{"docs_purge"}},
	}, result.User)
	assert.Equal(t, []string{"WebFetch(domain:a.example)", "mcp__db", "mcp__other__x", "mcp__sandbox", "localhost", "10.0.0.1", "hooks.PreToolUse"}, skippedRules(result))
}

func TestTheAdministratorsRules(t *testing.T) {
	h := newHome(t).put("system/managed-settings.json", `{"allowManagedPermissionRulesOnly": true, "permissions": {"allow": ["Bash(ls:*)"]}}`).
		permissions("system/managed-settings.d/a.json", policy.Lists{Deny: []string{"Bash(sudo:*)"}}).
		permissions(userSettings, policy.Lists{Allow: []string{"Bash(make:*)"}}).
		put("system/requirements.toml", "[rules]\nprefix_rules = [{pattern = [{token = 'git'}, {any_of = ['push', 'gc']}], decision = 'prompt'}]")
	assert.Equal(t, config.Rules{Allow: []string{"ls *"}, Deny: []string{"sudo *"}}, h.read("claude").User.Commands)
	assert.Equal(t, config.Rules{Ask: []string{"git push *", "git gc *"}}, h.read("codex").User.Commands)
}

func TestCodex(t *testing.T) {
	result := newHome(t).put(userRules, `
for tool in ["npm", "pnpm"]:
    prefix_rule(pattern = [tool, ["test", "ci"]], match = [tool + " test"])
prefix_rule(["rm"])
prefix_rule(["rm", "-rf", "*"], "forbidden")
prefix_rule(["bash", "-lc", "make && ship"])
prefix_rule(["bash", "-lc", "ls"])
prefix_rule(["echo", "a b", "$x"], decision = "prompt", justification = "why")
network_rule(host = "a.example", protocol = "https", decision = "allow")
network_rule(host = "b.example:80", protocol = "http", decision = "deny")
network_rule(host = "c.example", protocol = "socks5_tcp", decision = "allow")
host_executable(name = "git", paths = ["/opt/git"])
`).read("codex")
	assert.Equal(t, config.Patterns{
		Commands: config.Rules{Allow: []string{"npm test *", "npm ci *", "pnpm test *", "pnpm ci *", "bash -lc ls"}, Ask: []string{"echo 'a b' '$x' *"}},
		Hosts:    config.Rules{Allow: []string{"a.example:443"}, Deny: []string{"b.example"}},
	}, result.User)
	assert.Equal(t, []string{"rm", "rm -rf '*'", "bash -lc 'make && ship'", "socks5_tcp://c.example", "host_executable git"}, skippedRules(result))
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	for _, c := range []struct{ client, file, text string }{
		{"claude", userSettings, "// Mine.\n{\"permissions\": {\n\t\"deny\": [\"Bash(café:*)\", /* more */],\n}}\n"},
		{"codex", userRules, "# Mine.\nif True:\n    prefix_rule(\n        [\"café\"], \"forbidden\",\n    )\n"},
	} {
		wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(c.text)
		require.NoError(t, err)
		for _, text := range []string{c.text, "\ufeff" + c.text, strings.ReplaceAll(c.text, "\n", "\r\n"), strings.TrimSpace(c.text), wide} {
			assert.Equal(t, []string{"café *"}, newHome(t).put(c.file, text).read(c.client).User.Commands.Deny, "%q", text)
		}
		for _, text := range []string{strings.ReplaceAll(c.text, "é", "\xe9"), wide[2:]} {
			_, err := newHome(t).put(c.file, text).try(c.client)
			require.ErrorContains(t, err, "save the file as UTF-8")
		}
		assert.Zero(t, newHome(t).put(c.file, "").read(c.client).User)
	}
}

func TestABadFileFailsTheImport(t *testing.T) {
	for _, c := range []struct{ client, file, text, want string }{
		{"claude", userSettings, "{\n\"permissions\": {", "line 2"},
		{"claude", userSettings, `{"permissions": {"deny": "Bash(a), Bash(b)"}}`, "permissions.deny must be a list"},
		{"claude", userSettings, `{"permissions": {"deny": [["Bash"]]}}`, "permissions.deny must be a list"},
		{"claude", userSettings, `{"permissions": ["Bash"]}`, "permissions must be an object"},
		{"codex", userRules, "\nprefix_rule([\"a\"], \"deny\")", `line 2: there is no decision "deny"`},
		{"codex", userRules, "prefix_rule([1])", "int"},
		{"codex", userRules, "prefix_rule([])", "empty"},
		{"codex", userRules, "x = 1\nprefix_rule([f\"{x}\"])", "f-string"},
		{"codex", userRules, "load(\"other.rules\", \"x\")", "load"},
		{"codex", userRules, "for i in range(1000000000):\n  pass", "too many steps"},
		{"codex", userRules, `prefix_rule([["a", "b"]] * 60)`, "more than 5000 rules"},
	} {
		_, err := newHome(t).put(c.file, c.text).try(c.client)
		require.ErrorIs(t, err, errs.InvalidArgument, c.text)
		require.ErrorContains(t, err, c.file)
		require.ErrorContains(t, err, c.want)
	}
}
