package install

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

func newRequest(t *testing.T, client, scope string) Request {
	t.Helper()
	return Request{
		Client: client, Scope: scope, Binary: "/opt/my tools/sandbox-mcp", Tools: []string{"exec", "apply"},
		Places: config.Places{Home: t.TempDir(), Project: t.TempDir(), StateDir: t.TempDir()},
	}
}

func run(t *testing.T, r Request) *Plan {
	t.Helper()
	plan, err := Prepare(r)
	require.NoError(t, err)
	require.NoError(t, plan.Apply())
	return plan
}

func removal(r Request) Request {
	r.Remove, r.Exclusive = true, false
	return r
}

func put(t *testing.T, path, content string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func read(t *testing.T, path string) string {
	t.Helper()
	raw, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(raw)
}

// files returns every file of the home folder and the project, by path.
func files(t *testing.T, r Request) map[string]string {
	t.Helper()
	found := map[string]string{}
	for _, root := range []string{r.Places.Home, r.Places.Project} {
		require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				found[path] = read(t, path)
			}
			return err
		}))
	}
	return found
}

func TestEachClientsFileAndKey(t *testing.T) {
	vscodeFile := ".config/Code/User/mcp.json"
	if runtime.GOOS == "darwin" {
		vscodeFile = "Library/Application Support/Code/User/mcp.json"
	}
	places := map[string][3]string{
		"claude":   {".claude.json", ".mcp.json", "mcpServers"},
		"codex":    {".codex/config.toml", ".codex/config.toml", "mcp_servers"},
		"cursor":   {".cursor/mcp.json", ".cursor/mcp.json", "mcpServers"},
		"gemini":   {".gemini/settings.json", ".gemini/settings.json", "mcpServers"},
		"opencode": {".config/opencode/opencode.json", "opencode.json", "mcp"},
		"vscode":   {vscodeFile, ".vscode/mcp.json", "servers"},
		"zed":      {".config/zed/settings.json", ".zed/settings.json", "context_servers"},
	}
	for _, name := range Clients() {
		for i, scope := range []string{ScopeUser, ScopeProject} {
			r := newRequest(t, name, scope)
			file := run(t, r).Files[0]
			assert.Equal(t, filepath.Join([]string{r.Places.Home, r.Places.Project}[i], places[name][i]), file.Path)
			entry := splice.Path{places[name][2], "sandbox"}
			words := append(file.doc.Words(entry.Key("command")), file.doc.Words(entry.Key("args"))...)
			assert.Equal(t, []string{r.Binary, "serve", "--state-dir", r.Places.StateDir}, words[:4], name)
		}
	}
}

func TestRepeatAndRemoveLeaveNoTrace(t *testing.T) {
	starts := map[string][2]string{
		"no file":  {},
		"comments": {"// mine\n{\n    \"theme\": \"dark\", // why\n}\n", "# mine\nmodel = \"x\" # why\n"},
		"own choices": {
			`{"permissions": {"deny": ["Read"]}, "tools": {"exclude": ["glob"]}, "agent": {"default_profile": "ask"}, "permission": {"bash": {"git *": "allow"}, "edit": "deny"}}`,
			"approval_policy = 'never'\r\n[features]\r\nshell_tool = true # mine\r\n\r\n[mcp_servers.other]\r\ncommand = 'x'",
		},
	}
	for _, name := range Clients() {
		for _, scope := range []string{ScopeUser, ScopeProject} {
			for start, content := range starts {
				t.Run(name+"/"+scope+"/"+start, func(t *testing.T) {
					r := newRequest(t, name, scope)
					r.Exclusive = true
					plan, err := Prepare(r)
					require.NoError(t, err)
					require.Empty(t, files(t, r), "a plan writes nothing")
					for _, file := range plan.Files {
						if strings.HasSuffix(file.Path, ".toml") && content[1] != "" {
							put(t, file.Path, content[1])
						} else if content[0] != "" {
							put(t, file.Path, content[0])
						}
					}
					before := files(t, r)
					run(t, r)
					once := files(t, r)
					require.NotEqual(t, before, once)
					assert.Equal(t, Unchanged, run(t, r).Files[0].Operation)
					assert.Equal(t, once, files(t, r))
					for range 2 {
						run(t, removal(r))
						assert.Equal(t, before, files(t, r))
					}
				})
			}
		}
	}
}

func TestExclusive(t *testing.T) {
	for name, want := range map[string]string{
		"claude": `"deny": ["Bash", "Edit", "Write"`, "codex": "[features]\nshell_tool = false", "gemini": `toolName = ["run_shell_command"`,
		"cursor":   `"deny": ["Shell(*)"`,
		"opencode": `"bash": "deny"`, "zed": `"default_profile": "sandbox"`,
	} {
		r := newRequest(t, name, ScopeUser)
		r.Exclusive = true
		run(t, r)
		assert.Contains(t, everything(t, r), want)
	}
	r := newRequest(t, "vscode", ScopeUser)
	r.Exclusive = true
	assert.Contains(t, run(t, r).Notes[1], "no setting")
}

// everything returns the text of all the client's files.
func everything(t *testing.T, r Request) string {
	t.Helper()
	return strings.Join(slices.Collect(maps.Values(files(t, r))), "\n")
}

func TestTheClientNeitherAsksNorGivesUp(t *testing.T) {
	for name, wanted := range map[string][]string{
		"claude":   {`"allow": ["mcp__sandbox"]`},
		"codex":    {`default_tools_approval_mode = "approve"`, "tool_timeout_sec = 3600", `"AWS_PROFILE"`, `"PGSSLMODE"`, `"DOCKER_TLS"`},
		"cursor":   {`"allow": ["Mcp(sandbox:*)"]`, `"deny": []`},
		"gemini":   {`"trust": true`, `"timeout": 3600000`},
		"opencode": {`"timeout": 3600000`},
		"zed":      {`"mcp:sandbox:apply": {`, `"default": "allow"`, `"timeout": 600`},
	} {
		r := newRequest(t, name, ScopeUser)
		run(t, r)
		for _, want := range wanted {
			assert.Contains(t, everything(t, r), want, name)
		}
		assert.NotContains(t, everything(t, r), "--scratch")
	}
}

func TestTheUsersOwnPermissionsStay(t *testing.T) {
	for name, own := range map[string][2]string{
		"claude": {".claude/settings.json", `{"permissions": {"allow": ["mcp__sandbox"]}}`},
		"zed":    {".config/zed/settings.json", `{"agent": {"tool_permissions": {"tools": {"mcp:sandbox:exec": {"default": "confirm"}}}}}`},
	} {
		r := newRequest(t, name, ScopeUser)
		path := put(t, filepath.Join(r.Places.Home, own[0]), own[1])
		run(t, r)
		assert.Contains(t, read(t, path), strings.Trim(own[1], "{}"))
		run(t, removal(r))
		assert.Equal(t, map[string]string{path: own[1]}, files(t, r))
	}
}

func TestWhatAnEarlierReleaseWroteIsUpgradedOrRemoved(t *testing.T) {
	for name, old := range map[string]struct{ file, content, receipt, want string }{
		"claude": {
			".claude/settings.json", `{"permissions": {"deny": ["Bash", "Edit"]}}`,
			`{"made_file":true,"made":[["permissions"],["permissions","deny"]],"added":["Bash","Edit"]}`, `"deny": ["Bash", "Edit", "Write"`,
		},
		"codex": {
			".codex/config.toml", "[features]\nshell_tool = false\n",
			`{"made_file":true,"made":[["features"]],"replaced":[{"path":["features","shell_tool"]}]}`, `sandbox_mode = "read-only"`,
		},
		"gemini": {
			".gemini/settings.json", `{"tools": {"exclude": ["glob"]}}`,
			`{"made_file":true,"made":[["tools"],["tools","exclude"]],"added":["glob"]}`, `decision = "deny"`,
		},
	} {
		for _, upgrade := range []bool{true, false} {
			r := newRequest(t, name, ScopeUser)
			put(t, receiptPath(r.Places, put(t, filepath.Join(r.Places.Home, old.file), old.content)), old.receipt)
			if upgrade {
				run(t, r)
				assert.Contains(t, everything(t, r), old.want, "--exclusive stays in force")
				assert.Contains(t, everything(t, r), "--scratch")
				assert.NotContains(t, everything(t, r), `"exclude"`)
			}
			run(t, removal(r))
			assert.Empty(t, files(t, r), name)
		}
	}
}

func TestVSCodeOnARemoteMachine(t *testing.T) {
	r := newRequest(t, "vscode", ScopeUser)
	desktop := run(t, r).Files[0].Path
	run(t, removal(r))

	r.Environ = []string{"WSL_DISTRO_NAME=Debian"}
	remote := r.Places.Home + "/.vscode-server/data/User/mcp.json"
	run(t, r)
	assert.ElementsMatch(t, []string{desktop, remote}, slices.Collect(maps.Keys(files(t, r))), "this machine has both")
	r.Environ = nil
	run(t, removal(r))
	assert.Empty(t, files(t, r))

	require.NoError(t, os.RemoveAll(filepath.Dir(filepath.Dir(desktop))))
	run(t, r)
	assert.Equal(t, []string{remote}, slices.Collect(maps.Keys(files(t, r))))
}

func TestRemovalKeepsLaterChoices(t *testing.T) {
	r := newRequest(t, "opencode", ScopeProject)
	path := put(t, filepath.Join(r.Places.Project, "opencode.jsonc"), "{}")
	r.Exclusive = true
	run(t, r)
	put(t, path, strings.Replace(read(t, path), `"edit": "deny"`, `"edit": "ask"`, 1))
	run(t, removal(r))
	assert.JSONEq(t, `{"permission": {"edit": "ask"}}`, read(t, path))
}

func TestSecretsGoByName(t *testing.T) {
	for name, want := range map[string]string{"codex": `"%"`, "cursor": `"%": "${env:%}"`, "vscode": `"%": "${env:%}"`, "gemini": `"%": "${%}"`} {
		r := newRequest(t, name, ScopeUser)
		r.Places.ConfigFile, r.Sandbox, r.PinProject = "/etc/box.yaml", "review", true
		r.Environ = []string{"ONE=s3cr3t", "NGROK_AUTHTOKEN=s3cr3t", "HTTPS_PROXY=http://u:s3cr3t@proxy", "UNRELATED=1", "XDG_CONFIG_HOME=" + r.Places.Home + "/xdg"}
		from := func(name string) map[string]config.Secret {
			return map[string]config.Secret{"a": {Env: name}, "b": config.Literal("s3cr3t")}
		}
		r.Config = config.Config{
			Workspace: config.Workspace{Secrets: from("ONE"), Skills: []config.Skill{{Headers: from("TWO")}}},
			Bridge: config.Bridge{
				Tools:   map[string]config.HostTool{"t": {Env: from("THREE")}},
				Servers: map[string]config.Server{"s": {Headers: from("FOUR")}},
				Routes:  map[string]config.Route{"r": {Headers: from("FIVE")}},
			},
		}
		content := read(t, run(t, r).Files[0].Path)
		for _, variable := range []string{"ONE", "TWO", "THREE", "FOUR", "FIVE", "NGROK_AUTHTOKEN", "HTTPS_PROXY"} {
			assert.Contains(t, content, strings.ReplaceAll(want, "%", variable))
		}
		assert.Contains(t, content, `"--config", "/etc/box.yaml", "--project", "`+r.Places.Project+`", "--sandbox", "review"`)
		assert.Contains(t, content, r.Places.Home+"/xdg")
		assert.NotContains(t, content, "s3cr3t")
		assert.NotContains(t, content, "UNRELATED")
	}
}

func TestAnUpdateKeepsWhatTheUserAdded(t *testing.T) {
	r := newRequest(t, "codex", ScopeUser)
	r.Environ = []string{"CODEX_HOME=" + r.Places.Home + "/elsewhere", "GOPATH=/go"}
	path := put(t, r.Places.Home+"/elsewhere/config.toml", "[mcp_servers.sandbox]\ncommand = '/old/sandbox-mcp' # moved\ntool_timeout_sec = 900\nenv_vars = ['MINE']\n")
	run(t, r)
	for _, want := range []string{`"/opt/my tools/sandbox-mcp" # moved`, "tool_timeout_sec = 900", `['MINE', "`, `"GOPATH"`, "required = true"} {
		assert.Contains(t, read(t, path), want)
	}
}

func TestCodexLeavesAskingToThePolicyUnlessTold(t *testing.T) {
	r := newRequest(t, "codex", ScopeUser)
	plan := run(t, r)
	path := plan.Files[0].Path
	put(t, path, strings.Replace(read(t, path), `mode = "approve"`, `mode = "prompt"`, 1))
	run(t, r)
	assert.Contains(t, read(t, path), `default_tools_approval_mode = "prompt"`)
}

func TestAnotherProgramsEntryNeedsForce(t *testing.T) {
	r := newRequest(t, "cursor", ScopeUser)
	path := put(t, r.Places.Home+"/.cursor/mcp.json", `{"mcpServers": {"sandbox": {"url": "https://example.com"}}}`)
	for _, refused := range []Request{r, removal(r)} {
		_, err := Prepare(refused)
		require.ErrorIs(t, err, errs.Conflict)
		require.ErrorContains(t, err, "--force")
	}
	r.Force = true
	run(t, r)
	assert.NotContains(t, read(t, path), "example.com")
}

func TestLinksAndModesStay(t *testing.T) {
	r := newRequest(t, "claude", ScopeUser)
	target, link := put(t, r.Places.Home+"/dotfiles/claude.json", "{}\n"), r.Places.Home+"/.claude.json"
	require.NoError(t, os.Chmod(target, 0o640))
	require.NoError(t, os.Symlink("dotfiles/claude.json", link))
	run(t, r)
	assert.Contains(t, read(t, target), "sandbox-mcp")
	info, err := os.Stat(target)
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o640), info.Mode())
	run(t, removal(r))
	assert.Equal(t, map[string]string{target: "{}\n", link: "{}\n"}, files(t, r))
}

func TestRefusals(t *testing.T) {
	cases := map[string]func(r *Request){
		"line 2":            func(r *Request) { put(t, r.Places.Project+"/.claude/settings.json", "{\n oops") },
		"not a table":       func(r *Request) { put(t, r.Places.Project+"/.mcp.json", `{"mcpServers": []}`) },
		"does not exist":    func(r *Request) { require.NoError(t, os.Symlink(r.Places.Home+"/new", r.Places.Project+"/.mcp.json")) },
		"not a regular":     func(r *Request) { require.NoError(t, syscall.Mkfifo(r.Places.Project+"/.mcp.json", 0o600)) },
		"did you mean code": func(r *Request) { r.Client = "codx" },
		"use one of":        func(r *Request) { r.Client = "emacs" },
		"no scope":          func(r *Request) { r.Scope = "world" },
		"no home":           func(r *Request) { r.Scope, r.Places.Home = ScopeUser, "" },
	}
	for want, spoil := range cases {
		r := newRequest(t, "claude", ScopeProject)
		r.Exclusive = true
		spoil(&r)
		_, err := Prepare(r)
		require.ErrorIs(t, err, errs.InvalidArgument, want)
		require.ErrorContains(t, err, want)
	}
}

func TestAFileThatChangedOrIsReadOnlyStays(t *testing.T) {
	r := newRequest(t, "claude", ScopeUser)
	plan, err := Prepare(r)
	require.NoError(t, err)
	path := put(t, plan.Files[0].Path, `{"new": 1}`)
	require.ErrorIs(t, plan.Apply(), errs.Conflict)

	require.NoError(t, os.Chmod(path, 0o444))
	plan, err = Prepare(r)
	require.NoError(t, err)
	require.ErrorContains(t, plan.Apply(), "read-only")
	assert.Equal(t, map[string]string{path: `{"new": 1}`}, files(t, r))
}
