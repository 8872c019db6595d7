package kube

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestConformanceUnderTheDeployedRole(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	providertest.Run(t, providertest.Subject{
		New:   func(*testing.T) provider.Provider { return s.provider() },
		Image: testImage, Properties: Kind.Properties, Limits: true, MountsTwice: true,
	})
}

func TestLifeOfAPod(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec()
	s.kubectl("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: "+s.namespace+"}, handler: runc}", "create", "-f", "-")
	t.Cleanup(func() { s.kubectl("", "delete", "runtimeclass", s.namespace) })
	p := s.provider(func(o *Options) { o.RuntimeClass = s.namespace })
	spec.Root, spec.Linger, spec.Resources.PIDs = "/tmp/a $(HOME) $$/project", false, 100
	box := providertest.Start(t, p, spec)

	assert.Equal(t, s.namespace, s.kubectl("", "get", "pod", spec.ID, "-o", "jsonpath={.spec.runtimeClassName}"))
	assert.Equal(t, spec.Root+"\n", box.Sh("pwd -P"))
	assert.Equal(t, "sandbox sandbox 755\n", box.Sh("stat -c '%U %G %a' ."), "git trusts only a folder of the user's own")
	assert.Equal(t, wire.Limits{Memory: defaultMemory, CPUs: defaultCPUs, PIDs: spec.Resources.PIDs}, box.Info().Limits)
	box.Sh(`touch file /tmp/file ~/file; test ! -e /var/run/secrets; sleep 300 >/dev/null 2>&1 &`)
	assert.NotContains(t, box.Sh("env"), "KUBERNETES")
	for _, command := range []string{"chmod 777 " + guestPath, "rm -f " + guestPath, "mv " + guestFolder + " " + ownFolder + "/moved", "cat /proc/1/environ"} {
		assert.NotZero(t, box.Try(command).ExitCode, command)
	}
	assert.Contains(t, box.Try(guestPath+" guest relay --socket "+guestSocket).Stdout, "refused")

	found, err := p.get(t.Context(), spec.ID)
	require.NoError(t, err)
	assert.NotContains(t, box.Sh("env; cat /proc/1/cmdline"), found.Metadata.Annotations[annotationSecret])
	found.Metadata.Annotations[annotationSecret] = digest(found.Metadata.Annotations[annotationSecret])
	stream, err := p.relay(t.Context(), found)
	require.NoError(t, err)
	_, err = wire.Connect(t.Context(), stream)
	require.ErrorContains(t, err, "refused", "what the pod knows does not open the guest")

	salvage := spec
	salvage.Salvage = true
	second := providertest.Connect(t, p, salvage)
	assert.NotEqual(t, box.Info().Instance, second.Info().Instance)
	second.Sh("test -e file -a -e ~/file")
	require.NoError(t, second.Close())

	require.NoError(t, box.Close())
	require.Eventually(t, func() bool {
		all, err := p.List(t.Context())
		return err == nil && len(all) == 1 && !all[0].Running
	}, waitTimeout, 5*pollInterval)
	box = providertest.Connect(t, p, spec)
	assert.Zero(t, box.Info().Processes, "processes end with the last connection")
	box.Sh("test -e file -a -e /tmp/file -a -e ~/file")

	s.kubectl(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "`+spec.ID+`"}}`, "create", "--raw", p.podPath(spec.ID)+"/eviction", "-f", "-")
	_, err = p.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.NotFound)
}

func TestFailuresNameTheCauseAndLeaveNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.kubectl("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: "+s.namespace+"}, handler: absent}", "create", "-f", "-")
	t.Cleanup(func() {
		s.kubectl("", "delete", "runtimeclass", s.namespace)
	})
	type failure struct {
		change func(*Options, *provider.Spec)
		class  errs.Class
		says   string
	}
	failures := map[string]failure{
		"image":     {func(_ *Options, s *provider.Spec) { s.Image = "localhost/absent:test" }, errs.Unavailable, `cannot pull the image "localhost/absent:test"`},
		"name":      {func(_ *Options, s *provider.Spec) { s.Image = "localhost/Not An Image" }, errs.Unavailable, "cannot pull the image"},
		"shell":     {func(_ *Options, s *provider.Spec) { s.Image = "localhost/pause:test" }, errs.Unavailable, "it needs sh"},
		"class":     {func(o *Options, _ *provider.Spec) { o.RuntimeClass = "absent" }, errs.Unavailable, `RuntimeClass "absent" not found`},
		"handler":   {func(o *Options, _ *provider.Spec) { o.RuntimeClass = s.namespace }, errs.Unavailable, `no runtime for "absent"`},
		"role":      {func(o *Options, _ *provider.Spec) { o.Namespace = "default" }, errs.Unavailable, `cannot create resource "pods"`},
		"namespace": {func(o *Options, _ *provider.Spec) { asAdmin(o); o.Namespace = "absent" }, errs.Unavailable, "create the namespace"},
		"invalid":   {func(_ *Options, s *provider.Spec) { s.Resources.Memory = -1 }, errs.InvalidArgument, "memory"},
		"guest":     {func(o *Options, _ *provider.Spec) { o.Binary = filepath.Join(o.StateDir, "absent") }, errs.Unavailable, "static linux"},
	}
	results := map[string]chan error{}
	for name, f := range failures {
		spec, result := newSpec(), make(chan error, 1)
		p := s.provider(func(o *Options) { f.change(o, &spec) })
		results[name] = result
		go func() { result <- p.Create(t.Context(), spec) }()
	}
	for name, f := range failures {
		err := <-results[name]
		assert.Equal(t, f.class, errs.ClassOf(err), name)
		assert.ErrorContains(t, err, f.says, name) //nolint:testifylint // Every Create must be waited for.
	}
	s.assertNoPods()
	require.ErrorContains(t, s.provider(func(o *Options) { o.Namespace = "default" }).Check(t.Context(), newSpec()), "create pods, get pods")
}

func TestNoRoom(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	p := s.provider()
	s.kubectl("", "patch", "limitrange", "sandbox-mcp", "-p",
		`{"spec": {"limits": [{"type": "Container", "default": {"ephemeral-storage": "1Pi"}, "defaultRequest": {"ephemeral-storage": "1Pi"}}]}}`)
	s.kubectl("", "create", "quota", "room", "--hard=limits.memory=3Gi")
	large := newSpec()
	large.Resources.Memory = 4 << 30
	// A quota counts once its controller has seen it.
	require.Eventually(t, func() bool {
		return errs.ClassOf(p.submit(t.Context(), p.manifestOf(large, []string{"amd64"}), "?dryRun=All")) == errs.LimitExceeded
	}, waitTimeout, pollInterval)
	require.ErrorContains(t, p.Create(t.Context(), large), "exceeded quota: room")

	p.patience = time.Second
	err := p.Create(t.Context(), newSpec())
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, "Insufficient ephemeral-storage")
	s.assertNoPods()
}

// The runtime class keeps the test's pods, and no others, off the nodes until those get a label.
func TestANodeThatComesLateAndIsDrained(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec()
	s.kubectl(fmt.Sprintf("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %[1]s}, handler: runc, scheduling: {nodeSelector: {%[1]s: here}}}",
		s.namespace), "create", "-f", "-")
	t.Cleanup(func() {
		s.kubectl("", "delete", "runtimeclass", s.namespace)
		s.kubectl("", "label", "nodes", "--all", s.namespace+"-")
	})
	p := s.provider(func(o *Options) { o.RuntimeClass = s.namespace })
	var progress testenv.Log
	spec.Progress = func(step string, _, _ int64) { fmt.Fprintln(&progress, step) }
	created := make(chan error, 1)
	go func() { created <- p.Create(t.Context(), spec) }()
	require.Eventually(t, func() bool {
		found, _ := p.get(t.Context(), spec.ID)
		if found == nil {
			return false
		}
		unscheduled, ok := found.falseCondition("PodScheduled")
		return ok && time.Since(unscheduled.Since) > slowAfter
	}, waitTimeout, 5*pollInterval)
	assert.Contains(t, progress.String(), "didn't match Pod's node affinity/selector")
	s.kubectl("", "label", "nodes", "--all", s.namespace+"=here")
	require.NoError(t, <-created)
	assert.Equal(t, "1000\n", providertest.Connect(t, p, spec).Sh("id -u"))

	// A real drain would close the node to the other tests.
	s.kubectl("", "label", "pod", spec.ID, s.namespace+"=here")
	assert.Contains(t, s.kubectl("", "drain", "--selector", s.namespace, "--pod-selector", s.namespace, "--delete-emptydir-data", "--dry-run=server"),
		"evicting pod "+s.namespace+"/"+spec.ID)
}

// The admission policy stands in for OpenShift's constraint restricted-v2.
func TestANamespaceWithARangeOfUserIDs(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec()
	policy := fmt.Sprintf(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  validations:
    - expression: object.spec.securityContext.runAsUser >= 1000680000 && object.spec.securityContext.runAsUser < 1000690000
      message: unable to validate against any security context constraint
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}
`, s.namespace)
	s.kubectl(policy, "create", "-f", "-")
	t.Cleanup(func() { s.kubectl(policy, "delete", "-f", "-") })
	p := s.provider()
	refusedWith := func(words string) func() bool {
		return func() bool { return strings.Contains(fmt.Sprint(p.Check(t.Context(), spec)), words) }
	}
	require.Eventually(t, refusedWith("security context constraint"), waitTimeout, 5*pollInterval)

	s.kubectl("", "annotate", "namespace", s.namespace, annotationUserIDs+"=1000680000/10000")
	assert.Equal(t, "1000680000\nsandbox sandbox\n", providertest.Start(t, p, spec).Sh("touch file ~/file /tmp/file && id -u && stat -c '%U %G' ."))

	// The role of earlier releases cannot read the namespace.
	s.kubectl(strings.Replace(s.kubectl("", "get", "role", "sandbox-mcp", "-o", "json"), `"namespaces"`, `"events"`, 1), "replace", "-f", "-")
	require.Eventually(t, refusedWith("must be able to get the namespace"), waitTimeout, 5*pollInterval)
}

func TestUnfinishedAndForeignPods(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec()
	p := s.provider()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- p.Create(ctx, spec) }()
	require.Eventually(t, func() bool { found, _ := p.get(ctx, spec.ID); return found != nil }, waitTimeout, pollInterval/10)
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	s.assertNoPods()

	ctx, m := t.Context(), p.manifestOf(spec, []string{"none"})
	require.NoError(t, p.submit(ctx, m, ""))
	_, err := p.Connect(ctx, spec)
	require.ErrorIs(t, err, errs.NotFound, "a pod whose maker died does not pass for an empty workspace")
	require.NoError(t, p.Destroy(ctx, spec.ID))

	m.Metadata.Labels = nil
	require.NoError(t, p.submit(ctx, m, ""))
	require.ErrorIs(t, p.Create(ctx, spec), errs.Conflict)
	require.NoError(t, p.Destroy(ctx, spec.ID))
	s.kubectl("", "get", "pod", spec.ID)
}

func TestManifestsAreAccepted(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	manifests := s.kubectl("", "kustomize", inRepository(t, "deploy"))
	assert.Contains(t, manifests, "  name: sandbox-mcp\n  namespace: sandbox-mcp\n---", "the binding names the server's account")
	var namespaced []string
	for manifest := range strings.SplitSeq(manifests, "---\n") {
		if strings.Contains(manifest, "\n  namespace: sandbox-mcp\n") && !strings.Contains(manifest, "kind: RoleBinding") {
			namespaced = append(namespaced, strings.ReplaceAll(manifest, "namespace: sandbox-mcp", "namespace: "+s.namespace))
		}
	}
	s.kubectl("", "label", "namespace", s.namespace, "pod-security.kubernetes.io/warn=restricted")
	assert.Contains(t, s.kubectl(strings.Join(namespaced, "---\n"), "apply", "--dry-run=server", "--validate=strict", "-f", "-"), "deployment.apps/sandbox-mcp")
}

func TestDeployedConfigurationLoads(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", os.Getenv("HOME"))
	places, err := config.Locate(config.Flags{Config: inRepository(t, "deploy/server/config.yaml"), Project: t.TempDir(), StateDir: t.TempDir()})
	require.NoError(t, err)
	loaded, err := config.Load(places)
	require.NoError(t, err)
	assert.Equal(t, config.Kubernetes{Namespace: "sandboxes"}, loaded.Config.Kubernetes)
}

func BenchmarkCommand(b *testing.B) {
	s, spec := newSite(b), newSpec()
	box := providertest.Start(b, s.provider(), spec)
	b.Run("guest", func(b *testing.B) {
		for b.Loop() {
			box.Sh("true")
		}
	})
	b.Run("kubectl-exec", func(b *testing.B) {
		for b.Loop() {
			s.kubectl("", "exec", spec.ID, "-c", mainContainer, "--", "sh", "-c", "true")
		}
	})
}

func BenchmarkNewPod(b *testing.B) {
	p := newSite(b).provider()
	for b.Loop() {
		providertest.Start(b, p, newSpec()).Sh("true")
	}
}
