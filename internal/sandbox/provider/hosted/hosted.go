// Package hosted is what the providers for hosted services share. A service only has to be a [Service].
//
// Each sandbox gets a machine that has its key as the name, and runs there in a native sandbox: see package remote. So
// the network is closed twice. Commands have no interface but the loopback, and cannot reach the service's own agent
// or the port of the streams. And nothing is sent to a machine unless its service says that it lets no connection out.
//
// A machine stays on only while some process renews it, or for as long as a lingering sandbox may be idle. Then the
// service stops it, and keeps its files. The token goes only to the service's API, over TLS.
package hosted

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/errs"
)

const (
	discardTimeout = time.Minute
	defaultMaxTags = 32
)

// A Vendor is what differs between the services.
type Vendor struct {
	Provider string // its name in the configuration

	// Account and Service read the service's usual variables.
	Account func(getenv func(string) string) Account
	Service func(client *Client, getenv func(string) string) Service

	RunsImage bool     // see [provider.Properties]
	MaxTags   int      // on one machine, if the service states a limit
	Hidden    []string // paths of a machine that no command may reach
}

// Kind returns the vendor's provider.
func (v Vendor) Kind() provider.Kind {
	return provider.Kind{
		Name: v.Provider,
		Properties: provider.Properties{
			Remote: true, Hosted: true, RunsImage: v.RunsImage, MinResources: native.Kind.Properties.MinResources,
		},
		Engine: func(_ *config.Config, address string) provider.Engine { return provider.Engine{Address: address} },
		Open: func(engine provider.Engine, host provider.Host) (provider.Provider, error) {
			p, err := New(v, Options{Address: engine.Address, Binary: host.Binary, Getenv: os.Getenv})
			if err != nil {
				return nil, err
			}
			return p, nil
		},
	}
}

// Options configure a [Provider].
type Options struct {
	Address string // the API's base URL, in place of the vendor's or its variable's
	Binary  string // the guest, or a program with guests beside it; empty is this program
	Getenv  func(string) string

	// Tests set these.
	Roots      *x509.CertPool // by default the system's
	Arch       string         // of the machines; by default amd64, which is all that the services have
	RenewEvery time.Duration
	IdleAfter  time.Duration
}

// A Provider is a [provider.Provider] for one account of one service.
type Provider struct {
	provider.Defaults
	vendor  Vendor
	options Options
	client  *Client
	service Service

	open     context.Context // ends with Close
	close    context.CancelFunc
	renewing sync.WaitGroup
}

// New checks the address, and contacts nothing.
func New(vendor Vendor, options Options) (*Provider, error) {
	account := vendor.Account(options.Getenv)
	account.Address = cmp.Or(options.Address, account.Address)
	// The address is not quoted, since it may be wrong in having a secret in it.
	if u, err := url.Parse(account.Address); err != nil || u.Scheme != "https" || u.Host == "" || u.User != nil || strings.ContainsAny(account.Address, "?#") {
		return nil, errs.InvalidArgument.Errorf("the address of %s must have the form https://HOST[/PATH]; mend or remove the pool's address, or %s_API_URL",
			account.Service, strings.ToUpper(vendor.Provider))
	}
	options.Arch, options.RenewEvery, options.IdleAfter = cmp.Or(options.Arch, "amd64"), cmp.Or(options.RenewEvery, renewEvery), cmp.Or(options.IdleAfter, idleAfter)
	p := &Provider{vendor: vendor, options: options, client: NewClient(account, options.Roots)}
	p.service = vendor.Service(p.client, options.Getenv)
	p.open, p.close = context.WithCancel(context.Background())
	return p, nil
}

// Address implements [provider.Provider].
func (p *Provider) Address() string { return p.client.account.Address }

// Account implements [provider.Provider].
func (p *Provider) Account() string { return p.client.account.Name }

// Close implements [provider.Provider].
func (p *Provider) Close() error {
	p.close()
	p.renewing.Wait()
	p.client.http.CloseIdleConnections()
	return nil
}

// Check implements [provider.Provider]. It tries the token, and makes no machine.
func (p *Provider) Check(ctx context.Context, _ provider.Spec) error {
	if _, err := p.service.List(ctx); err != nil {
		return err
	}
	_, err := p.guest()
	return err
}

// List implements [provider.Provider]. An environment counts as running while its machine is on, since a question to
// the guest would keep the machine on.
func (p *Provider) List(ctx context.Context) (all []provider.Environment, _ error) {
	machines, err := p.service.List(ctx)
	for _, m := range machines {
		if m.isOurs() {
			all = append(all, provider.Environment{ID: m.Name, Labels: m.labels(), Running: m.On})
		}
	}
	return all, err
}

// find returns a machine that this product made, or errs.NotFound.
func (p *Provider) find(ctx context.Context, id string) (Machine, error) {
	m, err := p.service.Find(ctx, id)
	if err == nil && !m.Summary().isOurs() {
		err = errs.NotFound.Errorf("the machine %s at %s is not one of sandbox-mcp's", id, p.client.account.Service)
	}
	return m, err
}

// Stop implements [provider.Provider].
func (p *Provider) Stop(ctx context.Context, id string) error {
	return p.ifFound(ctx, id, Machine.Stop)
}

// Destroy implements [provider.Provider].
func (p *Provider) Destroy(ctx context.Context, id string) error {
	return p.ifFound(ctx, id, Machine.Delete)
}

func (p *Provider) ifFound(ctx context.Context, id string, act func(Machine, context.Context) error) error {
	m, err := p.find(ctx, id)
	if err == nil {
		err = act(m, ctx)
	}
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	return err
}

// Create implements [provider.Provider].
func (p *Provider) Create(ctx context.Context, spec provider.Spec) error {
	service := p.client.account.Service
	switch {
	case spec.Bind != "" || len(spec.Mounts) > 0:
		return errs.InvalidArgument.Errorf("%s cannot see this machine's folders; use the strategy copy_on_write, and no workspace.mounts", service)
	case strings.ContainsFunc(spec.Image, unicode.IsSpace):
		return errs.InvalidArgument.Errorf("%.80q is not the name of an image; set image to one such as debian:bookworm", spec.Image)
	}
	tags, err := tagsOf(spec.Labels, cmp.Or(p.vendor.MaxTags, defaultMaxTags))
	if err != nil {
		return err
	}
	if _, err := p.service.Find(ctx, spec.ID); err == nil {
		return errs.Conflict.Errorf("%s has a machine named %s already", service, spec.ID)
	} else if !errors.Is(err, errs.NotFound) {
		return err
	}
	if _, err := p.guest(); err != nil {
		return err
	}

	spec.Report("making a machine at "+service, 0, 0)
	// The request is not cancelled with ctx, or it could make the machine after discard has looked for it.
	err = p.service.Create(context.WithoutCancel(ctx), Order{Name: spec.ID, Tags: maps.Clone(tags), Image: spec.Image, Resources: spec.Resources})
	switch Status(err) {
	case http.StatusConflict:
		return errs.Conflict.Errorf("%w", err)
	case http.StatusBadRequest, http.StatusUnprocessableEntity:
		err = errs.InvalidArgument.Errorf("%w; check image and resources, and the limits of the account's plan", err)
	}
	if err == nil {
		err = p.setUp(ctx, spec)
	}
	if err != nil {
		return errors.Join(err, p.discard(ctx, spec.ID, tags))
	}
	return nil
}

// setUp makes the sandbox on a new machine.
func (p *Provider) setUp(ctx context.Context, spec provider.Spec) error {
	m, err := p.find(ctx, spec.ID)
	if err != nil {
		return err
	}
	if err := p.prepare(ctx, m, spec); err != nil {
		return err
	}
	session, err := p.client.Ask(ctx, m, p.request(remote.Create, spec))
	if err != nil {
		return err
	}
	_ = session.Close() // It has answered.
	return nil
}

// discard deletes the machine that a failed Create made, if any, but no other of that name.
func (p *Provider) discard(ctx context.Context, id string, tags map[string]string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	err := p.ifFound(ctx, id, func(m Machine, ctx context.Context) error {
		if !maps.Equal(m.Summary().labels(), Summary{Tags: tags}.labels()) {
			return nil
		}
		return m.Delete(ctx)
	})
	if err != nil {
		return fmt.Errorf("the machine %s may be left at %s, where it stops by itself: %w", id, p.client.account.Service, err)
	}
	return nil
}

// prepare starts a machine, checks that its network is closed, and gives it this build's guest.
func (p *Provider) prepare(ctx context.Context, m Machine, spec provider.Spec) error {
	service := p.client.account.Service
	if !m.Summary().On {
		spec.Report("starting the machine at "+service, 0, 0)
	}
	if err := m.Start(ctx); err != nil {
		return err
	}
	if closed, err := m.NetworkClosed(ctx); err != nil {
		return err
	} else if !closed {
		return errs.Unavailable.Errorf("%s does not confirm that the network of the machine %s is closed, so nothing was run there; "+
			"have it deny all outgoing connections, or use another provider", service, spec.ID)
	}
	return p.install(ctx, m, spec)
}

func (p *Provider) request(verb remote.Verb, spec provider.Spec) remote.Request {
	spec.Labels, spec.Hidden = nil, p.vendor.Hidden // The host's paths mean nothing there.
	return remote.NewRequest(verb, spec, "")
}

// Connect implements [provider.Provider].
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	m, err := p.find(ctx, spec.ID)
	if err != nil {
		return nil, err
	}
	// The sandbox was built again elsewhere if, for a while, the token was that of another account.
	summary := m.Summary()
	if spec.Supersedes(summary.labels()) {
		return nil, errs.NotFound.Errorf("the machine %s at %s has the files of an earlier time", spec.ID, p.client.account.Service)
	}
	if spec.NoStart && !summary.On && !summary.Paused {
		return nil, provider.ErrStopped
	}
	if err := p.prepare(ctx, m, spec); err != nil {
		return nil, err
	}
	session, err := p.client.Ask(ctx, m, p.request(remote.Connect, spec))
	if err != nil {
		return nil, err
	}
	// A look at a sandbox's status must not keep its machine on.
	if !spec.NoStart {
		if err := m.KeepOn(ctx, onFor(spec)); err != nil {
			_ = session.Close() // The first error is the one to report.
			return nil, err
		}
	}
	connected, disconnect := context.WithCancel(p.open)
	c := &connection{ReadWriteCloser: session, disconnect: disconnect}
	p.renewing.Go(func() { p.renew(connected, c, m, spec) })
	return c, nil
}
