package proc

import "errors"

// Only the provider local runs a guest on macOS, and it gets no quota.

func limitFileSize(int, uint64)                    {}
func refuseFallocate() error                       { return errors.ErrUnsupported }
func openFiles(int) []string                       { return nil }
func readMemory(int, bool) (private, shared int64) { return 0, 0 }
func machineMemory() (total, available int64)      { return 0, 0 }
