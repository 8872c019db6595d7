package gitrepo

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/ignore"
)

const (
	homeIgnore     = ".config/git/ignore"
	homeAttributes = ".config/git/attributes"
)

// Settings are the parts of the user's git set-up that a sandbox gets.
type Settings struct {
	Ignore []string // the global ignore patterns

	config     config
	attributes string
}

// LoadSettings returns the settings that git would use in project, at the cost of one git process. It
// needs no repository. Without a git that works it reads the user's own files, but not what they include.
func LoadSettings(ctx context.Context, project string) (Settings, error) {
	home, _ := os.UserHomeDir()
	xdg := filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "git")

	var all config
	if listing, err := (git{dir: project}).run(ctx, "config", "--list", "--null", "--show-scope"); err == nil {
		all = parseListing(listing)
	} else if ctx.Err() != nil {
		return Settings{}, ctx.Err()
	} else {
		first, _ := parseConfig(readHostFile(filepath.Join(xdg, "config")))
		second, _ := parseConfig(readHostFile(filepath.Join(home, ".gitconfig")))
		all = slices.Concat(first, second)
	}

	read := func(key, usual string) string {
		path := cmp.Or(all.get("core", key), filepath.Join(xdg, usual))
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			path = filepath.Join(home, rest)
		}
		return readHostFile(from(project, path))
	}
	return Settings{
		Ignore:     ignore.Lines([]byte(read("excludesfile", "ignore"))),
		attributes: read("attributesfile", "attributes"),
		config:     slices.DeleteFunc(all, func(s setting) bool { return !s.travels() }).scrubbed(),
	}, nil
}

// from returns path as it is meant in dir.
func from(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	// Join would clean away a ".." that follows a link.
	return dir + "/" + path
}

func parseListing(listing string) config {
	var c config
	for fields := strings.Split(listing, "\x00"); len(fields) >= 2; fields = fields[2:] {
		name, value, hasValue := strings.Cut(fields[1], "\n")
		s := named(name, value)
		s.bare = !hasValue
		// A repository may be a stranger's, and must not have any file of the host's copied to a sandbox.
		namesFile := s.is("core", "excludesfile") || s.is("core", "attributesfile")
		byRepository := fields[0] == "local" || fields[0] == "worktree"
		if !namesFile || !byRepository || containsAny(filepath.Base(value), "ignore", "exclude", "attributes") {
			c = append(c, s)
		}
	}
	return c
}

// travels reports whether a setting is one that shapes commits and needs nothing from the host.
func (s setting) travels() bool {
	if s.subsection != "" {
		return s.section == "filter" && s.subsection == "lfs"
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
		named("core.excludesfile", "~/"+homeIgnore),
		named("core.attributesfile", "~/"+homeAttributes),
		named("commit.gpgsign", "false"),
		named("tag.gpgsign", "false"),
		// A container's user may not be the owner of its files.
		named("safe.directory", "*"),
	}
	return map[string][]byte{
		".gitconfig":   slices.Concat(s.config, fixed).encode(),
		homeIgnore:     []byte(strings.Join(slices.Concat(s.Ignore, []string{""}), "\n")),
		homeAttributes: []byte(s.attributes),
	}
}
