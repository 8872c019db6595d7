package service

import (
	"cmp"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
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

// outcome lists what a call did to the workspace.
func (l layout) outcome(outcome workspace.Outcome) Changes {
	changes := l.changes(outcome.Changed, outcome.Count, MaxChanges)
	changes.Shared = outcome.Shared
	for _, folder := range outcome.Ignored {
		// One file says more than its folder does, in as many lines.
		within := func(c tree.Change) bool { return tree.Within(c.Path, folder.Path) }
		if folder.Count == 1 && slices.ContainsFunc(outcome.Changed, within) {
			continue
		}
		changes.IgnoredFolders = append(changes.IgnoredFolders, IgnoredFolder{l.shown(folder.Path), string(folder.Operation), folder.Count})
		for i := range changes.Changed {
			changes.Changed[i].Folded = changes.Changed[i].Folded || within(outcome.Changed[i])
		}
	}
	return changes
}

// noteWriteBeside explains a command that was refused a write beside the workspace. It goes by the
// command's words, since the sandbox does not see which system calls failed.
func (c *allowedCall) noteWriteBeside(state wire.Result) {
	if c.conn.Unisolated {
		return
	}
	line := c.action.Subject
	for _, output := range []string{state.Stderr, state.Stdout} {
		for complaint := range strings.Lines(output) {
			if isRefusal(complaint) && (c.layout.leadsBeside(complaint) || c.layout.leadsBeside(line)) {
				c.note(besideHint(c.layout.root))
				return
			}
		}
	}
}

func besideHint(root string) string {
	return fmt.Sprintf("Nothing can be written beside the workspace %s, since it would be in no diff and be lost with the sandbox. "+
		"Work in a folder of the workspace, or fork the sandbox for a second line of work. Scratch files can go in /tmp.", root)
}

func isRefusal(complaint string) bool {
	return strings.Contains(complaint, "ermission denied") || strings.Contains(complaint, "ead-only file system")
}

// leadsBeside reports whether a text names a path beside the workspace.
func (l layout) leadsBeside(text string) bool {
	return slices.ContainsFunc(words(text), l.isBeside)
}

func words(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\n'\"`‘’=:;&|<>()", r) })
}

// isBeside reports whether a path climbs out of the workspace, or lies in another part of its parent.
func (l layout) isBeside(name string) bool {
	if _, err := l.inWorkspace(name); err == nil {
		return false
	}
	parent := path.Dir(l.root)
	_, below := under(parent, name)
	return !path.IsAbs(name) || below && parent != "/" || path.Dir(name) == parent
}
