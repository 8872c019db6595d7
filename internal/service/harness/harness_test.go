package harness

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/gittest"
)

// fakeProgram records its calls, and fails for a plugin named broken.
const fakeProgram = `#!/bin/sh
case "$*" in
--version) echo "${VERSION:-9.0.0}"; exit ;;
*app-server) echo '{"id":2,"result":{"data":[{"hooks":[{"source":"'${SOURCE:-sessionFlags}'","tool":"sandbox_permission"}]}]}}'; exit ;;
esac
echo "$*" >> "$HOME/calls"
case "$*" in *broken*) echo no such plugin; exit 3; esac
`

// A fixture is a real guest, whose PATH has only fakes of the harnesses.
type fixture struct {
	t               *testing.T
	home, root, bin string
	userHome        string // on the host
	opened          map[string]config.Route
	request         Request
}

func newFixture(t *testing.T, yaml string) *fixture {
	f := &fixture{t: t, home: t.TempDir(), root: t.TempDir(), bin: t.TempDir(), userHome: t.TempDir(), opened: map[string]config.Route{}}
	for _, name := range []string{"CLAUDE_CONFIG_DIR", "CODEX_HOME", "OPENCODE_CONFIG_DIR", "XDG_CONFIG_HOME"} {
		t.Setenv(name, "")
	}
	var cleared []string
	for _, a := range []api{anthropic(), openAI()} {
		for _, name := range append(a.otherKeys, a.keyVariable, a.urlVariable) {
			t.Setenv(name, "")
			cleared = append(cleared, name+"=")
		}
	}
	for _, name := range Names() {
		put(t, filepath.Join(f.bin, name), fakeProgram)
	}
	f.request = Request{
		Session: guesttest.Start(t, f.root), Root: f.root, ApprovalWait: time.Minute, Progress: func(string) {},
		Command: wire.ExecRequest{Env: []string{
			"HOME=" + f.home, "PATH=" + f.bin, "CLAUDE_CONFIG_DIR=", "CODEX_HOME=", "OPENCODE_CONFIG_DIR=",
			bridgeURLVariable + "=http://127.0.0.1:1/mcp", bridgeTokenVariable + "=bridge-token",
			"SANDBOX_MCP_ROUTE_ANTHROPIC=http://127.0.0.1:1/a", "SANDBOX_MCP_ROUTE_OPENAI=http://127.0.0.1:1/o",
		}},
		OpenRoute: func(name string, route config.Route) (string, error) {
			f.opened[name] = route
			return "http://127.0.0.1:2/" + name, nil
		},
	}
	f.request.Command.Env = append(f.request.Command.Env, cleared...)
	f.configure(yaml)
	return f
}

func put(t *testing.T, name, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
	require.NoError(t, os.WriteFile(name, []byte(content), 0o755))
}

func (f *fixture) configure(yaml string) {
	places := config.Places{Project: f.root, Home: f.userHome, StateDir: f.t.TempDir(), ConfigFile: filepath.Join(f.t.TempDir(), "config.yaml")}
	put(f.t, places.ConfigFile, yaml)
	var err error
	f.request.Config, err = config.Load(places)
	require.NoError(f.t, err)
}

func (f *fixture) try(name string, args ...string) (Launch, error) {
	h, err := Find(name)
	require.NoError(f.t, err)
	f.request.Args = args
	return h.Prepare(f.t.Context(), f.request)
}

func (f *fixture) prepare(name string, args ...string) Launch {
	f.t.Helper()
	launch, err := f.try(name, args...)
	require.NoError(f.t, err)
	return launch
}

// files maps each path in the home folder to its content, or a link's target.
func (f *fixture) files() map[string]string {
	home, found := os.DirFS(f.home), map[string]string{}
	require.NoError(f.t, fs.WalkDir(home, ".", func(name string, entry fs.DirEntry, err error) error {
		var content []byte
		switch {
		case err != nil || entry.IsDir():
		case entry.Type() == fs.ModeSymlink:
			found[name], err = fs.ReadLink(home, name)
		default:
			content, err = fs.ReadFile(home, name)
			found[name] = string(content)
		}
		return err
	}))
	return found
}

func everything(launch Launch) string {
	return strings.Join(slices.Concat(launch.Command.Argv, launch.Command.Env), "\n")
}

func TestProjectsIntoEachHarnessOwnFolder(t *testing.T) {
	for _, h := range all() {
		t.Run(h.Name, func(t *testing.T) {
			f := newFixture(t, `workspace:
  instructions: Be brief.
  skills: [{file: review.md, content: a}, {file: review/more.txt, content: b}, {file: SKILL.md, content: c}, {file: ~/.toolrc, content: d}]`)
			put(t, filepath.Join(f.home, h.UsualFolder, h.instructionsFile), "From the image.\n")
			launch := f.prepare(h.Name, "one", "two words")
			assert.Equal(t, []string{"one", "two words"}, launch.Command.Argv[len(launch.Command.Argv)-2:])
			assert.Subset(t, f.files(), map[string]string{
				h.UsualFolder + "/" + h.instructionsFile:     "From the image.\n\nBe brief.\n",
				h.UsualFolder + "/skills/review/SKILL.md":    "a",
				h.UsualFolder + "/skills/review/more.txt":    "b",
				h.UsualFolder + "/skills/workspace/SKILL.md": "c",
				".toolrc": "d",
			})
			inWorkspace, err := os.ReadDir(f.root)
			require.NoError(t, err)
			assert.Empty(t, inWorkspace)
		})
	}
}

func TestProjectsOnceForEachDefinition(t *testing.T) {
	f := newFixture(t, "workspace: {plugins: [org/market, lint@market, 'codex:theirs', 'claude:ours'], skills: [{file: a, content: first}]}")
	f.prepare("claude")
	put(t, filepath.Join(f.home, ".claude/skills/a/SKILL.md"), "edited")
	put(t, filepath.Join(f.home, ".claude.json"), "logged in")
	f.prepare("claude")
	assert.Equal(t, "plugin marketplace add -- org/market\nplugin install -- lint@market\nplugin install -- ours\n", f.files()["calls"])
	assert.Equal(t, "edited", f.files()[".claude/skills/a/SKILL.md"])

	f.configure("workspace: {skills: [{file: a, content: second}]}")
	f.prepare("claude")
	assert.Subset(t, f.files(), map[string]string{".claude/skills/a/SKILL.md": "second", ".claude.json": "logged in"})
}

func TestANewDefinitionLeavesNothingOfTheOld(t *testing.T) {
	f := newFixture(t, "workspace: {instructions: Old., plugins: [old, both], skills: [{file: old, content: x}]}")
	put(t, filepath.Join(f.home, ".claude/CLAUDE.md"), "Mine.\n")
	put(t, filepath.Join(f.home, ".claude/skills/mine/SKILL.md"), "mine")
	f.prepare("claude")
	f.configure("workspace: {instructions: New., plugins: [both], skills: [{file: new, content: y}]}")
	f.prepare("claude")
	assert.NotContains(t, f.files(), ".claude/skills/old/SKILL.md")
	assert.Subset(t, f.files(), map[string]string{
		".claude/CLAUDE.md": "Mine.\n\nNew.\n", ".claude/skills/mine/SKILL.md": "mine", ".claude/skills/new/SKILL.md": "y",
		"calls": "plugin install -- old\nplugin install -- both\nplugin uninstall -- old\n",
	})
}

func TestAFailedProjectionIsTriedAgain(t *testing.T) {
	f := newFixture(t, "workspace: {instructions: Once., plugins: [broken]}")
	for range 2 {
		_, err := f.try("codex")
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, "no such plugin")
	}
	assert.Equal(t, "Once.\n", f.files()[".codex/AGENTS.md"])
}

func TestSecretsAreFreshAndOnlyInTheEnvironment(t *testing.T) {
	f := newFixture(t, `workspace: {skills: [{mcp: docs, url: "https://docs.example.com", headers: {Authorization: {env: DOCS_KEY, prefix: "Bearer "}}}]}`)
	for _, name := range Names() {
		for _, secret := range []string{"secret-one", "secret-two"} {
			t.Setenv("DOCS_KEY", secret)
			launch := f.prepare(name)
			assert.Contains(t, launch.Command.Env, "SANDBOX_MCP_SKILL_0_SECRET_0=Bearer "+secret)
			assert.Contains(t, launch.Command.Secrets, secret)
			visible := encode(launch.Command.Argv) + encode(f.files())
			assert.NotContains(t, visible, secret)
			assert.NotContains(t, visible, "bridge-token")
			assert.Contains(t, everything(launch)+encode(f.files()), "https://docs.example.com")
		}
	}
}

func TestRepositoriesOfSkills(t *testing.T) {
	gittest.Isolate(t)
	repository := func(name string, files ...string) string {
		dir := filepath.Join(t.TempDir(), name)
		for _, file := range files {
			put(t, filepath.Join(dir, file), name)
		}
		require.NoError(t, os.Symlink("/etc/hostname", filepath.Join(dir, "link")))
		gittest.Sh(t, dir, "git init -q; git add .; git commit -qm Start")
		return "{git: 'file://" + dir + "'},"
	}
	f := newFixture(t, "workspace: {skills: ["+repository("single.git", "SKILL.md", "bin/run")+
		repository("many", "README.md", "skills/a/SKILL.md", "skills/a/inner/SKILL.md", "skills/single/SKILL.md")+repository("plain", "notes")+"]}")
	launch := f.prepare("opencode")
	skills := map[string]string{}
	for name, content := range f.files() {
		if name, ok := strings.CutPrefix(name, ".config/opencode/skills/"); ok {
			skills[name] = content
		}
	}
	assert.Equal(t, map[string]string{
		"single/SKILL.md": "single.git", "single/bin/run": "single.git", "single/link": "/etc/hostname",
		"a/SKILL.md": "many", "a/inner/SKILL.md": "many", "plain/notes": "plain", "plain/link": "/etc/hostname",
	}, skills)
	info, err := os.Stat(filepath.Join(f.home, ".config/opencode/skills/single/bin/run"))
	require.NoError(t, err)
	assert.NotZero(t, info.Mode()&0o100)
	assert.Len(t, launch.Notices, 3, "no key, a name that is taken, and no manifest")
}

func TestRefusals(t *testing.T) {
	for yaml, want := range map[string]string{
		"workspace: {skills: [{file: ../../x}]}":                                               "no place for a skill",
		"workspace: {skills: [{file: /etc/x}]}":                                                "no place for a skill",
		"workspace: {skills: [{mcp: sandbox, url: 'http://a'}]}":                               "cannot be named",
		"workspace: {skills: [{mcp: a.b, url: 'http://a'}]}":                                   "cannot be named",
		"workspace: {skills: [{mcp: a, url: 'http://a', headers: {K: {env: UNSET_IN_TEST}}}]}": "UNSET_IN_TEST",
		"workspace: {skills: [{git: 'file:///no/such/repository'}]}":                           "workspace.skills[0]: clone",
	} {
		f := newFixture(t, yaml)
		_, err := f.try("claude")
		require.ErrorContains(t, err, want)
		assert.Empty(t, f.files())
	}
	f := newFixture(t, "{}")
	_, err := f.try("claude", "-p", "--settings=x")
	require.ErrorContains(t, err, "--settings would keep the policy")
	f.prepare("claude", "-p", "--", "--settings")

	require.NoError(t, os.Remove(filepath.Join(f.bin, "codex")))
	_, err = f.try("codex")
	require.ErrorContains(t, err, "npm install -g @openai/codex")

	f.request.Command.Env = append(f.request.Command.Env, "HOME="+f.root)
	_, err = f.try("claude")
	require.ErrorContains(t, err, "outside the workspace")

	_, err = Find("vim")
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func TestRoutesLeadToTheModel(t *testing.T) {
	f := newFixture(t, "bridge: {routes: {anthropic: {url: 'https://a.example.com'}, openai: {url: 'https://o.example.com/v1'}}}")
	assert.Contains(t, f.prepare("claude").Command.Env, "ANTHROPIC_BASE_URL=http://127.0.0.1:1/a")
	assert.Contains(t, everything(f.prepare("codex")), `base_url="http://127.0.0.1:1/o"`)
	assert.Contains(t, everything(f.prepare("opencode")), `"baseURL":"http://127.0.0.1:1/a/v1"`)

	f.request.Command.Env = append(f.request.Command.Env, "ANTHROPIC_BASE_URL=https://mine.example.com")
	assert.NotContains(t, everything(f.prepare("claude")), placeholderKey)
}

func TestARouteWithoutItsKeyIsPointedOut(t *testing.T) {
	f := newFixture(t, "bridge: {routes: {anthropic: {url: 'https://a.example.com', headers: {x-api-key: {env: TEST_UNSET_KEY}}}}}")
	assert.Contains(t, strings.Join(f.prepare("claude").Notices, ""), "TEST_UNSET_KEY")
}

func TestCodexFetchesNoCatalogueUnasked(t *testing.T) {
	f := newFixture(t, "{}")
	assert.Contains(t, everything(f.prepare("codex")), "features.plugins=false")
	f.configure("workspace: {plugins: ['codex:lint@team']}")
	assert.NotContains(t, everything(f.prepare("codex")), "features.plugins=false")
}

func TestClaudeCodeAsksByHookOnATerminal(t *testing.T) {
	f := newFixture(t, "{}")
	f.request.Command.TTY = true
	assert.Contains(t, everything(f.prepare("claude")), "PreToolUse")
	assert.Contains(t, everything(f.prepare("claude", "-p")), "--permission-prompt-tool")
	_, err := f.try("claude", "--bare")
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func TestAHarnessThatWouldNotAskIsNotStarted(t *testing.T) {
	f := newFixture(t, "{}")
	for _, args := range [][]string{
		{"codex", "--disable", "hooks"}, {"codex", "exec", "-c", "features.hooks=false"}, {"codex", "--config=hooks.PreToolUse=[]"},
		{"opencode", "--pure"}, {"claude", "-p", "--permission-mode=plan", "--bare"},
	} {
		_, err := f.try(args[0], args[1:]...)
		require.ErrorContains(t, err, "would keep the policy", args)
	}
	f.prepare("codex", "-c", "features.plugins=true", "exec", "hooks are broken")

	f.request.Command.Env = append(f.request.Command.Env, "SOURCE=project")
	_, err := f.try("codex")
	require.ErrorContains(t, err, "does not load the hook")

	f.request.Command.Env = append(f.request.Command.Env, "VERSION=0.99.0")
	_, err = f.try("codex")
	require.ErrorContains(t, err, "too old")
	put(t, filepath.Join(f.root, ".claude/settings.json"), `{"permissions":{"defaultMode":"plan"}}`)
	_, err = f.try("claude", "-p")
	require.ErrorContains(t, err, "too old", "plan mode needs the hook")
}

func TestAKeyInTheEnvironmentBecomesARoute(t *testing.T) {
	f := newFixture(t, "{}")
	t.Setenv("ANTHROPIC_API_KEY", subscriptionPrefix+"01-made-up")
	for _, name := range Names() {
		assert.Contains(t, strings.Join(f.prepare(name).Notices, ""), "`sandbox-mcp with")
	}
	assert.Empty(t, f.opened)
	put(t, filepath.Join(f.home, ".codex/auth.json"), "{}")
	assert.Empty(t, f.prepare("codex").Notices, "the user has logged in inside")

	t.Setenv("ANTHROPIC_API_KEY", "made-up-key")
	t.Setenv("ANTHROPIC_BASE_URL", "https://gateway.example.com/anthropic")
	launch := f.prepare("opencode")
	assert.Empty(t, launch.Notices)
	assert.Equal(t, "https://gateway.example.com/anthropic", f.opened["anthropic"].URL)
	assert.Contains(t, everything(launch), `"baseURL":"http://127.0.0.1:2/anthropic/v1"`)
	assert.NotContains(t, everything(launch)+encode(launch.Command.Secrets), "made-up-key")

	t.Setenv("ANTHROPIC_BASE_URL", "gateway.example.com")
	_, err := f.try("claude")
	require.ErrorContains(t, err, "ANTHROPIC_BASE_URL is not")
	f.configure("bridge: {routes: {anthropic: {url: 'https://a.example.com'}}}")
	assert.Contains(t, f.prepare("claude").Command.Env, "ANTHROPIC_BASE_URL=http://127.0.0.1:1/a")
}

func TestBringsTheUsersOwnFilesAndNoCredentials(t *testing.T) {
	f := newFixture(t, "workspace: {instructions: Configured.}")
	for name, content := range map[string]string{
		"dotfiles/CLAUDE.md": "See @style.md, @~/notes/more.md and @.credentials.json", ".claude/style.md": "@CLAUDE.md", "notes/more.md": "more",
		".claude/rules/go/a.md": "rule", "dotfiles/review/SKILL.md": "skill", "dotfiles/review/bin/get-token.sh": "script",
		".claude/.credentials.json": "private", ".claude/settings.json": "private", ".claude/rules/data.json": "private",
		".claude/skills/loose.json": "private", "dotfiles/review/.env": "private", "dotfiles/review/token.json": "private", "keys/plain": "private",
	} {
		put(t, filepath.Join(f.userHome, name), content)
	}
	for name, target := range map[string]string{
		".claude/CLAUDE.md": "dotfiles/CLAUDE.md", ".claude/skills/review": "dotfiles/review", ".claude/skills/keys": "keys", ".claude/rules/go/up": ".claude/rules",
		"dotfiles/review/login.md": ".claude/.credentials.json", "dotfiles/review/more": "keys", ".claude/rules/login.md": ".claude/.credentials.json",
	} {
		require.NoError(t, os.Symlink(filepath.Join(f.userHome, target), filepath.Join(f.userHome, name)))
	}
	assert.Contains(t, strings.Join(f.prepare("claude").Notices, ""), "token.json (named like a credential)")
	assert.Subset(t, f.files(), map[string]string{
		".claude/CLAUDE.md": "See @style.md, @~/notes/more.md and @.credentials.json\n\nConfigured.\n", ".claude/style.md": "@CLAUDE.md", "notes/more.md": "more",
		".claude/rules/go/a.md": "rule", ".claude/skills/review/SKILL.md": "skill", ".claude/skills/review/bin/get-token.sh": "script",
	})
	assert.NotContains(t, encode(f.files()), "private")
	info, err := os.Stat(filepath.Join(f.home, ".claude/skills/review/bin/get-token.sh"))
	require.NoError(t, err)
	assert.NotZero(t, info.Mode()&0o100)

	require.NoError(t, os.Remove(filepath.Join(f.userHome, ".claude/skills/review")))
	f.prepare("claude")
	assert.NotContains(t, f.files(), ".claude/skills/review/SKILL.md")
}
