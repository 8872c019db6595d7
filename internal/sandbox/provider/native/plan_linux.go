package native

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
)

const (
	workspaceLink = "/workspace"

	// fallbackHome is the home folder where the user's own cannot have its usual path in the sandbox.
	fallbackHome = "/run/home"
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

	// Optional marks a mount that the sandbox can do without. Any other mount at its path wins, and its failure is only
	// a note.
	Optional bool
}

// showsHost reports whether the host's own files appear at their paths.
func (m mount) showsHost() bool {
	return (m.Kind == readOnly || m.Kind == overlay || m.Kind == programs) && m.Source == m.Target
}

// A mountPlan lists what a sandbox sees. It is made on the host, and a [builder] carries it out inside.
type mountPlan struct {
	resolver
	folder    onhost.Folder
	spec      provider.Spec
	host      onhost.Variables
	variables onhost.Variables

	root, home string // paths inside the sandbox
	project    string // a path on the host, as are those below
	bind       string
	binary     string   // the guest
	hidden     []string // the product's own folders
	forbidden  []string // what else must be hidden if a mount shows it

	mounts []mount
	caches []string // where tools keep theirs, whether or not the host has them
	notes  []string
}

func (d *driver) newMountPlan(folder onhost.Folder, spec provider.Spec) (*mountPlan, error) {
	plan := &mountPlan{resolver: resolver{}, folder: folder, spec: spec, host: d.host, variables: d.host.Harmless()}
	plan.project, plan.bind = plan.realPath(spec.Project), plan.realPath(spec.Bind)
	self, _ := os.Executable() // Only ssh needs it.
	plan.binary = cmp.Or(d.Binary, self)
	for _, path := range append([]string{d.StateDir}, spec.Hidden...) {
		if path != "" {
			plan.hidden = append(plan.hidden, plan.realPath(path))
		}
	}
	plan.root = filepath.Clean(spec.Root)
	if filepath.IsAbs(plan.root) && !within(plan.root, workspaceLink) {
		plan.root = plan.follow(plan.root)
	}
	if !filepath.IsAbs(plan.root) || within("/dev/shm", plan.root) || withinAny(plan.root, "/proc", "/sys") {
		return nil, errs.InvalidArgument.Errorf("the workspace cannot be at %q; set workspace.root to a path such as /workspace", spec.Root)
	}
	if home := d.host["HOME"]; filepath.IsAbs(home) {
		plan.home = plan.follow(home)
	}
	// The home folder cannot be the workspace's parent, because it must be writable and that must not.
	besideRoot := plan.home == filepath.Dir(plan.root) && plan.root != workspaceLink
	if plan.home == "" || besideRoot || within("/tmp", plan.home) || plan.inWorkspace(plan.home) || withinAny(plan.home, "/proc", "/sys", "/dev/null") || isSystemFolder(plan.home) {
		plan.home, plan.variables["HOME"] = fallbackHome, fallbackHome
	}
	if root := spec.RealRoot(plan.home); root != spec.Root {
		plan.add(mount{Kind: link, Source: root, Target: plan.root})
		plan.root = root
	}
	return plan, nil
}

// inWorkspace reports whether a path inside belongs to the workspace or its link.
func (plan *mountPlan) inWorkspace(path string) bool {
	return within(path, plan.root) || within(path, workspaceLink) && !within(plan.root, workspaceLink)
}

// isSystemFolder catches the homes of service accounts, such as /usr/sbin.
func isSystemFolder(path string) bool {
	return path == "/dev" || slices.Contains(systemFolders(), path) || slices.Contains(systemFolders(), strings.TrimPrefix(path, "/usr"))
}

func (plan *mountPlan) add(mounts ...mount) { plan.mounts = append(plan.mounts, mounts...) }

// follow returns a path without its links, and recreates those in the sandbox.
func (plan *mountPlan) follow(path string) string {
	resolved, links := plan.resolve(path)
	plan.add(links...)
	return resolved
}

// storageFor returns the path in the environment's folder that backs a path inside.
func (plan *mountPlan) storageFor(purpose, target string) string {
	sum := sha256.Sum256([]byte(target))
	return plan.folder.Path(purpose + "-" + hex.EncodeToString(sum[:8]))
}

// complete adds everything but the system's folders, and puts the mounts in order.
func (plan *mountPlan) complete(groups []group) error {
	// The kernel is slow to make these lists, so they are read meanwhile.
	var guards []mount
	var sockets []string
	var reading sync.WaitGroup
	reading.Go(func() { guards, sockets = procGuards(), resolver{}.hostSockets() })
	defer reading.Wait()

	plan.addKernel(groups)
	plan.add(
		mount{Kind: writable, Source: plan.folder.Path("tmp"), Target: "/tmp"},
		mount{Kind: writable, Source: plan.folder.Path("tmp"), Target: "/var/tmp"},
		mount{Kind: writable, Source: plan.folder.Path("home"), Target: plan.home},
	)
	plan.addToolchains()
	for _, step := range []func() error{plan.addIdentity, plan.addSSH, plan.addMounts, plan.addWorkspace} {
		if err := step(); err != nil {
			return err
		}
	}
	reading.Wait()
	plan.add(guards...)
	plan.sortAndPrune()
	plan.linkIntoHome()
	if err := plan.coverCredentials(); err != nil {
		return err
	}
	plan.forbidden = append(plan.forbidden, sockets...)
	plan.hideForbidden()
	return nil
}

func (plan *mountPlan) addMounts() error {
	for _, path := range plan.spec.Mounts {
		if !filepath.IsAbs(path) || !exists(path) {
			return errs.InvalidArgument.Errorf("workspace.mounts names %s, which does not exist; create it or remove the entry", path)
		}
		source, links := plan.resolve(path)
		plan.add(links...)
		inWorkspace := within(source, plan.root)
		if source == "/" || source == plan.project || source == plan.root || withinAny(source, plan.hidden...) ||
			within(source, "/proc") || leadsThrough(links, plan.bind) || !inWorkspace && plan.inWorkspace(source) {
			return errs.InvalidArgument.Errorf("workspace.mounts names %s, which a sandbox must not see; name another folder", path)
		}
		plan.add(mount{Kind: readOnly, Source: source, Target: source})
	}
	return nil
}

func (plan *mountPlan) addWorkspace() error {
	if !within(plan.root, workspaceLink) {
		plan.add(mount{Kind: link, Source: plan.root, Target: workspaceLink})
	}
	source := plan.folder.Workspace()
	if plan.bind != "" {
		source = plan.bind
		if !exists(source) {
			return errs.NotFound.Errorf("the workspace %s does not exist", plan.spec.Bind)
		}
	}
	plan.add(mount{Kind: workspace, Source: source, Target: plan.root})
	for _, path := range plan.spec.ReadOnly {
		if err := plan.protect(source, path); err != nil {
			return err
		}
	}
	return nil
}

// protect freezes a path of the workspace and the links that lead to it. It pins the folders above,
// or a command could move them away and put others in their place.
func (plan *mountPlan) protect(source, path string) error {
	name, err := plan.spec.InWorkspace(path)
	if err != nil {
		return err
	}
	source = plan.realPath(source)
	if root, err := os.OpenRoot(source); err == nil {
		if strings.HasSuffix(path, "/") {
			_ = root.Mkdir(name, 0o755) // It exists, or its parent does not.
		}
		_ = root.Close()
	}
	resolved, links := plan.resolve(filepath.Join(source, name))
	// A file in a folder's place, such as the .git of a worktree, says where that folder is.
	for _, err := os.Lstat(resolved); errors.Is(err, syscall.ENOTDIR); _, err = os.Lstat(resolved) {
		resolved = filepath.Dir(resolved)
	}
	for _, m := range append(links, mount{Target: resolved}) {
		if _, err := os.Lstat(m.Target); err != nil || !within(filepath.Dir(m.Target), source) {
			continue
		}
		target := filepath.Join(plan.root, strings.TrimPrefix(m.Target, source))
		plan.add(mount{Kind: freeze, Target: target})
		for dir := filepath.Dir(target); dir != plan.root; dir = filepath.Dir(dir) {
			plan.add(mount{Kind: pin, Target: dir})
		}
	}
	return nil
}

// sortAndPrune sorts the mounts from the outside in, and drops the optional ones that are needless or in the way.
func (plan *mountPlan) sortAndPrune() {
	rank := func(m mount) int {
		if m.Optional {
			return int(special - m.Kind)
		}
		return -1
	}
	slices.SortStableFunc(plan.mounts, func(a, b mount) int {
		return cmp.Or(cmp.Compare(a.Target, b.Target), cmp.Compare(rank(a), rank(b)))
	})
	var kept []mount
	for _, m := range plan.mounts {
		outer := enclosing(kept, m.Target)
		needless := outer.Target == m.Target || plan.inWorkspace(m.Target) ||
			m.Kind <= readOnly && outer.showsHost()
		if m != outer && (!m.Optional || !needless) {
			kept = append(kept, m)
		}
	}
	plan.mounts = kept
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

// hideForbidden hides whatever must stay out of sight and lies in a folder that is shown.
func (plan *mountPlan) hideForbidden() {
	var covers []mount
	for _, path := range slices.Concat(plan.hidden, []string{plan.project}, plan.forbidden) {
		if m := enclosing(plan.mounts, path); m.showsHost() {
			covers = append(covers, mount{Kind: hide, Target: path})
		}
	}
	for _, path := range plan.hidden {
		// A hidden file in a bound project is the project's configuration, which stays visible.
		if info, err := os.Stat(path); err == nil && info.IsDir() && within(filepath.Dir(path), plan.bind) {
			covers = append(covers, mount{Kind: hide, Target: filepath.Join(plan.root, strings.TrimPrefix(path, plan.bind))})
		}
	}
	plan.add(covers...)
	slices.SortStableFunc(plan.mounts, func(a, b mount) int { return cmp.Compare(a.Target, b.Target) })
}

// linkIntoHome is for a sandbox whose home folder is not at the user's path. Each mount below that path, the workspace
// included, gets a link in the home folder, where tools and people look for it.
func (plan *mountPlan) linkIntoHome() {
	usual := plan.realPath(plan.host["HOME"])
	if plan.home != fallbackHome || filepath.Dir(plan.root) != usual {
		return
	}
	var linked []string
	for _, m := range plan.mounts {
		if within(m.Target, usual) && m.Target != usual && !withinAny(m.Target, linked...) {
			linked = append(linked, m.Target)
			plan.add(mount{Kind: link, Source: m.Target, Target: fallbackHome + strings.TrimPrefix(m.Target, usual), Optional: true})
		}
	}
}

// machineSettings lists the files in which an administrator may leave a token for all users.
func (plan *mountPlan) machineSettings() []string {
	patterns := []string{
		"/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/uv/uv.toml", "/etc/conda/*condarc", "/etc/npmrc", "/etc/yarnrc", "/etc/gemrc",
		"/etc/gitconfig", "/etc/maven/settings.xml", "/etc/wgetrc", "/etc/environment", "/etc/profile.d/*",
		"/etc/apt/sources.list", "/etc/apt/sources.list.d/*", "/etc/apt/apt.conf", "/etc/apt/apt.conf.d/*prox*", "/etc/yum.repos.d/*",
	}
	var paths []string
	for _, pattern := range patterns {
		found, _ := filepath.Glob(pattern) // The patterns are well formed.
		paths = append(paths, found...)
	}
	// A tool also looks below the prefix that it was installed in.
	prefixes := filepath.SplitList(plan.variables["PATH"])
	for i, bin := range prefixes {
		prefixes[i] = filepath.Dir(bin)
	}
	slices.Sort(prefixes)
	for _, prefix := range slices.Compact(prefixes) {
		for _, name := range []string{"etc/npmrc", "etc/gitconfig", "pip.conf", ".condarc"} {
			if path := filepath.Join(prefix, name); filepath.IsAbs(path) && exists(path) {
				paths = append(paths, path)
			}
		}
	}
	for i := range paths {
		paths[i] = plan.realPath(paths[i])
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// coverCredentials shows a copy without credentials in place of each of the machine's settings files that has some.
func (plan *mountPlan) coverCredentials() error {
	plan.forbidden = append(plan.forbidden, "/etc/apt/auth.conf", "/etc/apt/auth.conf.d", "/etc/netrc")
	var covers []mount
	for _, path := range plan.machineSettings() {
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() || !enclosing(plan.mounts, path).showsHost() ||
			withinAny(path, plan.hidden...) || within(path, plan.project) || withinAny(path, plan.forbidden...) {
			continue
		}
		content := read(path)
		clean := cleaned.of(path, content)
		if clean == content {
			continue
		}
		// A copy would show root's sandbox the rest of a file that it must not read.
		if os.Geteuid() == 0 && rootOnly(info) {
			plan.forbidden = append(plan.forbidden, path)
			continue
		}
		copied := plan.storageFor("settings", path)
		if err := os.WriteFile(copied, []byte(clean), 0o644); err != nil {
			return err
		}
		covers = append(covers, mount{Kind: readOnly, Source: copied, Target: path})
	}
	plan.add(covers...)
	return nil
}

// cleaned caches the result for each settings file, so that only a process's first sandbox waits for the search.
var cleaned cleanedFiles

type cleanedFiles struct{ byPath sync.Map }

func (c *cleanedFiles) of(path, content string) string {
	type file struct{ content, clean string }
	stored, _ := c.byPath.Load(path)
	last, _ := stored.(file)
	if last.content != content {
		last = file{content, withoutCredentials(content)}
		c.byPath.Store(path, last)
	}
	return last.clean
}

// credentialForms match a credential, with what stays of it in the first group.
var credentialForms = sync.OnceValue(func() []*regexp.Regexp {
	const name = `(?:token|secret|password|passwd|passphrase|_auth|(?:api|access|secret)[_-]?key)`
	return []*regexp.Regexp{
		regexp.MustCompile(`(https?://)[^\s/"']*@`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=|:|"[ \t])[ \t]*")[^"$\n][^"\n]*`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=|:)[ \t]*')[^'\n]+`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=[ \t]*|:[ \t]+))[^\s"'$(` + "`" + `][^\s"';]*`),
		regexp.MustCompile(`(?i)(<` + name + `>)[^<]+`),
		regexp.MustCompile(`(?i)(extraheader[ \t]*=).+`),
	}
})

// withoutCredentials empties the values, and so keeps a file's syntax whole.
func withoutCredentials(content string) string {
	var clean strings.Builder
	for line := range strings.Lines(content) {
		// Most lines have none of these, which spares each start the regular expressions.
		lower := strings.ToLower(line)
		has := func(word string) bool { return strings.Contains(lower, word) }
		if slices.ContainsFunc([]string{"://", "token", "secret", "pass", "_auth", "key", "extraheader"}, has) {
			for _, form := range credentialForms() {
				line = form.ReplaceAllString(line, "$1")
			}
			line = envfile.WithoutPathTokens(line)
		}
		clean.WriteString(line)
	}
	return clean.String()
}
