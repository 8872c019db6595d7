package gitrepo

import (
	"cmp"
	"context"
	_ "embed" // for the script
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/support/errs"
)

const (
	homeIgnore     = ".config/git/ignore"
	homeAttributes = ".config/git/attributes"
)

// Settings are the parts of the user's git set-up that a sandbox gets.
type Settings struct {
	Ignore   []string           // the global ignore patterns
	Programs map[string]Program // by their paths in the home folder
	Notices  []string           // of the filters and hooks that stay behind
	Remotes  Remotes

	config     config
	fallback   config // written to a file of lower precedence than config, so that `git lfs install` can override it
	attributes string
	sources    []source
}

// LoadSettings returns the settings that git would use in project, at the cost of one git process. It
// needs no repository.
func LoadSettings(ctx context.Context, project string) (Settings, error) {
	started := time.Now()
	all, err := listConfig(ctx, project)
	if err != nil {
		return Settings{}, err
	}
	if slices.ContainsFunc(all.config, func(s setting) bool { return strings.HasPrefix(s.subsection, "onbranch:") }) {
		all.files = append(all.files, filepath.Join(all.top, ".git/HEAD"))
	}
	locate := func(key, usual string) string {
		return expandPath(all.top, cmp.Or(all.core(key), filepath.Join(xdgFolder(), usual)))
	}
	excludes := locate("excludesfile", "ignore")
	if info, err := os.Stat(excludes); err == nil && info.Size() > maxConfig {
		return Settings{}, errs.LimitExceeded.Errorf("cannot tell which files are ignored: %s is larger than %d MiB; shorten it", excludes, maxConfig>>20)
	}
	read := func(path string) string {
		all.files = append(all.files, path)
		return readHostFile(path)
	}
	settings := Settings{Ignore: ignore.Lines([]byte(read(excludes))), attributes: read(locate("attributesfile", "attributes"))}
	carried := collectPrograms(all.config, all.top)
	settings.Programs, settings.Notices = carried.programs, carried.notices
	if all.top == resolved(project) {
		var files []string
		settings.Remotes, files = findRemotes(all.top, all.config)
		all.files = append(all.files, files...)
	}
	settings.config = append(slices.DeleteFunc(all.config, func(s setting) bool { return !s.isPortable() }).scrubbed(), carried.config...)
	settings.sources = sourcesOf(append(all.files, carried.files...), started)
	return settings, nil
}

// isPortable reports whether a setting affects commits and needs nothing from the host, so that a sandbox should get
// it.
func (s setting) isPortable() bool {
	if s.subsection != "" {
		return s.isLFS()
	}
	switch s.section + "." + s.key {
	case "user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email",
		"core.autocrlf", "core.eol", "core.safecrlf", "core.whitespace", "core.quotepath", "core.commentchar",
		"init.defaultbranch", "pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "fetch.prune",
		"merge.conflictstyle", "merge.ff", "merge.renormalize", "rebase.autosquash", "rebase.autostash",
		"rerere.enabled", "diff.algorithm", "diff.renames", "i18n.commitencoding", "lfs.fetchinclude", "lfs.fetchexclude":
		return true
	default:
		return s.section == "alias"
	}
}

// HomeFiles returns the files to put in a sandbox's home folder, by their relative paths.
func (s Settings) HomeFiles() map[string][]byte {
	fixed := config{
		newSetting("core.excludesfile", "~/"+homeIgnore),
		newSetting("core.attributesfile", "~/"+homeAttributes),
		newSetting("commit.gpgsign", "false"),
		newSetting("tag.gpgsign", "false"),
		// A container's user may not be the owner of its files.
		newSetting("safe.directory", "*"),
	}
	files := map[string][]byte{
		".gitconfig":   slices.Concat(s.config, fixed).encode(),
		homeIgnore:     []byte(strings.Join(slices.Concat(s.Ignore, []string{""}), "\n")),
		homeAttributes: []byte(s.attributes),
	}
	if s.fallback != nil {
		files[".config/git/config"] = s.fallback.encode()
	}
	return files
}

// clockTick is more than the step of the clock that dates files.
const clockTick = 20 * time.Millisecond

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

//go:embed lfs.sh
var lfsScript []byte

func (s setting) isLFS() bool { return s.section == "filter" && s.subsection == "lfs" }

// UsesLFS reports whether the settings have git run git-lfs.
func (s Settings) UsesLFS() bool { return slices.ContainsFunc(s.config, setting.isLFS) }

// WithoutLFS returns the settings for a sandbox that has no git-lfs. A script takes the place of its filter.
func (s Settings) WithoutLFS() Settings {
	const script = ProgramsFolder + "/lfs"
	s.config = slices.DeleteFunc(slices.Clone(s.config), setting.isLFS)
	s.fallback = config{
		newSetting("filter.lfs.clean", `sh "$HOME"/`+script+" clean %f"),
		newSetting("filter.lfs.smudge", `sh "$HOME"/`+script+" smudge %f"),
		newSetting("filter.lfs.required", "true"),
	}
	s.Programs = maps.Clone(s.Programs)
	s.Programs[script] = Program{lfsScript, 0o755}
	return s
}

// ProgramsFolder holds the [Settings.Programs] in a sandbox's home folder, and nothing else.
const ProgramsFolder = ".config/git/sandbox-mcp"

const (
	homeHooks = ProgramsFolder + "/hooks"

	maxHookEntries = 500
	maxHookDepth   = 3
)

// A Program is a hook, or a script that a hook or a filter needs.
type Program struct {
	Content []byte
	Mode    fs.FileMode
}

// A programCollector collects the user's filters and hooks, so that they can run in a sandbox. It reads only files that
// the user's own settings name, never those that a repository names, and takes only programs that show no credential.
type programCollector struct {
	top      string // of the working tree
	config   config
	programs map[string]Program // by their paths in the home folder
	notices  []string
	files    []string // that it looked at
	entries  int      // seen in the folder of hooks
}

func collectPrograms(all config, top string) *programCollector {
	c := &programCollector{top: top, programs: map[string]Program{}}
	var usersHooks, ownHooks string
	for _, s := range all {
		switch {
		case s.is("core", "hookspath") && s.byRepository:
			ownHooks = s.value
		case s.is("core", "hookspath"):
			usersHooks = s.value
		case s.isLFS() || s.subsection == "":
		case s.isCommand():
			c.command(s)
		case s.byRepository:
		case s.section == "filter" && s.key == "required", s.section == "hook" && (s.key == "event" || s.key == "enabled"):
			c.config = append(c.config, s)
		}
	}
	switch {
	case filepath.IsAbs(usersHooks) || strings.HasPrefix(usersHooks, "~"):
		c.hooks(expandPath(top, usersHooks), homeHooks, 0)
		c.config = append(c.config, newSetting("core.hookspath", "~/"+homeHooks))
	case usersHooks != "":
		c.config = append(c.config, newSetting("core.hookspath", usersHooks))
	}
	dir := resolved(expandPath(top, ownHooks))
	_, inside := beneath(top, dir)
	if hooks, _ := os.ReadDir(dir); ownHooks != "" && !inside && len(hooks) > 0 {
		c.notices = append(c.notices, fmt.Sprintf("The git hooks in %s do not run in the sandbox: the repository's own core.hooksPath "+
			"names a folder outside the project. They would if the user's global git settings named it instead.", dir))
	}
	return c
}

// isCommand reports whether a setting is the command of a filter or a hook.
func (s setting) isCommand() bool {
	return s.section == "filter" && slices.Contains([]string{"clean", "smudge", "process"}, s.key) || s.section == "hook" && s.key == "command"
}

// command adds the command of a filter or hook. One that holds a credential is replaced by a command that says why it
// does not run.
func (c *programCollector) command(s setting) {
	if !s.isSecret() {
		// A repository's own setting is in the sandbox's copy of the repository already.
		if !s.byRepository {
			s.value = c.withScripts(scrubURLs(s.value))
			c.config = append(c.config, s)
		}
		return
	}
	s.value = c.leftBehind(s.section+" "+s.subsection, "its command seems to hold a credential")
	if s.section == "filter" {
		s.value += "; exit 1"
	}
	if s.key == "process" {
		s.key = "smudge"
		c.config = append(c.config, s)
		s.key = "clean"
	}
	c.config = append(c.config, s)
}

// leftBehind adds a notice, and returns a command that prints it.
func (c *programCollector) leftBehind(what, why string) string {
	notice := fmt.Sprintf("The user's git %s does not run in the sandbox: %s.", what, why)
	if !slices.Contains(c.notices, notice) {
		c.notices = append(c.notices, notice)
	}
	return "sh -c " + shellQuote("echo "+shellQuote(notice)+" >&2")
}

// withScripts collects the scripts that a command names by their paths, and returns the command rewritten to find them.
// It prefers the original path where the sandbox has that, since a script may need the files beside it.
func (c *programCollector) withScripts(command string) string {
	const start = `(?:~|\$HOME|\$\{HOME\})?/`
	words := regexp.MustCompile(`(?:^|\s)(?:"` + start + `[^"]+"|'/[^']+'|` + start + `[^\s"';|&<>()]+)`)
	return words.ReplaceAllStringFunc(command, func(match string) string {
		word := strings.TrimSpace(match)
		file := expandPath(c.top, strings.NewReplacer("$HOME", "~", "${HOME}", "~").Replace(strings.Trim(word, `"'`)))
		script := readHostFile(file)
		if !isScript(file, script) {
			return match
		}
		c.files = append(c.files, file)
		if holdsCredential(script) {
			c.leftBehind("script "+file, "it seems to hold a credential")
			return match
		}
		name := path.Join(ProgramsFolder, "scripts", filepath.Clean(file))
		c.programs[name] = Program{[]byte(script), 0o755}
		return strings.TrimSuffix(match, word) + fmt.Sprintf(`"$(test -e %[1]s && echo %[1]s || echo "$HOME"/%s)"`, shellQuote(file), shellQuote(name))
	})
}

// isScript tells a script from data. A script for sed counts as data, since people keep there the secrets that a filter
// removes.
func isScript(name, content string) bool {
	return strings.HasPrefix(content, "#!") ||
		content != "" && slices.Contains([]string{".sh", ".bash", ".zsh", ".py", ".pl", ".rb", ".js", ".mjs", ".awk", ".jq"}, filepath.Ext(name))
}

// hooks takes the programs in a folder of hooks, with links followed.
func (c *programCollector) hooks(dir, to string, depth int) {
	c.files = append(c.files, dir)
	entries, _ := os.ReadDir(dir) // Git, too, finds no hooks in what it cannot list.
	var folders []string
	for _, entry := range entries {
		file, name := filepath.Join(dir, entry.Name()), path.Join(to, entry.Name())
		c.entries++
		if c.entries == maxHookEntries {
			c.notices = append(c.notices, fmt.Sprintf("The user's folder of git hooks has over %d entries, so the sandbox lacks those from %s on.", maxHookEntries, file))
		}
		info, err := os.Stat(file)
		switch {
		case err != nil || c.entries >= maxHookEntries || strings.HasPrefix(entry.Name(), ".") || strings.HasSuffix(file, ".sample"):
		case info.IsDir() && depth < maxHookDepth:
			folders = append(folders, entry.Name())
		case info.Mode().IsRegular():
			c.hook(file, name, info)
		}
	}
	for _, folder := range folders {
		c.hooks(filepath.Join(dir, folder), path.Join(to, folder), depth+1)
	}
}

func (c *programCollector) hook(file, name string, info fs.FileInfo) {
	content, executable := readHostFile(file), info.Mode()&0o111 != 0
	c.files = append(c.files, file)
	// On some file systems every file is executable, so the name counts too: git's hooks have no extension.
	if !isScript(file, content) && (!executable || filepath.Ext(file) != "") {
		return
	}
	switch {
	case content == "" && info.Size() > 0:
		content = "#!/bin/sh\n" + c.leftBehind("hook "+file, fmt.Sprintf("it cannot be read, or is larger than %d MiB", maxConfig>>20)) + "\n"
	case holdsCredential(content):
		content = "#!/bin/sh\n" + c.leftBehind("hook "+file, "it seems to hold a credential") + "\n"
	}
	c.programs[name] = Program{[]byte(content), info.Mode().Perm() | 0o600}
}
