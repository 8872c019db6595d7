package gate

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

const (
	// Lifetime is how long an approval waits for a person, and then how long it waits for its call.
	Lifetime = time.Hour

	// MaxPending is how many calls of one sandbox may wait, and also how many of its connections. The
	// oldest gives way. They are counted apart so that a port scan cannot push out a command.
	MaxPending = 64

	awaitPoll = 200 * time.Millisecond

	recordKind = "approval"
	idLength   = 10 // 50 bits: unique among a tenant's few, and short enough to type
)

// An Approval is a request that waits for a person. Its texts are masked, but not made visible.
type Approval struct {
	ID string `json:"id"`
	Scope
	Client    string        `json:"client,omitempty"`
	Tool      string        `json:"tool"`
	Subject   string        `json:"subject"`
	Detail    string        `json:"detail,omitempty"`
	Question  string        `json:"question,omitempty"` // see [Action.Question]
	Gist      string        `json:"gist,omitempty"`     // see [Action.Gist]
	Held      bool          `json:"held,omitempty"`     // see [Action.Held]
	Plan      string        `json:"plan,omitempty"`     // see [Action.Plan]
	Command   string        `json:"command,omitempty"`  // the running command that needs it
	Parts     []policy.Part `json:"parts,omitempty"`    // those that ask come first
	Always    policy.Grants `json:"always,omitzero"`    // what `approve --always` records; zero if nothing can be
	CreatedAt time.Time     `json:"created_at"`
	ExpiresAt time.Time     `json:"expires_at"`
}

type status string

const (
	pending  status = "pending"
	approved status = "approved"
	refused  status = "denied"
)

// A stored approval is keyed by its call, so that one atomic update finds, makes or uses it.
type stored struct {
	Approval
	Key     string  `json:"key"`
	Status  status  `json:"status"`
	Lasting bool    `json:"lasting,omitempty"` // it is a connection's, and is not used up
	Series  string  `json:"series,omitempty"`  // see [Action.Series]
	Offers  []offer `json:"offers,omitempty"`
}

func (s *stored) live(now time.Time) bool {
	return s != nil && (now.Before(s.ExpiresAt) || (s.Lasting && s.Status != pending))
}

func (s *stored) waits(now time.Time) bool { return s.live(now) && s.Status == pending }

func (s Scope) prefix() string { return Digest(s.Project, s.Sandbox)[:32] + "/" }

// claim returns the action's approval, which it makes if there is none and removes if it is answered.
func (g *Gate) claim(ctx context.Context, a Action) (*stored, error) {
	now, err := g.store.Now(ctx)
	if err != nil {
		return nil, err
	}
	if len(a.Group) > 0 {
		a.Subject, a.Verdict.Always = hostList(a.Group), policy.Grants{Hosts: a.Group}
	}
	key := a.prefix() + Digest(a.Tool, a.Subject, a.Digest, a.Verdict.Command)
	if a.Connection { // a granted host is reached often, and needs no write
		if old, err := g.approvals.Get(ctx, a.Tenant, key); err != nil || old.live(now) {
			return old, err
		}
	}
	fresh := &stored{Approval: newApproval(a, now), Key: key, Status: pending, Lasting: a.Connection}
	if a.Series != "" {
		fresh.Series = Digest(a.Tool, a.Series)
	}
	var found *stored
	err = g.approvals.Update(ctx, a.Tenant, key, func(old *stored) (*stored, error) {
		found = old
		if !old.live(now) {
			found = fresh
		}
		if found.Status != pending && !a.Connection && (found.Status == refused || !a.Early) {
			return nil, nil
		}
		return found, nil
	})
	if err == nil && found == fresh {
		err = g.trim(ctx, fresh, now)
	}
	return found, err
}

func newID() string { return strings.ToLower(rand.Text()[:idLength]) }

func newApproval(a Action, now time.Time) Approval {
	always := a.Verdict.Always
	if entries := strings.Join(always.Entries(), "\n"); len(entries) > maxStored || a.Masker.Mask(entries) != entries ||
		a.Masker.Mask(a.Subject) != a.Subject {
		always = policy.Grants{} // a secret must not end up in a configuration file
	}
	return Approval{
		ID: newID(), Scope: a.Scope, Client: a.Client, Tool: a.Tool,
		Subject: cut(a.Masker.Mask(a.Subject), policy.MaxCommand), Detail: cut(a.Masker.Mask(a.Detail), maxStored),
		Question: a.Masker.Mask(a.Question), Gist: text.Shorten(a.Masker.Mask(a.Gist), 2*lineWidth), Held: a.Held, Plan: a.Plan,
		Parts: shownParts(a), Always: always, CreatedAt: now, ExpiresAt: now.Add(Lifetime),
	}
}

// trim removes the sandbox's expired approvals, those that the newest replaces, and the oldest that wait beside it.
func (g *Gate) trim(ctx context.Context, newest *stored, now time.Time) error {
	all, err := g.approvals.List(ctx, newest.Tenant, newest.prefix())
	if err != nil {
		return err
	}
	slices.SortFunc(all, byAge)
	room := MaxPending - 1
	for _, s := range slices.Backward(all) {
		competes := s.waits(now) && s.Lasting == newest.Lasting && s.ID != newest.ID
		replaced := competes && s.Series != "" && s.Series == newest.Series
		if competes && !replaced {
			room--
		}
		if s.live(now) && !replaced && (!competes || room >= 0) {
			continue
		}
		err := g.approvals.Update(ctx, s.Tenant, s.Key, func(old *stored) (*stored, error) {
			if old != nil && old.ID == s.ID && old.Status == s.Status {
				return nil, nil
			}
			return old, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func byAge(a, b stored) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) }

// Pending returns what waits for the tenant, oldest first. An empty project means all of them.
func (g *Gate) Pending(ctx context.Context, tenant, project string) ([]Approval, error) {
	all, _, err := g.waiting(ctx, tenant)
	list := []Approval{}
	for _, s := range all {
		if project == "" || s.Project == project {
			list = append(list, s.Approval)
		}
	}
	return list, err
}

// PendingOfTenants returns what waits for all tenants of a team's server, oldest first.
func (g *Gate) PendingOfTenants(ctx context.Context) (list []Approval, _ error) {
	now, err := g.store.Now(ctx)
	if err != nil {
		return nil, err
	}
	all, err := g.approvals.ListAll(ctx)
	slices.SortFunc(all, byAge)
	for _, s := range all {
		if s.Tenant != "" && s.waits(now) {
			list = append(list, s.Approval)
		}
	}
	return list, err
}

func (g *Gate) waiting(ctx context.Context, tenant string) ([]stored, time.Time, error) {
	now, err := g.store.Now(ctx)
	if err != nil {
		return nil, now, err
	}
	all, err := g.approvals.List(ctx, tenant, "")
	all = slices.DeleteFunc(all, func(s stored) bool { return !s.waits(now) })
	slices.SortFunc(all, byAge)
	return all, now, err
}

// Get returns an approval that waits. Any other id is [errs.NotFound].
func (g *Gate) Get(ctx context.Context, tenant, id string) (Approval, error) {
	s, _, err := g.find(ctx, tenant, id)
	return s.Approval, err
}

// Await reports whether an approval stopped waiting before ctx ended. [Gate.Check] then gives the answer.
// It polls, since the person may answer through another process.
func (g *Gate) Await(ctx context.Context, a Approval) bool {
	for poll.Sleep(ctx, awaitPoll) == nil {
		if _, err := g.Get(ctx, a.Tenant, a.ID); errors.Is(err, errs.NotFound) {
			return true
		}
	}
	return false
}

// TenantOf returns whose approval has this id, or "" if it finds none. It is for the operator alone.
func (g *Gate) TenantOf(ctx context.Context, id string) string {
	all, _ := g.approvals.ListAll(ctx) // The use of the approval meets the same failure.
	if i := slices.IndexFunc(all, func(s stored) bool { return s.ID == id }); i >= 0 {
		return all[i].Tenant
	}
	return ""
}

func (g *Gate) find(ctx context.Context, tenant, id string) (stored, time.Time, error) {
	all, now, err := g.waiting(ctx, tenant)
	if i := slices.IndexFunc(all, func(s stored) bool { return s.ID == id }); i >= 0 {
		return all[i], now, nil
	}
	return stored{}, now, cmp.Or(err, notWaiting(id))
}

func notWaiting(id string) error {
	return errs.NotFound.Errorf("no approval %q is waiting: it may have expired or been answered; "+
		"`sandbox-mcp approvals` lists those that wait", id)
}

// Approve lets the call that waits under id run once, or opens a connection's host and port, even a refused
// one. by names the door that the person used. Call it only for a person, never for a tool.
func (g *Gate) Approve(ctx context.Context, tenant, id, by string) (Approval, error) {
	return g.decide(ctx, tenant, id, by, approved)
}

// Deny refuses an approval. The next same call is denied, and the one after asks anew; a connection
// stays denied until [Gate.Forget].
func (g *Gate) Deny(ctx context.Context, tenant, id, by string) (Approval, error) {
	return g.decide(ctx, tenant, id, by, refused)
}

func (g *Gate) decide(ctx context.Context, tenant, id, by string, to status) (Approval, error) {
	now, err := g.store.Now(ctx)
	if err != nil {
		return Approval{}, err
	}
	open := func(s stored) bool {
		return s.ID == id && (s.waits(now) || (s.Lasting && s.Status == refused && to == approved))
	}
	all, err := g.approvals.List(ctx, tenant, "")
	i := slices.IndexFunc(all, open)
	if i < 0 {
		return Approval{}, cmp.Or(err, notWaiting(id))
	}
	s := all[i]
	err = g.approvals.Update(ctx, tenant, s.Key, func(old *stored) (*stored, error) {
		if old == nil || !open(*old) {
			return nil, notWaiting(id)
		}
		return old.answered(to, now), nil
	})
	if err != nil {
		return Approval{}, err
	}
	return s.Approval, g.auditAnswer(ctx, s.Approval, by, to)
}

func (s *stored) answered(to status, now time.Time) *stored {
	s.Status, s.Offers, s.ExpiresAt = to, nil, now.Add(Lifetime)
	return s
}

func (g *Gate) auditAnswer(ctx context.Context, a Approval, by string, to status) error {
	return g.append(ctx, audit.Entry{
		Tenant: a.Tenant, Project: a.Project, Sandbox: a.Sandbox, Kind: audit.Approval, Client: by,
		Tool: a.Tool, Subject: a.Subject, Decision: string(to), Approval: a.ID,
	})
}

// SetCommand records which running command needs an approval that waits.
func (g *Gate) SetCommand(ctx context.Context, a Approval, command string) error {
	s, _, err := g.find(ctx, a.Tenant, a.ID)
	if err != nil || s.Command == command {
		return err
	}
	return g.approvals.Update(ctx, a.Tenant, s.Key, func(old *stored) (*stored, error) {
		if old != nil && old.ID == a.ID {
			old.Command = command
		}
		return old, nil
	})
}

// Inherit gives a fork the answers about connections that its parent has.
func (g *Gate) Inherit(ctx context.Context, parent Scope, fork string) error {
	all, err := g.approvals.List(ctx, parent.Tenant, parent.prefix())
	for _, s := range all {
		if s.Lasting && s.Status != pending {
			s.ID, s.Sandbox = newID(), fork
			s.Key = s.prefix() + strings.TrimPrefix(s.Key, parent.prefix())
			err = cmp.Or(err, g.approvals.Update(ctx, s.Tenant, s.Key, func(*stored) (*stored, error) { return &s, nil }))
		}
	}
	return err
}

// Forget drops all of a sandbox's approvals and connection grants. Call it when the sandbox is
// removed, so that a later one of the same name inherits nothing.
func (g *Gate) Forget(ctx context.Context, scope Scope) error {
	// Raw rows, so that a damaged record goes too.
	rows, err := g.store.List(ctx, record.Key{Kind: recordKind, Tenant: scope.Tenant, ID: scope.prefix()})
	for _, row := range rows {
		err = cmp.Or(err, g.approvals.Delete(ctx, row.Tenant, row.ID))
	}
	return err
}

// maxOffers bounds the open questions about one call. The oldest gives way.
const maxOffers = 16

// An offer is one question put to a person through a client. Only the hash of its state is kept.
type offer struct {
	Hash      string    `json:"hash"`
	ExpiresAt time.Time `json:"expires_at"`
}

// A Reply is what came back from a question.
type Reply int

// The replies.
const (
	Dismissed Reply = iota // anything but a clear answer from a person
	Yes
	No
	Always // yes, and record [Approval.Always] for the project
)

// Offer returns the state to send with an elicitation about an approval: random, unrelated to the
// approval's id, good for one reply, and expiring. Show [Approval.Prompt] with it.
func (g *Gate) Offer(ctx context.Context, a Approval) (state string, err error) {
	s, now, err := g.find(ctx, a.Tenant, a.ID)
	if err != nil {
		return "", err
	}
	state = rand.Text()
	return state, g.approvals.Update(ctx, a.Tenant, s.Key, func(old *stored) (*stored, error) {
		if !old.waits(now) || old.ID != a.ID {
			return nil, notWaiting(a.ID)
		}
		old.ExpiresAt = now.Add(Lifetime)
		old.Offers = append(old.Offers[max(0, len(old.Offers)-maxOffers+1):], offer{Digest(state), old.ExpiresAt})
		return old, nil
	})
}

// Answer takes a client's reply. a is the approval from the [*ApprovalError] of the call that carried
// the reply, so a reply counts only for what was asked.
//
// If it returns true, repeat the call: it now passes, once. [No] gives [errs.Denied]. With false and
// no error the call still waits: the question was dismissed, or the state is forged, used, expired or
// another call's.
func (g *Gate) Answer(ctx context.Context, a Approval, state string, reply Reply) (bool, error) {
	s, now, err := g.find(ctx, a.Tenant, a.ID)
	if err != nil {
		return false, err
	}
	hash, valid := Digest(state), false
	err = g.approvals.Update(ctx, a.Tenant, s.Key, func(old *stored) (*stored, error) {
		valid = false // The update may run more than once.
		if !old.waits(now) {
			return old, nil
		}
		i := slices.IndexFunc(old.Offers, func(o offer) bool { return o.Hash == hash && now.Before(o.ExpiresAt) })
		valid = i >= 0
		switch {
		case valid && (reply == Yes || reply == Always):
			return old.answered(approved, now), nil
		case valid && reply == No:
			return nil, nil
		case valid:
			old.Offers = slices.Delete(old.Offers, i, i+1)
		}
		return old, nil
	})
	switch {
	case err != nil || !valid || reply == Dismissed:
		return false, err
	case reply == No:
		return false, errors.Join(a.refusal(), g.auditAnswer(ctx, a, a.Client, refused))
	}
	err = g.auditAnswer(ctx, a, a.Client, approved)
	return err == nil, err
}
