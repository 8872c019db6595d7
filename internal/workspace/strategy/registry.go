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
	"sandbox-mcp/internal/support/errs"
)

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
