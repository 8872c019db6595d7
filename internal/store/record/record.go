// Package record is the contract for small shared state: sandboxes, approvals, tokens and the like.
// Every process that opens the same store sees the same records, locks and clock.
package record

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"sandbox-mcp/internal/support/errs"
)

// A Key names one record. A tenant's records are invisible under any other tenant.
type Key struct {
	Kind   string
	Tenant string // "" for the one person who uses a local server
	ID     string
}

// A Row is a stored record.
type Row struct {
	Key
	Value []byte
}

// A Store keeps records durably. A store that cannot be reached gives [errs.Unavailable].
type Store interface {
	// Get returns a record's value, or nil if there is none.
	Get(ctx context.Context, key Key) ([]byte, error)

	// List returns the tenant's records of a kind whose id starts with prefix.ID, in byte order.
	// If some are damaged it returns the others, and errs.Corrupt.
	List(ctx context.Context, prefix Key) ([]Row, error)

	// ListAll returns every tenant's records of a kind. It is for limits and clean-up.
	ListAll(ctx context.Context, kind string) ([]Row, error)

	// Update replaces a record atomically with what change returns. A nil value, in or out, is no
	// record. If change fails nothing is written. It may run more than once, and must not use the store.
	// A damaged record comes in as an empty value, so that it can be replaced or deleted.
	Update(ctx context.Context, key Key, change func(old []byte) ([]byte, error)) error

	// Lock takes the named lock across processes, waiting until ctx ends. Any number of shared
	// holders exclude an exclusive one. A lock ends with its process, and unlock can be repeated.
	Lock(ctx context.Context, name string, mode LockMode) (unlock func(), err error)

	// TryLock is Lock without the wait. It returns a nil unlock if the lock is taken.
	TryLock(ctx context.Context, name string, mode LockMode) (unlock func(), err error)

	// Now returns the time on the store's clock, which all expiries use.
	Now(ctx context.Context) (time.Time, error)
}

// A LockMode says whether a lock admits other holders.
type LockMode bool

// The lock modes.
const (
	Exclusive LockMode = false
	Shared    LockMode = true
)

// A Table gives typed access to one kind of record, stored as JSON.
type Table[T any] struct {
	store Store
	kind  string
}

// NewTable returns the table. The kind and T's JSON names are part of the state format.
func NewTable[T any](store Store, kind string) Table[T] { return Table[T]{store: store, kind: kind} }

// Get returns the record, or nil if there is none.
func (t Table[T]) Get(ctx context.Context, tenant, id string) (*T, error) {
	raw, err := t.store.Get(ctx, Key{t.kind, tenant, id})
	if err != nil {
		return nil, err
	}
	return t.decode(id, raw)
}

// List returns the tenant's records whose id starts with prefix, in byte order of the ids.
func (t Table[T]) List(ctx context.Context, tenant, prefix string) ([]T, error) {
	return t.decodeRows(t.store.List(ctx, Key{t.kind, tenant, prefix}))
}

// ListAll returns every tenant's records.
func (t Table[T]) ListAll(ctx context.Context) ([]T, error) {
	return t.decodeRows(t.store.ListAll(ctx, t.kind))
}

// Update is [Store.Update] on typed values.
func (t Table[T]) Update(ctx context.Context, tenant, id string, change func(old *T) (*T, error)) error {
	return t.store.Update(ctx, Key{t.kind, tenant, id}, func(raw []byte) ([]byte, error) {
		old, err := t.decode(id, raw)
		if err != nil {
			return nil, err
		}
		value, err := change(old)
		if err != nil || value == nil {
			return nil, err
		}
		return t.encode(id, value)
	})
}

// Put stores a record, whatever was there.
func (t Table[T]) Put(ctx context.Context, tenant, id string, value T) error {
	return t.store.Update(ctx, Key{t.kind, tenant, id}, func([]byte) ([]byte, error) { return t.encode(id, &value) })
}

// Delete removes a record. Deleting one that does not exist succeeds.
func (t Table[T]) Delete(ctx context.Context, tenant, id string) error {
	return t.store.Update(ctx, Key{t.kind, tenant, id}, func([]byte) ([]byte, error) { return nil, nil })
}

func (t Table[T]) encode(id string, value *T) ([]byte, error) {
	raw, err := json.Marshal(value)
	if err != nil {
		return nil, fmt.Errorf("encode %s record %q: %w", t.kind, id, err)
	}
	return raw, nil
}

func (t Table[T]) decode(id string, raw []byte) (*T, error) {
	if raw == nil {
		return nil, nil
	}
	value := new(T)
	if err := json.Unmarshal(raw, value); err != nil {
		return nil, errs.Corrupt.Errorf("the %s record %q is damaged: %w; run `sandbox-mcp verify`", t.kind, id, err)
	}
	return value, nil
}

func (t Table[T]) decodeRows(rows []Row, err error) ([]T, error) {
	values := make([]T, 0, len(rows))
	for _, row := range rows {
		value, errRow := t.decode(row.ID, row.Value)
		err = errors.Join(err, errRow)
		if value != nil {
			values = append(values, *value)
		}
	}
	return values, err
}
