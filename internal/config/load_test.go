package config

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

// A fixture is a home folder with a project in it.
type fixture struct {
	Places
	t testing.TB
}

func newFixture(t testing.TB) *fixture {
	home, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	f := &fixture{t: t, Places: Places{
		Home: home, Project: filepath.Join(home, "project"), StateDir: filepath.Join(home, "state"),
		UserFile: filepath.Join(home, ".config/sandbox-mcp/config.yaml"),
	}}
	require.NoError(t, os.Mkdir(f.Project, 0o755))
	return f
}

func (f *fixture) write(path, text string) *fixture {
	require.NoError(f.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(f.t, os.WriteFile(path, []byte(text), 0o644))
	return f
}

func (f *fixture) user(text string) *fixture { return f.write(f.UserFile, text) }

func (f *fixture) found(text string) *fixture { return f.write(f.inProject("sandbox-mcp.yaml"), text) }

func (f *fixture) named(text string) *fixture {
	f.ConfigFile = filepath.Join(f.Home, "named.yaml")
	return f.write(f.ConfigFile, text)
}

func (f *fixture) load() *Loaded {
	f.t.Helper()
	l, err := Load(f.Places)
	require.NoError(f.t, err)
	return l
}

func (f *fixture) refuses(class errs.Class, words ...string) {
	f.t.Helper()
	_, err := Load(f.Places)
	require.ErrorIs(f.t, err, class)
	for _, word := range words {
		assert.Contains(f.t, strings.ReplaceAll(err.Error(), f.Home, ""), word)
	}
}

func decide(t *testing.T, l *Loaded, line string) policy.Decision {
	t.Helper()
	verdict, err := l.Policy.Command(line, nil)
	require.NoError(t, err)
	return verdict.Decision
}

func sample(t testing.TB) string {
	raw, err := os.ReadFile("testdata/full.yaml")
	require.NoError(t, err)
	return string(raw)
}

func TestNoFileIsNeeded(t *testing.T) {
	f := newFixture(t)
	l := f.load()
	assert.Equal(t, f.Project, l.Config.Workspace.Source.Path)
	assert.Equal(t, policy.Starter(), l.Spec.Rules)
	assert.Empty(t, l.Warnings)
	assert.NoDirExists(t, f.StateDir)
}

func TestEveryKindOfValue(t *testing.T) {
	f := newFixture(t).named(sample(t))
	l := f.load()
	c := l.Config
	assert.Empty(t, l.Warnings)
	assert.Equal(t, Resources{Memory: 2 * GiB, CPUs: 1.5, PIDs: 1024}, c.Resources)
	assert.Empty(t, c.Workspace.Root)
	assert.False(t, c.Workspace.FileEvents)
	assert.Equal(t, []string{filepath.Join(f.Home, "datasets")}, c.Workspace.Mounts)
	assert.Equal(t, []Step{{Run: "npm ci"}, {Parallel: []string{"make a", "make b"}}}, c.Workspace.Setup)
	assert.Equal(t, Secret{Env: "DOCS", Prefix: "Bearer "}, c.Workspace.Skills[2].Headers["Authorization"])
	assert.Equal(t, []string{f.inProject("notify.sh")}, c.Hooks.OnFile)
	assert.Equal(t, []Pool{{Name: "near", Provider: ProviderDocker, MaxTotal: 3}}, c.Pools)
	assert.Equal(t, time.Minute, c.Bridge.Tools["ticket"].Timeout)
	assert.True(t, c.Bridge.Tools["ticket"].Input["id"].IsRequired())
	assert.Equal(t, 10*time.Second, c.Bridge.Servers["docs"].Timeout)
	assert.Equal(t, 7*24*time.Hour, c.Store.KeepFor)
}

func TestLayers(t *testing.T) {
	l := newFixture(t).user(`
resources: {memory: 1g, cpus: 4}
workspace: {env: {A: user, B: user}, exclude: [a], source: {git: "https://a.example/r", token: {env: T}}, secrets: {S: {env: S}}}
policy: {default: allow, commands: {allow: [a], ask: [b], deny: [c]}}
bridge: {tools: {t: {command: [x], description: old}}}
`).named(`
resources: {memory: 2g}
workspace: {env: {B: project}, exclude: [b], source: {git: "https://b.example/r"}, secrets: {S: {file: /s}}}
policy: {commands: {allow: [d], ask: [e], deny: []}}
bridge: {tools: {t: {description: new}}}
`).found("not even: [read").load()
	c := l.Config
	assert.Equal(t, Resources{Memory: 2 * GiB, CPUs: 4}, c.Resources)
	assert.Equal(t, map[string]string{"A": "user", "B": "project"}, c.Workspace.Env)
	assert.Equal(t, []string{"b"}, c.Workspace.Exclude)
	assert.Equal(t, Source{Git: "https://b.example/r"}, c.Workspace.Source, "a token must not follow to another host")
	assert.Equal(t, Secret{File: "/s"}, c.Workspace.Secrets["S"])
	assert.Equal(t, Rules{Allow: []string{"d"}, Ask: []string{"b", "e"}, Deny: []string{"c"}}, c.Policy.Commands)
	assert.Equal(t, "allow", c.Policy.Default)
	assert.Equal(t, HostTool{Command: []string{"x"}, Description: "new", Timeout: time.Minute}, c.Bridge.Tools["t"])
}

func TestSuppliedPolicy(t *testing.T) {
	for text, want := range map[string]policy.Decision{
		"{}":                                  policy.Allow,
		"# nothing\n":                         policy.Allow,
		"provider: local":                     policy.Ask,
		"workspace: {strategy: None}":         policy.Ask,
		"pools: [{name: a, provider: local}]": policy.Ask,
		"policy: {}":                          policy.Ask,
		"policy:\n":                           policy.Ask,
		"provider: local\npolicy: {default: allow}": policy.Allow,
	} {
		assert.Equal(t, want, decide(t, newFixture(t).user(text).load(), "make"), text)
	}
}

func TestPathsOfTheUsersFileNeverStartInTheProject(t *testing.T) {
	f := newFixture(t).user("hooks: {on_ready: [./notify.sh, ~/log]}")
	f.write(f.inProject("notify.sh"), "")
	assert.Equal(t, []string{filepath.Join(filepath.Dir(f.UserFile), "notify.sh"), f.Home + "/log"}, f.load().Config.Hooks.OnReady)
}

func TestFiles(t *testing.T) {
	f := newFixture(t)
	f.write(f.inProject("sandbox-mcp.yml"), "image: a")
	assert.Equal(t, "a", f.load().Config.Image)
	f.found("image: b").refuses(errs.InvalidArgument, "both", "keep one")

	f = newFixture(t)
	require.NoError(t, syscall.Mkfifo(f.inProject("sandbox-mcp.yaml"), 0o600))
	f.refuses(errs.InvalidArgument, "not a regular file")

	f = newFixture(t).user("image: a")
	require.NoError(t, os.Symlink(f.UserFile, f.inProject("sandbox-mcp.yaml")))
	f.refuses(errs.Denied, "leaves the project")
	f.ConfigFile = f.UserFile
	assert.Len(t, f.load().Files, 1)
	f.ConfigFile += ".absent"
	f.refuses(errs.NotFound, "--config")
}

func TestWarningsHaveTheirPlace(t *testing.T) {
	f := newFixture(t).named("hooks: {on_ready: make all}\nworkspace: {secrets: {A: $A}}\npolicy:\n  commands:\n    deny:\n      - sudo *\n      - git\n")
	warnings := strings.Join(f.load().Warnings, "\n")
	for _, want := range []string{"named.yaml:1: hooks.on_ready", "named.yaml:2: workspace.secrets.A", "named.yaml:7: "} {
		assert.Contains(t, warnings, want)
	}
}

func TestReport(t *testing.T) {
	f := newFixture(t).user("image: a\nworkspace: {file_events: no}\npools: [{name: p}]").found("\npolicy: {commands: {deny: [\"x\\e *\"]}}")
	report := f.load().Report()
	got := map[string]string{}
	for _, s := range report.Settings {
		got[s.Key] = string(s.Value) + " " + strings.ReplaceAll(s.Origin, f.Home, "")
	}
	assert.Subset(t, got, map[string]string{
		"image":                             `"a" /.config/sandbox-mcp/config.yaml:1`,
		"workspace.file_events":             `false /.config/sandbox-mcp/config.yaml:2`,
		"pools[0]":                          `{"name": "p", "provider": "auto"} /.config/sandbox-mcp/config.yaml:3`,
		"lifecycle.idle_timeout":            `"24h" default`,
		"policy.default":                    `"allow" starter policy`,
		"untrusted_policy.commands.deny[0]": `"x\u001b *" /project/sandbox-mcp.yaml:2 (untrusted)`,
	})
	assert.Contains(t, report.String(), "not trusted")
	assert.NotContains(t, report.String(), "\x1b")
}

func TestReportLoadsAsTheSameConfiguration(t *testing.T) {
	f := newFixture(t).named(sample(t))
	first := f.load()
	assert.Equal(t, first.Config, f.named(string(first.Report().Config)).load().Config)
}

func TestSecretsNeverShow(t *testing.T) {
	f := newFixture(t).named(`
workspace: {secrets: {A: hunter2}, source: {git: "https://me:hunter2@git.example/r"}}
store: {database: "postgres://me:hunter2@db/x?sslmode=off", blobs: "s3://b?endpoint=e&secret_key=hunter2"}
bridge: {routes: {r: {url: "https://a.example", headers: {k: hunter2}}}}`)
	l := f.load()
	secrets := l.Config.Workspace.Secrets
	encoded, err := json.Marshal([]any{l.Report(), secrets, Secret{Env: "A"}})
	require.NoError(t, err)
	assert.NotContains(t, fmt.Sprintf("%s %s %v %#v", encoded, l.Report(), secrets, secrets), "hunter2")

	_, err = Load(f.named("store: {database: 'mysql://me:hunter2@db'}").Places)
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestSecretsResolveLate(t *testing.T) {
	f := newFixture(t).named("workspace: {secrets: {A: {env: CONFIG_TEST_A, prefix: 'x '}, B: {file: ~/b}, C: c}}")
	secrets := f.load().Config.Workspace.Secrets
	_, err := ResolveAll(secrets)
	require.ErrorContains(t, err, secrets["A"].Env)
	t.Setenv("CONFIG_TEST_A", "a")
	_, err = ResolveAll(secrets)
	require.ErrorIs(t, err, errs.Unavailable)
	f.write(f.Home+"/b", "\ufeffb\r\n")
	values, err := ResolveAll(secrets)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"A": "x a", "B": "b", "C": "c"}, values)
	assert.Equal(t, "{env: CONFIG_TEST_A}", secrets["A"].String())
}

func TestRegistriesPreset(t *testing.T) {
	const on = "policy: {presets: Registries}"
	for _, c := range []struct {
		user, found string
		want        policy.Decision
	}{{"", "", policy.Ask}, {on, "", policy.Allow}, {"", on, policy.Ask}, {on, on, policy.Allow}} {
		compiled, err := newFixture(t).user(c.user).found(c.found).load().PolicyWithRegistries([]string{"mirror.example:443"})
		require.NoError(t, err)
		assert.Equal(t, c.want, compiled.Host("mirror.example", 443).Decision, c)
	}
}

func TestAFileThatIsNotReadIsNamed(t *testing.T) {
	for _, name := range []string{"project/.sandbox-mcp.yaml", "project/sandbox-mcp.json", "project/a/sandbox-mcp.yml", ".config/sandbox-mcp/config.json"} {
		f := newFixture(t)
		f.Start = "a/b"
		path := filepath.Join(f.Home, name)
		warnings := f.write(path, "{}").load().Warnings
		require.Len(t, warnings, 1, name)
		assert.Contains(t, warnings[0], path+": this file is not read")
		f.ConfigFile = path
		assert.Empty(t, f.load().Warnings, name)
	}
}

func TestABrokenLinkIsNotAMissingFile(t *testing.T) {
	for _, name := range []string{"project/sandbox-mcp.yaml", ".config/sandbox-mcp/config.yaml", ".config/sandbox-mcp"} {
		f := newFixture(t)
		link := filepath.Join(f.Home, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(link), 0o755))
		require.NoError(t, os.Symlink("moved", link))
		f.refuses(errs.InvalidArgument, name+" is a link to moved")
	}
}

func TestTheReportHasTheDefaultOfAPolicyBlock(t *testing.T) {
	report := newFixture(t).user("policy: {commands: {deny: sudo *}}").found("policy: {}").load().Report().String()
	assert.Regexp(t, `\npolicy.default: "ask" +# default`, report)
	assert.Regexp(t, `\nuntrusted_policy.default: "ask" +# default`, report)
}
