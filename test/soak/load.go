//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/tools"
)

// A Shape says how much load to make.
type Shape struct {
	Clients, Sandboxes int
	Duration           time.Duration
	Pause              time.Duration // the mean wait between a client's calls
}

// A loader is a trial of load.
type loader struct {
	*world
	Options
	Shape
	service *service.Service
	guests  []string // the environments' folders

	// calls is shared by the clients and taken alone for a sample, which so counts no call's own needs.
	calls sync.RWMutex

	mu     sync.Mutex
	report LoadReport
}

// Load has many clients work in a few sandboxes. Every call must succeed and give what its client wrote,
// and what the server and the guests hold must level off. The server runs in this process, so that its
// goroutines can be counted and the race detector sees it. The report is valid even with an error.
func Load(ctx context.Context, options Options, shape Shape) (*LoadReport, error) {
	l := &loader{Options: options, Shape: shape}
	if min(shape.Clients, shape.Sandboxes) < 1 || shape.Duration <= 0 {
		return &l.report, errors.New("the clients, the sandboxes and the duration must all be above zero")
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
	names, err := l.create(ctx)
	if err == nil {
		err = l.drive(ctx, names)
	}
	if err = errors.Join(err, l.service.Close(context.WithoutCancel(ctx), sandbox.Ending{})); err == nil {
		err = errors.Join(l.clear(ctx, names...), l.report.growth(l.Duration >= warmAfter))
	}
	return &l.report, l.end(err)
}

// withClient connects a client of its own to the server.
func (l *loader) withClient(ctx context.Context, use func(session) error) error {
	requests, to := io.Pipe()
	from, replies := io.Pipe()
	served := make(chan error, 1)
	go func() {
		served <- errors.Join(tools.ServeStdio(ctx, l.service, tools.Options{}, requests, replies), replies.Close(), requests.Close())
	}()
	s, err := connect(ctx, from, to)
	if err == nil {
		err = use(s)
	}
	return errors.Join(err, to.Close(), <-served, s.mcp.Close())
}

func (l *loader) create(ctx context.Context) (names []string, _ error) {
	err := l.withClient(ctx, func(s session) error {
		for n := range l.Sandboxes {
			name := fmt.Sprint("box", n)
			made, err := s.call(ctx, "sandbox", arguments{Action: "create", Name: name})
			if err != nil {
				return err
			}
			names, l.guests = append(names, name), append(l.guests, l.native().environment(made.Key))
		}
		return nil
	})
	return names, err
}

func (l *loader) drive(ctx context.Context, names []string) error {
	group, ctx := errgroup.WithContext(ctx)
	working, stop := context.WithCancel(ctx)
	defer stop()
	// The trial begins once each client has made a call, or a slow start would count as growth.
	var starting sync.WaitGroup
	starting.Add(l.Clients)
	for n := range l.Clients {
		group.Go(func() error {
			started := sync.OnceFunc(starting.Done)
			defer started()
			return l.withClient(ctx, func(s session) error {
				a := agent{session: s, chance: rand.New(rand.NewPCG(l.Seed, uint64(n+1))), sandbox: names[n%len(names)], file: fmt.Sprint("client", n)}
				if err := a.act(ctx); err != nil {
					return err
				}
				started()
				return l.pace(ctx, working.Done(), &a)
			})
		})
	}
	starting.Wait()
	began := time.Now()
	for n := 1; n <= samples && rest(working.Done(), time.Until(began.Add(l.Duration*time.Duration(n)/samples))); n++ {
		l.sample(time.Since(began))
	}
	stop()
	return group.Wait()
}

// rest waits, and reports false if it was stopped.
func rest(stopped <-chan struct{}, wait time.Duration) bool {
	select {
	case <-stopped:
		return false
	case <-time.After(wait):
		return true
	}
}

func (l *loader) pace(ctx context.Context, stopped <-chan struct{}, a *agent) error {
	for rest(stopped, time.Duration(2*a.chance.Float64()*float64(l.Pause))) {
		l.calls.RLock()
		began := time.Now()
		err := a.act(ctx)
		took := time.Since(began)
		l.calls.RUnlock()
		if err != nil {
			return err
		}
		l.mu.Lock()
		l.report.Calls = append(l.report.Calls, took)
		l.mu.Unlock()
	}
	return nil
}

// An agent keeps one file, in a sandbox that it shares.
type agent struct {
	session
	chance        *rand.Rand
	sandbox, file string
	content       string
}

// act makes one call, picked by chance.
func (a *agent) act(ctx context.Context) error {
	tool, args, want := a.choose(fmt.Sprintln(a.chance.Uint64()))
	args.Sandbox = a.sandbox
	r, err := a.call(ctx, tool, args)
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
	switch n := a.chance.IntN(20); {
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
