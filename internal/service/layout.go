package service

import (
	"cmp"
	"path"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	workspaceLink = "/workspace"
	maxPath       = 4096
)

// A layout says where a workspace is, and translates between the paths of callers, which start where
// commands do, and those of the workspace, which start at its root.
type layout struct {
	root  string // absolute, inside the sandbox
	start string // where commands start, relative to root
	// standIn is the project's path if the workspace cannot be mounted there, so that a path which
	// would reach the user's own files means the workspace, as it does under every other provider.
	standIn string
}

// layoutOf knows only where commands start, which is enough to show paths.
func layoutOf(loaded *config.Loaded) layout {
	if loaded.Config.Workspace.Source.Path != loaded.Places.Project {
		return layout{}
	}
	return layout{start: loaded.Places.Start}
}

func layoutIn(loaded *config.Loaded, conn *sandbox.Conn) layout {
	l := layoutOf(loaded)
	l.root = conn.Root
	if conn.Unisolated || conn.Root == provider.MovedRoot(loaded.Config.Workspace.Source.Path) {
		l.standIn = cmp.Or(loaded.Config.Workspace.Source.Path, workspaceLink)
	}
	return l
}

func checkPath(argument, name string) error {
	switch {
	case name == "":
		return errs.InvalidArgument.Errorf("%s must not be empty; \".\" is where commands start", argument)
	case strings.ContainsRune(name, 0):
		return errs.InvalidArgument.Errorf("%s holds a NUL byte, which no path can", argument)
	case len(name) > maxPath:
		return errs.InvalidArgument.Errorf("%s is longer than %d bytes, which no path can be", argument, maxPath)
	}
	return nil
}

// under returns the part of an absolute path that lies below a folder.
func under(folder, name string) (string, bool) {
	rest, ok := strings.CutPrefix(name, strings.TrimSuffix(folder, "/"))
	return strings.TrimPrefix(rest, "/"), ok && folder != "" && (rest == "" || rest[0] == '/')
}

// file names a path for the guest, which resolves it.
func (l layout) file(name string) wire.Path {
	if l.standIn != "" && path.IsAbs(name) {
		if inside, err := l.inWorkspace(name); err == nil {
			name = path.Join(l.root, inside)
		}
	}
	return wire.Path{Dir: l.start, Name: name}
}

// folder gives a command's working folder. It is not cleaned, since ".." may follow a link.
func (l layout) folder(cwd string) string {
	switch {
	case path.IsAbs(cwd):
		return l.file(cwd).Name
	case wire.InHome(cwd):
		return cwd
	case cwd == "" || l.start == "":
		return l.start + cwd
	}
	return l.start + "/" + cwd
}

// inWorkspace returns a path relative to the root, which is "" for the root itself.
func (l layout) inWorkspace(name string) (string, error) {
	absolute := path.Clean(name)
	if !path.IsAbs(name) {
		absolute = path.Join(l.root, l.start, name)
	}
	for _, root := range []string{l.root, l.standIn, workspaceLink} {
		if inside, ok := under(root, absolute); ok {
			return inside, nil
		}
	}
	return "", errs.InvalidArgument.Errorf("the path %q is outside the workspace %s, and only that has checkpoints", name, l.root)
}

// inHome reports whether a path names something in the home folder, and outside the workspace.
func (l layout) inHome(home, name string) bool {
	if wire.InHome(name) {
		name = home + name[1:]
	}
	_, inside := under(home, path.Clean(name))
	_, err := l.inWorkspace(name)
	return inside && err != nil
}

func (l layout) allInWorkspace(names []string) ([]string, error) {
	var paths []string
	for _, name := range names {
		if err := checkPath("an element of paths", name); err != nil {
			return nil, err
		}
		inside, err := l.inWorkspace(name)
		if err != nil {
			return nil, err
		}
		paths = append(paths, inside)
	}
	return paths, nil
}

// shown is the reverse of inWorkspace.
func (l layout) shown(inside string) string {
	if l.start == "" {
		return inside
	}
	relative, _ := filepath.Rel("/"+l.start, "/"+inside) // two absolute paths always have one
	return relative
}

func (l layout) allShown(paths []string) []string {
	var shown []string
	for _, inside := range paths {
		shown = append(shown, l.shown(inside))
	}
	return shown
}

// changes lists at most limit of count changes.
func (l layout) changes(changed []tree.Change, count, limit int) Changes {
	changes := Changes{ChangedCount: count}
	for _, change := range changed[:min(len(changed), limit)] {
		shown := Change{Path: l.shown(change.Path), Operation: string(change.Operation)}
		if change.From != "" {
			shown.From = l.shown(change.From)
		}
		changes.Changed = append(changes.Changed, shown)
	}
	return changes
}
