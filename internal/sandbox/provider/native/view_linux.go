package native

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
)

const (
	workspaceLink = "/workspace"

	// spareHome serves where the user's home has no path of its own in the sandbox.
	spareHome = "/run/home"
)

// A kind is a way to fill a path. Of two optional mounts at one path, the later kind wins.
type kind uint8

const (
	link      kind = iota // a symbolic link whose text is Source
	readOnly              // Source, or the Inherited mount of it
	writable              // Source, a folder of the environment's own
	overlay               // Source, with changes kept in Layer
	programs              // an overlay that falls back to read-only, not to empty
	workspace             // Source
	device                // Source
	empty                 // a folder that holds only the mounts below it
	hide                  // whatever is at Target, if anything, becomes unreadable
	freeze                // whatever is at Target, even a link, can be neither changed nor moved
	pin                   // the folder at Target cannot be moved
	special               // a new file system of the type Source
)

// A mount is one step in building a sandbox's file tree. Target has no link in it.
type mount struct {
	Kind           kind
	Target, Source string
	Layer          string
	Inherited      int // the number of a mount that the host made, from 1

	// Optional marks a convenience. It gives way to every other mount, and its failure is only a note.
	Optional bool
}

// showsHost reports whether the host's own files appear at their paths.
func (m mount) showsHost() bool {
	return (m.Kind == readOnly || m.Kind == overlay || m.Kind == programs) && m.Source == m.Target
}

// A view plans what a sandbox sees. It is made on the host, and carried out by a [builder].
type view struct {
	folder    onhost.Folder
	spec      provider.Spec
	host      onhost.Variables
	variables onhost.Variables

	root, home string // inside
	project    string // on the host, like all below
	bind       string
	hidden     []string // the product's own folders
	exposed    []string // what else must be hidden if a mount shows it

	mounts []mount
	notes  []string
}

func (d *driver) newView(folder onhost.Folder, spec provider.Spec) (*view, error) {
	v := &view{folder: folder, spec: spec, host: d.host, variables: d.host.Harmless(), project: realPath(spec.Project), bind: realPath(spec.Bind)}
	for _, path := range append([]string{d.StateDir}, spec.Hidden...) {
		if path != "" {
			v.hidden = append(v.hidden, realPath(path))
		}
	}
	v.root = filepath.Clean(spec.Root)
	if filepath.IsAbs(v.root) && !within(v.root, workspaceLink) {
		v.root = v.follow(v.root)
	}
	if !filepath.IsAbs(v.root) || within("/dev/shm", v.root) || withinAny(v.root, "/proc", "/sys") {
		return nil, errs.InvalidArgument.Errorf("the workspace cannot be at %q; set workspace.root to a path such as /workspace", spec.Root)
	}
	if home := d.host["HOME"]; filepath.IsAbs(home) {
		v.home = v.follow(home)
	}
	// Writes beside the workspace must fail, and those in the home must not.
	besideRoot := v.home == filepath.Dir(v.root) && v.root != workspaceLink
	if v.home == "" || besideRoot || within("/tmp", v.home) || v.taken(v.home) || withinAny(v.home, "/proc", "/sys", "/dev/null") || isSystemFolder(v.home) {
		v.home, v.variables["HOME"] = spareHome, spareHome
	}
	if root := spec.RealRoot(v.home); root != spec.Root {
		v.add(mount{Kind: link, Source: root, Target: v.root})
		v.root = root
	}
	return v, nil
}

// taken reports whether a path inside belongs to the workspace or its link.
func (v *view) taken(path string) bool {
	return within(path, v.root) || within(path, workspaceLink) && !within(v.root, workspaceLink)
}

// isSystemFolder catches the homes of service accounts, such as /usr/sbin.
func isSystemFolder(path string) bool {
	return path == "/dev" || slices.Contains(systemFolders(), path) || slices.Contains(systemFolders(), strings.TrimPrefix(path, "/usr"))
}

func (v *view) add(mounts ...mount) { v.mounts = append(v.mounts, mounts...) }

// follow returns a path without its links, and recreates those in the sandbox.
func (v *view) follow(path string) string {
	resolved, links := resolve(path)
	v.add(links...)
	return resolved
}

// own returns a lasting folder of the environment that serves a path inside.
func (v *view) own(purpose, target string) string {
	sum := sha256.Sum256([]byte(target))
	return v.folder.Path(purpose + "-" + hex.EncodeToString(sum[:8]))
}

// complete adds all but the system's folders, and puts the mounts in order.
func (v *view) complete(groups []group) error {
	v.addKernel(groups)
	v.add(
		mount{Kind: writable, Source: v.folder.Path("tmp"), Target: "/tmp"},
		mount{Kind: writable, Source: v.folder.Path("tmp"), Target: "/var/tmp"},
		mount{Kind: writable, Source: v.folder.Path("home"), Target: v.home},
	)
	v.addToolchains()
	for _, step := range []func() error{v.addIdentity, v.addMounts, v.addWorkspace} {
		if err := step(); err != nil {
			return err
		}
	}
	v.arrange()
	v.linkIntoHome()
	if err := v.coverCredentials(); err != nil {
		return err
	}
	v.conceal()
	return nil
}

func (v *view) addMounts() error {
	for _, path := range v.spec.Mounts {
		if !filepath.IsAbs(path) || !exists(path) {
			return errs.InvalidArgument.Errorf("workspace.mounts names %s, which does not exist; create it or remove the entry", path)
		}
		source, links := resolve(path)
		v.add(links...)
		inWorkspace := within(source, v.root)
		if source == "/" || source == v.project || source == v.root || withinAny(source, v.hidden...) ||
			within(source, "/proc") || leadsThrough(links, v.bind) || !inWorkspace && v.taken(source) {
			return errs.InvalidArgument.Errorf("workspace.mounts names %s, which a sandbox must not see; name another folder", path)
		}
		v.add(mount{Kind: readOnly, Source: source, Target: source})
	}
	return nil
}

func (v *view) addWorkspace() error {
	if !within(v.root, workspaceLink) {
		v.add(mount{Kind: link, Source: v.root, Target: workspaceLink})
	}
	source := v.folder.Workspace()
	if v.bind != "" {
		if source = v.bind; !exists(source) {
			return errs.NotFound.Errorf("the workspace %s does not exist", v.spec.Bind)
		}
	}
	v.add(mount{Kind: workspace, Source: source, Target: v.root})
	for _, path := range v.spec.ReadOnly {
		if err := v.protect(source, path); err != nil {
			return err
		}
	}
	return nil
}

// protect freezes a path of the workspace and the links that lead to it. It pins the folders above,
// or a command could move them away and put others in their place.
func (v *view) protect(source, path string) error {
	name := filepath.Clean(path)
	for _, prefix := range []string{v.spec.Root, v.spec.Bind} {
		if within(name, prefix) {
			name, _ = filepath.Rel(prefix, name)
		}
	}
	if !filepath.IsLocal(name) || name == "." {
		return errs.InvalidArgument.Errorf("the read-only path %s is not in the workspace", path)
	}
	source = realPath(source)
	if root, err := os.OpenRoot(source); err == nil {
		if strings.HasSuffix(path, "/") {
			_ = root.Mkdir(name, 0o755) // It exists, or its parent does not.
		}
		_ = root.Close()
	}
	resolved, links := resolve(filepath.Join(source, name))
	// A file in a folder's place, such as the .git of a worktree, says where that folder is.
	for _, err := os.Lstat(resolved); errors.Is(err, syscall.ENOTDIR); _, err = os.Lstat(resolved) {
		resolved = filepath.Dir(resolved)
	}
	for _, m := range append(links, mount{Target: resolved}) {
		if _, err := os.Lstat(m.Target); err != nil || !within(filepath.Dir(m.Target), source) {
			continue
		}
		target := filepath.Join(v.root, strings.TrimPrefix(m.Target, source))
		v.add(mount{Kind: freeze, Target: target})
		for dir := filepath.Dir(target); dir != v.root; dir = filepath.Dir(dir) {
			v.add(mount{Kind: pin, Target: dir})
		}
	}
	return nil
}

// arrange sorts the mounts from the outside in, and drops the optional ones that are needless or in the way.
func (v *view) arrange() {
	rank := func(m mount) int {
		if m.Optional {
			return int(special - m.Kind)
		}
		return -1
	}
	slices.SortStableFunc(v.mounts, func(a, b mount) int {
		return cmp.Or(cmp.Compare(a.Target, b.Target), cmp.Compare(rank(a), rank(b)))
	})
	var kept []mount
	for _, m := range v.mounts {
		outer := enclosing(kept, m.Target)
		needless := outer.Target == m.Target || v.taken(m.Target) ||
			m.Kind <= readOnly && outer.showsHost()
		if m != outer && (!m.Optional || !needless) {
			kept = append(kept, m)
		}
	}
	v.mounts = kept
}

// enclosing returns the mount that decides what is at a path.
func enclosing(sorted []mount, path string) mount {
	for _, m := range slices.Backward(sorted) {
		if within(path, m.Target) {
			return m
		}
	}
	return mount{Kind: empty, Target: "/"}
}

// conceal hides whatever must stay out of sight and lies in a folder that is shown.
func (v *view) conceal() {
	var covers []mount
	for _, path := range slices.Concat(v.hidden, []string{v.project}, v.exposed, hostSockets()) {
		if m := enclosing(v.mounts, path); m.showsHost() {
			covers = append(covers, mount{Kind: hide, Target: path})
		}
	}
	for _, path := range v.hidden {
		// A file here is the project's own configuration.
		if info, err := os.Stat(path); err == nil && info.IsDir() && within(filepath.Dir(path), v.bind) {
			covers = append(covers, mount{Kind: hide, Target: filepath.Join(v.root, strings.TrimPrefix(path, v.bind))})
		}
	}
	v.add(covers...)
	slices.SortStableFunc(v.mounts, func(a, b mount) int { return cmp.Compare(a.Target, b.Target) })
}
