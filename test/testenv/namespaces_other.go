//go:build !linux

package testenv

import "errors"

func probeNamespaces() error { return errors.ErrUnsupported }

// GoOffline does nothing here, so [NeedOffline] ends its test.
func GoOffline() {}
