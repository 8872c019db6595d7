package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

// The labels that the manager puts on an environment. With them, a sandbox outlives the loss of its record.
const (
	labelName   = provider.LabelPrefix + "name"
	labelScope  = provider.LabelPrefix + "project"
	labelRecord = provider.LabelPrefix + "entry"
)

// An identity names a sandbox in the store.
type identity struct {
	Tenant string `json:"tenant,omitempty"`
	Scope  string `json:"scope"` // see [Scope]
	Name   string `json:"name"`
}

func (id identity) id() string { return id.Scope + "/" + id.Name }

// A phase says whether a sandbox has an environment.
type phase string

const (
	making  phase = "making" // it has one that may be incomplete, and all work is in the history
	ready   phase = "ready"
	evicted phase = "dormant" // it has none
)

// A record is what the store keeps about a sandbox: enough to reach, save and destroy it from any process,
// without its configuration. Its JSON form is part of the state format.
type record struct {
	identity
	Key     string          `json:"key"`
	Phase   phase           `json:"phase"`
	Engine  provider.Engine `json:"engine"`
	Auto    bool            `json:"auto,omitempty"`    // the engine was chosen by auto
	Located bool            `json:"located,omitempty"` // the engine's address was found, and not configured
	Pool    string          `json:"pool"`
	Choices Choices         `json:"choices,omitzero"`
	Run     string          `json:"run,omitempty"`   // the run that it belongs to, under reuse: none
	Build   string          `json:"build,omitempty"` // see [provider.LabelBuild]
	Setup   setupState      `json:"setup,omitempty"`

	Maker     maker `json:"maker,omitzero"` // format 1 named none
	inherited bool  // it reads as evicted only because its environment is the original store's

	Strategy string        `json:"strategy"`
	View     *strategy.Ref `json:"view,omitempty"` // of a custom strategy

	Image     string           `json:"image,omitempty"`
	Chosen    imageChoice      `json:"chosen,omitzero"`
	Root      string           `json:"root"`
	Project   string           `json:"project,omitempty"`
	ProjectID string           `json:"project_id,omitempty"` // if it is not Project
	Bind      string           `json:"bind,omitempty"`       // the host's folder that is the workspace, if one is
	Protected []protection     `json:"protected,omitempty"`  // the read-only paths in Bind
	Mounts    []string         `json:"mounts,omitempty"`
	Hidden    []string         `json:"hidden,omitempty"`
	Covered   []protection     `json:"covered,omitempty"` // those of Hidden that a mount would show
	Resources config.Resources `json:"resources,omitzero"`
	Exclude   []string         `json:"exclude,omitempty"`
	Foreign   *leftOut         `json:"foreign,omitempty"` // nil until the project has been searched
	Caches    []string         `json:"caches,omitempty"`
	MaxFiles  int64            `json:"max_files"`
	MaxSize   int64            `json:"max_size"`
	GitConfig string           `json:"home,omitempty"` // a digest of the git settings that were put in the home folder

	Lifecycle        string        `json:"lifecycle"`
	IdleTimeout      time.Duration `json:"idle_timeout"`
	MaxLifetime      time.Duration `json:"max_lifetime"`
	CreatedAt        time.Time     `json:"created_at"`
	UsedAt           time.Time     `json:"used_at"`
	DeleteWhenUnused bool          `json:"doomed,omitempty"`      // the last process that uses it destroys it
	MayRebuild       bool          `json:"may_rebuild,omitempty"` // somebody stopped it: see [Manager.settleImage]
}

// projectID is the id of the folder that the sandbox copies: see [config.KnownProject].
func (r record) projectID() string { return cmp.Or(r.ProjectID, r.Project) }

func (r record) rules() folder.Rules {
	rules := folder.Rules{Exclude: r.Exclude, Caches: r.Caches, MaxFiles: r.MaxFiles, MaxSize: r.MaxSize}
	if r.Foreign != nil {
		rules.Exclude = slices.Concat(r.Foreign.Patterns, r.Exclude)
	}
	return rules
}

func (r record) withRules(rules folder.Rules) record {
	r.Exclude, r.Caches, r.MaxFiles, r.MaxSize = rules.Exclude, rules.Caches, rules.MaxFiles, rules.MaxSize
	return r
}

// renamed returns the record under a name that only its environment leads to.
func (r record) renamed() record {
	suffix := "-" + digest(r.Key + r.Build)[:6]
	r.Name = r.Name[:min(len(r.Name), maxName-len(suffix))] + suffix
	return r
}

// lingers reports whether the sandbox's processes go on while nothing is connected to it.
func (r record) lingers() bool {
	return r.Lifecycle == config.LifecycleLongRunning || r.Lifecycle == config.LifecyclePersistent
}

// spec describes the sandbox's environment to its provider.
func (r record) spec(ctx context.Context) provider.Spec {
	labels := map[string]string{}
	maps.Copy(labels, r.Choices.Labels)
	r.Setup = ""                  // Labels never change, so they cannot follow the set-up's progress.
	encoded, _ := json.Marshal(r) // It holds nothing that could fail.
	labels[labelName], labels[labelScope], labels[labelRecord] = r.Name, r.Scope, string(encoded)
	if r.Build != "" {
		labels[provider.LabelBuild] = r.Build
	}
	if r.Maker.Store != "" {
		labels[provider.LabelStore] = r.Maker.Store
	}
	spec := provider.Spec{
		ID: r.Key, Labels: labels, Image: r.Image, Root: r.Root, Project: r.Project, Bind: r.Bind, Mounts: r.Mounts, Hidden: r.Hidden,
		Resources: provider.Resources{Memory: int64(r.Resources.Memory), CPUs: r.Resources.CPUs, PIDs: r.Resources.PIDs},
		User:      r.Chosen.User, Devcontainer: r.Chosen.Devcontainer,
		Linger: r.lingers(), Progress: progressOf(ctx),
	}
	if r.Lifecycle != config.LifecyclePersistent {
		spec.IdleTimeout = r.IdleTimeout
	}
	for _, p := range r.Protected {
		spec.ReadOnly = append(spec.ReadOnly, p.Path)
	}
	return spec
}

// recordInLabels returns the record that an environment was made with.
func recordInLabels(env provider.Environment) (r record, ok bool) {
	err := json.Unmarshal([]byte(env.Labels[labelRecord]), &r)
	return r, err == nil
}

// records reads and writes the sandboxes' records, and holds their locks. All its state is in the store.
type records struct {
	store   Store
	engines *engines
}

func (rs records) table() recordTable {
	return recordTable{recordstore.NewTable[record](rs.store.Records(), "sandbox"), rs}
}

// get returns nil if there is no record.
func (rs records) get(ctx context.Context, id identity) (*record, error) {
	return rs.table().Get(ctx, id.Tenant, id.id())
}

func (rs records) put(ctx context.Context, r record) error {
	return rs.table().Put(ctx, r.Tenant, r.id(), r)
}

// update changes a sandbox's record, unless the sandbox has got another key meanwhile.
func (rs records) update(ctx context.Context, of record, change func(*record)) error {
	return rs.table().Update(ctx, of.Tenant, of.id(), func(r *record) (*record, error) {
		if r != nil && r.Key == of.Key {
			change(r)
		}
		return r, nil
	})
}

func (rs records) history(id identity) workspace.History {
	return workspace.History{Store: rs.store.Checkpoints(id.Tenant), Scope: id.Scope, Name: id.Name}
}

func (rs records) hasHistory(ctx context.Context, id identity) (bool, error) {
	newest, err := rs.history(id).Recent(ctx, 1)
	return len(newest) > 0, err
}

func namesOf(all []record) []string {
	names := make([]string, len(all))
	for i, r := range all {
		names[i] = r.Name
	}
	return names
}

func notFound(name string) error {
	return errs.NotFound.Errorf("there is no sandbox %q; list the sandboxes, or create it first", name)
}

// The locks of a sandbox hold across processes, and end with the process that has them. Their names are
// shared with other versions of the program. The order is sandboxLock first, and then any one of usersLock,
// setupLock and a tenant's lock, which a pool's may follow. Nobody waits to have interruptLock alone, so it can be shared at any point.
const (
	// sandboxLock is held to make, connect to, stop, evict or destroy the sandbox.
	sandboxLock = "sandbox/"
	// usersLock is shared by the processes that are connected. It is taken or tried only under sandboxLock.
	usersLock = "users/"
	// setupLock is held while the set-up runs. A holder never waits for sandboxLock.
	setupLock = "setup/"
	// interruptLock is shared by those who wait for sandboxLock or setupLock, and want its holder to give up.
	// A first copy or a set-up may never end by itself.
	interruptLock = "halt/"
	// askLock makes those who try interruptLock take turns, or they would take each other for a waiter.
	askLock = "ask-halt/"
)

// interruptPoll is how often a long step looks at interruptLock.
const interruptPoll = time.Second

var errInterrupted = errs.Unavailable.Errorf("the sandbox was stopped, restored, rebuilt, evicted or destroyed while it was being set up; call again")

func (id identity) lockName(lock string) string { return lock + id.id() + "/" + id.Tenant }

func (rs records) lock(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().Lock(ctx, id.lockName(lock), recordstore.Exclusive)
}

func (rs records) share(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().Lock(ctx, id.lockName(lock), recordstore.Shared)
}

// tryLock returns a nil unlock if the lock is taken, and with an error.
func (rs records) tryLock(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().TryLock(ctx, id.lockName(lock), recordstore.Exclusive)
}

// isHeld reports whether any process holds a lock. With an error it reports true.
func (rs records) isHeld(ctx context.Context, lock string, id identity) (bool, error) {
	unlock, err := rs.tryLock(ctx, lock, id)
	if unlock != nil {
		unlock()
	}
	return unlock == nil, err
}

func (rs records) interruptWanted(ctx context.Context, id identity) bool {
	unlock, err := rs.lock(ctx, askLock, id)
	if err != nil {
		return false
	}
	defer unlock()
	held, err := rs.isHeld(ctx, interruptLock, id)
	return held && err == nil
}

// untilInterrupted returns a context that ends with errInterrupted once any process holds interruptLock.
func (rs records) untilInterrupted(ctx context.Context, id identity) (_ context.Context, stop func()) {
	return poll.While(ctx, interruptPoll, func(ctx context.Context) error {
		if rs.interruptWanted(ctx, id) {
			return errInterrupted
		}
		return nil
	})
}

// interruptSetup ends a run of the set-up in any process, and waits until it has taken back what it wrote.
func (rs records) interruptSetup(ctx context.Context, id identity) error {
	release, err := rs.share(ctx, interruptLock, id)
	if err != nil {
		return err
	}
	defer release()
	unlock, err := rs.lock(ctx, setupLock, id)
	if err == nil {
		unlock()
	}
	return err
}
