package workspace

import (
	"context"
	"io"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

// maxIndexCompared bounds a git index that is read to see what changed in it.
const maxIndexCompared = 64 << 20

// refreshGit has the guest bring git's indexes up to date with the files of its last scan. Call it only once an
// edit is recorded: undoing one would take a refreshed index for a command's work.
func refreshGit(ctx context.Context, session *wire.Session, request wire.RefreshGitRequest) {
	_, _ = wire.FolderRefreshGit.Call(ctx, session, request) // Git mends a stale index by itself.
}

// mayBeRefresh reports whether a change could be no more than a refresh of git's index.
func mayBeRefresh(d tree.Delta) bool {
	return d.Old.Kind == tree.File && d.New.Kind == tree.File && d.Old.Size == d.New.Size && d.New.Size <= maxIndexCompared && isGitIndex(d.Path)
}

// isRefresh reports whether such a change is one. An index that cannot be read has changed.
func (t *txn) isRefresh(ctx context.Context, d tree.Delta) bool {
	read := func(e tree.Entry) []byte {
		blob, err := t.batch.OpenBlob(ctx, e.Hash)
		if err != nil {
			return nil
		}
		defer blob.Close()
		data := make([]byte, e.Size)
		if _, err := io.ReadFull(blob, data); err != nil {
			return nil
		}
		return data
	}
	return ignore.SameButStat(read(d.Old), read(d.New))
}

// isStaging reports whether a change is one that `git status` or `git add` makes.
func isStaging(d tree.Delta) bool {
	_, inside, ok := strings.Cut("/"+d.Path, "/.git/")
	return ok && (isGitIndex(d.Path) || !d.Old.Exists() && strings.Contains("/"+inside+"/", "/objects/"))
}

func isGitIndex(path string) bool {
	dir, name := tree.Split(path)
	return (name == "index" || strings.HasPrefix(name, "sharedindex.")) && tree.InGit(dir) && !strings.Contains(dir+"/", "/refs/")
}
