// Package foreign finds the folders of a project that were built for the host, and would not work in a sandbox
// elsewhere, such as a Mac's node_modules.
//
// It names only folders that git ignores, so nothing that an apply would bring back by itself is ever left out.
package foreign

import (
	"context"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/ignore"
)

// Options say where the sandbox runs, and what need not be searched.
type Options struct {
	// OtherSystem says that it has another operating system or processor than the host. Otherwise it only has other
	// programs, and just the folders that point to the host's programs are foreign.
	OtherSystem bool
	Ignore      []string // the user's global ignore patterns
	Exclude     []string // patterns of what the sandbox lacks anyway; a "!" among them keeps a foreign folder in
}

// Found is the result of a search.
type Found struct {
	// Patterns are gitignore patterns that go before [Options.Exclude]. On another system they also cover the folders
	// that either side has yet to build.
	Patterns []string
	Folders  []Folder // those that the project has now
}

// A Folder is one that the sandbox must build for itself.
type Folder struct {
	Path    string
	Command string // builds it, when run in the folder above
}

// A kind of folder is known by a file in it, or by its name and a file beside it.
type kind struct {
	inside       string
	name, beside string
	everywhere   bool // a folder of that name is of this kind, whatever is beside it
	command      func(has func(name string) bool, name string) string
}

func kinds() []kind {
	always := func(command string) func(func(string) bool, string) string {
		return func(func(string) bool, string) string { return command }
	}
	return []kind{
		{name: "node_modules", beside: "package.json", everywhere: true, command: nodeCommand},
		{inside: "pyvenv.cfg", name: ".venv", beside: "pyproject.toml", everywhere: true, command: pythonCommand},
		{name: "target", beside: "Cargo.toml", command: always("cargo build")},
		{inside: "CMakeCache.txt", command: func(_ func(string) bool, name string) string { return "cmake -B " + name }},
	}
}

func nodeCommand(has func(string) bool, _ string) string {
	switch {
	case has("pnpm-lock.yaml"):
		return "npx pnpm install"
	case has("yarn.lock"):
		return "yarn install"
	case has("bun.lock"), has("bun.lockb"):
		return "npx bun install"
	case has("package-lock.json"):
		return "npm ci"
	}
	return "npm install"
}

func pythonCommand(has func(string) bool, name string) string {
	create := "python3 -m venv " + name
	install := create + " && " + name + "/bin/pip install "
	switch {
	case has("uv.lock") && name == ".venv":
		return install + "uv && .venv/bin/uv sync --inexact"
	case has("requirements.txt"):
		return install + "-r requirements.txt"
	case has("pyproject.toml"), has("setup.py"):
		return install + "-e ."
	}
	return create
}

// Find searches a project. It does not enter ignored folders, and skips those that it cannot read.
func Find(ctx context.Context, project string, options Options) (Found, error) {
	root, err := os.OpenRoot(project)
	if err != nil {
		return Found{}, err
	}
	defer root.Close()
	s := &search{
		Options: options, files: root.FS(), kinds: kinds(), excluded: ignore.Compile(options.Exclude),
		repo: ignore.NewRepo(ignore.Folder(root), ignore.Options{Global: options.Ignore}),
	}
	for _, k := range s.kinds {
		// If git ignores the name in any folder, one pattern also covers the packages that are added later.
		if options.OtherSystem && k.everywhere && s.repo.Ignored("any folder/"+k.name, true) {
			s.Patterns = append(s.Patterns, k.name+"/")
		}
	}
	s.general = ignore.Compile(s.Patterns)
	s.visit(ctx, "")

	leftOut := ignore.Compile(slices.Concat(s.Patterns, options.Exclude))
	s.Folders = slices.DeleteFunc(s.Folders, func(f Folder) bool { return !leftOut.Match(f.Path, true) })
	return s.Found, ctx.Err()
}

type search struct {
	Options
	Found
	files             fs.FS
	kinds             []kind
	repo              *ignore.Repo
	excluded, general *ignore.Patterns
}

func (s *search) visit(ctx context.Context, dir string) {
	entries, _ := fs.ReadDir(s.files, path.Join(".", dir)) // A scan reports what cannot be read.
	has := func(name string) bool {
		return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == name })
	}
	for _, k := range s.kinds {
		if at := path.Join(dir, k.name); s.OtherSystem && has(k.beside) && !has(k.name) && s.repo.Ignored(at, true) {
			s.leaveOut(at)
		}
	}
	for _, entry := range entries {
		at := path.Join(dir, entry.Name())
		if !entry.IsDir() || entry.Name() == ".git" || s.excluded.MatchEntry(at, true) || ctx.Err() != nil {
			continue
		}
		ignored := s.repo.Ignored(at, true)
		if k, found := s.kindOf(at, ignored, has); found {
			s.leaveOut(at)
			s.Folders = append(s.Folders, Folder{at, k.command(has, entry.Name())})
		} else if !ignored {
			if s.general.MatchEntry(at, true) {
				s.Patterns = append(s.Patterns, "!"+ignore.Exactly(at)+"/")
			}
			s.visit(ctx, at)
		}
	}
}

// kindOf returns the kind of a folder, if it is foreign. Has tells of the files beside it.
func (s *search) kindOf(at string, ignored bool, has func(string) bool) (kind, bool) {
	for _, k := range s.kinds {
		if s.OtherSystem && ignored && path.Base(at) == k.name && (k.everywhere || has(k.beside)) {
			return k, true
		}
		if k.inside == "" {
			continue
		}
		if _, err := fs.Stat(s.files, path.Join(at, k.inside)); err == nil && (ignored || s.ignoresItself(at)) {
			return k, true
		}
	}
	return kind{}, false
}

// ignoresItself reports whether git ignores all that is in a folder. A virtual environment has a .gitignore that says so.
func (s *search) ignoresItself(dir string) bool {
	entries, err := fs.ReadDir(s.files, dir)
	return err == nil && s.repo.Ignored(path.Join(dir, "any file"), false) &&
		!slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !s.repo.Ignored(path.Join(dir, e.Name()), e.IsDir()) })
}

func (s *search) leaveOut(dir string) {
	if !s.general.MatchEntry(dir, true) && !strings.Contains(dir, "\n") {
		s.Patterns = append(s.Patterns, ignore.Exactly(dir)+"/")
	}
}
