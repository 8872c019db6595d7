package native

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// addPrograms shows a folder of programs, with what they need from beside it and behind their links.
func (plan *mountPlan) addPrograms(dir string, seen map[string]bool) {
	if !filepath.IsAbs(dir) || !exists(dir) {
		return
	}
	if resolved, links := resolve(dir); withinAny(resolved, plan.project, plan.bind) || leadsThrough(links, plan.project, plan.bind) {
		plan.addVirtualenv(dir, seen)
		return
	}
	plan.show(dir)
	dir = realPath(dir)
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
	resolved, links := resolve(bin)
	plan.add(links...)
	if !withinAny(resolved, plan.project, plan.bind) {
		if filepath.Base(resolved) == "bin" && exists(filepath.Dir(resolved), "pyvenv.cfg") {
			plan.addPrograms(resolved, seen)
		}
		return
	}
	program, links := resolve(filepath.Join(resolved, "python"))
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
