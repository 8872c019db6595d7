package gitrepo

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// clockTick is more than the step of the clock that dates files.
const clockTick = 20 * time.Millisecond

// SteeringPaths returns the absolute paths through which a change would have git run a program in the
// repository that holds dir: its folders of hooks, where the links in those lead, and its files of settings.
func SteeringPaths(ctx context.Context, dir string) ([]string, error) {
	l, err := listConfig(ctx, dir)
	if err != nil {
		return nil, err
	}
	// Every value counts, since the one in force may differ by branch.
	folders := []string{filepath.Join(l.top, ".git/hooks")}
	for _, s := range l.config {
		if s.is("core", "hookspath") && s.value != "" && s.value != os.DevNull {
			folders = append(folders, expandPath(l.top, s.value))
		}
	}
	paths := slices.Concat(l.files, folders)
	for _, folder := range folders {
		hooks, _ := os.ReadDir(folder) // One that is not there has no links.
		for _, hook := range hooks {
			if target, err := os.Readlink(folder + "/" + hook.Name()); err == nil {
				paths = append(paths, pathIn(resolved(folder), target))
			}
		}
	}
	// Return each path both with and without its links resolved, since an apply could replace either a link or its
	// target.
	var spellings []string
	for _, path := range paths {
		spellings = append(spellings, filepath.Clean(path), resolvedStart(path))
	}
	return spellings, nil
}

// resolvedStart resolves the links in as much of a path as exists.
func resolvedStart(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	dir, name := filepath.Split(strings.TrimRight(path, "/"))
	if dir == "" {
		return path
	}
	return filepath.Join(resolvedStart(dir), name)
}

// A source is a file that settings were read from, as it was then.
type source struct {
	path string
	info os.FileInfo // nil if it was absent
	racy bool        // it may have changed while it was read
}

func sourcesOf(paths []string, readSince time.Time) []source {
	sources := make([]source, len(paths))
	for i, path := range paths {
		sources[i].path = path
		if info, err := os.Stat(path); err == nil {
			sources[i].info = info
			sources[i].racy = info.ModTime().After(readSince.Add(-clockTick)) && info.ModTime().Before(time.Now())
		}
	}
	return sources
}

// Stale reports whether a file that the settings come from has changed since. It costs a few stats.
func (s Settings) Stale() bool {
	return slices.ContainsFunc(s.sources, func(then source) bool {
		now, err := os.Stat(then.path)
		if err != nil || then.info == nil {
			return (err != nil) != (then.info == nil)
		}
		return then.racy || !os.SameFile(now, then.info) || now.Size() != then.info.Size() || !now.ModTime().Equal(then.info.ModTime())
	})
}
