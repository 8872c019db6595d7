package provider

import (
	"context"
	"io"
	"math"
	"path/filepath"
	"strings"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// This file has what more than one provider needs to carry out the contract.

// CPUPeriod is the period of [CPUQuota], in microseconds.
const CPUPeriod = 100_000

// CPUQuota returns the cgroup quota for a number of processors, and at least the smallest that the kernel takes.
func CPUQuota(cpus float64) int64 { return max(int64(math.Round(cpus*CPUPeriod)), 1000) }

// Report calls Progress if it is set.
func (s Spec) Report(step string, done, total int64) {
	if s.Progress != nil {
		s.Progress(step, done, total)
	}
}

// InWorkspace returns an entry of ReadOnly as a path relative to the workspace.
func (s Spec) InWorkspace(path string) (string, error) {
	name := filepath.Clean(path)
	for _, top := range []string{s.Root, s.Bind} {
		if top != "" {
			name = strings.TrimPrefix(name, top+"/")
		}
	}
	if !filepath.IsLocal(name) || name == "." {
		return "", errs.InvalidArgument.Errorf("the read-only path %s is not in the workspace", path)
	}
	return name, nil
}

// CallOnce makes one call on a new stream to a guest, and closes the stream.
func CallOnce[Req, Res any](ctx context.Context, stream io.ReadWriteCloser, method wire.Method[Req, Res], request Req) (Res, error) {
	session, err := wire.Connect(ctx, stream)
	if err != nil {
		return *new(Res), err
	}
	defer session.Close()
	return method.Call(ctx, session, request)
}

// Sleep waits between two polls of an engine. It fails if ctx ends first.
func Sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-time.After(length):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
