package guest

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"sandbox-mcp/internal/guest/wire"
)

// oomScore is above that of the machine's other programs, and below that of commands.
const oomScore = 500

// yieldMemory makes the sandbox the first to go when the machine runs out of memory. Commands get a higher
// score just after they start, and what they start in that moment has this one.
func yieldMemory() {
	const path = "/proc/self/oom_score_adj"
	current, _ := os.ReadFile(path)
	if score, err := strconv.Atoi(strings.TrimSpace(string(current))); err == nil && score < oomScore {
		_ = os.WriteFile(path, []byte(strconv.Itoa(oomScore)), 0) // Commands get theirs all the same.
	}
}

// closeParents takes the right to write from the folders above the workspace, so that work which would be
// in no checkpoint, such as a worktree at ../side, fails at once. It guards against mistakes only, and
// works for root too, who has no capability here.
func closeParents(root, home string) {
	const writeBits = 0o222
	if resolved, err := filepath.EvalSymlinks(home); err == nil {
		home = resolved
	}
	for dir := filepath.Dir(root); dir != home; dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err == nil && info.Mode()&writeBits != 0 && info.Mode()&fs.ModeSticky == 0 && !wire.IsToolFolder(dir, home) {
			_ = os.Chmod(dir, info.Mode()&^writeBits) // One that is read-only or another's is closed already.
		}
		if filepath.Dir(dir) == "/" {
			return
		}
	}
}
