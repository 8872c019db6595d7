package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
)

// A protection is a path that commands must not change in a workspace that is a folder of the host. It
// is a mount, which cannot cover an absent file, and falls off one that the host replaces, as
// `git config` and most editors do. So it is recorded with the file that it covered.
type protection struct {
	Path string `json:"path"`           // a folder's ends with a slash
	File string `json:"file,omitempty"` // see fileID; "" if it is absent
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
		all[i] = protection{path, fileID(filepath.Join(bind, path))}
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

// protected reports whether the box's protections still hold.
func (b *Box) protected() bool {
	return slices.Equal(b.entry.Protected, protections(b.Config(), b.entry.Bind))
}

// protectAgain stops an environment whose protections fell off, since a start mounts them anew.
func (m *Manager) protectAgain(ctx context.Context, old, want entry) (notice string, _ error) {
	if slices.Equal(old.Protected, want.Protected) {
		return "", nil
	}
	if running, _ := m.census().running(ctx, old); running {
		notice = "A read-only file such as .git/config was replaced on the host, so the sandbox was restarted to protect it again. Its processes have ended."
	}
	return notice, m.halt(ctx, old)
}
