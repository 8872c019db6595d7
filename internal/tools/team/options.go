package team

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/auth/oidc"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// The defaults of [Options].
const (
	DefaultRate  = 100
	DefaultBurst = 1000
	// DefaultMemory leaves room, within 1 GB, for what the server holds besides and for its garbage.
	DefaultMemory = 640 * config.MiB
	minMemory     = 64 * config.MiB
	// DefaultDrainTimeout outlasts the 45 s for which exec waits unless it is told otherwise.
	DefaultDrainTimeout = 50 * time.Second
)

// Options set up a [Server]. Its errors name them by their flags.
type Options struct {
	Address string // host and port
	Metrics string // another, for metrics and probes; may be empty

	TLSCert, TLSKey string // files
	PlainHTTP       bool   // permits an address beyond the loopback without TLS

	PublicURLs []string // under which clients reach the server
	PreviewURL string   // with * as the first label of its host

	SignIn oidc.Options // zero for none

	Rate  float64 // requests a second, for each user on this replica
	Burst int

	Memory config.Size // for all heavy work and large bodies together; zero is DefaultMemory

	DrainDelay, DrainTimeout time.Duration

	AllowUnisolated bool // permits a provider without isolation

	Version string
	Sandbox string       // each tenant's default sandbox
	Log     *slog.Logger // nil discards
}

func (o Options) check() (site, error) {
	host, _, err := net.SplitHostPort(o.Address)
	switch {
	case err != nil:
		return site{}, errs.InvalidArgument.Errorf("--http %q is not an address; write HOST:PORT, such as 127.0.0.1:8080", o.Address)
	case (o.TLSCert == "") != (o.TLSKey == ""):
		return site{}, errs.InvalidArgument.Errorf("TLS needs both --tls-cert and --tls-key")
	case o.TLSCert != "" && o.PlainHTTP:
		return site{}, errs.InvalidArgument.Errorf("--plain-http and --tls-cert exclude each other; leave one out")
	case o.TLSCert == "" && !o.PlainHTTP && !auth.IsLoopback(host):
		return site{}, errs.InvalidArgument.Errorf("on %s tokens would cross the network in clear; give --tls-cert and --tls-key, "+
			"or --plain-http if a proxy in front speaks TLS, or listen on 127.0.0.1", o.Address)
	case !(o.Rate > 0) || o.Burst < 1:
		return site{}, errs.InvalidArgument.Errorf("--rate and --burst must be above zero")
	case o.Memory != 0 && o.Memory < minMemory:
		return site{}, errs.InvalidArgument.Errorf("--memory must be at least %s; give a unit, as in 2GiB", minMemory)
	}
	return newSite(o, host)
}

// checkConfig refuses a configuration under which tenants would not be kept apart. It runs for each request, since
// the files are read again when they change.
func (s *Server) checkConfig(c *config.Config) error {
	if c.Workspace.Strategy == config.StrategyNone {
		return errs.InvalidArgument.Errorf("with the strategy none every user would work in the server's own folder; use copy_on_write")
	}
	if usesUnisolated(c) && !s.options.AllowUnisolated {
		return errs.InvalidArgument.Errorf("with a provider that has no isolation, such as local, every user could reach this machine, and the others' work and tokens; " +
			"choose another provider, or give --allow-unisolated if they all may")
	}
	return nil
}

func usesUnisolated(c *config.Config) bool {
	unisolated := func(pool config.Pool) bool { return service.Unisolated(c, pool) }
	return unisolated(config.Pool{Provider: c.Provider}) || slices.ContainsFunc(c.Pools, unisolated)
}

// checkAtStart checks the configuration and logs warnings. It does not use the store, so that a replica can start
// while its database is down.
func (s *Server) checkAtStart(ctx context.Context) error {
	loaded, err := s.service.Config(service.Caller{})
	if err != nil {
		return err
	}
	c := &loaded.Config
	if err := s.checkConfig(c); err != nil {
		return err
	}
	s.stateDir = loaded.Places.StateDir
	if usesUnisolated(c) {
		s.log.Warn("a provider isolates nothing: every user can reach this machine and the others' work")
	}
	each := c.Resources.ForTenant()
	s.log.Info("limits of each tenant", "sandboxes", c.Tenants.Sandboxes(), "history", text.Size(sandbox.MaxHistory(loaded)),
		"sandbox_memory", each.Memory.String(), "sandbox_pids", each.PIDs, "sandbox_disk_at_most", each.Disk.String())
	if !s.service.KernelLimitsMemory(ctx, loaded) {
		s.log.Warn("this server can write to no cgroup, so the kernel enforces neither resources.memory nor resources.cpus on native sandboxes. " +
			"Each sandbox checks its memory ten times a second instead, and can pass its limit for that long. Run `sandbox-mcp doctor` for the remedy")
	}
	if path := c.Workspace.Source.Path; path != "" && loaded.SourceNamed() {
		if key, err := filepath.EvalSymlinks(loaded.Places.KeyFile); err == nil && strings.HasPrefix(key, path+"/") {
			return errs.InvalidArgument.Errorf("--tls-key is in %s, which is copied into every user's sandbox; move it out", path)
		}
		s.log.Warn("every user's sandbox starts as a copy of this folder, with its ignored and untracked files", "folder", path)
	} else if path != "" {
		s.log.Info("every user's sandbox starts with the files committed in this folder, if any; set workspace.source to change that", "folder", path)
	}
	if c.Store.Database != "" && c.Store.Blobs == "" {
		s.log.Warn("store.blobs is not set, so most of each checkpoint is in the state folder, which must last and be the same for all replicas", "folder", s.stateDir)
	}
	if c.Lifecycle.DestroyOnComplete || c.Lifecycle.Reuse == config.ReuseNone || c.Lifecycle.OnAbort == config.AbortDestroy {
		s.log.Warn("lifecycle.destroy_on_complete, on_abort and reuse have no effect here: the end of a replica is not the end of anyone's work")
	}
	return nil
}

// A site is the names that the server answers to.
type site struct {
	scheme   string
	names    []string // the host that it listens on, and then those of public
	public   []string // origins
	previews *url.URL // without the wildcard label; may be nil
}

func newSite(o Options, bound string) (site, error) {
	s := site{scheme: "http", names: []string{strings.ToLower(bound)}}
	if o.TLSCert != "" {
		s.scheme = "https"
	}
	for _, address := range o.PublicURLs {
		public := auth.ParseOrigin(strings.TrimSuffix(address, mcpPath))
		if public == nil || strings.Contains(public.Host, "*") {
			return s, errs.InvalidArgument.Errorf("--public-url %q is not a server's address; write it as https://mcp.example.com", address)
		}
		s.public, s.names = append(s.public, public.String()), append(s.names, public.Hostname())
	}
	if o.PreviewURL == "" {
		return s, nil
	}
	scheme, domain, _ := strings.Cut(o.PreviewURL, "://*.")
	if s.previews = auth.ParseOrigin(scheme + "://" + domain); s.previews == nil || strings.Contains(domain, "*") || auth.IsAddress(s.previews.Hostname()) {
		return s, errs.InvalidArgument.Errorf("--preview-url %q is not a wildcard address; write it as https://*.preview.example.net", o.PreviewURL)
	}
	for _, name := range s.names[1:] {
		if _, taken := s.previewOf(name); taken {
			return s, errs.InvalidArgument.Errorf("--preview-url covers %s; give previews a domain of their own", name)
		}
	}
	return s, nil
}

// private reports whether only this machine is meant to reach the server.
func (s site) private() bool { return auth.IsLoopback(s.names[0]) && len(s.public) == 0 }

// checkNames refuses a request that is for another host, or from another site's page.
func (s site) checkNames(r *http.Request) error {
	switch {
	case !auth.KnownHost(r.Host, s.names...):
		return forbidden("the server does not answer to this Host; its operator can add the name with --public-url")
	case !s.trusts(r):
		return forbidden("requests from the pages of other origins are refused")
	}
	return nil
}

// trusts reports whether a request comes from no page, or from one of the server's own origin. Other
// ports of the loopback do not count, since previews are there.
func (s site) trusts(r *http.Request) bool {
	return auth.FromOrigin(r, append([]string{s.scheme + "://" + r.Host}, s.public...)...)
}

// previewOf returns the label of a host beneath the previews' domain.
func (s site) previewOf(host string) (label string, ok bool) {
	if s.previews == nil {
		return "", false
	}
	return strings.CutSuffix(auth.HostName(host), "."+s.previews.Hostname())
}

// tlsConfig returns what puts TLS on a listener, if the options ask for it.
func (s *Server) tlsConfig() (func(net.Listener) net.Listener, error) {
	if s.options.TLSCert == "" {
		return func(plain net.Listener) net.Listener { return plain }, nil
	}
	c := &certificate{files: [2]string{s.options.TLSCert, s.options.TLSKey}, log: s.log}
	if _, err := c.current(nil); err != nil {
		return nil, errs.InvalidArgument.Errorf("read --tls-cert and --tls-key: %w; both must be PEM, and belong together", err)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}, GetCertificate: c.current}
	return func(plain net.Listener) net.Listener { return tls.NewListener(plain, config) }, nil
}

// A certificate follows its files, so that a renewal needs no restart.
type certificate struct {
	files [2]string
	log   *slog.Logger

	mu     sync.Mutex
	stamps [2]stamp
	loaded *tls.Certificate
}

type stamp struct{ size, modified int64 }

func (c *certificate) current(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var stamps [2]stamp
	for i, file := range c.files {
		if info, err := os.Stat(file); err == nil {
			stamps[i] = stamp{info.Size(), info.ModTime().UnixNano()}
		}
	}
	if c.loaded != nil && stamps == c.stamps {
		return c.loaded, nil
	}
	c.stamps = stamps
	switch pair, err := tls.LoadX509KeyPair(c.files[0], c.files[1]); {
	case err == nil:
		c.loaded = &pair
	case c.loaded == nil:
		return nil, err
	default:
		c.log.Warn("the changed certificate cannot be used, so the last one stays", "error", err)
	}
	return c.loaded, nil
}
