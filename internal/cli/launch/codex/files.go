package codex

import (
	"context"
	"encoding/base64"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

// A fileRequest has the parameters of any method about one file.
type fileRequest struct {
	Path           fileURL      `json:"path"`
	FollowSymlinks *bool        `json:"followSymlinks"` // nil is true
	Data           []byte       `json:"dataBase64"`
	Sandbox        *permissions `json:"sandbox"`
}

// permissions are those of Codex's own sandbox. Codex sends them only if the user has chosen a mode during the launch.
type permissions struct {
	Permissions struct {
		FileSystem struct {
			Type    string  `json:"type"`
			Entries []grant `json:"entries"`
		} `json:"file_system"`
	} `json:"permissions"`
}

type grant struct {
	Access string `json:"access"`
}

// check refuses a step that could write while Codex is read-only, since our sandbox has no such mode.
func (p *permissions) check() error {
	if p == nil || p.Permissions.FileSystem.Type != "restricted" || slices.Contains(p.Permissions.FileSystem.Entries, grant{"write"}) {
		return nil
	}
	return errs.Denied.Errorf("the sandbox cannot enforce Codex's read-only mode, so nothing was done. Ask the user to choose another mode with /permissions")
}

type metadata struct {
	IsDirectory bool  `json:"isDirectory"`
	IsFile      bool  `json:"isFile"`
	IsSymlink   bool  `json:"isSymlink"`
	Size        int64 `json:"size"`
	CreatedAt   int64 `json:"createdAtMs"` // zero is unknown
	ModifiedAt  int64 `json:"modifiedAtMs"`
}

func (e *executor) stat(ctx context.Context, file fileURL, follow bool) (wire.FileInfo, error) {
	result, err := e.Service.Stat(ctx, e.Caller, e.inSandbox(file), follow)
	e.keep(result.Notes)
	return result.Info, err
}

func (e *executor) getMetadata(ctx context.Context, r fileRequest) (metadata, error) {
	e.recorder.noteStat(r.Path)
	info, err := e.stat(ctx, r.Path, false)
	isLink := info.Mode.Type() == fs.ModeSymlink
	if isLink && (r.FollowSymlinks == nil || *r.FollowSymlinks) {
		info, err = e.stat(ctx, r.Path, true)
	}
	return metadata{
		IsDirectory: info.Mode.IsDir(), IsFile: info.Mode.IsRegular(), IsSymlink: isLink, Size: info.Size, ModifiedAt: info.ModTime.UnixMilli(),
	}, err
}

type pathResult struct {
	Path fileURL `json:"path"`
}

// canonicalize returns a path that exists as it is. Resolving links would give the provider's own paths, which Codex
// could not relate to the project.
func (e *executor) canonicalize(ctx context.Context, r fileRequest) (pathResult, error) {
	_, err := e.stat(ctx, r.Path, true)
	return pathResult{r.Path}, err
}

type fileContent struct {
	Data string `json:"dataBase64"`
}

func (e *executor) readFile(ctx context.Context, r fileRequest) (fileContent, error) {
	e.recorder.noteRead(ctx, r.Path)
	result, err := e.Service.ReadFile(ctx, e.Caller, e.inSandbox(r.Path))
	e.keep(result.Notes)
	return fileContent{base64.StdEncoding.EncodeToString(result.Content)}, err
}

// writeFile also makes the file's folders, so Codex never needs to ask for those.
func (e *executor) writeFile(ctx context.Context, r fileRequest) (empty, error) {
	return e.change(ctx, r, func(caller service.Caller, name string) (service.Notes, error) {
		result, err := e.Service.Write(ctx, caller, service.WriteRequest{
			Path: name, Content: base64.StdEncoding.EncodeToString(r.Data), Encoding: service.EncodingBase64,
		})
		return result.Notes, err
	})
}

func (e *executor) remove(ctx context.Context, r fileRequest) (empty, error) {
	return e.change(ctx, r, func(caller service.Caller, name string) (service.Notes, error) {
		return e.Service.RemoveFile(ctx, caller, name)
	})
}

// change changes one file of a patch.
func (e *executor) change(ctx context.Context, r fileRequest, do func(service.Caller, string) (service.Notes, error)) (empty, error) {
	caller, name := e.Caller, e.inSandbox(r.Path)
	caller.RecordsLater = true
	err := e.WithApproval(ctx, func() error {
		if err := r.Sandbox.check(); err != nil {
			return err
		}
		return e.recorder.include(ctx, toolPatch, name, func() error {
			notes, err := do(caller, name)
			for i, notice := range notes.Notices {
				notes.Notices[i] = fmt.Sprintf("While apply_patch changed %s: %s", name, notice)
			}
			e.keep(notes)
			return err
		})
	})
	// Codex reports only that the file was not written, so the model and the user must learn the cause from us.
	if err != nil {
		e.keep(service.Notes{Notices: []string{fmt.Sprintf("apply_patch did not change %s: %v", name, err)}})
	}
	return empty{}, err
}

type walkRequest struct {
	Path    fileURL `json:"path"`
	Options struct {
		MaxDepth       int  `json:"maxDepth"`
		MaxDirectories int  `json:"maxDirectories"`
		MaxEntries     int  `json:"maxEntries"`
		FollowLinks    bool `json:"followDirectorySymlinks"`
		PruneHidden    bool `json:"pruneHiddenDirectories"`
	} `json:"options"`
}

type walkResult struct {
	Entries   []walkEntry `json:"entries"`
	Errors    [0]empty    `json:"errors"`
	Truncated bool        `json:"truncated"`
}

type walkEntry struct {
	Path fileURL `json:"path"`
	Kind string  `json:"kind"`
}

// walk lists a tree, breadth first. Codex finds the project's skills with it.
func (e *executor) walk(ctx context.Context, r walkRequest) (walkResult, error) {
	type folder struct {
		path  fileURL
		depth int
	}
	result, folders := walkResult{Entries: []walkEntry{}}, []folder{{path: r.Path}}
	for i := 0; i < len(folders); i++ {
		if i >= r.Options.MaxDirectories || len(result.Entries) >= r.Options.MaxEntries {
			result.Truncated = true
			break
		}
		entries, err := e.list(ctx, folders[i].path, r.Options.FollowLinks)
		if err != nil && i == 0 {
			return result, err
		}
		result.Entries = append(result.Entries, entries...)
		for _, entry := range entries {
			pruned := r.Options.PruneHidden && strings.HasPrefix(path.Base(string(entry.Path)), ".")
			if entry.Kind == "directory" && !pruned && folders[i].depth < r.Options.MaxDepth {
				folders = append(folders, folder{entry.Path, folders[i].depth + 1})
			}
		}
	}
	return result, nil
}

// list returns the files and folders in a folder. With followLinks, a link to a folder counts as one.
func (e *executor) list(ctx context.Context, folder fileURL, followLinks bool) (entries []walkEntry, _ error) {
	listed, err := e.Service.ListFolder(ctx, e.Caller, e.inSandbox(folder))
	e.keep(listed.Notes)
	for _, info := range listed.Entries {
		child := fileURL(path.Join(string(folder), info.Name))
		if info.Mode.Type() == fs.ModeSymlink && followLinks {
			if target, err := e.stat(ctx, child, true); err == nil && target.Mode.IsDir() {
				info = target
			}
		}
		switch {
		case info.Mode.IsDir():
			entries = append(entries, walkEntry{child, "directory"})
		case info.Mode.IsRegular():
			entries = append(entries, walkEntry{child, "file"})
		}
	}
	return entries, err
}
