package gitrepo

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
)

const maxConfig = 1 << 20

// A setting is one variable of a git configuration.
type setting struct {
	section, key string // in lower case
	subsection   string
	value        string
	bare         bool // no value, which means true
	byRepository bool // it is set in the repository's configuration, and not in the user's or the system's
}

func (s setting) is(section, key string) bool {
	return s.section == section && s.subsection == "" && s.key == key
}

// newSetting returns a setting from its dotted name.
func newSetting(name, value string) setting {
	section, rest, _ := strings.Cut(name, ".")
	dot := strings.LastIndexByte(rest, '.')
	return setting{section: section, subsection: rest[:max(dot, 0)], key: rest[dot+1:], value: value}
}

type config []setting

// core returns the last value of a key in the section core.
func (c config) core(key string) string {
	for _, s := range slices.Backward(c) {
		if s.is("core", key) {
			return s.value
		}
	}
	return ""
}

func (c config) without(section, key string) config {
	return slices.DeleteFunc(slices.Clone(c), func(s setting) bool { return s.is(section, key) })
}

func (c config) encode() []byte {
	var out []byte
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	for i, s := range c {
		switch {
		case i > 0 && c[i-1].section == s.section && c[i-1].subsection == s.subsection:
		case s.subsection == "":
			out = fmt.Appendf(out, "[%s]\n", s.section)
		default:
			out = fmt.Appendf(out, "[%s \"%s\"]\n", s.section, escape.Replace(s.subsection))
		}
		switch value := escape.Replace(s.value); {
		case s.bare:
			out = fmt.Appendf(out, "\t%s\n", s.key)
		case strings.ContainsAny(value, "#; \t\r"):
			out = fmt.Appendf(out, "\t%s = \"%s\"\n", s.key, value)
		default:
			out = fmt.Appendf(out, "\t%s = %s\n", s.key, value)
		}
	}
	return out
}

// parseConfig returns the settings up to the first mistake, and whether there was none.
func parseConfig(text string) (c config, whole bool) {
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\xef\xbb\xbf"), "\r\n", "\n") + "\n"
	var s setting
	for ok := true; ok; {
		switch text = strings.TrimLeft(text, " \t\r\n"); {
		case text == "":
			return c, true
		case text[0] == '#' || text[0] == ';':
			_, text, _ = strings.Cut(text, "\n")
		case text[0] == '[':
			s.section, s.subsection, text, ok = parseHeader(text[1:])
		default:
			s.key, text = parseName(text)
			text, s.value = strings.TrimLeft(text, " \t"), ""
			if s.bare = text[0] == '\n'; !s.bare {
				s.value, text, ok = parseValue(text)
			}
			if ok = ok && s.key != "" && s.section != "" && !strings.Contains(s.key, "."); ok {
				c = append(c, s)
			}
		}
	}
	return c, false
}

// parseName reads the name of a section or key. The text ends in a newline, so something remains.
func parseName(text string) (name, rest string) {
	rest = strings.TrimLeft(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-.")
	return strings.ToLower(text[:len(text)-len(rest)]), rest
}

func parseHeader(text string) (section, subsection, rest string, ok bool) {
	section, text = parseName(text)
	if rest, ok = strings.CutPrefix(text, "]"); ok {
		section, subsection, _ = strings.Cut(section, ".")
		return section, subsection, rest, true
	}
	text, ok = strings.CutPrefix(strings.TrimLeft(text, " \t"), `"`)
	var name []byte
	for i := 0; ok && text[i] != '\n'; i++ {
		if text[i] == '"' {
			rest, ok = strings.CutPrefix(text[i+1:], "]")
			return section, string(name), rest, ok
		}
		if text[i] == '\\' && text[i+1] != '\n' {
			i++
		}
		name = append(name, text[i])
	}
	return "", "", "", false
}

// parseValue reads from the equals sign to the end of the value.
func parseValue(text string) (value, rest string, ok bool) {
	var out []byte
	keep, quoted := 0, false
	for i := 1; text[0] == '=' && i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n', !quoted && (c == '#' || c == ';'):
			return string(out[:keep]), text[i:], !quoted
		case !quoted && (c == ' ' || c == '\t' || c == '\r'):
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
			if at := strings.IndexByte(`ntb\"`, text[i]); at >= 0 {
				out = append(out, "\n\t\b\\\""[at])
			} else if text[i] != '\n' {
				return "", "", false
			}
		default:
			out = append(out, c)
		}
		keep = len(out)
	}
	return "", "", false
}

// A loadedConfig is git's configuration as it applies in one folder.
type loadedConfig struct {
	config
	top   string   // of the working tree, where git's relative paths start
	files []string // that it was read from, or would be if they existed
}

// listConfig asks the host's git for its configuration. If git does not work, it reads the usual files itself, but not
// the files that they include.
func listConfig(ctx context.Context, dir string) (loadedConfig, error) {
	l := loadedConfig{top: topOf(dir)}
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
		s := newSetting(name, value)
		s.bare = !hasValue
		if fields[0] == "command" && s.is("core", "hookspath") && value == os.DevNull {
			continue // That is how this package runs git.
		}
		file, inFile := strings.CutPrefix(fields[1], "file:")
		if inFile {
			file = pathIn(l.top, file)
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

func (l *loadedConfig) add(s setting, file string, byRepository bool) {
	// A repository may be untrusted, and must not be able to have just any file of the host copied into a sandbox.
	namesFile := s.is("core", "excludesfile") || s.is("core", "attributesfile")
	if namesFile && byRepository && !containsAny(filepath.Base(s.value), "ignore", "exclude", "attributes") {
		return
	}
	s.byRepository = byRepository
	l.config = append(l.config, s)
	if (s.section == "include" || s.section == "includeif") && s.key == "path" {
		l.files = append(l.files, expandPath(filepath.Dir(file), s.value))
	}
}

func xdgFolder() string {
	home, _ := os.UserHomeDir()
	return filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "git")
}

// topOf returns the nearest folder with a .git, or else dir itself.
func topOf(dir string) string {
	for at := resolved(dir); at != filepath.Dir(at); at = filepath.Dir(at) {
		if IsRepository(at) {
			return at
		}
	}
	return resolved(dir)
}

// expandPath returns the path that a setting's value names, with ~ expanded, and relative to dir.
func expandPath(dir, value string) string {
	if !strings.HasPrefix(value, "~") {
		return pathIn(dir, value)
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
