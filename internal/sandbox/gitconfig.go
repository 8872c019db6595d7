package sandbox

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"path"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// writeGitConfig puts git's settings, hooks and filters in the sandbox's home folder, if they differ from those
// that r says are there, or were lost. It notes in r what it wrote.
func (c *Conn) writeGitConfig(ctx context.Context, r *record) error {
	git, err := c.manager.projects.gitSettings(ctx, c.Config(), r.Tenant)
	want := digest([]any{git.HomeFiles(), git.Programs, git.Notices})
	isUsersHome := c.Unisolated && c.Guest.Home == c.Config().Places.Home
	if err != nil || c.Guest.Home == "" || isUsersHome {
		return err
	}
	if r.GitConfig == want && !c.lostGitConfig(ctx, git) {
		return nil
	}
	err = c.writeGitFiles(ctx, git, r.GitConfig != "")
	switch {
	case errors.Is(err, wire.ErrLost):
		return err
	case err != nil:
		c.notify(fmt.Sprintf("Git's settings could not be put in the sandbox's home folder, so the user's filters and hooks may not run: %v.", err))
	default:
		c.notify(git.Notices...)
		r.GitConfig = want
	}
	return nil
}

// refreshGitConfig follows a change to the user's git settings.
func (c *Conn) refreshGitConfig(ctx context.Context) error {
	if !c.git.Load().Stale() {
		return nil
	}
	git, err := c.manager.projects.gitSettings(ctx, c.Config(), c.Tenant)
	if err != nil {
		return err
	}
	c.Workspace.SetIgnore(git.Ignore)
	r, err := c.manager.records.get(ctx, c.record.identity)
	if err != nil || r == nil {
		return err
	}
	before := r.GitConfig
	err = c.writeGitConfig(ctx, r)
	if err == nil && r.GitConfig != before {
		err = c.manager.records.update(ctx, c.record, func(recorded *record) { recorded.GitConfig = r.GitConfig })
	}
	if err == nil {
		c.git.Store(&git)
	}
	return err
}

func (c *Conn) inHome(name string) wire.Path { return wire.Path{Name: path.Join(c.Guest.Home, name)} }

func (c *Conn) lostGitConfig(ctx context.Context, git gitrepo.Settings) bool {
	files := git.HomeFiles()
	for name, program := range git.Programs {
		files[name] = program.Content
	}
	for name, content := range files {
		if len(content) > 0 && lostContent(ctx, c.Session, c.inHome(name)) {
			return true
		}
	}
	return false
}

func (c *Conn) writeGitFiles(ctx context.Context, git gitrepo.Settings, replace bool) error {
	if git.UsesLFS() && !c.Guest.GitLFS {
		git = git.WithoutLFS()
	}
	if replace {
		if _, err := wire.Remove.Call(ctx, c.Session, wire.RemoveRequest{Path: c.inHome(gitrepo.ProgramsFolder), All: true}); err != nil {
			return err
		}
	}
	for name, program := range git.Programs {
		if _, err := wire.Write.Call(ctx, c.Session, wire.WriteRequest{Path: c.inHome(name), Content: program.Content, Mode: &program.Mode}); err != nil {
			return err
		}
	}
	for name, content := range git.HomeFiles() {
		if _, err := wire.Write.Call(ctx, c.Session, wire.WriteRequest{Path: c.inHome(name), Content: content}); err != nil {
			return err
		}
	}
	return nil
}

// lostContent reports whether a file is missing or blank, as a power cut can leave it.
func lostContent(ctx context.Context, session *wire.Session, file wire.Path) bool {
	start, err := wire.Read.Call(ctx, session, wire.ReadRequest{Path: file, Base64: true, Limit: 1})
	if err != nil {
		return errors.Is(err, errs.NotFound)
	}
	first, err := base64.StdEncoding.DecodeString(start.Content)
	return err == nil && atomicfile.ContentLost(first)
}
