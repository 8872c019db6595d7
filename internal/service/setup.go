package service

import (
	"context"

	"sandbox-mcp/internal/sandbox"
)

// setUp sees to the sandbox's set-up. The way back to the work never depends on it.
func (c *call) setUp(ctx context.Context) error {
	need, wait := c.setupNeed, max(c.patience, DefaultWait)
	if c.caller.User {
		wait = 0 // A person can interrupt a set-up that hangs, and a model cannot.
	}
	if c.layout.inHome(c.conn.Guest.Home, c.written) {
		need = sandbox.SetupForHome
	}
	switch c.tool {
	case toolExec, "run":
		need = sandbox.SetupForCommand
	case "restore":
		need = sandbox.SetupInTheWay
	case "diff", toolApply, "pull", "history", "process":
		need = sandbox.SetupUnneeded
	}
	err := c.conn.SetUp(c.reporting(ctx), need, wait, sandbox.Env{})
	if secrets := c.conn.SetupSecrets(); len(secrets) > 0 && !c.loaded.Config.Workspace.ShowEnvSecrets {
		c.maskEnvValues(secrets)
	}
	for _, notice := range c.conn.Notices() {
		c.note(notice)
	}
	return err
}
