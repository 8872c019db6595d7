// Package workspace keeps a sandbox's files, their history and the user's project in step: checkpoints,
// restore, diff, apply and pull.
//
// Nothing is overwritten before it is in a checkpoint. An edit of the workspace or the project that was
// interrupted is undone before the next one. Whatever the guest says about its files is checked, and
// nothing is ever run on the host inside a workspace.
//
// Every path is relative to the workspace's root.
package workspace

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// MaxListed is how many changes an [Outcome] lists.
const MaxListed = 50

// Options say what a workspace consists of.
type Options struct {
	History History
	Session *wire.Session
	Project *Project // nil if there is no folder of the user's to apply to
	InPlace bool     // the workspace is a folder of the host's, whose .git a restore leaves alone
	Custom  *Custom  // nil under a built-in strategy
	Ignore  []string // the user's global ignore patterns
}

// Settings are the part of the configuration that may change from call to call.
type Settings struct {
	Rules    folder.Rules
	Manual   bool     // [Workspace.Record] only lists the changes since the last checkpoint
	Steering []string // more paths that run or steer programs on the host
}

// A Workspace is safe for parallel use, also beside others on the same history in other processes.
type Workspace struct {
	History
	session  *wire.Session
	project  *Project
	inPlace  bool
	custom   *Custom
	ignore   atomic.Pointer[ignore.Options]
	settings atomic.Pointer[Settings]

	// level is the last scanned state that differed from the head in times alone.
	level atomic.Pointer[headAndState]

	follow        sync.Mutex // for the fields below
	recovered     bool
	projectStatus projectStatus
}

type headAndState struct {
	head  string
	state tree.Hash
}

// New returns the workspace behind a session. Its history must have a head: see [Seed] and [Workspace.Adopt].
func New(options Options, settings Settings) *Workspace {
	w := &Workspace{
		History: options.History, session: options.Session, project: options.Project, inPlace: options.InPlace, custom: options.Custom,
	}
	w.ignore.Store(&ignore.Options{Global: options.Ignore, Cache: &ignore.Cache{}})
	w.Configure(settings)
	return w
}

// Configure takes effect from the next call.
func (w *Workspace) Configure(settings Settings) { w.settings.Store(&settings) }

// SetIgnore replaces the user's global ignore patterns.
func (w *Workspace) SetIgnore(patterns []string) {
	w.ignore.Store(&ignore.Options{Global: patterns, Cache: w.ignore.Load().Cache})
}

// A Cause says who changed the workspace, and how. Mask secrets in it.
type Cause struct {
	Author  string // an id of the client, or "" for the user
	Summary string // a short line for the history, such as "exec: make test"
	Call    string // the tool call in full

	// These tell the call's own changes from those of background processes.
	Action Action
	Began  time.Time // when its work began, if that is known
}

// An Outcome is what a call did to the workspace.
type Outcome struct {
	Checkpoint string        // the one that was taken, or "" if there was nothing to record
	Head       string        // the newest checkpoint; "" if checkpoints are not automatic
	Changed    []tree.Change // at most MaxListed, ignored files last, without .git
	Count      int           // of all changes
	Notices    []string      // lines for the call's result
}

// Record takes an automatic checkpoint if the workspace changed. A workspace past a limit gives
// errs.LimitExceeded, and can still be used.
func (w *Workspace) Record(ctx context.Context, cause Cause) (outcome Outcome, _ error) {
	settings := w.settings.Load()
	if settings.Manual {
		return w.unsaved(ctx)
	}
	// Most calls change nothing, and need no lease.
	head, err := w.head(ctx)
	if err != nil {
		return Outcome{}, err
	}
	scanned, err := wire.Scan(ctx, w.session, wire.ScanRequest{Rules: settings.Rules, DeletedCaches: true})
	if err != nil {
		return Outcome{}, withWayOut(err, head.ID)
	}
	defer scanned.Close()
	// The guest tells of them only once, so they go with any result.
	defer func() { outcome.Notices = append(outcome.Notices, cacheNotices(scanned)...) }()
	level := w.level.Load()
	pending := interrupted(scanned, head)
	if !pending && (scanned.Root == head.Root || level != nil && *level == headAndState{head.ID, scanned.Root}) {
		return Outcome{Head: head.ID}, nil
	}

	t, err := w.begin(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.end()
	if pending || t.head.ID != head.ID {
		err = t.scan(ctx, false)
	} else {
		err = t.take(ctx, scanned, false)
	}
	if err != nil {
		return Outcome{}, err
	}
	return t.save(ctx, checkpoint.Automatic, cause)
}

// Save takes a checkpoint if a full scan finds a change, whatever the settings say.
func (w *Workspace) Save(ctx context.Context, reason checkpoint.Reason, cause Cause) (Outcome, error) {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.end()
	return t.save(ctx, reason, cause)
}

// Adopt starts the history of a workspace that has files but no checkpoint under its strategy. Its base is what it has in
// common with the project, so that applying it can revert nothing.
func (w *Workspace) Adopt(ctx context.Context) error {
	if head, err := w.Store.Head(ctx, w.ID()); err != nil || continues(head) {
		return err
	}
	t, err := w.lease(ctx)
	if err != nil {
		return err
	}
	defer t.end()
	if continues(&t.head) {
		return nil
	}
	if err := t.scan(ctx, true); err != nil {
		return err
	}
	base := tree.Empty
	if w.inPlace {
		base = t.present
	} else if w.project != nil {
		seen, err := w.project.view(ctx, t.batch, viewOptions{rules: t.rules, full: true})
		if err != nil {
			return err
		}
		if base, err = intersect(ctx, t.batch, t.present, seen.root); err != nil {
			return err
		}
	}
	return t.append(ctx, checkpoint.Checkpoint{Reason: checkpoint.Initial, Root: t.present, Base: base, Summary: "the files as they were found"}, Cause{})
}
