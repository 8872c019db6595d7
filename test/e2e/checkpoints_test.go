package e2e_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestRestoreIsExactAndCanBeUndone(t *testing.T) {
	w := shortRepository(t)
	w.Put("build/dep/index.js", "ignored\n")
	w.Put("naïve name.txt", "text\n")
	project := w.Fingerprint(".")
	c := w.Serve()
	c.Sh("mkdir empty; ln -s a.txt link; ln -s /no/where dangling; echo private > secret; chmod 600 secret")
	before := c.Sh(listing)
	c.Call("snapshot", args{"label": "good"})
	c.Sh("rm -rf .git build empty link a.txt; mkdir a.txt link; chmod 644 secret; echo new > extra")
	after := c.Sh(listing)

	restored := c.Call("restore", args{"checkpoint": "good"})
	assert.Equal(t, "deleted", restored.Changes()["extra"])
	assert.Equal(t, before, c.Sh(listing))
	c.Call("restore", args{"checkpoint": restored.Undo})
	assert.Equal(t, after, c.Sh(listing))
	assert.Equal(t, project, w.Fingerprint("."))
}

func TestEachChangeIsListedAndCanBeUndone(t *testing.T) {
	c := repository(t).Serve()
	result := c.Exec("rm old.txt; echo more >> a.txt; mkdir d; echo new > d/new.txt")
	assert.Equal(t, map[string]string{"old.txt": "deleted", "a.txt": "modified", "d/new.txt": "added"}, result.Changes())
	assert.Contains(t, result.Text, "deleted old.txt")
	assert.Empty(t, c.Exec("cat a.txt").Checkpoint)
	assert.Empty(t, c.Exec("touch a.txt; git status").Changed)

	c.Call("restore", args{"checkpoint": "previous"})
	assert.Equal(t, "old\n", c.Sh("git status --short; cat old.txt"))
	assert.Equal(t, "new\n", c.Call("read", args{"path": "d/new.txt", "checkpoint": result.Checkpoint}).Content)
	assert.Equal(t, "new.txt", c.Call("read", args{"path": "d", "checkpoint": result.Checkpoint}).Entries[0].Name)

	many := c.Exec("mkdir build; touch build/ignored $(seq -f z%g 60)")
	assert.Equal(t, []int{50, 61}, []int{len(many.Changed), many.ChangedCount})
	assert.NotContains(t, many.Changes(), "build/ignored")
	c.Call("restore", args{"checkpoint": "base"})
	assert.Equal(t, "No changes.", c.Call("diff", nil).Text)
}

func TestPreviousSparesAnotherClient(t *testing.T) {
	w := world(t)
	mine, theirs := w.Serve(), w.Serve()
	mine.Sh("touch mine")
	theirs.Sh("touch theirs")
	mine.Try("restore", args{"checkpoint": "previous"}).Refused(t, "conflict", "touch theirs")
	theirs.Process.Signal(os.Kill)
	mine.Call("restore", args{"checkpoint": "previous"})
	assert.Equal(t, "mine\n", mine.Sh("ls"))
}

func TestHistoryOutlivesTheServer(t *testing.T) {
	w := world(t)
	first := w.Serve()
	require.Len(t, first.Call("history", nil).Checkpoints, 1)
	for _, version := range []string{"v1", "v2", "v3"} {
		first.Call("write", args{"path": "a.txt", "content": version})
		if version != "v3" {
			first.Call("snapshot", args{"label": "twice"})
		}
	}
	first.Process.Signal(os.Kill)

	second := w.Serve()
	history := second.Call("history", args{"limit": 2})
	require.Len(t, history.Checkpoints, 2)
	assert.True(t, history.Truncated)
	assert.Equal(t, "write: a.txt", history.Checkpoints[0].Summary)
	assert.Equal(t, []string{history.Checkpoints[0].Parent, "twice", "named"},
		[]string{history.Checkpoints[1].ID, history.Checkpoints[1].Label, history.Checkpoints[1].Reason})
	assert.Equal(t, "v3", second.Sh("cat a.txt"))
	second.Call("restore", args{"checkpoint": "twice"})
	assert.Equal(t, "v2", second.Sh("cat a.txt"))
}

func TestWorkspacePastItsLimitStillRunsCommands(t *testing.T) {
	w := world(t)
	w.Configure("workspace: {max_files: 10}\n")
	c := w.Serve()
	grown := c.Exec("mkdir many; touch $(seq -f many/%g 20); echo ran")
	assert.Equal(t, "ran\n", grown.Stdout)
	assert.Contains(t, grown.Text, "no longer checkpointed")
	c.Try("snapshot", nil).Refused(t, "limit_exceeded", "many")
	c.Try("sandbox", args{"action": "destroy"}).Refused(t, "approval_required")
	assert.NotEmpty(t, c.Exec("rm -r many; touch one").Checkpoint)
}

func readResource(t *testing.T, c *e2e.Client, uri string) mcp.ResourceContents {
	t.Helper()
	read, err := c.MCP.ReadResource(t.Context(), mcp.ReadResourceRequest{Params: mcp.ReadResourceParams{URI: uri}})
	require.NoError(t, err)
	return read.Contents[0]
}

func TestNotesAndArtifactsAreResources(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		c := world(t).ServeTo(e2e.ClientOptions{Revision: revision})
		c.Sh(`mkdir out; echo passed > 'out/a report, 1+1.txt'; printf '\0\1' > /tmp/core`)
		saved := c.Call("snapshot", args{"note": "all green", "artifacts": []string{"out/a report, 1+1.txt", "/tmp/core"}})
		c.Sh("rm -r out")

		listed, err := c.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
		require.NoError(t, err)
		var contents []string
		for _, resource := range listed.Resources[1:] {
			assert.Contains(t, saved.Text, resource.URI)
			switch content := readResource(t, c, resource.URI).(type) {
			case mcp.TextResourceContents:
				contents = append(contents, content.Text)
			case mcp.BlobResourceContents:
				contents = append(contents, content.Blob)
			}
		}
		assert.Equal(t, []string{"all green", "passed\n", "AAE="}, contents)
		assert.Contains(t, c.Call("history", nil).Text, "all green")

		missing := fmt.Sprintf("sandbox://default/checkpoints/%s/artifacts/absent", saved.Checkpoint)
		_, err = c.MCP.ReadResource(t.Context(), mcp.ReadResourceRequest{Params: mcp.ReadResourceParams{URI: missing}})
		require.ErrorContains(t, err, "no such note or artifact")
	})
}

func TestFileEventsCanBeSubscribedTo(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := repository(t)
		c, uri := w.ServeTo(e2e.ClientOptions{Revision: revision}), "sandbox://events"
		var leave func()
		if revision == e2e.Modern {
			var err error
			leave, err = c.MCP.ListenAsync(t.Context(), mcp.SubscriptionFilter{ResourceSubscriptions: []string{uri}}, nil)
			require.NoError(t, err)
			w.Await("the acknowledgement", func() bool { return len(c.Notifications("notifications/subscriptions/acknowledged")) > 0 })
		} else {
			require.NoError(t, c.MCP.Subscribe(t.Context(), mcp.SubscribeRequest{Params: mcp.SubscribeParams{URI: uri}})) //nolint:staticcheck // the older revisions have no other way
			leave = func() {
				require.NoError(t, c.MCP.Unsubscribe(t.Context(), mcp.UnsubscribeRequest{Params: mcp.UnsubscribeParams{URI: uri}})) //nolint:staticcheck // likewise
			}
		}
		shows := func(want string) func() bool {
			return func() bool {
				return strings.Contains(readResource(t, c, "sandbox://default/events").(mcp.TextResourceContents).Text, want)
			}
		}

		c.Sh("git branch side; mkdir build; touch build/ignored; echo 1 > new.txt")
		w.Await("a notification", func() bool { return len(c.Notifications("notifications/resources/updated")) > 0 })
		update, err := json.Marshal(c.Notifications("notifications/resources/updated")[0])
		require.NoError(t, err)
		assert.Contains(t, string(update), uri)
		assert.Equal(t, revision == e2e.Modern, strings.Contains(string(update), "subscriptionId"))
		w.Await("the event", shows(`"type":"create","path":"new.txt"`))
		assert.False(t, shows(".git/")() || shows("ignored")())

		c.Call("sandbox", args{"action": "stop"})
		w.Await("events after a restart", func() bool { return c.Sh("echo 2 >> a.txt") == "" && shows(`"path":"a.txt"`)() })
		leave()
		w.Await("watching ends", shows(`"watching":false`))
	})
}
