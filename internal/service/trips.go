package service

import (
	"context"
	"errors"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/wire"
)

// A call has to know that the sandbox is alive and what its .env files hold, then does its work, and then scans. To make
// that one round trip, it presumes that the first two are as they last were. The guest checks that before the work,
// and goes on to scan after it.

// runPresuming runs an operation, and runs it again if it had presumed something wrong, and so has done nothing.
func runPresuming[R any](ctx context.Context, c *allowedCall, run func(*allowedCall) (R, error)) (R, error) {
	defer func() { c.scan.Close() }()
	notices := len(c.notices)
	result, err := run(c)
	switch {
	case c.presumed == nil:
		return result, err
	case errors.Is(err, wire.ErrLost):
		c.notices, c.needs.oneTrip = c.notices[:notices], false
		c.unreserve() // A rebuild may take minutes, and a lost node ends the sandboxes of many tenants at once.
		err = c.prepare(ctx)
	case errors.Is(err, wire.ErrNotRun):
		err = c.maskEnvFiles(ctx)
	default:
		return result, err
	}
	if err != nil {
		return result, err
	}
	return run(c)
}

// settle takes the error of a call that carried what was presumed. Unless that was wrong, the work may have begun, and
// must not be repeated.
func (c *allowedCall) settle(err error) {
	if !errors.Is(err, wire.ErrNotRun) {
		c.presumed = nil
	}
}

// isVoid reports whether an error only has [runPresuming] run the operation again.
func (c *allowedCall) isVoid(err error) bool { return err != nil && c.presumed != nil }

// callGuest calls a method that changes no file.
func callGuest[Req, Res any](ctx context.Context, c *allowedCall, method wire.Method[Req, Res], request Req) (Res, error) {
	response, _, err := method.CallWith(ctx, c.conn.Session, wire.Steps{Env: c.presumed}, request)
	c.settle(err)
	return response, err
}

// callAndScan calls a method, and begins the scan for the call's checkpoint.
func callAndScan[Req, Res any](ctx context.Context, c *allowedCall, method wire.Method[Req, Res], request Req) (Res, error) {
	if c.caller.RecordsLater || len(c.backend.late.running(c.conn)) > 0 {
		return callGuest(ctx, c, method, request)
	}
	scan := c.conn.Workspace.PlanScan()
	if scan == nil {
		return callGuest(ctx, c, method, request)
	}
	steps := wire.Steps{Env: c.presumed, Scan: &scan.Request}
	if c.knowsEnvSecrets() { // A file that has lost one is repaired before the checkpoint.
		steps.EnvAfter = &wire.KnownEnv{Query: envfile.Query{Global: c.conn.Ignore()}, Sum: c.envFiles.sum}
	}
	response, next, err := method.CallWith(ctx, c.conn.Session, steps, request)
	c.settle(err)
	if next != nil {
		scan.Next, c.scan = next, scan
	}
	return response, err
}
