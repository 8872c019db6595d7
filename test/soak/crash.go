//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

const (
	// These keep the store small enough to verify after every kill. Git's objects fill it faster.
	killsPerWorld      = 50
	killsPerRepository = 10

	mainSandbox = "default"
	forkSandbox = "fork"

	power = "power" // the victim of a power cut
)

// A Tally counts the kills of one victim during one operation.
type Tally struct {
	Operation, Victim string
	Kills             int
	Interrupted       int // the operation gave no result, or a failure
	Midway            int // right after the kill a folder was in neither state, or held staging files; after a power cut, the workspace was taken back
}

// A CrashReport holds the figures of [Crash].
type CrashReport struct {
	Tallies    []*Tally
	Kills      int
	Restored   int             // how often a returned id was restored and compared
	Recoveries []time.Duration // from each kill to the end of the next command
	Took       time.Duration
}

func (r *CrashReport) String() string {
	var b strings.Builder
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "operation\tvictim\tkills\tinterrupted\tmidway")
	for _, t := range r.Tallies {
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%d\n", t.Operation, t.Victim, t.Kills, t.Interrupted, t.Midway)
	}
	_ = table.Flush() // A builder cannot fail.
	fmt.Fprintf(&b, "%d kills and %d exact restores in %s; next command after a kill: %s\n", r.Kills, r.Restored, r.Took.Round(time.Second), spread(r.Recoveries))
	return b.String()
}

func spread(times []time.Duration) string {
	if len(times) == 0 {
		return "none"
	}
	sorted := slices.Sorted(slices.Values(times))
	at := func(percent int) time.Duration {
		return sorted[(len(sorted)-1)*percent/100].Round(100 * time.Microsecond)
	}
	return fmt.Sprintf("median %s, p99 %s, worst %s", at(50), at(99), at(100))
}

// A crashTrial kills processes in one world. A long run goes through several.
type crashTrial struct {
	*world
	random *rand.Rand
	report *CrashReport

	disk                     *disk // only for power cuts
	server                   *server
	main, fork               string // keys
	returned                 []string
	expected                 map[string]listing // by returned id
	workspace, forkWorkspace string
}

// A scenario is an operation, and whom to kill during it.
type scenario struct {
	prepare func(*crashTrial, context.Context) (attempt, error)
	guest   bool
	tally   *Tally
	window  *time.Duration // the next kill comes at a random time up to this; 0 until the operation has been timed
}

// Crash kills the server, or the guest, at random points of every operation that changes state. After
// each kill the next command must work, each folder must be wholly before or wholly after, returned ids
// must restore exactly, and the store must verify. The report is valid even with an error.
func Crash(ctx context.Context, options Options, kills int) (*CrashReport, error) {
	return crash(ctx, options, operations(), kills, "server", "guest")
}

func crash(ctx context.Context, options Options, operations []operation, kills int, victims ...string) (*CrashReport, error) {
	report, began := &CrashReport{}, time.Now()
	var scenarios []scenario
	for _, op := range operations {
		window := new(time.Duration)
		for _, victim := range victims {
			if op.hostOnly && victim == "guest" {
				continue
			}
			report.Tallies = append(report.Tallies, &Tally{Operation: op.name, Victim: victim})
			scenarios = append(scenarios, scenario{op.prepare, victim == "guest", report.Tallies[len(report.Tallies)-1], window})
		}
	}
	random := rand.New(rand.NewPCG(options.Seed, 0))
	perWorld := killsPerWorld
	if options.repository {
		perWorld = killsPerRepository
	}
	for report.Kills < kills {
		c := &crashTrial{random: random, report: report, expected: map[string]listing{}}
		err := c.inNewWorld(ctx, options, scenarios, min(report.Kills+perWorld, kills))
		report.Took = time.Since(began)
		if err != nil {
			return report, fmt.Errorf("seed %d, after %d kills: %w", options.Seed, report.Kills, err)
		}
		fmt.Fprintf(options.Log, "%d kills, %s\n", report.Kills, report.Took.Round(time.Second))
	}
	return report, nil
}

// inNewWorld makes a world, runs rounds in it, and removes it.
func (c *crashTrial) inNewWorld(ctx context.Context, options Options, scenarios []scenario, until int) (err error) {
	if scenarios[0].tally.Victim == power {
		if c.disk, err = newDisk(ctx, options.Dir); err != nil {
			return err
		}
		defer func() { err = c.disk.end(err) }()
		options.Dir = c.disk.mount
	}
	if c.world, err = newWorld(ctx, options, c.random); err != nil {
		return err
	}
	if c.disk != nil {
		if err := flush(c.disk.mount, always); err != nil {
			return c.end(err)
		}
	}
	return c.end(c.runAndCheck(ctx, scenarios, until))
}

// runAndCheck runs rounds until the report has so many kills, and then checks the world as a whole.
func (c *crashTrial) runAndCheck(ctx context.Context, scenarios []scenario, until int) (err error) {
	for name, key := range map[string]*string{mainSandbox: &c.main, forkSandbox: &c.fork} {
		printed, err := c.run(ctx, "key", name)
		if err != nil {
			return err
		}
		*key = strings.TrimSpace(printed)
	}
	c.keys, c.workspace, c.forkWorkspace = []string{c.main, c.fork}, c.inspector.workspace(c.main), c.inspector.workspace(c.fork)
	if c.server, err = c.serve(ctx); err != nil {
		return err
	}
	err = c.rounds(ctx, scenarios, until)
	for i := 0; i < len(c.returned) && err == nil; i++ {
		err = c.checkRestore(ctx, c.returned[i])
	}
	if c.server != nil {
		c.server.stop()
	}
	if err != nil {
		return err
	}
	// A connection that outlived a killed server would keep the guest going.
	for deadline := time.Now().Add(stepTimeout); c.inspector.running(ctx, c.main); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("the sandbox runs on with no user")
		}
	}
	return c.clear(ctx, mainSandbox)
}

func (c *crashTrial) rounds(ctx context.Context, scenarios []scenario, until int) error {
	round := c.round
	if c.disk != nil {
		round = c.powerRound
	}
	for n := 0; c.report.Kills < until; n++ {
		if n%len(scenarios) == 0 {
			c.random.Shuffle(len(scenarios), func(i, j int) { scenarios[i], scenarios[j] = scenarios[j], scenarios[i] })
		}
		p := scenarios[n%len(scenarios)]
		if err := round(ctx, p); err != nil {
			return fmt.Errorf("killing the %s in %s: %w", p.tally.Victim, p.tally.Operation, err)
		}
	}
	return nil
}

func (c *crashTrial) round(ctx context.Context, p scenario) error {
	a, err := p.prepare(c, ctx)
	if err != nil {
		return fmt.Errorf("before the kill: %w", err)
	}
	outcome, err := c.interrupt(ctx, a, p)
	if err != nil {
		return err
	}
	if a.watched != "" && expect(a.watched, a.before, a.after) != nil {
		p.tally.Midway++
	}
	began := time.Now()
	if !p.guest && a.tool != "" {
		c.server.stop()
		if c.server, err = c.serve(ctx); err != nil {
			return err
		}
	}
	next, err := c.server.call(ctx, "exec", arguments{Command: "true"})
	if p.guest && outcome.err == nil && next.Code == "unavailable" {
		// The guest took so long to die that this call, and not the operation, was the one in progress.
		_, err = c.server.call(ctx, "exec", arguments{Command: "true"})
	}
	if err != nil {
		return fmt.Errorf("the next command: %w", err)
	}
	c.report.Recoveries = append(c.report.Recoveries, time.Since(began))
	if err := c.checkOutcome(ctx, a, outcome); err != nil {
		return err
	}
	if _, err := c.run(ctx, "verify"); err != nil {
		return err
	}
	return c.checkRestore(ctx, c.returned[c.random.IntN(len(c.returned))])
}

// An outcome is what the caller of an operation got back.
type outcome struct {
	result
	err    error
	took   time.Duration
	killed bool
}

// interrupt starts an attempt, and kills the victim at a random point of it.
func (c *crashTrial) interrupt(ctx context.Context, a attempt, p scenario) (outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	process, wait := c.server.command.Process, func() (result, error) { return c.server.call(ctx, a.tool, a.arguments) }
	if a.tool == "" {
		j, err := c.start(ctx, a.command...)
		if err != nil {
			return outcome{}, err
		}
		process, wait = j.Process, func() (result, error) { return result{}, j.wait() } //nolint:unparam // A tool has a result.
	}
	began, done := time.Now(), make(chan outcome, 1)
	go func() {
		r, err := wait()
		done <- outcome{result: r, err: err, took: time.Since(began)}
	}()
	time.Sleep(time.Duration(c.random.Float64() * float64(*p.window)))
	var killed bool
	switch {
	case *p.window == 0:
	case p.guest:
		killed = slices.ContainsFunc(a.guests, func(key string) bool { return c.inspector.kill(ctx, key) })
	default:
		killed = process.Kill() == nil || c.disk != nil
		cancel()
	}
	o := <-done
	o.killed = killed
	c.count(p, o)
	// An operation may fail only if a process was killed. If that was the guest, the code must be "unavailable".
	if o.err != nil && (!killed || p.guest && o.Code != "unavailable") {
		return o, errors.Join(errors.New("the operation failed in a way that the kill does not explain"), o.err)
	}
	return o, nil
}

// count records an outcome. It also fits the window to the operation's duration, so that most kills come
// during the operation, and some at its very end.
func (c *crashTrial) count(p scenario, o outcome) {
	if o.err == nil {
		*p.window = o.took + o.took/10
	} else {
		p.tally.Interrupted++
		*p.window += *p.window / 10
	}
	if o.killed {
		c.report.Kills++
		p.tally.Kills++
	}
}

func (c *crashTrial) checkOutcome(ctx context.Context, a attempt, o outcome) error {
	if a.watched != "" {
		states := []listing{a.after}
		if o.err != nil {
			states = append(states, a.before)
		}
		if err := expect(a.watched, states...); err != nil {
			return err
		}
	}
	for folder, state := range a.untouched {
		if err := expect(folder, state); err != nil {
			return err
		}
	}
	if a.watched == c.workspace {
		c.remember(o.Checkpoint, a.after)
		c.remember(o.Undo, a.before)
	}
	if a.then == nil {
		return nil
	}
	return a.then(ctx, o)
}

// remember notes the files that a checkpoint id must restore.
func (c *crashTrial) remember(id string, state listing) {
	if id != "" && c.expected[id] == nil {
		c.returned, c.expected[id] = append(c.returned, id), state
	}
}

// checkRestore restores a returned id, and compares the files with those remembered for it.
func (c *crashTrial) checkRestore(ctx context.Context, id string) error {
	return c.restoresAs(ctx, id, c.expected[id])
}

func (c *crashTrial) restoresAs(ctx context.Context, id string, state listing) error {
	if _, err := c.server.call(ctx, "restore", arguments{Checkpoint: id}); err != nil {
		return err
	}
	c.report.Restored++
	if err := expect(c.workspace, state); err != nil {
		return fmt.Errorf("restore %s: %w", id, err)
	}
	return nil
}
