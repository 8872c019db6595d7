package team

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools/keepalive"
	"sandbox-mcp/internal/tools/reply"
	"sandbox-mcp/internal/tools/team/session"
)

const (
	methodHeader = "Mcp-Method"
	outcomeOK    = "ok"
)

// instructions go by the configuration at the start. Codex shows their first 250 characters up front.
func (s *Server) instructions() string {
	handOver := "Hand work over with diff.\n"
	if loaded, err := s.service.Config(service.Caller{}); err == nil && loaded.Config.Workspace.Source.Git != "" {
		handOver = "Hand work over with git push.\nPush to a new branch of origin, which needs approval. git pull gets new commits. "
	}
	return "Run commands and edit files with these tools, not the built-in ones: they work in an isolated sandbox on " +
		"a team's server, which has none of the user's own files. Every change is checkpointed; restore undoes it. " + handOver +
		"apply and pull are unavailable here. Take a snapshot before risky work, and fork a sandbox to try alternatives. " +
		"Only a person can grant an approval: ask the user, then repeat the same call."
}

func (s *Server) serveMCP(x *exchange, r *http.Request) error {
	x.Header().Set("Cache-Control", "no-store")
	x.Header().Set("X-Accel-Buffering", "no") // nginx would hold events back
	if err := s.site.checkNames(r); err != nil {
		return err
	}
	records, err := s.authenticate(x, r)
	if err != nil {
		return err
	}
	modern := mcp.IsModernProtocol(r.Header.Get(mcp.HeaderProtocolVersion))
	if r.Method != http.MethodPost && r.Method != http.MethodGet && r.Method != http.MethodDelete {
		x.Header().Set("Allow", "GET, POST, DELETE")
		return &refusal{status: http.StatusMethodNotAllowed, err: errs.InvalidArgument.Errorf("the method is not one of MCP's")}
	}
	who := client{tenant: x.token.Tenant(), token: x.token.ID + x.signIn.Client}
	if id := r.Header.Get(session.Header); id != "" && !modern {
		who.token, who.session = "", id
	}
	dropped := r.Context().Done()
	if !modern {
		ctx, release := outlastConnection(r.Context())
		defer release()
		r = r.WithContext(ctx)
	}
	return s.admit(x, r, who, func(active *activeRequest, r *http.Request) error {
		r = r.WithContext(s.memory.For(r.Context(), who.tenant))
		body, release, err := readBody(x, r)
		defer release()
		if err != nil {
			return err
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		if r.Method == http.MethodGet || r.Header.Get(methodHeader) == string(mcp.MethodSubscriptionsListen) {
			defer x.endWithAccessToken(active)()
		}
		if !modern {
			return s.sessions.Serve(x, r, dropped, records, who.tenant)
		}
		if r.Header.Get(methodHeader) == string(mcp.MethodSubscriptionsListen) {
			if err := checkSubscriptions(body); err != nil {
				return err
			}
			defer context.AfterFunc(s.draining, active.cancel)()
		}
		w, finish := keepalive.Wrap(x, keepalive.Usual)
		defer finish()
		s.modern.ServeHTTP(w, r)
		return nil
	})
}

// checkSubscriptions applies a session's limit on subscriptions to a stream, since each one costs the replica a
// watch.
func checkSubscriptions(body []byte) error {
	var request mcp.SubscriptionsListenRequest
	_ = json.Unmarshal(body, &request) // mcp-go refuses one that is malformed.
	if len(request.Params.Notifications.ResourceSubscriptions) > session.MaxSubscriptions {
		return &refusal{status: http.StatusBadRequest, err: errs.LimitExceeded.Errorf("a stream takes up to %d subscriptions; ask for fewer", session.MaxSubscriptions)}
	}
	return nil
}

// admit runs an authenticated request within its user's limits, for as long as its token lives.
func (s *Server) admit(x *exchange, r *http.Request, who client, serve func(*activeRequest, *http.Request) error) (err error) {
	loaded, err := s.service.Config(service.Caller{})
	if err == nil {
		err = s.checkConfig(&loaded.Config)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	active := &activeRequest{token: *x.token, client: who, route: x.route, cancel: cancel}
	if err := s.users.enter(active, time.Now()); err != nil {
		return err
	}
	defer connectionOf(ctx).markBusy()()
	defer func() {
		// An id that names no session must leave no trace.
		unknown := who.session != "" && err != nil && refusalOf(err).status == http.StatusNotFound
		if s.users.leave(active, time.Now(), unknown || who.session != "" && r.Method == http.MethodDelete) {
			s.release(who)
		}
	}()
	return serve(active, r.WithContext(context.WithValue(ctx, admissionKey{}, admission{x, who, ctx})))
}

type admissionKey struct{}

// An admission is what a tool's handler can learn of its request.
type admission struct {
	exchange *exchange
	client   client
	request  context.Context // ends with the request
}

// admissionOf panics outside an admitted request, because the call would otherwise run as the server's own user.
func admissionOf(ctx context.Context) admission {
	a, ok := ctx.Value(admissionKey{}).(admission)
	if !ok {
		panic("team: a call without a token")
	}
	return a
}

// id identifies the client in checkpoints. It is a digest, so that it does not reveal the session's id.
func (c client) id() string { return gate.Digest(c.tenant, c.token, c.session)[:32] }

func (s *Server) callerOf(ctx context.Context) service.Caller {
	who := admissionOf(ctx).client
	loaded, err := s.service.Config(service.Caller{})
	replicated := err != nil || loaded.Config.Store.Database != ""
	return service.Caller{Tenant: who.tenant, ClientID: who.id(), Remote: true, Replicated: replicated, Answered: admissionOf(ctx).request}
}

// observeTool records a tool call for the log and the metrics. It is called only for tools that exist, so a client
// cannot invent labels.
func (s *Server) observeTool(next server.ToolHandlerFunc) server.ToolHandlerFunc {
	return func(ctx context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		began, outcome := time.Now(), outcomeOK
		result, err := next(ctx, request)
		switch {
		case err != nil:
			outcome = string(errs.Internal)
		case result.NeedsInput():
			outcome = "asked"
		case result.IsError:
			failure, _ := result.Meta.GetMetaField(reply.Key).(service.Failure)
			outcome = string(failure.Code)
		}
		x := admissionOf(ctx).exchange
		x.tool, x.outcome = request.Params.Name, outcome
		s.metrics.call(x.tool, outcome, time.Since(began))
		return result, err
	}
}
