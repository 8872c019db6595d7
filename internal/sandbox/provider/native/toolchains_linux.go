package native

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/files/mirrors"
	"sandbox-mcp/internal/support/atomicfile"
)

// A toolFolder is where a tool keeps its programs or its cache.
type toolFolder struct {
	variable string   // moves it, if the tool has one
	usual    string   // its path in the home folder
	shown    []string // parts to show read-only; "." is all
	cached   []string // parts to overlay
	programs string   // a part that installs write to; pip fails under pyenv if it cannot
	written  bool     // the tool writes beside those parts, so the folder itself must be private
	// pnpmKey leads pnpm to the folder in place of the variable. npm reads that too, and would warn of it at each run.
	pnpmKey string
}

func toolFolders() []toolFolder {
	all := []string{"."}
	return []toolFolder{
		{variable: "NVM_DIR", usual: ".nvm", shown: all},
		{variable: "VOLTA_HOME", usual: ".volta", shown: []string{"bin", "tools"}, written: true},
		{variable: "FNM_DIR", usual: ".local/share/fnm", shown: all},
		{variable: "PYENV_ROOT", usual: ".pyenv", shown: all, programs: "shims"},
		{variable: "RBENV_ROOT", usual: ".rbenv", shown: all, programs: "shims"},
		{variable: "RUSTUP_HOME", usual: ".rustup", shown: all},
		{variable: "CARGO_HOME", usual: ".cargo", shown: []string{"bin"}, cached: []string{"registry", "git"}, written: true},
		{variable: "ASDF_DATA_DIR", usual: ".asdf", shown: all, programs: "shims"},
		{usual: ".tool-versions", shown: all},
		{variable: "SDKMAN_DIR", usual: ".sdkman", shown: []string{"candidates"}},
		{variable: "MISE_DATA_DIR", usual: ".local/share/mise", shown: all},
		{variable: "MISE_STATE_DIR", usual: ".local/state/mise", cached: all},
		{variable: "UV_PYTHON_INSTALL_DIR", usual: ".local/share/uv/python", shown: all},
		{variable: "UV_TOOL_DIR", usual: ".local/share/uv/tools", shown: all},
		{variable: "PIPX_HOME", usual: ".local/share/pipx", shown: all},
		{usual: ".local/pipx", shown: all},
		{usual: ".nix-profile", shown: all},
		{variable: "GOPATH", usual: "go", cached: []string{"pkg"}, programs: "bin", written: true},
		{variable: "GOMODCACHE", cached: all},
		{variable: "GOCACHE", usual: ".cache/go-build", cached: all},
		{variable: "UV_CACHE_DIR", usual: ".cache/uv", cached: all},
		{variable: "PIP_CACHE_DIR", usual: ".cache/pip", cached: all},
		{variable: "npm_config_cache_dir", usual: ".cache/pnpm", cached: all, pnpmKey: "cache-dir"},
		{variable: "COREPACK_HOME", usual: ".cache/node/corepack", cached: all},
		{variable: "PLAYWRIGHT_BROWSERS_PATH", usual: ".cache/ms-playwright", cached: all},
		{variable: "npm_config_cache", usual: ".npm", cached: []string{"_cacache"}, written: true},
		{variable: "npm_config_store_dir", usual: ".local/share/pnpm/store", cached: all, pnpmKey: "store-dir"},
		{usual: ".m2/repository", cached: all},
		{variable: "GRADLE_USER_HOME", usual: ".gradle", cached: []string{"caches", "wrapper"}, written: true},
	}
}

// addToolchains shows the user's tools and caches, and sets the variables that lead to them.
func (plan *mountPlan) addToolchains() {
	path := filepath.SplitList(plan.variables["PATH"])
	moved := plan.user().MovedCaches()
	for _, p := range toolFolders() {
		plan.addToolFolder(p, plan.locate(p, moved, path))
	}
	if repository := plan.user().MavenRepository(); repository != "" {
		plan.cache(repository, overlay)
		plan.caches = append(plan.caches, repository)
	}
	for _, local := range plan.user().LocalPaths() {
		plan.show(local)
	}
	// These name whole installations, or public certificates.
	for _, name := range []string{
		"GOROOT", "JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "ANDROID_HOME", "DOTNET_ROOT", "ASDF_DIR", "LOCALE_ARCHIVE",
		"SSL_CERT_FILE", "SSL_CERT_DIR", "NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT",
	} {
		plan.show(plan.host[name])
	}
	for _, name := range []string{"VIRTUAL_ENV", "CONDA_PREFIX", "HOMEBREW_PREFIX"} {
		if prefix := plan.host[name]; prefix != "" {
			path = append(path, filepath.Join(prefix, "bin"))
		}
	}
	if plan.project != "" {
		path = append(path, filepath.Join(plan.project, ".venv/bin"), filepath.Join(plan.project, "venv/bin"))
	}
	seen := map[string]bool{}
	for _, dir := range path {
		plan.addPrograms(dir, seen)
	}
}

// locate finds a tool's folder on the host: by its variable, in the home folder, or else in the home that PATH leads to.
func (plan *mountPlan) locate(p toolFolder, moved map[string]string, path []string) string {
	if set := cmp.Or(plan.host[p.variable], plan.host[strings.ToUpper(p.variable)], moved[p.variable]); set != "" {
		first, _, _ := strings.Cut(set, ":")
		return first
	}
	usual := plan.user().InHome(p.usual)
	if p.usual == "" || len(p.cached) > 0 || exists(usual) {
		return usual
	}
	marker := "/" + p.usual + "/"
	if p.variable == "RUSTUP_HOME" {
		marker = "/.cargo/"
	}
	for _, dir := range path {
		if home, _, ok := strings.Cut(dir, marker); ok && exists(home, p.usual) {
			return filepath.Join(home, p.usual)
		}
	}
	return usual
}

func (plan *mountPlan) addToolFolder(p toolFolder, dir string) {
	if !filepath.IsAbs(dir) {
		return
	}
	moved := dir != filepath.Join(plan.variables["HOME"], p.usual)
	present := exists(dir)
	if p.variable != "" && p.pnpmKey == "" && plan.variables[p.variable] == "" && moved && (present || len(p.cached) > 0) {
		plan.variables[p.variable] = dir
	}
	if moved && (p.written || !present && len(p.cached) > 0) {
		plan.private(dir)
	}
	for _, part := range p.cached {
		plan.caches = append(plan.caches, filepath.Join(dir, part))
	}
	if !present {
		return
	}
	for _, part := range p.shown {
		plan.show(filepath.Join(dir, part))
	}
	for _, part := range p.cached {
		plan.cache(filepath.Join(dir, part), overlay)
	}
	if p.programs != "" {
		plan.cache(filepath.Join(dir, p.programs), programs)
	}
}

// showable returns the real path of something that may be shown whole, and adds the links that lead to it. It returns
// "" for anything else.
func (plan *mountPlan) showable(path string) string {
	if !filepath.IsAbs(path) {
		return ""
	}
	resolved, links := plan.resolve(path)
	if plan.tooWide(resolved) || withinAny(resolved, plan.hidden...) || leadsThrough(links, plan.project, plan.bind) {
		return ""
	}
	plan.add(links...)
	if withinAny(resolved, plan.project, plan.bind) {
		return ""
	}
	return resolved
}

// leadsThrough reports whether one of the links lies in one of the folders. A link in a project is not trusted: its
// author or a sandbox could have pointed it at anything.
func leadsThrough(links []mount, dirs ...string) bool {
	return slices.ContainsFunc(links, func(m mount) bool { return withinAny(m.Target, dirs...) })
}

// tooWide reports whether a folder holds far more than tools: it is a home or above one, or has the host's sockets.
func (plan *mountPlan) tooWide(path string) bool {
	for _, wide := range []string{plan.home, "/root", "/home", "/tmp", "/var/tmp", "/var/lib", "/dev/shm"} {
		if within(wide, path) {
			return true
		}
	}
	switch strings.TrimPrefix(path, plan.home) {
	case "/.config", "/.local", "/.local/share", "/.cache", "/.ssh", "/.cargo":
		return true
	}
	parent := filepath.Dir(path)
	return parent == "/home" || parent == "/run/user" || withinAny(path, "/proc", "/sys") || within("/run/user", path)
}

func (plan *mountPlan) show(path string) {
	if !exists(path) {
		return
	}
	if source := plan.showable(path); source != "" {
		plan.add(mount{Kind: readOnly, Source: source, Target: source, Optional: true})
	}
}

func (plan *mountPlan) cache(path string, how kind) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return
	}
	// An overlay cannot copy up what another user owns.
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		plan.show(path)
	} else if source := plan.showable(path); source != "" {
		plan.add(mount{Kind: how, Source: source, Target: source, Layer: plan.storageFor("layer", source), Optional: true})
	}
}

// private makes a folder outside the home writable and lasting, and returns where it is kept on the host.
func (plan *mountPlan) private(path string) string {
	target := plan.follow(path)
	if rest, ok := strings.CutPrefix(target, plan.home); ok && within(target, plan.home) {
		return plan.folder.Path("home", rest)
	}
	source := plan.storageFor("private", target)
	if plan.showable(target) != "" && !isSystemFolder(target) && target != "/usr/local" {
		plan.add(mount{Kind: writable, Source: source, Target: target, Optional: true})
	}
	return source
}

// user returns the settings of the user's package managers.
func (plan *mountPlan) user() mirrors.Settings { return mirrors.Settings(plan.host) }

// writeSettings gives the sandbox the settings of the user's package managers, without which they would not find their
// caches. It runs before each start, and writes the files that are missing or blank: a power cut can empty them, and a
// tool without its settings would turn to another registry.
func (plan *mountPlan) writeSettings() (err error) {
	for _, file := range append(plan.user().Files(plan.variables["HOME"]), plan.pnpmSettings()) {
		dir, _ := filepath.Rel(string(plan.folder), plan.private(filepath.Dir(file.Path))) // It lies in the folder.
		top, below, _ := strings.Cut(filepath.Join(dir, filepath.Base(file.Path)), "/")
		err = errors.Join(err, writeIfBlank(plan.folder.Path(top), below, file.Content))
	}
	return err
}

// pnpmSettings names pnpm's folders even where they are the usual ones. Left to itself, it starts a new store on the
// workspace's mount.
func (plan *mountPlan) pnpmSettings() mirrors.File {
	file, moved := mirrors.File{Path: filepath.Join(plan.variables["HOME"], ".config/pnpm/rc")}, plan.user().MovedCaches()
	for _, p := range toolFolders() {
		if p.pnpmKey == "" {
			continue
		}
		if dir := plan.locate(p, moved, nil); filepath.IsAbs(dir) {
			file.Content += p.pnpmKey + "=" + dir + "\n"
		}
	}
	return file
}

// writeIfBlank stays within dir, whatever links commands have made there.
func writeIfBlank(dir, name, content string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if info, err := root.Lstat(name); err == nil {
		if !info.Mode().IsRegular() || info.Size() > int64(len(content)) {
			return nil
		}
		if kept, err := root.ReadFile(name); err != nil || !atomicfile.ContentLost(kept) {
			return err
		}
	}
	if err := root.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	return root.WriteFile(name, []byte(content), 0o600)
}

// addPrograms shows a folder of programs, with what they need from beside it and behind their links.
func (plan *mountPlan) addPrograms(dir string, seen map[string]bool) {
	if !filepath.IsAbs(dir) || !exists(dir) {
		return
	}
	if resolved, links := plan.resolve(dir); withinAny(resolved, plan.project, plan.bind) || leadsThrough(links, plan.project, plan.bind) {
		plan.addVirtualenv(dir, seen)
		return
	}
	plan.show(dir)
	dir = plan.realPath(dir)
	// The distribution's own links stay within the system's folders, and there are thousands.
	if seen[dir] || plan.tooWide(dir) || withinAny(dir, plan.hidden...) || withinAny(dir, "/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix/store") {
		return
	}
	seen[dir] = true
	plan.addPrefix(dir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink {
			continue
		}
		// A link to a sibling needs nothing more.
		if text, err := os.Readlink(filepath.Join(dir, entry.Name())); err == nil && strings.Contains(text, "/") {
			plan.addLinked(filepath.Join(dir, entry.Name()), seen)
		}
	}
}

// addLinked shows the program that a link leads to, and its installation.
func (plan *mountPlan) addLinked(program string, seen map[string]bool) {
	if info, err := os.Stat(program); err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return
	}
	target := plan.showable(program)
	if target == "" || withinAny(target, systemFolders()...) {
		return
	}
	plan.show(target)
	if modules, _, ok := strings.Cut(target, "/node_modules/"); ok {
		plan.show(modules + "/node_modules")
	} else if dir := filepath.Dir(target); filepath.Base(dir) == "bin" {
		plan.addPrograms(dir, seen)
	}
}

// addVirtualenv follows the project's links only to a virtualenv, and to an installation of Python.
func (plan *mountPlan) addVirtualenv(bin string, seen map[string]bool) {
	resolved, links := plan.resolve(bin)
	plan.add(links...)
	if !withinAny(resolved, plan.project, plan.bind) {
		if filepath.Base(resolved) == "bin" && exists(filepath.Dir(resolved), "pyvenv.cfg") {
			plan.addPrograms(resolved, seen)
		}
		return
	}
	program, links := plan.resolve(filepath.Join(resolved, "python"))
	if name := filepath.Base(program); strings.HasPrefix(name, "python") || strings.HasPrefix(name, "pypy") {
		if found, _ := fs.Glob(os.DirFS(filepath.Join(program, "../..")), "lib*/p*/os.py"); len(found) > 0 {
			plan.add(links...)
			plan.addLinked(program, seen)
		}
	}
}

// addPrefix shows the parts of the installation that a bin folder belongs to. The rest may hold credentials.
func (plan *mountPlan) addPrefix(bin string) {
	prefix := filepath.Dir(bin)
	if name := filepath.Base(bin); name != "bin" && name != "condabin" || prefix == plan.home || withinAny(prefix, systemFolders()...) {
		return
	}
	parts := []string{"lib", "lib64", "libexec", "include", "pyvenv.cfg"}
	switch {
	case exists(prefix, "pkg/tool"), exists(prefix, "lib/modules") && exists(prefix, "release"): // Go, Java
		parts = []string{"."}
	case exists(prefix, "conda-meta"):
		parts = append(parts, "bin", "conda-meta", "share", "ssl", "envs", "x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu")
	case exists(prefix, "Cellar"):
		parts = append(parts, "Cellar", "Homebrew", "opt", "share", "etc", "sbin")
	case exists(bin, "m2.conf"):
		parts = append(parts, "boot", "conf/logging")
	case filepath.Base(prefix) != ".local":
		parts = append(parts, "share")
	}
	for _, part := range parts {
		plan.show(filepath.Join(prefix, part))
	}
}
