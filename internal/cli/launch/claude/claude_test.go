package claude

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/config"
)

func newSession(t *testing.T, args ...string) *session {
	root := resolve(t.TempDir())
	for _, name := range []string{"CLAUDE_CONFIG_DIR", prefixVariable, "CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE"} {
		t.Setenv(name, "")
	}
	places := config.Places{Project: root + "/project", Home: root + "/home"}
	parsed, err := parseArguments(args)
	require.NoError(t, err)
	return &session{Launch: &launch.Launch{Places: places, Dir: root}, start: places.Project, arguments: parsed}
}

func TestUnwrap(t *testing.T) {
	for line, want := range map[string]string{
		`a && eval ls < /dev/null && pwd -P >| /tmp/cwd`:                                   "ls",
		`a && eval 'echo "it'"'"'s"' < /dev/null && pwd -P >| '/tmp/cwd'`:                  `echo "it's"`,
		"a && eval 'cat <<E\n$x\nE' && pwd -P >| /tmp/cwd":                                 "cat <<E\n$x\nE",
		`a && eval "$(direnv)" && eval 'b && eval c && pwd -P >| d' && pwd -P >| /tmp/cwd`: "b && eval c && pwd -P >| d",
	} {
		command, file, ok := unwrap(line)
		require.True(t, ok, line)
		assert.Equal(t, want, command)
		assert.Equal(t, "/tmp/cwd", file)
	}
	for _, line := range []string{"ls", "a && eval 'b' 'c' && pwd -P >| /tmp/cwd", "a && eval b && pwd -P >| $FILE"} {
		_, _, ok := unwrap(line)
		assert.False(t, ok, line)
	}
}

func TestArgumentsKeepTheirMeaning(t *testing.T) {
	parsed, err := parseArguments([]string{"--add-dir", "a", "--settings", "mine.json", "prompt", "--tools", "Bash,Edit", "Read", "--", "--bare"})
	require.NoError(t, err)
	assert.Equal(t, "--settings=F --add-dir a --settings=F prompt --tools=Bash,Read --mcp-config=S -- --bare", strings.Join(parsed.with("F", "S"), " "))
	assert.Equal(t, "mine.json", parsed.settings)

	for _, args := range [][]string{{"-w"}, {"--worktree=x"}, {"--safe-mode"}, {"--bg"}, {"agents"}, {"--settings"}} {
		_, err := parseArguments(args)
		require.ErrorContains(t, err, strings.TrimSuffix(args[0], "=x"))
	}
}

func TestTheUsersSettingsAreKept(t *testing.T) {
	file := filepath.Join(t.TempDir(), "mine.json")
	mine := `{"model":"m","env":{"A":"b"},"permissions":{"allow":["WebFetch"],"deny":["Read(/keys/**)"]},"hooks":{"PreToolUse":[{"matcher":"mine"}]}}`
	require.NoError(t, os.WriteFile(file, []byte(mine), 0o600))
	s := newSession(t, "--settings", file)
	merged, err := s.launchSettings(s.userSettings(), "http://hook")
	require.NoError(t, err)
	for _, part := range []string{`"model":"m"`, `"A":"b"`, `"allow":["WebFetch"]`, `{"matcher":"mine"},{"hooks"`, "Read(/" + filepath.Dir(file) + "/keys/**)"} {
		assert.Contains(t, string(merged), part)
	}

	s.arguments.settings = `{"env":null}`
	_, err = s.launchSettings(nil, "http://hook")
	require.ErrorContains(t, err, "give it a JSON object")
}

func TestTheUsersRulesHoldForOurTools(t *testing.T) {
	s := newSession(t, "--disallowedTools", "Read(.env) Edit(/gen/**),Edit(~/notes)", "--settings", `{"permissions":{"ask":["Edit(*.lock)"]}}`)
	for _, c := range []struct{ tool, path, want string }{
		{"read", "sub/.env", "deny"},
		{"read", "/workspace/sub/../.env", "deny"},
		{"edit", ".env", "deny"},
		{"read", ".env.example", "allow"},
		{"write", s.start + "/gen/a/b.go", "deny"},
		{"write", "sub/gen/b.go", "allow"},
		{"read", "gen/b.go", "allow"},
		{"write", s.Places.Home + "/notes/a", "deny"},
		{"write", "~/notes/a", "deny"},
		{"edit", "sub/yarn.lock", "ask"},
	} {
		call := hookCall{Tool: ours + c.tool, Input: encode(toolInput{Path: c.path})}
		assert.Equal(t, c.want, s.decide(t.Context(), call).Permission, c)
	}

	write := hookCall{Tool: ours + "write", Input: encode(toolInput{Path: "a"})}
	assert.Equal(t, "deny", newSession(t, "--disallowedTools=Edit").decide(t.Context(), write).Permission)
	assert.Equal(t, "allow", newSession(t, "--disallowedTools=Bash,Read,Edit,Write").decide(t.Context(), write).Permission)
	write.Mode = "plan"
	assert.Equal(t, "deny", s.decide(t.Context(), write).Permission)
}

func TestToolsThatCouldActOnTheHostAreRefused(t *testing.T) {
	s := newSession(t)
	decide := func(tool, input string) string {
		return s.decide(t.Context(), hookCall{Tool: tool, Input: json.RawMessage(input)}).Permission
	}
	assert.Equal(t, "deny", decide("ToolOfNextYear", `{}`))
	assert.Equal(t, "deny", decide("CronCreate", `{"durable":true}`))
	assert.Equal(t, "deny", decide("Monitor", `{"ws":{}}`))
	assert.Equal(t, "deny", decide("SendMessage", `{"to":"helper"}`))
	assert.Empty(t, decide("Agent", `{"name":"helper"}`))
	assert.Empty(t, decide("SendMessage", `{"to":"helper"}`))
	assert.Empty(t, decide("mcp__other__tool", `{"path":1}`))

	assert.Empty(t, decide("Write", `{"file_path":"~/.claude/projects/p/memory/a.md"}`))
	assert.Equal(t, "deny", decide("Write", `{"file_path":"~/.claude/plans/../CLAUDE.md"}`))
	require.NoError(t, os.MkdirAll(s.configFolder(), 0o700))
	require.NoError(t, os.Mkdir(s.start, 0o700))
	require.NoError(t, os.Symlink(s.start, s.configFolder()+"/plans"))
	assert.Equal(t, "deny", decide("Write", `{"file_path":"~/.claude/plans/a.md"}`))
}

func TestTheHookNeedsTheSecretAndOurPrefix(t *testing.T) {
	s := newSession(t)
	s.Secret = "secret"
	post := func(secret, prefix string) *httptest.ResponseRecorder {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(`{"hook_event_name":"PreToolUse","tool_name":"Skill","tool_input":{}}`))
		r.Header.Set("Authorization", "Bearer "+secret)
		r.Header.Set(prefixHeader, prefix)
		answer := httptest.NewRecorder()
		s.serveHook(answer, r)
		return answer
	}
	assert.Equal(t, http.StatusForbidden, post("wrong", s.prefix()).Code)
	require.ErrorContains(t, s.requireHook(), "hooks are switched off")
	assert.Contains(t, post("secret", "/another/prefix").Body.String(), `"permissionDecision":"deny"`)
	assert.JSONEq(t, "{}", post("secret", s.prefix()).Body.String())
	require.NoError(t, s.requireHook())
}

func TestACommandThatWentToTheBackgroundMovesNoFolder(t *testing.T) {
	var sh shell
	_, endSlow := sh.begin("slow; cd a", "/p")
	_, endNext := sh.begin("cd b", "/p")
	endNext("/p/b", "/p")
	endSlow("/p/a", "/p")
	folder, _ := sh.begin("pwd", "/p")
	assert.Equal(t, "/p/b", folder)
}
