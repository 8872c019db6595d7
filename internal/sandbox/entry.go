package sandbox

import (
	"context"
	"encoding/json"
	"maps"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

// The labels that the manager puts on an environment.
const (
	labelName  = provider.LabelPrefix + "name"
	labelScope = provider.LabelPrefix + "project"
	labelEntry = provider.LabelPrefix + "entry"
)

// An identity is what a history belongs to.
type identity struct {
	Tenant string `json:"tenant,omitempty"`
	Scope  string `json:"scope"` // a digest of the project
	Name   string `json:"name"`
}

func (id identity) id() string { return id.Scope + "/" + id.Name }

// Choices are what a sandbox was created with, in place of the configuration. A zero field follows that.
type Choices struct {
	Pool        string            `json:"pool,omitempty"`
	Image       string            `json:"image,omitempty"`
	Lifecycle   string            `json:"lifecycle,omitempty"`
	IdleTimeout time.Duration     `json:"idle_timeout,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
}

// A phase says what there is of a sandbox besides its history.
type phase string

const (
	making  phase = "making" // an environment that may be incomplete
	ready   phase = "ready"
	dormant phase = "dormant" // no environment
)

// An entry is the record of a sandbox: enough to reach, save and remove it from any process, without
// its configuration. Its JSON form is part of the state format.
type entry struct {
	identity
	Key     string          `json:"key"`
	Phase   phase           `json:"phase"`
	Engine  provider.Engine `json:"engine"`
	Auto    bool            `json:"auto,omitempty"`    // the engine was chosen by auto
	Located bool            `json:"located,omitempty"` // its address was found, and not configured
	Pool    string          `json:"pool"`
	Choices Choices         `json:"choices,omitzero"`
	Run     string          `json:"run,omitempty"`   // under reuse: none
	Build   string          `json:"build,omitempty"` // see LabelBuild
	Setup   setupState      `json:"setup,omitempty"`

	Strategy string        `json:"strategy"`
	View     *strategy.Ref `json:"view,omitempty"` // of a custom strategy

	Image     string           `json:"image,omitempty"`
	Root      string           `json:"root"`
	Project   string           `json:"project,omitempty"`
	ProjectID string           `json:"project_id,omitempty"` // if it is not Project
	Bind      string           `json:"bind,omitempty"`
	Protected []protection     `json:"protected,omitempty"` // in Bind
	Mounts    []string         `json:"mounts,omitempty"`
	Hidden    []string         `json:"hidden,omitempty"`
	Covered   []protection     `json:"covered,omitempty"` // those of Hidden that a mount would show
	Resources config.Resources `json:"resources,omitzero"`
	Exclude   []string         `json:"exclude,omitempty"`
	Caches    []string         `json:"caches,omitempty"`
	MaxFiles  int64            `json:"max_files"`
	MaxSize   int64            `json:"max_size"`
	Home      string           `json:"home,omitempty"` // a digest of the files that were put in the home folder

	Lifecycle        string        `json:"lifecycle"`
	IdleTimeout      time.Duration `json:"idle_timeout"`
	MaxLifetime      time.Duration `json:"max_lifetime"`
	CreatedAt        time.Time     `json:"created_at"`
	UsedAt           time.Time     `json:"used_at"`
	DeleteWhenUnused bool          `json:"doomed,omitempty"` // its last user removes it
}

func (m *Manager) entries() record.Table[entry] {
	return record.NewTable[entry](m.options.Store.Records(), "sandbox")
}

func (m *Manager) get(ctx context.Context, id identity) (*entry, error) {
	return m.entries().Get(ctx, id.Tenant, id.id())
}

func (m *Manager) put(ctx context.Context, e entry) error {
	return m.entries().Put(ctx, e.Tenant, e.id(), e)
}

// amend changes the entry of an environment, if that is still the sandbox's.
func (m *Manager) amend(ctx context.Context, of entry, change func(*entry)) error {
	return m.entries().Update(ctx, of.Tenant, of.id(), func(e *entry) (*entry, error) {
		if e != nil && e.Key == of.Key {
			change(e)
		}
		return e, nil
	})
}

// lockName is the lock that is held to make, stop or remove the sandbox's environment.
func (id identity) lockName() string { return "sandbox/" + id.id() + "/" + id.Tenant }

// usersLock is the lock that each process which uses the sandbox shares.
func (id identity) usersLock() string { return "users/" + id.id() + "/" + id.Tenant }

func (m *Manager) lock(ctx context.Context, id identity) (unlock func(), err error) {
	return m.options.Store.Records().Lock(ctx, id.lockName(), record.Exclusive)
}

func (m *Manager) history(id identity) workspace.History {
	return workspace.History{Store: m.options.Store.Checkpoints(id.Tenant), Scope: id.Scope, Name: id.Name}
}

func (e entry) rules() folder.Rules {
	return folder.Rules{Exclude: e.Exclude, Caches: e.Caches, MaxFiles: e.MaxFiles, MaxSize: e.MaxSize}
}

func (e entry) lingers() bool {
	return e.Lifecycle == config.LifecycleLongRunning || e.Lifecycle == config.LifecyclePersistent
}

func (e entry) spec(ctx context.Context) provider.Spec {
	labels := map[string]string{}
	maps.Copy(labels, e.Choices.Labels)
	e.Setup = ""                  // Labels cannot follow it.
	encoded, _ := json.Marshal(e) // It holds nothing that could fail.
	labels[labelName], labels[labelScope], labels[labelEntry] = e.Name, e.Scope, string(encoded)
	if e.Build != "" {
		labels[provider.LabelBuild] = e.Build
	}
	spec := provider.Spec{
		ID: e.Key, Labels: labels, Image: e.Image, Root: e.Root, Project: e.Project, Bind: e.Bind, Mounts: e.Mounts, Hidden: e.Hidden,
		Resources: provider.Resources{Memory: int64(e.Resources.Memory), CPUs: e.Resources.CPUs, PIDs: e.Resources.PIDs},
		Linger:    e.lingers(), Progress: progressOf(ctx),
	}
	for _, p := range e.Protected {
		spec.ReadOnly = append(spec.ReadOnly, p.Path)
	}
	return spec
}

func (c Choices) check() error {
	for name := range c.Labels {
		if name == "" || strings.HasPrefix(name, provider.LabelPrefix) {
			return errs.InvalidArgument.Errorf("the label %q is empty or starts with %q, which is reserved; choose another name", name, provider.LabelPrefix)
		}
	}
	switch c.Lifecycle {
	case "", config.LifecycleOneshot, config.LifecycleSession, config.LifecycleLongRunning, config.LifecyclePersistent:
	default:
		return errs.InvalidArgument.Errorf("%q is not a lifecycle; choose oneshot, session, longrunning or persistent", c.Lifecycle)
	}
	if c.IdleTimeout < 0 {
		return errs.InvalidArgument.Errorf("the idle timeout is negative; give a length of time such as 30m")
	}
	return nil
}

// The statuses.
const (
	Running = "running"
	Stopped = "stopped"
)

// Info describes a sandbox.
type Info struct {
	Ref
	Key        string
	Thread     string // its history's name in the store
	Project    string // the id of the folder that it copies, if its source is one
	Provider   string
	Unisolated bool // its commands run on the host
	InPlace    bool // its workspace is the user's folder itself
	Pool       string
	Image      string
	Root       string
	Lifecycle  string
	Labels     map[string]string
	CreatedAt  time.Time
	UsedAt     time.Time

	// List and Inspect set these.
	Status    string
	Processes int
	Limits    provider.Resources // those in force
	Notes     []string
}

func (e entry) info() Info {
	return Info{
		Ref: Ref{e.Tenant, e.Name}, Key: e.Key, Thread: e.id(), Provider: e.Engine.Provider, Unisolated: e.Engine.Provider == config.ProviderLocal,
		InPlace: e.Strategy == config.StrategyNone, Pool: e.Pool, Image: e.Image, Root: e.Root, Lifecycle: e.Lifecycle,
		Labels: e.Choices.Labels, CreatedAt: e.CreatedAt, UsedAt: e.UsedAt, Status: Stopped, Project: e.projectID(),
	}
}
