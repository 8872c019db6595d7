package workspace

import (
	"context"
	"io"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/tree"
)

// steeringNames are the files and folders, at any depth and in any letter case, that editors, agents,
// shells and git obey without being asked to.
var steeringNames = [...]string{
	"sandbox-mcp.yaml", "sandbox-mcp.yml", "sandbox-mcp.json",
	".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".opencode", "opencode.json", "opencode.jsonc",
	".vscode", ".zed", ".idea", ".devcontainer", ".envrc",
	".husky", ".githooks", ".git-hooks", ".hooks", ".pre-commit-config.yaml", ".lefthook", "lefthook.yml", ".lefthook.yml",
}

// maxGitConfig is how much of the project's git configuration is searched for a folder of hooks.
const maxGitConfig = 1 << 20

// steering returns the changed paths that would run or steer programs on the host, in the project's new state.
func (t *turn) steering(ctx context.Context, state tree.Hash, deltas []tree.Delta) ([]string, error) {
	named, err := t.steeringPaths(ctx, state)
	if err != nil {
		return nil, err
	}
	steers := func(file string) bool {
		file = strings.ToLower(file)
		return tree.InGit(file) ||
			slices.ContainsFunc(named, func(p string) bool { return tree.Within(file, p) || file != "" && tree.Within(p, file) }) ||
			slices.ContainsFunc(strings.Split(file, "/"), func(name string) bool { return slices.Contains(steeringNames[:], name) })
	}
	var found []string
	for _, d := range deltas {
		flagged := steers(d.Path)
		if !flagged && d.New.Kind == tree.Link {
			target, inside, err := follow(ctx, t.batch, state, t.projectPath(), d.Path)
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

// steeringPaths returns, in lower case, what the configuration and git name, and where links among
// those and the well-known names lead.
func (t *turn) steeringPaths(ctx context.Context, state tree.Hash) ([]string, error) {
	hooks, err := t.gitHooks(ctx, state)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, name := range slices.Concat(t.settings.Load().Steering, steeringNames[:], hooks) {
		target, inside, err := follow(ctx, t.batch, state, t.projectPath(), name)
		if err != nil {
			return nil, err
		}
		if paths = append(paths, strings.ToLower(name)); inside && target != "" {
			paths = append(paths, strings.ToLower(target))
		}
	}
	return paths, nil
}

// gitHooks returns the folder that core.hooksPath names, and the hooks in .git, which may be links.
func (t *turn) gitHooks(ctx context.Context, state tree.Hash) (paths []string, err error) {
	hooks, err := tree.Lookup(ctx, t.batch, state, ".git/hooks")
	if err != nil {
		return nil, err
	}
	listing, err := tree.Load(ctx, t.batch, hooks.Subtree())
	if err != nil {
		return nil, err
	}
	paths = append(paths, ".git/hooks")
	for _, e := range listing {
		if e.Kind == tree.Link {
			paths = append(paths, ".git/hooks/"+e.Name)
		}
	}
	config, err := tree.Lookup(ctx, t.batch, state, ".git/config")
	if err != nil || config.Kind != tree.File {
		return paths, err
	}
	blob, err := t.batch.OpenBlob(ctx, config.Hash)
	if err != nil {
		return nil, err
	}
	defer blob.Close()
	data, err := io.ReadAll(io.LimitReader(blob, maxGitConfig))
	for line := range strings.Lines(string(data)) {
		if key, value, ok := strings.Cut(line, "="); ok && strings.EqualFold(strings.TrimSpace(key), "hooksPath") {
			value = strings.TrimPrefix(strings.Trim(strings.TrimSpace(value), `"`), t.projectPath()+"/")
			paths = append(paths, path.Clean(value))
		}
	}
	return paths, err
}

func (w *Workspace) projectPath() string {
	if w.project == nil {
		return w.custom.Project
	}
	return w.project.path
}
