package workspace

import (
	"context"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// listDirtyWorktrees prints the worktrees outside the workspace in which git finds changes, or fails.
const listDirtyWorktrees = `top=$(pwd -P)
git worktree list --porcelain | sed -n 's/^worktree //p' | while IFS= read -r dir; do
	case "$dir/" in "$top"/*) continue ;; esac
	[ -e "$dir/.git" ] && [ -w "$dir" ] || continue
	changes=$(git --no-optional-locks -C "$dir" status --porcelain --untracked-files=normal) && [ -z "$changes" ] || printf '%s\n' "$dir"
done`

// dirtyWorktrees lists git's worktrees that have uncommitted work in the sandbox's home or /tmp, which no
// checkpoint holds. It runs a command only if the repository has a linked worktree.
func (t *txn) dirtyWorktrees(ctx context.Context) ([]string, error) {
	linked, err := tree.Lookup(ctx, t.batch, t.present, ".git/worktrees")
	if err != nil || linked.Kind != tree.Dir {
		return nil, err
	}
	out, err := t.guestGit().Run(ctx, listDirtyWorktrees)
	return strings.FieldsFunc(out, func(r rune) bool { return r == '\n' }), err
}
