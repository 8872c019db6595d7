package tools

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

const (
	scheme = "sandbox://"
	// eventsURI stands for the caller's default sandbox.
	eventsURI = scheme + "events"

	jsonType = "application/json"
	textType = "text/plain"
)

func noteURI(sandbox, checkpoint string) string {
	return scheme + sandbox + "/checkpoints/" + checkpoint + "/note"
}

func artifactURI(sandbox, checkpoint, name string) string {
	escaped := strings.ReplaceAll(url.QueryEscape(name), "+", "%20")
	return scheme + sandbox + "/checkpoints/" + checkpoint + "/artifacts/" + escaped
}

// eventsTarget returns the sandbox whose file events a URI names.
func eventsTarget(uri string) (service.Target, bool) {
	if uri == eventsURI {
		return service.Target{}, true
	}
	rest, ours := strings.CutPrefix(uri, scheme)
	name, events := strings.CutSuffix(rest, "/events")
	return service.Target{Sandbox: name}, ours && events && name != "" && !strings.Contains(name, "/")
}

func (s *Server) addResources() {
	const eventsDoc = "The latest files that were created, changed or deleted. Events are collected while it is subscribed to."
	s.mcp.AddResource(mcp.NewResource(eventsURI, "file events", mcp.WithResourceDescription(eventsDoc), mcp.WithMIMEType(jsonType)), s.readEvents)
	template := func(uri, name, doc string, read server.ResourceTemplateHandlerFunc) {
		s.mcp.AddResourceTemplate(mcp.NewResourceTemplate(scheme+uri, name, mcp.WithTemplateDescription(doc)), read)
	}
	template("{sandbox}/events", "file events of a sandbox", eventsDoc, s.readEvents)
	template("{sandbox}/checkpoints/{checkpoint}/note", "snapshot note", "The note of a snapshot.", s.readAttachment)
	template("{sandbox}/checkpoints/{checkpoint}/artifacts/{name}", "snapshot artifact", "A file attached to a snapshot.", s.readAttachment)
}

func (s *Server) resourceHooks() *server.Hooks {
	hooks := &server.Hooks{}
	hooks.AddAfterListResources(s.listAttachments)
	hooks.AddAfterSubscribe(s.subscribe)
	hooks.AddBeforeSubscriptionsListen(s.listen)
	hooks.AddAfterUnsubscribe(func(ctx context.Context, _ any, request *mcp.UnsubscribeRequest, _ *mcp.EmptyResult) {
		s.feeds.unsubscribe(sessionID(ctx), request.Params.URI)
	})
	hooks.AddOnUnregisterSession(func(_ context.Context, session server.ClientSession) {
		s.feeds.unsubscribe(session.SessionID(), "")
	})
	return hooks
}

func sessionID(ctx context.Context) string {
	if session := server.ClientSessionFromContext(ctx); session != nil {
		return session.SessionID()
	}
	return ""
}

// listAttachments cannot fail: clients list resources as they connect, whatever state the project is in.
func (s *Server) listAttachments(ctx context.Context, _ any, _ *mcp.ListResourcesRequest, result *mcp.ListResourcesResult) {
	// Listing must not reserve a sandbox, or an idle client would keep it from one that has work to do.
	var history service.HistoryResult
	caller := s.caller(ctx)
	name, err := s.service.PeekSandbox(ctx, caller)
	if err == nil {
		caller.Sandbox, caller.Holds = name, false
		history, err = s.service.Snapshots(ctx, caller)
	}
	if err != nil {
		s.options.Log.Debug("snapshots are not listed as resources", "error", err)
	}
	for _, c := range history.Checkpoints {
		of := " of snapshot " + c.ID + labelled(c.Label)
		if c.Note != "" {
			result.Resources = append(result.Resources, mcp.NewResource(noteURI(history.Sandbox, c.ID), "note"+of, mcp.WithMIMEType(textType)))
		}
		for _, a := range c.Artifacts {
			result.Resources = append(result.Resources, mcp.NewResource(artifactURI(history.Sandbox, c.ID, a.Name), a.Name+of, mcp.WithMIMEType(a.MediaType)))
		}
	}
}

func (s *Server) readAttachment(ctx context.Context, request mcp.ReadResourceRequest) ([]mcp.ResourceContents, error) {
	variable := func(name string) string {
		values, _ := request.Params.Arguments[name].([]string)
		return strings.Join(values, ",")
	}
	attachment, err := s.service.Attachment(ctx, s.caller(ctx), service.AttachmentRequest{
		Target: service.Target{Sandbox: variable("sandbox")}, Checkpoint: variable("checkpoint"), Artifact: variable("name"),
	})
	switch uri, content, mediaType := request.Params.URI, attachment.Content, attachment.MediaType; {
	case errors.Is(err, errs.NotFound):
		return nil, fmt.Errorf("%w: %w", server.ErrResourceNotFound, err)
	case err != nil:
		return nil, err
	case utf8.ValidString(content) && !strings.ContainsRune(content, 0):
		return []mcp.ResourceContents{mcp.TextResourceContents{URI: uri, MIMEType: mediaType, Text: content}}, nil
	default:
		blob := base64.StdEncoding.EncodeToString([]byte(content))
		return []mcp.ResourceContents{mcp.BlobResourceContents{URI: uri, MIMEType: mediaType, Blob: blob}}, nil
	}
}

func (s *Server) readEvents(ctx context.Context, request mcp.ReadResourceRequest) ([]mcp.ResourceContents, error) {
	target, _ := eventsTarget(request.Params.URI)
	encoded, err := json.Marshal(s.feeds.recent(ctx, s.caller(ctx), target))
	if err != nil {
		return nil, err
	}
	return []mcp.ResourceContents{mcp.TextResourceContents{URI: request.Params.URI, MIMEType: jsonType, Text: string(encoded)}}, nil
}

// subscribe serves the older revisions, on which a subscription belongs to the session.
func (s *Server) subscribe(ctx context.Context, _ any, request *mcp.SubscribeRequest, _ *mcp.EmptyResult) {
	uri, session := request.Params.URI, sessionID(ctx)
	if target, ok := eventsTarget(uri); ok && session != "" {
		s.feeds.unsubscribe(session, uri)
		s.feeds.subscribe(ctx, s.caller(ctx), target, &subscriber{session: session, uri: uri, notify: func() error {
			return s.mcp.SendNotificationToSpecificClient(session, mcp.MethodNotificationResourceUpdated, map[string]any{"uri": uri})
		}})
	}
}

// listen serves revision 2026-07-28, on which a subscription lasts as long as its request.
func (s *Server) listen(ctx context.Context, id any, request *mcp.SubscriptionsListenRequest) {
	for _, uri := range request.Params.Notifications.ResourceSubscriptions {
		if target, ok := eventsTarget(uri); ok {
			notify := func() error { return notifyListener(server.ClientSessionFromContext(ctx), id, uri) }
			context.AfterFunc(ctx, s.feeds.subscribe(ctx, s.caller(ctx), target, &subscriber{uri: uri, notify: notify}))
		}
	}
}

// notifyListener goes to the session itself, since mcp-go's senders drop the _meta that names the subscription.
func notifyListener(session server.ClientSession, subscription any, uri string) error {
	if session == nil {
		return server.ErrNoActiveSession
	}
	notification := mcp.JSONRPCNotification{JSONRPC: mcp.JSONRPC_VERSION}
	notification.Method = mcp.MethodNotificationResourceUpdated
	notification.Params = mcp.NotificationParams{
		Meta: map[string]any{mcp.MetaKeySubscriptionID: subscription}, AdditionalFields: map[string]any{"uri": uri},
	}
	select {
	case session.NotificationChannel() <- notification:
		return nil
	default:
		return server.ErrNotificationChannelBlocked
	}
}
