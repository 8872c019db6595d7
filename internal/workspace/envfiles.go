package workspace

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

// NewEnvReader returns a reader of the project's .env files, for [Project.LastScan].
func (p *Project) NewEnvReader() *envfile.Reader {
	return &envfile.Reader{Root: p.path, Open: func(path string) (io.ReadCloser, error) {
		return os.OpenFile(filepath.Join(p.path, path), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	}}
}

// LastScan returns the result of the last scan of the project. It is nil before the first scan, and during any.
func (p *Project) LastScan() *folder.Snapshot {
	if !p.mu.TryLock() {
		return nil
	}
	defer p.mu.Unlock()
	if index := p.indexes[p.path]; index != nil {
		return index.Last()
	}
	return nil
}

// Scan returns what the project holds now.
func (p *Project) Scan(ctx context.Context, rules folder.Rules) (*folder.Snapshot, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.scanFolder(ctx, p.path, folder.ScanOptions{Rules: rules})
}

// storedSecrets returns the secret values in a stored file, if it is an ignored .env file. An old state may hold values
// that are no longer in any present file, and that the caller thus would not know to mask.
func storedSecrets(ctx context.Context, objects tree.Objects, ignored ignore.Sides, path string, e tree.Entry) ([]string, error) {
	if _, name := tree.Split(path); e.Kind != tree.File || !envfile.IsName(name) || !ignored.Ignored(path, false) {
		return nil, nil
	}
	files := treeedit.Reader{Ctx: ctx, Objects: objects}
	content := files.Content(e, envfile.MaxSize)
	return envfile.Secrets(content), files.Err
}

// findSecrets sets Secrets from both versions of each changed .env file.
func (d *Difference) findSecrets(ctx context.Context, ignored ignore.Sides) error {
	for _, delta := range d.deltas {
		for _, e := range []tree.Entry{delta.Old, delta.New} {
			secrets, err := storedSecrets(ctx, d.objects, ignored, delta.Path, e)
			if err != nil {
				return err
			}
			d.Secrets = append(d.Secrets, secrets...)
		}
	}
	return nil
}
