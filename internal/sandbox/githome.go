package sandbox

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"path"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// furnish puts git's settings, hooks and filters in the sandbox's home folder, when they differ from those put
// there before, or were lost.
func (m *Manager) furnish(ctx context.Context, conn *Conn, e *entry) error {
	git, err := m.gitSettings(ctx, conn.Config(), e.Tenant)
	want := digest([]any{git.HomeFiles(), git.Programs, git.Notices})
	realHome := conn.Unisolated && conn.Guest.Home == conn.Config().Places.Home
	if err != nil || conn.Guest.Home == "" || realHome {
		return err
	}
	if e.Home == want && !lostGitHome(ctx, conn, git) {
		return nil
	}
	err = writeGitHome(ctx, conn, git, e.Home != "")
	switch {
	case errors.Is(err, wire.ErrLost):
		return err
	case err != nil:
		conn.notify(fmt.Sprintf("Git's settings could not be put in the sandbox's home folder, so the user's filters and hooks may not run: %v.", err))
	default:
		conn.notify(git.Notices...)
		e.Home = want
	}
	return nil
}

func (b *Conn) inHome(name string) wire.Path { return wire.Path{Name: path.Join(b.Guest.Home, name)} }

func lostGitHome(ctx context.Context, conn *Conn, git gitrepo.Settings) bool {
	files := git.HomeFiles()
	for name, program := range git.Programs {
		files[name] = program.Content
	}
	for name, content := range files {
		if len(content) > 0 && lostContent(ctx, conn.Session, conn.inHome(name)) {
			return true
		}
	}
	return false
}

func writeGitHome(ctx context.Context, conn *Conn, git gitrepo.Settings, again bool) error {
	if git.UsesLFS() && !conn.Guest.GitLFS {
		git = git.WithoutLFS()
	}
	if again {
		if _, err := wire.Remove.Call(ctx, conn.Session, wire.RemoveRequest{Path: conn.inHome(gitrepo.ProgramsFolder), All: true}); err != nil {
			return err
		}
	}
	for name, program := range git.Programs {
		if _, err := wire.Write.Call(ctx, conn.Session, wire.WriteRequest{Path: conn.inHome(name), Content: program.Content, Mode: &program.Mode}); err != nil {
			return err
		}
	}
	for name, content := range git.HomeFiles() {
		if _, err := wire.Write.Call(ctx, conn.Session, wire.WriteRequest{Path: conn.inHome(name), Content: content}); err != nil {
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
	return err == nil && text.Blank(first)
}
