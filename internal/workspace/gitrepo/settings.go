package gitrepo

import (
	"cmp"
	"context"
	_ "embed" // for the script
	"maps"
	"os"
	"path/filepath"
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
