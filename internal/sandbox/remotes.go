package sandbox

import (
	"maps"
	"os"
	"path"
	"path/filepath"

	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// homeRemotes is the folder of the [gitrepo.Remotes.Files] in a sandbox's home folder.
const homeRemotes = gitrepo.ProgramsFolder + "/remotes"

// Remotes returns the git remotes that the sandbox may reach with the host's credentials.
func (c *Conn) Remotes() gitrepo.Remotes { return c.remotesOf(*c.git.Load()) }

// remotesOf gives a tenant only the git source, since a server's other remotes are its operator's. A workspace that is the
// user's own folder has none: the sandbox could change the repository in which the host's git would run.
func (c *Conn) remotesOf(git gitrepo.Settings) gitrepo.Remotes {
	cfg := c.Config()
	isCopy := !c.InPlace && cfg.Config.Workspace.Source.Path == cfg.Places.Project
	switch source := cfg.Config.Workspace.Source; {
	case c.Guest.Home == "" || c.Unisolated && c.RemotesKey() == "":
		return nil
	case c.Tenant != "" && source.Git != "":
		return c.manager.Projects.source.Remotes(clonesFolder(cfg), func() (gitrepo.Source, error) {
			token, err := source.Token.Resolve()
			return gitrepo.Source{URL: source.Git, Ref: source.Ref, Token: token}, err
		})
	case c.Tenant != "" || c.manager.options.Shared || !isCopy:
		return nil
	}
	return git.Remotes
}

// RemotesKey returns what the sandbox's git must show to reach the remotes. Only an unisolated sandbox needs a key, as it
// shares its loopback with the machine's other users.
func (c *Conn) RemotesKey() string {
	if c.Unisolated {
		return c.record.Build
	}
	return ""
}

// RemotesFolder returns where the sandbox has the [gitrepo.Remotes.Files].
func (c *Conn) RemotesFolder() string {
	if c.hasUsersHome() {
		return filepath.Join(c.statePath, "remotes")
	}
	return path.Join(c.Guest.Home, homeRemotes)
}

func (c *Conn) hasUsersHome() bool { return c.Unisolated && c.Guest.Home == c.Config().Places.Home }

// withRemotes adds the files about the remotes to those that go in the home folder.
func (c *Conn) withRemotes(git gitrepo.Settings) gitrepo.Settings {
	git.Programs = maps.Clone(git.Programs)
	for name, content := range c.remotesOf(git).Files(c.Root) {
		git.Programs[path.Join(homeRemotes, name)] = gitrepo.Program{Content: content, Mode: 0o644}
	}
	return git
}

// writeRemotesOnHost is for a sandbox whose home folder is the user's own, where nothing is written.
func (c *Conn) writeRemotesOnHost(git gitrepo.Settings) error {
	for name, content := range c.remotesOf(git).Files(c.Root) {
		if err := os.MkdirAll(c.RemotesFolder(), 0o700); err != nil {
			return err
		}
		if err := atomicfile.Replace(filepath.Join(c.RemotesFolder(), name), content, 0o600); err != nil {
			return err
		}
	}
	return nil
}
