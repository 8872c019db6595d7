// Package audit is the contract of the audit log: what was asked for, what was decided, and what ran.
//
// An entry that Append accepted survives the death of the process. It is not synced by itself, so a
// power cut may lose the last few. The log bounds its own size by dropping a tenant's oldest entries.
package audit

import (
	"context"
	"time"
)

// A Kind says what an entry records.
type Kind string

// The kinds.
const (
	Decision   Kind = "decision"   // the gate judged an action
	Approval   Kind = "approval"   // a person granted or refused one
	Command    Kind = "command"    // a command ended
	Connection Kind = "connection" // a sandbox asked for a host and port
	HostTool   Kind = "host_tool"  // a sandbox called a tool on the host
)

// MaxText is how many bytes of an entry's Subject, Rule, Detail and Output are kept. A longer one is cut, and
// ends with a note that says so.
const MaxText = 8 << 10

// An Entry is one event. Mask secrets before appending it. Its CBOR keys are the stored format.
type Entry struct {
	Seq        int64     `json:"seq" cbor:"-"`  // set by the log; it rises with each of a tenant's entries
	Time       time.Time `json:"time" cbor:"-"` // set by the log if zero
	Tenant     string    `json:"tenant,omitempty" cbor:"-"`
	Project    string    `json:"project,omitempty" cbor:"2,keyasint,omitempty"`
	Sandbox    string    `json:"sandbox,omitempty" cbor:"3,keyasint,omitempty"`
	Kind       Kind      `json:"kind" mask:"-" cbor:"4,keyasint,omitempty"`
	Client     string    `json:"client,omitempty" cbor:"5,keyasint,omitempty"`            // who asked: an MCP client, the command line, the bridge
	Tool       string    `json:"tool,omitempty" cbor:"6,keyasint,omitempty"`              // such as exec, write or apply
	Subject    string    `json:"subject" cbor:"7,keyasint,omitempty"`                     // the command line, path, host and port, or host tool
	Decision   string    `json:"decision,omitempty" mask:"-" cbor:"8,keyasint,omitempty"` // such as allow, ask, deny or approved
	Rule       string    `json:"rule,omitempty" cbor:"9,keyasint,omitempty"`              // what decided
	Detail     string    `json:"detail,omitempty" cbor:"10,keyasint,omitempty"`
	Approval   string    `json:"approval,omitempty" mask:"-" cbor:"11,keyasint,omitempty"` // the id of the approval concerned
	ExitCode   *int      `json:"exit_code,omitempty" cbor:"12,keyasint"`
	DurationMS int64     `json:"duration_ms,omitempty" cbor:"13,keyasint,omitempty"`
	Output     string    `json:"-" cbor:"14,keyasint,omitempty"` // the start and end of what a command printed; only the review page shows it
}

// A Filter selects among one tenant's entries. But for Tenant, a zero field matches all.
type Filter struct {
	Tenant   string
	Project  string
	Sandbox  string
	Kind     Kind
	Decision string
	Since    time.Time // at or after
	Before   time.Time
	Seq      int64
	Limit    int // only the newest this many
}

// A Log keeps entries. It is safe for parallel use, by any number of processes.
type Log interface {
	Append(ctx context.Context, e Entry) error

	// List returns the entries that match, oldest first.
	List(ctx context.Context, f Filter) ([]Entry, error)

	// DropOutput empties the Output of a sandbox's entries, and leaves the rest of them as it is.
	DropOutput(ctx context.Context, tenant, project, sandbox string) error
}
