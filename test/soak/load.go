//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/tools"
)

// LoadOptions say how much load to make. A round lasts until each client has made RoundCalls calls, and until
// the round's share of Duration has passed.
type LoadOptions struct {
	Clients, Sandboxes int
	RoundCalls         int
	Duration           time.Duration
	Pause              time.Duration // the mean wait between a client's calls
}

// A loadTrial has one server, and the agents that call it.
type loadTrial struct {
	*world
	Options
	LoadOptions
	service *service.Service
	guests  []string // the environments' folders

	mu     sync.Mutex // guards report.Calls during a round
	report LoadReport
}

// Load has many clients work in a few sandboxes. Every call must succeed and give what its client wrote,
// and what the server and the guests hold must level off. The server runs in this process, so that its
// goroutines can be counted and the race detector sees it. The report is valid even with an error.
func Load(ctx context.Context, options Options, load LoadOptions) (*LoadReport, error) {
	l := &loadTrial{Options: options, LoadOptions: load}
	if min(load.Clients, load.Sandboxes, load.RoundCalls) < 1 {
		return &l.report, errors.New("the clients, the sandboxes and the calls of a round must all be above zero")
	}
	var err error
	if l.world, err = newWorld(ctx, options, rand.New(rand.NewPCG(options.Seed, 0))); err != nil {
		return &l.report, err
	}
	// Each checkpoint then has a large new tree, so the server's cache of them is full early in the trial.
	if _, err := shell(ctx, l.project, "seq -f wide%g 200 | xargs touch"); err != nil {
		return &l.report, l.end(err)
	}
	l.service = service.New(service.Options{
		Flags: config.Flags{Project: l.project, Config: l.config, StateDir: l.state}, Serving: true, Binary: l.binary,
		Log: slog.New(slog.NewTextHandler(options.Log, &slog.HandlerOptions{Level: slog.LevelWarn})),
	})
	var sandboxes []string
	for n := range l.Sandboxes {
		sandboxes = append(sandboxes, fmt.Sprint("box", n))
	}
	err = l.work(ctx, sandboxes)
	err = errors.Join(err, l.service.Close(context.WithoutCancel(ctx), sandbox.Ending{}))
	if err == nil {
		err = l.clear(ctx, sandboxes...)
	}
	return &l.report, l.end(err)
}

// work connects the agents, makes the sandboxes, and takes a sample after each round.
func (l *loadTrial) work(ctx context.Context, sandboxes []string) (err error) {
	var agents []*agent
	for n := range l.Clients {
		s, disconnect, failure := l.connectInProcess(ctx)
		defer func() { err = errors.Join(err, disconnect()) }()
		if failure != nil {
			return failure
		}
		agents = append(agents, &agent{
			session: s, random: rand.New(rand.NewPCG(l.Seed, uint64(n+1))), sandbox: sandboxes[n%len(sandboxes)], file: fmt.Sprint("client", n),
		})
	}
	for _, name := range sandboxes {
		made, err := agents[0].call(ctx, "sandbox", arguments{Action: "create", Name: name})
		if err != nil {
			return err
		}
		l.guests = append(l.guests, l.native().environment(made.Key))
	}

	began := time.Now()
	for round := 1; round <= rounds; round++ {
		end := began.Add(l.Duration * time.Duration(round) / rounds)
		group, ctx := errgroup.WithContext(ctx)
		for _, a := range agents {
			group.Go(func() error { return l.callUntil(ctx, a, end) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
		l.report.Samples = append(l.report.Samples, l.sample(time.Since(began)))
		fmt.Fprintf(l.Log, "%d calls, %s\n", len(l.report.Calls), time.Since(began).Round(time.Second))
	}

	// Work that a call left to the background holds goroutines and descriptors for a while. Only a leak stays.
	for deadline := time.Now().Add(stepTimeout); ; time.Sleep(100 * time.Millisecond) {
		err := l.report.growth(l.Duration >= warmAfter)
		if err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
		l.report.Samples[rounds-1] = l.sample(time.Since(began))
	}
}

// connectInProcess connects a new client to the server. Call disconnect even after an error.
func (l *loadTrial) connectInProcess(ctx context.Context) (_ session, disconnect func() error, _ error) {
	requests, to := io.Pipe()
	from, replies := io.Pipe()
	served := make(chan error, 1)
	go func() {
		served <- errors.Join(tools.ServeStdio(ctx, l.service, tools.Options{}, requests, replies), replies.Close(), requests.Close())
	}()
	s, err := connect(ctx, from, to)
	return s, func() error { return errors.Join(to.Close(), <-served, s.mcp.Close()) }, err
}

// callUntil makes one agent's calls of a round.
func (l *loadTrial) callUntil(ctx context.Context, a *agent, end time.Time) error {
	for made := 0; made < l.RoundCalls || time.Now().Before(end); made++ {
		time.Sleep(time.Duration(2 * a.random.Float64() * float64(l.Pause)))
		began := time.Now()
		if err := a.act(ctx); err != nil {
			return err
		}
		took := time.Since(began)
		l.mu.Lock()
		l.report.Calls = append(l.report.Calls, took)
		l.mu.Unlock()
	}
	return nil
}

// An agent keeps one file, in a sandbox that it shares.
type agent struct {
	session
	random        *rand.Rand
	sandbox, file string
	content       string
}

// act makes one call, picked at random.
func (a *agent) act(ctx context.Context) error {
	tool, args, want := a.choose(fmt.Sprintln(a.random.Uint64()))
	args.Sandbox = a.sandbox
	r, err := a.call(ctx, tool, args)
	// Agents share a sandbox, so that one notice is in order.
	r.Notices = slices.DeleteFunc(r.Notices, func(notice string) bool {
		return strings.HasPrefix(notice, "Before this command began, others changed")
	})
	switch got := r.Stdout + r.Content; {
	case err != nil:
		return err
	case len(r.Notices) > 0:
		return fmt.Errorf("%s in %s: %s", tool, a.sandbox, strings.Join(r.Notices, " "))
	case want != "" && got != want:
		return fmt.Errorf("%s of %s in %s gave %q, but its client wrote %q", tool, a.file, a.sandbox, got, want)
	}
	return nil
}

// choose returns a call, and the output that it must give, if any.
func (a *agent) choose(fresh string) (tool string, _ arguments, want string) {
	old := a.content
	switch n := a.random.IntN(20); {
	case old == "" || n < 3:
		a.content = fresh
		return "write", arguments{Path: a.file, Content: fresh}, ""
	case n < 6:
		a.content = fresh
		return "edit", arguments{Path: a.file, OldText: old, NewText: fresh}, ""
	case n < 8:
		a.content = fresh
		return "exec", arguments{Command: fmt.Sprintf("echo %s | tee %s", strings.TrimSpace(fresh), a.file)}, fresh
	case n < 11:
		return "exec", arguments{Command: "cat " + a.file}, old
	case n < 15:
		return "read", arguments{Path: a.file}, old
	case n < 16:
		return "exec", arguments{Command: "seq 20000"}, ""
	case n < 17:
		return "search", arguments{Pattern: strings.TrimSpace(old)}, ""
	default:
		return []string{"diff", "history", "snapshot"}[n-17], arguments{}, ""
	}
}
