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
	// MaxSessions is how many sessions a tenant keeps. The longest unused gives way.
	MaxSessions = 256
	// MaxSubscriptions is how many resources a session may subscribe to.
	MaxSubscriptions = 64

	kind = "mcp-session"

	// touchEvery keeps the time of use coarse, since each change costs a sync.
	touchEvery = 10 * time.Minute

	maxID     = 256 // bytes of a session's or request's id
	maxURI    = 512
	maxAnswer = 4 << 10
	maxMail   = 64 // open questions, and cancellations; the oldest gives way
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
	Version int64  `json:"version"` // so that it spares a later request with the same id
}

type key struct{ tenant, id string }

// A ref is a session in a store.
type ref struct {
	key
	records record.Store
}

func (at ref) table() record.Table[state] { return record.NewTable[state](at.records, kind) }

func (at ref) create(ctx context.Context, fresh *state) (err error) {
	if fresh.UsedAt, err = at.records.Now(ctx); err != nil {
		return err
	}
	others, err := at.table().List(ctx, at.tenant, "")
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return err
	}
	slices.SortFunc(others, func(a, b state) int { return a.UsedAt.Compare(b.UsedAt) })
	for _, old := range others[:max(0, len(others)-MaxSessions+1)] {
		if err := at.table().Delete(ctx, at.tenant, old.ID); err != nil {
			return err
		}
	}
	fresh.ID = at.id
	return at.table().Put(ctx, at.tenant, at.id, *fresh)
}

// get takes a damaged session for an ended one, since the client can make another.
func (at ref) get(ctx context.Context) (*state, error) {
	if len(at.id) > maxID {
		return nil, errUnknown
	}
	current, err := at.table().Get(ctx, at.tenant, at.id)
	if err == nil && current == nil || errors.Is(err, errs.Corrupt) {
		return nil, errUnknown
	}
	return current, err
}

// use is get for a sign of life from the client.
func (at ref) use(ctx context.Context) (*state, error) {
	current, err := at.get(ctx)
	if err != nil || time.Since(current.UsedAt) < touchEvery {
		return current, err
	}
	now, err := at.records.Now(ctx)
	if err != nil {
		return nil, err
	}
	return at.change(ctx, func(s *state) { s.UsedAt = now })
}

func (at ref) change(ctx context.Context, edit func(*state)) (changed *state, err error) {
	err = at.table().Update(ctx, at.tenant, at.id, func(s *state) (*state, error) {
		if changed = s; s == nil {
			return nil, errUnknown
		}
		s.Version++
		edit(s)
		return s, nil
	})
	return changed, err
}

func push[T any](list []T, item T) []T { return append(list[max(0, len(list)-maxMail+1):], item) }

// idKey gives the same text for every spelling of an id, and "" for one that is unusable.
func idKey(raw json.RawMessage) string {
	var id mcp.RequestId
	if len(raw) > maxID || json.Unmarshal(raw, &id) != nil {
		return ""
	}
	return id.String()
}

// answer keeps the first answer to a question that is open, and drops any other.
func (at ref) answer(ctx context.Context, message envelope) error {
	if message.Result == nil || len(message.Result) > maxAnswer {
		message.Result = json.RawMessage("null")
	}
	id := idKey(message.ID)
	_, err := at.change(ctx, func(s *state) {
		if i := slices.IndexFunc(s.Questions, func(q question) bool { return q.ID == id && q.Answer == nil }); i >= 0 {
			s.Questions[i].Answer = message.Result
		}
	})
	return err
}

func (at ref) cancel(ctx context.Context, request json.RawMessage) error {
	id := idKey(request)
	if id == "" {
		return nil
	}
	_, err := at.change(ctx, func(s *state) { s.Cancelled = push(s.Cancelled, cancellation{id, s.Version}) })
	return err
}

func (at ref) subscribe(ctx context.Context, uri string, wanted bool) (*state, error) {
	full := false
	changed, err := at.change(ctx, func(s *state) {
		s.Subscriptions = slices.DeleteFunc(s.Subscriptions, func(other string) bool { return other == uri })
		if full = wanted && (len(s.Subscriptions) >= MaxSubscriptions || len(uri) > maxURI); wanted && !full {
			s.Subscriptions = append(s.Subscriptions, uri)
		}
	})
	if err == nil && full {
		err = &Refusal{http.StatusBadRequest, "the session has too many subscriptions, or the URI is too long"}
	}
	return changed, err
}
