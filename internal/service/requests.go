package service

import (
	"io"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/guest/wire"
)

// An ExecRequest runs a shell line.
type ExecRequest struct {
	Target
	Command        string            `json:"command"`
	Cwd            string            `json:"cwd,omitempty"`
	Env            map[string]string `json:"env,omitempty"`
	Stdin          string            `json:"stdin,omitempty"`
	TimeoutSeconds float64           `json:"timeout_seconds,omitempty"` // zero is never
	WaitSeconds    *float64          `json:"wait_seconds,omitempty"`    // nil is [DefaultWait]
	Background     bool              `json:"background,omitempty"`
	TTY            bool              `json:"tty,omitempty"`
}

// DefaultWait is how long a call waits for a command: less than any client's timeout.
const DefaultWait = 45 * time.Second

// A StreamRequest runs a command with its input and output attached. With neither Command nor Argv it
// is an interactive shell.
type StreamRequest struct {
	Target
	Command string   // a shell line
	Argv    []string // or a program and its arguments
	Cwd     string
	Env     map[string]string
	Timeout time.Duration
	TTY     bool
	Size    wire.Size
	// ClientEnv holds variables that an agent's client sets for every command, such as PAGER. The model cannot
	// choose them, so they are not judged.
	ClientEnv map[string]string

	// Stdin may be nil. It is first read once the command has passed the gate, and a Read that is
	// blocked when the command ends is left behind.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Resize         <-chan wire.Size // may be nil
	Signals        <-chan string    // names such as "SIGINT"; may be nil
	Started        func()           // if set, it runs just before the command starts
	Running        func(id string)  // if set, it is given the process's id before any output
}

// The actions of a [ProcessRequest].
const (
	ProcessList   = "list"
	ProcessOutput = "output"
	ProcessWait   = "wait"
	ProcessInput  = "input"
	ProcessKill   = "kill"
)

// A ProcessRequest acts on a command that is running, or whose output was kept.
type ProcessRequest struct {
	Target
	Action      string   `json:"action"`
	Process     string   `json:"process,omitempty"`
	Input       string   `json:"input,omitempty"`
	CloseStdin  bool     `json:"close_stdin,omitempty"`
	WaitSeconds *float64 `json:"wait_seconds,omitempty"`
	Pattern     string   `json:"pattern,omitempty"`
	Offset      int      `json:"offset,omitempty"`
	Limit       int      `json:"limit,omitempty"`
}

// The encodings of content.
const (
	EncodingText   = "text"
	EncodingBase64 = "base64"
)

// The words that stand for a checkpoint.
const (
	CheckpointPrevious = "previous"
	CheckpointBase     = "base"
	CheckpointProject  = "project"
)

// A ReadRequest asks for a page of a file or folder.
type ReadRequest struct {
	Target
	Path        string `json:"path"`
	Offset      int64  `json:"offset,omitempty"`
	Limit       int64  `json:"limit,omitempty"`
	Encoding    string `json:"encoding,omitempty"`
	Charset     string `json:"charset,omitempty"`
	LineNumbers bool   `json:"line_numbers,omitempty"` // the page leaves room for them, and whoever shows it adds them
	Checkpoint  string `json:"checkpoint,omitempty"`
}

// A WriteRequest gives a file's whole content.
type WriteRequest struct {
	Target
	Path     string `json:"path"`
	Content  string `json:"content"`
	Encoding string `json:"encoding,omitempty"`
	Charset  string `json:"charset,omitempty"`
	Mode     string `json:"mode,omitempty"` // in octal
}

// An EditRequest replaces text in a file.
type EditRequest struct {
	Target
	Path string `json:"path"`
	Replacement
	Edits   []Replacement `json:"edits,omitempty"` // in place of the one
	Charset string        `json:"charset,omitempty"`
}

// A Replacement is one edit of a file.
type Replacement struct {
	OldText    string  `json:"old_text"`
	NewText    *string `json:"new_text"` // a pointer, since one that was forgotten must not delete OldText
	ReplaceAll bool    `json:"replace_all,omitempty"`
}

// A SearchRequest looks for lines, or with no pattern for files.
type SearchRequest struct {
	Target
	Pattern    string `json:"pattern,omitempty"`
	Glob       string `json:"glob,omitempty"`
	Path       string `json:"path,omitempty"`
	IgnoreCase bool   `json:"ignore_case,omitempty"`
	Context    int    `json:"context,omitempty"` // lines before and after each match
	Charset    string `json:"charset,omitempty"`
}

// A SnapshotRequest adds a named checkpoint.
type SnapshotRequest struct {
	Target
	Label     string   `json:"label,omitempty"`
	Note      string   `json:"note,omitempty"`
	Artifacts []string `json:"artifacts,omitempty"`
}

// A RestoreRequest makes the workspace equal to a checkpoint.
type RestoreRequest struct {
	Target
	Checkpoint string `json:"checkpoint"`
}

// A HistoryRequest lists checkpoints.
type HistoryRequest struct {
	Target
	Limit int `json:"limit,omitempty"` // zero is [DefaultHistory]
}

// DefaultHistory is how many checkpoints a history lists unless it is told otherwise.
const DefaultHistory = 20

// A DiffRequest compares two states of the workspace.
type DiffRequest struct {
	Target
	From   string   `json:"from,omitempty"`
	To     string   `json:"to,omitempty"`
	Paths  []string `json:"paths,omitempty"`
	Offset int      `json:"offset,omitempty"` // in bytes of the patch
	// Whole asks for the entire patch and every change, not one page.
	Whole bool `json:"-"`
	// Stat asks for each file's count of lines, and no patch.
	Stat  bool        `json:"-"`
	Style merge.Style `json:"-"`
}

// An ApplyRequest writes the sandbox's changes to the project.
type ApplyRequest struct {
	Target
	Paths   []string `json:"paths,omitempty"`
	DryRun  bool     `json:"dry_run,omitempty"`
	Branch  string   `json:"branch,omitempty"`
	Commits *bool    `json:"commits,omitempty"` // nil is true
	// Reviewed, if set, is a [ReviewResult.Plan]. It is a conflict if the apply would write anything else.
	Reviewed string `json:"-"`
	// Chosen, if set, takes the place of Paths.
	Chosen []ChosenFile `json:"-"`
}

// A PullRequest brings the project's changes into the sandbox.
type PullRequest struct {
	Target
	Paths      []string `json:"paths,omitempty"`
	OnConflict string   `json:"on_conflict,omitempty"` // fail, markers, project or sandbox
	// Chosen, if set, takes the place of Paths, and names the conflicts that OnConflict is to settle. With Everything
	// they must be all that there are, and the pull is not limited to them.
	Chosen     []ChosenFile `json:"-"`
	Everything bool         `json:"-"`
}

// A CreateRequest makes a sandbox from the source. Zero fields follow the configuration.
type CreateRequest struct {
	Name        string
	Pool        string
	Lifecycle   string
	Image       string
	Labels      map[string]string
	IdleTimeout time.Duration
}

// A ForkRequest makes the sandbox Name from a checkpoint of the target.
type ForkRequest struct {
	Target
	Name       string
	Checkpoint string // empty is now
	Pool       string
	Lifecycle  string
}

// A ListRequest selects among the project's sandboxes. A zero field matches all.
type ListRequest struct {
	Pool    string
	Labels  map[string]string
	DiskUse bool // also measure what each takes
}

// A DestroyRequest removes a sandbox and its history.
type DestroyRequest struct {
	Target
	// Force gives up unapplied work. It counts only for a [Caller.User], who otherwise gets
	// errs.Conflict. Anyone else needs an approval.
	Force bool
}

// A PreviewRequest opens a port of the sandbox on the host's loopback.
type PreviewRequest struct {
	Target
	Port     int    `json:"port"`
	Protocol string `json:"protocol,omitempty"` // http, tcp or vnc
	HostPort int    `json:"host_port,omitempty"`
	Close    bool   `json:"close,omitempty"` // end the port's previews, of any protocol
}

// A CopyRequest copies a file or folder between host and sandbox. As with cp -R, a destination that is
// an existing folder receives the source under its own name.
type CopyRequest struct {
	Target
	HostPath    string
	SandboxPath string
}

// An AuditRequest selects audit entries. A zero field matches all.
type AuditRequest struct {
	Sandbox     string
	AllProjects bool
	Kind        string
	Decision    string
	Since       time.Time
	Limit       int // only the newest this many
}

// A GCRequest steers a collection of garbage.
type GCRequest struct {
	Grace  time.Duration
	DryRun bool
}

// ConflictModes lists the values of [PullRequest.OnConflict]. The first is the default.
func ConflictModes() []string { return []string{"fail", "markers", "project", "sandbox"} }

// An AttachmentRequest names an artifact of a snapshot, or with no Artifact its note.
type AttachmentRequest struct {
	Target
	Checkpoint string
	Artifact   string
}
