package checkpoint

import (
	"fmt"

	"sandbox-mcp/internal/support/errs"
)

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
