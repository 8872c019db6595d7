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
	"sync"
	"sync/atomic"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/guest/wire"
)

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
	session     *wire.Session
	project     *Project
	inPlace     bool
	isolation   isolation
	projectPath string // of the folder that an apply changes, also where only a custom strategy may write there
	ignore      atomic.Pointer[ignore.Options]
	settings    atomic.Pointer[Settings]

	// timesOnly is the last scanned state that differed from the head in times alone.
	timesOnly atomic.Pointer[headAndState]

	prepareMu     sync.Mutex // for the fields below
	recovered     bool
	projectStatus projectStatus
}

// New returns the workspace behind a session. Its history must have a head: see [Seed] and [Workspace.Adopt].
func New(options Options, settings Settings) *Workspace {
	w := &Workspace{
		History: options.History, session: options.Session, project: options.Project, inPlace: options.InPlace, isolation: newIsolation(options),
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

// Configure takes effect from the next call.
func (w *Workspace) Configure(settings Settings) { w.settings.Store(&settings) }

// SetIgnore replaces the user's global ignore patterns.
func (w *Workspace) SetIgnore(patterns []string) {
	w.ignore.Store(&ignore.Options{Global: patterns, Cache: w.ignore.Load().Cache})
}
