// Package kubetest gives a test its own namespace in the cluster that .ci/kube.sh starts.
package kubetest

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// Image is on every node.
const Image = "localhost/busybox:test"

// A Namespace is made from the manifests in deploy/sandboxes, so it enforces the restricted profile.
type Namespace struct {
	Name string
	// Admin is a kubeconfig. With Account before it, its user has exactly the server's role.
	Admin, Account string

	tb testing.TB
}

// New returns a namespace that goes with the test. It goes by KUBE_DIR, which only .ci/kube.sh sets, so
// that no test touches a developer's own cluster.
func New(tb testing.TB) *Namespace {
	n := &Namespace{
		Name:  "test-" + strings.ToLower(rand.Text()[:10]),
		Admin: filepath.Join(testenv.NeedEnv(tb, "KUBE_DIR"), "kubeconfig"), Account: filepath.Join(tb.TempDir(), "kubeconfig"), tb: tb,
	}
	testenv.NeedProgram(tb, "kubectl")
	root, err := testenv.ModuleRoot()
	require.NoError(tb, err)
	manifests := strings.NewReplacer(": sandboxes\n", ": "+n.Name+"\n", "namespace: sandbox-mcp\n", "namespace: "+n.Name+"\n").
		Replace(n.Kubectl("", "kustomize", filepath.Join(root, "deploy/sandboxes")))
	n.Kubectl(manifests+"---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: sandbox-mcp}}", "create", "-f", "-")
	tb.Cleanup(func() { n.Kubectl("", "delete", "namespace", n.Name, "--wait=false") })
	// No pod is admitted before a controller has made the namespace's default account.
	require.Eventually(tb, func() bool { return n.command("get", "serviceaccount", "default").Run() == nil }, time.Minute, 100*time.Millisecond)

	token := strings.TrimSpace(n.Kubectl("", "create", "token", "sandbox-mcp"))
	require.NoError(tb, os.WriteFile(n.Account, fmt.Appendf(nil, "users: [{name: admin, user: {token: %q}}]", token), 0o600))
	return n
}

func (n *Namespace) command(args ...string) *exec.Cmd {
	return exec.CommandContext(context.Background(), "kubectl", append([]string{"--kubeconfig", n.Admin, "--namespace", n.Name}, args...)...)
}

// Kubectl runs as the administrator, and must succeed.
func (n *Namespace) Kubectl(input string, args ...string) string {
	n.tb.Helper()
	cmd := n.command(args...)
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	require.NoError(n.tb, err, "kubectl %v: %s", args, &stderr)
	assert.NotContains(n.tb, stderr.String(), "PodSecurity")
	return string(out)
}
