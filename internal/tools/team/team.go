// Package team serves many users: MCP over streamable HTTP, and previews.
//
// Every request but the probes, the metrics and the metadata for sign-in needs a valid token, which names its tenant. A
// replica keeps nothing that another needs, so any replica can serve any call. No client can hold more than its share of
// connections, memory or calls. The logs contain no token, argument or result.
//
// A request enters at route, which passes it to serveMCP or servePreview. Both go through admit.
package team

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/auth/oidc"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools"
	"sandbox-mcp/internal/tools/team/session"
)

const (
	headerTimeout  = 10 * time.Second
	idleTimeout    = 2 * time.Minute
	maxHeaderBytes = 64 << 10
)

// A Server is one replica. Make it with [New], give its hooks to a service, and run [Server.Serve] once.
type Server struct {
	options Options
	site    site
	issuer  *oidc.Issuer // nil without sign-in
	log     *slog.Logger

	service  *service.Service
	stateDir string
	urls     []string // of MCP
	modern   http.Handler
	sessions *session.Server
	http     *http.Server

	connections *connections
	users       *users
	memory      *budget.Memory
	ports       ports
	metrics     *metrics

	shuttingDown atomic.Bool     // readiness fails
	draining     context.Context // is cancelled to end streams, which never end by themselves
	handlers     sync.RWMutex    // held for reading by each request, as the HTTP server does not wait for upgraded ones
	tasks        sync.WaitGroup
	probe        probe
}

// New checks the options. It does no I/O.
func New(options Options) (*Server, error) {
	if options.Log == nil {
		options.Log = slog.New(slog.DiscardHandler)
	}
	site, err := options.check()
	if err != nil {
		return nil, err
	}
	issuer, err := newIssuer(options.SignIn, site)
	if err != nil {
		return nil, err
	}
	return &Server{
		options: options, site: site, issuer: issuer, log: options.Log, connections: newConnections(maxIdleConnections, writeTimeout),
		users: newUsers(options.Rate, options.Burst), metrics: newMetrics(), ports: ports{open: map[string]net.Listener{}},
		memory: budget.NewMemory(int64(cmp.Or(options.Memory, DefaultMemory))),
	}, nil
}

// ServiceOptions adds this server's hooks and settings to the options of the service that it will serve.
func (s *Server) ServiceOptions(options service.Options) service.Options {
	options.Serving, options.Shared, options.Publish, options.Unpublish = true, true, s.publish, s.unpublish
	options.Memory = s.memory
	options.Flags.KeyFile, options.Flags.Team = s.options.TLSKey, true
	return options
}

// Serve answers requests until ctx ends, and then drains. It leaves the service open.
func (s *Server) Serve(ctx context.Context, svc *service.Service) error {
	s.service = svc
	if err := s.checkAtStart(ctx); err != nil {
		return err
	}
	listeners, err := s.listen()
	if err != nil {
		return err
	}
	s.urls = s.site.urls(listeners[0].Addr())
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	draining, drain := context.WithCancel(life)
	defer drain()
	toolServer := tools.NewServer(svc, tools.Options{
		Version: s.options.Version, Sandbox: s.options.Sandbox, Log: s.log, Instructions: s.instructions(), Caller: s.callerOf,
	})
	defer toolServer.Close()
	toolServer.MCP().Use(s.observeTool)
	s.draining, s.sessions = draining, session.NewServer(draining, toolServer.MCP())
	s.modern = server.NewStreamableHTTPServer(toolServer.MCP(), server.WithStateLess(true), server.WithDisableLocalhostProtection(true),
		server.WithMaxRequestBodyBytes(tools.MaxRequest), server.WithStreamableHTTPLogger(slog.New(slog.DiscardHandler)))
	s.http = s.newHTTPServer(life)

	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		s.tasks.Go(func() { failed <- s.http.Serve(listener) })
	}
	s.tasks.Go(func() { s.runMaintenance(life) })
	if s.issuer != nil {
		s.tasks.Go(func() { s.followKeys(life) })
	}
	s.logListening(listeners)
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	s.drain(drain)
	end()
	_ = s.http.Close() // Its listeners are closed already.
	s.handlers.Lock()
	defer s.handlers.Unlock()
	s.tasks.Wait()
	s.log.Info("stopped")
	return err
}

func (s *Server) newHTTPServer(life context.Context) *http.Server {
	// With one request to a connection, the limits on a connection are limits on a request.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	return &http.Server{
		Handler: http.HandlerFunc(s.route), Protocols: &protocols,
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		BaseContext: func(net.Listener) context.Context { return life },
		ConnContext: withConnection,
		ErrorLog:    slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
}

// listen returns the main listener, and then that for metrics if there is one.
func (s *Server) listen() ([]net.Listener, error) {
	secure, err := s.tlsConfig()
	if err != nil {
		return nil, err
	}
	main, err := s.open(s.options.Address, listenerRole{})
	if err != nil {
		return nil, err
	}
	listeners := []net.Listener{secure(main)}
	if s.options.Metrics != "" {
		metrics, err := s.open(s.options.Metrics, listenerRole{metrics: true})
		if err != nil {
			return nil, errors.Join(err, main.Close())
		}
		listeners = append(listeners, metrics)
	}
	return listeners, nil
}

func (s *Server) open(address string, role listenerRole) (net.Listener, error) {
	listener, err := egress.Listen(s.stateDir, address)
	if err != nil {
		return nil, errs.Unavailable.Errorf("listen on %s: %w; choose another address", address, err)
	}
	return s.connections.track(listener, role), nil
}

func (s *Server) logListening(listeners []net.Listener) {
	fields := []any{"url", s.site.scheme + "://" + listeners[0].Addr().String() + mcpPath, "version", s.options.Version}
	if len(listeners) > 1 {
		fields = append(fields, "metrics", "http://"+listeners[1].Addr().String()+metricsPath)
	}
	s.log.Info("listening", fields...)
}

// drain fails the readiness probe, keeps serving until load balancers have noticed, and then waits for the running
// calls.
func (s *Server) drain(endStreams func()) {
	s.shuttingDown.Store(true)
	s.log.Info("draining", "requests", s.users.inFlight())
	s.http.SetKeepAlivesEnabled(false)
	time.Sleep(s.options.DrainDelay)
	s.ports.refuseMore()
	endStreams()
	ctx, cancel := context.WithTimeout(context.Background(), s.options.DrainTimeout)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		s.log.Warn("the drain ran out of time, and cancels the calls at work", "requests", s.users.inFlight())
	}
}

func (s *Server) records(ctx context.Context) (record.Store, error) {
	opened, err := s.service.Store(ctx, service.Caller{})
	if err != nil {
		return nil, err
	}
	return opened.Records(), nil
}

const (
	// recheckEvery is how long a running request may outlive its token.
	recheckEvery = time.Second
	sweepEvery   = 30 * time.Second
	// clientIdle is how long a silent client still counts as connected.
	clientIdle = 5 * time.Minute
	// storeTimeout limits a query to the store that is not part of a user's work, such as checking a token.
	storeTimeout = 10 * time.Second
)

func (s *Server) runMaintenance(ctx context.Context) {
	rechecks, sweeps := time.NewTicker(recheckEvery), time.NewTicker(sweepEvery)
	defer rechecks.Stop()
	defer sweeps.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-rechecks.C:
			s.endRevoked(ctx)
		case now := <-sweeps.C:
			for _, c := range s.users.sweep(now.Add(-clientIdle)) {
				s.release(c)
			}
			s.closeDeadPorts(ctx)
		}
	}
}

// release frees what this replica holds for a client.
func (s *Server) release(c client) {
	s.sessions.Forget(c.tenant, c.session)
	s.service.Disconnect(service.Caller{ClientID: c.id()})
}

// endRevoked cancels the requests whose tokens have expired or been revoked. If the store cannot be reached, it
// cancels none.
func (s *Server) endRevoked(ctx context.Context) {
	// The requests are read first, so that none has a token that is newer than the list of tokens.
	requests := s.users.open()
	if len(requests) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	records, err := s.records(ctx)
	if err != nil {
		return
	}
	tokens, errList := auth.NewTeamTokens(records).List(ctx, auth.TeamFilter{})
	now, err := records.Now(ctx)
	if err != nil || errList != nil && !errors.Is(errList, errs.Corrupt) {
		return
	}
	live := make(map[string]bool, len(tokens))
	for _, t := range tokens {
		live[t.ID] = t.LiveAt(now)
	}
	for _, active := range requests {
		if !live[active.token.ID] {
			active.cancel()
		}
	}
}
