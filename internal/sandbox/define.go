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
	"sandbox-mcp/internal/support/text"
)

const (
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

// origin identifies the project. For a git or empty source it does not depend on the folder, so that every
// replica of a server agrees.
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

// Scope is what the sandboxes of one project have in common: a digest of its origin.
func Scope(cfg *config.Loaded) string { return digest(origin(cfg)) }

// keyParts are what a key is made from, in the order of the JSON names. When one changes, the sandbox is
// rebuilt. Secrets are not among them, nor is anything that can take effect on the next call.
type keyParts struct {
	Depth        int        `json:"depth,omitempty"`
	Devcontainer string     `json:"devcontainer,omitempty"` // a digest of its user and its set-up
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
	Store        string     `json:"store,omitempty"`
	Strategy     string     `json:"strategy"`
	Tenant       string     `json:"tenant,omitempty"`
}

func keyOf(r record, cfg *config.Loaded) string {
	w := cfg.Config.Workspace
	k := keyParts{
		Depth: w.Source.Depth, Image: r.Image, Instructions: w.Instructions, Mounts: w.Mounts, Name: r.Name, Plugins: w.Plugins,
		Project: origin(cfg), Provider: r.Engine.Provider, Ref: w.Source.Ref, Root: r.Root, Run: r.Run, Strategy: w.Strategy, Tenant: r.Tenant,
	}
	k.Store = r.Maker.keyPart()
	k.Devcontainer = r.Chosen.Digest
	if r.ProjectID != "" {
		k.Path = r.Project
	}
	for _, step := range w.Setup {
		k.Setup = append(k.Setup, append([]string{step.Run}, step.Parallel...))
	}
	for _, s := range w.Skills {
		k.Skills = append(k.Skills, append([]string{s.File, s.Content, withoutCredentials(s.Git), s.Ref, s.MCP, s.URL}, slices.Sorted(maps.Keys(s.Headers))...))
	}
	return digest(k)
}

// ErrKeyNeedsStore is what [Manager.Key] gives, in a manager with no store, for a key that depends on the store.
var ErrKeyNeedsStore = errs.Internal.Errorf("the key depends on the store")

// Key returns the key that a sandbox has if it follows the configuration. The sandbox need not exist.
func (m *Manager) Key(ctx context.Context, cfg *config.Loaded, ref Ref, choices Choices) (string, error) {
	id, err := m.finder.identify(cfg, ref)
	if err != nil {
		return "", err
	}
	defined, err := m.define(ctx, cfg, record{identity: id, Choices: choices})
	if err = cmp.Or(err, defined.refused); err != nil {
		return "", err
	}
	r := defined.record
	if m.options.Store == nil {
		if cfg.Config.Store.Database == "" && m.engines.properties(r.Engine).OnHost {
			return r.Key, nil
		}
		return "", ErrKeyNeedsStore
	}
	old, err := m.records.get(ctx, id)
	if err != nil {
		return "", err
	}
	if old == nil {
		old, _ = m.owner.findNamesakes(ctx, r)
	}
	// An environment keeps the key that it was made with, whatever id the store has since.
	if old != nil && old.Phase == ready {
		r.Maker = old.Maker
		if keyOf(r, cfg) == old.Key {
			return old.Key, nil
		}
	}
	r, err = m.owner.madeHere(ctx, cfg, r)
	return r.Key, err
}

// Rules returns what scans leave out under a configuration.
func Rules(cfg *config.Loaded) folder.Rules {
	w := cfg.Config.Workspace
	return folder.Rules{Exclude: cfg.Excluded(), Caches: w.Caches, MaxFiles: w.MaxFiles, MaxSize: int64(w.MaxSize)}
}

// A definition is the record that the configuration and the project's files ask for.
type definition struct {
	record
	build *provider.Build // makes its image; may be nil

	// refused says why the project's files give no image. A sandbox that has one can keep it: see [Manager.settleImage].
	refused error
}

// wanted returns what a request should lead to. Old may be nil. The sandbox's lock is held.
func (m *Manager) wanted(ctx context.Context, req request, old *record) (want definition, err error) {
	want.record = record{identity: req.id, Choices: req.choices}
	switch {
	case old != nil && req.mode == mustBeNew && (old.Phase == ready || req.parent != nil):
		return want, errs.Conflict.Errorf("the sandbox %q exists, or has a history; choose another name, or destroy it first", req.id.Name)
	case old != nil && req.mode != mustBeNew:
		want.record = *old
		if _, err := findPool(req.cfg, want.Choices.Pool); err != nil {
			want.Choices.Pool, want.Choices.Image = "", "" // Its pool was removed, so its work moves to the default one.
		}
	}
	if want, err = m.define(ctx, req.cfg, want.record); err != nil {
		return want, err
	}
	want.Hidden, want.Protected = req.cfg.PrivatePaths(), readOnlyPaths(req.cfg, want.Bind)
	want.Covered = nil
	if !m.engines.properties(want.Engine).Unisolated {
		p, _ := m.engines.open(want.Engine) // Its first use reports a failure.
		want.Covered = coveredPaths(want.record, p)
	}
	if old != nil && want.Located {
		want.Engine, err = m.finder.keepEngine(ctx, old, want.Engine)
	}
	return want, err
}

// define returns a record as the configuration would have it now, apart from the paths to protect.
func (m *Manager) define(ctx context.Context, cfg *config.Loaded, r record) (d definition, _ error) {
	c := &cfg.Config
	pool, err := findPool(cfg, r.Choices.Pool)
	if err != nil {
		return d, err
	}
	auto := pool.Provider == config.ProviderAuto
	if auto && r.Auto && r.Pool == pool.Name {
		pool.Provider = r.Engine.Provider // What auto once chose stays, so that a passing fault does not move a sandbox.
	} else if auto {
		if pool.Provider, err = m.engines.chooseAuto(ctx, cfg, pool); err != nil {
			return d, err
		}
	}
	kind := m.engines.kinds.Get(pool.Provider)
	if err := checkResources(kind, c.Resources); err != nil {
		return d, err
	}
	r.Auto, r.Pool, r.Engine = auto, pool.Name, m.engines.ofPool(cfg, pool)
	r.Located = r.Engine.Address != "" && pool.Address == ""

	r.Image, r.Chosen = "", imageChoice{}
	kind.Properties = kind.PropertiesOf(r.Engine)
	switch image := cmp.Or(r.Choices.Image, c.Image); {
	case kind.Properties.RunsImage && image == "":
		var chosen projectImage
		if chosen, d.refused = chooseImage(cfg, kind); d.refused == nil {
			r.Image, r.Chosen, d.build = chosen.name, chosen.choice, chosen.build
		}
	case kind.Properties.RunsImage:
		r.Image = image
	case r.Choices.Image != "":
		var names []string
		for _, other := range m.engines.kinds {
			if other.Properties.RunsImage {
				names = append(names, other.Name)
			}
		}
		return d, errs.InvalidArgument.Errorf("the %s provider runs no image; choose a pool whose provider is %s", kind.Name, strings.Join(names, " or "))
	}

	if r.Strategy != c.Workspace.Strategy {
		r.Strategy, r.View, r.Bind = c.Workspace.Strategy, nil, ""
	}
	if r.Strategy != config.StrategyCopyOnWrite && r.Tenant != "" {
		return d, errs.InvalidArgument.Errorf("the strategy %s works on the server's own machine, so it cannot keep tenants apart; use copy_on_write", r.Strategy)
	}
	r.Project, r.ProjectID = c.Workspace.Source.Path, ""
	if r.Strategy == config.StrategyNone {
		r.Bind = r.Project
	}
	if cfg.SourceID != r.Project {
		r.ProjectID = cfg.SourceID
	}
	r = r.withRules(Rules(cfg))
	r.Root, r.Mounts, r.Resources = cmp.Or(c.Workspace.Root, r.Project, provider.DefaultRoot), c.Workspace.Mounts, c.Resources
	if r.Tenant != "" && !kind.Properties.Unisolated {
		r.Resources = r.Resources.ForTenant()
	}
	r.Lifecycle, r.MaxLifetime = cmp.Or(r.Choices.Lifecycle, c.Lifecycle.Policy), c.Lifecycle.MaxLifetime
	r.IdleTimeout = cmp.Or(r.Choices.IdleTimeout, c.Lifecycle.IdleTimeout)
	// A process that is no run, such as diff, goes to the sandbox of the last one.
	r.Run = cmp.Or(m.options.Run, r.Run)
	if c.Lifecycle.Reuse != config.ReuseNone {
		r.Run = ""
	}
	r.Key = keyOf(r, cfg)
	d.record = r
	return d, nil
}

func checkResources(kind provider.Kind, asked config.Resources) error {
	switch least := kind.Properties.MinResources; {
	case asked.PIDs > 0 && asked.PIDs < least.PIDs:
		return errs.InvalidArgument.Errorf("resources.pids is %d, and also counts the threads of the sandbox's own guest; "+
			"with the %s provider set it to at least %d, or remove it", asked.PIDs, kind.Name, least.PIDs)
	case asked.Memory > 0 && int64(asked.Memory) < least.Memory:
		return errs.InvalidArgument.Errorf("resources.memory is %s, and also counts the sandbox's own guest; set it to at least %s, or remove it",
			text.Size(int64(asked.Memory)), text.Size(least.Memory))
	}
	return nil
}
