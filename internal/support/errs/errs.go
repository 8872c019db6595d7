// Package errs defines the few classes of failure that a user can meet.
//
// Code wraps a class with the operation, its subject and a remedy. A door translates it once, with
// [ClassOf]; an error that carries no class is [Internal].
package errs

import (
	"errors"
	"fmt"
	"syscall"
)

// A Class is a kind of failure. Its value is the code that results show.
type Class string

// The classes. Match them with [errors.Is].
const (
	InvalidArgument  Class = "invalid_argument"
	NotFound         Class = "not_found"
	Denied           Class = "denied"
	ApprovalRequired Class = "approval_required"
	Conflict         Class = "conflict"
	LimitExceeded    Class = "limit_exceeded"
	Unavailable      Class = "unavailable"
	Corrupt          Class = "corrupt"
	Internal         Class = "internal"
)

func (c Class) Error() string { return string(c) }

// Errorf returns an error of this class. The text is the message alone, and %w works as usual.
func (c Class) Errorf(format string, args ...any) error {
	return &classified{class: c, cause: fmt.Errorf(format, args...)}
}

type classified struct {
	class Class
	cause error
}

func (e *classified) Error() string   { return e.cause.Error() }
func (e *classified) Unwrap() []error { return []error{e.class, e.cause} }

// ClassOf returns the outermost class of err. A full or read-only disk is [Unavailable].
func ClassOf(err error) Class {
	if class, ok := errors.AsType[Class](err); ok {
		return class
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EROFS) {
		return Unavailable
	}
	return Internal
}
