// Package outside finds what a project needs that a copy of its folder does not bring along: paths beside it, the
// variables of the user's shell, and sudo. It reads a bounded part of the project, and follows no link.
package outside

import (
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"sandbox-mcp/internal/files/tree"
)

const (
	maxEntries  = 20_000 // looked at, from the top down
	maxManifest = 256 << 10
)

// Needs are what was found. Files are named from the project's top.
type Needs struct {
	Paths     []Path
	Variables map[string]string // by name, a file that uses each
	Sudo      []string          // the files that run it
}

// A Path is a link, or a dependency in a manifest, that leads to something outside the project.
type Path struct {
	File    string // the link or the manifest
	Written string // the path as it stands there
	Name    string // what a failure may call it instead: the link's name, or the package's
	Target  string // absolute; it exists
}

// A manifest is a kind of file that names paths. Its pattern has the groups path and, perhaps, name.
type manifest struct {
	files   []string
	pattern *regexp.Regexp
}

var manifests = sync.OnceValue(func() []manifest {
	return []manifest{
		{[]string{"go.mod", "go.work"}, regexp.MustCompile(`(?m)^(?:[^/\n]|/[^/\n])*?(?:=>|^use|^)[ \t]*"?(?P<path>(?:\.\./|\./|/\w)[^\s"]*)`)},
		{[]string{"package.json"}, regexp.MustCompile(`"(?P<name>[^"]+)"\s*:\s*"(?:file:(?://)?|link:|portal:)(?P<path>[^"]+)"`)},
		{[]string{"Cargo.toml", "pyproject.toml"}, regexp.MustCompile(`(?m)^[^#\n]*\bpath\s*=\s*["'](?P<path>[^"']+)`)},
		{[]string{"requirements*.txt"}, regexp.MustCompile(`(?m)^(?:-e[ \t]+)?(?P<path>\.\./[^\s\[]+)`)},
	}
})

// Find searches a project, given its absolute path. It passes over what it cannot read.
func Find(project string) Needs {
	needs := Needs{Variables: map[string]string{}}
	room := maxEntries
	for pending := []string{"."}; len(pending) > 0 && room > 0; pending = pending[1:] {
		dir := pending[0]
		entries, _ := os.ReadDir(filepath.Join(project, dir))
		if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == "pyvenv.cfg" || e.Name() == "CACHEDIR.TAG" }) {
			continue
		}
		room -= len(entries)
		// Of installed packages, only those that are links matter.
		installed := path.Base(dir) == "node_modules" || path.Base(path.Dir(dir)) == "node_modules"
		for _, entry := range entries {
			name, file := entry.Name(), path.Join(dir, entry.Name())
			switch {
			case entry.Type() == fs.ModeSymlink:
				target, _ := os.Readlink(filepath.Join(project, file))
				needs.addPath(project, Path{File: file, Written: target, Name: name})
			case entry.IsDir() && name != ".git" && (!installed || name[0] == '@'):
				pending = append(pending, file)
			case entry.Type().IsRegular() && !installed:
				needs.addManifest(project, file)
				needs.addScript(project, file)
			}
		}
	}
	return needs
}

func (n *Needs) addPath(project string, p Path) {
	p.Target = filepath.Clean(p.Written)
	if !filepath.IsAbs(p.Target) {
		p.Target = filepath.Join(project, path.Dir(p.File), p.Written)
	}
	if tree.Within(p.Target, project) || isSystem(p.Target) || slices.Contains(n.Paths, p) {
		return
	}
	if _, err := os.Stat(p.Target); err == nil {
		n.Paths = append(n.Paths, p)
	}
}

// isSystem reports whether a path is in a folder of which every sandbox has its own, or the host's.
func isSystem(target string) bool {
	top, _, _ := strings.Cut(target[1:], "/")
	return slices.Contains([]string{"", "usr", "etc", "bin", "sbin", "lib", "lib64", "nix", "proc", "sys"}, top) || path.Dir(target) == "/dev"
}

func (n *Needs) addManifest(project, file string) {
	for _, m := range manifests() {
		if !isNamed(file, m.files...) {
			continue
		}
		for _, match := range m.pattern.FindAllStringSubmatch(read(project, file), -1) {
			p := Path{File: file, Written: match[m.pattern.SubexpIndex("path")]}
			if i := m.pattern.SubexpIndex("name"); i >= 0 {
				p.Name = match[i]
			}
			n.addPath(project, p)
		}
	}
}

var (
	sudo     = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?m)^(?:[^#\n]*[\s"';&|(@])?sudo\s`) })
	expanded = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\$[{(]?([A-Z][A-Z0-9_]+)`) })
	assigned = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?m)^(?:export )?([A-Z][A-Z0-9_]+)=`) })
)

// addScript looks at the files that say how a project is built and run.
func (n *Needs) addScript(project, file string) {
	switch {
	case isNamed(file, ".env.example", ".env.sample", ".env.template"):
		for _, match := range assigned().FindAllStringSubmatch(read(project, file), -1) {
			n.Variables[match[1]] = file
		}
	case isNamed(file, "package.json", ".npmrc", ".yarnrc.yml", "Makefile", "justfile", "*compose.y*ml"):
		n.AddCommands(file, read(project, file))
	}
}

// AddCommands notes the variables and sudo in shell lines, which come from a file or a setting.
func (n *Needs) AddCommands(from, lines string) {
	for _, match := range expanded().FindAllStringSubmatch(lines, -1) {
		n.Variables[match[1]] = from
	}
	if sudo().MatchString(lines) && !slices.Contains(n.Sudo, from) {
		n.Sudo = append(n.Sudo, from)
	}
}

func isNamed(file string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, path.Base(file)) // The patterns are well formed.
		return matched
	})
}

func read(project, file string) string {
	opened, err := os.OpenFile(filepath.Join(project, file), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer opened.Close()
	content, _ := io.ReadAll(io.LimitReader(opened, maxManifest))
	return string(content)
}

// InShell reports whether this process has a variable that a user might want to pass to a sandbox. Those that a shell
// sets by itself, or that lead to the desktop, an agent or a proxy, would be of no use there.
func InShell(name string) bool {
	useless := []string{
		"PWD", "OLDPWD", "SHLVL", "PATH", "HOME", "USER", "LOGNAME", "SHELL", "HOSTNAME", "TERM", "TMPDIR", "EDITOR", "VISUAL", "PAGER", "*DISPLAY",
		"LANG", "LC_*", "XDG_*", "DBUS_*", "SSH_*", "GPG_*", "DOCKER_HOST", "*_PROXY", "JAVA_TOOL_OPTIONS", "SANDBOX_MCP_*",
	}
	return os.Getenv(name) != "" && !isNamed(strings.ToUpper(name), useless...)
}
