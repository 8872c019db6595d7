package workspace

import (
	"context"
	"errors"
	"fmt"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/record"
	"sandbox-mcp/internal/tree"
)

// A journalEntry describes the last write to a project. Its JSON form is part of the state format.
type journalEntry struct {
	Scope      string    `json:"scope"`
	Sandbox    string    `json:"sandbox"`
	Checkpoint string    `json:"checkpoint"` // the write counts once this exists
	From       tree.Hash `json:"from"`
	To         tree.Hash `json:"to"`
	OldBase    tree.Hash `json:"old_base"`
	NewBase    tree.Hash `json:"new_base"`
	Undo       bool      `json:"undo,omitempty"` // it took an apply back
	Done       bool      `json:"done,omitempty"`
}

// Only the local person has a project, so its journal belongs to no other tenant.
const projectTenant = ""

func (p *Project) journal() record.Table[journalEntry] {
	return record.NewTable[journalEntry](p.records, "apply")
}

// pin names the trees that the journal needs.
func (p *Project) pin() string { return "apply/" + p.id() }

// lock keeps other writers out of the project, and undoes a write that was interrupted. Take it after
// the thread's lease.
func (p *Project) lock(ctx context.Context, store checkpoint.Store, rules folder.Rules) (unlock func(), err error) {
	if unlock, err = p.records.Lock(ctx, "project/"+p.id(), record.Exclusive); err != nil {
		return nil, err
	}
	entry, err := p.journal().Get(ctx, projectTenant, p.id())
	if err == nil && entry != nil && !entry.Done {
		err = p.settle(ctx, store, rules, *entry)
	}
	if err != nil {
		unlock()
		return nil, err
	}
	return unlock, nil
}

// Recover ends a write whose process died: it stands if it was recorded, and is taken back if not.
// It waits for one that is still going.
func (p *Project) Recover(ctx context.Context, store checkpoint.Store, rules folder.Rules) error {
	entry, err := p.journal().Get(ctx, projectTenant, p.id())
	if err != nil || entry == nil || entry.Done {
		return err
	}
	unlock, err := p.lock(ctx, store, rules)
	if err == nil {
		unlock()
	}
	return err
}

// settle ends an open entry: the write stands if it was recorded, and is taken back if not.
func (p *Project) settle(ctx context.Context, store checkpoint.Store, rules folder.Rules, entry journalEntry) error {
	recorded, err := store.Get(ctx, entry.Checkpoint)
	if err != nil {
		return err
	}
	if recorded != nil {
		return p.finish(ctx, entry)
	}
	batch, err := store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close()
	if err := p.takeBack(ctx, batch, rules, entry); err != nil {
		return fmt.Errorf("an apply was interrupted, and taking it back failed: %w", err)
	}
	if !entry.Undo {
		return p.journal().Delete(ctx, projectTenant, p.id())
	}
	// The apply that was being undone stands again, and can be undone again.
	return p.finish(ctx, entry.inverse())
}

func (p *Project) takeBack(ctx context.Context, batch checkpoint.Batch, rules folder.Rules, entry journalEntry) error {
	// The staging folder may hold a save of the user's, and on a full disk the room that the old files need.
	p.mu.Lock()
	errSweep := p.index(p.path).Sweep(ctx)
	p.mu.Unlock()
	// A user whose save stopped the write may save again, and the next look leaves that file alone.
	for retries := 3; ; retries-- {
		seen, err := p.view(ctx, batch, viewOptions{rules: rules, known: entry.From, full: true})
		if err != nil {
			return err
		}
		target, err := revert(ctx, batch, entry.From, entry.To, seen.root)
		if err != nil {
			return err
		}
		err = p.write(ctx, projectRewrite(batch, seen.root, target, newBlindSpots(rules, seen.hidden)))
		if _, saved := errors.AsType[*ConflictError](err); !saved || retries == 0 {
			return errors.Join(errSweep, err)
		}
	}
}

func (p *Project) finish(ctx context.Context, entry journalEntry) error {
	entry.Done = true
	return p.journal().Put(ctx, projectTenant, p.id(), entry)
}

func (e journalEntry) inverse() journalEntry {
	e.From, e.To, e.OldBase, e.NewBase, e.Undo = e.To, e.From, e.NewBase, e.OldBase, !e.Undo
	return e
}

// projectRewrite never touches .git, and gives what it writes the current time.
func projectRewrite(objects checkpoint.Objects, from, to tree.Hash, blind blindSpots) rewrite {
	return rewrite{
		objects: objects, from: from, to: to,
		skip:     func(d tree.Delta) bool { return tree.InGit(d.Path) || blind.cover(d) },
		keepTime: func(tree.Delta) bool { return false },
	}
}

// A transaction is a write to the project, and the checkpoint that makes it count.
type transaction struct {
	store    checkpoint.Store
	batch    checkpoint.Batch
	rules    folder.Rules
	entry    journalEntry
	keepTime func(tree.Delta) bool // may be nil
	record   func(ctx context.Context) error
}

// transact carries out all of a transaction or none. The caller holds the lock.
func (p *Project) transact(ctx context.Context, tx transaction) error {
	entry := tx.entry
	change := projectRewrite(tx.batch, entry.From, entry.To, newBlindSpots(folder.Rules{}, nil))
	if tx.keepTime != nil {
		change.keepTime = tx.keepTime
	}
	// Whichever way the write ends, the store must be able to give both sides.
	err := change.ops(ctx, func(op folder.Op) (err error) {
		for _, e := range []tree.Entry{op.Old, op.New} {
			if e.Kind == tree.File && err == nil {
				err = tx.batch.CheckBlob(ctx, e.Hash)
			}
		}
		if errs.ClassOf(err) == errs.Corrupt {
			return fmt.Errorf("the stored content of %q is damaged, so nothing was written: %w", op.Path, err)
		}
		return err
	})
	if err != nil {
		return err
	}
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := tx.store.Pin(ctx, p.pin(), []tree.Hash{entry.From, entry.To, entry.OldBase, entry.NewBase}, tx.batch); err != nil {
		return err
	}
	if err := p.journal().Put(ctx, projectTenant, p.id(), entry); err != nil {
		return err
	}
	if err = p.write(ctx, change); err == nil {
		err = tx.record(ctx)
	}
	if err != nil {
		return errors.Join(err, p.settle(ctx, tx.store, tx.rules, entry))
	}
	_ = p.finish(ctx, entry) // The write counts already, and the next lock finds that out.
	return nil
}
