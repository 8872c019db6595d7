package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A view is the reference that create returns, and that every other tool gets back.
type view struct {
	SandboxID string `json:"sandbox_id"`
	PlanID    string `json:"plan_id"`
	Folder    string `json:"folder"`
	Metadata  struct {
		Project string `json:"project"`
		GitDir  string `json:"git_dir"`
	} `json:"metadata"`
}

type change struct {
	Path      string `json:"path"`
	Operation string `json:"operation"`
}

func git(dir, input string, args ...string) (string, error) {
	// Submodules are left alone, since a repository inside the folder is the sandbox's to configure.
	safe := []string{"-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "submodule.recurse=false"}
	cmd := exec.Command("git", append(safe, args...)...)
	var complaint strings.Builder
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, strings.NewReader(input), &complaint
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("git: %w: %s", err, strings.TrimSpace(complaint.String()))
	}
	return string(out), nil
}

// git names the repository itself: the .git file in the folder is within the sandbox's reach.
func (v view) git(input string, args ...string) (string, error) {
	if _, err := os.Stat(v.Folder); err != nil {
		return "", err
	}
	return git(v.Folder, input, append([]string{"--git-dir", v.Metadata.GitDir, "--work-tree", v.Folder}, args...)...)
}

// stage puts all of the folder in the index, and returns its tree. It lists the files itself, because
// `git add` would run git inside any repository that it met.
func (v view) stage() (string, error) {
	listed, err := v.git("", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
	if err != nil {
		return "", err
	}
	var files strings.Builder
	for path := range strings.SplitSeq(listed, "\x00") {
		if path != "" && !strings.HasSuffix(path, "/") {
			files.WriteString(path + "\x00")
		}
	}
	if _, err := v.git(files.String(), "update-index", "--add", "--remove", "--replace", "--ignore-submodules", "-z", "--stdin"); err != nil {
		return "", err
	}
	tree, err := v.git("", "write-tree")
	return strings.TrimSpace(tree), err
}

// reset makes the folder equal to a tree.
func (v view) reset(tree string) error {
	if _, err := v.stage(); err != nil {
		return err
	}
	_, err := v.git("", "read-tree", "--reset", "-u", tree)
	return err
}

func create(home string, a arguments) (v view, err error) {
	if !filepath.IsLocal(a.SandboxID) || a.Resource == "" {
		return v, failure{"invalid_argument", "a worktree needs a sandbox id, and a project that is a git repository"}
	}
	v.SandboxID, v.PlanID, v.Metadata.Project = a.SandboxID, a.PlanID, a.Resource
	if v.Folder, err = filepath.Abs(filepath.Join(home, a.SandboxID)); err != nil {
		return v, err
	}
	if _, err := git(a.Resource, "", "worktree", "add", "--detach", v.Folder, "HEAD"); err != nil {
		return v, err
	}
	dir, err := git(v.Folder, "", "rev-parse", "--absolute-git-dir")
	v.Metadata.GitDir = strings.TrimSpace(dir)
	return v, err
}

// open returns a handle through which no link leads out of the folder.
func (a arguments) open() (*os.Root, error) {
	if !filepath.IsLocal(a.Path) {
		return nil, failure{"invalid_argument", fmt.Sprintf("%q is not a path in the worktree", a.Path)}
	}
	return os.OpenRoot(a.Ref.Folder)
}

type content struct {
	Content []byte `json:"content"`
}

func read(a arguments) (content, error) {
	root, err := a.open()
	if err != nil {
		return content{}, err
	}
	defer root.Close()
	data, err := root.ReadFile(a.Path)
	return content{data}, err
}

func write(a arguments) (change, error) {
	root, err := a.open()
	if err != nil {
		return change{}, err
	}
	defer root.Close()
	written := change{a.Path, "modified"}
	if _, err := root.Lstat(a.Path); err != nil {
		written.Operation = "added"
	}
	return written, errors.Join(root.MkdirAll(filepath.Dir(a.Path), 0o755), root.WriteFile(a.Path, a.Content, 0o644))
}

type difference struct {
	SandboxID string   `json:"sandbox_id"`
	Entries   []change `json:"entries"`
}

func diff(a arguments) (difference, error) {
	result := difference{SandboxID: a.Ref.SandboxID}
	tree, err := a.Ref.stage()
	if err != nil {
		return result, err
	}
	listed, err := a.Ref.git("", "diff-tree", "-r", "-z", "--name-status", "HEAD", tree)
	operations := map[string]string{"A": "added", "D": "deleted", "M": "modified", "T": "modified"}
	for fields := strings.Split(listed, "\x00"); len(fields) > 1; fields = fields[2:] {
		result.Entries = append(result.Entries, change{fields[1], operations[fields[0]]})
	}
	return result, err
}

// commit applies the changes to the project's working tree, all or nothing.
func commit(a arguments) (done, error) {
	v := a.Ref
	tree, err := v.stage()
	if err != nil {
		return done{}, err
	}
	patch, err := v.git("", "diff-tree", "-r", "-p", "--binary", "HEAD", tree)
	if err != nil || patch == "" {
		return done{}, err
	}
	tip, err := v.git("Applied", "-c", "user.name=worktree", "-c", "user.email=worktree@example.com", "commit-tree", "--no-gpg-sign", "-p", "HEAD", tree)
	if err != nil {
		return done{}, err
	}
	if _, err := git(v.Metadata.Project, patch, "apply", "--whitespace=nowarn"); err != nil {
		return done{}, failure{"conflict", err.Error()}
	}
	_, err = v.git("", "update-ref", "HEAD", strings.TrimSpace(tip))
	return done{}, err
}

// checkpointRef is a ref that goes away with the worktree.
func checkpointRef(name string) string { return fmt.Sprintf("refs/worktree/checkpoints/%x", name) }

func checkpoint(a arguments) (done, error) {
	tree, err := a.Ref.stage()
	if err == nil {
		_, err = a.Ref.git("", "update-ref", checkpointRef(a.Name), tree)
	}
	return done{}, err
}

func restoreCheckpoint(a arguments) (done, error) {
	if _, err := a.Ref.git("", "rev-parse", "--verify", checkpointRef(a.Name)); err != nil {
		return done{}, failure{"not_found", fmt.Sprintf("there is no checkpoint %q", a.Name)}
	}
	return done{}, a.Ref.reset(checkpointRef(a.Name))
}

// cleanup does what `git worktree remove` would, without trusting the folder's .git file.
func cleanup(a arguments) (done, error) {
	return done{}, errors.Join(os.RemoveAll(a.Ref.Folder), os.RemoveAll(a.Ref.Metadata.GitDir))
}
