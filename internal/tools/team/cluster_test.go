package team

import (
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/kube/kubetest"
	"sandbox-mcp/test/e2e"
)

// The replicas share only the database, the bucket and the cluster, as they do in deploy/.
func TestATeamOnKubernetes(t *testing.T) {
	t.Parallel()
	cluster, d := kubetest.New(t), shared(t)
	d.Put("index.html", "from git\n")
	d.Commit("the source")
	d.Env = append(d.Env, "KUBECONFIG="+cluster.Account+":"+cluster.Admin)
	d.configure(fmt.Sprintf(`provider: kubernetes
image: %s
kubernetes: {namespace: %s, allow_open_network: true}
workspace: {source: {git: "file://%s"}}
lifecycle: {policy: longrunning}
resources: {disk: 8MiB}
`, kubetest.Image, cluster.Name, d.Project) + asksForTouch)
	start := func() *replica {
		return d.process("--state-dir", filepath.Join(t.TempDir(), "state"), "--project", t.TempDir(), "--preview-url", "http://*.preview.test")
	}
	ann, one, two := d.token("ann"), start(), start()
	here, there := one.as(ann), connect(ann, e2e.ClientOptions{Revision: e2e.Legacy}, two)

	sum := here.Sh(large + "; md5sum index.html large")
	saved := there.Call("snapshot", e2e.Args{"label": "first"}).Checkpoint
	there.Sh("rm large; echo edited > index.html")
	require.Contains(t, here.Call("diff", e2e.Args{}).Patch, "-from git\n+edited")
	here.Call("restore", e2e.Args{"checkpoint": "first"})
	require.Equal(t, sum, there.Sh("md5sum index.html large"))

	touch := e2e.Args{"command": "touch approved"}
	d.Run("approve", here.Try("exec", touch).Refused(t, "approval_required").Approval)
	there.Call("exec", touch)

	bob := two.as(d.token("bob"))
	require.Equal(t, "index.html\n", bob.Sh("ls"))
	bob.Try("restore", e2e.Args{"checkpoint": saved}).Refused(t, "not_found")
	checkDiskLimit(t, bob, "/tmp")
	bob.Call("restore", e2e.Args{"checkpoint": "base"})
	bob.Call("sandbox", e2e.Args{"action": "destroy"})

	// A process and its preview outlive the replica that made them.
	server := here.Call("exec", e2e.Args{"command": "httpd -f -p 8000", "background": true}).Process
	address := here.Call("preview", e2e.Args{"port": 8000}).URL
	require.NoError(t, one.cmd.Process.Kill())
	d.Await("the other serves the preview", func() bool { return two.get(address).body == "from git\n" })
	require.True(t, there.Call("process", e2e.Args{"action": "output", "process": server}).Running)

	// A drain saves what no call has seen, so it outlives the pod.
	key := there.Call("sandbox", e2e.Args{"action": "info"}).Key
	cluster.Kubectl("", "exec", key, "-c", "sandbox", "--", "sh", "-c", "echo > /workspace/unseen")
	require.NoError(t, two.cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(t, two.cmd.Wait())
	cluster.Kubectl("", "delete", "pod", key)
	rebuilt := start().as(ann).Exec("md5sum index.html large; ls")
	require.Equal(t, sum+"approved\nindex.html\nlarge\nunseen\n", rebuilt.Stdout)
	require.Contains(t, strings.Join(rebuilt.Notices, "\n"), "rebuilt from its newest checkpoint")

	d.Run("verify")
	d.Run("rm", "--force", "--user", "ann")
	require.Empty(t, cluster.Kubectl("", "get", "pods", "-o", "name"))
}
