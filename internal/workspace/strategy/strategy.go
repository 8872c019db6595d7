// Package strategy runs custom strategies. A custom strategy is a program of the user's that keeps a sandbox's
// changes apart from some resource, such as a repository or a database, until they are committed. It speaks MCP on
// its standard input and output, and calls one sandbox's private version of the resource a view.
//
// A program is started only from a folder that the configuration allows, and only used if it has every tool of the
// protocol.
package strategy

import (
	"context"
	"errors"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A Strategy keeps changes apart from a resource until they are committed. It is safe for parallel use.
// After Cleanup a reference is errs.NotFound to every operation but Cleanup, which can be repeated.
type Strategy interface {
	// Create starts a new, unchanged view of the resource.
	Create(ctx context.Context, request CreateRequest) (Ref, error)

	// Diff lists how the view differs from what was created or last committed.
	Diff(ctx context.Context, ref Ref) (Diff, error)

	// Commit carries the view's changes to the resource.
	Commit(ctx context.Context, ref Ref) error

	// Rollback drops the changes that are not committed.
	Rollback(ctx context.Context, ref Ref) error

	// Checkpoint saves the view under a name.
	Checkpoint(ctx context.Context, ref Ref, name string) error

	// RestoreCheckpoint returns the view to a saved state. An unknown name is errs.NotFound.
	RestoreCheckpoint(ctx context.Context, ref Ref, name string) error

	// Cleanup gives up the view, with its changes and checkpoints.
	Cleanup(ctx context.Context, ref Ref) error
}

// A CreateRequest asks for a view.
type CreateRequest struct {
	SandboxID string `json:"sandbox_id"` // what the view is to be called, unless the strategy has ids of its own
	PlanID    string `json:"plan_id"`    // the id of the sandbox's history
	Resource  string `json:"resource"`   // the project's folder, or "" if there is none
}

// A Diff is a view's changes. No entry has an empty path.
type Diff struct {
	SandboxID string        `json:"sandbox_id"`
	Entries   []tree.Change `json:"entries"`
}

// A Ref names a view. Its JSON form is part of the state format and of the protocol.
type Ref struct {
	SandboxID string            `json:"sandbox_id"`
	PlanID    string            `json:"plan_id"`
	Folder    string            `json:"folder,omitempty"`   // if set, the folder of this machine that serves as the workspace
	Metadata  map[string]string `json:"metadata,omitempty"` // whatever the strategy wants to remember
}

// A Registry keeps the running programs by the name of their strategy. The zero value is ready, and it is safe for
// parallel use.
type Registry struct {
	mu     sync.Mutex
	byName map[string]*program
}

// Open returns a custom strategy of the configuration. It starts the program, unless one is running with the same command.
func (r *Registry) Open(ctx context.Context, cfg *config.Loaded, name string) (Strategy, error) {
	configured := cfg.Config.Strategies.Custom[name].Command
	if strings.TrimSpace(name) == "" {
		return nil, errs.InvalidArgument.Errorf("a strategy needs a name")
	}
	if len(configured) == 0 || configured[0] == "" {
		return nil, errs.InvalidArgument.Errorf("the strategy %q has no command; set strategies.custom.%[1]s.command", name)
	}
	path, err := allowedProgram(cfg, name, configured[0])
	if err != nil {
		return nil, err
	}
	command := append([]string{path}, configured[1:]...)
	r.mu.Lock()
	known := r.byName[name]
	r.mu.Unlock()
	if known != nil && slices.Equal(known.command, command) {
		return known, nil
	}

	started := &program{name: name, command: command, dir: cfg.Places.Project, check: func() error { return cfg.CheckCommand(configured) }}
	if _, err := started.connect(ctx); err != nil {
		return nil, err
	}
	r.mu.Lock()
	if r.byName == nil {
		r.byName = map[string]*program{}
	}
	replaced := r.byName[name]
	r.byName[name] = started
	r.mu.Unlock()
	if replaced != nil {
		replaced.close()
	}
	return started, nil
}

// Close ends every program.
func (r *Registry) Close() {
	r.mu.Lock()
	all := r.byName
	r.byName = nil
	r.mu.Unlock()
	for _, p := range all {
		p.close()
	}
}

// Check starts each custom strategy of the configuration once, and returns the names of those that work, in order.
// The error tells of all the others.
func Check(ctx context.Context, cfg *config.Loaded) (working []string, err error) {
	var registry Registry
	defer registry.Close()
	for _, name := range slices.Sorted(maps.Keys(cfg.Config.Strategies.Custom)) {
		if _, errOpen := registry.Open(ctx, cfg, name); errOpen != nil {
			err = errors.Join(err, errOpen)
		} else {
			working = append(working, name)
		}
	}
	return working, err
}

// allowedProgram returns where a program really is, if that is in one of the allowed folders.
func allowedProgram(cfg *config.Loaded, name, program string) (string, error) {
	if strings.Contains(program, "/") && !filepath.IsAbs(program) {
		program = filepath.Join(cfg.Places.Project, program)
	}
	path, err := exec.LookPath(program)
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return "", errs.Unavailable.Errorf("the program of the strategy %q cannot be run: %w; check its command, and strategies.allowed_prefixes", name, err)
	}
	for _, prefix := range cfg.Config.Strategies.AllowedPrefixes {
		if folder, err := filepath.EvalSymlinks(prefix); err == nil {
			if inside, err := filepath.Rel(folder, path); err == nil && filepath.IsLocal(inside) {
				return path, nil
			}
		}
	}
	return "", errs.Denied.Errorf("the program of the strategy %q, %s, is outside strategies.allowed_prefixes; move it, or add its folder there", name, path)
}
