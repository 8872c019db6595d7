package service

import (
	"context"
	"fmt"
	"sync"

	"sandbox-mcp/internal/store/record"
)

// clients tells every process which MCP clients are connected. Each holds a lock, which ends with its
// server even after a kill.
type clients struct {
	records record.Store

	mu   sync.Mutex
	held map[string]func()
}

func clientLock(id string) string { return "client/" + id }

func (c *clients) join(ctx context.Context, id string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id == "" || c.held[id] != nil {
		return nil
	}
	unlock, err := c.records.Lock(ctx, clientLock(id), record.Shared)
	if err != nil {
		return fmt.Errorf("register the client: %w", err)
	}
	c.held[id] = unlock
	return nil
}

func (c *clients) leave(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if unlock := c.held[id]; unlock != nil {
		unlock()
		delete(c.held, id)
	}
}

func (c *clients) connected(ctx context.Context, id string) (bool, error) {
	unlock, err := c.records.TryLock(ctx, clientLock(id), record.Exclusive)
	if unlock != nil {
		unlock()
	}
	return unlock == nil && err == nil, err
}
