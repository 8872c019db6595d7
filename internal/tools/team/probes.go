package team

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
)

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
