// Package service is the one API under every door: MCP, the command line, the bridge and the review
// page. It knows none of them.
//
// Every action passes the policy and the gate, and is audited, before it runs. No result or error holds
// a secret's value. The configuration is read again for each call, and a configuration, project or
// store that cannot be used fails each call, never [New].
//
// An action that waits for a person fails with a *gate.ApprovalError. After [Service.Approve], the same
// call runs.
package service

import (
	"context"
	"log/slog"

	"sandbox-mcp/internal/audit"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/gate"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/store"
)

// Options set up a [Service].
type Options struct {
	Flags config.Flags
	Log   *slog.Logger // nil discards
	// Serving is set for a process that lives long. It then runs clean-up on a timer.
	Serving bool
	// Binary is the program that runs as the guest. Empty is this one.
	Binary string
}

// An Outcome is how a run ended. The zero value is a normal finish.
type Outcome struct {
	Err     error // the run failed
	Aborted bool  // the user interrupted it
}

// A Service is one run. It is safe for parallel use.
type Service struct{}

// New returns a service. It does no I/O.
func New(Options) *Service { return &Service{} }

func notBuilt[T any]() (zero T, err error) { return zero, errs.Unavailable.Errorf("not built yet") }

// Close finishes the run, and releases everything. It can be repeated.
func (s *Service) Close(context.Context, Outcome) error { return nil }

// Store opens the configured store, which stays the service's.
func (s *Service) Store(context.Context, Caller) (*store.Store, error) {
	return notBuilt[*store.Store]()
}

// Exec runs a command.
func (s *Service) Exec(context.Context, Caller, ExecRequest) (ExecResult, error) {
	return notBuilt[ExecResult]()
}

// Stream runs a command to its end with its streams attached. The result repeats no output.
func (s *Service) Stream(context.Context, Caller, StreamRequest) (ExecResult, error) {
	return notBuilt[ExecResult]()
}

// Process acts on commands.
func (s *Service) Process(context.Context, Caller, ProcessRequest) (ExecResult, error) {
	return notBuilt[ExecResult]()
}

// Read reads a file or folder.
func (s *Service) Read(context.Context, Caller, ReadRequest) (ReadResult, error) {
	return notBuilt[ReadResult]()
}

// Write writes a file.
func (s *Service) Write(context.Context, Caller, WriteRequest) (WriteResult, error) {
	return notBuilt[WriteResult]()
}

// Edit edits a file.
func (s *Service) Edit(context.Context, Caller, EditRequest) (EditResult, error) {
	return notBuilt[EditResult]()
}

// Search searches files.
func (s *Service) Search(context.Context, Caller, SearchRequest) (SearchResult, error) {
	return notBuilt[SearchResult]()
}

// Snapshot adds a named checkpoint.
func (s *Service) Snapshot(context.Context, Caller, SnapshotRequest) (SnapshotResult, error) {
	return notBuilt[SnapshotResult]()
}

// Restore restores a checkpoint.
func (s *Service) Restore(context.Context, Caller, RestoreRequest) (RestoreResult, error) {
	return notBuilt[RestoreResult]()
}

// History lists checkpoints.
func (s *Service) History(context.Context, Caller, HistoryRequest) (HistoryResult, error) {
	return notBuilt[HistoryResult]()
}

// Diff compares two states.
func (s *Service) Diff(context.Context, Caller, DiffRequest) (DiffResult, error) {
	return notBuilt[DiffResult]()
}

// Apply writes changes to the project.
func (s *Service) Apply(context.Context, Caller, ApplyRequest) (ApplyResult, error) {
	return notBuilt[ApplyResult]()
}

// UndoApply puts back what the last apply changed.
func (s *Service) UndoApply(context.Context, Caller, Target) (ApplyResult, error) {
	return notBuilt[ApplyResult]()
}

// Pull merges the project's changes into the sandbox.
func (s *Service) Pull(context.Context, Caller, PullRequest) (PullResult, error) {
	return notBuilt[PullResult]()
}

// List lists the project's sandboxes.
func (s *Service) List(context.Context, Caller, ListRequest) (ListResult, error) {
	return notBuilt[ListResult]()
}

// Create makes a sandbox.
func (s *Service) Create(context.Context, Caller, CreateRequest) (Sandbox, error) {
	return notBuilt[Sandbox]()
}

// Fork makes a sandbox from a checkpoint.
func (s *Service) Fork(context.Context, Caller, ForkRequest) (Sandbox, error) {
	return notBuilt[Sandbox]()
}

// Info describes a sandbox.
func (s *Service) Info(context.Context, Caller, Target) (Sandbox, error) { return notBuilt[Sandbox]() }

// Stop ends a sandbox's processes and keeps its files.
func (s *Service) Stop(context.Context, Caller, Target) (Sandbox, error) { return notBuilt[Sandbox]() }

// Start starts a sandbox.
func (s *Service) Start(context.Context, Caller, Target) (Sandbox, error) { return notBuilt[Sandbox]() }

// Destroy removes a sandbox and its history.
func (s *Service) Destroy(context.Context, Caller, DestroyRequest) (Sandbox, error) {
	return notBuilt[Sandbox]()
}

// Key computes a sandbox's key without reading any state.
func (s *Service) Key(context.Context, Caller, Target) (string, error) { return notBuilt[string]() }

// Preview opens a port.
func (s *Service) Preview(context.Context, Caller, PreviewRequest) (PreviewResult, error) {
	return notBuilt[PreviewResult]()
}

// CopyIn copies from the host into the sandbox.
func (s *Service) CopyIn(context.Context, Caller, CopyRequest) (CopyResult, error) {
	return notBuilt[CopyResult]()
}

// CopyOut copies from the sandbox to the host.
func (s *Service) CopyOut(context.Context, Caller, CopyRequest) (CopyResult, error) {
	return notBuilt[CopyResult]()
}

// CheckCommand judges a line and runs nothing. It needs no store.
func (s *Service) CheckCommand(context.Context, Caller, string) (policy.Verdict, error) {
	return notBuilt[policy.Verdict]()
}

// Approvals lists what waits for a person in the caller's project, oldest first.
func (s *Service) Approvals(context.Context, Caller) ([]gate.Approval, error) {
	return notBuilt[[]gate.Approval]()
}

// Approval returns one approval that waits, in any project.
func (s *Service) Approval(context.Context, Caller, string) (gate.Approval, error) {
	return notBuilt[gate.Approval]()
}

// Approve grants the approval with that id, and with always also records a rule. Only a User may.
func (s *Service) Approve(context.Context, Caller, string, bool) (gate.Approval, error) {
	return notBuilt[gate.Approval]()
}

// Deny refuses an approval. Only a User may.
func (s *Service) Deny(context.Context, Caller, string) (gate.Approval, error) {
	return notBuilt[gate.Approval]()
}

// Audit lists audit entries, oldest first.
func (s *Service) Audit(context.Context, Caller, AuditRequest) ([]audit.Entry, error) {
	return notBuilt[[]audit.Entry]()
}

// Pools lists the pools.
func (s *Service) Pools(context.Context, Caller) ([]Pool, error) { return notBuilt[[]Pool]() }

// GC runs the lifecycle's clean-up, prunes, and collects garbage.
func (s *Service) GC(context.Context, Caller, GCRequest) (GCResult, error) {
	return notBuilt[GCResult]()
}

// Verify reads the whole store back.
func (s *Service) Verify(context.Context, Caller) (store.VerifyReport, error) {
	return notBuilt[store.VerifyReport]()
}

// Watch calls each with every batch of file events until ctx ends, which is no error, or each fails.
// The first batch is empty, and says that watching has begun.
func (s *Service) Watch(_ context.Context, _ Caller, _ Target, _ func([]Event) error) error {
	return nil
}

// AddPool records a pool.
func (s *Service) AddPool(context.Context, Caller, Pool) error { return nil }

// RemovePool removes a pool. One that is in use needs force.
func (s *Service) RemovePool(_ context.Context, _ Caller, _ string, _ bool) error { return nil }

// HasProject reports whether a start in workDir finds a project.
func (s *Service) HasProject(string) bool { return true }

// Offer returns the state for an elicitation.
func (s *Service) Offer(context.Context, Caller, gate.Approval) (string, error) {
	return notBuilt[string]()
}

// Answer takes the reply to an elicitation.
func (s *Service) Answer(context.Context, Caller, gate.Approval, string, gate.Reply) (bool, error) {
	return notBuilt[bool]()
}

// Snapshots lists the named checkpoints.
func (s *Service) Snapshots(context.Context, Caller) (HistoryResult, error) {
	return notBuilt[HistoryResult]()
}

// Attachment reads a note or artifact.
func (s *Service) Attachment(context.Context, Caller, AttachmentRequest) (string, string, error) {
	return "", "", nil
}
