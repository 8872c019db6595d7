package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// askAtOnce is how many guests List asks at a time.
const askAtOnce = 16

// The statuses.
const (
	Running = "running"
	Stopped = "stopped"
)

// Info describes a sandbox.
type Info struct {
	Ref
	Key        string
	History    string // its history's id in the store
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
	Status     string
	OutOfReach bool // its engine did not answer
	Processes  int
	Limits     provider.Resources // those in force
	Notes      []string
}

func (es *engines) info(r record) Info {
	return Info{
		Ref: Ref{r.Tenant, r.Name}, Key: r.Key, History: r.id(), Project: r.projectID(),
		Provider: r.Engine.Provider, Unisolated: es.properties(r.Engine).Unisolated, InPlace: r.Strategy == config.StrategyNone,
		Pool: r.Pool, Image: r.Image, Root: r.Root, Lifecycle: r.Lifecycle, Labels: r.Choices.Labels,
		CreatedAt: r.CreatedAt, UsedAt: r.UsedAt, Status: Stopped,
	}
}

// A Reader describes sandboxes and their work. It makes no environment, and changes no file in one.
type Reader struct {
	records     records
	engines     *engines
	connections *connections
	projects    *Projects
	views       *views
	owner       *owner
	finder      *finder
	now         func() time.Time
}

// A Filter selects among the project's sandboxes. Apart from Tenant, a zero field matches all.
type Filter struct {
	Tenant string
	Pool   string
	Labels map[string]string
}

func (f Filter) matches(r record) bool {
	for name, value := range f.Labels {
		if has, ok := r.Choices.Labels[name]; !ok || has != value {
			return false
		}
	}
	return f.Pool == "" || f.Pool == r.Pool
}

// List returns the project's sandboxes by name. An evicted one is listed, as stopped, only if it has
// unapplied work. The notes tell of engines that could not be reached, whose sandboxes show as stopped too.
func (rd *Reader) List(ctx context.Context, cfg *config.Loaded, filter Filter) (infos []Info, notes []string, err error) {
	list := rd.engines.newListing()
	if err := rd.owner.recoverAllRecords(ctx, cfg, list); err != nil {
		return nil, nil, err
	}
	all, err := rd.records.table().List(ctx, filter.Tenant, Scope(cfg)+"/")
	if err != nil {
		return nil, nil, err
	}
	all = slices.DeleteFunc(all, func(r record) bool {
		return !filter.matches(r) || r.Phase == evicted && !r.inherited && !rd.mayHaveWork(ctx, cfg, r)
	})
	infos = make([]Info, len(all))
	var group errgroup.Group
	group.SetLimit(askAtOnce)
	for i, r := range all {
		infos[i] = rd.engines.info(r)
		if r.Phase == evicted {
			continue
		}
		running, err := list.running(ctx, r)
		infos[i].OutOfReach = err != nil
		if running {
			group.Go(func() error {
				rd.describe(ctx, r, &infos[i])
				return nil
			})
		}
	}
	for engine, err := range list.failed {
		if err != nil {
			notes = append(notes, fmt.Sprintf("The sandboxes in %s could not be listed: %v", engine.Provider, err))
		}
	}
	slices.Sort(notes)
	if filter.Tenant == "" {
		notes = append(notes, rd.owner.notes(ctx, cfg, list)...)
	}
	return infos, append(notes, rd.otherSourceNotes(ctx, cfg, filter.Tenant)...), group.Wait()
}

// otherSourceNotes tells of a tenant's sandboxes that this server cannot open. They cannot follow a changed
// source, since that looks the same as a second server with another repository on the same store.
func (rd *Reader) otherSourceNotes(ctx context.Context, cfg *config.Loaded, tenant string) []string {
	if tenant == "" {
		return nil
	}
	all, _ := rd.records.table().List(ctx, tenant, "") // A record of another source must not fail this one's list.
	var names []string
	for _, r := range all {
		if r.Scope != Scope(cfg) {
			names = append(names, r.Name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("You also have sandboxes from another workspace.source (%s). Only a server with that source opens them; "+
		"if this server's was changed, ask its operator to change it back.", strings.Join(names, ", "))}
}

// mayHaveWork is true also if that cannot be told, since a sandbox that is not listed is as good as lost.
func (rd *Reader) mayHaveWork(ctx context.Context, cfg *config.Loaded, r record) bool {
	work, err := rd.unapplied(ctx, cfg, r)
	return err != nil || work.Any()
}

// Inspect describes a sandbox without starting it. For one that is running, this is its heartbeat.
func (rd *Reader) Inspect(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	id, r, err := rd.finder.lookUp(ctx, cfg, ref)
	if err != nil {
		return Info{}, err
	}
	if r == nil { // Its labels may still tell of it.
		recovered, unlock, err := rd.finder.lockRecord(ctx, cfg, id)
		if err != nil {
			return Info{}, err
		}
		unlock()
		r = &recovered
	}
	info := rd.engines.info(*r)
	if r.Phase == evicted {
		info.Notes = []string{"It has no environment now. The next call rebuilds it from its newest checkpoint."}
		return info, nil
	}
	running, err := rd.engines.newListing().running(ctx, *r)
	if running {
		rd.describe(ctx, *r, &info)
	}
	if note := r.imageNote(); note != "" {
		info.Notes = append(info.Notes, note)
	}
	return info, err
}

// describe adds what a running guest says.
func (rd *Reader) describe(ctx context.Context, r record, info *Info) {
	info.Status = Running
	if r.Phase != ready {
		info.Notes = []string{"It is still being made."}
		return
	}
	if rd.onlyMachineIsOn(ctx, r) {
		info.Status = Stopped
		return
	}
	guest, err := rd.heartbeat(ctx, &r)
	if errors.Is(err, provider.ErrStopped) {
		info.Status = Stopped
		return
	}
	if err != nil {
		info.Notes = []string{fmt.Sprintf("It does not answer: %v", err)}
		return
	}
	info.Processes, info.UsedAt, info.Notes = guest.Processes, r.UsedAt, guest.Notes
	info.Limits = provider.Resources(guest.Limits)
	if info.Unisolated {
		info.Root = guest.Root
	}
}

// onlyMachineIsOn reports whether a hosted sandbox has ended with its last user. Its machine stays on a little longer.
// A question to the guest would start that time again, and the review page would keep it on for as long as it is open.
func (rd *Reader) onlyMachineIsOn(ctx context.Context, r record) bool {
	if !rd.engines.properties(r.Engine).Hosted || r.lingers() {
		return false
	}
	unlock, _ := rd.records.tryLock(ctx, sandboxLock, r.identity) // In doubt, the guest is asked.
	if unlock == nil {
		return false
	}
	defer unlock()
	used, _ := rd.records.isHeld(ctx, usersLock, r.identity)
	return !used
}

// heartbeat asks a running guest what it is doing, and counts what it reports as use. One that has stopped
// since it was listed stays so, and is [provider.ErrStopped].
func (rd *Reader) heartbeat(ctx context.Context, r *record) (guest wire.GuestInfo, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, _ := rd.connections.get(r.identity)
	if conn != nil && conn.Key == r.Key {
		guest, err = wire.Info.Call(ctx, conn.Session, wire.None{})
	}
	if conn == nil || conn.Key != r.Key || errors.Is(err, wire.ErrLost) {
		var session *wire.Session
		spec := r.spec(ctx)
		spec.NoStart = true
		if session, guest, err = rd.engines.dial(ctx, r.Engine, spec); err == nil {
			_ = session.Close() // It has answered.
		}
	}
	if err != nil {
		return guest, err
	}
	active := time.Now().Add(-max(guest.Idle, 0))
	now := rd.now()
	if guest.Processes > 0 || guest.Commands > 0 || active.After(now) {
		active = now
	}
	// A write costs a sync, so a small step is not recorded.
	if active.Sub(r.UsedAt) < min(r.IdleTimeout/10, time.Minute) || !active.After(r.UsedAt) {
		return guest, nil
	}
	r.UsedAt = active
	return guest, rd.records.update(ctx, *r, func(r *record) { r.UsedAt = active })
}

// DiskUse returns the bytes that a sandbox's environment takes, with the spare that was copied from it, and starts
// nothing. Where the provider cannot tell, that is the size of the files in the newest checkpoint.
func (rd *Reader) DiskUse(ctx context.Context, cfg *config.Loaded, ref Ref) (int64, error) {
	id, r, err := rd.finder.lookUp(ctx, cfg, ref)
	if err != nil || r == nil || r.Phase == evicted {
		return 0, err
	}
	// If the engine cannot be opened, List says so.
	if p, err := rd.engines.open(r.Engine); err == nil {
		if size, err := p.DiskUse(ctx, r.Key); !errors.Is(err, errors.ErrUnsupported) {
			return size + spareDiskUse(ctx, cfg, *r), err
		}
	}
	history := rd.records.history(id)
	head, err := history.Store.Head(ctx, history.ID())
	var top tree.Tree
	if head != nil && r.Bind == "" {
		top, err = tree.Load(ctx, history.Store, head.Root)
	}
	if errs.ClassOf(err) == errs.Corrupt {
		return 0, nil // A damaged sandbox must still be listed, so that it can be destroyed.
	}
	size, _ := top.Totals()
	return size, err
}

// A Poller is for a caller that asks again and again whether a stopped sandbox has been started.
// It is not safe for parallel use.
type Poller struct {
	reader *Reader
	ref    Ref
	gone   *record // the record of an environment that its engine no longer has
}

// Poller returns a poller for a sandbox.
func (rd *Reader) Poller(ref Ref) *Poller { return &Poller{reader: rd, ref: ref} }

// Running starts nothing. Once an environment is gone, as a stopped pod is, it asks only the store until
// the sandbox is rebuilt.
func (p *Poller) Running(ctx context.Context, cfg *config.Loaded) (bool, error) {
	_, r, err := p.reader.finder.lookUp(ctx, cfg, p.ref)
	switch {
	case err != nil:
		return false, err
	case r == nil: // Its labels may still tell of it.
		info, err := p.reader.Inspect(ctx, cfg, p.ref)
		return info.Status == Running, err
	case r.Phase == evicted, p.gone != nil && p.gone.Build == r.Build:
		return false, nil
	}
	environments, err := p.reader.engines.newListing().environments(ctx, r.Engine)
	if err != nil {
		return false, err
	}
	for _, env := range environments {
		if env.ID == r.Key {
			return env.Running, nil
		}
	}
	if r.Phase == ready {
		p.gone = r
	}
	return false, nil
}

// Names lists the project's sandboxes, also those with no environment. It asks only the store.
func (rd *Reader) Names(ctx context.Context, cfg *config.Loaded, tenant string) ([]string, error) {
	all, err := rd.records.table().List(ctx, tenant, Scope(cfg)+"/")
	return namesOf(all), err
}

// History returns a sandbox's history without starting it. An unknown sandbox is errs.NotFound, and has an
// empty history with the id that it would have.
func (rd *Reader) History(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.History, error) {
	id, r, err := rd.finder.lookUp(ctx, cfg, ref)
	if err == nil && r == nil {
		err = notFound(ref.Name)
	}
	return rd.records.history(id), err
}

// Stored returns a sandbox's workspace with no session, for reading its checkpoints. That neither starts
// the sandbox nor counts as use of it.
func (rd *Reader) Stored(ctx context.Context, cfg *config.Loaded, ref Ref) (*workspace.Workspace, error) {
	_, r, err := rd.finder.lookUp(ctx, cfg, ref)
	if err != nil {
		return nil, err
	}
	if r == nil {
		return nil, notFound(ref.Name)
	}
	git, err := rd.projects.gitSettings(ctx, cfg, ref.Tenant)
	if err != nil {
		return nil, err
	}
	options := rd.projects.workspaceOptions(*r, rd.projects.Of(cfg))
	options.Ignore = git.Ignore
	return workspace.New(options, workspace.Settings{Rules: r.withRules(Rules(cfg)).rules(), Steering: hostPaths(cfg)}), nil
}

// SavedWork is [Reader.Unapplied] as of the newest checkpoint. It starts nothing.
func (rd *Reader) SavedWork(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Work, error) {
	stored, err := rd.Stored(ctx, cfg, ref)
	if err != nil {
		return workspace.Work{}, err
	}
	return stored.Unapplied(ctx)
}

// Unapplied returns the work that destroying a sandbox would lose. It makes no environment. A workspace
// that is past a limit cannot tell, and gives errs.LimitExceeded.
func (rd *Reader) Unapplied(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Work, error) {
	id, seen, err := rd.finder.lookUp(ctx, cfg, ref)
	if err != nil {
		return workspace.Work{}, err
	}
	// While an environment is being made all work is in the history, and the lock may be held for long.
	if seen != nil && seen.Phase == making {
		if work, err := rd.unapplied(ctx, cfg, *seen); err == nil {
			return work, nil
		}
	}
	r, unlock, err := rd.finder.lockRecord(ctx, cfg, id)
	if err != nil {
		return workspace.Work{}, err
	}
	defer unlock()
	return rd.unapplied(ctx, cfg, r)
}

// unapplied looks at the environment, or at the history if there is none.
func (rd *Reader) unapplied(ctx context.Context, cfg *config.Loaded, r record) (workspace.Work, error) {
	return lookAt(ctx, rd, cfg, r, r.spec(ctx), (*workspace.Workspace).Unapplied)
}

// Status looks at the files of a running sandbox, and at the newest checkpoint of any other. It starts nothing.
func (rd *Reader) Status(ctx context.Context, cfg *config.Loaded, info Info) (workspace.Status, error) {
	_, r, err := rd.finder.lookUp(ctx, cfg, info.Ref)
	if err != nil || r == nil {
		return workspace.Status{}, cmp.Or(err, notFound(info.Name))
	}
	if info.Status != Running {
		r.Phase = evicted // Its engine is not asked, and may be out of reach.
	}
	spec := r.spec(ctx)
	spec.NoStart = true
	return lookAt(ctx, rd, cfg, *r, spec, (*workspace.Workspace).Status)
}

// Files returns a sandbox's present files, for a diff in another. It makes no environment, and changes no file.
func (rd *Reader) Files(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Files, error) {
	id, err := rd.finder.identify(cfg, ref)
	if err != nil {
		return workspace.Files{}, err
	}
	r, unlock, err := rd.finder.lockRecord(ctx, cfg, id)
	if err != nil {
		return workspace.Files{}, err
	}
	defer unlock()
	return lookAt(ctx, rd, cfg, r, r.spec(ctx), (*workspace.Workspace).Files)
}

// lookAt calls look with a sandbox's workspace: on a session of its own, or with none if there is no environment to reach.
func lookAt[T any](ctx context.Context, rd *Reader, cfg *config.Loaded, r record, spec provider.Spec, look func(*workspace.Workspace, context.Context) (T, error)) (none T, _ error) {
	git, err := rd.projects.gitSettings(ctx, cfg, r.Tenant)
	if err != nil {
		return none, err
	}
	options := rd.projects.workspaceOptions(r, rd.projects.Of(cfg))
	options.Ignore = git.Ignore
	// If the view is a folder, its files tell without the strategy's program.
	if options.Custom, err = rd.views.open(ctx, cfg, r); err != nil && !options.Custom.OwnsFolder() {
		return none, err
	}
	if r.Phase == ready {
		options.Session, _, err = rd.engines.dial(ctx, r.Engine, spec)
		if err == nil {
			defer options.Session.Close()
		} else if !errors.Is(err, errEnvironmentGone) && (!spec.NoStart || !errors.Is(err, provider.ErrStopped)) {
			return none, err
		}
	}
	return look(workspace.New(options, workspace.Settings{Rules: r.rules()}), ctx)
}
