package config

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/filename"
)

const productName = "sandbox-mcp"

// Flags are the global flags that say where things are. Each may be empty.
type Flags struct {
	Project  string // --project
	Config   string // --config
	StateDir string // --state-dir
	WorkDir  string // where to start, such as an MCP client's root; the default is the current folder
	KeyFile  string // --tls-key
	Team     bool   // this is a team's server, or a command for one of its users
}

// Places says where everything is. Every path but Start is absolute.
type Places struct {
	Project    string // the user's folder, with links resolved
	Start      string // where commands start, relative to Project, with slashes; "" for its top
	StateDir   string // it need not exist yet
	UserFile   string // the user's own configuration, which need not exist; "" if there is no home folder
	ConfigFile string // the --config file, or ""
	KeyFile    string // the server's private key, which no sandbox may see, or ""
	Home       string // "" if there is none
	Team       bool   // sandboxes belong to the source's path, on which all replicas agree, and do not follow a folder

	// tooWide is set if Project is / or the home folder, and --project did not name it.
	tooWide bool
}

// Locate finds the project and the state folder. It succeeds in any folder, so that commands which
// need no project work anywhere: see [Places.CheckProject].
func Locate(flags Flags) (Places, error) {
	home, _ := os.UserHomeDir() // only the state folder cannot do without one
	places := Places{Home: home, Team: flags.Team}
	work, err := realFolder(expandHome(cmp.Or(flags.WorkDir, "."), home))
	if err != nil && flags.Project == "" {
		return Places{}, errs.InvalidArgument.Errorf("find the project: %w; name one with --project", err)
	}
	if err := places.findProject(expandHome(flags.Project, home), work); err != nil {
		return Places{}, err
	}
	state := cmp.Or(flags.StateDir, os.Getenv("SANDBOX_MCP_STATE_DIR"), xdgFolder("XDG_STATE_HOME", home, ".local/state"))
	if state == "" {
		return Places{}, errs.InvalidArgument.Errorf("there is no home folder to keep state in; name a folder with --state-dir")
	}
	if places.StateDir, err = filepath.Abs(expandHome(state, home)); err != nil {
		return Places{}, errs.InvalidArgument.Errorf("--state-dir: %w", err)
	}
	if folder := xdgFolder("XDG_CONFIG_HOME", home, ".config"); folder != "" {
		places.UserFile = filepath.Join(folder, "config.yaml")
	}
	if flags.Config != "" {
		if places.ConfigFile, err = filepath.Abs(expandHome(flags.Config, home)); err != nil {
			return Places{}, errs.InvalidArgument.Errorf("--config: %w", err)
		}
	}
	if flags.KeyFile != "" {
		if places.KeyFile, err = filepath.Abs(flags.KeyFile); err != nil {
			return Places{}, errs.InvalidArgument.Errorf("--tls-key: %w", err)
		}
	}
	return places, nil
}

// CheckProject gives [errs.LimitExceeded] if the project is / or the home folder and --project did
// not name it. Call it before a workspace is made from the project.
func (p Places) CheckProject() error {
	if p.tooWide {
		return errs.LimitExceeded.Errorf("the project would be %s, which is too much to copy into a sandbox; start in a project's folder, or name one with --project", p.Project)
	}
	return nil
}

// CheckProject is [Places.CheckProject], unless workspaces come from elsewhere.
func (l *Loaded) CheckProject() error {
	if l.Config.Workspace.Source.Path != l.Places.Project {
		return nil
	}
	return l.Places.CheckProject()
}

func (p *Places) findProject(named, work string) error {
	if named != "" {
		var err error
		if p.Project, err = realFolder(named); err != nil {
			return errs.InvalidArgument.Errorf("--project: %w; name a folder that exists", err)
		}
	} else {
		// A home folder that is itself a repository, for its dotfiles, is not the project of what lies below it.
		p.Project = work
		if repository := repositoryAround(work); repository != "" && !p.isWide(repository) {
			p.Project = repository
		}
		p.tooWide = p.isWide(p.Project)
	}
	if start, ok := below(p.Project, work); ok && start != "." {
		p.Start = filepath.ToSlash(start)
	}
	return nil
}

func (p *Places) isWide(folder string) bool {
	home, err := filepath.EvalSymlinks(p.Home)
	return folder == "/" || (err == nil && folder == home)
}

// repositoryAround returns the top of the repository, worktree or submodule that holds folder, or "".
func repositoryAround(folder string) string {
	for ; ; folder = filepath.Dir(folder) {
		dotGit := filepath.Join(folder, ".git")
		if _, err := os.Lstat(filepath.Join(dotGit, "HEAD")); err == nil {
			return folder
		}
		if link, err := readRegular(dotGit, int64(4*KiB)); err == nil && strings.HasPrefix(string(link), "gitdir:") {
			return folder
		}
		if folder == "/" {
			return ""
		}
	}
}

func realFolder(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return "", errs.InvalidArgument.Errorf("%s is not a folder", path)
	}
	// On a Mac, the shell keeps a path in the letter case in which it was typed.
	return filename.StoredPath(path), nil
}

// xdgFolder returns our folder under an XDG base folder. The specification says to ignore a relative one.
func xdgFolder(variable, home, fallback string) string {
	if base := os.Getenv(variable); filepath.IsAbs(base) {
		return filepath.Join(base, productName)
	}
	if home == "" {
		return ""
	}
	return filepath.Join(home, fallback, productName)
}

// expandHome replaces a leading ~ or $HOME, since no shell expands them in a configuration file.
func expandHome(path, home string) string {
	first, _, _ := strings.Cut(path, "/")
	if home != "" && (first == "~" || first == "$HOME" || first == "${HOME}") {
		return home + path[len(first):]
	}
	return path
}

// below returns path relative to folder, if it is that folder or inside it.
func below(folder, path string) (string, bool) {
	rel, err := filepath.Rel(folder, path)
	return rel, err == nil && filepath.IsLocal(rel)
}

// warnOfUnreadFiles looks for a file that was meant as a configuration but has the wrong name or place.
// Its author would believe that its policy holds.
func (l *Loaded) warnOfUnreadFiles() {
	read := func(role Role) bool { return slices.ContainsFunc(l.Files, func(f File) bool { return f.Role == role }) }
	look := func(folder, right string, names ...string) {
		for _, name := range names {
			path := filepath.Join(folder, name)
			if _, err := os.Lstat(path); err == nil && path != l.Places.ConfigFile {
				l.warn(origin{file: path}, "this file is not read; if it is a configuration, move it to %s", right)
			}
		}
	}
	if user := l.Places.UserFile; user != "" && !read(RoleUser) {
		look(filepath.Dir(user), user, "config.json", "config.toml", "config.yaml.txt", productName+".yaml")
	}
	if l.Places.ConfigFile != "" {
		return
	}
	right := filepath.Join(l.Places.Project, productName+".yaml")
	if !read(RoleProject) {
		look(l.Places.Project, right, "."+productName+".yaml", "."+productName+".yml", productName+".json", productName+".yaml.txt", "sandbox_mcp.yaml")
	}
	for folder := l.Places.Start; folder != "" && folder != "."; folder = filepath.Dir(folder) {
		look(filepath.Join(l.Places.Project, folder), right, productName+".yaml", productName+".yml")
	}
}
