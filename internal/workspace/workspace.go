// Package workspace keeps a sandbox's files, their history and the user's project in step: checkpoints,
// restore, diff, apply and pull.
//
// # Guarantees
//
// Nothing is overwritten before it is in a checkpoint. An interrupted edit of the workspace or the project is undone
// before the next one starts. Whatever the guest says about its files is checked, and nothing is ever run on the host
// inside a workspace.
//
// # Words
//
// A state is one version of a whole folder, named by the hash of its tree. Each operation compares three: the
// workspace's present files, the project's files, and the base, which is what those two last had in common. The head
// is the newest checkpoint of a history. Every path is relative to the workspace's root.
//
// # Where to read
//
// Each operation runs in a txn (txn.go), which holds the history's lease and scans the workspace.
//
//   - Apply (apply.go) finds the sandbox's work (outgoing.go), merges it into the project's files as a plan (plan.go),
//     and writes that plan under a journal (journal.go).
//   - Pull (pull.go) merges the project's changes into the workspace's files, and has the guest write them (edit.go).
//   - Restore (restore.go) saves the present files, and has the guest write those of a checkpoint (edit.go).
//   - Review (review.go) lists changes for a person, who can then apply, discard or settle chosen files (chosen.go).
//
// Commits and branches are left to package gitrepo, and all that depends on the strategy is in strategy.go.
package workspace

import (
	"context"
	"sync"
	"sync/atomic"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// Options say what a workspace consists of.
type Options struct {
	History History
	Session *wire.Session
	Project *Project // nil if there is no project to apply to or pull from
	InPlace bool     // the workspace is an existing folder of the host, whose .git is never rewritten
	Custom  *Custom  // nil under a built-in strategy
	Ignore  []string // the user's global ignore patterns
	Admit   Admit    // limits what is stored
}

// Settings are the part of the configuration that may change from call to call.
type Settings struct {
	Rules    folder.Rules
	Manual   bool     // [Workspace.Record] only lists the changes since the last checkpoint
	Steering []string // paths that run or configure programs on the host, beside the well-known ones
}

// A Workspace is the files of one sandbox, with their history. It is safe for parallel use, also while other processes
// use the same history.
type Workspace struct {
	History
	session     *wire.Session
	project     *Project
	inPlace     bool
	admit       Admit
	isolation   isolation
	projectPath string // of the folder that an apply changes, also where only a custom strategy may write there
	ignore      atomic.Pointer[ignore.Options]
	settings    atomic.Pointer[Settings]

	// timesOnly remembers the last scan that differed from the head in modification times alone, so that the same scan
	// does not take the lease again.
	timesOnly atomic.Pointer[headAndState]

	lastHead atomic.Pointer[string] // the id of the head when it was last read or written here

	guestAhead  atomic.Int64 // see [Workspace.onGuestClock]
	gitIndexes  gitrepo.IndexCache
	lastRenames atomic.Pointer[knownRenames]

	prepareMu     sync.Mutex // held by Prepare; it guards the fields below
	recovered     bool
	projectStatus projectStatus
}

// New returns the workspace behind a session. Its history must have a head: see [Seed] and [Workspace.Adopt].
func New(options Options, settings Settings) *Workspace {
	w := &Workspace{
		History: options.History, session: options.Session, project: options.Project, inPlace: options.InPlace, isolation: newIsolation(options),
		admit: options.Admit,
	}
	if options.Project != nil {
		w.projectPath = options.Project.path
	} else if options.Custom != nil {
		w.projectPath = options.Custom.Project
	}
	w.ignore.Store(&ignore.Options{Global: options.Ignore, Cache: &ignore.Cache{}})
	w.Configure(settings)
	return w
}

func (w *Workspace) head(ctx context.Context) (*checkpoint.Checkpoint, error) {
	head, err := w.History.head(ctx)
	if err == nil {
		w.lastHead.Store(new(head.ID))
	}
	return head, err
}

// Configure replaces the settings, from the next call on.
func (w *Workspace) Configure(settings Settings) { w.settings.Store(&settings) }

// SetIgnore replaces the user's global ignore patterns.
func (w *Workspace) SetIgnore(patterns []string) {
	w.ignore.Store(&ignore.Options{Global: patterns, Cache: w.ignore.Load().Cache})
}
