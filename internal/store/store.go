// Package store keeps checkpoints, records and the audit log: in SQLite and pack files in the state
// folder, or in PostgreSQL and S3.
package store

import (
	"context"
	"time"

	"sandbox-mcp/internal/audit"
	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/record"
)

// Options say where a store is. Only Dir is needed.
type Options struct {
	Dir      string // the state folder; the store keeps to its subfolder "store"
	Database string // "" for SQLite, or postgres://…
	Blobs    string // "" for files, or s3://BUCKET[/PREFIX]?endpoint=URL&region=NAME

	Now           func() time.Time // in place of the database's clock
	LeaseDuration time.Duration    // 120 s if zero
	RenewAfter    time.Duration    // three eighths of LeaseDuration if zero
	AuditEntries  int              // how many to keep for each tenant; 100,000 if zero
}

// A Store is safe for parallel use, and any number of processes can open the same one.
type Store struct{}

// Open opens a store, and creates it if it is new.
func Open(_ context.Context, _ Options) (*Store, error) {
	return nil, errs.Unavailable.Errorf("no storage back end is built in")
}

// Checkpoints returns a tenant's view of the checkpoints. It costs nothing.
func (s *Store) Checkpoints(_ string) checkpoint.Store { return nil }

// Records returns the shared records, locks and clock.
func (s *Store) Records() record.Store { return nil }

// Audit returns the audit log.
func (s *Store) Audit() audit.Log { return nil }

// Ping checks that the database and the blobs can be reached.
func (s *Store) Ping(_ context.Context) error { return nil }

// Close releases every lease and lock. It can be repeated.
func (s *Store) Close() error { return nil }

// GCOptions steer [Store.GC].
type GCOptions struct {
	Grace  time.Duration // objects stored more recently than this stay
	DryRun bool
}

// A GCReport says what was removed, or with DryRun what would be.
type GCReport struct {
	DryRun     bool  `json:"dry_run,omitempty"`
	Objects    int   `json:"objects"`
	Packs      int   `json:"packs"`     // removed or rewritten
	Leftovers  int   `json:"leftovers"` // files of processes that died
	FreedBytes int64 `json:"freed_bytes"`
}

// GC removes every tenant's objects that no checkpoint or pin reaches. It waits for open batches,
// and gives errs.Corrupt for a damaged store.
func (s *Store) GC(_ context.Context, _ GCOptions) (GCReport, error) { return GCReport{}, nil }

// Tidy is GC for a server's timer. It never waits, and does nothing if any process tidied within the
// last hour, or if nothing was dropped since.
func (s *Store) Tidy(_ context.Context, _ time.Duration) (GCReport, error) { return GCReport{}, nil }

// A VerifyReport says what was checked. The store is whole if Damage is empty.
type VerifyReport struct {
	Checkpoints int      `json:"checkpoints"`
	Objects     int      `json:"objects"`
	Bytes       int64    `json:"bytes"`
	Damage      []Damage `json:"damage,omitempty"`
}

// A Damage is one thing that is missing or not as it was stored.
type Damage struct {
	Tenant      string   `json:"tenant,omitempty"`
	Kind        string   `json:"kind"`    // blob, tree, checkpoint, thread, pin, record or database
	Subject     string   `json:"subject"` // its hash, id or name
	Problem     string   `json:"problem"`
	Path        string   `json:"path,omitempty"`        // one place where a checkpoint has it
	Checkpoints []string `json:"checkpoints,omitempty"` // those that cannot be restored in full
}

// Verify reads everything back. Damage is in the report; an error means that it could not finish.
func (s *Store) Verify(_ context.Context) (VerifyReport, error) { return VerifyReport{}, nil }

// DiskUse returns the bytes that the database and the packs take.
func (s *Store) DiskUse(_ context.Context) (int64, error) { return 0, nil }

// ThreadUse returns the stored bytes that a thread's checkpoints added. Content that another thread
// stored first counts there.
func (s *Store) ThreadUse(_ context.Context, _, _ string) (int64, error) { return 0, nil }
