package native

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// addPrograms shows a folder of programs, with what they need from beside it and behind their links.
func (v *view) addPrograms(dir string, seen map[string]bool) {
	if !filepath.IsAbs(dir) || !exists(dir) {
		return
	}
	if resolved, links := resolve(dir); withinAny(resolved, v.project, v.bind) || leadsThrough(links, v.project, v.bind) {
		v.addVirtualenv(dir, seen)
		return
	}
	v.show(dir)
	dir = realPath(dir)
	// The distribution's own links stay within the system's folders, and there are thousands.
	if seen[dir] || v.tooWide(dir) || withinAny(dir, v.hidden...) || withinAny(dir, "/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix/store") {
		return
	}
	seen[dir] = true
	v.addPrefix(dir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink {
			continue
		}
		// A link to a sibling needs nothing more.
		if text, err := os.Readlink(filepath.Join(dir, entry.Name())); err == nil && strings.Contains(text, "/") {
			v.addLinked(filepath.Join(dir, entry.Name()), seen)
		}
	}
}

// addLinked shows the program that a link leads to, and its installation.
func (v *view) addLinked(program string, seen map[string]bool) {
	if info, err := os.Stat(program); err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return
	}
	target := v.admit(program)
	if target == "" || withinAny(target, systemFolders()...) {
		return
	}
	v.show(target)
	if modules, _, ok := strings.Cut(target, "/node_modules/"); ok {
		v.show(modules + "/node_modules")
	} else if dir := filepath.Dir(target); filepath.Base(dir) == "bin" {
		v.addPrograms(dir, seen)
	}
}

// addVirtualenv follows the project's links only to a virtualenv, and to an installation of Python.
func (v *view) addVirtualenv(bin string, seen map[string]bool) {
	resolved, links := resolve(bin)
	v.add(links...)
	if !withinAny(resolved, v.project, v.bind) {
		if filepath.Base(resolved) == "bin" && exists(filepath.Dir(resolved), "pyvenv.cfg") {
			v.addPrograms(resolved, seen)
		}
		return
	}
	program, links := resolve(filepath.Join(resolved, "python"))
	if name := filepath.Base(program); strings.HasPrefix(name, "python") || strings.HasPrefix(name, "pypy") {
		if found, _ := fs.Glob(os.DirFS(filepath.Join(program, "../..")), "lib*/p*/os.py"); len(found) > 0 {
			v.add(links...)
			v.addLinked(program, seen)
		}
	}
}

// addPrefix shows the parts of the installation that a bin folder belongs to. The rest may hold credentials.
func (v *view) addPrefix(bin string) {
	prefix := filepath.Dir(bin)
	if name := filepath.Base(bin); name != "bin" && name != "condabin" || prefix == v.home || withinAny(prefix, systemFolders()...) {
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
		v.show(filepath.Join(prefix, part))
	}
}
