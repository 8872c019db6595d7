package review

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// maxRequest leaves room for a choice of a hundred thousand files.
const maxRequest = 16 << 20

// An api holds the operations that the page can call. Each is a POST of a request, and returns JSON.
type api struct {
	reader  *service.Service // never connects to a sandbox
	options Options
	project string
	list    listCache
	viewed  viewedMarks
	away    *time.Timer // fires when no tab has asked for the approvals for a while

	chooseFirst sync.Once
	opensOn     string

	acting   sync.RWMutex // each action holds it for reading
	finished bool
}

func (a *api) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", serveDocument)
	mux.Handle("POST /api/sandboxes", answer(a.sandboxes))
	mux.Handle("POST /api/approvals", answer(a.approvals))
	mux.Handle("POST /api/viewed", answer(a.viewed.list))
	mux.Handle("POST /api/mark", answer(a.viewed.mark))
	mux.Handle("POST /api/timeline", look(a, a.reader.Timeline))
	mux.Handle("POST /api/output", look(a, a.reader.Output))
	mux.Handle("POST /api/review", look(a, a.reader.Review))
	mux.Handle("POST /api/file", look(a, a.reader.ReviewFile))
	mux.Handle("POST /api/page", look(a, a.reader.ReviewPage))
	mux.Handle("POST /api/approve", act(a, approve))
	mux.Handle("POST /api/deny", act(a, deny))
	mux.Handle("POST /api/capture", act(a, method((*service.Service).Capture)))
	mux.Handle("POST /api/restore", act(a, method((*service.Service).Restore)))
	mux.Handle("POST /api/apply", act(a, apply))
	mux.Handle("POST /api/undo-apply", act(a, undoApply))
	mux.Handle("POST /api/discard", act(a, method((*service.Service).Discard)))
	mux.Handle("POST /api/pull", act(a, pull))
	mux.Handle("POST /api/undo-step", act(a, method((*service.Service).UndoStep)))
	return mux
}

// An action changes something through a service.
type action[Q, R any] func(context.Context, *service.Service, service.Caller, Q) (R, error)

// method returns the action that only calls a method of the service.
func method[Q, R any](call func(*service.Service, context.Context, service.Caller, Q) (R, error)) action[Q, R] {
	return func(ctx context.Context, svc *service.Service, caller service.Caller, request Q) (R, error) {
		return call(svc, ctx, caller, request)
	}
}

// answer decodes a request, and encodes its result or its [service.Failure].
func answer[Q, R any](handle func(context.Context, Q) (R, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var (
			request Q
			body    any
		)
		decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequest))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(&request)
		if err != nil {
			err = errs.InvalidArgument.Errorf("read the request: %w", err)
		} else {
			body, err = handle(r.Context(), request)
		}
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			body = service.FailureOf(err)
			w.WriteHeader(statusOf(errs.ClassOf(err)))
		}
		_ = json.NewEncoder(w).Encode(body) // This fails only if the browser has gone.
	}
}

func statusOf(class errs.Class) int {
	switch class {
	case errs.InvalidArgument, errs.LimitExceeded:
		return http.StatusBadRequest
	case errs.NotFound:
		return http.StatusNotFound
	case errs.Denied, errs.ApprovalRequired:
		return http.StatusForbidden
	case errs.Conflict:
		return http.StatusConflict
	case errs.Unavailable:
		return http.StatusServiceUnavailable
	default:
		return http.StatusInternalServerError
	}
}

// look serves an operation that only reads the store and the project.
func look[Q, R any](a *api, query func(context.Context, service.Caller, Q) (R, error)) http.HandlerFunc {
	return answer(func(ctx context.Context, request Q) (R, error) { return query(ctx, a.caller(), request) })
}

// act serves an action with a service of its own, as a CLI command does, so that no connection to a sandbox outlasts
// it. The action goes on if the tab is closed.
func act[Q, R any](a *api, run action[Q, R]) http.HandlerFunc {
	return answer(func(ctx context.Context, request Q) (result R, err error) {
		a.acting.RLock()
		defer a.acting.RUnlock()
		if a.finished {
			return result, errs.Unavailable.Errorf("the review page is closing; run `sandbox-mcp ui` again")
		}
		defer a.list.expire()
		ctx = context.WithoutCancel(ctx)
		svc := service.New(a.options.Service)
		result, err = run(ctx, svc, a.caller(), request)
		return result, errors.Join(err, svc.Close(ctx, sandbox.Ending{}))
	})
}

// finish waits for the actions that have begun, and refuses others.
func (a *api) finish() {
	a.acting.Lock()
	defer a.acting.Unlock()
	a.finished = true
}

const (
	// clientName stands for the page in the audit log.
	clientName = "ui"
	// noDefault is a name that no sandbox can have, so that none is made on first use.
	noDefault = "(none)"
)

func (a *api) caller() service.Caller {
	return service.Caller{Tenant: a.options.Tenant, Client: clientName, User: true, Sandbox: noDefault}
}

type overview struct {
	service.ListResult
	Project string `json:"project"`
	First   string `json:"first"`
}

func (a *api) sandboxes(ctx context.Context, _ struct{}) (overview, error) {
	caller := a.caller()
	caller.Sandbox = service.DefaultSandbox // A list makes none, and needs a valid name.
	listed, err := a.list.get(func() (service.ListResult, error) { return a.reader.List(ctx, caller, service.ListRequest{}) })
	return overview{listed, a.project, a.first(ctx)}, err
}

// checkNamedSandbox fails if the page is to open on a sandbox that does not exist.
func (a *api) checkNamedSandbox(ctx context.Context) error {
	name := a.options.Sandbox
	if name == "" || name == service.DefaultSandbox {
		return nil
	}
	_, err := a.reader.Timeline(ctx, a.caller(), service.TimelineRequest{Target: service.Target{Sandbox: name}, Limit: 1})
	if errors.Is(err, errs.NotFound) {
		return errs.NotFound.Errorf("there is no sandbox %q; `sandbox-mcp ls` lists those that there are, and without --sandbox the page shows all", name)
	}
	return err
}

// first returns the sandbox that the page shows first: the one that was named, or else one that had unapplied work
// when the page was first loaded.
func (a *api) first(ctx context.Context) string {
	a.chooseFirst.Do(func() {
		if a.opensOn = a.options.Sandbox; a.opensOn != "" {
			return
		}
		a.opensOn = service.DefaultSandbox
		found, _ := a.reader.OtherWork(ctx, a.caller()) // The list reports a store that cannot be read.
		if len(found) > 0 && !slices.ContainsFunc(found, func(w service.Work) bool { return w.Sandbox == service.DefaultSandbox }) {
			a.opensOn = found[0].Sandbox
		}
	})
	return a.opensOn
}

type approval struct {
	gate.Approval
	Rules []string `json:"rules,omitempty"` // that "always" would add
}

// awayAfter is how long after a tab's last request its user still counts as there to be asked. A hidden tab asks every
// five seconds.
const awayAfter = 12 * time.Second

// leave stops commands from being held for the page.
func (a *api) leave() {
	_ = a.reader.SetReviewing(context.Background(), a.caller(), false) // The page's next request meets the same failure.
}

func (a *api) approvals(ctx context.Context, _ struct{}) ([]approval, error) {
	a.away.Reset(awayAfter)
	if err := a.reader.SetReviewing(ctx, a.caller(), true); err != nil {
		return nil, err
	}
	waiting, err := a.reader.Approvals(ctx, a.caller())
	shown := make([]approval, len(waiting))
	for i, one := range waiting {
		shown[i] = approval{one, one.Always.Entries()}
	}
	return shown, err
}

// listCacheTime is longer than an unused guest waits for a connection before it exits. Listing connects to each
// running guest, so listing more often would keep alive guests that should exit.
const listCacheTime = 5 * time.Second

// A listCache holds the last list of sandboxes, which all tabs share.
type listCache struct {
	mu    sync.Mutex
	last  service.ListResult
	until time.Time
}

func (l *listCache) get(list func() (service.ListResult, error)) (_ service.ListResult, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.until) {
		return l.last, nil
	}
	l.last, err = list()
	if slices.ContainsFunc(l.last.Sandboxes, func(s service.Sandbox) bool { return s.Status == service.StatusRunning }) {
		l.until = time.Now().Add(listCacheTime)
	}
	return l.last, err
}

func (l *listCache) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until = time.Time{}
}
