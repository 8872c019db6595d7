package kube

import (
	"context"
	"path"
	"strings"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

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
