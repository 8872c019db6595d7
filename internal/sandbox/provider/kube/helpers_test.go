package kube

import (
	"encoding/json"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/sandbox/provider/kube/kubetest"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

const (
	testImage   = kubetest.Image
	waitTimeout = time.Minute
)

// A site is a namespace of the test cluster, whose provider has exactly the server's role.
type site struct {
	tb        testing.TB
	namespace string
	kubectl   func(input string, args ...string) string
	options   Options
}

func inRepository(tb testing.TB, name string) string {
	root, err := testenv.ModuleRoot()
	require.NoError(tb, err)
	return filepath.Join(root, name)
}

func newSite(tb testing.TB) *site {
	n := kubetest.New(tb)
	return &site{tb: tb, namespace: n.Name, kubectl: n.Kubectl, options: Options{
		Kubernetes: config.Kubernetes{Namespace: n.Name, AllowOpenNetwork: true},
		Cluster:    cluster.Options{Files: []string{n.Account, n.Admin}}, StateDir: tb.TempDir(), Binary: testenv.Binary(tb),
	}}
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

func newSpec() provider.Spec {
	return provider.Spec{ID: providertest.NewID(), Image: testImage, Root: "/workspace", Linger: true}
}

func parse[T any](t *testing.T, text string) (value T) {
	require.NoError(t, json.Unmarshal([]byte(text), &value))
	return value
}
