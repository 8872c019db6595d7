// Package ssh runs the native provider on any Linux machine that the user's own ssh reaches.
//
// Each call is one ssh session, in which a copy of this program carries out one request: see package remote. The sessions of
// all processes share one connection. That ssh never prompts, and forwards nothing: no agent, port or display. No
// text of the user's reaches a shell there, apart from the quoted name of the folder.
package ssh

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"unicode"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/errs"
)

const defaultFolder = ".local/state/sandbox-mcp-ssh"

// Kind is the ssh provider.
var Kind = provider.Kind{
	Name:       config.ProviderSSH,
	Properties: provider.Properties{Remote: true, HidesAtStart: true, MinResources: native.Kind.Properties.MinResources},
	Engine: func(c *config.Config, address string) provider.Engine {
		return provider.Engine{Address: cmp.Or(address, c.SSH.Host), Settings: c.SSH.Folder}
	},
	Open: func(engine provider.Engine, host provider.Host) (provider.Provider, error) {
		p, err := New(Options{Address: engine.Address, Folder: engine.Settings, Host: host})
		if err != nil {
			return nil, err
		}
		return p, nil
	},
}

// Options configure a [Provider].
type Options struct {
	provider.Host

	Address string // [USER@]HOST[:PORT], where HOST may be a name in the user's ssh settings
	Folder  string // on the other machine: absolute, or below the home folder; "" is the default
	Program string // by default ssh, on PATH
}

// A Provider is a [provider.Provider] on one machine.
type Provider struct {
	provider.Defaults
	options     Options
	destination string // the address as ssh takes it
	uploading   sync.Mutex
	guest       atomic.Pointer[guestbin.Binary] // for the machine, as of the last login
}

// addressForm leaves out all that ssh, or a ProxyCommand of the user's, could take for an option or for shell code.
var addressForm = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:\w[\w.@+-]*@)?(?:\w[\w.+-]*|\[[[:xdigit:]:.]+\])(:\d{1,5})?$`)
})

// New checks the options, and contacts nothing.
func New(options Options) (*Provider, error) {
	if options.Address == "" {
		return nil, errs.InvalidArgument.Errorf("the ssh provider needs a machine; set ssh.host, or the pool's address, to what you would give to ssh")
	}
	destination := strings.TrimPrefix(options.Address, "ssh://")
	parts := addressForm().FindStringSubmatch(destination)
	if parts == nil {
		return nil, errs.InvalidArgument.Errorf("the machine for ssh must be written as [USER@]HOST[:PORT]; put any other option in ~/.ssh/config")
	}
	if parts[1] != "" || strings.Contains(destination, "[") {
		destination = "ssh://" + destination
	}
	options.Folder = path.Clean(strings.TrimPrefix(cmp.Or(options.Folder, defaultFolder), "~/"))
	if name := options.Folder; name == "." || name == "/" || name[0] == '~' || strings.ContainsFunc(name, unicode.IsControl) {
		return nil, errs.InvalidArgument.Errorf("ssh.folder must name a folder that only sandbox-mcp uses, such as /scratch/me/sandboxes or ~/sandboxes")
	}
	options.Program = cmp.Or(options.Program, "ssh")
	return &Provider{options: options, destination: destination}, nil
}

// Check implements [provider.Provider]. It leaves the guest on the machine, for later calls.
func (p *Provider) Check(ctx context.Context, _ provider.Spec) error {
	_, err := p.call(ctx, remote.Request{Verb: remote.Check})
	return err
}

// Inspect is [native.Provider.Inspect] on the other machine.
func (p *Provider) Inspect(ctx context.Context, project string, resources provider.Resources) (native.Inspection, error) {
	reply, err := p.call(ctx, p.request(remote.Inspect, provider.Spec{Project: project, Resources: resources}))
	return reply.Inspection, err
}

// Create implements [provider.Provider].
func (p *Provider) Create(ctx context.Context, spec provider.Spec) error {
	if spec.Bind != "" {
		return errs.InvalidArgument.Errorf("%s cannot see this machine's folders; use the strategy copy_on_write", p.options.Address)
	}
	s, _, err := p.open(ctx, p.request(remote.Create, spec), spec.Report)
	if err == nil {
		s.stream.Abort()
	}
	return err
}

// Connect implements [provider.Provider].
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	s, _, err := p.open(ctx, p.request(remote.Connect, spec), spec.Report)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Stop implements [provider.Provider].
func (p *Provider) Stop(ctx context.Context, id string) error {
	_, err := p.call(ctx, remote.Request{Verb: remote.Stop, ID: id})
	return err
}

// Destroy implements [provider.Provider].
func (p *Provider) Destroy(ctx context.Context, id string) error {
	_, err := p.call(ctx, remote.Request{Verb: remote.Destroy, ID: id})
	return err
}

// List implements [provider.Provider].
func (p *Provider) List(ctx context.Context) ([]provider.Environment, error) {
	reply, err := p.call(ctx, remote.Request{Verb: remote.List})
	return reply.Environments, err
}

// DiskUse implements [provider.Provider].
func (p *Provider) DiskUse(ctx context.Context, id string) (int64, error) {
	reply, err := p.call(ctx, remote.Request{Verb: remote.DiskUse, ID: id})
	return reply.Size, err
}

// CopyCaches implements [provider.Provider]. The caches never leave the other machine.
func (p *Provider) CopyCaches(ctx context.Context, parentID string, spec provider.Spec, _ folder.Spare) ([]string, error) {
	r := p.request(remote.CopyCaches, spec)
	r.Parent = parentID
	reply, err := p.call(ctx, r)
	return reply.Left, err
}

// Close implements [provider.Provider]. The shared connection ends by itself.
func (*Provider) Close() error { return nil }

func (p *Provider) request(verb remote.Verb, spec provider.Spec) remote.Request {
	return remote.NewRequest(verb, spec, p.options.Home)
}

// call carries out a request that has only an answer.
func (p *Provider) call(ctx context.Context, r remote.Request) (remote.Answer, error) {
	s, reply, err := p.open(ctx, r, provider.Spec{}.Report)
	if err != nil {
		return remote.Answer{}, err
	}
	s.stream.Abort()
	return reply, nil
}

// open starts a session, and returns it after the answer to a request. It uploads the guest if that is missing.
func (p *Provider) open(ctx context.Context, r remote.Request, report progress) (*session, remote.Answer, error) {
	s, reply, err := p.ask(ctx, r)
	if errors.Is(err, remote.ErrNoGuest) {
		// Of the calls that find it missing, only the first uploads it.
		p.uploading.Lock()
		defer p.uploading.Unlock()
		if s, reply, err = p.ask(ctx, r); errors.Is(err, remote.ErrNoGuest) {
			if err = p.upload(ctx, report); err == nil {
				s, reply, err = p.ask(ctx, r)
			}
		}
	}
	return s, reply, p.failed(ctx, err)
}
