package guest

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/guest/wire"
)

// lateRefreshFile holds a postponed refresh of git's indexes, in case another guest runs the next command.
const lateRefreshFile = "late-refresh"

func (f *folderServer) refreshGit(ctx context.Context, request wire.RefreshGitRequest) (wire.None, error) {
	late, err := f.index.RefreshGit(ctx, request.KeepNew)
	if late != nil {
		f.late.Store(late)
		// Without these files the index only stays stale until git mends it.
		data, _ := json.Marshal(late)
		_ = os.WriteFile(filepath.Join(f.state, lateRefreshFile), data, 0o600)
		_ = f.index.Save(ctx, filepath.Join(f.state, folder.IndexFile))
	}
	return wire.None{}, err
}

func (f *folderServer) loadLateRefresh() {
	var late folder.LateRefresh
	if data, err := os.ReadFile(filepath.Join(f.state, lateRefreshFile)); err == nil && json.Unmarshal(data, &late) == nil {
		f.late.Store(&late)
	}
}

// aroundCommand makes a postponed refresh. It does so before a command that mentions git, or that may run it later
// because it has a terminal or is in the background. Any other command runs first, and so sees the files exactly as
// they were restored.
func (f *folderServer) aroundCommand(ctx context.Context, request wire.ExecRequest) (after func()) {
	f.loaded.Do(f.load)
	// A command without MinFreeDisk is one of the host's own, not the agent's.
	if f.late.Load() == nil || request.MinFreeDisk == nil {
		return func() {}
	}
	refresh := func() {
		f.refreshing.Lock()
		defer f.refreshing.Unlock()
		if late := f.late.Load(); late != nil {
			_ = f.index.RefreshGitLate(context.WithoutCancel(ctx), late)
			if f.late.CompareAndSwap(late, nil) {
				_ = os.Remove(filepath.Join(f.state, lateRefreshFile))
			}
		}
	}
	if request.TTY || request.Background || namesGit(request.Command+" "+strings.Join(request.Argv, " ")) {
		refresh()
		return func() {}
	}
	return refresh
}

// namesGit reports whether a command line has the word git. The name .git does not count.
func namesGit(line string) bool {
	return slices.Contains(strings.FieldsFunc(line, func(r rune) bool { return r != '.' && !unicode.IsLetter(r) }), "git")
}
