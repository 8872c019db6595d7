package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/fileid"
)

// A protection is a path of the host that commands must not change, or must not read. It is a mount,
// which cannot cover an absent file, and falls off one that the host replaces, as `git config` and most
// editors do. So it is recorded with the file that it covered.
type protection struct {
	Path string `json:"path"`           // absolute, or in the bound folder, where a folder's ends with a slash
	File string `json:"file,omitempty"` // see [fileid.ID]; "" if it is absent
}

// coveredPaths returns the hidden paths that the sandbox would see without a cover.
func coveredPaths(e entry, p provider.Provider) (covered []protection) {
	if e.Engine.Provider == config.ProviderLocal {
		return nil
	}
	mounts, hidden := realPaths(e.Mounts), realPaths(e.Hidden)
	for _, path := range hidden {
		holds := func(folder string) bool { return folder != "" && folder != path && tree.Within(path, folder) }
		info, err := os.Stat(path)
		if err != nil || slices.ContainsFunc(hidden, holds) {
			continue
		}
		shown := slices.ContainsFunc(mounts, holds)
		switch {
		case holds(e.Bind): // A file here is the project's own.
			shown = info.IsDir()
		case holds(e.Project):
			shown = false
		case p != nil && !info.IsDir(): // The folders are this program's own, and stay as they are.
			shown = shown || p.Shows(path)
		}
		if shown {
			covered = append(covered, protection{Path: path, File: fileid.Of(path).String()})
		}
	}
	return covered
}

// realPaths leaves out those that do not exist.
func realPaths(paths []string) (resolved []string) {
	for _, path := range paths {
		if target, err := filepath.EvalSymlinks(path); err == nil {
			resolved = append(resolved, target)
		}
	}
	return resolved
}

// protections returns those that a bound folder needs now.
func protections(cfg *config.Loaded, bind string) []protection {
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

// protect brings an entry's protections up to date.
func (m *Manager) protect(cfg *config.Loaded, e *entry) {
	p, _ := m.provider(e.Engine) // Its first use reports the failure.
	e.Hidden = cfg.PrivatePaths()
	e.Protected, e.Covered = protections(cfg, e.Bind), coveredPaths(*e, p)
}

// canProtect reports whether the old environment can get the wanted protections, with a restart at most.
func (m *Manager) canProtect(old, want entry) bool {
	coversAtStart := m.properties(want).HidesAtStart
	return samePaths(old.Protected, want.Protected) && (coversAtStart || samePaths(old.Covered, want.Covered))
}

// protected reports whether the box's protections still hold.
func (b *Conn) protected() bool {
	e := b.entry
	e.Hidden = *b.hidden.Load()
	return slices.Equal(e.Protected, protections(b.Config(), e.Bind)) && slices.Equal(e.Covered, coveredPaths(e, b.provider))
}

// protectAgain stops an environment whose protections fell off, since a start mounts them anew.
func (m *Manager) protectAgain(ctx context.Context, old, want entry) (notice string, _ error) {
	if slices.Equal(old.Protected, want.Protected) && slices.Equal(old.Covered, want.Covered) {
		return "", nil
	}
	if running, _ := m.census().running(ctx, old); running {
		notice = "A file that must be hidden or read-only, such as a secret or .git/config, came or was replaced on the host, so the sandbox was restarted to protect it. Its processes have ended."
	}
	return notice, m.halt(ctx, old)
}
