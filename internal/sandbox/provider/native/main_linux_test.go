package native

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

// The test program is its own guest. With -race it is linked with cgo, which covers the second way to drop rights.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == InitCommand {
		os.Exit(Init(os.Args[2:]))
	}
	os.Exit(m.Run())
}

// A machine is a user's folders, and what a provider is told of them.
type machine struct {
	tb                 testing.TB
	top, home, project string
	options            Options
	spec               provider.Spec
}

func newMachine(tb testing.TB) *machine {
	testenv.NeedNamespaces(tb)
	top := realPath(tb.TempDir())
	tb.Cleanup(func() { assert.NoError(tb, onhost.RemoveTree(top)) })
	m := &machine{tb: tb, top: top, home: top + "/home", project: top + "/home/src/project"}
	require.NoError(tb, os.MkdirAll(m.project, 0o755))
	m.options = Options{StateDir: m.home + "/.local/state/sandbox-mcp", Environ: []string{"HOME=" + m.home, "PATH=/usr/bin:/bin"}}
	m.spec = provider.Spec{ID: providertest.NewID(), Root: m.project, Project: m.project}
	return m
}

// put writes an executable file; a relative path starts in the home folder.
func (m *machine) put(path, content string) string {
	if !filepath.IsAbs(path) {
		path = filepath.Join(m.home, path)
	}
	require.NoError(m.tb, os.MkdirAll(filepath.Dir(path), 0o755))
	testenv.WriteProgram(m.tb, path, []byte(content))
	return path
}

func (m *machine) link(text, path string) {
	path = filepath.Join(m.home, path)
	require.NoError(m.tb, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(m.tb, os.Symlink(text, path))
}

func (m *machine) setenv(pairs ...string) { m.options.Environ = append(m.options.Environ, pairs...) }

func (m *machine) provider() *Provider {
	p := New(m.options)
	m.tb.Cleanup(func() { assert.NoError(m.tb, p.Close()) })
	return p
}

func (m *machine) start() providertest.Box { return providertest.Start(m.tb, m.provider(), m.spec) }

func (m *machine) restart() providertest.Box {
	p := m.provider()
	require.NoError(m.tb, p.Stop(m.tb.Context(), m.spec.ID))
	return providertest.Connect(m.tb, p, m.spec)
}

// assertNoCanary reads every file that a command can find in the machine's folders.
func (m *machine) assertNoCanary(box providertest.Box) {
	m.tb.Helper()
	assert.NotContains(m.tb, box.Sh("env; grep -rs CANARY '"+m.top+"' /run /tmp; true"), "CANARY")
}

func TestConformance(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.options.StateDir = filepath.Join(m.top, strings.Repeat("longer than a socket's path, ", 5))
	providertest.Run(t, providertest.Subject{
		New:        func(*testing.T) provider.Provider { return New(m.options) },
		Properties: Kind.Properties, NoNetwork: true, Binds: true,
		Limits: os.Geteuid() == 0,
	})
}

func TestAsOrdinaryUser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	testenv.NeedNamespaces(t)
	testenv.AsOrdinaryUser(t, "^Test(Conformance|View|Inside|Warm|Inspect)")
}
