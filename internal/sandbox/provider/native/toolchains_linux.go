package native

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// A place is where a tool keeps something.
type place struct {
	variable string   // moves it, if the tool has one
	usual    string   // its path in the home folder
	shown    []string // parts to show read-only; "." is all
	cached   []string // parts to overlay
	programs string   // a part that installs write to; pip fails under pyenv if it cannot
	written  bool     // the tool writes beside those parts, so the folder itself must be private
}

func places() []place {
	all := []string{"."}
	return []place{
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
		{variable: "npm_config_cache_dir", usual: ".cache/pnpm", cached: all},
		{variable: "COREPACK_HOME", usual: ".cache/node/corepack", cached: all},
		{variable: "PLAYWRIGHT_BROWSERS_PATH", usual: ".cache/ms-playwright", cached: all},
		{variable: "npm_config_cache", usual: ".npm", cached: []string{"_cacache"}, written: true},
		{variable: "npm_config_store_dir", usual: ".local/share/pnpm/store", cached: all},
		{usual: ".m2/repository", cached: all},
		{variable: "GRADLE_USER_HOME", usual: ".gradle", cached: []string{"caches", "wrapper"}, written: true},
	}
}

// addToolchains shows the user's tools and caches, and sets the variables that lead to them.
func (v *view) addToolchains() {
	path := filepath.SplitList(v.variables["PATH"])
	moved := v.movedPlaces()
	for _, p := range places() {
		v.addPlace(p, v.locate(p, moved, path))
	}
	if repository := v.mavenRepository(); repository != "" {
		v.cache(repository, overlay)
	}
	for _, local := range v.namedInSettings() {
		v.show(local)
	}
	// These name whole installations, or public certificates.
	for _, name := range []string{
		"GOROOT", "JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "ANDROID_HOME", "DOTNET_ROOT", "ASDF_DIR", "LOCALE_ARCHIVE",
		"SSL_CERT_FILE", "SSL_CERT_DIR", "NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT",
	} {
		v.show(v.host[name])
	}
	for _, name := range []string{"VIRTUAL_ENV", "CONDA_PREFIX", "HOMEBREW_PREFIX"} {
		if prefix := v.host[name]; prefix != "" {
			path = append(path, filepath.Join(prefix, "bin"))
		}
	}
	if v.project != "" {
		path = append(path, filepath.Join(v.project, ".venv/bin"), filepath.Join(v.project, "venv/bin"))
	}
	seen := map[string]bool{}
	for _, dir := range path {
		v.addPrograms(dir, seen)
	}
}

// locate finds a place on the host: by its variable, in the home folder, or else in the home that PATH leads to.
func (v *view) locate(p place, moved map[string]string, path []string) string {
	if set := cmp.Or(v.host[p.variable], v.host[strings.ToUpper(p.variable)], moved[p.variable]); set != "" {
		first, _, _ := strings.Cut(set, ":")
		return first
	}
	usual := v.inHome(p.usual)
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

// inHome returns the host's path for one in the home folder, which the XDG variables may have moved.
func (v *view) inHome(name string) string {
	for prefix, variable := range map[string]string{
		".cache/": "XDG_CACHE_HOME", ".config/": "XDG_CONFIG_HOME", ".local/share/": "XDG_DATA_HOME", ".local/state/": "XDG_STATE_HOME",
	} {
		if rest, ok := strings.CutPrefix(name, prefix); ok && filepath.IsAbs(v.host[variable]) {
			return filepath.Join(v.host[variable], rest)
		}
	}
	if name == "" || !filepath.IsAbs(v.host["HOME"]) {
		return ""
	}
	return filepath.Join(v.host["HOME"], name)
}

func (v *view) addPlace(p place, dir string) {
	if !filepath.IsAbs(dir) {
		return
	}
	moved := dir != filepath.Join(v.variables["HOME"], p.usual)
	present := exists(dir)
	// Left to itself, pnpm starts a new store on the workspace's mount.
	if p.variable != "" && v.variables[p.variable] == "" && (moved && len(p.cached) > 0 || present && (moved || p.variable == "npm_config_store_dir")) {
		v.variables[p.variable] = dir
	}
	if moved && (p.written || !present && len(p.cached) > 0) {
		v.private(dir)
	}
	if !present {
		return
	}
	for _, part := range p.shown {
		v.show(filepath.Join(dir, part))
	}
	for _, part := range p.cached {
		v.cache(filepath.Join(dir, part), overlay)
	}
	if p.programs != "" {
		v.cache(filepath.Join(dir, p.programs), programs)
	}
}

// admit returns the real path of something that may be shown whole, or "".
func (v *view) admit(path string) string {
	if !filepath.IsAbs(path) {
		return ""
	}
	resolved, links := resolve(path)
	if v.tooWide(resolved) || withinAny(resolved, v.hidden...) || leadsThrough(links, v.project, v.bind) {
		return ""
	}
	v.add(links...)
	if withinAny(resolved, v.project, v.bind) {
		return ""
	}
	return resolved
}

// leadsThrough reports whether a link lies in one of the folders. Those of a project may come from a
// stranger or a sandbox, and lead to anything.
func leadsThrough(links []mount, dirs ...string) bool {
	return slices.ContainsFunc(links, func(m mount) bool { return withinAny(m.Target, dirs...) })
}

// tooWide reports whether a folder holds far more than tools: it is a home or above one, or has the host's sockets.
func (v *view) tooWide(path string) bool {
	for _, wide := range []string{v.home, "/root", "/home", "/tmp", "/var/tmp", "/var/lib", "/dev/shm"} {
		if within(wide, path) {
			return true
		}
	}
	switch strings.TrimPrefix(path, v.home) {
	case "/.config", "/.local", "/.local/share", "/.cache", "/.ssh", "/.cargo":
		return true
	}
	parent := filepath.Dir(path)
	return parent == "/home" || parent == "/run/user" || withinAny(path, "/proc", "/sys") || within("/run/user", path)
}

func (v *view) show(path string) {
	if !exists(path) {
		return
	}
	if source := v.admit(path); source != "" {
		v.add(mount{Kind: readOnly, Source: source, Target: source, Optional: true})
	}
}

func (v *view) cache(path string, how kind) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return
	}
	// An overlay cannot copy up what another user owns.
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		v.show(path)
	} else if source := v.admit(path); source != "" {
		v.add(mount{Kind: how, Source: source, Target: source, Layer: v.own("layer", source), Optional: true})
	}
}

// private makes a folder outside the home writable and lasting, and returns where it is kept on the host.
func (v *view) private(path string) string {
	target := v.follow(path)
	if rest, ok := strings.CutPrefix(target, v.home); ok && within(target, v.home) {
		return v.folder.Path("home", rest)
	}
	source := v.own("private", target)
	if v.admit(target) != "" && !isSystemFolder(target) && target != "/usr/local" {
		v.add(mount{Kind: writable, Source: source, Target: target, Optional: true})
	}
	return source
}
