package gate

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"
)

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
	Dismissed Reply = iota // cancel, decline, or anything but a clear answer
	Yes
	No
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
		case valid && reply == Yes:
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
