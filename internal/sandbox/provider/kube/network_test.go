package kube

import (
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
)

// enforced returns a spec whose every step stands in for a network plugin: it cuts off the closed probe,
// one way or both.
func (s *site) enforced(chains ...string) provider.Spec {
	p, spec := s.provider(), newSpec()
	spec.Progress = func(string, int64, int64) {
		pods, err := p.pods(s.tb.Context(), roleProbe)
		require.NoError(s.tb, err)
		for _, pod := range pods {
			if pod.Metadata.Labels[labelNetwork] == networkClosed {
				args := append([]string{"close", os.Getenv("KUBE_DIR"), pod.Status.IP}, chains...)
				out, err := exec.CommandContext(s.tb.Context(), inRepository(s.tb, ".ci/kube.sh"), args...).CombinedOutput()
				require.NoError(s.tb, err, "%s", out)
			}
		}
	}
	return spec
}

func TestAClusterThatDoesNotEnforceIsRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.kubectl("", "delete", "networkpolicy", "sandbox-mcp")
	err := s.provider(closedNetwork, asAdmin).Check(t.Context(), newSpec())
	require.ErrorContains(t, err, "does not enforce NetworkPolicy")
	assert.Empty(t, s.kubectl("", "get", "pods,networkpolicies", "-o", "name"), "Check leaves nothing")

	require.ErrorContains(t, s.provider(closedNetwork).Create(t.Context(), newSpec()), "apply deploy/sandboxes/networkpolicy.yaml")

	spec := newSpec()
	spec.Progress = func(step string, _, _ int64) { assert.Fail(t, "the result is kept, so there is no step", step) }
	err = s.provider(closedNetwork, asAdmin).Create(t.Context(), spec)
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, "allow_open_network: true")
	s.assertNoPods()
	closed, _, err := s.provider().checkPolicies(t.Context())
	require.NoError(t, err)
	assert.True(t, closed, "an account that may makes the policy")

	s.kubectl("", "patch", "networkpolicy", "sandbox-mcp", "-p", `{"spec": {"policyTypes": ["Ingress"]}}`)
	require.ErrorContains(t, s.provider(closedNetwork, asAdmin).Create(t.Context(), spec), "no longer closes")

	s.kubectl("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: web}, spec: {podSelector: {}, egress: [{ports: [{port: 443}]}]}}", "create", "-f", "-")
	require.ErrorContains(t, s.provider(closedNetwork).Create(t.Context(), spec), s.namespace+"/web allows traffic")
	require.ErrorContains(t, s.provider(closedNetwork).Check(t.Context(), newSpec()), s.namespace+"/web allows traffic")
}

func TestAClusterThatEnforcesIsAccepted(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	p, spec := s.provider(closedNetwork), s.enforced("INPUT", "OUTPUT")
	box := providertest.Start(t, p, spec)
	assert.Empty(t, box.Info().Notes)
	assert.NotZero(t, box.Try("cat "+guestPath).ExitCode)
	assert.Equal(t, "pod/"+spec.ID+"\n", s.kubectl("", "get", "pods", "-o", "name"), "the probes are gone")
	require.NoError(t, p.Check(t.Context(), newSpec()))
}

func TestClosingOneWayIsNotEnough(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	require.ErrorContains(t, s.provider(closedNetwork).Create(t.Context(), s.enforced("OUTPUT")), "was reached by another pod")
	s.assertNoPods()
}

func TestVerdictsAge(t *testing.T) {
	ago := func(age time.Duration) time.Time { return time.Now().Add(-age) }
	assert.True(t, probeResult{At: ago(maxAgeClosed / 2)}.fresh())
	assert.False(t, probeResult{At: ago(2 * maxAgeClosed)}.fresh())
	assert.False(t, probeResult{At: ago(2 * maxAgeOpen), Egress: true}.fresh())
	assert.False(t, probeResult{At: ago(-time.Hour)}.fresh())
	assert.False(t, probeResult{}.fresh())
}

func TestSelectors(t *testing.T) {
	for text, want := range map[string]bool{
		`{}`: true,
		`{"matchLabels": {"sandbox-mcp/role": "sandbox"}}`: true,
		`{"matchLabels": {"app": ""}}`:                     false,
		`{"matchExpressions": [{"key": "sandbox-mcp/network", "operator": "NotIn", "values": ["closed"]}]}`: false,
		`{"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["web"]}]}`:                    true,
		`{"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]}`:                       false,
		`{"matchExpressions": [{"key": "app", "operator": "Exists"}]}`:                                      false,
		`{"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}`:                                true,
	} {
		assert.Equal(t, want, parse[selector](t, text).matches(sandboxLabels()), text)
	}
}
