//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
)

// An attempt is an operation that is ready to run, and what must hold however far it gets.
type attempt struct {
	tool      string
	arguments arguments
	command   []string // for the command line, if there is no tool
	guests    []string // keys; the first that runs is the victim

	watched       string // the folder that it changes, if any
	before, after listing
	saved         listing // the workspace's last checkpoint, if before is in none
	untouched     map[string]listing
	then          func(context.Context, outcome) error // further checks; may be nil
}

type operation struct {
	name     string
	prepare  func(*crashTrial, context.Context) (attempt, error)
	hostOnly bool // no guest takes part
}

func operations() []operation {
	return []operation{
		{name: "snapshot", prepare: (*crashTrial).snapshot},
		{name: "restore", prepare: (*crashTrial).restore},
		{name: "pull", prepare: (*crashTrial).pull},
		{name: "apply", prepare: (*crashTrial).apply},
		{name: "apply --undo", prepare: (*crashTrial).undo},
		{name: "fork", prepare: (*crashTrial).forking},
		{name: "rm", prepare: (*crashTrial).removal},
		{name: "gc", prepare: (*crashTrial).collection},
	}
}

// work has the agent change files. It returns an attempt that touches neither workspace nor project.
func (c *crashTrial) work(ctx context.Context) (attempt, error) {
	r, err := c.server.call(ctx, "exec", arguments{Command: changes(c.random, agentArea)})
	if err != nil {
		return attempt{}, err
	}
	workspace, errWorkspace := list(c.workspace)
	project, errProject := list(c.project)
	c.remember(r.Checkpoint, workspace)
	return attempt{guests: []string{c.main}, untouched: map[string]listing{c.workspace: workspace, c.project: project}}, errors.Join(errWorkspace, errProject)
}

// startOver drops the sandbox's work, and gives it the project's present state.
func (c *crashTrial) startOver(ctx context.Context) error {
	_, err := c.server.call(ctx, "exec", arguments{Command: "true"})
	if err == nil {
		_, err = c.server.call(ctx, "restore", arguments{Checkpoint: "base"})
	}
	if err == nil {
		_, err = c.server.call(ctx, "pull", arguments{})
	}
	return err
}

// freshWork is work that starts from the project's present state.
func (c *crashTrial) freshWork(ctx context.Context) (attempt, error) {
	if err := c.startOver(ctx); err != nil {
		return attempt{}, err
	}
	return c.work(ctx)
}

// changing says that the attempt takes a folder to another state.
func (a *attempt) changing(folder string, after listing) {
	a.watched, a.before, a.after = folder, a.untouched[folder], after
	delete(a.untouched, folder)
}

func shell(ctx context.Context, folder, script string) (listing, error) {
	command := exec.CommandContext(ctx, "/bin/sh", "-c", script)
	command.Dir, command.Env = folder, plainEnv()
	if output, err := command.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("change %s: %w: %s", folder, err, output)
	}
	return list(folder)
}

// snapshot changes the workspace between calls, as a background process would, so that there are files to store.
func (c *crashTrial) snapshot(ctx context.Context) (attempt, error) {
	a, err := c.work(ctx)
	if err != nil {
		return a, err
	}
	a.saved = a.untouched[c.workspace]
	a.untouched[c.workspace], err = shell(ctx, c.workspace, changes(c.random, agentArea))
	a.tool = "snapshot"
	a.changing(c.workspace, a.untouched[c.workspace])
	return a, err
}

func (c *crashTrial) restore(ctx context.Context) (attempt, error) {
	a, err := c.work(ctx)
	if err != nil {
		return a, err
	}
	id := c.returned[c.random.IntN(len(c.returned))]
	a.tool, a.arguments = "restore", arguments{Checkpoint: id}
	a.changing(c.workspace, c.expected[id])
	return a, nil
}

func (c *crashTrial) pull(ctx context.Context) (attempt, error) {
	a, err := c.freshWork(ctx)
	if err != nil {
		return a, err
	}
	a.untouched[c.project], err = shell(ctx, c.project, changes(c.random, userArea))
	a.tool = "pull"
	a.changing(c.workspace, a.untouched[c.workspace].with(userArea, a.untouched[c.project]))
	a.then = c.repeat(a)
	return a, err
}

func (c *crashTrial) apply(ctx context.Context) (attempt, error) {
	a, err := c.freshWork(ctx)
	if err != nil {
		return a, err
	}
	a.tool = "apply"
	a.changing(c.project, a.untouched[c.workspace])
	a.then = c.repeat(a)
	return a, nil
}

// repeat makes the same call again, which must reach the intended state. That shows that the base agrees with the files.
func (c *crashTrial) repeat(a attempt) func(context.Context, outcome) error {
	return func(ctx context.Context, _ outcome) error {
		if _, err := c.server.call(ctx, a.tool, a.arguments); err != nil {
			return err
		}
		return expect(a.watched, a.after)
	}
}

func (c *crashTrial) undo(ctx context.Context) (attempt, error) {
	a, err := c.apply(ctx)
	if err != nil {
		return a, err
	}
	if _, err := c.server.call(ctx, a.tool, a.arguments); err != nil {
		return a, err
	}
	a.tool, a.command, a.before, a.after = "", []string{"apply", "--undo"}, a.after, a.before
	return a, nil
}

func (c *crashTrial) forking(ctx context.Context) (attempt, error) {
	a, err := c.work(ctx)
	a.tool, a.arguments, a.guests = "sandbox", arguments{Action: "fork", Name: forkSandbox}, []string{c.fork, c.main}
	a.then = func(ctx context.Context, o outcome) error {
		exists, err := c.wholeOrAbsent(ctx, a.untouched[c.workspace])
		if err == nil && !exists && o.err == nil {
			return errors.New("the fork was returned, and is gone")
		}
		if err == nil && !exists {
			_, err = c.server.call(ctx, a.tool, a.arguments)
		}
		return errors.Join(err, c.dropFork(ctx))
	}
	return a, err
}

func (c *crashTrial) removal(ctx context.Context) (attempt, error) {
	a, err := c.work(ctx)
	if err != nil {
		return a, err
	}
	if err := c.makeFork(ctx); err != nil {
		return a, err
	}
	a.command, a.guests = []string{"rm", "--force", "--sandbox", forkSandbox}, []string{c.fork}
	a.then = func(ctx context.Context, o outcome) error {
		exists, err := c.wholeOrAbsent(ctx, a.untouched[c.workspace])
		switch {
		case err != nil || !exists:
			return err
		case o.err == nil:
			return errors.New("the sandbox was removed, and is back")
		}
		return c.dropFork(ctx)
	}
	return a, nil
}

// collection makes and removes a fork, so that gc has a history to delete.
func (c *crashTrial) collection(ctx context.Context) (attempt, error) {
	a, err := c.work(ctx)
	if err == nil {
		err = c.makeFork(ctx)
	}
	if err == nil {
		_, err = c.server.call(ctx, "exec", arguments{Sandbox: forkSandbox, Command: changes(c.random, agentArea)})
	}
	if err == nil {
		err = c.dropFork(ctx)
	}
	a.command = []string{"gc", "--grace", "0s"}
	return a, err
}

// makeFork leaves a process running in the fork, which must not outlive it.
func (c *crashTrial) makeFork(ctx context.Context) error {
	_, err := c.server.call(ctx, "sandbox", arguments{Action: "fork", Name: forkSandbox})
	if err == nil {
		_, err = c.server.call(ctx, "exec", arguments{Sandbox: forkSandbox, Command: "sleep 600", Background: true})
	}
	return err
}

func (c *crashTrial) dropFork(ctx context.Context) error {
	_, err := c.run(ctx, "rm", "--force", "--sandbox", forkSandbox)
	return err
}

// wholeOrAbsent makes sure that the fork either has exactly these files, or is unknown.
func (c *crashTrial) wholeOrAbsent(ctx context.Context, files listing) (exists bool, _ error) {
	r, err := c.server.call(ctx, "exec", arguments{Sandbox: forkSandbox, Command: "true"})
	if r.Code == "not_found" {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, expect(c.forkWorkspace, files)
}
