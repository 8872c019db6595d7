package workspace

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// testCaches are the files and folders that running tests or linters leaves behind, and that nobody means as a change.
var testCaches = []string{
	"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".coverage", ".nyc_output", ".eslintcache",
	".phpunit.cache", ".phpunit.result.cache", ".rspec_status", "node_modules/.cache", "node_modules/.vite", "node_modules/.vite-temp",
	"node_modules/.vitest", "tmp/cache/bootsnap",
}

// isTestCache reports whether a path is one of the testCaches, or lies in one.
func isTestCache(path string) bool {
	if strings.HasSuffix(path, ".pyc") || strings.HasSuffix(path, ".tsbuildinfo") {
		return true
	}
	path = "/" + path + "/"
	return slices.ContainsFunc(testCaches, func(cache string) bool { return strings.Contains(path, "/"+cache+"/") })
}

// isChange reports whether a delta is a change in itself. A time is none, nor is a folder that only comes or goes with its content.
func isChange(d tree.Delta) bool {
	withContent := !d.Old.Exists() && d.New.Count > 0 || !d.New.Exists() && d.Old.Count > 0
	return !d.Old.Same(d.New) && !withContent
}

// anyChange reports whether two states differ in a change that is not passed over, with all beneath it.
func anyChange(ctx context.Context, src tree.Source, from, to tree.Hash, passOver func(tree.Delta) bool) (bool, error) {
	err := tree.Diff(ctx, src, from, to, func(d tree.Delta) error {
		switch {
		case d.Old.IsLeaf() && d.Old.Same(d.New), passOver(d):
			return fs.SkipDir
		case isChange(d):
			return fs.SkipAll
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		return true, nil
	}
	return false, err
}
