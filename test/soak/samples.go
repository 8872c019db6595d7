//go:build linux

package soak

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"text/tabwriter"
	"time"

	"sandbox-mcp/internal/support/text"
)

const (
	// rounds is the number of rounds in a trial of load. A sample is taken after each.
	rounds = 10
	// warmAfter is how long a trial must be for the bounded caches to be full by its middle.
	warmAfter = 10 * time.Minute
)

// A Sample is what was held at one time, with no call in progress.
type Sample struct {
	At         time.Duration
	Calls      int
	Heap       int64 // live bytes of the server and the clients
	Goroutines int64

	server, guests usage
}

// A LoadReport holds the figures of [Load].
type LoadReport struct {
	Calls   []time.Duration
	Samples []Sample
}

func (l *loadTrial) sample(at time.Duration) Sample {
	// Pools let go of their content at the second collection.
	runtime.GC()
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	s := Sample{At: at, Calls: len(l.report.Calls), Heap: int64(memory.HeapAlloc), Goroutines: int64(runtime.NumGoroutine())}
	s.server.add(os.Getpid())
	for _, environment := range l.guests {
		s.guests.add(guestOf(environment))
	}
	return s
}

// growth compares the end of the trial with its middle. It judges memory only if the caches were warm.
func (r *LoadReport) growth(warm bool) error {
	var err error
	flat := func(what string, middle, last, slack int64) {
		if last > middle+middle/10+slack {
			err = errors.Join(err, fmt.Errorf("%s grew from %d to %d", what, middle, last))
		}
	}
	middle, last := r.Samples[rounds/2-1], r.Samples[rounds-1]
	if warm {
		flat("the server's heap", middle.Heap, last.Heap, 1<<20)
		flat("the guests' memory", middle.guests.memory, last.guests.memory, 8<<20)
	}
	flat("the server's goroutines", middle.Goroutines, last.Goroutines, 20)
	flat("the server's descriptors", middle.server.descriptors, last.server.descriptors, 20)
	flat("the guests' descriptors", middle.guests.descriptors, last.guests.descriptors, 20)
	return err
}

func (r *LoadReport) String() string {
	var b strings.Builder
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "at\tcalls\theap\tresident\tgoroutines\tdescriptors\tguests: resident\tthreads\tdescriptors")
	for _, s := range r.Samples {
		fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%d\t%d\t%s\t%d\t%d\n", s.At.Round(time.Second), s.Calls, text.Size(s.Heap), text.Size(s.server.memory),
			s.Goroutines, s.server.descriptors, text.Size(s.guests.memory), s.guests.threads, s.guests.descriptors)
	}
	_ = table.Flush() // A builder cannot fail.
	fmt.Fprintf(&b, "%d calls: %s\n", len(r.Calls), spread(r.Calls))
	return b.String()
}
