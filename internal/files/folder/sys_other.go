//go:build !linux

package folder

import "time"

// fileClock returns a time no later than that which the kernel would put on a file now.
func fileClock() int64 { return time.Now().Add(-20 * time.Millisecond).UnixNano() }

func copyInKernel(_, _ int, _ int64) (bool, error) { return false, nil }
