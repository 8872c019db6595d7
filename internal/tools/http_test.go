package tools_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/tools"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

type tenantKey struct{}

// serveHTTP serves in this process, as a door for many clients would, and returns how to connect as a tenant.
func serveHTTP(t *testing.T) (*e2e.World, func(tenant string, options e2e.ClientOptions) *e2e.Client) {
	t.Helper()
	w := e2e.New(t)
	t.Setenv("XDG_CONFIG_HOME", w.Home)
	svc := service.New(service.Options{Flags: config.Flags{Project: w.Project, StateDir: w.State}, Binary: testenv.Binary(t)})
	door := tools.NewServer(svc, tools.Options{Caller: func(ctx context.Context) service.Caller {
		tenant, _ := ctx.Value(tenantKey{}).(string)
		return service.Caller{Tenant: tenant, Remote: true}
	}})
	listener := httptest.NewServer(server.NewStreamableHTTPServer(door.MCP(), server.WithHTTPContextFunc(func(ctx context.Context, r *http.Request) context.Context {
		return context.WithValue(ctx, tenantKey{}, r.Header.Get("Tenant"))
	})))
	var tenants []string
	t.Cleanup(func() {
		listener.Close()
		door.Close()
		for _, tenant := range tenants {
			_, _ = svc.Destroy(context.Background(), service.Caller{Tenant: tenant, User: true}, service.DestroyRequest{Force: true})
		}
		require.NoError(t, svc.Close(context.Background(), sandbox.Ending{}))
	})
	return w, func(tenant string, options e2e.ClientOptions) *e2e.Client {
		tenants = append(tenants, tenant)
		settings := []transport.StreamableHTTPCOption{transport.WithHTTPHeaders(map[string]string{"Tenant": tenant})}
		if options.Revision == e2e.Legacy {
			settings = append(settings, transport.WithContinuousListening()) //nolint:staticcheck // the older revisions have no other stream
		}
		over, err := transport.NewStreamableHTTP(listener.URL, settings...)
		require.NoError(t, err)
		return e2e.Connect(t, over, options)
	}
}

func TestTheCallerComesFromTheRequest(t *testing.T) {
	w, connect := serveHTTP(t)
	ann, bob := connect("ann", e2e.ClientOptions{Roots: []string{os.TempDir()}}), connect("bob", e2e.ClientOptions{Revision: e2e.Legacy})
	checkpoint := ann.Call("write", e2e.Args{"path": "private.txt", "content": "mine\n"}).Checkpoint
	ann.Call("edit", e2e.Args{"path": "private.txt", "old_text": "mine", "new_text": "hers"})
	assert.Contains(t, ann.Call("diff", nil).Text, "+hers")
	assert.Contains(t, ann.Call("search", e2e.Args{"pattern": "hers"}).Text, "private.txt:1:hers")
	assert.Equal(t, w.Project+"\n", ann.Sh("pwd"))
	ann.Call("snapshot", e2e.Args{"note": "hers alone"})
	ann.Try("apply", nil).Refused(t, "unavailable")
	ann.Try("preview", e2e.Args{"port": 80}).Refused(t, "unavailable")

	bob.Try("read", e2e.Args{"path": "private.txt"}).Refused(t, "not_found")
	bob.Try("restore", e2e.Args{"checkpoint": checkpoint}).Refused(t, "not_found")
	assert.NotContains(t, bob.Call("history", nil).Text, checkpoint)
	assert.Len(t, bob.Call("sandbox", e2e.Args{"action": "list"}).Sandboxes, 1)

	hers, err := ann.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
	require.NoError(t, err)
	require.Len(t, hers.Resources, 2)
	note := mcp.ReadResourceRequest{Params: mcp.ReadResourceParams{URI: hers.Resources[1].URI}}
	_, err = ann.MCP.ReadResource(t.Context(), note)
	require.NoError(t, err)
	_, err = bob.MCP.ReadResource(t.Context(), note)
	require.Error(t, err)
}

func TestApprovalsAndEventsOverHTTP(t *testing.T) {
	w, connect := serveHTTP(t)
	w.Put("sandbox-mcp.yaml", "policy: {default: allow, commands: {ask: ['ln *']}}\n")
	const uri, updated = "sandbox://events", "notifications/resources/updated"
	yes := e2e.Answer("accept", e2e.Args{"approve": true})
	modern, legacy := connect("ann", e2e.ClientOptions{Elicit: yes}), connect("bob", e2e.ClientOptions{Elicit: yes, Revision: e2e.Legacy})

	stop, err := modern.MCP.ListenAsync(t.Context(), mcp.SubscriptionFilter{ResourceSubscriptions: []string{uri}}, nil)
	require.NoError(t, err)
	defer stop()
	w.Await("the acknowledgement", func() bool { return len(modern.Notifications("notifications/subscriptions/acknowledged")) > 0 })
	require.NoError(t, legacy.MCP.Subscribe(t.Context(), mcp.SubscribeRequest{Params: mcp.SubscribeParams{URI: uri}})) //nolint:staticcheck // The older revisions have no other way.

	for name, c := range map[string]*e2e.Client{"hers": modern, "his": legacy} {
		assert.Empty(t, c.Notifications(updated))
		c.Sh("ln -s target " + name) // one step, where touch takes two, which can be two events
		w.Await("a notification", func() bool { return len(c.Notifications(updated)) > 0 })
		read, err := c.MCP.ReadResource(t.Context(), mcp.ReadResourceRequest{Params: mcp.ReadResourceParams{URI: uri}})
		require.NoError(t, err)
		assert.Contains(t, read.Contents[0].(mcp.TextResourceContents).Text, `"total":1,"events":[{"type":"create","path":"`+name+`"`)
	}
}
