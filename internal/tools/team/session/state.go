package session

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

const (
	// MaxSessions is how many sessions a tenant keeps. A new one replaces the one that has been unused longest.
	MaxSessions = 256
	// MaxSubscriptions is how many resources a session may subscribe to.
	MaxSubscriptions = 64

	kind = "mcp-session"

	// touchEvery keeps the time of use coarse, since each change costs a sync.
	touchEvery = 10 * time.Minute

	maxID      = 256 // bytes of a session's or request's id
	maxURI     = 512
	maxAnswer  = 4 << 10
	maxPending = 64 // open questions, and cancellations; the oldest is dropped
)

// A state is the record of a session. Its JSON form is part of the state format.
type state struct {
	ID          string                     `json:"id"`
	Client      string                     `json:"client,omitempty"`
	Elicitation *mcp.ElicitationCapability `json:"elicitation,omitempty"`
	UsedAt      time.Time                  `json:"used_at"`

	Version       int64          `json:"version"` // rises with each change
	Subscriptions []string       `json:"subscriptions,omitempty"`
	Questions     []question     `json:"questions,omitempty"`
	Cancelled     []cancellation `json:"cancelled,omitempty"`
}

// A question is a request to the client. Its answer is "null" if the client failed it.
type question struct {
	ID     string          `json:"id"`
	Answer json.RawMessage `json:"answer,omitempty"`
}

type cancellation struct {
	Request string `json:"request"`
	Version int64  `json:"version"` // so that a later request with the same id is not cancelled
}

type key struct{ tenant, id string }

// A ref is a session in a store.
type ref struct {
	key
	records record.Store
}

func (stored ref) table() record.Table[state] { return record.NewTable[state](stored.records, kind) }

func (stored ref) create(ctx context.Context, fresh *state) (err error) {
	if fresh.UsedAt, err = stored.records.Now(ctx); err != nil {
		return err
	}
	others, err := stored.table().List(ctx, stored.tenant, "")
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return err
	}
	slices.SortFunc(others, func(a, b state) int { return a.UsedAt.Compare(b.UsedAt) })
	for _, old := range others[:max(0, len(others)-MaxSessions+1)] {
		if err := stored.table().Delete(ctx, stored.tenant, old.ID); err != nil {
			return err
		}
	}
	fresh.ID = stored.id
	return stored.table().Put(ctx, stored.tenant, stored.id, *fresh)
}

// get reads the record. It treats a damaged session as ended, since the client can start another.
func (stored ref) get(ctx context.Context) (*state, error) {
	if len(stored.id) > maxID {
		return nil, errUnknown
	}
	current, err := stored.table().Get(ctx, stored.tenant, stored.id)
	if err == nil && current == nil || errors.Is(err, errs.Corrupt) {
		return nil, errUnknown
	}
	return current, err
}

// getAndTouch is get, and also records that the client has used the session.
func (stored ref) getAndTouch(ctx context.Context) (*state, error) {
	current, err := stored.get(ctx)
	if err != nil || time.Since(current.UsedAt) < touchEvery {
		return current, err
	}
	now, err := stored.records.Now(ctx)
	if err != nil {
		return nil, err
	}
	return stored.change(ctx, func(s *state) { s.UsedAt = now })
}

func (stored ref) change(ctx context.Context, edit func(*state)) (changed *state, err error) {
	err = stored.table().Update(ctx, stored.tenant, stored.id, func(s *state) (*state, error) {
		changed = s
		if s == nil {
			return nil, errUnknown
		}
		s.Version++
		edit(s)
		return s, nil
	})
	return changed, err
}

func push[T any](list []T, item T) []T { return append(list[max(0, len(list)-maxPending+1):], item) }

// idKey gives the same text for every spelling of an id, and "" for one that is unusable.
func idKey(raw json.RawMessage) string {
	var id mcp.RequestId
	if len(raw) > maxID || json.Unmarshal(raw, &id) != nil {
		return ""
	}
	return id.String()
}

// answer keeps the first answer to a question that is open, and drops any other.
func (stored ref) answer(ctx context.Context, message envelope) error {
	if message.Result == nil || len(message.Result) > maxAnswer {
		message.Result = json.RawMessage("null")
	}
	id := idKey(message.ID)
	_, err := stored.change(ctx, func(s *state) {
		if i := slices.IndexFunc(s.Questions, func(q question) bool { return q.ID == id && q.Answer == nil }); i >= 0 {
			s.Questions[i].Answer = message.Result
		}
	})
	return err
}

func (stored ref) cancel(ctx context.Context, request json.RawMessage) error {
	id := idKey(request)
	if id == "" {
		return nil
	}
	_, err := stored.change(ctx, func(s *state) { s.Cancelled = push(s.Cancelled, cancellation{id, s.Version}) })
	return err
}

func (stored ref) subscribe(ctx context.Context, uri string, wanted bool) (*state, error) {
	full := false
	changed, err := stored.change(ctx, func(s *state) {
		s.Subscriptions = slices.DeleteFunc(s.Subscriptions, func(other string) bool { return other == uri })
		full = wanted && (len(s.Subscriptions) >= MaxSubscriptions || len(uri) > maxURI)
		if wanted && !full {
			s.Subscriptions = append(s.Subscriptions, uri)
		}
	})
	if err == nil && full {
		err = &Refusal{http.StatusBadRequest, "the session has too many subscriptions, or the URI is too long"}
	}
	return changed, err
}
