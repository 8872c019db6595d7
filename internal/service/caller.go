package service

import (
	"context"
	"errors"

	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// DefaultSandbox is the sandbox of a caller that names none.
const DefaultSandbox = "default"

// A Caller says who makes a call. The zero value is an agent of the local person.
type Caller struct {
	Tenant string // "" for the local person
	// ClientID tells connected clients apart, so that one does not undo another's change unawares.
	// It is empty for the command line.
	ClientID string
	Client   string // a name for the audit log, such as "claude-code" or "cli"
	// Sandbox is used when a request names none, and is the only one that is created on first use.
	// Empty means [DefaultSandbox].
	Sandbox string
	// Holds is set for an agent that has this process to itself, as under a stdio server. Until the service
	// closes, no other such agent is given its sandbox. With no Sandbox it takes the first of default,
	// default-2 and so on that none holds, when it first needs one.
	Holds bool
	// User is set when a person typed or clicked the call. Their apply, copy and terminal shell need
	// no approval. Their commands are judged like anyone's.
	User bool
	// Remote is set when the server's folder is not the caller's own: apply and pull are unavailable.
	Remote bool
	// RecordsLater leaves the call's checkpoint to a later [Service.Record], so that several calls can share one.
	RecordsLater bool
	// WorkDir replaces the folder from which the project is found, as an MCP client's root does.
	WorkDir string
	// Hides, if set, is called for each search and diff. It returns which paths the client's own rules keep from the agent.
	Hides func() func(path string) bool
	// SkillFolders, if set, lists the user's folders of skills on the host, which the caller's steps may name.
	SkillFolders func() []string
	// Replicated is set when the caller's next request may reach another process.
	Replicated bool
	// Ask, if set, puts an approval that a running command needs to the person, and returns their reply. It is called
	// only during a call, for one question at a time, and must return when its context ends.
	Ask func(context.Context, gate.Approval) (gate.Reply, error)
	// AsksAnyTime is set if Ask also works between calls.
	AsksAnyTime bool
	// AsksOnTerminal is set if a question keeps the terminal from its command. It then ends when that command does.
	AsksOnTerminal bool
	// Answered, if set, ends when the call's result has been sent. The result counts against [Options.Memory] until then.
	Answered context.Context
	// Progress, if set, is told of long work. It may be called often, and from any goroutine.
	Progress func(Progress)
}

// isOperator reports whether the caller is the person at the server itself.
func (c Caller) isOperator() bool { return c.User && !c.Remote && c.Tenant == "" }

// Progress is the state of a long step, such as a copy, an image pull or a set-up command.
type Progress struct {
	Message     string
	Done, Total int64 // Total is zero if it is not known
}

// Target is the part of a request that names a sandbox.
type Target struct {
	Sandbox string `json:"sandbox,omitempty"` // empty is the caller's default
}

// Notes is the part of a result that tells of things beside the call itself.
type Notes struct {
	Notices []string `json:"notices,omitempty"` // a line each
}

// Noticed returns the notices. Every result has this method.
func (n Notes) Noticed() []string { return n.Notices }

func (n *Notes) addNotices(notices []string) { n.Notices = append(n.Notices, notices...) }

// A Failure is the object of a failed call.
type Failure struct {
	Code      errs.Class `json:"code"`
	Message   string     `json:"message"`
	Approval  string     `json:"approval,omitempty"`
	Conflicts []string   `json:"conflicts,omitempty"`
	Notes
}

// FailureOf describes any error.
func FailureOf(err error) Failure {
	failure := Failure{Code: errs.ClassOf(err), Message: err.Error()}
	if waiting, ok := errors.AsType[*gate.ApprovalError](err); ok {
		failure.Approval = waiting.ID
	}
	if failed, ok := errors.AsType[*callError](err); ok {
		failure.Conflicts, failure.Notices = failed.conflicts, failed.notices
	}
	return failure
}

// A callError is an error as it leaves the service: masked, and with what its call had to tell.
type callError struct {
	cause     error
	message   string
	conflicts []string
	notices   []string
}

func (e *callError) Error() string { return e.message }
func (e *callError) Unwrap() error { return e.cause }
