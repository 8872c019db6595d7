// Package files reads, writes and searches files for the host.
//
// It reaches what a command could, and nothing of the guest's own: not its memory or descriptors under
// /proc. It never opens a pipe or device. A file is replaced all at once, or not at all.
package files

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
)

const maxLinks = 40

// A server serves the files of a sandbox.
type server struct {
	root  string
	admit func(bytes int64) error

	// changing keeps a write from coming between an edit's read and its write. Its holder must not release its slot of
	// [threads.Disk], which the goroutines that wait for the lock could then fill.
	changing sync.Mutex
}

// Handle serves the methods about files. Relative paths start at root. Admit may refuse a write that adds some bytes.
func Handle(mux *wire.Mux, root string, admit func(bytes int64) error) {
	f := &server{root: root, admit: admit}
	handle(mux, wire.Read, f.read, func(r wire.ReadRequest) wire.Path { return r.Path })
	handle(mux, wire.Write, f.write, func(r wire.WriteRequest) wire.Path { return r.Path })
	handle(mux, wire.Edit, f.edit, func(r wire.EditRequest) wire.Path { return r.Path })
	handle(mux, wire.Search, f.search, func(r wire.SearchRequest) wire.Path { return r.Path })
	handle(mux, wire.Stat, f.stat(true), func(p wire.Path) wire.Path { return p })
	handle(mux, wire.Lstat, f.stat(false), func(p wire.Path) wire.Path { return p })
	handle(mux, wire.Mkdir, f.mkdir, func(r wire.MkdirRequest) wire.Path { return r.Path })
	handle(mux, wire.Remove, f.remove, func(r wire.RemoveRequest) wire.Path { return r.Path })
	handle(mux, wire.Symlink, f.symlink, func(r wire.SymlinkRequest) wire.Path { return r.Path })
	handleStream(mux, wire.FileList, f.list, func(p wire.Path) wire.Path { return p })
	handleStream(mux, wire.FileOpen, f.send, func(r wire.OpenRequest) wire.Path { return r.Path })
	handleStream(mux, wire.FileCreate, f.receive, func(r wire.CreateRequest) wire.Path { return r.Path })
}

// handle serves a method while it holds a slot of [threads.Disk]. Errors name the path that subject returns.
func handle[Req, Res any](mux *wire.Mux, method wire.Method[Req, Res], run func(context.Context, Req) (Res, error), subject func(Req) wire.Path) {
	method.Handle(mux, func(ctx context.Context, request Req) (Res, error) {
		threads.Disk.Enter()
		defer threads.Disk.Leave()
		response, err := run(ctx, request)
		return response, explain(subject(request), err)
	})
}

func handleStream[Req any](mux *wire.Mux, method wire.StreamMethod[Req], run func(context.Context, Req, host) error, subject func(Req) wire.Path) {
	method.Handle(mux, func(ctx context.Context, request Req, stream *wire.Stream) error {
		threads.Disk.Enter()
		defer threads.Disk.Leave()
		return explain(subject(request), run(ctx, request, host{stream}))
	})
}

// A host is the other end of a call. It may be slow, so the handler releases its slot while it waits for it.
type host struct{ stream *wire.Stream }

func (h host) Send(message any) (err error) {
	threads.Disk.Without(func() { err = h.stream.Send(message) })
	return err
}

func (h host) Read(p []byte) (n int, err error) {
	threads.Disk.Without(func() { n, err = h.stream.Read(p) })
	return n, err
}

func (h host) Write(p []byte) (n int, err error) {
	threads.Disk.Without(func() { n, err = h.stream.Write(p) })
	return n, err
}

// explain gives a system error its class, and the name that the caller used.
func explain(path wire.Path, err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	if _, classified := errors.AsType[errs.Class](err); classified || !ok {
		return err
	}
	switch name := path.Name; errno {
	case syscall.ENOENT:
		return errs.NotFound.Errorf("%s does not exist in the sandbox; read its folder, or use search, to see what does", name)
	case syscall.EACCES, syscall.EPERM:
		return errs.Denied.Errorf("%s: %w; check its mode and that of its folder", name, errno)
	case syscall.EROFS, syscall.EBUSY:
		return errs.Denied.Errorf("%s is read-only in the sandbox; write in the workspace, the home folder or /tmp", name)
	case syscall.ENOSPC, syscall.EDQUOT:
		return errs.Unavailable.Errorf("%s: %w; free some room and try again", name, errno)
	case syscall.EEXIST, syscall.ENOTEMPTY:
		return errs.Conflict.Errorf("%s: %w", name, errno)
	case syscall.EISDIR:
		return errs.InvalidArgument.Errorf("%s is a folder; name a file", name)
	case syscall.ENOTDIR:
		return errs.InvalidArgument.Errorf("%s: a part of this path is a file, where a folder is needed", name)
	case syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EINVAL, syscall.EXDEV:
		return errs.InvalidArgument.Errorf("%s: %w", name, errno)
	default:
		return errs.Unavailable.Errorf("%s: %w", name, errno)
	}
}

// absolute joins without cleaning, since ".." after a link does not undo it.
func (f *server) absolute(path wire.Path) string {
	if wire.InHome(path.Name) && os.Getenv("HOME") != "" {
		return os.Getenv("HOME") + path.Name[1:]
	}
	switch {
	case filepath.IsAbs(path.Name):
		return path.Name
	case filepath.IsAbs(path.Dir):
		return path.Dir + "/" + path.Name
	}
	return f.root + "/" + path.Dir + "/" + path.Name
}

// resolve returns an absolute path without links, whose last parts need not exist. It reads each link's text itself,
// because the kernel would follow a link under /proc to wherever a descriptor of the guest leads.
func (f *server) resolve(path wire.Path, followLast bool) (string, error) {
	if path.Name == "" || strings.ContainsRune(path.Name, 0) {
		return "", errs.InvalidArgument.Errorf("path is empty, or holds a NUL character")
	}
	resolved, rest := "/", split(f.absolute(path))
	for links := 0; len(rest) > 0; {
		next := filepath.Join(resolved, rest[0])
		rest = rest[1:]
		if inGuestProc(next) {
			return "", errs.InvalidArgument.Errorf("%s is not a file but a part of the sandbox's own program; use a command", path.Name)
		}
		target, err := os.Readlink(next)
		if err != nil || (len(rest) == 0 && !followLast) {
			resolved = next
			continue
		}
		links++
		if links > maxLinks {
			return "", syscall.ELOOP
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		rest = append(split(target), rest...)
	}
	return resolved, nil
}

func split(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
}

// inGuestProc reports whether a path without links lies in the /proc folder of one of this process's threads.
func inGuestProc(path string) bool {
	rest, ok := strings.CutPrefix(path, "/proc/")
	parts := split(rest)
	if !ok || len(parts) < 2 || slices.Contains([]string{"mounts", "mountinfo", "cgroup", "net"}, parts[1]) {
		return false
	}
	_, err := os.Lstat("/proc/self/task/" + parts[0])
	return err == nil
}

// open opens a regular file or a folder for reading.
func (f *server) open(path wire.Path) (*os.File, fs.FileInfo, error) {
	resolved, err := f.resolve(path, true)
	if err != nil {
		return nil, nil, err
	}
	return openResolved(resolved, path.Name)
}

func openResolved(resolved, name string) (*os.File, fs.FileInfo, error) {
	info, err := os.Lstat(resolved)
	if err != nil {
		return nil, nil, err
	}
	if err := refuseSpecial(name, info.Mode()); err != nil {
		return nil, nil, err
	}
	fd, err := openWithoutLinks(resolved, syscall.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fd), resolved)
	if info, err = file.Stat(); err == nil {
		err = refuseSpecial(name, info.Mode()) // A command may have swapped it.
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, info, nil
}

func refuseSpecial(name string, mode fs.FileMode) error {
	if mode.IsRegular() || mode.IsDir() {
		return nil
	}
	return errs.InvalidArgument.Errorf("%s is a pipe, socket or device, not a file; use a command", name)
}

func describe(info fs.FileInfo) wire.FileInfo {
	return wire.FileInfo{Name: info.Name(), Size: info.Size(), Mode: info.Mode(), ModTime: info.ModTime()}
}

// describePath does not follow a link.
func describePath(path string) (wire.FileInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return wire.FileInfo{}, err
	}
	described := describe(info)
	if info.Mode()&fs.ModeSymlink != 0 {
		described.Target, _ = os.Readlink(path)
	}
	return described, nil
}

const listBatch = 1000

// A cancellable file stops being read when its context ends, and lets other calls go first between reads.
type cancellable struct {
	io.ReadSeeker
	ctx context.Context
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	threads.Disk.Yield()
	return c.ReadSeeker.Read(p)
}

func (f *server) read(ctx context.Context, request wire.ReadRequest) (wire.ReadResult, error) {
	file, info, err := f.open(request.Path)
	if err != nil {
		return wire.ReadResult{}, err
	}
	defer file.Close()
	if !info.IsDir() {
		return content.Read(cancellable{file, ctx}, describe(info), request)
	}
	names, err := sortedNames(file)
	if err != nil {
		return wire.ReadResult{}, err
	}
	// Only the entries that could be on the page are worth a system call.
	entries := make([]wire.FileInfo, len(names))
	for i, name := range names {
		entries[i].Name = name
	}
	page, err := content.List(entries, describe(info), request)
	if err != nil || len(page.Entries) == 0 {
		return page, err
	}
	first := int(max(request.Offset, 1) - 1)
	for i := first; i < first+len(page.Entries); i++ {
		if entry, err := describePath(filepath.Join(file.Name(), names[i])); err == nil {
			entries[i] = entry
		}
	}
	return content.List(entries, describe(info), request)
}

func sortedNames(folder *os.File) ([]string, error) {
	names, err := folder.Readdirnames(wire.MaxDirEntries + 1)
	if len(names) > wire.MaxDirEntries {
		return nil, errs.LimitExceeded.Errorf("%s has more than %d entries; list it with a command", folder.Name(), wire.MaxDirEntries)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	slices.Sort(names)
	return names, nil
}

func (f *server) list(ctx context.Context, path wire.Path, stream host) error {
	folder, _, err := f.open(path)
	if err != nil {
		return err
	}
	defer folder.Close()
	names, err := sortedNames(folder)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(names, listBatch) {
		var entries []wire.FileInfo
		for _, name := range batch {
			if entry, err := describePath(filepath.Join(folder.Name(), name)); err == nil {
				entries = append(entries, entry)
			} else if !errors.Is(err, syscall.ENOENT) {
				return err
			}
		}
		if err := stream.Send(entries); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (f *server) send(_ context.Context, request wire.OpenRequest, stream host) error {
	file, info, err := f.open(request.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	if info.IsDir() {
		return syscall.EISDIR
	}
	described := describe(info)
	described.Name = filepath.Base(request.Path.Name)
	if err := stream.Send(described); err != nil {
		return err
	}
	_, err = io.Copy(stream, file)
	return err
}

// stat returns the handler of [wire.Stat], or without follow that of [wire.Lstat].
func (f *server) stat(follow bool) func(context.Context, wire.Path) (wire.FileInfo, error) {
	return func(_ context.Context, path wire.Path) (wire.FileInfo, error) {
		resolved, err := f.resolve(path, follow)
		if err != nil {
			return wire.FileInfo{}, err
		}
		info, err := describePath(resolved)
		info.Name = filepath.Base(path.Name)
		return info, err
	}
}

// Open opens a file of the workspace at root for reading, as the read tool would.
func Open(root, name string) (io.ReadCloser, error) {
	file, _, err := (&server{root: root}).open(wire.Path{Name: "./" + name})
	return file, err
}
