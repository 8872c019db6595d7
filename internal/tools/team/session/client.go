package session

import (
	"context"
	"encoding/json"
	"slices"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/support/text"
)

const (
	queuedNotifications = 16
	maxClientName       = 128
)

// A client is a session as mcp-go sees it. Each request has its own, so that a call's notifications
// and questions travel on that call's stream.
type client struct {
	id            string
	state         *state
	notifications chan mcp.JSONRPCNotification
}

func newClient(id string, current *state) *client {
	return &client{id: id, state: current, notifications: make(chan mcp.JSONRPCNotification, queuedNotifications)}
}

func (c *client) SessionID() string { return c.id }
func (*client) Initialize()         {}
func (*client) Initialized() bool   { return true }

func (c *client) NotificationChannel() chan<- mcp.JSONRPCNotification { return c.notifications }

func (c *client) GetClientInfo() mcp.Implementation { return mcp.Implementation{Name: c.state.Client} }

func (c *client) SetClientInfo(info mcp.Implementation) {
	c.state.Client = text.Head(info.Name, maxClientName)
}

func (c *client) GetClientCapabilities() mcp.ClientCapabilities {
	return mcp.ClientCapabilities{Elicitation: c.state.Elicitation}
}

func (c *client) SetClientCapabilities(capabilities mcp.ClientCapabilities) {
	c.state.Elicitation = capabilities.Elicitation
}

// A localSession is the part of a session on this replica. Its client is the registered one, and so gets
// the notifications that belong to no call.
type localSession struct {
	mcp    *server.MCPServer
	client *client

	syncing    sync.Mutex
	version    int64
	subscribed []string

	mu      sync.Mutex
	changed chan struct{}
}

func newLocalSession(mcpServer *server.MCPServer, id string) *localSession {
	return &localSession{mcp: mcpServer, client: newClient(id, &state{}), changed: make(chan struct{})}
}

// changes returns a channel that is closed when this replica next changes the session's record. Changes by other
// replicas are found by polling.
func (r *localSession) changes() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

func (r *localSession) wake() {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.changed)
	r.changed = make(chan struct{})
}

// syncSubscriptions makes this replica's subscriptions those of the record.
func (r *localSession) syncSubscriptions(ctx context.Context, current *state) {
	r.syncing.Lock()
	defer r.syncing.Unlock()
	if current.Version <= r.version {
		return
	}
	r.replay(ctx, mcp.MethodResourcesUnsubscribe, r.subscribed, current.Subscriptions)
	r.replay(ctx, mcp.MethodResourcesSubscribe, current.Subscriptions, r.subscribed)
	r.version, r.subscribed = current.Version, current.Subscriptions
}

func (r *localSession) replay(ctx context.Context, method mcp.MCPMethod, uris, except []string) {
	for _, uri := range uris {
		if !slices.Contains(except, uri) {
			encoded, _ := json.Marshal(request(newRequestID(), method, mcp.SubscribeParams{URI: uri})) // plain data
			r.mcp.HandleMessage(r.mcp.WithContext(ctx, r.client), encoded)
		}
	}
}
