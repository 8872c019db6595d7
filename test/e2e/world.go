// Package e2e tests the product as a user meets it: the real binary, a real MCP client, the real
// command line. The package itself is the fixture, for its own tests and those of other packages.
//
// A [World] shares nothing with another or with the user, so tests can run in parallel.
package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/test/testenv"
)

// Timeout bounds every wait. It is long because it is only reached when a test fails.
const Timeout = 2 * time.Minute

// OpenPolicy is a configuration that allows everything that a policy can.
const OpenPolicy = "policy: {default: allow, capabilities: {apply: allow}}\n"

// A World is a project, a home folder and a state folder. Change its fields before starting anything.
type World struct {
	Root    string // holds the others, and whatever else a test needs
	Project string
	Home    string
	State   string
	Dir     string   // where programs start; at first the project
	Env     []string // their whole environment
	Flags   []string // global flags
	Binary  string

	t testing.TB
}

// New returns an empty world whose sandboxes are removed when the test ends.
func New(t testing.TB) *World {
	t.Helper()
	testenv.NeedNamespaces(t)
	root, err := filepath.EvalSymlinks(foldertest.Temp(t))
	require.NoError(t, err)
	w := &World{
		Root: root, Project: filepath.Join(root, "project"), Home: filepath.Join(root, "home"), State: filepath.Join(root, "state"),
		Binary: testenv.BinaryUnderTest(t), t: t,
	}
	w.Dir = w.Project
	w.Env = append(testenv.ReportingEnv(t), "HOME="+w.Home, "SANDBOX_MCP_STATE_DIR="+w.State, "LANG=C.UTF-8")
	for _, name := range []string{"PATH", "DOCKER_HOST", "KUBECONFIG"} {
		if value, ok := os.LookupEnv(name); ok {
			w.Env = append(w.Env, name+"="+value)
		}
	}
	require.NoError(t, errors.Join(os.Mkdir(w.Project, 0o755), os.Mkdir(w.Home, 0o755)))
	t.Cleanup(w.removeSandboxes)
	return w
}

func (w *World) removeSandboxes() {
	w.Binary = testenv.Binary(w.t) // It starts faster than one with the race detector.
	var listed Result
	if json.Unmarshal([]byte(w.Try("ls", "--json").Stdout), &listed) == nil {
		for _, box := range listed.Sandboxes {
			w.Try("rm", "--force", "--sandbox", box.Name)
		}
	}
}

// Configure writes the --config file, in place of the last.
func (w *World) Configure(yaml string) {
	w.t.Helper()
	path := filepath.Join(w.Root, "config.yaml")
	// A server's timer reads it at any moment, and would take a half-written one for the last good one.
	require.NoError(w.t, os.WriteFile(path+".new", []byte(yaml), 0o600))
	require.NoError(w.t, os.Rename(path+".new", path))
	if !slices.Contains(w.Flags, path) {
		w.Flags = append(w.Flags, "--config", path)
	}
}

// Path returns the absolute form of a path, which if it is relative starts at the project.
func (w *World) Path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(w.Project, name)
}

// Put writes a file on the host, and returns its path.
func (w *World) Put(name, content string) string {
	w.t.Helper()
	path := w.Path(name)
	require.NoError(w.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(w.t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// Get reads a file on the host.
func (w *World) Get(name string) string {
	w.t.Helper()
	content, err := os.ReadFile(w.Path(name))
	require.NoError(w.t, err)
	return string(content)
}

// Git runs git on the host, in Dir, and returns its output.
func (w *World) Git(args ...string) string {
	w.t.Helper()
	// From 2.47 git's maintenance goes on after the command, with a lock file in .git.
	settings := []string{"-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always", "-c", "maintenance.auto=false"}
	git := exec.Command(testenv.NeedProgram(w.t, "git"), append(settings, args...)...)
	git.Dir, git.Env = w.Dir, w.Env
	output, err := git.CombinedOutput()
	require.NoError(w.t, err, "git %v: %s", args, output)
	return string(output)
}

// Commit commits everything in Dir, which it first makes a repository if need be.
func (w *World) Commit(message string) {
	w.t.Helper()
	w.Git("init", "-q", "-b", "main", "--template=")
	w.Git("add", "-A")
	w.Git("commit", "-q", "--allow-empty", "-m", message)
}

// Fingerprint maps every path below a folder of the host to its mode and content.
func (w *World) Fingerprint(folder string) map[string]string {
	w.t.Helper()
	found := map[string]string{}
	require.NoError(w.t, filepath.WalkDir(w.Path(folder), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			content = w.Get(path)
		}
		found[path] = info.Mode().String() + " " + content
		return nil
	}))
	return found
}

// Command prepares a run of the binary, which is killed when ctx ends.
func (w *World) Command(ctx context.Context, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, w.Binary, slices.Concat(w.Flags, args)...)
	command.Dir, command.Env, command.WaitDelay = w.Dir, w.Env, Timeout
	return command
}

// An Exit is how a run of the command line ended.
type Exit struct {
	Code           int
	Stdout, Stderr string
}

// Try runs the command line, which may fail.
func (w *World) Try(args ...string) Exit {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	command := w.Command(ctx, args...)
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); command.ProcessState == nil {
		require.NoError(w.t, err)
	}
	return Exit{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// Run runs the command line, which must succeed, and returns its standard output.
func (w *World) Run(args ...string) string {
	w.t.Helper()
	exit := w.Try(args...)
	require.Zero(w.t, exit.Code, "sandbox-mcp %s: %s", strings.Join(args, " "), exit.Stderr)
	return exit.Stdout
}

// Await waits until a condition holds. It runs the condition on the test's own goroutine.
func (w *World) Await(what string, condition func() bool) {
	w.t.Helper()
	const step = 20 * time.Millisecond
	for deadline := time.Now().Add(Timeout); !condition(); time.Sleep(step) {
		require.True(w.t, time.Now().Before(deadline), "not within %s: %s", Timeout, what)
	}
}
