package native

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// maxLinks is the kernel's bound on the links in one path.
const maxLinks = 40

// within is [tree.Within], except that nothing is within "".
func within(path, dir string) bool { return dir != "" && tree.Within(path, dir) }

func withinAny(path string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return within(path, dir) })
}

func exists(path ...string) bool {
	_, err := os.Stat(filepath.Join(path...))
	return err == nil
}

// resolve returns the path without links, and the links that lead there. Parts that are missing stay as they are.
func resolve(path string) (resolved string, links []mount) {
	resolved = "/"
	pending := strings.Split(path, "/")
	for len(pending) > 0 {
		next := filepath.Join(resolved, pending[0])
		pending = pending[1:]
		text, err := os.Readlink(next)
		if err != nil || len(links) == maxLinks {
			resolved = next
			continue
		}
		links = append(links, mount{Kind: link, Target: next, Source: text, Optional: true})
		if filepath.IsAbs(text) {
			resolved = "/"
		}
		pending = append(strings.Split(text, "/"), pending...)
	}
	return resolved, links
}

// realPath returns the absolute path without links, or "" for "".
func realPath(path string) string {
	if path == "" {
		return ""
	}
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	resolved, _ := resolve(path)
	return resolved
}

func read(path string) string {
	content, _ := os.ReadFile(path) // A missing file counts as empty.
	return string(content)
}
