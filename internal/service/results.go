package service

import (
	"time"

	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// MaxChanges is how many changes a result lists.
const MaxChanges = 50

// The operations of a [Change].
const (
	Added    = "added"
	Modified = "modified"
	Deleted  = "deleted"
)

// A Change is what happened to one file or link. Its path starts where commands start.
type Change struct {
	Path      string `json:"path"`
	Operation string `json:"operation" mask:"-"`
	From      string `json:"from,omitempty"` // of an added path: the deleted one that it was renamed from
	Folded    bool   `json:"-"`              // one of [Changes.IgnoredFolders] counts it, so text need not list it
}

// An IgnoredFolder sums up the changes in a folder that git ignores.
type IgnoredFolder struct {
	Path      string `json:"path"`
	Operation string `json:"operation" mask:"-"` // of all its changes, or else modified
	Count     int    `json:"count"`
}

// Changes lists the first changes, and counts all.
type Changes struct {
	Changed      []Change `json:"changed,omitempty"`
	ChangedCount int      `json:"changed_count,omitempty"`

	IgnoredFolders []IgnoredFolder `json:"ignored_folders,omitempty"`
	Shared         bool            `json:"shared,omitempty"` // something else ran meanwhile, and may have made any of them
}

// An ExecResult is the state of a command, or for the action list that of all.
type ExecResult struct {
	ExitCode   *int   `json:"exit_code,omitempty"` // nil while it runs
	Stdout     string `json:"stdout,omitempty"`
	Stderr     string `json:"stderr,omitempty"`
	Truncated  bool   `json:"truncated,omitempty"`
	TimedOut   bool   `json:"timed_out,omitempty"`
	Killed     bool   `json:"killed,omitempty"`
	Running    bool   `json:"running,omitempty"`
	Process    string `json:"process,omitempty" mask:"-"`
	DurationMS int64  `json:"duration_ms,omitempty"`

	Matched     bool  `json:"matched,omitempty"`      // a wait found its pattern
	NextOffset  int   `json:"next_offset,omitempty"`  // of the next page of output
	StdoutLines []int `json:"stdout_lines,omitempty"` // the number of each line that a pattern selected
	StderrLines []int `json:"stderr_lines,omitempty"`

	Changes
	Checkpoint string `json:"checkpoint,omitempty" mask:"-"`

	Limits    []string     `json:"limits,omitempty"`    // a sentence for each resource limit that was hit
	Refused   []Connection `json:"refused,omitempty"`   // every connection that was refused
	Approvals []Connection `json:"approvals,omitempty"` // those of them that a person can approve

	Processes []Process `json:"processes,omitzero"`
	Notes
}

// A Connection is one that a command asked for and did not get.
type Connection struct {
	Host     string `json:"host"`
	Port     int    `json:"port"`
	Approval string `json:"approval,omitempty" mask:"-"`
	ID       string `json:"id,omitempty" mask:"-"` // the same, under the name that it has in the list of approvals
	Reason   string `json:"reason"`                // a full sentence, with the host, the port and the remedy
}

// A Process is a line of the list of commands.
type Process struct {
	Process     string    `json:"process" mask:"-"`
	Command     string    `json:"command"`
	Running     bool      `json:"running,omitempty"`
	ExitCode    *int      `json:"exit_code,omitempty"`
	TimedOut    bool      `json:"timed_out,omitempty"`
	TTY         bool      `json:"tty,omitempty"`
	StartedAt   time.Time `json:"started_at"`
	DurationMS  int64     `json:"duration_ms"`
	OutputBytes int64     `json:"output_bytes"`
	Daemon      bool      `json:"daemon,omitempty"` // it has outlived the command that started it
}

// A ReadResult is a page of a file or folder.
type ReadResult struct {
	Kind       string  `json:"kind" mask:"-"` // file, directory, image or binary
	Content    string  `json:"content,omitempty"`
	Size       int64   `json:"size"`
	Mode       string  `json:"mode" mask:"-"` // in octal
	MediaType  string  `json:"media_type,omitempty"`
	Charset    string  `json:"charset,omitempty"` // unless it is UTF-8 without a mark
	Marked     bool    `json:"byte_order_mark,omitempty"`
	Truncated  bool    `json:"truncated,omitempty"`
	NextOffset int64   `json:"next_offset,omitempty"`
	Entries    []Entry `json:"entries,omitempty"`
	Image      []byte  `json:"-"`
	Notes
}

// The kinds of an [Entry].
const (
	EntryFile      = "file"
	EntryDirectory = "directory"
	EntryLink      = "link"
	EntryOther     = "other"
)

// An Entry is a name in a folder.
type Entry struct {
	Name   string `json:"name"`
	Kind   string `json:"kind" mask:"-"`
	Size   int64  `json:"size,omitempty"`
	Mode   string `json:"mode" mask:"-"`
	Target string `json:"target,omitempty"`
}

// A WriteResult says what a write did.
type WriteResult struct {
	Operation  string `json:"operation" mask:"-"`
	Checkpoint string `json:"checkpoint,omitempty" mask:"-"`
	Notes
}

// An EditResult says what an edit did.
type EditResult struct {
	Replacements int    `json:"replacements"`
	Line         int    `json:"line,omitempty"` // of the first
	Checkpoint   string `json:"checkpoint,omitempty" mask:"-"`
	Notes
}

// A SearchResult has matches, or without a pattern paths.
type SearchResult struct {
	Matches   []Match   `json:"matches,omitzero"`
	Paths     []string  `json:"paths,omitzero"`
	Truncated bool      `json:"truncated,omitempty"`
	Searched  *Searched `json:"searched,omitempty"` // only if nothing was found
	Notes
}

// Searched says where a search looked.
type Searched struct {
	Path    string   `json:"path"`              // absolute
	Files   int      `json:"files"`             // that fit the glob
	Ignored []string `json:"ignored,omitempty"` // the first few paths that it left out
}

// A Match is a line that a search found. A line of context between two matches is given only once.
type Match struct {
	Path   string   `json:"path"`
	Line   int      `json:"line"`
	Text   string   `json:"text"`
	Before []string `json:"before,omitempty"`
	After  []string `json:"after,omitempty"`
}

// A SnapshotResult names a new checkpoint.
type SnapshotResult struct {
	Checkpoint string     `json:"checkpoint" mask:"-"`
	Label      string     `json:"label,omitempty"`
	Sandbox    string     `json:"sandbox"`
	Artifacts  []Artifact `json:"artifacts,omitempty"`
	Notes
}

// An Artifact is a file that is attached to a checkpoint.
type Artifact struct {
	Name      string `json:"name"`
	MediaType string `json:"media_type"`
	Size      int64  `json:"size"`
}

// A RestoreResult says what a restore did. Undo is the checkpoint of the state before it.
type RestoreResult struct {
	Checkpoint string `json:"checkpoint" mask:"-"`
	Undo       string `json:"undo" mask:"-"`
	Changes
	Notes
}

// A HistoryResult lists checkpoints, newest first.
type HistoryResult struct {
	Sandbox     string       `json:"sandbox"`
	Checkpoints []Checkpoint `json:"checkpoints"`
	Truncated   bool         `json:"truncated,omitempty"` // there are older ones
	Notes
}

// A Checkpoint is a line of a history.
type Checkpoint struct {
	ID        string     `json:"id" mask:"-"`
	Parent    string     `json:"parent,omitempty" mask:"-"`
	Label     string     `json:"label,omitempty"`
	Reason    string     `json:"reason"`
	CreatedAt time.Time  `json:"created_at"`
	Summary   string     `json:"summary,omitempty"`
	Note      string     `json:"note,omitempty"`
	Artifacts []Artifact `json:"artifacts,omitempty"`
}

// A DiffResult is a page of a patch, whose paths start at the workspace's root, as git's do.
type DiffResult struct {
	Changes
	Patch      string     `json:"patch,omitempty"`
	Stats      []FileStat `json:"stats,omitempty"` // in place of the patch
	Truncated  bool       `json:"truncated,omitempty"`
	NextOffset int        `json:"next_offset,omitempty"`
	Notes
}

// A FileStat counts the changed lines of one file. A renamed one is listed once, under its new path.
type FileStat struct {
	Change
	Added   int  `json:"added"`
	Deleted int  `json:"deleted"`
	Binary  bool `json:"binary,omitempty"`
}

// An ApplyResult says what was written to the project, or with DryRun what would be. The changes are those to
// the working tree, or with Branch those to that branch.
type ApplyResult struct {
	Changes
	DryRun   bool          `json:"dry_run,omitempty"`
	Branch   string        `json:"branch,omitempty"`
	Branches []BranchMoved `json:"branches,omitempty"`

	Checkpoint string `json:"-" mask:"-"` // names the apply in an [UndoRequest]
	Notes
}

// A BranchMoved says what an apply did to one branch of the project.
type BranchMoved struct {
	Name        string           `json:"name"`
	Repository  string           `json:"repository,omitempty"` // its folder, unless it is the outermost
	Summary     string           `json:"summary"`              // such as "2 commits on the branch main"
	Commits     []gitrepo.Commit `json:"commits,omitempty"`    // the newest that it gained
	CommitCount int              `json:"commit_count,omitempty"`
	Rewritten   bool             `json:"rewritten,omitempty"` // it lost commits
	Changes                      // of its files, unless the result's own show them
}

// A PullResult says what a pull changed in the sandbox. Conflicts are those that on_conflict resolved.
type PullResult struct {
	Changes
	Checkpoint string   `json:"checkpoint,omitempty" mask:"-"`
	Conflicts  []string `json:"conflicts,omitempty"`
	Notes
}

// The states of a [Sandbox].
const (
	StatusRunning   = "running"
	StatusStopped   = "stopped"
	StatusDestroyed = "destroyed"
)

// A Sandbox describes one sandbox.
type Sandbox struct {
	Name       string            `json:"name"`
	Key        string            `json:"key" mask:"-"`
	Provider   string            `json:"provider"`
	Status     string            `json:"status" mask:"-"`
	Processes  int               `json:"processes"`
	Unisolated bool              `json:"unisolated,omitempty"` // its commands run on the host
	Image      string            `json:"image,omitempty"`
	Pool       string            `json:"pool,omitempty"`
	Lifecycle  string            `json:"lifecycle,omitempty"`
	Labels     map[string]string `json:"labels,omitempty"`
	Root       string            `json:"root,omitempty"`
	CreatedAt  time.Time         `json:"created_at,omitzero"`
	LastUsedAt time.Time         `json:"last_used_at,omitzero"`
	Limits     Limits            `json:"limits,omitzero"`
	DiskBytes  int64             `json:"disk_bytes,omitempty"`
	Notes
}

// Limits are the resource limits in force. Zero is none.
type Limits struct {
	Memory int64   `json:"memory,omitempty"` // bytes
	CPUs   float64 `json:"cpus,omitempty"`
	PIDs   int64   `json:"pids,omitempty"`
}

// A ListResult lists sandboxes by name.
type ListResult struct {
	Sandboxes []Sandbox `json:"sandboxes"`
	Notes
}

// A PreviewResult gives the address of a preview, or none for one that was closed.
type PreviewResult struct {
	URL string `json:"url" mask:"-"`
	Notes

	ended <-chan struct{}
}

// Ended returns a channel that is closed when a preview on this machine's loopback has ended.
func (r PreviewResult) Ended() <-chan struct{} { return r.ended }

// A CopyResult counts what was copied.
type CopyResult struct {
	Files      int    `json:"files"`
	Bytes      int64  `json:"bytes"`
	Checkpoint string `json:"checkpoint,omitempty" mask:"-"`
	Notes
}

// An Event is a change to a file in a workspace. Its path starts at the workspace's root.
type Event struct {
	Type    string    `json:"type"` // create, change or delete
	Path    string    `json:"path"`
	Sandbox string    `json:"sandbox"`
	Time    time.Time `json:"time"`
}

// A Pool is a named place to run sandboxes.
type Pool struct {
	Name       string `json:"name"`
	Provider   string `json:"provider"`
	Address    string `json:"address,omitempty"`
	MaxTotal   int    `json:"max_total,omitempty"`
	MaxPerUser int    `json:"max_per_user,omitempty"`
	Sandboxes  int    `json:"sandboxes"`
	Default    bool   `json:"default,omitempty"`
}

// A GCResult says what clean-up did to sandboxes, and what the store gave back.
type GCResult struct {
	Stopped    []string `json:"stopped,omitempty"`
	Removed    []string `json:"removed,omitempty"`     // evicted or destroyed
	Destroyed  []string `json:"destroyed,omitempty"`   // those of Removed whose history went too
	Pruned     int      `json:"pruned,omitempty"`      // checkpoints
	SpareBytes int64    `json:"spare_bytes,omitempty"` // of the copies that were kept for forks
	store.GCReport
	Notes
}

// An Attachment is the note of a snapshot, or an artifact.
type Attachment struct {
	Content   string // any bytes
	MediaType string
}
