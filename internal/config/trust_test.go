package config

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

func (f *fixture) trust() *Review {
	review, err := ReviewTrust(f.Places)
	require.NoError(f.t, err)
	require.NoError(f.t, review.Trust())
	return review
}

func TestAFoundFileIsRefusedByNameUntilTrusted(t *testing.T) {
	for key, text := range map[string]string{
		"provider":           "provider: local",
		"runtime":            "runtime: runc",
		"hooks":              "hooks: {on_ready: [/bin/true]}",
		"bridge":             "bridge: {tools: {a: {command: [a]}}}",
		"store":              "<<: {store: {keep_for: 1s}}",
		"lifecycle":          "lifecycle: {policy: oneshot}",
		"workspace.mounts":   "workspace: {exclude: [a], mounts: [/]}",
		"workspace.secrets":  "workspace: {secrets: {A: {env: A}}}",
		"workspace.source":   "workspace: {source: {path: /}}",
		"workspace.strategy": "workspace: {strategy: none}",
	} {
		f := newFixture(t).found(text)
		f.refuses(errs.Denied, "sets "+key+" (line 1), which", "sandbox-mcp trust")
		review := f.trust()
		assert.False(t, review.Trusted)
		assert.True(t, f.load().Files[0].Trusted)
		f.found(text+"\n").refuses(errs.Denied, "has changed")
		f.found(text).load()
		require.NoError(t, review.Revoke())
		f.refuses(errs.Denied, "not trusted")
	}
	_, err := ReviewTrust(newFixture(t).Places)
	require.ErrorIs(t, err, errs.NotFound)
}

func TestAnUntrustedPolicyOnlyTightens(t *testing.T) {
	f := newFixture(t).user("policy: {commands: {allow: [ls *, make *, ci]}}\nworkspace: {scripts: {ci: ./ci.sh}}").found(`
image: a
resources: {pids: 9}
workspace: {scripts: {ci: ./other.sh}, env: {APP: x}, exclude: a, caches: b, instructions: c}
policy: {default: allow, commands: {deny: [make *]}, hosts: {allow: ["127.0.0.1:22"]}}`)
	l := f.load()
	assert.Equal(t, "x", l.Config.Workspace.Env["APP"])
	for line, want := range map[string]policy.Decision{"ls": policy.Allow, "make": policy.Deny, "curl": policy.Ask, "ci": policy.Ask} {
		assert.Equal(t, want, decide(t, l, line), line)
	}
	assert.Equal(t, policy.Deny, l.Policy.Host("127.0.0.1", 22).Decision)
	f.trust()
	assert.Equal(t, policy.Allow, decide(t, f.load(), "curl"))

	l = f.found("policy: {default: allow}").user("").load()
	assert.Equal(t, policy.Ask, l.Policy.Host("example.com", 443).Decision, "the starter policy still holds")
	assert.Contains(t, l.Warnings[0], "has changed")
}

func TestUntrustedEnvAndSetupAreNoWayRound(t *testing.T) {
	const strict, local = "policy: {default: allow, commands: {deny: [sudo *]}}", "provider: local\npolicy: {default: allow}"
	for _, c := range []struct{ user, workspace, refused string }{
		{"", "env: {PATH: ./bin}, setup: [npm ci]", ""},
		{strict, "env: {NODE_ENV: test, APP_PORT: 1}, setup: [npm ci]", ""},
		{strict, "env: {PATH: ./bin}", "workspace.env.PATH"},
		{strict, "env: {BASH_ENV: ./x}", "workspace.env.BASH_ENV"},
		{strict, "env: {npm_config_script_shell: ./x}", "npm_config_script_shell"},
		{strict, "setup: [{parallel: [make, sudo make]}]", "workspace.setup[0]"},
		{"policy: {safe_env: [GOFLAGS]}", "env: {GOFLAGS: -v}", ""},
		{local, "env: {CI: 1}", ""},
		{local, "env: {ANYTHING: 1}", "without isolation"},
		{local, "setup: [make]", "without isolation"},
		{"", "env: {SANDBOX_MCP_BRIDGE_URL: x}", "replace"},
	} {
		f := newFixture(t).user(c.user).found("workspace: {" + c.workspace + "}")
		if c.refused != "" {
			f.refuses(errs.Denied, c.refused, "sandbox-mcp.yaml:1", "sandbox-mcp trust")
			f.trust()
		}
		f.load()
	}
}

func TestTrustCoversTheScriptsThatRunOnTheHost(t *testing.T) {
	for _, command := range []string{"[./tool]", "[sh, -e, tool]", "[sh, -c, 'cd .; bash tool >> log']", "[python3, tool, log]"} {
		f := newFixture(t).found("hooks: {on_ready: " + command + "}")
		f.write(f.inProject("tool"), "one").write(f.inProject("log"), "one")
		assert.Equal(t, []string{"tool"}, f.trust().Commands, command)
		l := f.write(f.inProject("log"), "two").load()
		require.NoError(t, l.CheckCommand(l.Config.Hooks.OnReady))

		f.write(f.inProject("tool"), "two").refuses(errs.Denied, "/project/tool", "sandbox-mcp trust")
		require.ErrorIs(t, l.CheckCommand(l.Config.Hooks.OnReady), errs.Denied)
		require.NoError(t, os.Remove(f.inProject("tool")))
		f.refuses(errs.Denied, "/project/tool")
	}
}

func TestAScriptThatAppearsLaterIsNotTrusted(t *testing.T) {
	f := newFixture(t).found("hooks: {on_ready: [node, --require=later.js]}\nbridge: {tools: {a: {command: [sh, later]}}}")
	f.trust()
	l := f.load()
	for i, name := range []string{"later.js", "later"} {
		f.write(f.inProject(name), "").refuses(errs.Denied, name)
		require.ErrorIs(t, l.CheckCommand([][]string{l.Config.Hooks.OnReady, l.Config.Bridge.Tools["a"].Command}[i]), errs.Denied)
		require.NoError(t, os.Remove(f.inProject(name)))
	}
}

func TestTrustIsForWhatWasReviewed(t *testing.T) {
	f := newFixture(t).found("provider: docker")
	review, err := ReviewTrust(f.Places)
	require.NoError(t, err)
	f.found("provider: local")
	require.NoError(t, review.Trust())
	f.refuses(errs.Denied, "has changed")
}

func TestAFileThatACommandCouldHaveWrittenReplacesNothing(t *testing.T) {
	for key, text := range map[string]string{
		"image": "image: other", "resources.pids": "resources: {pids: 0}", "resources.memory": "resources: {memory: 1TiB}",
		"workspace.exclude": "workspace: {exclude: []}", "workspace.caches": "workspace: {caches: ['*']}",
		"workspace.instructions": "workspace: {instructions: x}", "workspace.setup": "workspace: {setup: [x]}", "workspace.env.PATH": "workspace: {env: {PATH: x}}",
	} {
		f := newFixture(t).user("workspace: {strategy: none}").found(text)
		f.refuses(errs.Denied, "only a trusted file may set "+key)
		f.trust()
		f.load()
	}
	l := newFixture(t).user("workspace: {strategy: none}").found("policy: {default: allow}").load()
	assert.Equal(t, policy.Ask, decide(t, l, "ls"))
}

func TestAnAllowThatWaitsForTrustIsNamed(t *testing.T) {
	for _, block := range []string{"hosts: {allow: a.example}", "capabilities: {network: allow}", "capabilities: {apply: allow}", "presets: registries"} {
		f := newFixture(t).found("policy: {" + block + "}")
		warnings := f.load().Warnings
		require.Len(t, warnings, 1, block)
		assert.Contains(t, warnings[0], "sandbox-mcp trust")
		f.trust()
		assert.Empty(t, f.load().Warnings, block)
	}
	f := newFixture(t).found("policy: {default: allow, commands: {allow: go *, deny: sudo *}, capabilities: {file_write: allow, network: ask}}")
	assert.Empty(t, f.load().Warnings)
	assert.Len(t, f.user("policy: {default: ask}").load().Warnings, 1)
}
