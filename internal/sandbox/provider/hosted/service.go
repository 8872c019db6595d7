package hosted

import (
	"context"
	"io"
	"time"

	"sandbox-mcp/internal/sandbox/provider"
)

// A Service is one vendor's API. Its methods are safe for concurrent use.
type Service interface {
	// Create orders a machine whose network is closed, and that stops by itself after [OffAfter] with its files kept.
	// It need not wait for the machine.
	Create(ctx context.Context, order Order) error

	// Find returns the machine with a name, or errs.NotFound. It does not start the machine, or count as a use of it.
	Find(ctx context.Context, name string) (Machine, error)

	// List describes the machines of the account, which may include those of other programs. It uses none of them.
	List(ctx context.Context) ([]Summary, error)
}

// An Order describes a machine to make.
type Order struct {
	Name      string
	Tags      map[string]string // with short names, and values of at most 256 letters, digits, - and _
	Image     string            // for a service that runs one
	Resources provider.Resources
}

// A Summary is what a service says of a machine without using it.
type Summary struct {
	Name string
	Tags map[string]string
	On   bool

	// Paused says that the machine is not on, but has processes that go on when it is next used.
	Paused bool
}

// A Machine is a service's virtual machine or container. Its methods are not safe for concurrent use.
type Machine interface {
	// Summary describes the machine as it was found.
	Summary() Summary

	// Start returns when the machine is on. One that has lost its files is errs.NotFound.
	Start(ctx context.Context) error

	// NetworkClosed reports whether the service says that it lets no connection out of the machine.
	NetworkClosed(ctx context.Context) (bool, error)

	// Run runs a script with sh, as the machine's usual user. It may be run twice.
	Run(ctx context.Context, script string) (output string, exitCode int, err error)

	// Upload writes a file that Run can read.
	Upload(ctx context.Context, path string, content []byte) error

	// Dial returns a stream to a new run of [StdioScript]. The stream outlives ctx.
	Dial(ctx context.Context) (io.ReadWriteCloser, error)

	// KeepOn has the machine stay on for about that long, as far as the service allows, and then stop by itself.
	// The length may be [Forever].
	KeepOn(ctx context.Context, length time.Duration) error

	// Stop ends the machine's commands, and keeps its files. Stopping a stopped one succeeds.
	Stop(ctx context.Context) error

	// Delete removes the machine with all that the service keeps of it. Deleting one that is gone succeeds.
	Delete(ctx context.Context) error
}

const (
	// OffAfter is how long a machine stays on after its last use, so that the next command need not wait for a start.
	OffAfter = 5 * time.Minute

	// Forever is longer than any machine is needed.
	Forever = 10 * 365 * 24 * time.Hour
)
