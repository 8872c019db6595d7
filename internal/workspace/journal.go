package workspace

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// Each write to a project has a number. The journal holds the one that is going on, or else the last one's
// number. Once a write counts it goes into the log, from which it can be undone, and from which each sandbox
// brings its base up to date.

const (
	// The log holds this many writes. Those of a sandbox that was removed stay for a while.
	maxLogged        = 500
	keepAfterRemoval = 7 * 24 * time.Hour
)

// A journalEntry describes one write to a project. Its JSON form is part of the state format.
type journalEntry struct {
	Number     int64     `json:"number,omitempty"` // 0 in format 1
	At         time.Time `json:"at,omitzero"`
	Scope      string    `json:"scope,omitempty"`
	Sandbox    string    `json:"sandbox,omitempty"`
	Lineage    lineage   `json:"lineage,omitzero"`
	Checkpoint string    `json:"checkpoint,omitempty"` // an apply counts once this exists

	// Each pair holds only the paths in which it differs, and the git folders that the write is about.
	From    tree.Hash `json:"from,omitzero"`
	To      tree.Hash `json:"to,omitzero"`
	OldBase tree.Hash `json:"old_base,omitzero"`
	NewBase tree.Hash `json:"new_base,omitzero"`

	Head     string        `json:"head,omitempty"` // the commit that the old base had checked out
	Moves    gitrepo.Moves `json:"moves,omitempty"`
	BaseGits []string      `json:"base_gits,omitempty"` // the git folders whose refs differ between the bases

	Undo   bool  `json:"undo,omitempty"` // it takes the apply with the number Undoes back
	Undoes int64 `json:"undoes,omitempty"`
	Done   bool  `json:"done,omitempty"`
}

// Only the local person has a project, so its journal belongs to no other tenant.
const projectTenant = ""

func (p *Project) journal() record.Table[journalEntry] {
	return record.NewTable[journalEntry](p.records, "apply")
}

func (p *Project) log() record.Table[journalEntry] {
	return record.NewTable[journalEntry](p.records, "applied")
}

func (p *Project) logID(number int64) string { return fmt.Sprintf("%s/%012d", p.id(), number) }

// pin names the trees that a write needs.
func (p *Project) pin(number int64) string { return "apply/" + p.logID(number) }

// An applyLog lists a project's writes, oldest first.
type applyLog []journalEntry

func (p *Project) readLog(ctx context.Context) (applyLog, error) {
	return p.log().List(ctx, projectTenant, p.id()+"/")
}

// notUndone returns the applies that were not undone.
func (l applyLog) notUndone() (applies applyLog) {
	for _, e := range l {
		if e.Undo {
			applies = slices.DeleteFunc(applies, func(apply journalEntry) bool { return apply.Number == e.Undoes })
		} else {
			applies = append(applies, e)
		}
	}
	return applies
}

// lastNumber returns the number of the last write that counts.
func (p *Project) lastNumber(ctx context.Context) (int64, error) {
	entry, err := p.journal().Get(ctx, projectTenant, p.id())
	switch {
	case err != nil || entry == nil:
		return 0, err
	case entry.Done:
		return entry.Number, nil
	default:
		return max(entry.Number-1, 0), nil
	}
}

// lock keeps other writers out of the project, and settles a write that was interrupted. Take it after
// the history's lease.
func (p *Project) lock(ctx context.Context, store checkpoint.Store, rules folder.Rules) (unlock func(), err error) {
	if unlock, err = p.records.Lock(ctx, "project/"+p.id(), record.Exclusive); err != nil {
		return nil, err
	}
	entry, err := p.journal().Get(ctx, projectTenant, p.id())
	switch {
	case err != nil || entry == nil:
	case entry.Number == 0 && entry.Checkpoint != "":
		err = p.migrate(ctx, store, rules, *entry)
	case !entry.Done:
		_, err = p.finishOrRollBack(ctx, store, rules, *entry)
	}
	if err != nil {
		unlock()
		return nil, err
	}
	return unlock, nil
}

// migrate moves the one write that format 1 keeps into the log. Every base has taken account of it.
func (p *Project) migrate(ctx context.Context, store checkpoint.Store, rules folder.Rules, entry journalEntry) error {
	recorded, err := store.Get(ctx, entry.Checkpoint)
	counts := entry.Done || recorded != nil
	if err == nil && !counts {
		err = p.rollBack(ctx, store, rules, entry)
	}
	if err != nil {
		return err
	}
	stands := counts != entry.Undo
	if recorded == nil && entry.Undo {
		recorded, err = store.Head(ctx, History{Scope: entry.Scope, Name: entry.Sandbox}.ID())
	}
	if recorded != nil {
		entry.Lineage, err = History{Store: store}.lineageOf(ctx, recorded)
	}
	if err != nil {
		return err
	}
	if entry.Undo {
		entry.From, entry.To, entry.OldBase, entry.NewBase, entry.Undo = entry.To, entry.From, entry.NewBase, entry.OldBase, false
	}
	entry.At = time.Now()
	if stands {
		if err := store.Pin(ctx, p.pin(0), entry.trees(), nil); err != nil {
			return err
		}
		if err := p.log().Put(ctx, projectTenant, p.logID(0), entry); err != nil {
			return err
		}
	}
	if err := p.closeJournal(ctx, 0); err != nil {
		return err
	}
	return store.Pin(ctx, "apply/"+p.id(), nil, nil)
}

func (e journalEntry) trees() []tree.Hash { return []tree.Hash{e.From, e.To, e.OldBase, e.NewBase} }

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

// finishOrRollBack ends an open entry. The write stands if it was recorded, or has moved its branches, and is taken back if not.
func (p *Project) finishOrRollBack(ctx context.Context, store checkpoint.Store, rules folder.Rules, entry journalEntry) (stands bool, _ error) {
	recorded, errRecorded := store.Get(ctx, entry.Checkpoint)
	logged, errLogged := p.log().Get(ctx, projectTenant, p.logID(entry.Number))
	err := errors.Join(errRecorded, errLogged)
	stands = recorded != nil || logged != nil
	if err == nil && !stands && len(entry.Moves) > 0 {
		stands, err = entry.Moves.FinishOrRollBack(ctx, p.path)
	}
	switch {
	case err != nil:
		return false, err
	case stands:
		return true, p.finish(ctx, store, entry)
	}
	if err := p.rollBack(ctx, store, rules, entry); err != nil {
		return false, fmt.Errorf("an apply was interrupted, and taking it back failed: %w", err)
	}
	entry.Moves.Refresh(ctx, p.path)
	if err := p.closeJournal(ctx, entry.Number-1); err != nil {
		return false, err
	}
	return false, store.Pin(ctx, p.pin(entry.Number), nil, nil)
}

func (p *Project) rollBack(ctx context.Context, store checkpoint.Store, rules folder.Rules, entry journalEntry) error {
	batch, err := store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close()
	// The staging folder may hold a save of the user's, and on a full disk the room that the old files need.
	p.mu.Lock()
	errSweep := p.index(p.path).Sweep(ctx)
	p.mu.Unlock()
	// A user whose save stopped the write may save again, and the next look leaves that file alone.
	for retries := 3; ; retries-- {
		project, err := p.scanInto(ctx, batch, projectScanOptions{rules: rules, full: true})
		if err != nil {
			return err
		}
		target, err := revert(ctx, batch, entry.From, entry.To, project.root)
		if err != nil {
			return err
		}
		err = p.write(ctx, projectRewrite(batch, project.root, target, newExclusions(rules, project.hidden)))
		if _, saved := errors.AsType[*ConflictError](err); !saved || retries == 0 {
			return errors.Join(errSweep, err)
		}
	}
}

// finish moves a write that counts into the log, and drops from there what is too old.
func (p *Project) finish(ctx context.Context, store checkpoint.Store, entry journalEntry) error {
	entry.Moves.Refresh(ctx, p.path) // While the journal is open, the next command waits for git to drop its lock.
	if err := p.log().Put(ctx, projectTenant, p.logID(entry.Number), entry); err != nil {
		return err
	}
	if err := p.closeJournal(ctx, entry.Number); err != nil {
		return err
	}
	all, err := p.readLog(ctx)
	for i := 0; i < len(all)-1 && err == nil; i++ {
		if len(all)-i <= maxLogged {
			if time.Since(all[i].At) < keepAfterRemoval {
				break
			}
			var first *checkpoint.Checkpoint
			if first, err = store.Get(ctx, all[i].Lineage.First); err != nil || first != nil {
				continue
			}
		}
		if err = p.log().Delete(ctx, projectTenant, p.logID(all[i].Number)); err == nil {
			err = store.Pin(ctx, p.pin(all[i].Number), nil, nil)
		}
	}
	return err
}

func (p *Project) closeJournal(ctx context.Context, last int64) error {
	return p.journal().Put(ctx, projectTenant, p.id(), journalEntry{Number: last, Done: true})
}

// projectRewrite never touches .git, and gives what it writes the current time.
func projectRewrite(objects checkpoint.Objects, from, to tree.Hash, excluded exclusions) rewrite {
	return rewrite{
		objects: objects, from: from, to: to,
		skip:     func(d tree.Delta) bool { return tree.InGit(d.Path) || excluded.match(d) },
		keepTime: func(tree.Delta) bool { return false },
	}
}

// A projectWrite is a write to the project's files and branches, and the record that makes it count.
type projectWrite struct {
	store    checkpoint.Store
	batch    checkpoint.Batch
	rules    folder.Rules
	entry    journalEntry          // with whole states, and no number yet
	keepTime func(tree.Delta) bool // may be nil
	publish  func() error          // gives the project the objects that the moves need; may be nil
	record   func(ctx context.Context, entry journalEntry) error
}

// writeJournaled carries out all of a transaction or none. The caller holds the lock.
func (p *Project) writeJournaled(ctx context.Context, tx projectWrite) error {
	entry := tx.entry
	change := projectRewrite(tx.batch, entry.From, entry.To, newExclusions(folder.Rules{}, nil))
	if tx.keepTime != nil {
		change.keepTime = tx.keepTime
	}
	// Whichever way the write ends, the store must be able to give both sides.
	writes := false
	err := change.ops(ctx, func(op folder.Op) (err error) {
		writes = true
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
	var moved []string
	for _, m := range entry.Moves {
		moved = append(moved, m.GitDir)
	}
	var errFiles, errBase error
	entry.From, entry.To, errFiles = onlyDifferences(ctx, tx.batch, entry.From, entry.To, moved)
	entry.OldBase, entry.NewBase, errBase = onlyDifferences(ctx, tx.batch, entry.OldBase, entry.NewBase, entry.BaseGits)
	last, err := p.lastNumber(ctx)
	if err := errors.Join(errFiles, errBase, err); err != nil {
		return err
	}
	entry.Number, entry.At = last+1, time.Now()

	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := tx.store.Pin(ctx, p.pin(entry.Number), entry.trees(), tx.batch); err != nil {
		return err
	}
	if err := p.journal().Put(ctx, projectTenant, p.id(), entry); err != nil {
		return err
	}
	if writes {
		err = p.write(ctx, change)
	}
	if err == nil && tx.publish != nil {
		err = tx.publish()
	}
	if err == nil {
		err = entry.Moves.Make(ctx, p.path)
	}
	if err == nil {
		err = tx.record(ctx, entry)
	}
	if err == nil {
		_ = p.finish(ctx, tx.store, entry) // The write counts already, and the next lock finds that out.
	} else if stands, errSettle := p.finishOrRollBack(ctx, tx.store, tx.rules, entry); !stands {
		return errors.Join(err, errSettle)
	}
	return nil
}
