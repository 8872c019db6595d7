package sandbox

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/fileid"
)

// A protection is a path of the host that commands must not change, or must not read. A mount enforces
// it. A mount cannot cover an absent file, and no longer covers one that the host replaces, as `git config` and
// most editors do. So the record says which file was covered, and a change restarts or rebuilds the sandbox.
type protection struct {
	Path string `json:"path"`           // absolute, or in the bound folder, where a folder's ends with a slash
	File string `json:"file,omitempty"` // see [fileid.ID]; "" if it is absent
}

// coveredPaths returns the hidden paths that the sandbox would see without a cover. The provider may be nil.
func coveredPaths(r record, p provider.Provider) (covered []protection) {
	mounts, hidden := provider.RealPaths(r.Mounts), provider.RealPaths(r.Hidden)
	for _, path := range hidden {
		holds := func(folder string) bool { return folder != "" && folder != path && tree.Within(path, folder) }
		info, err := os.Stat(path)
		if err != nil || slices.ContainsFunc(hidden, holds) {
			continue
		}
		shown := slices.ContainsFunc(mounts, holds)
		switch {
		case holds(r.Bind): // A file here is the project's own.
			shown = info.IsDir()
		case holds(r.Project):
			shown = false
		case p != nil && !info.IsDir(): // The hidden folders are this program's own, and are never replaced.
			shown = shown || p.Shows(path)
		}
		if shown {
			covered = append(covered, protection{Path: path, File: fileid.Of(path).String()})
		}
	}
	return covered
}

// readOnlyPaths returns the paths in a bound folder through which a command could make the host run something.
func readOnlyPaths(cfg *config.Loaded, bind string) []protection {
	if bind == "" {
		return nil
	}
	if root, err := os.OpenRoot(bind); err == nil {
		_ = root.Mkdir(".git/hooks", 0o755) // It exists, or its parent does not.
		_ = root.Close()
	}
	paths := []string{".git/config", ".git/hooks/", "sandbox-mcp.yaml", "sandbox-mcp.yml"}
	for _, path := range append(hostPrograms(cfg), cfg.Places.ConfigFile, cfg.Places.UserFile, cfg.Places.StateDir) {
		// A link on the way needs protecting as much as its target.
		folder, _ := filepath.EvalSymlinks(filepath.Dir(path))
		target, _ := filepath.EvalSymlinks(path)
		for _, form := range []string{path, filepath.Join(folder, filepath.Base(path)), target} {
			if name, inside := strings.CutPrefix(form, bind+"/"); inside && !slices.Contains(paths, name) {
				paths = append(paths, name)
			}
		}
	}
	all := make([]protection, len(paths))
	for i, path := range paths {
		all[i] = protection{Path: path, File: fileid.Of(filepath.Join(bind, path)).String()}
	}
	return all
}

// hostPrograms lists the files that the configuration has the host run: programs, and their scripts.
func hostPrograms(cfg *config.Loaded) (paths []string) {
	for _, command := range hostCommands(cfg) {
		for i, word := range command {
			path := inProject(cfg, word)
			if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && (i <= 1 || info.Mode()&0o111 != 0) {
				paths = append(paths, path)
			}
		}
	}
	slices.Sort(paths)
	return paths
}

// samePaths reports whether two lists cover the same paths, if not the same files.
func samePaths(a, b []protection) bool {
	return slices.EqualFunc(a, b, func(a, b protection) bool { return a.Path == b.Path && (a.File == "") == (b.File == "") })
}

// lacksBoundPath reports whether the host no longer has the bound folder, or a file that was mounted read-only in it.
func (r record) lacksBoundPath() bool {
	missing := func(path string) bool {
		_, err := os.Stat(filepath.Join(r.Bind, path))
		return err != nil
	}
	return r.Bind != "" && (missing(".") || slices.ContainsFunc(r.Protected, func(p protection) bool { return p.File != "" && missing(p.Path) }))
}

// hostCommands lists what the configuration has the host run.
func hostCommands(cfg *config.Loaded) [][]string {
	c := &cfg.Config
	commands := [][]string{c.Hooks.OnFile, c.Hooks.OnFileCreate, c.Hooks.OnFileChange, c.Hooks.OnFileDelete, c.Hooks.OnReady, c.Hooks.OnError, c.Hooks.OnDestroy}
	for _, tool := range c.Bridge.Tools {
		commands = append(commands, tool.Command)
	}
	for _, server := range c.Bridge.Servers {
		commands = append(commands, server.Command)
	}
	for _, strategy := range c.Strategies.Custom {
		commands = append(commands, strategy.Command)
	}
	return commands
}

func inProject(cfg *config.Loaded, word string) string {
	if filepath.IsAbs(word) {
		return word
	}
	return filepath.Join(cfg.Places.Project, word)
}

// hostPaths lists what the configuration has the host read or run in the project.
func hostPaths(cfg *config.Loaded) []string {
	var paths []string
	for _, word := range append(slices.Concat(hostCommands(cfg)...), cfg.Places.ConfigFile, cfg.Places.UserFile) {
		if path, inside := strings.CutPrefix(inProject(cfg, word), cfg.Config.Workspace.Source.Path+"/"); inside && tree.ValidPath(path) {
			paths = append(paths, path)
		}
	}
	return paths
}
