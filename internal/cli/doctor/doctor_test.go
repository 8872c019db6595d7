package doctor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
)

func fakeProvider(name string, candidate bool, failure error) Provider {
	return Provider{Name: name, Candidate: candidate, Unisolated: name == "local", Check: func(context.Context) error { return failure }}
}

func input(t *testing.T, providers ...Provider) Input {
	return Input{
		Places: config.Places{Project: t.TempDir(), StateDir: filepath.Join(t.TempDir(), "not/yet")},
		Config: &config.Loaded{Config: config.Default()}, Providers: providers, Binary: "/opt/my [tools]/sandbox-mcp", System: fstest.MapFS{},
	}
}

func examine(t *testing.T, in Input) (Report, string) {
	var printed strings.Builder
	report := Run(t.Context(), in)
	report.Write(&printed)
	return report, printed.String()
}

func TestChoosesTheFirstCandidateThatWorks(t *testing.T) {
	down := errors.New("it is down")
	for _, c := range []struct {
		providers    []Provider
		chosen, says string
	}{
		{[]Provider{fakeProvider("native", true, nil), fakeProvider("docker", true, down)}, "native", `note +docker +it is down`},
		{[]Provider{fakeProvider("native", true, down), fakeProvider("docker", true, nil)}, "docker", "those of that machine"},
		{[]Provider{fakeProvider("native", false, nil), fakeProvider("docker", true, down), fakeProvider("local", false, nil)}, "", `failed +docker +it is down`},
		{[]Provider{fakeProvider("native", false, nil), fakeProvider("local", true, nil)}, "local", `warning +local .*no isolation`},
	} {
		report, printed := examine(t, input(t, c.providers...))
		assert.Equal(t, c.chosen, report.Provider)
		assert.Equal(t, c.chosen != "", report.OK)
		assert.Regexp(t, c.says, printed)
	}
}

func TestShowsWhatASandboxGets(t *testing.T) {
	p := fakeProvider("native", true, nil)
	p.Inspect = func(context.Context) (native.Inspection, error) {
		return native.Inspection{
			Toolchains: []string{"/home/me/.nvm\x1b[2J"}, Caches: []string{"/home/me/go/pkg"}, Notes: []string{"no overlayfs"},
			Limits: provider.Resources{Memory: 1 << 30, CPUs: 0.5, PIDs: 64},
		}, nil
	}
	report, printed := examine(t, input(t, p))
	assert.True(t, report.OK)
	assert.Regexp(t, `(?s)cpus 0.5, pids 64.*\.nvm.*go/pkg.*warning +native +no overlayfs.*Ready`, printed)
	assert.NotContains(t, printed, "\x1b")

	p.Inspect = func(context.Context) (native.Inspection, error) { return native.Inspection{}, errors.New("no start") }
	report, _ = examine(t, input(t, p))
	assert.False(t, report.OK)
}

func TestRemedies(t *testing.T) {
	in := input(t, fakeProvider("native", true, errors.New("blocked")))
	in.System = fstest.MapFS{
		"proc/sys/kernel/apparmor_restrict_unprivileged_userns": {Data: []byte("1\n")},
		"proc/sys/fs/inotify/max_user_watches":                  {Data: []byte("8192\n")},
		"proc/sys/fs/inotify/max_user_instances":                {Data: []byte("128\n")},
	}
	in.Config.Files = []config.File{{Path: "/p/sandbox-mcp.yaml", Role: config.RoleProject}}
	in.Config.Warnings = []string{"a warning"}
	in.Config.Config.Workspace.Secrets = map[string]config.Secret{"TOKEN": {Env: "NO_SUCH_VARIABLE"}, "FINE": config.Literal("CANARY")}
	require.NoError(t, os.MkdirAll(in.Places.StateDir, 0o700))
	require.NoError(t, os.Chmod(in.Places.StateDir, 0o755))
	_, printed := examine(t, in)
	for _, want := range []string{
		`"/opt/my \[tools\]/sandbox-mcp" flags=(unconfined) {`, "apparmor_parser --replace", "doctor --fix",
		"fs.inotify.max_user_watches=524288", "sandbox-mcp trust", "a warning", "NO_SUCH_VARIABLE", "chmod 700", "Not ready",
	} {
		assert.Contains(t, printed, want)
	}
	assert.NotContains(t, printed, "max_user_instances")
	assert.NotContains(t, printed, "CANARY")
}

func TestBadConfigurationAndStateFolder(t *testing.T) {
	in := input(t, fakeProvider("native", true, nil))
	in.Config, in.ConfigError, in.Places.StateDir = nil, errors.New("line 3: unknown key"), os.Args[0]
	report, printed := examine(t, in)
	assert.False(t, report.OK)
	assert.Regexp(t, `(?s)failed +state folder.*--state-dir.*failed +files +line 3`, printed)
}

func TestCheckSpace(t *testing.T) {
	assert.Equal(t, Failed, checkSpace(1<<20, 0, 0).Status)
	assert.Equal(t, Warning, checkSpace(1<<30, 0, 0).Status)
	assert.Equal(t, Warning, checkSpace(1<<40, 10, 1<<20).Status)
	assert.Equal(t, OK, checkSpace(1<<40, 0, 0).Status)
}
