package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A setupState says how far the set-up of an environment has got. It is "" once it has succeeded, or if there is none.
type setupState string

const (
	setupPending setupState = "pending"
	setupStarted setupState = "started" // for the first time, and it runs still or was interrupted
	setupFailed  setupState = "failed"
)

// hasEnded reports whether a run has come to its end, after which the saved home folder is put back.
func (s setupState) hasEnded() bool { return s == "" || s == setupFailed }

// A SetupNeed says what a call needs of the set-up. Only the last three can fail for it.
type SetupNeed int

const (
	// SetupWanted starts one that is pending, and waits for it a little. It suits calls that read or write files.
	SetupWanted SetupNeed = iota
	// SetupUnneeded neither starts it nor waits.
	SetupUnneeded
	// SetupInTheWay ends one that is running, in any process. It stays due.
	SetupInTheWay
	// SetupForHome suits a write in the home folder. Until a run has ended it is SetupForCommand, since what is
	// there by then counts as generated, and is not kept. After that it is SetupWanted.
	SetupForHome
	// SetupForCommand waits for it, and runs a failed one again if something has changed. Only the first
	// failure stops a command, since commands are how it is mended.
	SetupForCommand
	// SetupRequired runs it unless it has succeeded.
	SetupRequired
)

const (
	// setupGrace is how long after its start a set-up holds up calls that only want it.
	setupGrace = 10 * time.Second
	// clockTick is the longest step of the kernel's clock for files.
	clockTick = 10 * time.Millisecond

	setupFailedNotice = "The set-up has failed, so what it installs may be missing. It runs again before the next command once a file or the configuration " +
		"has changed, or at once with the sandbox action start."
)

// A setupRun is one attempt at the set-up. It goes on when its caller gives up, and holds no lock that
// other calls need.
type setupRun struct {
	cfg     *config.Loaded
	extra   Env
	owner   string // of its processes
	started time.Time
	cancel  context.CancelCauseFunc
	done    chan struct{}
	process atomic.Pointer[string] // the id of its shell

	// These are set before done is closed.
	err     error
	failed  bool   // a step did, rather than the run being interrupted
	first   bool   // the environment's set-up had never ended before
	blocked bool   // a connection of its waits for approval
	head    string // the checkpoint of the files that it failed on, or "" if that is unknown

	told, refused atomic.Bool // a result has given its failure; a command has been refused for it
}

func (r *setupRun) running() bool {
	select {
	case <-r.done:
		return false
	default:
		return true
	}
}

// setupLock is held while the set-up runs.
func (id identity) setupLock() string { return "setup/" + id.id() + "/" + id.Tenant }

// SetupDue reports whether [Conn.SetUp] may have something to do.
func (b *Conn) SetupDue() bool { return b.entry.Setup != "" && !b.isSetUp.Load() }

// SetUp sees to workspace.setup as far as a call needs. A command waits for it for at most wait, unless that is 0.
// What there is to tell is in [Box.Notices] afterwards. Once it has succeeded this costs nothing.
func (b *Conn) SetUp(ctx context.Context, need SetupNeed, wait time.Duration, extra Env) error {
	if !b.SetupDue() {
		return nil
	}
	if need == SetupInTheWay {
		return b.manager.endSetup(ctx, b.entry.identity)
	}
	if need == SetupForHome {
		e, err := b.recorded(ctx)
		if err != nil {
			return err
		}
		need = SetupWanted
		if e.ownsHome() && !e.Setup.hasEnded() {
			need = SetupForCommand
		}
	}
	run, err := b.setupRunFor(ctx, need, extra)
	if err != nil || run == nil {
		return err
	}
	waited := run.running()
	var timeout <-chan time.Time
	switch {
	case need == SetupWanted:
		timeout = time.After(setupGrace - time.Since(run.started))
	case need == SetupUnneeded:
		timeout = time.After(0)
	case wait > 0:
		timeout = time.After(wait)
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-timeout:
	case <-run.done:
	}
	return b.reportSetup(run, need, waited)
}

// setupRunFor returns the run that a call goes by, which it starts if need be. With nil there is none to wait for.
func (b *Conn) setupRunFor(ctx context.Context, need SetupNeed, extra Env) (*setupRun, error) {
	b.setupMu.Lock()
	defer b.setupMu.Unlock()
	last := b.setup
	if last != nil && last.running() {
		return last, nil
	}
	e, err := b.recorded(ctx)
	if err != nil {
		return nil, err
	}
	failed := last != nil && last.failed
	switch {
	case e.Setup == "":
		b.isSetUp.Store(true)
		return nil, nil
	case need == SetupRequired, need == SetupWanted && e.Setup == setupPending, need == SetupForCommand && (!failed || b.mayHelp(ctx, last)):
		b.setup, err = b.startSetup(ctx, extra)
		return b.setup, err
	case failed:
		return last, nil
	case e.Setup == setupFailed:
		b.notify(setupFailedNotice)
	case e.Setup == setupStarted:
		b.notify("The set-up has not finished, so what it installs may be missing. The next command waits for it.")
	}
	return nil, nil
}

// recorded returns the entry of the box's environment as it is now.
func (b *Conn) recorded(ctx context.Context) (*entry, error) {
	e, err := b.manager.get(ctx, b.entry.identity)
	if err == nil && (e == nil || e.Build != b.entry.Build) {
		err = errHalted
	}
	return e, err
}

// mayHelp reports whether anything that a failed run depended on has changed.
func (b *Conn) mayHelp(ctx context.Context, last *setupRun) bool {
	if last.blocked || last.head == "" || last.cfg != b.Config() {
		return true
	}
	newest, err := b.Workspace.Recent(ctx, 1)
	return err != nil || len(newest) == 0 || newest[0].ID != last.head
}

func (b *Conn) reportSetup(run *setupRun, need SetupNeed, waited bool) error {
	strict := need == SetupForCommand || need == SetupRequired
	switch {
	case run.running():
		progress := "another process runs it"
		if process := run.process.Load(); process != nil {
			progress = "it is the process " + *process
		}
		if strict {
			return errs.Unavailable.Errorf("the set-up is still running, so nothing was done; call again to go on waiting. If it hangs, %s: "+
				"the process tool shows its output, and commands run once it is killed", progress)
		}
		b.notify("The set-up is still running, so files may be missing or half written; " + progress + ".")
	case run.err == nil:
	case need == SetupRequired, strict && !run.failed, strict && run.first && (waited || !run.refused.Load()):
		run.told.Store(true)
		run.refused.Store(true)
		return run.err
	case !run.told.Swap(true):
		b.notify("The set-up did not succeed: " + run.err.Error())
	default:
		b.notify(setupFailedNotice)
	}
	return nil
}

func (b *Conn) startSetup(ctx context.Context, extra Env) (*setupRun, error) {
	m := b.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.life.Err() != nil {
		return nil, errShuttingDown
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	run := &setupRun{cfg: b.Config(), extra: extra, owner: rand.Text(), started: time.Now(), cancel: cancel, done: make(chan struct{})}
	m.tasks.Go(func() {
		defer close(run.done)
		defer cancel(nil)
		defer context.AfterFunc(m.life, func() { cancel(errShuttingDown) })()
		// The lock is free again for the hooks, which may use the sandbox through the command line.
		var ran bool
		ran, run.err = b.attemptSetup(ctx, run)
		switch {
		case ran && run.err == nil:
			m.runHook(ctx, run.cfg, run.cfg.Config.Hooks.OnReady, event{Type: "ready", Sandbox: b.Name, Key: b.Key})
		case run.failed:
			m.runHook(ctx, run.cfg, run.cfg.Config.Hooks.OnError, event{Type: "error", Sandbox: b.Name, Key: b.Key, Error: maskSecrets(run.cfg, run.err.Error())})
		}
	})
	return run, nil
}

// attemptSetup runs the steps, unless another process turns out to have done so, and records how they ended.
func (b *Conn) attemptSetup(ctx context.Context, run *setupRun) (ran bool, _ error) {
	m := b.manager
	running, stop := m.untilHalted(ctx, b.entry.identity)
	defer stop()
	unlock, err := m.options.Store.Records().Lock(running, b.entry.setupLock(), record.Exclusive)
	if err != nil {
		return false, interruption(running, err)
	}
	defer unlock()
	e, err := b.recorded(running)
	if err != nil || e.Setup == "" {
		return false, interruption(running, err)
	}
	run.first = !e.Setup.hasEnded()
	if run.first {
		if err := m.amend(running, *e, func(e *entry) { e.Setup = setupStarted }); err != nil {
			return false, err
		}
	}
	before, _ := b.Workspace.Record(running, workspace.Cause{Summary: "before the set-up"}) // Without it, a failure is not taken back.
	failure := interruption(running, runSetup(running, b, run))

	var state setupState
	if failure != nil {
		state = setupFailed
		b.undoSetup(ctx, run, before.Head)
		if !run.failed {
			return true, failure
		}
	} else if run.cfg.Config.Lifecycle.Snapshot != config.SnapshotNone {
		// Past a limit it still runs commands, and each result says that it is not checkpointed.
		_, err = b.Workspace.Save(ctx, checkpoint.Setup, workspace.Cause{Summary: "the set-up"})
		if err != nil && !errors.Is(err, errs.LimitExceeded) {
			b.notify(fmt.Sprintf("No checkpoint was taken after the set-up: %v.", err))
		}
	}
	if run.first {
		time.Sleep(clockTick) // What the set-up wrote in the home folder must be older than what comes next.
		if err := m.restoreHome(ctx, b, *e); err != nil {
			run.failed = false
			return true, err
		}
	}
	if err := m.amend(ctx, *e, func(e *entry) { e.Setup = state }); err != nil {
		return true, err
	}
	return true, failure
}

// interruption returns why a run was ended, in place of the error that this caused.
func interruption(ctx context.Context, err error) error {
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, wire.ErrLost):
		return errHalted
	}
	return err
}

// undoSetup ends what an unfinished run started, and takes back what it wrote in the workspace. Half an
// installation would pass for the agent's work, and keep the sandbox from following a mended project.
func (b *Conn) undoSetup(ctx context.Context, run *setupRun, since string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoWithin)
	defer cancel()
	_, err := wire.KillOwned.Call(ctx, b.Session, run.owner)
	if err = errors.Join(err, b.noteSetupSecrets(ctx)); err != nil || since == "" {
		return
	}
	guest, err := wire.Info.Call(ctx, b.Session, wire.None{})
	if err != nil {
		return
	}
	// With other processes alive, some of the changes may be theirs.
	var saved string
	run.head, saved, err = b.Workspace.TakeBackSetup(ctx, since, guest.Processes == 0)
	switch {
	case err != nil:
		b.notify(fmt.Sprintf("What the unfinished set-up wrote is still in the workspace: %v.", err))
	case saved != "":
		b.notify(fmt.Sprintf("What the unfinished set-up wrote in the workspace was taken back; the checkpoint %s has it.", saved))
	}
}

// noteSetupSecrets reads the .env files before they are taken back, since the set-up's output may quote them.
func (b *Conn) noteSetupSecrets(ctx context.Context) error {
	files, err := wire.EnvFiles.Call(ctx, b.Session, envfile.Query{Global: b.Ignore(), Search: true})
	var secrets []string
	for _, file := range files {
		secrets = append(secrets, file.Secrets...)
	}
	b.setupSecrets.Store(&secrets)
	return err
}

// SetupSecrets returns the secrets that the .env files held when a set-up last failed or was ended.
func (b *Conn) SetupSecrets() []string {
	if secrets := b.setupSecrets.Load(); secrets != nil {
		return *secrets
	}
	return nil
}

// cancelSetup ends this process's run of the set-up, if there is one.
func (b *Conn) cancelSetup() {
	b.setupMu.Lock()
	run := b.setup
	b.setupMu.Unlock()
	if run != nil {
		run.cancel(errShuttingDown)
		<-run.done
	}
}

// endSetup ends a run of the set-up in any process, and waits until it has cleared up.
func (m *Manager) endSetup(ctx context.Context, id identity) error {
	records := m.options.Store.Records()
	release, err := records.Lock(ctx, id.haltLock(), record.Shared)
	if err != nil {
		return err
	}
	defer release()
	unlock, err := records.Lock(ctx, id.setupLock(), record.Exclusive)
	if err == nil {
		unlock()
	}
	return err
}
