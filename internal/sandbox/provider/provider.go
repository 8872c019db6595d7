// Package provider is the contract between the sandbox manager and the places where sandboxes run.
//
// A provider knows nothing of histories, records or the manager. It makes environments, and opens byte
// streams to the guests in them. To add one, write a package below this one that exports a [Kind], add that
// to service.Providers, and run providertest.Run on it. The manager never asks for a provider's name: what
// differs between providers is in [Properties].
package provider

import (
	"context"
	"errors"
	"io"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

const (
	// LabelPrefix starts the name of each label that this product sets. A user's labels cannot start with it.
	LabelPrefix = "sandbox-mcp."
	// LabelBuild differs each time that a sandbox's environment is made. A spec without it means any.
	LabelBuild = LabelPrefix + "build"
	// LabelStore is the id of the store that made the environment. A provider needs it only for what several
	// environments share and one of them may change, since the key already differs between stores.
	LabelStore = LabelPrefix + "store"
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
	// It reads only the spec's Image, which may be empty.
	Check(ctx context.Context, spec Spec) error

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

	// Most providers get the remaining methods by embedding [Defaults].

	// PrepareImage makes sure that the engine has the spec's image, so that a sandbox is not given up for one that cannot
	// be had. Build, if not nil, makes an image that it lacks; only a provider with [Properties.BuildsImage] gets one.
	// A provider that learns of a missing image only in Create returns nil.
	PrepareImage(ctx context.Context, spec Spec, build *Build) error

	// Address returns what reaches the same engine from any other process. It is for a provider that, given
	// no address, takes one from the surroundings of this process. Any other returns "".
	Address() string

	// Account names whose environments this process reaches, or is "" if that cannot be told. It outlasts a token.
	Account() string

	// AcrossNetwork reports whether this engine's streams cross a network, for a kind that can also be local.
	// They are then treated as under [Properties.Remote].
	AcrossNetwork() bool

	// Folders returns the workspace's folder and the guest's private state folder on this machine. Both are ""
	// without [Properties.OnHost].
	Folders(id string) (workspace, state string)

	// Shows reports whether commands see a path of this machine although no spec names it. The path has no
	// links in it. Shows is quick after its first call.
	Shows(path string) bool

	// DiskUse returns the bytes of all the environment's own files, and 0 for one that is gone. A provider
	// that cannot tell gives errors.ErrUnsupported.
	DiskUse(ctx context.Context, id string) (int64, error)

	// CopyCaches gives an environment that has never run a copy of what another's commands added to their tools'
	// caches, and names the caches that it left out. A provider that cannot reach the files gives errors.ErrUnsupported.
	CopyCaches(ctx context.Context, parentID string, spec Spec, spare folder.Spare) (left []string, err error)

	// PrepareCaches adds to a spare what CopyCaches would copy from an environment, if anything.
	PrepareCaches(ctx context.Context, parent Spec, spare folder.Spare) error
}

// Defaults has the methods of a [Provider] whose environments have nothing to do with this machine.
type Defaults struct{}

// PrepareImage implements [Provider].
func (Defaults) PrepareImage(context.Context, Spec, *Build) error { return nil }

// Address implements [Provider].
func (Defaults) Address() string { return "" }

// Account implements [Provider].
func (Defaults) Account() string { return "" }

// AcrossNetwork implements [Provider].
func (Defaults) AcrossNetwork() bool { return false }

// Folders implements [Provider].
func (Defaults) Folders(string) (workspace, state string) { return "", "" }

// Shows implements [Provider].
func (Defaults) Shows(string) bool { return false }

// DiskUse implements [Provider].
func (Defaults) DiskUse(context.Context, string) (int64, error) { return 0, errors.ErrUnsupported }

// CopyCaches implements [Provider].
func (Defaults) CopyCaches(context.Context, string, Spec, folder.Spare) ([]string, error) {
	return nil, errors.ErrUnsupported
}

// PrepareCaches implements [Provider].
func (Defaults) PrepareCaches(context.Context, Spec, folder.Spare) error { return nil }

// A Spec describes an environment. It comes with each call, so that a provider remembers nothing of the
// configuration that could go stale. Connect gets the one that Create got, except that Linger,
// Mounts, Hidden, Resources and Progress may differ; they take effect at a start where the provider allows.
type Spec struct {
	ID      string            // the sandbox's key
	Labels  map[string]string // any text; a provider encodes what its engine would refuse
	Image   string            // for providers that use one
	Root    string            // the workspace's absolute path inside; /workspace links to it
	Project string            // the user's folder on this machine, or "" for a git or empty source

	// These two are for a provider with [Properties.SetsUser]. User takes the place of the image's. Devcontainer lets
	// the image's devcontainer.metadata label name one, if User is empty.
	User         string
	Devcontainer bool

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

	// IdleTimeout is how long a lingering environment may go unused, or 0 for ever. The manager enforces it, and so
	// does a provider whose environments cost money while no manager runs.
	IdleTimeout time.Duration

	// NoStart has Connect give [ErrStopped] where it would start the environment.
	NoStart bool

	// Salvage has Connect reach a guest of this build beside the environment's own, which is of another version. It
	// serves only to save the files, and only a provider with [Properties.StopLosesFiles] is asked for it.
	Salvage bool

	// Progress, if not nil, is told of slow steps such as pulling an image. A total of 0 is unknown.
	Progress func(step string, done, total int64) `json:"-"`
}

// BuiltImages starts the name of each image that is made from a [Build]. Such an image is never pulled.
const BuiltImages = "localhost/sandbox-mcp-built:"

// A Build says how to make an image.
type Build struct {
	Dockerfile string // its text
	Target     string
	Args       map[string]string

	// Context is the folder of this machine whose files the build can use, or "" for none. Omits reports whether an
	// absolute path in it must be left out.
	Context string
	Omits   func(path string, isDir bool) bool
}

// Resources limits an environment. A zero field leaves the provider's default.
type Resources struct {
	Memory int64 // bytes
	CPUs   float64
	PIDs   int64
}

// DefaultPIDs is the bound on a sandbox's processes and threads, unless one is set. A build starts a
// compiler for each processor, and each of those may start a thread for each processor.
func DefaultPIDs(cpus int) int64 { return int64(max(4096, min(2*cpus*cpus, 32768))) }

// An Environment is what a provider knows of one sandbox.
type Environment struct {
	ID      string
	Labels  map[string]string
	Running bool
}

// DefaultRoot is the workspace's path for a git or empty source.
const DefaultRoot = "/workspace"

// MovedRoot is where the workspace of a project is if [Spec.RealRoot] moves it.
func MovedRoot(project string) string { return path.Join("/projects", path.Base(project)) }

// RealRoot returns where a provider mounts the workspace, given the home folder inside. That is Root, unless
// the project's own path is right in a folder that must stay writable, such as /tmp. A write to ../side would
// then succeed and be in no checkpoint, so the workspace moves, and the provider has Root lead to it.
// It stays for the sake of mounts beside or in it, which relative paths must reach.
func (s Spec) RealRoot(home string) string {
	parent := path.Dir(s.Root)
	if s.Root != s.Project || !wire.IsToolFolder(parent, home) || wire.IsToolFolder(s.Root, home) ||
		slices.ContainsFunc(s.Mounts, func(mount string) bool { return path.Dir(mount) == parent || tree.Within(mount, s.Root) }) {
		return s.Root
	}
	return MovedRoot(s.Root)
}

// CPUPeriod is the period of [CPUQuota], in microseconds.
const CPUPeriod = 100_000

// CPUQuota returns the cgroup quota for a number of processors, and at least the smallest that the kernel takes.
func CPUQuota(cpus float64) int64 { return max(int64(math.Round(cpus*CPUPeriod)), 1000) }

// Supersedes reports whether the environment with these labels is from another time than the spec. That happens where
// an engine's address led elsewhere for a while, and the sandbox was rebuilt there. To connect to it would take back the
// work done since, so a provider whose address may do that gives errs.NotFound.
func (s Spec) Supersedes(labels map[string]string) bool {
	its, wanted := labels[LabelBuild], s.Labels[LabelBuild]
	return its != "" && wanted != "" && its != wanted
}

// Report calls Progress if it is set.
func (s Spec) Report(step string, done, total int64) {
	if s.Progress != nil {
		s.Progress(step, done, total)
	}
}

// InWorkspace returns an entry of ReadOnly as a path relative to the workspace.
func (s Spec) InWorkspace(path string) (string, error) {
	name := filepath.Clean(path)
	for _, top := range []string{s.Root, s.Bind} {
		if top != "" {
			name = strings.TrimPrefix(name, top+"/")
		}
	}
	if !filepath.IsLocal(name) || name == "." {
		return "", errs.InvalidArgument.Errorf("the read-only path %s is not in the workspace", path)
	}
	return name, nil
}

// RealPaths resolves the links in paths of the host, and leaves out those that do not exist.
func RealPaths(paths []string) (resolved []string) {
	for _, path := range paths {
		if target, err := filepath.EvalSymlinks(path); err == nil && path != "" {
			resolved = append(resolved, target)
		}
	}
	return resolved
}

// CallOnce makes one call on a new stream to a guest, and closes the stream.
func CallOnce[Req, Res any](ctx context.Context, stream io.ReadWriteCloser, method wire.Method[Req, Res], request Req) (Res, error) {
	session, err := wire.Connect(ctx, stream)
	if err != nil {
		return *new(Res), err
	}
	defer session.Close()
	return method.Call(ctx, session, request)
}
