//go:build linux

// Package soak runs the product through crashes, power cuts, load and greedy tenants. One such run is a trial.
//
// It checks the outcome by reading the project and the workspaces itself, with none of the product's code.
// It signals only processes that it started, and the guests of its own sandboxes. It adopts and reaps every
// orphan below this process, so run one trial at a time, beside nothing else that starts processes.
package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const (
	// stepTimeout is shorter than a lease, so a step that waits for a lease to expire fails.
	stepTimeout = 100 * time.Second

	openPolicy = "policy: {default: allow, capabilities: {apply: allow}}\n"
)

// Options are common to all trials.
type Options struct {
	Binary string
	Env    []string // more variables for the binary
	Dir    string   // "" is the temporary folder
	Seed   uint64   // the same seed gives the same operations and delays, though a kill may hit another step
	Log    io.Writer

	// Docker is the address of an engine for [Crash] to run Image on. With "" the sandboxes are native.
	Docker, Image string

	repository bool // the project is a git repository
}

// A world is a project and a state folder that nothing else uses.
type world struct {
	binary                       string
	env                          []string
	root, project, state, config string
	inspector                    inspector
	keys                         []string // of every sandbox that it may have
}

func newWorld(ctx context.Context, options Options, random *rand.Rand) (*world, error) {
	if err := adoptOrphans(); err != nil {
		return nil, err
	}
	binary, err := filepath.Abs(options.Binary)
	if err != nil {
		return nil, err
	}
	root, err := os.MkdirTemp(options.Dir, "soak-")
	if err == nil {
		root, err = filepath.Abs(root)
	}
	if err != nil {
		return nil, err
	}
	w := &world{binary: binary, env: options.Env, root: root}
	w.project, w.state, w.config = filepath.Join(root, "project"), filepath.Join(root, "state"), filepath.Join(root, "config.yaml")
	provider := "provider: native\n"
	w.inspector = w.native()
	if options.Docker != "" {
		provider = fmt.Sprintf("image: %q\npools: [{name: soak, provider: docker, address: %q}]\n", options.Image, options.Docker)
		if w.inspector, err = openDocker(ctx, options.Docker); err != nil {
			return nil, errors.Join(err, os.Remove(root))
		}
	}
	err = errors.Join(
		os.Mkdir(filepath.Join(root, "home"), 0o755), os.Mkdir(filepath.Join(root, "tmp"), 0o755),
		os.WriteFile(w.config, []byte(provider+openPolicy), 0o600),
		populate(random, w.project, agentArea), populate(random, w.project, userArea),
	)
	if err == nil && options.repository {
		_, err = shell(ctx, w.project, "set -e; git init -q -b "+mainBranch+
			"; git config user.name Soak; git config user.email soak@example.com; git config gc.auto 0; git add -A; git commit -qm First")
	}
	return w, err
}

func (w *world) command(ctx context.Context, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, w.binary, append([]string{"--state-dir", w.state, "--config", w.config}, args...)...)
	command.Dir, command.Env = w.project, []string{"HOME=" + filepath.Join(w.root, "home"), "TMPDIR=" + filepath.Join(w.root, "tmp"), "PATH=/usr/bin:/bin"}
	command.Env = append(command.Env, w.env...)
	return command
}

// A job is a run of the command line.
type job struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

func (w *world) start(ctx context.Context, args ...string) (*job, error) {
	j := &job{Cmd: w.command(ctx, args...)}
	j.Stdout, j.Stderr = &j.stdout, &j.stderr
	return j, j.Start()
}

func (j *job) wait() error {
	if err := j.Wait(); err != nil {
		return fmt.Errorf("%s: %w: %s%s", strings.Join(j.Args, " "), err, &j.stdout, &j.stderr)
	}
	return nil
}

func (w *world) run(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	j, err := w.start(ctx, args...)
	if err == nil {
		err = j.wait()
	}
	return j.stdout.String(), err
}

func (w *world) native() nativeInspector { return nativeInspector(filepath.Join(w.state, "native")) }

// clear verifies the store, removes the sandboxes, and makes sure that nothing at all is left of them.
func (w *world) clear(ctx context.Context, sandboxes ...string) error {
	steps := [][]string{{"verify"}}
	for _, name := range sandboxes {
		steps = append(steps, []string{"rm", "--force", "--sandbox", name})
	}
	for _, step := range append(steps, []string{"gc", "--grace", "0s"}, []string{"verify"}) {
		if _, err := w.run(ctx, step...); err != nil {
			return err
		}
	}
	if left, err := w.inspector.left(ctx, w.keys); err != nil || len(left) > 0 {
		return errors.Join(fmt.Errorf("these are left: %q", left), err)
	}
	if mounts, err := os.ReadFile("/proc/self/mountinfo"); err != nil || bytes.Contains(mounts, []byte(w.root)) {
		return errors.Join(fmt.Errorf("a mount is left under %s", w.root), err)
	}
	return awaitNoChildren(ctx, func() {})
}

// end removes the world, unless the trial failed.
func (w *world) end(failure error) error {
	failure = errors.Join(failure, w.inspector.Close())
	if failure != nil {
		return fmt.Errorf("%w\nthe files are kept in %s", failure, w.root)
	}
	return os.RemoveAll(w.root)
}
