package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// A setupState says how far the set-up of an environment has got. It is "" once it has succeeded, or if there is none.
type setupState string

const (
	setupPending setupState = "pending"
	setupStarted setupState = "started" // its first run is going on, or was interrupted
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

// ErrSetupRunning is wrapped by the error of a call whose wait for the set-up is over.
var ErrSetupRunning = errors.New("the set-up is still running")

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
	blocked bool   // a network connection that it tried waits for approval
	head    string // the checkpoint of the files that it failed on, or "" if that is unknown

	told    atomic.Bool // a result has given its failure
	refused atomic.Bool // a command has been refused for it
}

func (r *setupRun) running() bool { return !poll.Closed(r.done) }

// SetupDue reports whether [Conn.SetUp] may have something to do.
func (c *Conn) SetupDue() bool { return c.record.Setup != "" && !c.isSetUp.Load() }

// SetUp runs workspace.setup, or waits for it, as far as a call needs. A command waits for at most wait, unless
// that is 0. The steps get extra on top of [Conn.Env]. What there is to tell is in [Conn.Notices] afterwards.
func (c *Conn) SetUp(ctx context.Context, need SetupNeed, wait time.Duration, extra Env) error {
	if !c.SetupDue() {
		return nil
	}
	if need == SetupInTheWay {
		return c.manager.records.interruptSetup(ctx, c.record.identity)
	}
	if need == SetupForHome {
		r, err := c.currentRecord(ctx)
		if err != nil {
			return err
		}
		need = SetupWanted
		if c.manager.homes.keeps(*r) && !r.Setup.hasEnded() {
			need = SetupForCommand
		}
	}
	run, err := c.setupRunFor(ctx, need, extra)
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
	return c.reportSetup(run, need, waited)
}

// setupRunFor returns the run whose result counts for a call, and starts one if need be. Nil means that there is none.
func (c *Conn) setupRunFor(ctx context.Context, need SetupNeed, extra Env) (*setupRun, error) {
	c.setupMu.Lock()
	defer c.setupMu.Unlock()
	last := c.setup
	if last != nil && last.running() {
		return last, nil
	}
	r, err := c.currentRecord(ctx)
	if err != nil {
		return nil, err
	}
	failed := last != nil && last.failed
	switch {
	case r.Setup == "":
		c.isSetUp.Store(true)
		return nil, nil
	case need == SetupRequired, need == SetupWanted && r.Setup == setupPending, need == SetupForCommand && (!failed || c.worthRetrying(ctx, last)):
		c.setup, err = c.startSetup(ctx, extra)
		return c.setup, err
	case failed:
		return last, nil
	case r.Setup == setupFailed:
		c.notify(setupFailedNotice)
	case r.Setup == setupStarted:
		c.notify("The set-up has not finished, so what it installs may be missing. The next command waits for it.")
	}
	return nil, nil
}

// worthRetrying reports whether anything that a failed run depended on has changed.
func (c *Conn) worthRetrying(ctx context.Context, last *setupRun) bool {
	if last.blocked || last.head == "" || last.cfg != c.Config() {
		return true
	}
	newest, err := c.Workspace.Recent(ctx, 1)
	return err != nil || len(newest) == 0 || newest[0].ID != last.head
}

// reportSetup returns an error if the call must not go on, and else leaves a notice of a run that has not succeeded.
func (c *Conn) reportSetup(run *setupRun, need SetupNeed, waited bool) error {
	strict := need == SetupForCommand || need == SetupRequired
	switch {
	case run.running():
		progress := "another process runs it"
		if process := run.process.Load(); process != nil {
			progress = "it is the process " + *process
		}
		if strict {
			return errs.Unavailable.Errorf("%w, so nothing was done; call again to go on waiting. If it hangs, %s: "+
				"the process tool shows its output, and commands run once it is killed", ErrSetupRunning, progress)
		}
		c.notify("The set-up is still running, so files may be missing or half written; " + progress + ".")
	case run.err == nil:
	case need == SetupRequired, strict && !run.failed, strict && run.first && (waited || !run.refused.Load()):
		run.told.Store(true)
		run.refused.Store(true)
		return run.err
	case !run.told.Swap(true):
		c.notify("The set-up did not succeed: " + run.err.Error())
	default:
		c.notify(setupFailedNotice)
	}
	return nil
}

func (c *Conn) startSetup(ctx context.Context, extra Env) (_ *setupRun, err error) {
	run := &setupRun{cfg: c.Config(), extra: extra, owner: rand.Text(), started: time.Now(), done: make(chan struct{})}
	run.cancel, err = c.manager.tasks.start(ctx, func(ctx context.Context) {
		defer close(run.done)
		var ran bool
		ran, run.err = c.attemptSetup(ctx, run)
		// The lock is free again, since a hook may use the sandbox through the command line.
		switch {
		case ran && run.err == nil:
			c.manager.hooks.onReady(ctx, run.cfg, c.record)
		case run.failed:
			c.manager.hooks.onError(ctx, run.cfg, c.record, run.err, c.SetupSecrets()...)
		}
	})
	if err != nil {
		return nil, err
	}
	return run, nil
}

// attemptSetup runs the steps, unless another process turns out to have done so, and records how they ended.
func (c *Conn) attemptSetup(ctx context.Context, run *setupRun) (ran bool, _ error) {
	m := c.manager
	running, stop := m.records.untilInterrupted(ctx, c.record.identity)
	defer stop()
	unlock, err := m.records.lock(running, setupLock, c.record.identity)
	if err != nil {
		return false, interruption(running, err)
	}
	defer unlock()
	r, err := c.currentRecord(running)
	if err != nil || r.Setup == "" {
		return false, interruption(running, err)
	}
	run.first = !r.Setup.hasEnded()
	if run.first {
		if err := m.records.update(running, *r, func(r *record) { r.Setup = setupStarted }); err != nil {
			return false, err
		}
	}
	before, _ := c.Workspace.Record(running, workspace.Cause{Summary: "before the set-up"}) // Without it, a failure is not taken back.
	failure := interruption(running, runSetup(running, c, run))

	var state setupState
	if failure != nil {
		state = setupFailed
		c.undoSetup(ctx, run, before.Head)
		if !run.failed {
			return true, failure
		}
	} else if run.cfg.Config.Lifecycle.Snapshot != config.SnapshotNone {
		// Past a limit it still runs commands, and each result says that it is not checkpointed.
		_, err = c.Workspace.Save(ctx, checkpoint.Setup, workspace.Cause{Summary: "the set-up"})
		if err != nil && !errors.Is(err, errs.LimitExceeded) {
			c.notify(fmt.Sprintf("No checkpoint was taken after the set-up: %v.", err))
		}
	}
	if run.first {
		time.Sleep(clockTick) // What the set-up wrote in the home folder must be older than what comes next.
		if err := m.homes.restore(ctx, *r, c); err != nil {
			run.failed = false
			return true, err
		}
	}
	if err := m.records.update(ctx, *r, func(r *record) { r.Setup = state }); err != nil {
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
		return errInterrupted
	}
	return err
}

// undoSetup ends what an unfinished run started, and takes back what it wrote in the workspace. Half an
// installation would pass for the agent's work, and keep the sandbox from following a mended project.
func (c *Conn) undoSetup(ctx context.Context, run *setupRun, since string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	_, errKill := wire.KillOwned.Call(ctx, c.Session, run.owner)
	errSecrets := c.noteSetupSecrets(ctx)
	if errKill != nil || errSecrets != nil || since == "" {
		return
	}
	guest, err := wire.Info.Call(ctx, c.Session, wire.None{})
	if err != nil {
		return
	}
	// With other processes alive, some of the changes may be theirs.
	var saved string
	run.head, saved, err = c.Workspace.TakeBackSetup(ctx, since, guest.Processes == 0)
	switch {
	case err != nil:
		c.notify(fmt.Sprintf("What the unfinished set-up wrote is still in the workspace: %v.", err))
	case saved != "":
		c.notify(fmt.Sprintf("What the unfinished set-up wrote in the workspace was taken back; the checkpoint %s has it.", saved))
	}
}

// noteSetupSecrets reads the .env files before they are taken back, since the set-up's output may quote them.
func (c *Conn) noteSetupSecrets(ctx context.Context) error {
	files, err := wire.EnvFiles.Call(ctx, c.Session, envfile.Query{Global: c.Ignore(), Search: true})
	var secrets []string
	for _, file := range files {
		secrets = append(secrets, file.Secrets...)
	}
	c.setupSecrets.Store(&secrets)
	return err
}

// SetupSecrets returns the secrets that the .env files held when a set-up last failed or was ended.
func (c *Conn) SetupSecrets() []string {
	if secrets := c.setupSecrets.Load(); secrets != nil {
		return *secrets
	}
	return nil
}

// cancelSetup ends this process's run of the set-up, if there is one.
func (c *Conn) cancelSetup() {
	c.setupMu.Lock()
	run := c.setup
	c.setupMu.Unlock()
	if run != nil {
		run.cancel(errShuttingDown)
		<-run.done
	}
}

// setupTail is how much of a failed step's output is shown.
const setupTail = 4000

// runSetup runs the steps in one shell, which prints a mark before each.
func runSetup(ctx context.Context, conn *Conn, run *setupRun) error {
	container := conn.container.Load()
	// What is shown has no value of the host's variables.
	steps, toRun := container.choice.steps(run.cfg, run.cfg.DevcontainerVariables()), container.choice.steps(run.cfg, container.variables)
	env, err := conn.Env()
	if err != nil {
		return err
	}
	env.Vars = slices.DeleteFunc(append(env.Vars, run.extra.Vars...), wire.NamesEditor)
	env.Secrets = append(env.Secrets, run.extra.Secrets...)
	minFree := new(int64(conn.Config().Config.Resources.MinFreeDisk))
	log := &setupLog{mark: rand.Text(), steps: steps, report: progressOf(ctx)}
	// A step that exits with 0 ends its shell, and the next gets a new one.
	for first := 0; first < len(steps); first = log.step + 1 {
		log.step = first
		command, err := wire.Start(ctx, conn.Session, wire.ExecRequest{
			Command: setupScript(log.mark, toRun, first), Title: setupTitle(steps), Env: env.Vars, Secrets: env.Secrets, Owner: run.owner, MinFreeDisk: minFree,
		})
		if err != nil {
			return err
		}
		run.process.Store(&command.Process)
		_ = command.CloseWrite() // Wait reports a lost connection.
		result, err := command.Wait(log, log)
		if err != nil {
			return err
		}
		if result.ExitCode != 0 {
			run.failed, run.blocked = true, slices.ContainsFunc(result.Notices, func(n wire.Notice) bool { return n.Approval != "" })
			return log.failure(result)
		}
	}
	return nil
}

// setupTitle names the set-up in the list of processes, and in a question about what it does.
func setupTitle(steps []config.Step) string {
	var commands []string
	for _, step := range steps {
		commands = append(commands, cmp.Or(step.Run, strings.Join(step.Parallel, " & ")))
	}
	return "workspace.setup: " + strings.Join(commands, "; ")
}

func setupScript(mark string, steps []config.Step, first int) string {
	var script strings.Builder
	// Descriptor 9 keeps the marks in sight, whatever a step redirects.
	script.WriteString("exec 2>&1 9>&1\n")
	say := func(step, member int) string { return fmt.Sprintf("echo %s:%d:%d >&9", mark, step, member) }
	for i := first; i < len(steps); i++ {
		script.WriteString(say(i, 0) + "\n")
		if len(steps[i].Parallel) == 0 {
			fmt.Fprintf(&script, "eval %s\n_status=$?; [ $_status = 0 ] || exit $_status\n", text.Quote(steps[i].Run))
		}
		for j, command := range steps[i].Parallel {
			fmt.Fprintf(&script, "(eval %s) &\n_job%d=$!\n", text.Quote(command), j)
		}
		for j := range steps[i].Parallel {
			fmt.Fprintf(&script, "wait $_job%[1]d && _status%[1]d=0 || _status%[1]d=$?\n", j)
		}
		for j := range steps[i].Parallel {
			fmt.Fprintf(&script, "[ $_status%[1]d = 0 ] || { %[2]s; exit $_status%[1]d; }\n", j, say(i, j+1))
		}
	}
	return script.String()
}

// A setupLog follows the marks in the set-up's output, and keeps the end of the current step's.
type setupLog struct {
	mark   string
	steps  []config.Step
	report func(step string, done, total int64)

	step, member int // a member, from 1, is that of a parallel group which failed
	tail         []byte
}

func (l *setupLog) Write(p []byte) (int, error) {
	l.tail = append(l.tail, p...)
	for {
		before, rest, _ := bytes.Cut(l.tail, []byte(l.mark))
		line, after, complete := bytes.Cut(rest, []byte("\n"))
		if !complete {
			break
		}
		var step, member int
		_, err := fmt.Sscanf(string(line), ":%d:%d", &step, &member)
		l.tail = slices.Concat(before, after)
		// With set -x the shell prints the command that prints a mark, too.
		if err != nil || step < l.step || step >= len(l.steps) || member < 0 || member > len(l.steps[step].Parallel) {
			continue
		}
		l.step, l.member = step, member
		if member == 0 {
			l.tail = l.tail[len(before):]
			l.report("set-up: "+text.Shorten(text.Line(l.command()), 80), int64(step), int64(len(l.steps)))
		}
	}
	l.tail = l.tail[max(0, len(l.tail)-2*setupTail):]
	return len(p), nil
}

func (l *setupLog) command() string {
	switch step := l.steps[l.step]; {
	case l.member > 0:
		return step.Parallel[l.member-1]
	case len(step.Parallel) > 0:
		return strings.Join(step.Parallel, " & ")
	default:
		return step.Run
	}
}

func (l *setupLog) failure(result wire.Result) error {
	tail := text.Tail(string(l.tail), setupTail)
	if len(tail) < len(l.tail) {
		tail = "…" + tail
	}
	lines := append([]string{strings.TrimSpace(tail)}, result.Limits...)
	for _, notice := range result.Notices {
		lines = append(lines, notice.Text)
	}
	return errs.Unavailable.Errorf("step %d of the set-up, `%s`, failed with exit code %d. The sandbox's files and history can still be used, and from now on "+
		"commands run in spite of it. Mend the cause with edit, restore or exec, and it runs again before the next command. Its output ends:\n%s",
		l.step+1, text.Shorten(l.command(), 500), result.ExitCode, strings.Join(lines, "\n"))
}
