//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

// The targets of [Team].
const (
	maxServerMemory = 1_000_000_000
	maxSlowdown     = 3
)

// TeamOptions give the size of a trial of a team server.
type TeamOptions struct {
	Tenants  int           // five of them are greedy, each in its own way
	Greed    bool          // without it, there are only the outages
	AtOnce   int           // how many calls and sandboxes a greedy tenant has
	FileSize int           // of the file that one of them compares
	Round    time.Duration // the least time for each way
	Pause    time.Duration // the mean wait between a quiet tenant's calls
	Outages  int

	Resources config.Resources // only Memory and PIDs; zero leaves the default
}

// A TeamReport holds the figures of [Team].
type TeamReport struct {
	Rounds      []*TeamRound
	Outages     map[string]int
	Checkpoints int // that were returned during the outages, and read back after them
	Interrupted int // calls that met an outage, and returned no checkpoint
}

// A TeamRound is a time in which some tenants are greedy.
type TeamRound struct {
	Name          string
	Greedy        atomic.Int64    // their calls
	Ours, Control []time.Duration // the quiet tenants' calls
	Peak          int64           // the server's resident memory so far
}

type teamTrial struct {
	Options
	TeamOptions
	database, bucket daemon
	ours, control    *deployment
	report           TeamReport
}

// Team runs a team server on a PostgreSQL and an S3 server of its own. First some tenants are greedy, while the others
// make each call twice: there, and on a control server that has no greedy tenant. None of their calls may fail. Then
// come the outages. It needs root. The report is valid even with an error.
func Team(ctx context.Context, options Options, team TeamOptions) (_ *TeamReport, err error) {
	t := &teamTrial{Options: options, TeamOptions: team, report: TeamReport{Outages: map[string]int{}}}
	if team.Tenants <= len(greedyWays) || team.AtOnce < 1 {
		return &t.report, fmt.Errorf("there must be more than %d tenants, and at least one call at once", len(greedyWays))
	}
	// The database's user cannot enter a test's own folder.
	daemons, err := os.MkdirTemp("", "soak-daemons-")
	if err == nil {
		err = errors.Join(adoptOrphans(), mountMemory(daemons, 4<<30))
	}
	if err != nil {
		return &t.report, err
	}
	t.database = daemon{"postgres.sh", daemons + "/postgres", freePort()}
	t.bucket = daemon{"s3.sh", daemons + "/s3", freePort(1, 2, 3, 10000, 10001, 10002, 10003)}
	if err = t.deploy(ctx); err == nil && team.Greed {
		err = t.compare(ctx)
	}
	if err == nil && team.Outages > 0 {
		err = t.survive(ctx)
	}

	ctx = context.WithoutCancel(ctx)
	err = errors.Join(err, t.ours.close(ctx), t.control.close(ctx), t.database.do(ctx, "down"), t.bucket.do(ctx, "down"),
		unix.Unmount(daemons, unix.MNT_DETACH), os.Remove(daemons), awaitNoChildren(ctx, func() {}))
	if t.control != nil {
		err = errors.Join(err, t.control.end(nil))
	}
	if t.ours != nil {
		err = t.ours.end(err)
	}
	return &t.report, err
}

func (t *teamTrial) deploy(ctx context.Context) error {
	if err := errors.Join(t.database.do(ctx, "up"), t.bucket.do(ctx, "up")); err != nil {
		return err
	}
	address := func(name string) string {
		return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%s?sslmode=disable", t.database.port, name)
	}
	conn, err := pgx.Connect(ctx, address("postgres"))
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, "CREATE DATABASE control")
	if err := errors.Join(err, conn.Close(ctx)); err != nil {
		return err
	}
	// The disk is such that a sandbox's default share holds the large file.
	diskSize := 2 * t.AtOnce * max(t.FileSize+8<<20, 24<<20)
	settings := func(database string) string {
		return fmt.Sprintf(`workspace: {source: {empty: true}}
resources: {memory: %d, pids: %d}
tenants: {max_sandboxes: %d, max_history: %d}
store: {database: %q, blobs: "s3://test?endpoint=http://127.0.0.1:%d"}
`, t.Resources.Memory, t.Resources.PIDs, t.AtOnce, 8*t.FileSize, address(database), t.bucket.port+3)
	}
	if t.ours, err = newDeployment(ctx, t.Options, settings("postgres"), diskSize, t.Tenants); err != nil || !t.Greed {
		return err
	}
	t.control, err = newDeployment(ctx, t.Options, settings("control"), diskSize, t.Tenants)
	return err
}

// A quietTenant has a client of each server.
type quietTenant struct {
	ours, control session
	random        *rand.Rand
	calls         int
}

// compare runs a round with no greedy tenant, one for each of them, and one with all.
func (t *teamTrial) compare(ctx context.Context) error {
	var quiet []*quietTenant
	for n := len(greedyWays); n < t.Tenants; n++ {
		ours, errOurs := t.ours.connect(ctx, n, t.ours.replicas[0])
		control, errControl := t.control.connect(ctx, n, t.control.replicas[0])
		if err := errors.Join(errOurs, errControl); err != nil {
			return err
		}
		q := &quietTenant{ours: ours, control: control, random: rand.New(rand.NewPCG(t.Seed, uint64(n)))}
		if _, _, err := q.call(ctx); err != nil {
			return err
		}
		quiet = append(quiet, q)
	}
	if err := t.round(ctx, "nobody", quiet); err != nil {
		return err
	}
	var all []greedyCall
	for n, way := range greedyWays {
		s, err := t.ours.connect(ctx, n, t.ours.replicas[0])
		if err != nil {
			return err
		}
		s.timeout = 2 * greedyWait * time.Second // Its calls queue behind each other.
		call, err := way.prepare(ctx, s, t.TeamOptions)
		if err == nil {
			err = t.round(ctx, way.name, quiet, call)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", way.name, err)
		}
		all = append(all, call)
	}
	return t.round(ctx, "all", quiet, all...)
}

// round lasts until its time is up, each greedy tenant has had an answer, and each quiet one has made a call.
// Every fifth then makes a sandbox.
func (t *teamTrial) round(ctx context.Context, name string, quiet []*quietTenant, greedy ...greedyCall) error {
	round := &TeamRound{Name: name}
	t.report.Rounds = append(t.report.Rounds, round)
	group, ctx := errgroup.WithContext(ctx)
	greed, endGreed := context.WithCancel(ctx)
	defer endGreed()
	answered := make([]atomic.Bool, len(greedy))
	for i, call := range greedy {
		for worker := range t.AtOnce {
			group.Go(func() error {
				return insist(greed, call, worker, func() {
					round.Greedy.Add(1)
					answered[i].Store(true)
				})
			})
		}
	}
	end := time.Now().Add(t.Round)
	over := func() bool {
		for i := range answered {
			if !answered[i].Load() {
				return false
			}
		}
		return time.Now().After(end)
	}

	var mu sync.Mutex
	var working sync.WaitGroup
	working.Add(len(quiet))
	for n, q := range quiet {
		group.Go(func() error {
			defer working.Done()
			for last := false; !last; last = over() {
				time.Sleep(time.Duration(2*q.random.Float64()*float64(t.Pause)) + 20*time.Millisecond)
				ours, control, err := q.call(ctx)
				if err != nil {
					return fmt.Errorf("a quiet tenant: %w", err)
				}
				mu.Lock()
				round.Ours, round.Control = append(round.Ours, ours), append(round.Control, control)
				mu.Unlock()
			}
			if n%5 > 0 {
				return nil
			}
			return q.createAndDestroy(ctx)
		})
	}
	working.Wait()
	endGreed()
	err := group.Wait()
	peak, errPeak := t.ours.replicas[0].peakMemory()
	round.Peak = peak
	fmt.Fprintln(t.Log, round)
	return errors.Join(err, errPeak)
}

// call makes the same call on both servers, in a random order. It is a write, a command and a read in turn.
func (q *quietTenant) call(ctx context.Context) (ours, control time.Duration, err error) {
	content := fmt.Sprintln("version", q.calls/3)
	tool := []string{"write", "exec", "read"}[q.calls%3]
	args := []arguments{{Path: "file", Content: content}, {Command: "cat file"}, {Path: "file"}}[q.calls%3]
	q.calls++
	var took [2]time.Duration
	for _, side := range q.random.Perm(2) {
		began := time.Now()
		r, err := []session{q.ours, q.control}[side].call(ctx, tool, args)
		took[side] = time.Since(began)
		switch {
		case err != nil:
			return 0, 0, err
		case tool == "write" && r.Checkpoint == "", tool != "write" && r.Stdout+r.Content != content:
			return 0, 0, fmt.Errorf("%s of %q gave %+v", tool, content, r)
		}
	}
	return took[0], took[1], nil
}

func (q *quietTenant) createAndDestroy(ctx context.Context) error {
	_, err := q.ours.call(ctx, "sandbox", arguments{Action: "create", Name: "extra"})
	if err == nil {
		_, err = q.ours.call(ctx, "sandbox", arguments{Action: "destroy", Sandbox: "extra"})
	}
	return err
}

// insist repeats a greedy call until ctx ends. The server may refuse it or keep it waiting, but must not fail otherwise.
func insist(ctx context.Context, call greedyCall, worker int, answered func()) error {
	for ctx.Err() == nil {
		switch err := call(ctx, worker); {
		case err == nil:
			answered()
		case ctx.Err() != nil, errors.Is(err, context.DeadlineExceeded):
		case strings.Contains(err.Error(), "limit_exceeded"):
			answered()
			_ = poll.Sleep(ctx, time.Second) // The loop sees that ctx has ended.
		default:
			return fmt.Errorf("a greedy tenant: %w", err)
		}
	}
	return nil
}

func median(times []time.Duration) time.Duration {
	if len(times) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func (r *TeamRound) slowdown() float64 { return float64(median(r.Ours)) / float64(median(r.Control)) }

func (r *TeamRound) String() string {
	return fmt.Sprintf("%s\t%d\t%d\t%.1f ms\t%.1f ms\t%.2f\t%s", r.Name, r.Greedy.Load(), len(r.Ours),
		median(r.Ours).Seconds()*1000, median(r.Control).Seconds()*1000, r.slowdown(), text.Size(r.Peak))
}

// Missed returns the targets that a trial has missed.
func (r *TeamReport) Missed() (err error) {
	for _, round := range r.Rounds {
		if round.slowdown() > maxSlowdown || round.Peak > maxServerMemory {
			err = errors.Join(err, fmt.Errorf("%s: the server was over %d times as slow as the control, or took over 1 GB", round.Name, maxSlowdown))
		}
	}
	return err
}

func (r *TeamReport) String() string {
	var b strings.Builder
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "greedy\tits calls\tquiet calls\tmedian\tcontrol\tratio\tpeak so far")
	for _, round := range r.Rounds {
		fmt.Fprintln(table, round)
	}
	_ = table.Flush() // A builder cannot fail.
	fmt.Fprintf(&b, "outages: %v; %d checkpoints were returned and read back, and %d calls were interrupted\n", r.Outages, r.Checkpoints, r.Interrupted)
	return b.String()
}
