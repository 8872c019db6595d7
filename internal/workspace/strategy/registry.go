package strategy

import (
	"context"
	"errors"
	"io"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

// A Registry holds strategies by name. The zero value is empty. It is safe for parallel use.
type Registry struct {
	mu     sync.Mutex
	byName map[string]Strategy
}

// Register adds a strategy, in place of one of that name.
func (r *Registry) Register(name string, s Strategy) error {
	if strings.TrimSpace(name) == "" {
		return errs.InvalidArgument.Errorf("a strategy needs a name")
	}
	r.mu.Lock()
	old := r.byName[name]
	if r.byName == nil {
		r.byName = map[string]Strategy{}
	}
	r.byName[name] = s
	r.mu.Unlock()
	return release(old)
}

func release(s Strategy) error {
	if closer, ok := s.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

// RegisterProgram starts a custom strategy of the configuration, and adds it if it has every operation.
// One that is registered with the same command is kept.
func (r *Registry) RegisterProgram(ctx context.Context, cfg *config.Loaded, name string) error {
	command := slices.Clone(cfg.Config.Strategies.Custom[name].Command)
	if len(command) == 0 || command[0] == "" {
		return errs.InvalidArgument.Errorf("the strategy %q has no command; set strategies.custom.%[1]s.command", name)
	}
	var err error
	if command[0], err = allowedProgram(cfg, name, command[0]); err != nil {
		return err
	}
	if known, _ := r.Get(name); known != nil {
		if program, ok := known.(*Program); ok && slices.Equal(program.command, command) {
			return nil
		}
	}
	program := &Program{name: name, command: command, dir: cfg.Places.Project, check: func() error {
		return cfg.CheckCommand(cfg.Config.Strategies.Custom[name].Command)
	}}
	if _, err := program.connect(ctx); err != nil {
		return err
	}
	if err := r.Register(name, program); err != nil {
		return errors.Join(err, program.Close())
	}
	return nil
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

// RegisterAll registers every custom strategy of the configuration. One that is refused does not stop the others.
func (r *Registry) RegisterAll(ctx context.Context, cfg *config.Loaded) (err error) {
	for _, name := range slices.Sorted(maps.Keys(cfg.Config.Strategies.Custom)) {
		err = errors.Join(err, r.RegisterProgram(ctx, cfg, name))
	}
	return err
}

// Get returns a strategy, or errs.NotFound.
func (r *Registry) Get(name string) (Strategy, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.byName[name]; s != nil {
		return s, nil
	}
	return nil, errs.NotFound.Errorf("there is no strategy %q; add it under strategies.custom", name)
}

// Has reports whether a name is registered.
func (r *Registry) Has(name string) bool {
	_, err := r.Get(name)
	return err == nil
}

// List returns the names in order.
func (r *Registry) List() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Keys(r.byName))
}

// Clear removes every strategy, and ends the programs.
func (r *Registry) Clear() (err error) {
	r.mu.Lock()
	all := r.byName
	r.byName = nil
	r.mu.Unlock()
	for _, s := range all {
		err = errors.Join(err, release(s))
	}
	return err
}
