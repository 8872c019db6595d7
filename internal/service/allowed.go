package service

import (
	"cmp"
	"context"
	"errors"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/workspace"
)

// An allowedCall is a call that the gate has allowed. It alone makes, reaches, stops or destroys a sandbox.
type allowedCall struct {
	*call
	action  gate.Action       // as it was judged
	applied workspace.Applied // what an operation with a plan wrote

	// These are set once it is connected, which for an operation that needs the sandbox is before it runs.
	conn  *sandbox.Conn
	link  *Link
	asker *asker // nil unless its caller can ask

	ownVariables map[string]string // what the request gave its command
	envFiles     *envAnswer        // the last that this call got

	presumed *wire.KnownEnv       // what the guest has yet to confirm: see [runPresuming]
	scan     *workspace.EarlyScan // begun for its checkpoint

	keepsNoOutput bool // its command's output is a person's terminal, in which secrets are not masked
	stderrIsOurs  bool // its command's standard error carries data for the call, and no output

	began time.Time // when the sandbox was ready
	due   time.Time // when the caller's wait is over

	// othersWrote is set for a call that changes files, and reports whether another such call has overlapped with it.
	othersWrote func() bool
}

// prepare connects to the sandbox, lets it follow the project, and sees to its set-up.
func (c *allowedCall) prepare(ctx context.Context) error {
	// Nothing has run yet, so a connection that turns out to be lost gets one more try.
	for retry := true; ; retry = false {
		connecting := ctx
		if retry && !c.loaded.Config.Workspace.ShowEnvSecrets {
			connecting = sandbox.WithoutPing(ctx) // The question about .env files shows a loss just as well.
		}
		if err := c.connect(connecting); retry && errors.Is(err, wire.ErrLost) {
			continue
		} else if err != nil {
			return err
		}
		waited := c.awaitLateRecordings(ctx)
		// Following the project would have to wait for a checkpoint that is being taken.
		if len(c.backend.late.running(c.conn)) == 0 {
			c.noteLateRecordings()
			prepared, err := c.conn.Prepare(c.withProgress(ctx))
			if retry && errors.Is(err, wire.ErrLost) {
				continue
			}
			c.noteAll(prepared.Notes, prepared.Lasting)
			if prepared.Behind != "" {
				c.noteOnce([2]string{c.name, prepared.Behind}, "The project changed since the sandbox last pulled; a pull brings that in.")
			}
			if err != nil {
				return err
			}
		}
		// The set-up may write .env files, and its error may quote them.
		errSetUp := c.setUp(ctx, c.needs.setup)
		var err error
		if errSetUp == nil && c.needs.oneTrip && c.conn.ConfirmsCalls() {
			err = c.presumeEnvFiles(ctx)
		} else {
			err = c.maskEnvFiles(ctx)
		}
		c.began = time.Now()
		c.due = c.began.Add(cmp.Or(c.needs.wait, DefaultWait) - waited)
		if !retry || errSetUp != nil || !errors.Is(err, wire.ErrLost) {
			return cmp.Or(errSetUp, err)
		}
	}
}

// connect starts the sandbox, or makes it if the call may.
func (c *allowedCall) connect(ctx context.Context) error {
	if err := c.loaded.CheckProject(); err != nil {
		return err
	}
	open := c.backend.manager.Open
	if c.mayCreate() {
		open = c.backend.manager.Ensure
	}
	conn, err := c.openSandbox(ctx, func(ctx context.Context) (*sandbox.Conn, error) { return open(ctx, c.loaded, c.ref()) })
	if err != nil {
		return err
	}
	return c.useConn(ctx, conn)
}

// useConn makes conn the call's connection, with its proxy and its endpoint running.
func (c *allowedCall) useConn(ctx context.Context, conn *sandbox.Conn) error {
	link, err := c.backend.linkTo(ctx, conn)
	if err != nil {
		return err
	}
	if err := conn.RestoreOnly(); err != nil && !c.needs.restoreOnly {
		c.note(conn.Notices()...)
		return err
	}
	c.stopAsking()
	c.conn, c.link, c.layout = conn, link, layoutIn(c.loaded, conn)
	c.startAsking(ctx)
	if conn.Unisolated {
		c.noteOnce(conn.Key, "No isolation: under the provider "+conn.Provider+", nothing keeps commands from the user's files and network.")
	}
	return nil
}

// setUp runs the sandbox's set-up, or waits for it, as far as the call needs.
func (c *allowedCall) setUp(ctx context.Context, need sandbox.SetupNeed) error {
	wait := max(c.needs.wait, DefaultWait)
	if c.caller.User {
		wait = 0 // A person can interrupt a set-up that hangs, and a model cannot.
	}
	if c.layout.inHome(c.conn.Guest.Home, c.needs.written) {
		need = sandbox.SetupForHome
	}
	var env sandbox.Env
	var err error
	// The way back to the work starts no set-up, and must not fail for what only a set-up needs.
	if c.conn.SetupDue() && need != sandbox.SetupUnneeded && need != sandbox.SetupInTheWay {
		env, err = c.link.env(ctx)
	}
	// A wait in which the person was asked something does not count.
	for again := err == nil; again; {
		_, ended := c.asked()
		err = c.conn.SetUp(c.withProgress(ctx), need, wait, env)
		given, _ := c.asked()
		again = given > ended && errors.Is(err, sandbox.ErrSetupRunning)
	}
	if secrets := c.conn.SetupSecrets(); len(secrets) > 0 && !c.loaded.Config.Workspace.ShowEnvSecrets {
		c.maskEnvValues(secrets)
	}
	c.note(c.conn.Notices()...)
	c.explainSetup(ctx, err)
	return err
}
