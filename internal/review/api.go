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

const maxRequest = 16 << 10

// An api holds the operations that the page can call. Each is a POST of a request, and returns JSON.
type api struct {
	reader  *service.Service // never connects to a sandbox
	options Options
	project string
	list    listCache
	away    *time.Timer // fires when no tab has asked for the approvals for a while

	chooseFirst sync.Once
	opensOn     string

	acting   sync.RWMutex // each action holds it for reading
	finished bool
}

// A request has the arguments of any operation.
type request struct {
	service.Target
	Checkpoint string `json:"checkpoint"`
	Plan       string `json:"plan"`
	Approval   string `json:"approval"`
	Always     bool   `json:"always"`
	Limit      int    `json:"limit"`
	Known      string `json:"known"`
}

func (a *api) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", page())
	mux.Handle("POST /api/sandboxes", answer(a.sandboxes))
	mux.Handle("POST /api/approvals", answer(a.approvals))
	mux.Handle("POST /api/timeline", answer(a.timeline))
	mux.Handle("POST /api/review", answer(a.review))
	mux.Handle("POST /api/approve", answer(act(a, a.approve)))
	mux.Handle("POST /api/deny", answer(act(a, a.deny)))
	mux.Handle("POST /api/capture", answer(act(a, a.capture)))
	mux.Handle("POST /api/restore", answer(act(a, a.restore)))
	mux.Handle("POST /api/apply", answer(act(a, a.apply)))
	return mux
}

func answer[R any](operation func(context.Context, request) (R, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var (
			asked request
			body  any
		)
		decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequest))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(&asked)
		if err != nil {
			err = errs.InvalidArgument.Errorf("read the request: %w", err)
		} else {
			body, err = operation(r.Context(), asked)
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

// act runs an action with a service of its own, as a CLI command does, so that no connection to a sandbox outlasts
// it. The action goes on if the tab is closed.
func act[R any](a *api, action func(context.Context, *service.Service, request) (R, error)) func(context.Context, request) (R, error) {
	return func(ctx context.Context, r request) (result R, err error) {
		a.acting.RLock()
		defer a.acting.RUnlock()
		if a.finished {
			return result, errs.Unavailable.Errorf("the review page is closing; run `sandbox-mcp ui` again")
		}
		defer a.list.expire()
		ctx = context.WithoutCancel(ctx)
		svc := service.New(a.options.Service)
		result, err = action(ctx, svc, r)
		return result, errors.Join(err, svc.Close(ctx, sandbox.Ending{}))
	}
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

func (a *api) sandboxes(ctx context.Context, _ request) (overview, error) {
	caller := a.caller()
	caller.Sandbox = service.DefaultSandbox // A list makes none, and needs a valid name.
	listed, err := a.list.get(func() (service.ListResult, error) { return a.reader.List(ctx, caller, service.ListRequest{}) })
	return overview{listed, a.project, a.first(ctx)}, err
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

func (a *api) approvals(ctx context.Context, _ request) ([]approval, error) {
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

func (a *api) timeline(ctx context.Context, r request) (service.TimelineResult, error) {
	return a.reader.Timeline(ctx, a.caller(), service.TimelineRequest{Target: r.Target, Limit: r.Limit, Known: r.Known})
}

func (a *api) review(ctx context.Context, r request) (service.ReviewResult, error) {
	return a.reader.Review(ctx, a.caller(), service.ReviewRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) approve(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Approve(ctx, a.caller(), r.Approval, r.Always)
}

func (a *api) deny(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Deny(ctx, a.caller(), r.Approval)
}

func (a *api) capture(ctx context.Context, svc *service.Service, r request) (service.SnapshotResult, error) {
	return svc.Capture(ctx, a.caller(), r.Target)
}

func (a *api) restore(ctx context.Context, svc *service.Service, r request) (service.RestoreResult, error) {
	return svc.Restore(ctx, a.caller(), service.RestoreRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) apply(ctx context.Context, svc *service.Service, r request) (service.ApplyResult, error) {
	if r.Plan == "" {
		return service.ApplyResult{}, errs.InvalidArgument.Errorf("an apply must name the plan that was shown")
	}
	return svc.Apply(ctx, a.caller(), service.ApplyRequest{Target: r.Target, Reviewed: r.Plan})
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
