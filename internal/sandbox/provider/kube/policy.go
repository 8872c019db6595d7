package kube

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	ingress = "Ingress"
	egress  = "Egress"

	acceptOpen = "or set `kubernetes: {allow_open_network: true}` to let commands reach the network"
)

func forbidden(err error) bool { return cluster.Refused(err, http.StatusForbidden) }

func (p *Provider) policiesPath() string {
	return "/apis/networking.k8s.io/v1/namespaces/" + url.PathEscape(p.options.Namespace) + "/networkpolicies"
}

func (s selector) matches(labels map[string]string) bool {
	for key, value := range s.Labels {
		if actual, ok := labels[key]; !ok || actual != value {
			return false
		}
	}
	for _, r := range s.Requirements {
		value, present := labels[r.Key]
		listed := present && slices.Contains(r.Values, value)
		if r.Operator == "In" && !listed || r.Operator == "NotIn" && listed || r.Operator == "Exists" && !present || r.Operator == "DoesNotExist" && present {
			return false
		}
	}
	return true
}

// closingPolicy allows the pods with these labels nothing.
func closingPolicy(name string, labels map[string]string) networkPolicy {
	policy := networkPolicy{Metadata: metadata{Name: name}}
	policy.Spec.Pods, policy.Spec.Types = selector{Labels: labels}, []string{ingress, egress}
	return policy
}

// checkPolicies reports whether the namespace's policies close sandboxes in both directions. Policies add up, so it
// also names any that allows some traffic: the probe tries only other pods, and would miss a rule for anything else.
func (p *Provider) checkPolicies(ctx context.Context) (closed bool, opening string, err error) {
	policies, err := list[networkPolicy](ctx, p.client, p.policiesPath(), url.Values{})
	var inward, outward bool
	for _, policy := range policies {
		if !policy.Spec.Pods.matches(sandboxLabels()) {
			continue
		}
		in, out := slices.Contains(policy.Spec.Types, ingress), slices.Contains(policy.Spec.Types, egress)
		if in && len(policy.Spec.Ingress) > 0 || out && len(policy.Spec.Egress) > 0 {
			opening = policy.Metadata.Name
		}
		inward, outward = inward || in, outward || out
	}
	return inward && outward, opening, err
}

func (p *Provider) openedBy(policy string) error {
	return errs.Unavailable.Errorf("the NetworkPolicy %s/%s allows traffic of sandboxes; make it leave out pods labelled %s=%s, use a namespace of their own, %s",
		p.options.Namespace, policy, labelNetwork, networkClosed, acceptOpen)
}

// closeNetwork makes sure that a new sandbox will have no network, or that the user accepts one.
func (p *Provider) closeNetwork(ctx context.Context, spec provider.Spec, guests guestSet) error {
	closed, opening, err := p.checkPolicies(ctx)
	if err == nil && opening != "" && !p.options.AllowOpenNetwork {
		return p.openedBy(opening)
	}
	if err == nil && !closed {
		err = p.addPolicy(ctx)
	}
	switch {
	case p.options.AllowOpenNetwork && forbidden(err):
		return nil
	case p.options.AllowOpenNetwork || err != nil:
		return err
	}
	return p.requireEnforcement(ctx, spec, guests)
}

func (p *Provider) addPolicy(ctx context.Context) error {
	err := p.client.Post(ctx, p.policiesPath(), closingPolicy(product, map[string]string{labelNetwork: networkClosed}), nil)
	if !cluster.Refused(err, http.StatusConflict) {
		return p.explainPolicy(err)
	}
	// Another process has just made it, or else it was changed.
	if closed, _, err := p.checkPolicies(ctx); err != nil || closed || p.options.AllowOpenNetwork {
		return err
	}
	return errs.Unavailable.Errorf("the NetworkPolicy %s/%s no longer closes sandboxes both ways; delete it, and it is made anew", p.options.Namespace, product)
}

func (p *Provider) explainPolicy(err error) error {
	switch {
	case cluster.Refused(err, http.StatusNotFound):
		return fmt.Errorf("%w; create the namespace, or set kubernetes.namespace", err)
	case forbidden(err):
		return errs.Unavailable.Errorf("no NetworkPolicy closes sandboxes in the namespace %s, and this account may not make one (%w); apply deploy/sandboxes/networkpolicy.yaml there",
			p.options.Namespace, cluster.Cause(err))
	}
	return err
}

const (
	maxAgeClosed = time.Hour
	maxAgeOpen   = time.Minute // short, so that a cluster that was mended is soon accepted

	// policyDelay is how long a network plugin may take to apply a policy to a new pod.
	policyDelay  = 2 * time.Second
	probeTimeout = 30 * time.Second
	// probeDeadline, in seconds, ends the pods of a process that died while probing.
	probeDeadline = 15 * 60
)

// A probeResult says in which directions a pod that should be closed could be reached.
type probeResult struct {
	At      time.Time `json:"at"`
	Egress  bool      `json:"egress_open"`
	Ingress bool      `json:"ingress_open"`
}

func (v probeResult) open() bool { return v.Egress || v.Ingress }

func (v probeResult) fresh() bool {
	age := time.Since(v.At)
	return age >= 0 && (age < maxAgeOpen || age < maxAgeClosed && !v.open())
}

func (p *Provider) probeResultPath() string {
	key := digest(p.client.Server() + "\n" + p.options.Namespace + "\n" + p.options.RuntimeClass)
	return filepath.Join(p.options.StateDir, "kubernetes", "network-"+key[:16]+".json")
}

// requireEnforcement probes the network unless this or another process has done so lately.
func (p *Provider) requireEnforcement(ctx context.Context, spec provider.Spec, guests guestSet) error {
	select {
	case p.probing <- struct{}{}:
		defer func() { <-p.probing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var v probeResult
	if kept, err := os.ReadFile(p.probeResultPath()); err != nil || json.Unmarshal(kept, &v) != nil || !v.fresh() {
		if v, err = p.probe(ctx, spec, guests); err != nil {
			return err
		}
		// A result that is lost or half written only costs another probe.
		encoded, _ := json.Marshal(v)
		_ = os.MkdirAll(filepath.Dir(p.probeResultPath()), 0o700)
		_ = os.WriteFile(p.probeResultPath(), encoded, 0o600)
	}
	if !v.open() {
		return nil
	}
	what := "connected to another pod"
	if !v.Egress {
		what = "was reached by another pod"
	}
	return errs.Unavailable.Errorf("the cluster does not enforce NetworkPolicy: a pod that one closes %s, so no sandbox was made; "+
		"install a network plugin that does, such as Calico or Cilium, %s", what, acceptOpen)
}

// probe tries both ways between a pod that is closed as sandboxes are and one that is not.
func (p *Provider) probe(ctx context.Context, wanted provider.Spec, guests guestSet) (probeResult, error) {
	wanted.Report("starting two pods to probe the network", 0, 0)
	p.deleteEndedProbes(ctx)
	var inside, outside *pod
	starting, startCtx := errgroup.WithContext(ctx)
	for network, started := range map[string]**pod{networkClosed: &inside, "open": &outside} {
		spec := probeSpec(wanted.Image)
		m := p.manifestOf(spec, guests.architectures())
		m.Metadata.Labels[labelRole], m.Metadata.Labels[labelNetwork], m.Spec.Deadline = roleProbe, network, probeDeadline
		defer p.discard(ctx, m)
		starting.Go(func() (err error) {
			*started, err = p.launch(startCtx, m, spec, guests)
			return err
		})
	}
	if err := starting.Wait(); err != nil {
		return probeResult{}, err
	}
	wanted.Report("checking that the cluster enforces NetworkPolicy", 0, 0)
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	for start := time.Now(); ; {
		delayOver := time.Since(start) > policyDelay
		v, valid, err := p.tryBothWays(ctx, inside, outside)
		if err == nil && valid && (!v.open() || delayOver) {
			return v, nil
		}
		if err == nil {
			err = poll.Sleep(ctx, policyDelay/4)
		}
		if err != nil {
			return probeResult{}, errs.Unavailable.Errorf("cannot tell whether the cluster enforces NetworkPolicy: %w", cmp.Or(ctx.Err(), err))
		}
	}
}

func probeSpec(image string) provider.Spec {
	return provider.Spec{
		ID: "sandbox-mcp-probe-" + strings.ToLower(rand.Text()[:10]), Image: image, Root: workspacePath, Linger: true,
		Resources: provider.Resources{Memory: requestedMemory, CPUs: 1},
	}
}

// tryBothWays connects from each pod to the other. The result is valid only if each pod could first reach itself, which
// no policy forbids. Otherwise a port that is not yet open would look like a closed network.
func (p *Provider) tryBothWays(ctx context.Context, inside, outside *pod) (v probeResult, valid bool, err error) {
	both := func(fromInside, fromOutside *pod) (in, out bool, err error) {
		var group errgroup.Group
		group.Go(func() (err error) { in, err = p.reaches(ctx, inside, fromInside); return err })
		group.Go(func() (err error) { out, err = p.reaches(ctx, outside, fromOutside); return err })
		err = group.Wait()
		return in, out, err
	}
	if in, out, err := both(inside, outside); err != nil || !in || !out {
		return v, false, err
	}
	v.At = time.Now()
	v.Egress, v.Ingress, err = both(outside, inside)
	return v, true, err
}

func (p *Provider) reaches(ctx context.Context, from, to *pod) (bool, error) {
	stream, err := p.client.Exec(ctx, p.podPath(from.Metadata.Name), mainContainer,
		guestPath, "guest", "pod", "dial", net.JoinHostPort(to.Status.IP, strconv.Itoa(beaconPort)))
	if err != nil {
		return false, err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	const longest = 64
	answer, err := io.ReadAll(io.LimitReader(stream, longest))
	return string(answer) != "closed\n", err
}

// deleteEndedProbes deletes what a process that died while probing left. The next probe tries again.
func (p *Provider) deleteEndedProbes(ctx context.Context) {
	pods, _ := p.pods(ctx, roleProbe)
	for _, pod := range pods {
		if pod.endReason() != "" {
			_ = p.client.Delete(ctx, p.podPath(pod.Metadata.Name), pod.Metadata.UID)
		}
	}
}
