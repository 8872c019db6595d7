package tools

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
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

const (
	// maxEvents is how many of the latest events the resource holds.
	maxEvents = 200
	// notifyDelay gathers a burst of events into one notification.
	notifyDelay = 100 * time.Millisecond
)

// feeds keeps one watch on each sandbox whose file events have subscribers.
type feeds struct {
	service *service.Service
	log     *slog.Logger
	workers sync.WaitGroup

	mu     sync.Mutex
	open   map[feedKey]*feed
	closed bool
}

type feedKey struct{ tenant, workDir, sandbox string }

type feed struct {
	stop    context.CancelFunc
	begun   chan struct{} // closed when watching has begun or failed
	changed chan struct{}

	// These are guarded by feeds.mu.
	subscribers map[*subscriber]bool
	state       feedState
}

// A feedState is the content of the resource.
type feedState struct {
	Watching bool            `json:"watching"`
	Error    string          `json:"error,omitempty"`
	Total    int             `json:"total"` // since watching began, so a reader can tell which are new
	Events   []service.Event `json:"events"`
}

type subscriber struct {
	session string // empty if it ends with its request
	uri     string
	notify  func() error
}

func newFeeds(svc *service.Service, log *slog.Logger) *feeds {
	return &feeds{service: svc, log: log, open: map[feedKey]*feed{}}
}

// keyOf returns the key of the target's feed. If the caller has no default sandbox yet, it is assigned one.
func (f *feeds) keyOf(ctx context.Context, caller service.Caller, target service.Target) feedKey {
	name := cmp.Or(target.Sandbox, caller.Sandbox)
	if name == "" {
		name, _ = f.service.TakeSandbox(ctx, caller) // The watch meets the same failure, and reports it.
	}
	return feedKey{caller.Tenant, caller.WorkDir, name}
}

// subscribe returns once watching has begun, so that no later change is missed.
func (f *feeds) subscribe(ctx context.Context, caller service.Caller, target service.Target, sub *subscriber) (leave func()) {
	leave = func() { f.drop(func(other *subscriber) bool { return other == sub }) }
	key := f.keyOf(ctx, caller, target)
	f.mu.Lock()
	if f.closed {
		f.mu.Unlock()
		return leave
	}
	current := f.open[key]
	if current == nil || current.state.Error != "" {
		current = f.start(caller, target, current)
		f.open[key] = current
	}
	current.subscribers[sub] = true
	f.mu.Unlock()
	select {
	case <-current.begun:
	case <-ctx.Done():
	}
	return leave
}

// start begins a new feed. It takes over the subscribers of the failed one, which may be nil.
func (f *feeds) start(caller service.Caller, target service.Target, failed *feed) *feed {
	ctx, stop := context.WithCancel(context.Background())
	current := &feed{stop: stop, begun: make(chan struct{}), changed: make(chan struct{}, 1), subscribers: map[*subscriber]bool{}}
	if failed != nil {
		failed.stop()
		maps.Copy(current.subscribers, failed.subscribers)
	}
	f.workers.Go(func() { f.watch(ctx, caller, target, current) })
	f.workers.Go(func() { f.notifySubscribers(ctx, current) })
	return current
}

func (f *feeds) watch(ctx context.Context, caller service.Caller, target service.Target, current *feed) {
	begin := sync.OnceFunc(func() { close(current.begun) })
	defer begin()
	err := f.service.Watch(ctx, caller, target, func(events []service.Event) error {
		f.mu.Lock()
		state := &current.state
		state.Watching, state.Total = true, state.Total+len(events)
		state.Events = append(state.Events, events...)
		state.Events = state.Events[max(0, len(state.Events)-maxEvents):]
		f.mu.Unlock()
		begin()
		if len(events) > 0 {
			current.wake()
		}
		return nil
	})
	if err != nil {
		f.mu.Lock()
		current.state.Watching, current.state.Error = false, err.Error()
		f.mu.Unlock()
		current.wake()
	}
}

func (current *feed) wake() {
	select {
	case current.changed <- struct{}{}:
	default:
	}
}

func (f *feeds) notifySubscribers(ctx context.Context, current *feed) {
	for {
		select {
		case <-current.changed:
		case <-ctx.Done():
			return
		}
		if poll.Sleep(ctx, notifyDelay) != nil {
			return
		}
		f.mu.Lock()
		subscribers := slices.Collect(maps.Keys(current.subscribers))
		f.mu.Unlock()
		for _, sub := range subscribers {
			if err := sub.notify(); errors.Is(err, server.ErrSessionNotFound) {
				f.unsubscribe(sub.session, "")
			} else if err != nil {
				f.log.Debug("a subscriber missed a notification", "uri", sub.uri, "error", err)
			}
		}
	}
}

func (f *feeds) recent(ctx context.Context, caller service.Caller, target service.Target) feedState {
	key := f.keyOf(ctx, caller, target)
	f.mu.Lock()
	defer f.mu.Unlock()
	var state feedState
	if current := f.open[key]; current != nil {
		state = current.state
	}
	state.Events = append([]service.Event{}, state.Events...)
	return state
}

// unsubscribe ends a session's subscription, or with no uri all of them.
func (f *feeds) unsubscribe(session, uri string) {
	f.drop(func(sub *subscriber) bool {
		return session != "" && sub.session == session && (uri == "" || sub.uri == uri)
	})
}

func (f *feeds) drop(matches func(*subscriber) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for key, current := range f.open {
		maps.DeleteFunc(current.subscribers, func(sub *subscriber, _ bool) bool { return matches(sub) })
		if len(current.subscribers) == 0 {
			current.stop()
			delete(f.open, key)
		}
	}
}

func (f *feeds) close() {
	f.mu.Lock()
	f.closed = true
	f.mu.Unlock()
	f.drop(func(*subscriber) bool { return true })
	f.workers.Wait()
}
