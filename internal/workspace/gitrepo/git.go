// Package gitrepo makes git work in a sandbox as it does outside, and carries commits between the two.
//
// # Guarantees
//
// It never runs the host's git in a workspace, whose configuration and hooks belong to the sandbox. It reads a
// workspace's refs from stored trees, and lets its objects in only through git's own checks. In the project it runs
// git's plumbing, with hooks and the file monitor off, and no filter or merge driver sees a sandbox's content before
// that is approved. No credential in git's settings reaches a sandbox.
//
// # Where to read
//
// A new sandbox gets the project's git folders from a [Sanitizer], and the user's settings from [LoadSettings].
//
// Apply and pull open the [Sides]: each repository as the base, the project and the sandbox have it. "Ours" is always
// the sandbox's version, "theirs" the project's, and "was" the one that they last shared. Both operations start from
// where the sandbox's HEAD is and which files go with that (divergence.go).
//
//   - An apply is planned in plan.go. A commit lands when a branch of the project is moved to it: landing.go works that
//     out for each branch, transfer.go copies the objects, and move.go sets the refs.
//   - An apply to a named branch is in branch.go. It delivers the sandbox's uncommitted changes as a work commit.
//   - A pull decides about the commits in pull.go, and merges the git folders in mergegitdir.go.
//
// A sandbox's git reaches the project's [Remotes] through a [Mirror]. Only that uses the user's credentials.
package gitrepo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

const (
	maxOutput    = 64 << 20
	maxComplaint = 2000
)

// A git runs the host's git in one folder.
type git struct {
	dir      string
	env      []string
	flags    []string
	inherits *os.File // may be nil
}

// inProject returns a git for the project's own repository, never one above it, that uses no network.
func inProject(project string) git {
	return git{
		dir: project,
		env: []string{"GIT_CEILING_DIRECTORIES=" + filepath.Dir(resolved(project)), "GIT_ALLOW_PROTOCOL=none", "GIT_NO_LAZY_FETCH=1"},
	}
}

func (g git) with(env ...string) git {
	g.env = slices.Concat(g.env, env)
	return g
}

// run returns the output without its last newline.
func (g git) run(ctx context.Context, args ...string) (string, error) {
	return g.feed(ctx, nil, args...)
}

var errNoGit = errs.Unavailable.Errorf("git is not installed on the host; install it and try again")

func (g git) command(ctx context.Context, args ...string) *exec.Cmd {
	quiet := []string{"-c", "core.hooksPath=" + os.DevNull, "-c", "core.fsmonitor=", "-c", "gc.auto=0", "-c", "maintenance.auto=false"}
	// On SIGTERM git removes its lock files.
	cmd := hostcmd.New(ctx, syscall.SIGTERM, slices.Concat([]string{"git"}, quiet, g.flags, args))
	cmd.Dir, cmd.Env = g.dir, slices.Concat(environment(), g.env)
	if g.inherits != nil {
		cmd.ExtraFiles = []*os.File{g.inherits}
	}
	return cmd
}

// feed is run with input.
func (g git) feed(ctx context.Context, input io.Reader, args ...string) (string, error) {
	cmd := g.command(ctx, args...)
	stdout, stderr := &text.HeadWriter{Limit: maxOutput}, &text.HeadWriter{Limit: maxComplaint}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = input, stdout, stderr

	switch err := cmd.Run(); {
	case errors.Is(err, exec.ErrNotFound):
		return "", errNoGit
	case ctx.Err() != nil:
		return "", ctx.Err()
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return "", fmt.Errorf("git %s: %s (%w)", args[0], strings.TrimSpace(stderr.String()), err)
	case stdout.Cut:
		return "", errs.LimitExceeded.Errorf("git %s printed more than %d MiB", args[0], maxOutput>>20)
	default:
		return strings.TrimSuffix(stdout.String(), "\n"), nil
	}
}

// refused reports whether git ran and exited with an error, as opposed to not running at all.
func refused(err error) bool {
	_, ok := errors.AsType[*exec.ExitError](err)
	return ok
}

// saidNo reports whether git exited with the code 1, by which its queries answer no.
func saidNo(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.ExitCode() == 1
}

// environment returns this process's environment without the variables that would point git at another repository. A
// server that a git hook started has such variables.
func environment() []string {
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		switch name, _, _ := strings.Cut(variable, "="); name {
		case "GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_CONFIG",
			"GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_NAMESPACE", "GIT_PREFIX", "GIT_QUARANTINE_PATH", "GIT_CURL_VERBOSE":
			return true
		default:
			return strings.HasPrefix(name, "GIT_TRACE")
		}
	})
	return append(env, "LC_ALL=C", "GIT_TERMINAL_PROMPT=0", "GIT_OPTIONAL_LOCKS=0")
}

// resolved returns an absolute path without links, as far as it exists.
func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if abs, err := filepath.Abs(path); err == nil {
		return abs
	}
	return path
}

// readHostFile returns a small regular file's content, or "".
func readHostFile(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxConfig {
		return ""
	}
	data, _ := os.ReadFile(path)
	return string(data)
}

// isObjectName reports whether s is a whole SHA-1 or SHA-256 name.
func isObjectName(s string) bool { return (len(s) == 40 || len(s) == 64) && isHex(s) }

func isHex(s string) bool { return strings.Trim(s, "0123456789abcdef") == "" }

// pathIn returns path as it is meant by a program that runs in dir.
func pathIn(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	// Join would clean away a ".." that follows a link.
	return dir + "/" + path
}
