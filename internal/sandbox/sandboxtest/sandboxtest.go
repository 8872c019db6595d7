// Package sandboxtest gives tests a manager over a real store and real native sandboxes.
package sandboxtest

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/docker"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// A Site is a project and a state folder, with a clock that can be moved on.
type Site struct {
	Project, State, Home string
	Native               *native.Provider

	tb    testing.TB
	ahead atomic.Int64
}

// New returns a site whose environments are destroyed when the test ends. An empty project is a new folder.
func New(tb testing.TB, project string) *Site {
	tb.Helper()
	testenv.NeedNamespaces(tb)
	s := &Site{Project: project, State: tb.TempDir(), Home: tb.TempDir(), tb: tb}
	if project == "" {
		s.Project = tb.TempDir()
	}
	s.Native = s.native()
	tb.Cleanup(func() {
		for _, p := range []provider.Provider{s.Native, s.local()} {
			environments, err := p.List(context.Background())
			assert.NoError(tb, err)
			for _, e := range environments {
				assert.NoError(tb, p.Destroy(context.Background(), e.ID))
			}
			assert.NoError(tb, p.Close())
		}
	})
	return s
}

func (s *Site) environ() []string { return []string{"PATH=/usr/bin:/bin", "HOME=" + s.Home} }

func (s *Site) native() *native.Provider {
	return native.New(native.Options{StateDir: s.State, Binary: testenv.Binary(s.tb), Environ: s.environ()})
}

func (s *Site) local() *local.Provider {
	return local.New(local.Options{StateDir: s.State, Binary: testenv.Binary(s.tb), Environ: s.environ()})
}

// Advance moves the managers' clock on.
func (s *Site) Advance(d time.Duration) { s.ahead.Add(int64(d)) }

// Config loads a configuration, and no file of the user's.
func (s *Site) Config(yaml string) *config.Loaded {
	s.tb.Helper()
	file := filepath.Join(s.tb.TempDir(), "config.yaml")
	require.NoError(s.tb, os.WriteFile(file, []byte(yaml), 0o600))
	places, err := config.Locate(config.Flags{Project: s.Project, WorkDir: s.Project, Config: file, StateDir: s.State})
	require.NoError(s.tb, err)
	places.UserFile = ""
	cfg, err := config.Load(places)
	require.NoError(s.tb, err)
	return cfg
}

// Manager stands for one more process, with its own connection to the store unless options has one.
// Only the native and local engines can be reached.
func (s *Site) Manager(options sandbox.Options) *sandbox.Manager {
	s.tb.Helper()
	if options.Store == nil {
		options.Store = s.Store(s.State)
	}
	options.Now = func() time.Time { return time.Now().Add(time.Duration(s.ahead.Load())) }
	if options.Providers == nil {
		options.Providers = s.Providers()
	}
	if options.Removed == nil {
		options.Removed = func(context.Context, sandbox.Info, bool) {}
	}
	m := sandbox.NewManager(options)
	s.tb.Cleanup(func() { assert.NoError(s.tb, m.Close()) })
	return m
}

// Providers returns the native and local providers, and a docker whose engine is down.
func (s *Site) Providers() provider.Kinds {
	kinds := provider.Kinds{native.Kind, docker.Kind, local.Kind}
	kinds[0].Open = func(provider.Engine, provider.Host) (provider.Provider, error) { return s.native(), nil }
	kinds[1].Open = func(provider.Engine, provider.Host) (provider.Provider, error) {
		return nil, errs.Unavailable.Errorf("the engine is down")
	}
	kinds[2].Open = func(provider.Engine, provider.Host) (provider.Provider, error) { return s.local(), nil }
	return kinds
}

// NativeAs returns the site's providers, with p in place of the native one.
func (s *Site) NativeAs(p provider.Provider) provider.Kinds {
	kinds := s.Providers()
	kinds[0].Open = func(provider.Engine, provider.Host) (provider.Provider, error) { return p, nil }
	return kinds
}

// Store opens the store in a folder.
func (s *Site) Store(dir string) *store.Store {
	s.tb.Helper()
	opened, err := store.Open(s.tb.Context(), store.Options{Dir: dir})
	require.NoError(s.tb, err)
	s.tb.Cleanup(func() { assert.NoError(s.tb, opened.Close()) })
	return opened
}
