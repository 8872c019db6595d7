//go:build linux

// Package soak tries the product for a long time, under crashes and under load.
//
// It judges by reading the project and the workspaces itself, with none of the product's code. It signals
// only processes that it started, and the guests of its own sandboxes. It adopts the orphans of this
// process, so run one trial at a time, beside nothing else that starts processes.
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
	// patience bounds each step. It is below the life of a lease, so waiting one out is a failure.
	patience = 100 * time.Second

	openPolicy = "policy: {default: allow, capabilities: {apply: allow}}\n"
)

// Options are common to all trials.
type Options struct {
	Binary string
	Dir    string // "" is the temporary folder
	Seed   uint64 // it repeats the operations and delays, but not what the scheduler makes of them
	Log    io.Writer

	// Docker is the address of an engine for [Crash] to run Image on. With "" the sandboxes are native.
	Docker, Image string

	repository bool // the project is one of git
}

// A world is a project and a state folder that nothing else uses.
type world struct {
	binary                       string
	root, project, state, config string
	ground                       ground
	keys                         []string // of every sandbox that it may have
}

func newWorld(ctx context.Context, options Options, chance *rand.Rand) (*world, error) {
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
	w := &world{binary: binary, root: root}
	w.project, w.state, w.config = filepath.Join(root, "project"), filepath.Join(root, "state"), filepath.Join(root, "config.yaml")
	provider := "provider: native\n"
	if w.ground = w.native(); options.Docker != "" {
		provider = fmt.Sprintf("image: %q\npools: [{name: soak, provider: docker, address: %q}]\n", options.Image, options.Docker)
		if w.ground, err = openDocker(ctx, options.Docker); err != nil {
			return nil, errors.Join(err, os.Remove(root))
		}
	}
	err = errors.Join(
		os.Mkdir(filepath.Join(root, "home"), 0o755), os.Mkdir(filepath.Join(root, "tmp"), 0o755),
		os.WriteFile(w.config, []byte(provider+openPolicy), 0o600),
		populate(chance, w.project, agentArea), populate(chance, w.project, userArea),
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
	if folder := os.Getenv("GOCOVERDIR"); folder != "" {
		command.Env = append(command.Env, "GOCOVERDIR="+folder)
	}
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
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	j, err := w.start(ctx, args...)
	if err == nil {
		err = j.wait()
	}
	return j.stdout.String(), err
}

func (w *world) native() nativeGround { return nativeGround(filepath.Join(w.state, "native")) }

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
	if left, err := w.ground.left(ctx, w.keys); err != nil || len(left) > 0 {
		return errors.Join(fmt.Errorf("these are left: %q", left), err)
	}
	if mounts, err := os.ReadFile("/proc/self/mountinfo"); err != nil || bytes.Contains(mounts, []byte(w.root)) {
		return errors.Join(fmt.Errorf("a mount is left under %s", w.root), err)
	}
	return awaitNoChildren(ctx, func() {})
}

// end removes the world, unless the trial failed.
func (w *world) end(failure error) error {
	if failure = errors.Join(failure, w.ground.Close()); failure != nil {
		return fmt.Errorf("%w\nthe files are kept in %s", failure, w.root)
	}
	return os.RemoveAll(w.root)
}
