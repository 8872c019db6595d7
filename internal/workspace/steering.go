package workspace

import (
	"context"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/filename"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// steeringNames are the files and folders, at any depth and in any letter case, that editors, agents,
// shells and git obey without being asked to.
var steeringNames = [...]string{
	"sandbox-mcp.yaml", "sandbox-mcp.yml", "sandbox-mcp.json",
	".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".opencode", "opencode.json", "opencode.jsonc",
	".vscode", ".zed", ".idea", ".devcontainer", ".devcontainer.json", ".envrc",
	".husky", ".githooks", ".git-hooks", ".hooks", ".pre-commit-config.yaml", ".lefthook", "lefthook.yml", ".lefthook.yml",
}

// steering returns those of the changed paths that would run or configure programs on the host, once the project is in
// the given state. A link that leads out of the project or into .git counts too.
func (t *txn) steering(ctx context.Context, state tree.Hash, deltas []tree.Delta) ([]string, error) {
	if len(deltas) == 0 {
		return nil, nil
	}
	named, err := t.steeringPaths(ctx, state, deltas)
	if err != nil {
		return nil, err
	}
	steers := func(file string) bool {
		file = filename.Fold(file)
		return tree.InGit(file) ||
			slices.ContainsFunc(named, func(p string) bool { return tree.Within(file, p) || file != "" && tree.Within(p, file) }) ||
			slices.ContainsFunc(strings.Split(file, "/"), func(name string) bool { return slices.Contains(steeringNames[:], name) })
	}
	var found []string
	for _, d := range deltas {
		flagged := steers(d.Path)
		if !flagged && d.New.Kind == tree.Link {
			target, inside, err := resolveLinks(ctx, t.batch, state, t.projectPath, d.Path)
			if err != nil {
				return nil, err
			}
			flagged = !inside || tree.InGit(target)
		}
		if flagged {
			found = append(found, d.Path)
		}
	}
	return found, nil
}

// steeringPaths returns, folded, the paths that the settings, steeringNames and git's configuration name, and
// the targets of any links among them.
func (t *txn) steeringPaths(ctx context.Context, state tree.Hash, deltas []tree.Delta) ([]string, error) {
	hooks, err := t.gitPaths(ctx, state, deltas)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, name := range slices.Concat(t.settings.Load().Steering, steeringNames[:], hooks) {
		target, inside, err := resolveLinks(ctx, t.batch, state, t.projectPath, name)
		if err != nil {
			return nil, err
		}
		paths = append(paths, filename.Fold(name))
		if inside && target != "" {
			paths = append(paths, filename.Fold(target))
		}
	}
	return paths, nil
}

// gitPaths returns the project's paths that hold git's hooks and settings, for the top repository and for each nested
// one that has a change.
func (t *txn) gitPaths(ctx context.Context, state tree.Hash, deltas []tree.Delta) ([]string, error) {
	repositories, seen := []string{""}, map[string]bool{"": true}
	for _, d := range deltas {
		for dir, _ := tree.Split(d.Path); !seen[dir]; dir, _ = tree.Split(dir) {
			seen[dir] = true
			git, err := tree.Lookup(ctx, t.batch, state, dir+"/.git")
			if err != nil {
				return nil, err
			}
			// Only a repository that is in the project already counts. Git is never run in one that the sandbox made.
			if git.Exists() && gitrepo.IsRepository(filepath.Join(t.projectPath, dir)) {
				repositories = append(repositories, dir)
			}
		}
	}
	project, err := filepath.EvalSymlinks(t.projectPath)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, dir := range repositories {
		named, err := gitrepo.SteeringPaths(ctx, filepath.Join(project, dir))
		if err != nil {
			return nil, err
		}
		for _, path := range named {
			if tree.Within(path, project) {
				paths = append(paths, strings.TrimPrefix(path[len(project):], "/"))
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths), nil
}
