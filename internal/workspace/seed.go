package workspace

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/text"
)

// A Progress is called with the progress of a slow step, from any goroutine. A total of 0 means unknown.
type Progress func(step string, done, total int64)

func (p Progress) of(step string) func(done, total int64) {
	if p == nil {
		return nil
	}
	return func(done, total int64) { p(step, done, total) }
}

// A Template is a folder on this machine that holds a state, with its caches. Copying from it is faster than reading
// the store.
type Template struct {
	donor  folder.Donor
	hidden []folder.Hidden
}

// Template saves the present state, and returns its checkpoint. If the workspace is the folder at path
// on this machine, a [Seed] of that checkpoint can be copied from there.
func (w *Workspace) Template(ctx context.Context, path string) (string, *Template, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return "", nil, err
	}
	defer t.release()
	unsaved, err := t.rescan(ctx)
	if err != nil {
		return "", nil, err
	}
	// A copy keeps the files' modification times, so the checkpoint must have them too.
	if err := t.saveWithTimes(ctx, unsaved, unrecorded); err != nil {
		return "", nil, err
	}
	if path == "" {
		return t.head.ID, nil, nil
	}
	return t.head.ID, &Template{folder.Donor{Path: path, Root: t.present, Since: t.scanned.Since, Held: t.scanned.Held}, t.scanned.Hidden}, nil
}

// A Seed is what a new workspace is filled with. Close it.
type Seed struct {
	history  History
	batch    checkpoint.Batch
	root     tree.Hash
	rules    folder.Rules
	foreign  []string
	first    bool
	parent   checkpoint.Checkpoint // the old head, if a change of strategy is why the history starts again
	template *Template
	spare    folder.Spare
	progress Progress
	warnings []string
}

// SeedOptions say where a new workspace's files come from.
type SeedOptions struct {
	Template *Template    // of the history's head; may be nil
	Spare    folder.Spare // for [Seed.FillFolder] to use up
	Rules    folder.Rules
	Foreign  []string // patterns of what [Seed.Send] leaves out even of a checkpoint, since it was built elsewhere
	Progress Progress // may be nil

	// Source is called if the history has no head, or its strategy has ended. A nil project is an empty one.
	Source func(ctx context.Context) (*Project, error)
}

// Seed returns the files for a new workspace: those of the head, or else those of the source. Caches are copied only
// from a folder that holds exactly those files, since next to other sources a build tool would wrongly take them for up
// to date.
func (h History) Seed(ctx context.Context, options SeedOptions) (_ *Seed, err error) {
	batch, err := h.Store.Begin(ctx)
	if err != nil {
		return nil, err
	}
	s := &Seed{history: h, batch: batch, root: tree.Empty, rules: options.Rules, foreign: options.Foreign, template: options.Template, spare: options.Spare, progress: options.Progress}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	head, err := h.Store.Head(ctx, h.ID())
	switch {
	case err != nil:
		return nil, err
	case describesWorkspace(head):
		s.root = head.Root
		return s, nil
	case head != nil:
		s.parent = *head
	}
	s.first = true
	project, err := options.Source(ctx)
	if err != nil || project == nil {
		return s, err
	}
	if err := project.Recover(ctx, h.Store, options.Rules); err != nil {
		return nil, err
	}
	scanned, err := project.scanInto(ctx, batch, projectScanOptions{rules: options.Rules, depth: folder.Full, steady: true, progress: s.progress.of("reading the project")})
	s.root, s.template, s.warnings = scanned.root, &Template{scanned.donor, scanned.hidden}, slices.Concat(scanned.tornNotices, scanned.warnings)
	return s, err
}

// First reports whether the seed starts the history's history.
func (s *Seed) First() bool { return s.first }

// Close releases the seed.
func (s *Seed) Close() { _ = s.batch.Close() }

func (s *Seed) hidden(reasons ...folder.Why) (paths []string) {
	if s.template != nil {
		for _, h := range s.template.hidden {
			if slices.Contains(reasons, h.Why) {
				paths = append(paths, h.Path)
			}
		}
	}
	return paths
}

// Notices tell of what could not be copied, and of where git will not work.
func (s *Seed) Notices() []string {
	paths := s.hidden(folder.Unreadable)
	if len(paths) == 0 {
		return s.warnings
	}
	return append(s.warnings, fmt.Sprintf("The sandbox lacks %s of the project that the server may not read: %s.", text.Count(len(paths), "path"), listPaths(paths)))
}

// FillFolder fills an empty workspace on this machine, and leaves an index of it in the guest's state folder. It then
// calls filled, while the first checkpoint may still be on its way to the disk.
func (s *Seed) FillFolder(ctx context.Context, workspace, state string, filled func() error) error {
	return s.fillAndRecord(ctx, func(ctx context.Context) error {
		options := s.fillOptions()
		index, err := folder.Fill(ctx, workspace, options)
		if err != nil {
			return err
		}
		folder.LoadCaches(workspace, state).Add(options.Caches)
		if err := index.Save(ctx, filepath.Join(state, folder.IndexFile)); err != nil {
			return err
		}
		return filled()
	})
}

func (s *Seed) fillOptions() folder.FillOptions {
	options := folder.FillOptions{
		Root: s.root, Objects: s.batch, Caches: s.hidden(folder.Cached, folder.Tagged), Spare: s.spare, Progress: s.progress.of("copying the workspace"),
	}
	if s.template != nil {
		options.Donor = &s.template.donor
	}
	return options
}

// Totals returns the bytes and the number of the seed's files, without its caches.
func (s *Seed) Totals(ctx context.Context) (size, count int64, _ error) {
	top, err := tree.Load(ctx, s.batch, s.root)
	size, count = top.Totals()
	return size, count, err
}

// FillSpare copies the files to an empty spare, for a later seed that is much like this one.
func (s *Seed) FillSpare(ctx context.Context, spare folder.Spare) error {
	return spare.Make(ctx, s.fillOptions())
}

// Send fills an empty workspace through its guest.
func (s *Seed) Send(ctx context.Context, session *wire.Session) error {
	return s.fillAndRecord(ctx, func(ctx context.Context) error {
		top, err := tree.Load(ctx, s.batch, s.root)
		if err != nil {
			return err
		}
		to, err := wire.EditFolder(ctx, session, wire.EditFolderRequest{Caches: s.hidden(folder.Cached, folder.Tagged), FirstCopy: &s.rules})
		if err != nil {
			return err
		}
		defer to.Close()
		_, total := top.Totals()
		var done int64
		report := s.progress.of("copying the workspace")
		all := rewrite{objects: s.batch, from: tree.Empty, to: s.root, keepTime: func(tree.Delta) bool {
			done++
			if report != nil {
				report(done, total)
			}
			return true
		}}
		all.skip = newExclusions(folder.Rules{Exclude: s.foreign}, nil).match
		if s.template != nil {
			if donor, err := s.template.donor.Open(); err == nil { // The store has the files too.
				defer donor.Close()
				all.atHand = func(op folder.Op) ([]byte, bool) {
					there, err := tree.Lookup(ctx, s.batch, s.template.donor.Root, op.Path)
					if err != nil || there.Kind != tree.File || there.Hash != op.New.Hash {
						return nil, false
					}
					return donor.Read(op.Path, there)
				}
			}
		}
		if err := all.stage(ctx, to); err != nil {
			return err
		}
		return s.copyCaches(ctx, to)
	})
}

// copyCaches adds the template's caches to an edit, and commits it.
func (s *Seed) copyCaches(ctx context.Context, to editor) error {
	if paths := s.hidden(folder.Cached, folder.Tagged); len(paths) > 0 {
		err := folder.NewIndex(s.template.donor.Path).Export(ctx, paths, func(path string, e tree.Entry, content io.Reader) error {
			return to.Add(folder.Op{Path: path, New: e}, content)
		})
		if err != nil {
			return err
		}
	}
	return to.Commit()
}

// fillAndRecord runs fill. If the seed starts the history, it stores the first checkpoint at the same time, since that
// mostly waits for the disk.
func (s *Seed) fillAndRecord(ctx context.Context, fill func(context.Context) error) error {
	fillInTurn := func(ctx context.Context) error {
		var memory workMemory
		defer memory.release()
		size, count, err := s.Totals(ctx)
		if err == nil && (size > manyBytes || count > manyEntries) {
			err = memory.take(ctx, count)
		}
		if err != nil {
			return err
		}
		return fill(ctx)
	}
	if !s.first {
		return fillInTurn(ctx)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return fillInTurn(ctx) })
	group.Go(func() error {
		lease, err := s.history.Store.AwaitWriter(ctx, s.history.ID())
		if err != nil {
			return err
		}
		defer lease.Release()
		return s.history.Store.Append(ctx, checkpoint.Checkpoint{
			ID: checkpoint.NewID(), History: s.history.ID(), Parent: s.parent.ID, CreatedAt: timeAfter(s.parent), Reason: checkpoint.Initial,
			Root: s.root, Base: s.root, Summary: "the files that the sandbox started with",
		}, s.parent.ID, lease, s.batch)
	})
	return group.Wait()
}

// Adopt starts the history of a workspace that has files, but no checkpoint under its present strategy. The base
// becomes what the workspace has in common with the project, so that an apply cannot revert anything there.
func (w *Workspace) Adopt(ctx context.Context) error {
	if head, err := w.Store.Head(ctx, w.ID()); err != nil || describesWorkspace(head) {
		return err
	}
	t, err := w.beginMaybeEmpty(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	if describesWorkspace(&t.head) {
		return nil
	}
	if err := t.scan(ctx, folder.Full); err != nil {
		return err
	}
	base := tree.Empty
	if w.inPlace {
		base = t.present
	} else if w.project != nil {
		scanned, err := w.project.scanInto(ctx, t.batch, projectScanOptions{rules: t.rules, depth: folder.Full, steady: true})
		if err != nil {
			return err
		}
		trees := t.trees(ctx)
		base = intersect(trees, t.present, scanned.root)
		if trees.Err != nil {
			return trees.Err
		}
	}
	return t.append(ctx, checkpoint.Checkpoint{Reason: checkpoint.Initial, Root: t.present, Base: base, Summary: "the files as they were found"}, Cause{})
}
