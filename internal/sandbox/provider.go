package sandbox

import (
	"context"
	"io"

	"sandbox-mcp/internal/support/errs"
)

// ErrStopped is the error of [Spec.NoStart].
var ErrStopped = errs.Unavailable.Errorf("the sandbox is stopped")

// A Provider makes isolated environments, each with a guest in it, and opens byte streams to the guests.
// Everything else travels over those streams.
//
// All methods are safe for concurrent use. The manager never runs Create, Stop or Destroy beside
// another call for the same id, in any process, apart from a Connect with [Spec.NoStart]. An engine that
// cannot be reached or used gives errs.Unavailable with the cause and a remedy.
type Provider interface {
	// Check reports why the provider cannot run sandboxes here, or nil. It leaves nothing behind.
	Check(ctx context.Context) error

	// Create makes an environment with an empty workspace. It need not start it. If it fails, nothing
	// is left. An id that exists is errs.Conflict.
	Create(ctx context.Context, spec Spec) error

	// Connect opens a new stream to the guest, after starting the environment if it is stopped.
	// The stream outlives ctx. An environment that is gone, or has lost its files, is errs.NotFound.
	Connect(ctx context.Context, spec Spec) (io.ReadWriteCloser, error)

	// Stop ends every process in the environment. It keeps the files where the provider can; where it
	// cannot, the environment is gone afterwards. Stopping a stopped or missing one succeeds.
	Stop(ctx context.Context, id string) error

	// Destroy removes the environment and ends its processes. Destroying one that is gone succeeds.
	Destroy(ctx context.Context, id string) error

	// List returns the environments that this product made, with the labels that they were given.
	List(ctx context.Context) ([]Environment, error)

	// Close releases the provider's own connections, and leaves the environments alone. It can be repeated.
	Close() error
}

// HostBacked is a [Provider] whose workspaces are folders on this machine. The manager fills a new
// one directly, by reflink where it can, between Create and the first Connect.
type HostBacked interface {
	// Folders returns the workspace's folder, and the guest's private state folder.
	Folders(id string) (workspace, state string)
}

// HostShowing is a [Provider] that shows folders of this machine unasked. It covers [Spec.Hidden] anew at
// each start; any other provider does so only when it makes the environment.
type HostShowing interface {
	// Shows reports whether a path without links lies in such a folder. It is quick after its first call.
	Shows(path string) bool
}

// Volatile is a [Provider] whose Stop loses the files. The manager stops none without a checkpoint.
type Volatile interface {
	LosesFilesOnStop()
}

// A Spec describes an environment. Connect gets the one that Create got, except that Linger,
// Mounts, Hidden, Resources and Progress may differ; they take effect at a start where the provider allows.
type Spec struct {
	ID      string            // the sandbox's key
	Labels  map[string]string // any text; a provider encodes what its engine would refuse
	Image   string            // for providers that use one
	Root    string            // the workspace's absolute path inside; /workspace links to it
	Project string            // the user's folder on this machine, or "" for a git or empty source

	// Bind, if set, is a folder of this machine that serves as the workspace, and that Destroy leaves
	// alone. ReadOnly lists paths in it that commands must not change. A provider that cannot do this
	// gives errs.InvalidArgument.
	Bind     string
	ReadOnly []string

	Mounts    []string // more paths of this machine to show, read-only
	Hidden    []string // files and folders of this machine that no command may read, whatever shows them
	Resources Resources

	// Linger keeps the guest running with no connection. Without it the guest, and every process,
	// ends a few seconds after the last one.
	Linger bool

	// NoStart has Connect give [ErrStopped] where it would start the environment.
	NoStart bool

	// Progress, if not nil, is told of slow steps such as pulling an image. A total of 0 is unknown.
	Progress func(step string, done, total int64)
}

// Resources limits an environment. A zero field leaves the provider's default.
type Resources struct {
	Memory int64 // bytes
	CPUs   float64
	PIDs   int64
}

// An Environment is what a provider knows of one sandbox.
type Environment struct {
	ID      string
	Labels  map[string]string
	Running bool
}
