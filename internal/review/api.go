package review

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

const maxRequest = 16 << 10

// An api holds the operations that the page can call. Each is a POST of a request, and returns JSON.
type api struct {
	reader  *service.Service // never connects to a sandbox
	options Options
	project string
	list    listCache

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
