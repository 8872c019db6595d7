package service

import (
	"context"
	"errors"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/workspace"
)

// An unsaved record says that a workspace is past a limit, and so has changes that no checkpoint holds. Whoever reads
// only checkpoints would otherwise take an old state for the present one. Its JSON form is part of the state format.
type unsaved struct {
	Head   string `json:"head"` // the record holds for as long as this is the newest checkpoint
	Reason string `json:"reason"`
}

func (b *backend) unsavedTable() record.Table[unsaved] {
	return record.NewTable[unsaved](b.store.Records(), "unsaved")
}

// noteUnsaved keeps a sandbox's record in step with how a checkpoint ended. To cost a command nothing, it looks for a
// record to delete only the first time, and after it has written one. It drops errors, since the call itself reports the
// limit, and the next call tries again.
func (b *backend) noteUnsaved(ctx context.Context, conn *sandbox.Conn, failure error, masker *mask.Masker) {
	table := b.unsavedTable()
	limit, over := errors.AsType[*workspace.LimitError](failure)
	if _, known := b.saved.Load(conn.History); !over && (known || failure != nil) {
		return
	}
	old, err := table.Get(ctx, conn.Tenant, conn.History)
	switch {
	case over:
		b.saved.Delete(conn.History)
		if now := (unsaved{limit.Head, masker.Mask(limit.ForPerson())}); old == nil || *old != now {
			_ = table.Put(ctx, conn.Tenant, conn.History, now)
		}
	case err == nil && old == nil, table.Delete(ctx, conn.Tenant, conn.History) == nil:
		b.saved.Store(conn.History, true)
	}
}

// forgetUnsaved drops the record of a sandbox that was removed. One that stays behind names no head, and so is harmless.
func (b *backend) forgetUnsaved(ctx context.Context, info sandbox.Info) {
	b.saved.Delete(info.History)
	if old, _ := b.unsavedTable().Get(ctx, info.Tenant, info.History); old != nil {
		_ = b.unsavedTable().Delete(ctx, info.Tenant, info.History)
	}
}
