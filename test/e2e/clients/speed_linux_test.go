package clients

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// BenchmarkWithClaude prints a table for test/bench/run. A step lasts from one request for the model to the next.
func BenchmarkWithClaude(b *testing.B) {
	const rounds, steps, target = 3, 20, 25
	w := newSerialWorld(b)
	var (
		mu       sync.Mutex
		arrivals []time.Time
		m        = newModel(b, slices.Repeat([]step{bash("echo done")}, steps)...)
	)
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		mu.Lock()
		arrivals = append(arrivals, time.Now())
		mu.Unlock()
		m.ServeHTTP(out, r)
	}))
	defer server.Close()
	w.forClaude(server.URL)

	args := []string{"-p", "go", "--allowedTools", "Bash"}
	var times [2][]float64
	for range rounds {
		for i, launch := range []func(){
			func() { w.Run(append([]string{"with", "claude", "--"}, args...)...) },
			func() { w.client(nil, "claude", args...) },
		} {
			launch()
			require.Equal(b, "done", strings.TrimSpace(m.result(steps-1)))
			mu.Lock()
			// The first step is left out, since it starts the shell and the sandbox.
			for j := len(arrivals) - steps + 1; j < len(arrivals); j++ {
				times[i] = append(times[i], arrivals[j].Sub(arrivals[j-1]).Seconds()*1000)
			}
			mu.Unlock()
		}
	}
	median := func(times []float64) float64 { return slices.Sorted(slices.Values(times))[len(times)/2] }
	with, without := median(times[0]), median(times[1])
	fmt.Printf("\n| Work | `with claude` | `claude` alone | Added | Target |\n|---|--:|--:|--:|--:|\n| A shell step | %.1f ms | %.1f ms | %.1f ms | %d ms |\n",
		with, without, with-without, target)
}
