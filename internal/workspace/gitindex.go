package workspace

import (
	"context"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

// maxIndexCompared bounds a git index that is read to see what changed in it.
const maxIndexCompared = 64 << 20

// refreshGit has the guest update the file times in git's indexes, so that the next git command need not read every
// file. Call it only after an edit is recorded: the undo of an unrecorded edit would take the refreshed index for a
// command's work.
func refreshGit(ctx context.Context, session *wire.Session, request wire.RefreshGitRequest) {
	_, _ = wire.FolderRefreshGit.Call(ctx, session, request) // Git mends a stale index by itself.
}

// mayBeRefresh reports whether a change could be only a refresh of the file times in git's index. It reads no content.
func mayBeRefresh(d tree.Delta) bool {
	return d.Old.Kind == tree.File && d.New.Kind == tree.File && d.Old.Size == d.New.Size && d.New.Size <= maxIndexCompared && isGitIndex(d.Path)
}

// isRefresh reads both versions of an index, and reports whether they differ in file times alone. One that cannot be
// read counts as changed.
func (t *txn) isRefresh(ctx context.Context, d tree.Delta) bool {
	files := t.trees(ctx)
	same := ignore.SameButStat(files.Content(d.Old, d.Old.Size), files.Content(d.New, d.New.Size))
	return same && files.Err == nil
}

// isStaging reports whether a change is one that `git status` or `git add` makes: to the index, or a new object.
func isStaging(d tree.Delta) bool {
	_, inside, ok := strings.Cut("/"+d.Path, "/.git/")
	return ok && (isGitIndex(d.Path) || !d.Old.Exists() && strings.Contains("/"+inside+"/", "/objects/"))
}

// isGitIndex reports whether a path is the index of a git repository, or a shared part of one.
func isGitIndex(path string) bool {
	dir, name := tree.Split(path)
	return (name == "index" || strings.HasPrefix(name, "sharedindex.")) && tree.InGit(dir) && !strings.Contains(dir+"/", "/refs/")
}
