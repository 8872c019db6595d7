package kube

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/support/errs"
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
