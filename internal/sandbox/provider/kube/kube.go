// Package kube runs each sandbox in a Kubernetes pod that is named by its key.
//
// A pod meets the restricted Pod Security profile and has no credentials. The guest goes in through
// exec, to a volume that commands can only read, and each connection is one more exec. The files last
// as long as the pod. Unless an open network is allowed, no pod is made before a probe has shown that
// the cluster enforces the NetworkPolicy that closes it.
package kube

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	pageSize      = "250"
	pollInterval  = 100 * time.Millisecond
	deleteTimeout = 30 * time.Second
)

// Kind is the kubernetes provider. Each connected process adds a relay to the pod, and a server and the
// command line may be connected at once, so it needs more PIDs than the guest alone.
var Kind = provider.Kind{
	Name:       config.ProviderKubernetes,
	Properties: provider.Properties{RunsImage: true, Remote: true, StopLosesFiles: true, MinResources: provider.Resources{Memory: provider.MinMemory, PIDs: 64}},
	Engine: func(c *config.Config, address string) provider.Engine {
		return provider.Engine{Address: address, Kubernetes: c.Kubernetes}
	},
	Open: func(engine provider.Engine, host provider.Host) (provider.Provider, error) {
		p, err := New(Options{
			Kubernetes: engine.Kubernetes, StateDir: host.StateDir, Binary: host.Binary,
			Cluster: cluster.FromEnvironment(host.Home, cmp.Or(engine.Address, engine.Kubernetes.Context)),
		})
		if err != nil {
			return nil, err
		}
		return p, nil
	},
}

// Options configure a [Provider].
type Options struct {
	config.Kubernetes
	Cluster  cluster.Options
	StateDir string // keeps what the network probe found
	Binary   string // the guest, or a program with guests beside it; empty is this program
}

// A Provider is a [provider.Provider] for one namespace of one cluster.
type Provider struct {
	provider.Defaults
	options Options
	client  *cluster.Client
	probing chan struct{} // held while the network is probed

	patience time.Duration
}

// New reads the cluster's configuration, and contacts nothing.
func New(options Options) (*Provider, error) {
	if options.Namespace == "" {
		return nil, errs.InvalidArgument.Errorf("kubernetes.namespace is empty; name the namespace for the pods")
	}
	client, err := cluster.New(options.Cluster)
	if err != nil {
		return nil, err
	}
	return &Provider{options: options, client: client, probing: make(chan struct{}, 1), patience: usualPatience}, nil
}

// Close implements [provider.Provider].
func (p *Provider) Close() error {
	p.client.Close()
	return nil
}

func (p *Provider) collection(resource string) string {
	return "/api/v1/namespaces/" + url.PathEscape(p.options.Namespace) + "/" + resource
}

func (p *Provider) podPath(name string) string {
	return p.collection("pods") + "/" + url.PathEscape(name)
}

// get returns nil if there is no such pod, or if it is not one of ours.
func (p *Provider) get(ctx context.Context, name string) (*pod, error) {
	var found pod
	err := p.client.Get(ctx, p.podPath(name), &found)
	switch {
	case err != nil && !cluster.Refused(err, http.StatusNotFound):
		return nil, err
	case found.Metadata.Labels[labelManager] != product:
		return nil, nil
	}
	return &found, nil
}

func list[T any](ctx context.Context, client *cluster.Client, path string, query url.Values) ([]T, error) {
	var all []T
	query.Set("limit", pageSize)
	for {
		var part page[T]
		if err := client.Get(ctx, path+"?"+query.Encode(), &part); err != nil {
			return nil, err
		}
		all = append(all, part.Items...)
		if part.Metadata.Continue == "" {
			return all, nil
		}
		query.Set("continue", part.Metadata.Continue)
	}
}

func (p *Provider) pods(ctx context.Context, role string) ([]pod, error) {
	return list[pod](ctx, p.client, p.collection("pods"), url.Values{"labelSelector": {labelManager + "=" + product + "," + labelRole + "=" + role}})
}

// List implements [provider.Provider].
func (p *Provider) List(ctx context.Context) ([]provider.Environment, error) {
	pods, err := p.pods(ctx, roleSandbox)
	var all []provider.Environment
	for _, pod := range slices.DeleteFunc(pods, func(pod pod) bool { return !pod.Metadata.Deleted.IsZero() }) {
		all = append(all, provider.Environment{ID: pod.Metadata.Name, Running: pod.guestRuns(), Labels: pod.givenLabels()})
	}
	return all, err
}

// givenLabels gives none for a damaged annotation, so that the pod can still be listed and removed.
func (p *pod) givenLabels() (labels map[string]string) {
	_ = json.Unmarshal([]byte(p.Metadata.Annotations[annotationLabels]), &labels)
	return labels
}

// Stop deletes the pod, since only that gives its share of the cluster back.
func (p *Provider) Stop(ctx context.Context, id string) error { return p.Destroy(ctx, id) }

// Destroy implements [provider.Provider].
func (p *Provider) Destroy(ctx context.Context, id string) error {
	found, err := p.get(ctx, id)
	if err != nil || found == nil {
		return err
	}
	if found.endReason() == "" && found.status(mainContainer).State.Running != nil {
		p.endProcesses(ctx, found)
	}
	if err := p.client.Delete(ctx, p.podPath(id), found.Metadata.UID); err != nil {
		return err
	}
	for deadline := time.Now().Add(deleteTimeout); time.Now().Before(deadline); {
		if left, err := p.get(ctx, id); err != nil || left == nil || left.Metadata.UID != found.Metadata.UID {
			return err
		}
		if err := poll.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
	return errs.Unavailable.Errorf("the pod %s/%s was deleted but is still there; look for a finalizer on it", p.options.Namespace, id)
}

// Check implements [provider.Provider]. It asks for the permissions, has the cluster judge a pod without
// making it, and probes the network. With no image in the spec it tries no pod.
func (p *Provider) Check(ctx context.Context, spec provider.Spec) error {
	guests, err := p.guests()
	if err != nil {
		return err
	}
	if err := p.checkAccess(ctx); err != nil || spec.Image == "" {
		return err
	}
	trial := probeSpec(spec.Image)
	if err := p.submit(ctx, p.manifestOf(trial, guests.architectures()), "?dryRun=All"); err != nil || p.options.AllowOpenNetwork {
		return err
	}
	closed, opening, err := p.checkPolicies(ctx)
	switch {
	case err != nil:
		return err
	case opening != "":
		return p.openedBy(opening)
	case !closed:
		// This policy is for probes alone, so that no sandbox comes to rely on it.
		policy := closingPolicy(trial.ID, map[string]string{labelRole: roleProbe, labelNetwork: networkClosed})
		if err := p.client.Post(ctx, p.policiesPath(), policy, &policy); err != nil {
			return p.explainPolicy(err)
		}
		defer p.client.Delete(context.WithoutCancel(ctx), p.policiesPath()+"/"+trial.ID, policy.Metadata.UID) //nolint:errcheck // Left behind, it does no harm.
	}
	return p.requireEnforcement(ctx, trial, guests)
}

func (p *Provider) checkAccess(ctx context.Context) error {
	var missing []string
	for _, needed := range []access{
		{Verb: "create", Resource: "pods"}, {Verb: "get", Resource: "pods"}, {Verb: "list", Resource: "pods"}, {Verb: "delete", Resource: "pods"},
		{Verb: "get", Resource: "pods", Subresource: "exec"}, {Verb: "create", Resource: "pods", Subresource: "exec"},
	} {
		var review accessReview
		needed.Namespace = p.options.Namespace
		review.Spec.Access = needed
		if err := p.client.Post(ctx, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review, &review); err != nil {
			return err
		}
		if !review.Status.Allowed {
			missing = append(missing, needed.Verb+" "+path.Join(needed.Resource, needed.Subresource))
		}
	}
	if len(missing) > 0 {
		return errs.Unavailable.Errorf("in the namespace %s this account lacks the Kubernetes permissions to %s; grant the RBAC role in deploy/sandboxes/role.yaml",
			p.options.Namespace, strings.Join(missing, ", "))
	}
	return nil
}

const (
	// connectTimeout is how long Connect retries, since a pod's status lags behind its container.
	connectTimeout  = 5 * time.Second
	greetingTimeout = 30 * time.Second
	shutdownTimeout = 3 * time.Second
)

// Connect implements [provider.Provider]. A pod that was deleted or evicted is errs.NotFound.
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	var last error
	for start := time.Now(); ; {
		found, err := p.get(ctx, spec.ID)
		switch {
		case err != nil:
			return nil, err
		case found.endReason() != "":
			return nil, errs.NotFound.Errorf("the pod %s/%s is gone: %s", p.options.Namespace, spec.ID, found.endReason())
		case found.unfinished():
			return nil, errs.NotFound.Errorf("the pod %s/%s was never finished", p.options.Namespace, spec.ID)
		case spec.Supersedes(found.givenLabels()): // The current context may have led to another cluster for a while.
			return nil, errs.NotFound.Errorf("the pod %s/%s has the files of an earlier time", p.options.Namespace, spec.ID)
		case last != nil && time.Since(start) > connectTimeout:
			return nil, errs.Unavailable.Errorf("cannot connect to the pod %s/%s: %w", p.options.Namespace, spec.ID, last)
		case found.status(mainContainer).State.Running == nil:
			if _, err := p.await(ctx, spec.ID, mainContainer, spec); err != nil {
				return nil, err
			}
		}
		if spec.Salvage {
			return p.salvage(ctx, spec)
		}
		stream, err := p.relay(ctx, found)
		if err == nil || forbidden(err) {
			return stream, err
		}
		last = err
		if poll.Sleep(ctx, 2*pollInterval) != nil {
			return nil, ctx.Err()
		}
	}
}

func (p *Provider) relay(ctx context.Context, to *pod) (io.ReadWriteCloser, error) {
	return p.execToGuest(ctx, to.Metadata.Name, to.Metadata.Annotations[annotationSecret], guestPath, "guest", "relay", "--socket", guestSocket)
}

// execToGuest returns once the guest has begun its greeting, since exec reports most failures only in the stream.
func (p *Provider) execToGuest(ctx context.Context, name, secret string, command ...string) (io.ReadWriteCloser, error) {
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	stream, err := p.client.Exec(ctx, p.podPath(name), mainContainer, command...)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	_, _ = io.WriteString(stream, secret) // A dead stream shows in the read, with its cause.
	output := bufio.NewReader(stream)
	if _, err := output.Peek(1); !stop() || err != nil {
		_ = stream.Close()
		return nil, cmp.Or(ctx.Err(), err)
	}
	return struct {
		io.Reader
		io.WriteCloser
	}{output, stream}, nil
}

// endProcesses ends the commands and every host's connection now. The kubelet does so too, but only
// seconds after the pod has gone, so a failure here loses nothing else.
func (p *Provider) endProcesses(ctx context.Context, in *pod) {
	ctx, cancel := context.WithTimeout(ctx, shutdownTimeout)
	defer cancel()
	if stream, err := p.relay(ctx, in); err == nil {
		_, _ = provider.CallOnce(ctx, stream, wire.Shutdown, wire.None{})
	}
}
