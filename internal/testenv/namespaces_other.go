//go:build !linux

package testenv

import "errors"

func probeNamespaces() error { return errors.ErrUnsupported }
