//go:build !linux

package watch

import (
	"errors"
	"os"
)

func newBarrier() (*os.File, error) { return nil, errors.ErrUnsupported }

func allowance(string) (int, error) { return 0, ErrUnsupported }
