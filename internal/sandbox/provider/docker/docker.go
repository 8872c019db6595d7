// Package docker runs each sandbox in a container, on any engine that speaks Docker's API.
//
// A container has no network, no capability and no way to gain one, and limits on memory, CPU and PIDs.
// It needs nothing of its image, and nothing of this machine unless the spec names a path. The guest's
// executable is in a read-only volume, and its state and socket are behind a secret that commands lack.
package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/client"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	namePrefix = "sandbox-mcp-"

	labelID              = provider.LabelPrefix + "id"     // on a sandbox's container and volumes
	labelSpec            = provider.LabelPrefix + "labels" // the spec's labels as JSON, apart from those of the image
	labelGuest           = provider.LabelPrefix + "guest"  // on the volumes that hold guests
	labelHelperContainer = provider.LabelPrefix + "aide"   // on helper containers: the sandbox that each is for

	pingTimeout    = 10 * time.Second // for an engine to show that it is there
	cleanupTimeout = time.Minute
	pollInterval   = 50 * time.Millisecond
)

// Kind is the docker provider. Each connected process adds a relay to the container, and a server and the
// command line may be connected at once, so it needs more PIDs than the guest alone.
var Kind = provider.Kind{
	Name:       config.ProviderDocker,
	Properties: provider.Properties{Auto: true, RunsImage: true, BuildsImage: true, SetsUser: true, MinResources: provider.Resources{Memory: provider.MinMemory, PIDs: 64}},
	Engine: func(c *config.Config, address string) provider.Engine {
		return provider.Engine{Address: address, Runtime: c.Runtime}
	},
	Open: func(engine provider.Engine, host provider.Host) (provider.Provider, error) {
		return New(Options{Address: engine.Address, Runtime: engine.Runtime, Binary: host.Binary})
	},
}

// Options configures a [Provider].
type Options struct {
	// Address is a URL such as DOCKER_HOST holds, or a context's name. If it is empty, the engine is
	// the one that the docker command would use.
	Address string
	Runtime string              // an OCI runtime that the engine knows, or "" for its default
	Binary  string              // the program that is the guest, or has it beside it; "" is this one
	Getenv  func(string) string // nil is os.Getenv
}

// A Provider is a [provider.Provider] on one engine.
type Provider struct {
	provider.Defaults
	options  Options
	endpoint endpoint
	api      *client.Client
	info     atomic.Pointer[system.Info]
}

// New works out where the engine is. It does not contact it.
func New(options Options) (provider.Provider, error) {
	if options.Getenv == nil {
		options.Getenv = os.Getenv
	}
	where, err := locate(options.Address, options.Getenv)
	if err != nil {
		return nil, err
	}
	api, err := where.client()
	if err != nil { // The address may hold a password.
		return nil, errs.Unavailable.Errorf("cannot use the Docker engine from %s: %w", where.origin, err)
	}
	return &Provider{options: options, endpoint: where, api: api}, nil
}

// Address implements [provider.Provider]. It prefers a context's name to the URL, since that also leads to the certificates.
func (p *Provider) Address() string { return cmp.Or(p.endpoint.context, p.endpoint.host) }

// AcrossNetwork implements [provider.Provider].
func (p *Provider) AcrossNetwork() bool { return !p.endpoint.local() }

// Close implements [provider.Provider].
func (p *Provider) Close() error { return p.api.Close() }

// Check implements [provider.Provider].
func (p *Provider) Check(ctx context.Context, _ provider.Spec) error {
	info, err := p.engine(ctx)
	if err != nil {
		return err
	}
	if info.OSType != "linux" {
		return errs.Unavailable.Errorf("the Docker engine at %s runs %s containers; switch it to Linux containers", p.endpoint.host, info.OSType)
	}
	if _, known := info.Runtimes[p.options.Runtime]; !known && p.options.Runtime != "" {
		return errs.Unavailable.Errorf("the Docker engine at %s has no runtime %q; install it, or set runtime to one of: %s",
			p.endpoint.host, p.options.Runtime, strings.Join(slices.Sorted(maps.Keys(info.Runtimes)), ", "))
	}
	_, err = guestbin.Find(p.options.Binary, info.Architecture)
	return err
}

// ping fails soon if the engine is gone or frozen. Other requests cannot have a timeout, because they may rightly take
// long.
func (p *Provider) ping(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	_, err := p.api.Ping(brief)
	switch {
	case err == nil:
		return nil
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case brief.Err() != nil:
		err = errors.New("it does not answer")
	}
	return p.unreachable(err)
}

func (p *Provider) unreachable(cause error) error {
	remedy := "start it, or name another in DOCKER_HOST or the pool's address"
	if request, ok := errors.AsType[*url.Error](cause); ok {
		cause = request.Err
	}
	if errors.Is(cause, os.ErrPermission) {
		remedy = "join the group that owns its socket, or use a rootless engine"
	} else if strings.HasPrefix(cause.Error(), "Cannot connect") { // The client does not give the cause.
		cause = errors.New("nothing is listening there")
	}
	return errs.Unavailable.Errorf("cannot reach the Docker engine at %s (from %s): %w; %s", p.endpoint.host, p.endpoint.origin, cause, remedy)
}

// engine checks that the engine answers, and returns its description.
func (p *Provider) engine(ctx context.Context) (*system.Info, error) {
	if err := p.ping(ctx); err != nil {
		return nil, err
	}
	if info := p.info.Load(); info != nil {
		return info, nil
	}
	info, err := p.api.Info(ctx)
	if err != nil {
		return nil, p.failed("describe itself", err)
	}
	p.info.Store(&info)
	return &info, nil
}

// failed gives the error for a request that did not succeed, or nil.
func (p *Provider) failed(action string, err error) error {
	switch {
	case err == nil, errors.Is(err, context.Canceled):
		return err
	case client.IsErrConnectionFailed(err):
		return p.unreachable(err)
	}
	return errs.Unavailable.Errorf("the Docker engine at %s could not %s: %w", p.endpoint.host, action, engineError{err})
}

// An engineError is an engine's error without the client's preamble.
type engineError struct{ error }

func (e engineError) Error() string {
	return strings.TrimPrefix(e.error.Error(), "Error response from daemon: ")
}
func (e engineError) Unwrap() error { return e.error }

func containerName(id string) string { return namePrefix + id }
func workVolume(id string) string    { return namePrefix + id + "-workspace" }
func stateVolume(id string) string   { return namePrefix + id + "-state" }

// Stop implements [provider.Provider].
func (p *Provider) Stop(ctx context.Context, id string) error {
	if err := p.ping(ctx); err != nil {
		return err
	}
	// The guest discards SIGTERM, since commands can send that too.
	err := p.api.ContainerStop(ctx, containerName(id), container.StopOptions{Timeout: new(0)})
	if cerrdefs.IsNotFound(err) {
		return nil
	}
	return p.failed("stop the container", err)
}

// Destroy implements [provider.Provider].
func (p *Provider) Destroy(ctx context.Context, id string) error {
	if err := p.ping(ctx); err != nil {
		return err
	}
	if err := p.removeContainer(ctx, containerName(id)); err != nil {
		return err
	}
	// A process that was killed leaves its helper containers.
	helperContainers, err := p.api.ContainerList(ctx, container.ListOptions{All: true, Filters: labelled(labelHelperContainer + "=" + id)})
	if err != nil {
		return p.failed("list its containers", err)
	}
	for _, helperContainer := range helperContainers {
		if err := p.removeContainer(ctx, helperContainer.ID); err != nil {
			return err
		}
	}
	return p.removeVolumes(ctx, id)
}

// removeContainer also takes the unnamed volumes that the image asked for.
func (p *Provider) removeContainer(ctx context.Context, name string) error {
	deadline := time.Now().Add(cleanupTimeout)
	for {
		err := p.api.ContainerRemove(ctx, name, container.RemoveOptions{Force: true, RemoveVolumes: true})
		if err == nil || cerrdefs.IsNotFound(err) {
			return nil
		}
		// A conflict means that another process is removing it.
		if !cerrdefs.IsConflict(err) || time.Now().After(deadline) || poll.Sleep(ctx, pollInterval) != nil {
			return p.failed("remove the container", err)
		}
	}
}

func (p *Provider) removeVolumes(ctx context.Context, id string) error {
	for _, name := range []string{workVolume(id), stateVolume(id)} {
		if err := p.api.VolumeRemove(ctx, name, false); err != nil && !cerrdefs.IsNotFound(err) {
			return p.failed("remove the volume "+name, err)
		}
	}
	return nil
}

// List implements [provider.Provider].
func (p *Provider) List(ctx context.Context) ([]provider.Environment, error) {
	if err := p.ping(ctx); err != nil {
		return nil, err
	}
	all, err := p.api.ContainerList(ctx, container.ListOptions{All: true, Filters: labelled(labelID)})
	if err != nil {
		return nil, p.failed("list its containers", err)
	}
	var found []provider.Environment
	for _, c := range all {
		e := provider.Environment{ID: c.Labels[labelID], Running: c.State == container.StateRunning || c.State == container.StatePaused}
		// Check the name too: a container of an image that was committed from a sandbox inherits its labels.
		if slices.Contains(c.Names, "/"+containerName(e.ID)) && json.Unmarshal([]byte(c.Labels[labelSpec]), &e.Labels) == nil {
			found = append(found, e)
		}
	}
	return found, nil
}

func labelled(label string) filters.Args { return filters.NewArgs(filters.Arg("label", label)) }

// detach gives a context for a step that must not be abandoned half way.
func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
}
