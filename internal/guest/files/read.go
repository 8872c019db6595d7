package files

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
)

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
