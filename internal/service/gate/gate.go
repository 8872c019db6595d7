// Package gate is the one point that every action passes, whichever door it came by. It records the
// policy's verdict, and turns an ask into an approval that only a person can give.
//
// An approval is bound to one call in one sandbox, expires, and is used at most once, however many
// processes share the store. Its id grants nothing. An action that cannot be audited does not run, and
// secrets are masked before anything is stored.
package gate

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
)

// A Scope names a sandbox.
type Scope struct {
	Tenant  string `json:"tenant,omitempty"`
	Project string `json:"project,omitempty"`
	Sandbox string `json:"sandbox"`
}

// An Action is something that is about to be done.
type Action struct {
	Scope
	Client string // who asks: an MCP client, the command line, the bridge
	Tool   string // such as exec, write or apply
	// Subject is what a person must see to decide: the expanded command, a path, a host tool with
	// its arguments, a one-line summary of an apply.
	Subject string
	// Digest is [Digest] of the exact arguments and of what they stand for. It is read only when the
	// verdict asks, and an approval covers no other.
	Digest string
	// Series, if set, is the same for the same call, whatever it stands for by now. A new approval replaces those of its
	// series that still wait, since their call can no longer be made.
	Series   string
	Plan     string // the hash of what an apply writes, by which a person can be told whether a diff is the one in question
	Verdict  policy.Verdict
	Detail   string       // more for the person, shown after the subject: the folder, the files
	Question string       // the first line of the prompt, if the usual one does not fit
	Gist     string       // the heart of the detail, as the prompt's third line, since some clients show no more
	Masker   *mask.Masker // the sandbox's secrets, or nil

	// Connection marks a connection, whose Subject is [policy.HostPort], and which needs no Tool or Digest.
	// Its approval is not used up: it covers that host and port until [Gate.Forget], and so does a refusal.
	Connection bool
	// Group, if set, lists the hosts and ports that share one approval with this connection.
	Group []string
	// Held marks what a running command does, and can wait for the answer.
	Held bool
	// HarnessAsks leaves a verdict that asks to the prompt of a harness in the sandbox. The gate then gives
	// [ErrHarnessAsks] and keeps no approval, since any program there could claim that a person gave one.
	HarnessAsks bool
	// Early marks a check ahead of the call itself. It leaves an approval that was given for that call.
	Early bool
	// ByPerson says that a person reads the refusal, and so is not told to ask the user.
	ByPerson bool
}

// Digest returns a hash that differs for any two different lists.
func Digest(parts ...string) string {
	h := sha256.New()
	for _, part := range parts {
		h.Write(binary.BigEndian.AppendUint64(nil, uint64(len(part))))
		h.Write([]byte(part))
	}
	return hex.EncodeToString(h.Sum(nil))
}

// An ApprovalError is the [errs.ApprovalRequired] failure of an action that waits for a person.
type ApprovalError struct {
	Approval
	byPerson bool
}

func (e *ApprovalError) Error() string { return e.explain() }
func (e *ApprovalError) Unwrap() error { return errs.ApprovalRequired }

// ErrHarnessAsks is the answer to an action with [Action.HarnessAsks] that the policy asks about.
var ErrHarnessAsks = errors.New("the sandbox's policy asks about this")

// ToolConnect is the tool name in the approvals and audit entries of connections.
const ToolConnect = "connect"

// A Gate holds no state of its own, and is safe for parallel use.
type Gate struct {
	store     record.Store
	approvals record.Table[stored]
	log       audit.Log
}

// New returns the gate over a store and a log.
func New(store record.Store, log audit.Log) *Gate {
	return &Gate{store: store, approvals: record.NewTable[stored](store, recordKind), log: log}
}

// Check audits an action and returns nil if it may run now, which uses up its approval if it needed
// one. Otherwise it returns [errs.Denied] or an [*ApprovalError]. A repeated call waits under the same
// id. An allowed action costs one audit entry and no other use of the store.
func (g *Gate) Check(ctx context.Context, a Action) error {
	kind := audit.Decision
	if a.Connection {
		kind, a.Tool, a.Digest = audit.Connection, ToolConnect, ""
	}
	entry := audit.Entry{
		Tenant: a.Tenant, Project: a.Project, Sandbox: a.Sandbox, Kind: kind, Client: a.Client, Tool: a.Tool,
		Subject: a.Masker.Mask(a.Subject), Decision: string(a.Verdict.Decision), Rule: a.Masker.Mask(rules(a.Verdict)),
	}
	var refusal error
	switch a.Verdict.Decision {
	case policy.Allow:
	case policy.Deny:
		parts := shownParts(a)
		entry.Detail, refusal = listParts(parts, policy.Deny), denial(parts, a.ByPerson)
	case policy.Ask:
		if a.HarnessAsks {
			entry.Rule, entry.Detail = "", "left to the harness's own prompt"
			return cmp.Or(g.append(ctx, entry), ErrHarnessAsks)
		}
		approval, err := g.claim(ctx, a)
		if err != nil {
			return fmt.Errorf("look up the approval for %s: %w", a.Tool, err)
		}
		entry.Approval, entry.Detail = approval.ID, listParts(approval.Parts, policy.Ask)
		switch approval.Status {
		case approved:
			if a.Early {
				return nil
			}
			entry.Decision = string(approved)
		case refused:
			entry.Decision, refusal = string(policy.Deny), approval.refusal()
		default:
			refusal = &ApprovalError{approval.Approval, a.ByPerson}
		}
	default:
		return errs.Internal.Errorf("%s reached the gate without a verdict", a.Tool)
	}
	return errors.Join(refusal, g.append(ctx, entry))
}

func (g *Gate) append(ctx context.Context, entry audit.Entry) error {
	if err := g.log.Append(ctx, entry); err != nil {
		return fmt.Errorf("write the audit log, without which nothing runs: %w", err)
	}
	return nil
}
