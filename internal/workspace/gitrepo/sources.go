package gitrepo

import (
	"cmp"
	"context"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// clockTick is more than the step of the clock that dates files.
const clockTick = 20 * time.Millisecond

// A listing is git's configuration as it holds in one folder.
type listing struct {
	config
	top   string   // of the working tree, where git's relative paths start
	files []string // that it was read from, or would be if they existed
}

// listConfig asks the host's git. Without a git that works it reads the usual files, but not what they include.
func listConfig(ctx context.Context, dir string) (listing, error) {
	l := listing{top: topOf(dir)}
	home, _ := os.UserHomeDir()
	usual := []string{filepath.Join(xdgFolder(), "config"), filepath.Join(home, ".gitconfig"), filepath.Join(l.top, ".git/config")}
	// Git lists nothing of a repository that another user owns, whose hooks still run for that user.
	output, err := git{dir: dir, flags: []string{"-c", "safe.directory=*"}}.run(ctx, "config", "--list", "--null", "--show-scope", "--show-origin")
	if ctx.Err() != nil {
		return l, ctx.Err()
	}
	if err != nil {
		for i, file := range usual {
			settings, _ := parseConfig(readHostFile(file))
			for _, s := range settings {
				l.add(s, file, i == len(usual)-1)
			}
		}
	}
	for fields := strings.Split(output, "\x00"); len(fields) >= 3; fields = fields[3:] {
		name, value, hasValue := strings.Cut(fields[2], "\n")
		s := named(name, value)
		s.bare = !hasValue
		if fields[0] == "command" && s.is("core", "hookspath") && value == os.DevNull {
			continue // That is how this package runs git.
		}
		file, inFile := strings.CutPrefix(fields[1], "file:")
		if inFile {
			file = from(l.top, file)
			l.files = append(l.files, file)
		}
		l.add(s, file, fields[0] == "local" || fields[0] == "worktree")
	}
	l.files = append(append(l.files, usual...), cmp.Or(os.Getenv("GIT_CONFIG_SYSTEM"), "/etc/gitconfig"))
	if global := os.Getenv("GIT_CONFIG_GLOBAL"); global != "" {
		l.files = append(l.files, global)
	}
	slices.Sort(l.files)
	l.files = slices.Compact(l.files)
	return l, nil
}

func (l *listing) add(s setting, file string, byRepository bool) {
	// A repository may be a stranger's, and must not have any file of the host's copied to a sandbox.
	namesFile := s.is("core", "excludesfile") || s.is("core", "attributesfile")
	if namesFile && byRepository && !containsAny(filepath.Base(s.value), "ignore", "exclude", "attributes") {
		return
	}
	s.byRepository = byRepository
	l.config = append(l.config, s)
	if (s.section == "include" || s.section == "includeif") && s.key == "path" {
		l.files = append(l.files, pathFrom(filepath.Dir(file), s.value))
	}
}

func xdgFolder() string {
	home, _ := os.UserHomeDir()
	return filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "git")
}

// topOf returns the nearest folder with a .git, or else dir itself.
func topOf(dir string) string {
	for at := resolved(dir); at != filepath.Dir(at); at = filepath.Dir(at) {
		if _, err := os.Lstat(filepath.Join(at, ".git")); err == nil {
			return at
		}
	}
	return resolved(dir)
}

// pathFrom returns the path that a setting's value names in dir.
func pathFrom(dir, value string) string {
	if !strings.HasPrefix(value, "~") {
		return from(dir, value)
	}
	name, rest, _ := strings.Cut(value[1:], "/")
	home, _ := os.UserHomeDir()
	if name != "" {
		if account, err := user.Lookup(name); err == nil {
			home = account.HomeDir
		}
	}
	return filepath.Join(home, rest)
}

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
			folders = append(folders, pathFrom(l.top, s.value))
		}
	}
	paths := slices.Concat(l.files, folders)
	for _, folder := range folders {
		hooks, _ := os.ReadDir(folder) // One that is not there has no links.
		for _, hook := range hooks {
			if target, err := os.Readlink(folder + "/" + hook.Name()); err == nil {
				paths = append(paths, from(resolved(folder), target))
			}
		}
	}
	// Both spellings count: a link on the way can be replaced, and so can what it leads to.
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
