package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// ownerAll keeps a folder writable while it is filled.
const ownerAll = 0o700

// A copier walks one copy.
type copier struct {
	*allowedCall
	result CopyResult
}

func (c *call) checkCopy(request CopyRequest) error {
	if c.caller.Remote {
		return errs.Unavailable.Errorf("this server has no folder of yours to copy with; use read and write")
	}
	return cmp.Or(c.needUser("copy files of the host"), checkPath("the host's path", request.HostPath), checkPath("the sandbox's path", request.SandboxPath))
}

// CopyIn copies from the host into the sandbox, with modes, times and links. Only a [Caller.User] may.
func (s *Service) CopyIn(ctx context.Context, caller Caller, request CopyRequest) (CopyResult, error) {
	return perform(ctx, s, caller, operation[CopyResult]{
		tool: "cp", target: request.Target, needs: needs{sandbox: true, changesFiles: true, written: request.SandboxPath},
		judge: func(c *call) (gate.Action, error) {
			action := askedByUser(request.HostPath + " to " + request.SandboxPath)
			if verdict := c.loaded.Policy.FileWrite(request.SandboxPath); verdict.Decision == policy.Deny {
				action.Verdict = verdict
			}
			return action, c.checkCopy(request)
		},
		run: func(c *allowedCall) (CopyResult, error) {
			info, err := os.Stat(request.HostPath)
			if err != nil {
				return CopyResult{}, hostError(err)
			}
			to := c.layout.file(request.SandboxPath)
			if there, err := wire.Stat.Call(ctx, c.conn.Session, to); err == nil && there.Mode.IsDir() || strings.HasSuffix(to.Name, "/") {
				to.Name += "/" + ownName(request.HostPath)
			}
			copying := copier{allowedCall: c}
			err = copying.send(ctx, request.HostPath, info, to)
			_, copying.result.Checkpoint = c.recordCommand(ctx, c.action.Subject, false)
			return copying.result, err
		},
	})
}

// ownName returns the name that a copy gets in a folder. For "." or ".." it is ".", so that only the content is copied.
func ownName(name string) string {
	if base := path.Base(name); tree.ValidName(base) {
		return base
	}
	return "."
}

func hostError(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errs.NotFound.Errorf("on the host: %w", err)
	case errors.Is(err, fs.ErrPermission):
		return errs.Denied.Errorf("on the host: %w", err)
	case err != nil:
		return fmt.Errorf("on the host: %w", err)
	}
	return nil
}

func (c *copier) count(name string, size int64) {
	c.result.Files++
	c.result.Bytes += size
	if c.caller.Progress != nil {
		c.caller.Progress(Progress{Message: "Copying " + name, Done: c.result.Bytes})
	}
}

func (c *copier) send(ctx context.Context, from string, info fs.FileInfo, to wire.Path) error {
	switch info.Mode().Type() {
	case fs.ModeDir:
		return c.sendFolder(ctx, from, info, to)
	case fs.ModeSymlink:
		target, err := os.Readlink(from)
		if err != nil {
			return hostError(err)
		}
		c.count(from, 0)
		_, err = wire.Symlink.Call(ctx, c.conn.Session, wire.SymlinkRequest{Path: to, Target: target})
		return err
	case 0:
		file, err := os.Open(from)
		if err != nil {
			return hostError(err)
		}
		defer file.Close()
		c.count(from, info.Size())
		_, err = wire.Create(ctx, c.conn.Session, wire.CreateRequest{Path: to, Mode: new(info.Mode().Perm()), ModTime: info.ModTime()}, file)
		return err
	}
	c.skip(from)
	return nil
}

func (c *copier) skip(name string) {
	c.note(fmt.Sprintf("%q is neither a file, a folder nor a link, and was left out.", name))
}

func (c *copier) sendFolder(ctx context.Context, from string, info fs.FileInfo, to wire.Path) error {
	entries, err := os.ReadDir(from)
	if err != nil {
		return hostError(err)
	}
	if _, err := wire.Mkdir.Call(ctx, c.conn.Session, wire.MkdirRequest{Path: to, Mode: info.Mode().Perm() | ownerAll}); err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return hostError(err)
		}
		if err := c.send(ctx, filepath.Join(from, entry.Name()), info, wire.Path{Dir: to.Dir, Name: to.Name + "/" + entry.Name()}); err != nil {
			return err
		}
	}
	return nil
}

// CopyOut copies from the sandbox to the host, without setuid bits. It writes nothing outside its
// destination, and through no link below it. Only a [Caller.User] may.
func (s *Service) CopyOut(ctx context.Context, caller Caller, request CopyRequest) (CopyResult, error) {
	return perform(ctx, s, caller, operation[CopyResult]{
		tool: "cp", target: request.Target, needs: needs{sandbox: true, changesFiles: true},
		judge: func(c *call) (gate.Action, error) {
			return askedByUser(request.SandboxPath + " to the host's " + request.HostPath), c.checkCopy(request)
		},
		run: func(c *allowedCall) (CopyResult, error) {
			from := c.layout.file(request.SandboxPath)
			info, err := wire.Stat.Call(ctx, c.conn.Session, from)
			if err != nil {
				return CopyResult{}, err
			}
			folder, name := filepath.Dir(filepath.Clean(request.HostPath)), filepath.Base(request.HostPath)
			if there, err := os.Stat(request.HostPath); err == nil && there.IsDir() || !info.Mode.IsDir() && strings.HasSuffix(request.HostPath, "/") {
				folder, name = request.HostPath, ownName(request.SandboxPath)
			}
			root, err := os.OpenRoot(folder)
			if err != nil {
				return CopyResult{}, hostError(err)
			}
			defer root.Close()
			copying := copier{allowedCall: c}
			err = copying.fetch(ctx, from, info, root, name, 0)
			return copying.result, err
		},
	})
}

func (c *copier) fetch(ctx context.Context, from wire.Path, info wire.FileInfo, into *os.Root, name string, depth int) error {
	if limits := c.loaded.Config.Workspace; depth > tree.MaxDepth || limits.MaxFiles > 0 && int64(c.result.Files) > limits.MaxFiles {
		return errs.LimitExceeded.Errorf("the copy has more files than workspace.max_files, or more than %d levels; copy less", tree.MaxDepth)
	}
	switch info.Mode.Type() {
	case fs.ModeDir:
		return c.fetchFolder(ctx, from, info, into, name, depth)
	case fs.ModeSymlink:
		c.count(from.Name, 0)
		return replace(into, name, func(temporary string) error { return hostError(into.Symlink(info.Target, temporary)) })
	case 0:
		return replace(into, name, func(temporary string) error { return c.fetchFile(ctx, from, into, temporary) })
	}
	c.skip(from.Name)
	return nil
}

// replace has write make an entry under another name, and then puts that in place: so a link that is
// there is replaced and not followed, and a failed copy leaves the old file.
func replace(folder *os.Root, name string, write func(temporary string) error) error {
	temporary := fmt.Sprintf(".sandbox-mcp-cp-%d", os.Getpid())
	err := write(temporary)
	if err == nil {
		err = hostError(folder.Rename(temporary, name))
	}
	if err != nil {
		_ = folder.Remove(temporary) // it may never have been made
	}
	return err
}

func (c *copier) fetchFile(ctx context.Context, from wire.Path, into *os.Root, name string) error {
	content, info, err := wire.Open(ctx, c.conn.Session, wire.OpenRequest{Path: from})
	if err != nil {
		return err
	}
	defer content.Close()
	if limit := int64(c.loaded.Config.Workspace.MaxSize); limit > 0 && info.Size > limit-c.result.Bytes {
		return errs.LimitExceeded.Errorf("with %q the copy is larger than workspace.max_size; copy less, or raise that", from.Name)
	}
	file, err := into.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode.Perm())
	if err != nil {
		return hostError(err)
	}
	rest := &io.LimitedReader{R: content, N: info.Size}
	err = folder.WriteWithHoles(file, rest)
	c.count(from.Name, info.Size-rest.N)
	return errors.Join(err, hostError(file.Close()), hostError(into.Chtimes(name, info.ModTime, info.ModTime)))
}

func (c *copier) fetchFolder(ctx context.Context, from wire.Path, info wire.FileInfo, into *os.Root, name string, depth int) error {
	entries, err := wire.ReadDir(ctx, c.conn.Session, from)
	if err != nil {
		return err
	}
	if err := into.Mkdir(name, info.Mode.Perm()|ownerAll); err != nil && !errors.Is(err, fs.ErrExist) {
		return hostError(err)
	}
	if there, err := into.Lstat(name); err != nil || !there.IsDir() {
		return errs.Conflict.Errorf("%s is in the way of the folder %q; remove it, or copy elsewhere", filepath.Join(into.Name(), name), from.Name)
	}
	folder, err := into.OpenRoot(name)
	if err != nil {
		return hostError(err)
	}
	defer folder.Close()
	for _, entry := range entries {
		if !tree.ValidName(entry.Name) {
			return errs.Corrupt.Errorf("the sandbox lists the impossible name %q in %q; stop it and try again", entry.Name, from.Name)
		}
		if err := c.fetch(ctx, wire.Path{Dir: from.Dir, Name: from.Name + "/" + entry.Name}, entry, folder, entry.Name, depth+1); err != nil {
			return err
		}
	}
	return nil
}
