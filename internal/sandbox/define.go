package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/url"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	// DefaultImage is what auto runs in Docker: Debian with git, curl, make and a C compiler.
	// Its git must be 2.45 or later, to open a reftable repository.
	DefaultImage = "buildpack-deps:trixie"

	maxName   = 63
	keyDigits = 32
)

func digest(value any) string {
	encoded, _ := json.Marshal(value) // Callers pass plain data.
	return tree.Sum(encoded).String()[:keyDigits]
}

// CheckName refuses a name that a sandbox cannot have.
func CheckName(name string) error {
	odd := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("._-", r)
	}
	if name == "" || len(name) > maxName || strings.ContainsFunc(name, odd) || name[0] == '.' || name[0] == '-' {
		return errs.InvalidArgument.Errorf("%.80q is not a sandbox name: use up to %d letters, digits, dots, dashes and underscores, with no dot or dash first", name, maxName)
	}
	return nil
}

// origin stands for the project. A git or empty source does so itself, so that every replica agrees.
func origin(cfg *config.Loaded) string {
	switch source := cfg.Config.Workspace.Source; {
	case source.Git != "":
		return "git:" + withoutCredentials(source.Git)
	case source.Empty:
		return "empty:"
	default:
		return cfg.SourceID
	}
}

func withoutCredentials(address string) string {
	if u, err := url.Parse(address); err == nil && u.User != nil && strings.HasPrefix(u.Scheme, "http") {
		u.User = nil
		return u.String()
	}
	return address
}

func scopeOf(cfg *config.Loaded) string { return digest(origin(cfg)) }

func (m *Manager) identify(cfg *config.Loaded, ref Ref) (identity, error) {
	id := identity{ref.Tenant, scopeOf(cfg), ref.Name}
	m.mu.Lock()
	defer m.mu.Unlock()
	return cmp.Or(m.aliases[id], id), CheckName(ref.Name)
}

// keyed is what a key is made from, in the order of the JSON names. Secrets are not in it, nor is
// anything that takes effect on the next call.
type keyed struct {
	Depth        int        `json:"depth,omitempty"`
	Image        string     `json:"image,omitempty"`
	Instructions string     `json:"instructions,omitempty"`
	Mounts       []string   `json:"mounts,omitempty"`
	Name         string     `json:"name"`
	Path         string     `json:"path,omitempty"` // if it is not Project
	Plugins      []string   `json:"plugins,omitempty"`
	Project      string     `json:"project"`
	Provider     string     `json:"provider"`
	Ref          string     `json:"ref,omitempty"`
	Root         string     `json:"root"`
	Run          string     `json:"run,omitempty"`
	Setup        [][]string `json:"setup,omitempty"`
	Skills       [][]string `json:"skills,omitempty"`
	Strategy     string     `json:"strategy"`
	Tenant       string     `json:"tenant,omitempty"`
}

func keyOf(e entry, cfg *config.Loaded) string {
	w := cfg.Config.Workspace
	k := keyed{
		Depth: w.Source.Depth, Image: e.Image, Instructions: w.Instructions, Mounts: w.Mounts, Name: e.Name, Plugins: w.Plugins,
		Project: origin(cfg), Provider: e.Engine.Provider, Ref: w.Source.Ref, Root: e.Root, Run: e.Run, Strategy: w.Strategy, Tenant: e.Tenant,
	}
	if e.ProjectID != "" {
		k.Path = e.Project
	}
	for _, step := range w.Setup {
		k.Setup = append(k.Setup, append([]string{step.Run}, step.Parallel...))
	}
	for _, s := range w.Skills {
		k.Skills = append(k.Skills, append([]string{s.File, s.Content, withoutCredentials(s.Git), s.Ref, s.MCP, s.URL}, slices.Sorted(maps.Keys(s.Headers))...))
	}
	return digest(k)
}

// Key returns the key that a sandbox has if it follows the configuration. It reads no state.
func (m *Manager) Key(ctx context.Context, cfg *config.Loaded, ref Ref, choices Choices) (string, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return "", err
	}
	e, err := m.define(ctx, cfg, entry{identity: id, Choices: choices})
	return e.Key, err
}

// Rules returns what scans leave out under a configuration.
func Rules(cfg *config.Loaded) folder.Rules {
	w := cfg.Config.Workspace
	return folder.Rules{Exclude: w.Exclude, Caches: w.Caches, MaxFiles: w.MaxFiles, MaxSize: int64(w.MaxSize)}
}

// define returns an entry as the configuration would have it now.
func (m *Manager) define(ctx context.Context, cfg *config.Loaded, e entry) (entry, error) {
	c := &cfg.Config
	pool, err := findPool(cfg, e.Choices.Pool)
	if err != nil {
		return e, err
	}
	// What auto once chose stays, so that a passing fault does not move a sandbox.
	if auto := pool.Provider == config.ProviderAuto; auto && e.Auto && e.Pool == pool.Name {
		pool.Provider = e.Engine.Provider
	} else if e.Auto = auto; auto {
		if pool.Provider, err = m.choose(ctx, cfg, pool); err != nil {
			return e, err
		}
	}
	if err := checkResources(m.options.Providers.Get(pool.Provider), c.Resources); err != nil {
		return e, err
	}
	e.Pool, e.Engine, e.Image = pool.Name, m.engineOf(cfg, pool), ""
	e.Located = e.Engine.Address != "" && pool.Address == ""
	if pool.Provider == config.ProviderDocker || pool.Provider == config.ProviderKubernetes {
		if e.Image = cmp.Or(e.Choices.Image, c.Image); e.Image == "" && !e.Auto {
			return e, errs.InvalidArgument.Errorf("the %s provider needs an image; set image in the configuration, such as debian:bookworm", pool.Provider)
		}
		e.Image = cmp.Or(e.Image, DefaultImage)
	} else if e.Choices.Image != "" {
		return e, errs.InvalidArgument.Errorf("the %s provider runs no image; choose a pool whose provider is docker or kubernetes", pool.Provider)
	}

	if e.Strategy != c.Workspace.Strategy {
		e.Strategy, e.View, e.Bind = c.Workspace.Strategy, nil, ""
	}
	if e.Strategy != config.StrategyCopyOnWrite && e.Tenant != "" {
		return e, errs.InvalidArgument.Errorf("the strategy %s works on the server's own machine, so it cannot keep tenants apart; use copy_on_write", e.Strategy)
	}
	if e.Project = c.Workspace.Source.Path; e.Strategy == config.StrategyNone {
		e.Bind = e.Project
	}
	e.ProjectID = ""
	if cfg.SourceID != e.Project {
		e.ProjectID = cfg.SourceID
	}
	rules := Rules(cfg)
	e.Root, e.Mounts, e.Resources = cmp.Or(c.Workspace.Root, e.Project, provider.DefaultRoot), c.Workspace.Mounts, c.Resources
	e.Exclude, e.Caches, e.MaxFiles, e.MaxSize = rules.Exclude, rules.Caches, rules.MaxFiles, rules.MaxSize
	e.Lifecycle, e.MaxLifetime = cmp.Or(e.Choices.Lifecycle, c.Lifecycle.Policy), c.Lifecycle.MaxLifetime
	e.IdleTimeout = cmp.Or(e.Choices.IdleTimeout, c.Lifecycle.IdleTimeout)
	// A process that is no run, such as diff, goes to the sandbox of the last one.
	if e.Run = cmp.Or(m.options.Run, e.Run); c.Lifecycle.Reuse != config.ReuseNone {
		e.Run = ""
	}
	e.Key = keyOf(e, cfg)
	return e, nil
}

// choose is auto. It never chooses local.
func (m *Manager) choose(ctx context.Context, cfg *config.Loaded, pool config.Pool) (string, error) {
	var reasons []string
	for _, pool.Provider = range []string{config.ProviderNative, config.ProviderDocker} {
		p, err := m.provider(m.engineOf(cfg, pool))
		if err == nil {
			err = p.Check(ctx, provider.Spec{Image: cfg.Config.Image})
		}
		if err == nil {
			return pool.Provider, nil
		}
		reasons = append(reasons, pool.Provider+": "+err.Error())
	}
	return "", errs.Unavailable.Errorf("no provider can isolate a sandbox here, so nothing was run.\n%s", strings.Join(reasons, "\n"))
}
