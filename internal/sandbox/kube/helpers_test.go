package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/kube/cluster"
	"sandbox-mcp/internal/sandbox/providertest"
	"sandbox-mcp/internal/testenv"
)

const (
	testImage = "localhost/busybox:test"
	patience  = time.Minute
)

// A site is a namespace of the test cluster, made from the manifests in deploy/sandboxes: it enforces
// the restricted profile, and its provider has exactly the server's role.
type site struct {
	tb        testing.TB
	namespace string
	options   Options
}

func inRepository(tb testing.TB, name string) string {
	root, err := testenv.ModuleRoot()
	require.NoError(tb, err)
	return filepath.Join(root, name)
}

// newSite goes by KUBE_DIR, which only .ci/kube.sh sets, so that no test touches a developer's own cluster.
func newSite(tb testing.TB) *site {
	admin := filepath.Join(testenv.NeedEnv(tb, "KUBE_DIR"), "kubeconfig")
	testenv.NeedProgram(tb, "kubectl")
	s := &site{tb: tb, namespace: "test-" + providertest.NewID()[:10]}
	manifests := strings.NewReplacer(": sandboxes\n", ": "+s.namespace+"\n", "namespace: sandbox-mcp\n", "namespace: "+s.namespace+"\n").
		Replace(s.kubectl("", "kustomize", inRepository(tb, "deploy/sandboxes")))
	s.kubectl(manifests+"---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: sandbox-mcp}}", "create", "-f", "-")
	tb.Cleanup(func() { s.kubectl("", "delete", "namespace", s.namespace, "--wait=false") })
	s.options = Options{
		Kubernetes: config.Kubernetes{Namespace: s.namespace, AllowOpenNetwork: true},
		Cluster:    cluster.Options{Files: []string{admin}}, StateDir: tb.TempDir(), Image: testImage, Binary: testenv.Binary(tb),
	}
	// No pod is admitted before a controller has made the namespace's default account.
	p := s.provider()
	require.Eventually(tb, func() bool { return p.client.Get(tb.Context(), p.collection("serviceaccounts")+"/default", nil) == nil }, patience, pollEvery)

	// The first file to define the user wins.
	account := filepath.Join(tb.TempDir(), "kubeconfig")
	token := strings.TrimSpace(s.kubectl("", "create", "token", "sandbox-mcp"))
	require.NoError(tb, os.WriteFile(account, fmt.Appendf(nil, "users: [{name: admin, user: {token: %q}}]", token), 0o600))
	s.options.Cluster.Files = []string{account, admin}
	return s
}

func (s *site) kubectl(input string, args ...string) string {
	s.tb.Helper()
	flags := []string{"--kubeconfig", filepath.Join(os.Getenv("KUBE_DIR"), "kubeconfig"), "--namespace", s.namespace}
	cmd := exec.CommandContext(context.Background(), "kubectl", append(flags, args...)...)
	var complaint strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &complaint
	out, err := cmd.Output()
	require.NoError(s.tb, err, "kubectl %v: %s", args, &complaint)
	assert.NotContains(s.tb, complaint.String(), "PodSecurity")
	return string(out)
}

func (s *site) provider(changes ...func(*Options)) *Provider {
	options := s.options
	for _, change := range changes {
		change(&options)
	}
	p, err := New(options)
	require.NoError(s.tb, err)
	s.tb.Cleanup(func() { assert.NoError(s.tb, p.Close()) })
	return p
}

func asAdmin(o *Options)       { o.Cluster.Files = o.Cluster.Files[1:] }
func closedNetwork(o *Options) { o.AllowOpenNetwork = false }

func (s *site) assertNoPods() {
	s.tb.Helper()
	p := s.provider(asAdmin)
	var pods page[pod]
	require.NoError(s.tb, p.client.Get(s.tb.Context(), p.collection("pods"), &pods))
	assert.Empty(s.tb, pods.Items)
}

func newSpec() sandbox.Spec {
	return sandbox.Spec{ID: providertest.NewID(), Image: testImage, Root: "/workspace", Linger: true}
}

func parse[T any](t *testing.T, text string) (value T) {
	require.NoError(t, json.Unmarshal([]byte(text), &value))
	return value
}
