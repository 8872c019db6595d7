package service

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/wire"
)

// noteWriteBeside explains a command that was refused a write beside the workspace. It goes by the
// command's words, since the sandbox does not see which system calls failed. It also warns of a worktree
// in /tmp or the home, where writes cannot be refused.
func (c *allowedCall) noteWriteBeside(state wire.Result) {
	if c.conn.Unisolated {
		return
	}
	line := c.action.Subject
	_, worktree, _ := strings.Cut(line, " worktree add ")
	worktree, _, _ = strings.Cut(strings.NewReplacer("&", ";", "|", ";", "\n", ";", ">", ";").Replace(worktree), ";")
	if !state.Running && state.ExitCode == 0 && slices.ContainsFunc(words(worktree), c.layout.isElsewhere) {
		c.note("That worktree is outside the workspace, so its files are in no diff or checkpoint. Commit what you do there, or fork the sandbox instead.")
	}
	for _, output := range []string{state.Stderr, state.Stdout} {
		for complaint := range strings.Lines(output) {
			if isRefusal(complaint) && (c.layout.leadsBeside(complaint) || c.layout.leadsBeside(line)) {
				c.note(besideHint(c.layout.root))
				return
			}
		}
	}
}

func besideHint(root string) string {
	return fmt.Sprintf("Nothing can be written beside the workspace %s, since it would be in no diff and be lost with the sandbox. "+
		"Work in a folder of the workspace, or fork the sandbox for a second line of work. Scratch files can go in /tmp.", root)
}

func isRefusal(complaint string) bool {
	return strings.Contains(complaint, "ermission denied") || strings.Contains(complaint, "ead-only file system")
}

// leadsBeside reports whether a text names a path beside the workspace.
func (l layout) leadsBeside(text string) bool {
	return slices.ContainsFunc(words(text), l.isBeside)
}

func words(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\n'\"`‘’=:;&|<>()", r) })
}

// isElsewhere reports whether a word of a command is a path that starts outside the workspace.
func (l layout) isElsewhere(word string) bool {
	_, err := l.inWorkspace(word)
	return path.IsAbs(word) && err != nil || wire.InHome(word)
}

// isBeside reports whether a path climbs out of the workspace, or lies in another part of its parent.
func (l layout) isBeside(name string) bool {
	if _, err := l.inWorkspace(name); err == nil {
		return false
	}
	parent := path.Dir(l.root)
	_, below := under(parent, name)
	return !path.IsAbs(name) || below && parent != "/" || path.Dir(name) == parent
}
