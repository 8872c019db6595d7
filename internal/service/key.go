package service

import (
	"cmp"
	"context"
	"errors"

	"sandbox-mcp/internal/sandbox"
)

// KeyOf returns a sandbox's key, whether or not the sandbox exists.
func (s *Service) KeyOf(ctx context.Context, caller Caller, target Target) (string, error) {
	if key, err := s.Key(ctx, caller, target); !errors.Is(err, sandbox.ErrKeyNeedsStore) {
		return key, err
	}
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return "", err
	}
	ref := sandbox.Ref{Tenant: caller.Tenant, Name: cmp.Or(target.Sandbox, caller.Sandbox, DefaultSandbox)}
	return c.backend.manager.Key(ctx, c.loaded, ref, sandbox.Choices{})
}
