package team

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const asksForTouch = "policy: {default: allow, commands: {ask: ['touch *']}}\n"

// To Bob, each thing of Ann's must look exactly like one that never existed.
func TestTenantsSeeNothingOfEachOther(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		d.Put("common.txt", "for all")
		d.Commit("for all")
		r := d.replica(Options{})
		ann, bob := r.as(d.token("sam", "--org", "acme")), r.as(d.token("acme/sam"))
		ann.Call("write", e2e.Args{"path": "private.txt", "content": "mine"})
		checkpoint := ann.Call("snapshot", e2e.Args{"label": "secret", "note": "a note", "artifacts": []string{"private.txt"}}).Checkpoint
		sleep := e2e.UniqueSleep()
		process := ann.Call("exec", e2e.Args{"command": sleep, "background": true}).Process
		key := ann.Call("sandbox", e2e.Args{"action": "create", "name": "hers"}).Key
		require.Equal(t, "common.txt\n", bob.Sh("ls"))

		for _, c := range []struct {
			tool, name, value string
			more              e2e.Args
		}{
			{"read", "path", "private.txt", e2e.Args{}},
			{"read", "checkpoint", checkpoint, e2e.Args{"path": "private.txt"}},
			{"restore", "checkpoint", checkpoint, e2e.Args{}},
			{"restore", "checkpoint", "secret", e2e.Args{}},
			{"diff", "from", checkpoint, e2e.Args{}},
			{"sandbox", "checkpoint", checkpoint, e2e.Args{"action": "fork", "name": "copy"}},
			{"process", "process", process, e2e.Args{"action": "kill"}},
			{"exec", "sandbox", "hers", e2e.Args{"command": "true"}},
			{"exec", "sandbox", key, e2e.Args{"command": "true"}},
			{"history", "sandbox", "hers", e2e.Args{}},
			{"preview", "sandbox", "hers", e2e.Args{"port": 80}},
			{"sandbox", "sandbox", "hers", e2e.Args{"action": "info"}},
			{"sandbox", "sandbox", "hers", e2e.Args{"action": "destroy"}},
		} {
			madeUp := c.value[:len(c.value)-1] + "0"
			if madeUp == c.value {
				madeUp = c.value[:len(c.value)-1] + "1"
			}
			c.more[c.name] = c.value
			hers := bob.Try(c.tool, c.more).Refused(t, "not_found")
			c.more[c.name] = madeUp
			assert.Equal(t, strings.ReplaceAll(bob.Try(c.tool, c.more).Text, madeUp, c.value), hers.Text)
		}
		require.Len(t, bob.Call("sandbox", e2e.Args{"action": "list"}).Sandboxes, 1)
		require.NotContains(t, bob.Call("process", e2e.Args{"action": "list"}).Text, sleep)
		require.NotContains(t, bob.Call("history", e2e.Args{}).Text, "secret")
		require.NotContains(t, bob.Exec("cat /proc/[0-9]*/cmdline").Stdout, strings.Fields(sleep)[1])
		require.Empty(t, bob.Exec("ls -A "+d.State).Stdout)
		require.NotEqual(t, key, bob.Call("sandbox", e2e.Args{"action": "create", "name": "hers"}).Key)

		hers, err := ann.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
		require.NoError(t, err)
		his, err := bob.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
		require.NoError(t, err)
		require.Len(t, hers.Resources, len(his.Resources)+2)
		for _, resource := range hers.Resources[len(his.Resources):] {
			read := mcp.ReadResourceRequest{Params: mcp.ReadResourceParams{URI: resource.URI}}
			_, err = ann.MCP.ReadResource(t.Context(), read)
			require.NoError(t, err)
			_, err = bob.MCP.ReadResource(t.Context(), read)
			require.Error(t, err)
		}

		ann.Try("apply", e2e.Args{}).Refused(t, "unavailable", "diff")
		ann.Try("pull", e2e.Args{}).Refused(t, "unavailable")
		require.Contains(t, ann.Call("diff", e2e.Args{}).Patch, "+mine")
		require.NoFileExists(t, d.Path("private.txt"))
		require.True(t, e2e.Running(sleep))
	})
}

func TestPoolsCountEachUserAndTellNothingOfOthers(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	d := embedded(t)
	d.configure("pools: [{name: small, max_total: 2, max_per_user: 1}]")
	one, two := d.replica(Options{}), d.replica(Options{})
	ann := d.token("ann")
	one.as(ann).Sh("true")
	two.as(ann).Try("sandbox", e2e.Args{"action": "create", "name": "second"}).Refused(t, "limit_exceeded", "max_per_user")
	two.as(d.token("bob")).Sh("true")
	full := one.as(d.token("eve")).Try("exec", e2e.Args{"command": "true"}).Refused(t, "limit_exceeded", "max_total")
	require.NotRegexp(t, `\b(ann|bob)\b`, full.Text)
	require.NotZero(t, d.Try("pool", "--user", "ann").Code)
}

func TestTheOperatorReachesATenant(t *testing.T) {
	testenv.Slow(t)
	onEachStore(t, func(t *testing.T, d *deployment) {
		d.configure(asksForTouch)
		r := d.replica(Options{})
		ann, bob := r.as(d.token("ann", "--org", "acme")), r.as(d.token("ann"))
		asAnn := func(words ...string) string { return d.Run(append(words, "--user", "ann", "--org", "acme")...) }
		touch := e2e.Args{"command": "touch made"}
		waiting := ann.Try("exec", touch).Refused(t, "approval_required", "operator")
		require.Contains(t, asAnn("approvals"), waiting.Approval)
		require.NotContains(t, d.Run("approvals", "--user", "ann"), waiting.Approval)
		require.NotZero(t, d.Try("approve", waiting.Approval, "--user", "ann").Code)
		require.NotZero(t, d.Try("approve", waiting.Approval, "--always").Code, "a rule would hold for everyone")

		d.Run(strings.Fields(regexp.MustCompile("`sandbox-mcp (.*)`").FindStringSubmatch(waiting.Text)[1])...)
		his := bob.Try("exec", touch).Refused(t, "approval_required")
		ann.Call("exec", touch)
		d.Run("deny", his.Approval)
		bob.Try("exec", touch).Refused(t, "denied")

		require.Contains(t, asAnn("audit", "--json"), waiting.Approval)
		require.NotContains(t, d.Run("audit", "--json", "--user", "ann")+d.Run("audit", "--json"), waiting.Approval)
		require.Contains(t, asAnn("diff"), "made")
		var listed e2e.Result
		require.NoError(t, json.Unmarshal([]byte(asAnn("ls", "--json")), &listed))
		require.Len(t, listed.Sandboxes, 1)
		require.NotContains(t, d.Run("ls", "--json"), listed.Sandboxes[0].Key)
		asAnn("rm", "--force")
		require.Empty(t, ann.Call("sandbox", e2e.Args{"action": "list"}).Sandboxes)
	})
}

func TestATenantLearnsNothingOfTheServersMachineFromAFailure(t *testing.T) {
	t.Setenv("OPERATORS_TOKEN", "value")
	service := httptest.NewServer(http.NotFoundHandler())
	defer service.Close()
	d := embedded(t)
	result := d.replica(Options{}).as(d.token("ann")).Exec("echo $OPERATORS_TOKEN; curl -fsS " + service.URL)
	require.Contains(t, result.Stderr, "connect")
	assert.Empty(t, result.Approvals)
	assert.NotContains(t, result.Text, "OPERATORS_TOKEN")
	assert.NotContains(t, result.Text, "service")
}
