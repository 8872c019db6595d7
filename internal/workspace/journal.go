package workspace

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// Each write to a project, which is an apply or an undo, has a number and goes through these steps:
//
// It is entered in the journal, which holds one entry for each project. Then the files are written and the branches
// moved. Then it is recorded: an apply by its checkpoint, an undo by its entry in the log. From that moment it counts.
// Last it is copied to the log, and the journal's entry is replaced by just its number.
//
// If the process dies in between, the next one to lock the project finishes the write or rolls it back. The log is what
// an undo reads, and what each sandbox brings its base up to date from.

const (
	// The log holds at most maxLogged writes. Those of a destroyed sandbox are dropped once they are older than
	// keepAfterRemoval.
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

	// The project's files and the sandbox's base, before and after. To stay small, each pair holds only the paths in
	// which it differs, and the git folders that the write is about.
	From    tree.Hash `json:"from,omitzero"`
	To      tree.Hash `json:"to,omitzero"`
	OldBase tree.Hash `json:"old_base,omitzero"`
	NewBase tree.Hash `json:"new_base,omitzero"`

	Head     string        `json:"head,omitempty"` // the commit that the old base had checked out
	Moves    gitrepo.Moves `json:"moves,omitempty"`
	BaseGits []string      `json:"base_gits,omitempty"` // the git folders whose refs differ between the bases

	Exclude []string `json:"exclude,omitempty"` // what the write left out

	Undo   bool  `json:"undo,omitempty"` // this write takes back the apply whose number is Undoes
	Undoes int64 `json:"undoes,omitempty"`
	Done   bool  `json:"done,omitempty"`
}

// projectTenant is the tenant of a project's records. Only the local user has a project.
const projectTenant = ""

func (p *Project) journal() record.Table[journalEntry] {
	return record.NewTable[journalEntry](p.records, "apply")
}

func (p *Project) log() record.Table[journalEntry] {
	return record.NewTable[journalEntry](p.records, "applied")
}

func (p *Project) logID(number int64) string { return fmt.Sprintf("%s/%012d", p.id(), number) }

// pin returns the name of the pin that keeps a write's trees from garbage collection.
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

// lock keeps other writers out of the project, and first finishes or rolls back a write that was interrupted. To avoid
// deadlock, take a history's lease before this lock, never after.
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

// migrate moves the single write that state format 1 keeps in the journal into the log. It gets the number 0, since
// every base includes it already.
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

// rulesToTakeBack also leaves out what the write did, since a folder that its sandbox never got may be past the limits.
func (e journalEntry) rulesToTakeBack(rules folder.Rules) folder.Rules {
	if !slices.Equal(e.Exclude, rules.Exclude) {
		rules.Exclude = slices.Concat(e.Exclude, rules.Exclude)
	}
	return rules
}

func (e journalEntry) trees() []tree.Hash { return []tree.Hash{e.From, e.To, e.OldBase, e.NewBase} }

// Recover deals with a write whose process died: it is finished if it was recorded, and rolled back if not. It waits
// for a write that is still running.
func (p *Project) Recover(ctx context.Context, store checkpoint.Store, rules folder.Rules) error {
	_, err := p.recoveredNumber(ctx, store, rules)
	return err
}

// recoveredNumber is Recover followed by lastNumber. It mostly reads the journal only once.
func (p *Project) recoveredNumber(ctx context.Context, store checkpoint.Store, rules folder.Rules) (int64, error) {
	entry, err := p.journal().Get(ctx, projectTenant, p.id())
	if err != nil || entry == nil {
		return 0, err
	}
	if entry.Done {
		return entry.Number, nil
	}
	unlock, err := p.lock(ctx, store, rules)
	if err != nil {
		return 0, err
	}
	defer unlock()
	return p.lastNumber(ctx)
}

// finishOrRollBack closes an open journal entry, and reports whether the write stands. It does if it was recorded, or
// if all its branches were moved. Otherwise it is rolled back.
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

// rollBack puts back the files that an unfinished write changed. A file that the user has changed since is left alone.
func (p *Project) rollBack(ctx context.Context, store checkpoint.Store, rules folder.Rules, entry journalEntry) error {
	batch, err := store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close()
	rules = entry.rulesToTakeBack(rules)
	// Clear the write's staging folder first. It may hold a file that the user saved, and on a full disk it takes the
	// space that the old files need.
	p.mu.Lock()
	errSweep := p.index(p.path).Sweep(ctx)
	p.mu.Unlock()
	// The user may save a file during the rollback. The next try sees that, and leaves the file alone.
	for retries := 3; ; retries-- {
		project, err := p.scanInto(ctx, batch, projectScanOptions{rules: rules, written: &entry, depth: folder.Full, steady: true})
		if err != nil {
			return err
		}
		target, err := revert(ctx, batch, entry.From, entry.To, project.root)
		if err == nil {
			target, err = p.yieldCollisions(treeedit.NewWriter(ctx, batch), project.root, target)
		}
		if err != nil {
			return err
		}
		err = p.write(ctx, projectRewrite(batch, project.root, target, newExclusions(rules, project.hidden)))
		if _, saved := errors.AsType[*ConflictError](err); !saved || retries == 0 {
			return errors.Join(errSweep, err)
		}
	}
}

// finish copies a write that counts into the log, closes the journal, and drops old entries from the log.
func (p *Project) finish(ctx context.Context, store checkpoint.Store, entry journalEntry) error {
	entry.Moves.Refresh(ctx, p.path) // First, so that after a crash the open journal makes the next process wait for this git.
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

// projectRewrite returns a rewrite of the project that never touches .git, and gives what it writes the current time.
func projectRewrite(objects checkpoint.Objects, from, to tree.Hash, excluded exclusions) rewrite {
	return rewrite{
		objects: objects, from: from, to: to,
		skip:     func(d tree.Delta) bool { return tree.InGit(d.Path) || excluded.match(d) },
		keepTime: func(tree.Delta) bool { return false },
	}
}

// A projectWrite is a change to the project's files and branches, with the step that records it.
type projectWrite struct {
	store    checkpoint.Store
	batch    checkpoint.Batch
	rules    folder.Rules
	entry    journalEntry          // with whole states, and no number yet
	keepTime func(tree.Delta) bool // may be nil
	publish  func() error          // copies into the project the git objects that the branches need; may be nil
	record   func(ctx context.Context, entry journalEntry) error
}

// replacesLeftOutFolder is for a pattern such as "build/", which hides the project's folder from its scan, but not a
// file or a link of that name in the sandbox.
func (p *Project) replacesLeftOutFolder(op folder.Op, leftOut exclusions) bool {
	if op.Old.Exists() || !op.New.IsLeaf() || !leftOut.match(tree.Delta{Path: op.Path, Old: tree.Entry{Kind: tree.Dir}}) {
		return false
	}
	there, err := os.Lstat(filepath.Join(p.path, op.Path))
	return err == nil && there.IsDir()
}

// writeJournaled carries out all of a write or none of it. The caller holds the project's lock.
func (p *Project) writeJournaled(ctx context.Context, tx projectWrite) error {
	entry := tx.entry
	entry.Exclude = tx.rules.Exclude
	change := projectRewrite(tx.batch, entry.From, entry.To, newExclusions(folder.Rules{}, nil))
	if tx.keepTime != nil {
		change.keepTime = tx.keepTime
	}
	// Check that the store has both versions of every file, since the old one is needed for a rollback or an undo.
	writes, leftOut := false, newExclusions(tx.rules, nil)
	err := change.ops(ctx, func(op folder.Op) (err error) {
		writes = true
		if p.replacesLeftOutFolder(op, leftOut) {
			return conflict([]string{op.Path}, "the project has a folder there that sandboxes leave out, and a file or a link must not replace it, "+
				"so nothing was written; remove that from the sandbox, or apply only the other paths")
		}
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
	trees := treeedit.NewWriter(ctx, tx.batch)
	entry.From, entry.To = onlyDifferences(trees, entry.From, entry.To, moved)
	entry.OldBase, entry.NewBase = onlyDifferences(trees, entry.OldBase, entry.NewBase, entry.BaseGits)
	last, err := p.lastNumber(ctx)
	if err := errors.Join(trees.Err, err); err != nil {
		return err
	}
	entry.Number, entry.At = last+1, time.Now()
	// The whole new base is stored now too, since the project's files cannot be read once they are written over.
	batch, err := storeLazy(ctx, tx.batch, append(entry.trees(), tx.entry.NewBase)...)
	if err != nil {
		return err
	}

	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := tx.store.Pin(ctx, p.pin(entry.Number), entry.trees(), batch); err != nil {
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
		_ = p.finish(ctx, tx.store, entry) // The write counts already. If this fails, the next lock finishes it.
	} else if stands, errRecover := p.finishOrRollBack(ctx, tx.store, tx.rules, entry); !stands {
		return errors.Join(err, errRecover)
	}
	return nil
}
