package team

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/kube/kubetest"
	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/test/e2e"
)

func TestARestoredDatabaseBesideItsOriginalOnKubernetes(t *testing.T) {
	t.Parallel()
	cluster, original, restored := kubetest.New(t), shared(t), shared(t)
	configure := func(d *deployment) {
		d.Env = append(d.Env, "KUBECONFIG="+cluster.Account+":"+cluster.Admin)
		d.configure(e2e.OpenPolicy + fmt.Sprintf(`provider: kubernetes
image: %s
kubernetes: {namespace: %s, allow_open_network: true}
workspace: {source: {empty: true}}
lifecycle: {policy: persistent}
`, kubetest.Image, cluster.Name))
	}
	configure(original)
	token, server := original.token("ann"), original.process()
	ann := server.as(token)
	in := func(c *e2e.Client, sandbox, command string) string {
		return c.Call("exec", e2e.Args{"sandbox": sandbox, "command": command}).Stdout
	}
	ann.Call("sandbox", e2e.Args{"action": "create", "name": "untouched"})
	sum := ann.Sh(large + "; md5sum large")
	restored.database = storetest.Restored(t, original.database)
	configure(restored)
	ann.Sh("echo original > after")
	newer := in(ann, "untouched", large+"; echo > /tmp/outside; md5sum large")

	// A rehearsal works, and changes nothing for the original.
	rehearsal := restored.process().as(token)
	rebuilt := rehearsal.Exec("md5sum large; test ! -e after && echo restored > after")
	require.Equal(t, sum, rebuilt.Stdout)
	require.Contains(t, strings.Join(rebuilt.Notices, "\n"), "left to the original store")
	advice := regexp.MustCompile(`adopt --store (\w+)`).FindStringSubmatch(restored.Run("gc", "--grace", "0s", "--json"))
	require.NotNil(t, advice)
	original.Run("gc", "--grace", "0s")
	require.Equal(t, "original\n", ann.Sh("cat after"))
	require.Equal(t, "restored\n", rehearsal.Sh("cat after"))
	original.Run("verify")
	require.Contains(t, restored.Try("adopt", "--store", advice[1]).Stderr, "was in use")

	// After a disaster, the work that is newer than the backup comes from the pods.
	require.NoError(t, server.cmd.Process.Kill())
	renamed := regexp.MustCompile(`default-\w+`).FindString(restored.Run("adopt", "--store", advice[1], "--force"))
	require.NotContains(t, restored.Run("gc", "--grace", "0s", "--json"), "adopt")
	require.Equal(t, newer, in(rehearsal, "untouched", "test -e /tmp/outside && md5sum large"))
	require.Equal(t, "original\n", in(rehearsal, renamed, "cat after"))
	require.Equal(t, "restored\n", rehearsal.Sh("cat after"))
	rehearsal.Call("snapshot", e2e.Args{"sandbox": "untouched", "label": "recovered"})
	restored.Run("verify")
	for _, name := range []string{"default", "untouched", renamed} {
		restored.Run("rm", "--force", "--user", "ann", "--sandbox", name)
	}
	require.Empty(t, cluster.Kubectl("", "get", "pods", "-o", "name"))
}
