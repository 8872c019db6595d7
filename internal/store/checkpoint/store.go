package checkpoint

import (
	"context"
	"fmt"
	"io"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// Objects reads blobs and trees, which are separate namespaces. It is safe for parallel use.
// An object that is missing or damaged is errs.Corrupt, since hashes come from stored trees.
type Objects interface {
	tree.Source

	// OpenBlob streams a blob. A damaged one fails here, or in Read in place of io.EOF, so do not act
	// on the bytes before the end.
	OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error)

	// CheckBlob reads a blob to its end to see that it is whole.
	CheckBlob(ctx context.Context, hash tree.Hash) error
}

// A Batch collects objects, which become durable together, and reads back those and the store's.
// It is safe for parallel use, but a commit must not overlap with a Put.
//
// Until Close, no process collects the tenant's garbage: what the store has, it keeps. So hold a batch
// open while reading a state that no checkpoint or pin refers to.
type Batch interface {
	Objects

	// HasBlob reports whether the batch or the store has a blob, and its size. One that is known to
	// be damaged counts as absent, and PutBlob then stores it afresh.
	HasBlob(ctx context.Context, hash tree.Hash) (size int64, ok bool, err error)

	// HasTree reports whether the batch or the store has a tree, and with it everything beneath.
	HasTree(ctx context.Context, hash tree.Hash) (bool, error)

	// PutBlob hashes and stores all that r gives, in bounded memory. If r fails nothing is stored.
	PutBlob(ctx context.Context, r io.Reader) (hash tree.Hash, size int64, err error)

	// PutFirst is PutBlob for the first version of a file, of about the expected size. It is faster and takes more
	// room, which suits the first copy of a project.
	PutFirst(ctx context.Context, r io.Reader, expected int64) (hash tree.Hash, size int64, err error)

	// PutBytes is PutBlob for content that is in memory. It does not keep data.
	PutBytes(ctx context.Context, data []byte) (tree.Hash, error)

	// PutTree stores a tree. The caller vouches that the batch or the store has everything beneath it.
	// An illegal name, order or size is [ErrInvalidEntry].
	PutTree(ctx context.Context, t tree.Tree) (tree.Hash, error)

	// Commit makes the objects so far durable. The batch stays open, and can be committed again.
	Commit(ctx context.Context) error

	// Close drops what was not committed. It can be repeated.
	Close() error
}

// A Store is one tenant's part of the checkpoint store: another tenant's histories, ids, pins and objects do not exist
// in it. A store that cannot be reached or written gives errs.Unavailable.
type Store interface {
	Objects

	// Begin opens a batch. It is cheap enough for every edit.
	Begin(ctx context.Context) (Batch, error)

	// Get returns a checkpoint of any history, or nil.
	Get(ctx context.Context, id string) (*Checkpoint, error)

	// Head returns the history's newest checkpoint, or nil.
	Head(ctx context.Context, history string) (*Checkpoint, error)

	// Labelled returns the checkpoint with that label that is nearest to the history's head, or nil.
	Labelled(ctx context.Context, history, label string) (*Checkpoint, error)

	// Recent returns the head and its ancestors, newest first, at most n in all.
	Recent(ctx context.Context, history string, n int) ([]Checkpoint, error)

	// Walk is Recent with one checkpoint in memory at a time. It ends when visit, which must not use the store, returns false.
	Walk(ctx context.Context, history string, n int, visit func(Checkpoint) (more bool)) error

	// List returns all of a history by creation time, then by id in byte order.
	List(ctx context.Context, history string) ([]Checkpoint, error)

	// Append makes c the head of its history and commits batch, which may be nil, in one step.
	// It refuses, in this order, with [ErrInvalidID], [ErrInvalidEntry] (also for a root, base or
	// artifact that is not stored), [ErrWriterLost], [ErrDuplicateID], [ErrStaleHead] and
	// [ErrParentMismatch]. An empty history's head is "". After a refusal the batch can be used again.
	Append(ctx context.Context, c Checkpoint, expectedHead string, lease Lease, batch Batch) error

	// Fork starts a history with a parentless [ForkRoot] that has the files, base, conversation and
	// artifacts of the checkpoint from, and is AutoPullPaused. It refuses with [ErrWriterLost], errs.NotFound, or
	// [ErrStaleHead] if the history is not empty.
	Fork(ctx context.Context, from, history string, lease Lease) (*Checkpoint, error)

	// DeleteHead moves the head to its parent. It refuses with [ErrWriterLost], then [ErrNotHead].
	DeleteHead(ctx context.Context, history, id string, lease Lease) error

	// DeleteHistory removes all of a history's checkpoints. Deleting an empty history succeeds.
	DeleteHistory(ctx context.Context, history string, lease Lease) error

	// Prune drops old checkpoints and returns their ids, oldest first. Each survivor's parent becomes
	// its nearest surviving ancestor. If that is a new one, ParentPruned is set and Edited cleared. A checkpoint sees no
	// other change.
	Prune(ctx context.Context, history string, lease Lease, rule PruneRule) ([]string, error)

	// Pin names a set of trees that garbage collection keeps, in place of the last set of that name,
	// and commits batch, which may be nil, in the same step. No roots removes the pin.
	Pin(ctx context.Context, name string, roots []tree.Hash, batch Batch) error

	// Pinned returns the roots of a pin in the order given, or none.
	Pinned(ctx context.Context, name string) ([]tree.Hash, error)

	// Size returns the stored bytes of all checkpoints and objects, with the garbage that is not collected yet.
	Size(ctx context.Context) (int64, error)

	// Collect frees the garbage now, however new it is. It does nothing while a batch stays open, or while the store
	// may be a copy.
	Collect(ctx context.Context) error

	// BlobReferences counts, for each blob key, the checkpoints whose files or artifacts use it, in
	// byte order of the keys. It walks every checkpoint.
	BlobReferences(ctx context.Context) ([]Reference, error)

	// AcquireWriter takes the history's lease, or gives [ErrWriterConflict] while another is live.
	// The lease of a process that died is free at once.
	AcquireWriter(ctx context.Context, history string) (Lease, error)

	// AwaitWriter waits for the history's lease until ctx ends. The lease then renews itself until it
	// is released.
	AwaitWriter(ctx context.Context, history string) (Lease, error)
}

// A Lease is the right to write one history. It is safe for parallel use.
type Lease interface {
	Terms() Terms

	// Renew moves the expiry to now plus the duration, or gives [ErrWriterLost].
	Renew(ctx context.Context) error

	// Release ends the lease. It can be repeated, and leaves a successor alone. If the store cannot
	// be told, the lease is free all the same for this process, and for others once it expires.
	Release()
}

// Terms describe a lease as of its last renewal.
type Terms struct {
	History    string
	Fence      int64 // higher than that of every earlier lease of the history
	Expires    time.Time
	RenewAfter time.Time
}

// A PruneRule says which checkpoints are old. A zero field sets no bound.
//
// No rule drops the head, a checkpoint with a label, one whose reason is [Named], [Initial], [Setup]
// or [ForkRoot], the parent of a [Setup], the latest [Restore] or its undo, or the latest [Pull] or [Apply].
type PruneRule struct {
	MaxAge     time.Duration
	MaxBytes   int64 // of stored objects that only droppable checkpoints keep; the oldest go first
	KeepRecent int   // this many of the newest stay, whatever their age and size
}

// A Reference is the number of checkpoints that use a blob key.
type Reference struct {
	Key        string
	References int
}

// A Code says why a store refused a call. Match it with [errors.Is].
type Code string

// The codes. The first two come with [errs.InvalidArgument], and the others with [errs.Conflict].
const (
	ErrInvalidID      Code = "SANDBOX_SNAPSHOT_INVALID_ID"
	ErrInvalidEntry   Code = "SANDBOX_SNAPSHOT_INVALID_ENTRY"
	ErrWriterLost     Code = "SANDBOX_SNAPSHOT_WRITER_LOST"
	ErrWriterConflict Code = "SANDBOX_SNAPSHOT_WRITER_CONFLICT"
	ErrDuplicateID    Code = "SANDBOX_SNAPSHOT_DUPLICATE_ID"
	ErrStaleHead      Code = "SANDBOX_SNAPSHOT_STALE_HEAD"
	ErrParentMismatch Code = "SANDBOX_SNAPSHOT_PARENT_MISMATCH"
	ErrNotHead        Code = "SANDBOX_SNAPSHOT_NOT_HEAD"
)

func (c Code) Error() string { return string(c) }

// Errorf returns an error that carries this code and its class.
func (c Code) Errorf(format string, args ...any) error {
	class := errs.Conflict
	if c == ErrInvalidID || c == ErrInvalidEntry {
		class = errs.InvalidArgument
	}
	return class.Errorf("%s (%w)", fmt.Sprintf(format, args...), c)
}
