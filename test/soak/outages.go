//go:build linux

package soak

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/support/poll"
)

const (
	// bucketSize is the size of a file that is too large to be kept in the database.
	bucketSize = 400 << 10
	// keptStart is how much of each file is kept to compare with. The store checks the rest against its hash.
	keptStart = 100
	// rushPause is the time between the calls that are made so that an outage meets some.
	rushPause = 15 * time.Millisecond
)

// A writer is a tenant that goes on writing new files through the outages, on either replica.
type writer struct {
	sessions []session
	random   *rand.Rand
	returned []returnedWrite
}

// traffic is what the writers share.
type traffic struct {
	returned, interrupted atomic.Int64
	rush                  chan bool // has an idle writer write now; true asks for a file that goes to the bucket
}

// rushing keeps calls coming until stop is called. Between outages there are few, which spares the processor.
func (tr *traffic) rushing(ctx context.Context, large bool) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	go func() {
		for n := 0; poll.Sleep(ctx, rushPause) == nil; n++ {
			select {
			case tr.rush <- large && n%4 == 0:
			default:
			}
		}
	}()
	return stop
}

type returnedWrite struct {
	checkpoint, path, start string
	size                    int
}

// survive kills a replica, the database or the bucket at random, each time after some checkpoints have been returned.
// It then collects the garbage, and has new replicas read each write back from the checkpoint that was returned for it.
func (t *teamTrial) survive(ctx context.Context) error {
	d := t.ours
	if err := d.addReplica(ctx); err != nil {
		return err
	}
	var writers []*writer
	for n := len(greedyWays); n < t.Tenants; n++ {
		w := &writer{random: rand.New(rand.NewPCG(t.Seed+1, uint64(n)))}
		for _, r := range d.replicas {
			s, err := d.connect(ctx, n, r)
			if err != nil {
				return err
			}
			w.sessions = append(w.sessions, s)
		}
		writers = append(writers, w)
	}

	tr := &traffic{rush: make(chan bool)}
	var writing errgroup.Group
	during, stop := context.WithCancel(ctx)
	for _, w := range writers {
		writing.Go(func() error { return w.write(during, 4*t.Pause, tr) })
	}
	err := t.causeOutages(ctx, tr)
	stop()
	if err := errors.Join(err, writing.Wait()); err != nil {
		return err
	}

	for _, r := range d.replicas {
		r.kill() // Its caches could hide a loss.
		if err := d.startReplica(ctx, r); err != nil {
			return err
		}
	}
	// This verifies the whole store first.
	if _, err := d.run(ctx, "gc", "--grace", "0s"); err != nil {
		return err
	}
	var reading errgroup.Group
	reading.SetLimit(4)
	for _, w := range writers {
		reading.Go(func() error { return w.readBack(ctx) })
	}
	if err := reading.Wait(); err != nil {
		return err
	}
	t.report.Checkpoints, t.report.Interrupted = int(tr.returned.Load()), int(tr.interrupted.Load())
	_, err = d.run(ctx, "verify")
	return err
}

func (t *teamTrial) causeOutages(ctx context.Context, tr *traffic) error {
	random := rand.New(rand.NewPCG(t.Seed, 0))
	awaitCheckpoints := func() error {
		before := tr.returned.Load()
		return await(ctx, "checkpoints after an outage", func() bool { return tr.returned.Load() >= before+3 })
	}
	// The bucket takes longest to come back. Each kind comes once before the choice is left to chance.
	kinds := []string{"bucket", "database", "replica", "replica", "replica", "replica", "replica", "replica", "database", "database"}
	for n := range t.Outages {
		kind := kinds[random.IntN(len(kinds))]
		if n < 3 {
			kind = kinds[n]
		}
		stopRush := tr.rushing(ctx, kind == "bucket")
		err := errors.Join(awaitCheckpoints(), poll.Sleep(ctx, time.Duration(random.IntN(50))*time.Millisecond))
		switch {
		case err != nil:
		case kind == "bucket":
			err = t.bucket.restart(ctx, stopRush)
		case kind == "database":
			err = t.database.restart(ctx, stopRush)
		default:
			r := t.ours.replicas[random.IntN(len(t.ours.replicas))]
			r.kill()
			stopRush()
			err = t.ours.startReplica(ctx, r)
		}
		stopRush()
		if err != nil {
			return fmt.Errorf("outage %d, of the %s: %w", n+1, kind, err)
		}
		t.report.Outages[kind]++
		if (n+1)%10 == 0 {
			fmt.Fprintf(t.Log, "%d outages, %d checkpoints, %d interrupted calls\n", n+1, tr.returned.Load(), tr.interrupted.Load())
		}
	}
	return awaitCheckpoints()
}

// write fails only if the server reports damage or a bug. Any call may meet an outage.
func (w *writer) write(ctx context.Context, pause time.Duration, tr *traffic) error {
	for n := 0; ; n++ {
		large := false
		select {
		case <-ctx.Done():
			return nil
		case large = <-tr.rush:
		case <-time.After(time.Duration(2*w.random.Float64()*float64(pause)) + 200*time.Millisecond):
		}
		raw := make([]byte, keptStart)
		if large || n%32 == 1 {
			raw = make([]byte, bucketSize*3/4)
		}
		for i := range raw {
			raw[i] = byte(w.random.Uint32())
		}
		path, content := fmt.Sprint("write", n), base64.StdEncoding.EncodeToString(raw)
		r, err := w.sessions[w.random.IntN(len(w.sessions))].call(ctx, "write", arguments{Path: path, Content: content})
		if r.Code == "corrupt" || r.Code == "internal" {
			return err
		}
		if err == nil && r.Checkpoint != "" {
			w.returned = append(w.returned, returnedWrite{r.Checkpoint, path, strings.Clone(content[:keptStart]), len(content)})
			tr.returned.Add(1)
		} else if ctx.Err() == nil {
			tr.interrupted.Add(1)
		}
	}
}

func (w *writer) readBack(ctx context.Context) error {
	for i, want := range w.returned {
		var r result
		var err error
		// A replica may still have to notice that its connections to the database are gone.
		_ = await(ctx, "a replica to recover", func() bool {
			r, err = w.sessions[i%len(w.sessions)].call(ctx, "read", arguments{Path: want.path, Checkpoint: want.checkpoint})
			return err == nil || r.Code != "" && r.Code != "unavailable"
		})
		if err != nil || r.Size != want.size || !strings.HasPrefix(r.Content, want.start) {
			return errors.Join(fmt.Errorf("the checkpoint %s does not hold %s as it was written", want.checkpoint, want.path), err)
		}
	}
	return nil
}
