package command

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

const busybox = "localhost/busybox:test"

func example(t *testing.T, name string) config.Command {
	root, err := testenv.ModuleRoot()
	require.NoError(t, err)
	loaded, err := config.Load(config.Places{
		Home: t.TempDir(), Project: t.TempDir(), StateDir: t.TempDir(), UserFile: filepath.Join(root, "examples/providers", name),
	})
	require.NoError(t, err)
	require.Empty(t, loaded.Warnings)
	return loaded.Config.Command
}

// podman returns the example, with Podman pointed at the tests' own storage.
func podman(t *testing.T) config.Command {
	program, url := testenv.NeedProgram(t, "podman"), testenv.NeedEnv(t, "SANDBOX_MCP_TEST_PODMAN")
	c := example(t, "podman.yaml")
	for _, verb := range []*[]string{&c.Create, &c.Start, &c.Connect, &c.Stop, &c.Destroy, &c.List} {
		*verb = slices.Concat([]string{program, "--url=" + url}, (*verb)[1:])
	}
	return c
}

// scripts returns verbs that run the guest on this machine, in a folder.
func scripts(folder string) config.Command {
	sh := func(line string) []string {
		return []string{"sh", "-ec", `cd "$0"; ` + line, folder, "{guest_folder}/sandbox-mcp"}
	}
	const stop = `while ! flock -n {name}/lock true; do kill $(cat {name}/pid) || true; flock -w 1 {name}/lock true || true; done`
	return config.Command{
		Create: sh(`mkdir {name}; echo {labels} >{name}/new; mv {name}/new {name}/label`),
		Start: sh(`exec 9>>{name}/lock; flock -w 1 9 || exit 0
			setsid sh -c 'echo $$ >{name}/pid; exec "$0" guest start {settings} "$PWD"' "$1" >/dev/null 2>&1 &`),
		Connect: sh(`exec "$1" guest relay --socket @{name}`),
		Stop:    sh(stop),
		Destroy: sh(stop + `; rm -f {name}/label; chmod -R u+rwx {name}; rm -r {name}`),
		List: sh(`for name in sandbox-mcp-*; do label=$(cat $name/label 2>/dev/null) || continue
			flock -sn $name/lock true && echo stopped $label || echo running $label; done`),
	}
}

func engineOf(settings config.Command) provider.Engine {
	return Kind.EngineAt(&config.Config{Command: settings}, "")
}

func open(t *testing.T, settings config.Command, state string) provider.Provider {
	p, err := Kind.Open(engineOf(settings), provider.Host{StateDir: state, Binary: testenv.Binary(t)})
	require.NoError(t, err)
	return p
}

func newSpec() provider.Spec {
	return provider.Spec{ID: providertest.NewID(), Image: busybox, Root: "/home/someone/project"}
}

func TestConformanceOfThePodmanExample(t *testing.T) {
	t.Parallel()
	settings, state := podman(t), t.TempDir()
	providertest.Run(t, providertest.Subject{
		New:   func(t *testing.T) provider.Provider { return open(t, settings, state) },
		Image: busybox, Properties: Kind.PropertiesOf(engineOf(settings)), NoNetwork: true, Limits: true, MayMove: true,
	})
}

func TestConformanceOfScripts(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	testenv.NeedProgram(t, "flock")
	settings, state := scripts(t.TempDir()), t.TempDir()
	providertest.Run(t, providertest.Subject{
		New: func(t *testing.T) provider.Provider { return open(t, settings, state) }, Properties: Kind.PropertiesOf(engineOf(settings)), MayMove: true,
	})
}

func TestOnlyTheConfigurationMakesItIsolated(t *testing.T) {
	assert.True(t, Kind.Properties.Unisolated)
	assert.True(t, Kind.PropertiesOf(provider.Engine{}).Unisolated)
	assert.False(t, Kind.PropertiesOf(engineOf(example(t, "podman.yaml"))).Unisolated)

	apple := example(t, "apple-container.yaml")
	require.NoError(t, check(apple, ""))
	assert.True(t, Kind.PropertiesOf(engineOf(apple)).Unisolated)
}

func TestAGuestThatSharesTheUsersFilesLeavesTheProjectAlone(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "flock")
	folder, state, spec := t.TempDir(), t.TempDir(), newSpec()
	settings := scripts(folder)
	spec.Root = t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(spec.Root, "work"), nil, 0o644))
	own := filepath.Join(folder, nameOf(spec.ID))
	assert.Equal(t, own+"/workspace\n"+own+"/home\n", providertest.Start(t, open(t, settings, state), spec).Sh("ls; pwd; echo ~"))

	settings.Isolated, spec.ID = true, providertest.NewID()
	p := open(t, settings, state)
	providertest.Create(t, p, spec)
	stream, err := p.Connect(t.Context(), spec)
	require.NoError(t, err)
	_, err = provider.CallOnce(t.Context(), stream, wire.Info, wire.None{})
	require.ErrorContains(t, err, "it may be the real project")
}

func TestBadVerbsAreRefused(t *testing.T) {
	for want, change := range map[string]func(*config.Command){
		"needs command.stop":               func(c *config.Command) { c.Stop = nil },
		"command.destroy must have {name}": func(c *config.Command) { c.Destroy = []string{"podman", "rm", "--all"} },
		"must keep {labels}":               func(c *config.Command) { c.Create = []string{"make", "{name}"} },
		"guest start {settings}":           func(c *config.Command) { c.Start = []string{"start", "{name}"} },
	} {
		settings := scripts("/nowhere")
		change(&settings)
		_, err := Kind.Open(engineOf(settings), provider.Host{})
		require.ErrorIs(t, err, errs.InvalidArgument)
		require.ErrorContains(t, err, want)
	}
	settings := scripts("/nowhere")
	require.ErrorContains(t, check(settings, "big"), "no verb under command has {address}")
	settings.List = append(settings.List, "{address}")
	require.NoError(t, check(settings, "me@big:22"))
	require.ErrorIs(t, check(settings, "--privileged"), errs.InvalidArgument)
}

func TestAFailedCreateSaysWhyAndLeavesNothing(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "flock")
	state := t.TempDir()
	for want, change := range map[string]func(*config.Command, *provider.Spec){
		"command.create failed: no room (exit status 3)": func(c *config.Command, _ *provider.Spec) { c.Create[2] += "; echo no room >&2; exit 3" },
		"does not show what command.create made":         func(c *config.Command, _ *provider.Spec) { c.List = []string{"true"} },
		`command.list printed "NAME STATE"`:              func(c *config.Command, _ *provider.Spec) { c.List = []string{"echo", "NAME STATE"} },
		"executable file not found":                      func(c *config.Command, _ *provider.Spec) { c.List = []string{"no-such-program"} },
		`"--privileged" is not the name of an image`:     func(_ *config.Command, s *provider.Spec) { s.Image = "--privileged" },
		`"a;b" is not the name of an image`:              func(_ *config.Command, s *provider.Spec) { s.Image = "a;b" },
		"cannot show this machine's folders":             func(_ *config.Command, s *provider.Spec) { s.Mounts = []string{"/opt"} },
	} {
		folder, spec := t.TempDir(), newSpec()
		settings := scripts(folder)
		change(&settings, &spec)
		require.ErrorContains(t, open(t, settings, state).Create(t.Context(), spec), want)
		left, err := os.ReadDir(folder)
		require.NoError(t, err)
		assert.Empty(t, left, want)
	}
}

func TestArgumentsStayAsTheyAre(t *testing.T) {
	p := &Provider{host: provider.Host{StateDir: "/my {name} state"}, settings: config.Command{
		Arch: "arm64", Create: []string{"make", "$(a) 'b'; c", "{{.Name}}", "--name={name}", "--memory={memory}", "--cpus={cpus}", "{guest_folder}"},
	}}
	values := p.values(label{ID: "key"}, provider.Spec{Resources: provider.Resources{CPUs: 1.5}})
	assert.Equal(t, []string{"make", "$(a) 'b'; c", "{{.Name}}", "--name=sandbox-mcp-key", "--cpus=1.5", "/my {name} state/command/arm64"},
		p.command(t.Context(), "create", values).Args)
}

func TestTheLabelCanStayOffTheCommandLine(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "flock")
	folder, spec := t.TempDir(), newSpec()
	settings := scripts(folder)
	settings.Create[2] = `cd "$0"; mkdir {name}; ls -l "$2" >listed; cut -d= -f2 "$2" >{name}/label`
	settings.Create = append(settings.Create, "{label_file}")
	assert.Equal(t, "reached\n", providertest.Start(t, open(t, settings, t.TempDir()), spec).Sh("echo reached"))
	listed, err := os.ReadFile(filepath.Join(folder, "listed"))
	require.NoError(t, err)
	words := strings.Fields(string(listed))
	assert.Contains(t, words[0], "-rw-------")
	assert.NoFileExists(t, words[len(words)-1])
}
