package team

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
)

// metrics counts in Prometheus's text format. That is written here because Prometheus's own library
// works at package initialisation, which every sandbox would pay for. No label names a tenant.
type metrics struct {
	started time.Time
	bounds  []float64 // of the histograms' buckets, in seconds

	mu        sync.Mutex
	requests  map[string]int // by labels
	calls     map[string]int
	durations map[string]*histogram
}

type histogram struct {
	atMost []int // for each bound
	count  int
	sum    float64
}

func newMetrics() *metrics {
	return &metrics{
		started: time.Now(), bounds: []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60},
		requests: map[string]int{}, calls: map[string]int{}, durations: map[string]*histogram{},
	}
}

func (m *metrics) request(r route, status int) {
	labels := fmt.Sprintf(`route=%q,code="%d"`, r, status)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.requests[labels]++
}

func (m *metrics) call(tool, outcome string, took time.Duration) {
	labels := fmt.Sprintf("tool=%q", tool)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls[fmt.Sprintf("%s,outcome=%q", labels, outcome)]++
	h := m.durations[labels]
	if h == nil {
		h = &histogram{atMost: make([]int, len(m.bounds))}
		m.durations[labels] = h
	}
	h.count, h.sum = h.count+1, h.sum+took.Seconds()
	for i, bound := range m.bounds {
		if took.Seconds() <= bound {
			h.atMost[i]++
		}
	}
}

type metricsText struct{ strings.Builder }

func (p *metricsText) family(name, kind, help string) {
	fmt.Fprintf(p, "# HELP %[1]s %[3]s\n# TYPE %[1]s %[2]s\n", name, kind, help)
}

func (p *metricsText) sample(name, labels string, value float64) {
	if labels != "" {
		name += "{" + labels + "}"
	}
	fmt.Fprintln(p, name, strconv.FormatFloat(value, 'f', -1, 64))
}

func (p *metricsText) single(name, kind, help string, value float64) {
	p.family(name, kind, help)
	p.sample(name, "", value)
}

func (p *metricsText) counters(name, help string, counts map[string]int) {
	p.family(name, "counter", help)
	for _, labels := range slices.Sorted(maps.Keys(counts)) {
		p.sample(name, labels, float64(counts[labels]))
	}
}

func (m *metrics) write(p *metricsText) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p.counters("sandbox_mcp_http_requests_total", "Requests that have ended, without probes and metrics.", m.requests)
	p.counters("sandbox_mcp_tool_calls_total", "Calls of tools that have ended.", m.calls)
	const name = "sandbox_mcp_tool_duration_seconds"
	p.family(name, "histogram", "How long calls of tools took.")
	for _, labels := range slices.Sorted(maps.Keys(m.durations)) {
		h := m.durations[labels]
		for i, bound := range m.bounds {
			p.sample(name+"_bucket", fmt.Sprintf(`%s,le="%g"`, labels, bound), float64(h.atMost[i]))
		}
		p.sample(name+"_bucket", labels+`,le="+Inf"`, float64(h.count))
		p.sample(name+"_sum", labels, h.sum)
		p.sample(name+"_count", labels, float64(h.count))
	}
}

func (s *Server) exposition() string {
	var p metricsText
	s.metrics.write(&p)
	ready := 0.0
	if !s.shuttingDown.Load() && s.ready() {
		ready = 1
	}
	p.single("sandbox_mcp_ready", "gauge", "1 if /readyz passes.", ready)
	p.single("sandbox_mcp_requests_open", "gauge", "Users' requests and streams that are at work.", float64(s.users.inFlight()))
	p.single("sandbox_mcp_memory_reserved_bytes", "gauge", "What calls hold of --memory.", float64(s.memory.Held()))
	p.single("sandbox_mcp_connections_open", "gauge", "Open connections.", float64(s.connections.count()))
	p.family("sandbox_mcp_build_info", "gauge", "The program's version.")
	p.sample("sandbox_mcp_build_info", fmt.Sprintf("version=%q", s.options.Version), 1)

	p.single("process_start_time_seconds", "gauge", "When the server started.", float64(s.metrics.started.Unix()))
	var usage syscall.Rusage
	if syscall.Getrusage(syscall.RUSAGE_SELF, &usage) == nil {
		p.single("process_cpu_seconds_total", "counter", "CPU time, without that of sandboxes.", time.Duration(usage.Utime.Nano()+usage.Stime.Nano()).Seconds())
	}
	p.single("go_goroutines", "gauge", "Goroutines that exist.", float64(runtime.NumGoroutine()))
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	p.single("sandbox_mcp_memory_bytes", "gauge", "Memory that the Go runtime holds.", float64(memory.Sys-memory.HeapReleased))
	return p.String()
}

const (
	probeTimeout = 3 * time.Second
	// probeReuse is how long a probe's result is reused. Probes need no token, so this keeps anyone from
	// overloading the store with them.
	probeReuse = 250 * time.Millisecond
)

// serveOperator answers the probes and the metrics, and reports whether the request was for one of them. The
// metrics count everyone's work, so they are not served on an address that users reach.
func (s *Server) serveOperator(w http.ResponseWriter, r *http.Request, role listenerRole) bool {
	local := s.options.Metrics == "" && s.site.private() && auth.IsLoopback(auth.HostName(r.Host)) && s.site.trusts(r)
	switch path := r.URL.Path; {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		return false
	case path == readyPath && s.shuttingDown.Load():
		http.Error(w, "draining", http.StatusServiceUnavailable)
	case path == readyPath && !s.ready():
		http.Error(w, "unavailable: the log says why", http.StatusServiceUnavailable)
	case path == readyPath || path == healthPath:
		_, _ = io.WriteString(w, "ok\n")
	case path == metricsPath && (role.metrics || local):
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		_, _ = io.WriteString(w, s.exposition())
	default:
		return false
	}
	return true
}

// A probe is the result of the latest readiness check.
type probe struct {
	mu     sync.Mutex
	at     time.Time
	failed bool
}

// ready reports whether the configuration can be served, and the database and the bucket answer.
func (s *Server) ready() bool {
	p := &s.probe
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.at) < probeReuse {
		return !p.failed
	}
	err := s.checkDependencies()
	if err != nil && !p.failed {
		s.log.Error("not ready", "error", err)
	} else if err == nil && p.failed {
		s.log.Info("ready again")
	}
	p.at, p.failed = time.Now(), err != nil
	return !p.failed
}

func (s *Server) checkDependencies() error {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	loaded, err := s.service.Config(service.Caller{})
	if err != nil {
		return err
	}
	if err := s.checkConfig(&loaded.Config); err != nil {
		return err
	}
	opened, err := s.service.Store(ctx, service.Caller{})
	if err != nil {
		return err
	}
	return opened.Ping(ctx)
}
