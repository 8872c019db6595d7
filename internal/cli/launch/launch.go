// Package launch starts the user's own agent on the host, with everything that it runs or writes in a sandbox.
//
// One process, the launcher, holds the service for the whole launch, and serves the client's steps and the MCP
// tools. A launch edits no file of the user's, and never reads the client's login. What is particular to a client
// is in a package below this one, which provides a [Client].
package launch

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

// SecretVariable holds [Launch.Secret] in the client's environment. A server that finds it set was started by a
// client that already has a sandbox.
const SecretVariable = "SANDBOX_MCP_LAUNCH"

// ServerName is the name under which a client lists our tools. It is the one that install uses, so that the launch's
// server takes the place of an installed one.
const ServerName = "sandbox"

// A Client is an agent's program that can be launched.
type Client struct {
	agents.Program
	// Resume is the client's arguments that continue its last conversation.
	Resume string

	// Prepare starts what serves the client, with [Launch.Go], and returns how to start the client. It fails if
	// anything in the user's arguments or settings would let the agent work on the host.
	Prepare func(context.Context, *Launch) (Command, error)
}

// A Command is how a client is started.
type Command struct {
	Dir  string   // "" is the launcher's own
	Args []string // all of them, the user's included
	Env  []string // NAME=value, on top of the launcher's own
}

// Options are what the command line gives a launch.
type Options struct {
	Service *service.Service
	Sandbox string   // its name; the service holds it already
	Args    []string // the user's arguments for the client
	Version string   // ours
	Log     *slog.Logger
}

// A Launch is one run of a client.
type Launch struct {
	Options
	Program string         // the client's path
	Places  config.Places  // of the project
	Caller  service.Caller // the agent, for every call to the service
	Dir     string         // a private folder, which is removed when the launch ends
	Secret  string         // what a connection to the launcher must know

	ctx     context.Context // ends when the client has exited
	workers sync.WaitGroup
	asker   asker
}

// Find returns the path of the client's program, if it is installed and new enough.
func (c Client) Find(ctx context.Context) (string, error) {
	program, err := exec.LookPath(c.Name)
	if err != nil {
		return "", errs.NotFound.Errorf("%s is not on your PATH; install it, as with `npm install -g %s`", c.Name, c.Package)
	}
	output, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return "", errs.Unavailable.Errorf("ask %s for its version: %w; check that it starts", program, err)
	}
	return program, c.CheckVersion(string(output), "")
}

// Run runs the program that [Client.Find] gave, on this process's standard streams, and returns its exit code.
// Once the client has started, only its exit ends the launch: signals are passed on to it.
func (c Client) Run(ctx context.Context, program string, options Options) (int, error) {
	caller := service.Caller{ClientID: rand.Text(), Client: "with:" + c.Name, Sandbox: options.Sandbox, Holds: true}
	loaded, err := options.Service.Config(caller)
	if err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("", "sandbox-mcp-")
	if err != nil {
		return 0, fmt.Errorf("make the launch's folder: %w", err)
	}
	defer os.RemoveAll(dir)

	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	l := &Launch{Options: options, Program: program, Places: loaded.Places, Caller: caller, Dir: dir, Secret: rand.Text(), ctx: serving}
	l.asker.turn = make(chan struct{}, 1)
	l.Caller.Ask, l.Caller.AsksAnyTime = l.asker.ask, true
	l.Caller.SkillFolders = func() []string { return c.SkillFolders(loaded.Places.Home) }
	defer l.workers.Wait()
	defer stop()
	command, err := c.Prepare(ctx, l)
	if err != nil {
		return 0, err
	}
	command.Env = append(command.Env, SecretVariable+"="+l.Secret)
	return runClient(ctx, program, command)
}

// Go runs work beside the client. Its context ends when the client has exited, and the launch waits for it.
func (l *Launch) Go(work func(context.Context)) {
	l.workers.Go(func() { work(l.ctx) })
}
