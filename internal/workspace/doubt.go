package workspace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"sync"
	"unicode"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/treeedit"
)

// The history does not always show whether the sandbox edited the user's uncommitted work, or dropped it and wrote
// something else there. Git has no copy of that work, so in doubt an apply is a conflict.

// maxCompared is how much of a file mostlyGone looks at.
const maxCompared = 4 << 20

// An editedFile had uncommitted work of the user's, and the sandbox changed it with no sign of a drop.
type editedFile struct {
	droppedFile
	now string // its present path
}

// in returns the file's version in a checkpoint.
func (f editedFile) in(files *treeedit.Writer, c checkpoint.Checkpoint) tree.Entry {
	return cmp.Or(files.File(c.Root, f.now), files.File(c.Root, f.path))
}

// refuseDoubtfulEdits gives a conflict if a plan overwrites uncommitted work that the sandbox may have dropped.
func (o *outgoing) refuseDoubtfulEdits(ctx context.Context, plan *Plan, audience Audience) error {
	if len(o.edited) == 0 {
		return nil
	}
	states, err := o.states()
	files := o.trees(ctx)
	var doubtful []string
	for _, file := range o.edited {
		overwritten := !files.File(plan.from, file.path).Same(files.File(plan.to, file.path))
		if overwritten && (o.replacedByCommand(files, file, states) || o.lostBeforeHistory(files, file, states)) {
			doubtful = append(doubtful, file.path)
		}
	}
	if err = errors.Join(err, files.Err); err != nil || len(doubtful) == 0 {
		return err
	}
	slices.Sort(doubtful)
	return conflict(doubtful, "the sandbox's versions lack uncommitted work of the user's, and its history does not show whether that was meant, or was lost "+
		"as by git clean, so nothing was written; put the project's text back in the sandbox, or to overwrite one, "+audience.applyByName())
}

// replacedByCommand reports whether most of an untracked file went in one step in which git may have dropped it. A
// command that overwrites a file leaves the same file as one that runs git clean and then makes another of that name.
func (o *outgoing) replacedByCommand(files *treeedit.Writer, file editedFile, states []checkpoint.Checkpoint) bool {
	if file.committed.Exists() || !mostlyGone(files, file.users, file.in(files, states[0])) || !o.git.Untracked(file.path) {
		return false
	}
	if mostlyGone(files, file.users, files.File(o.head.Base, file.path)) {
		return false // An earlier apply replaced the user's text, so what goes now is the sandbox's own.
	}
	for i := 0; i+1 < len(states); i++ {
		after, before := states[i], states[i+1]
		is, was := file.in(files, after), file.in(files, before)
		if after.Reason == checkpoint.Pull {
			if _, clean := files.Merge(files.File(before.Base, file.path), files.File(after.Base, file.path), was, merge.KeepTarget); !clean {
				return false // The pull showed the conflict, and its caller chose.
			}
		}
		// A restore only brings back a version that an earlier step made.
		if is.Same(was) || after.Reason == checkpoint.Restore || mostlyGone(files, file.users, was) || !mostlyGone(files, file.users, is) {
			continue
		}
		return mostlyGone(files, was, is) && o.mayHaveCleaned(files, file, before, after)
	}
	return true
}

// cleaningCommand finds the git commands that remove untracked files.
var cleaningCommand = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\bgit\s([^;&|\n]*\s)?(clean|stash)\b`) })

// mayHaveCleaned reports whether a step that rewrote a file may have removed it first: its command says so, other
// untracked files of the user's went in it, or the history does not say what ran.
func (o *outgoing) mayHaveCleaned(files *treeedit.Writer, file editedFile, before, after checkpoint.Checkpoint) bool {
	among := func(paths []string) bool {
		return slices.Contains(paths, file.path) || slices.Contains(paths, file.now)
	}
	if among(after.Edited) {
		return false
	}
	call := slices.IndexFunc(after.Conversation, func(m checkpoint.Message) bool { return m.Role == RoleCall })
	known := call >= 0 && after.Reason == checkpoint.Automatic || among(after.Background)
	if !known || after.ParentPruned || call >= 0 && cleaningCommand().MatchString(after.Conversation[call].Content) {
		return true
	}
	return slices.ContainsFunc(o.dropped, func(other droppedFile) bool {
		return !other.committed.Exists() && files.File(before.Root, other.path).Exists() && !files.File(after.Root, other.path).Exists()
	})
}

// lostBeforeHistory reports whether the user's lines went before the oldest checkpoint that there is, as in a fork of a
// sandbox that has been destroyed.
func (o *outgoing) lostBeforeHistory(files *treeedit.Writer, file editedFile, states []checkpoint.Checkpoint) bool {
	history := states[:len(states)-1]
	oldest := history[len(history)-1]
	if oldest.Reason != checkpoint.ForkRoot {
		return false
	}
	// Take the user's work as it was then, since they may have added to it.
	then := file.droppedFile
	then.users = files.Shared(file.committed, file.users, files.File(oldest.Base, file.path))
	return !o.hasUsersWork(files, then, file.in(files, oldest)) && !o.hasUsersWork(files, then, file.in(files, history[0])) &&
		(file.committed.Exists() || mostlyGone(files, then.users, file.in(files, oldest)))
}

// mostlyGone reports whether a later version of a file has less than half of the words of an earlier one. Words survive
// a formatter, and lines do not.
func mostlyGone(files *treeedit.Writer, earlier, later tree.Entry) bool {
	if earlier.Same(later) {
		return false
	}
	between := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	left, all, kept := map[string]int{}, 0, 0
	for word := range bytes.FieldsFuncSeq(files.Content(earlier, maxCompared), between) {
		left[string(word)]++
		all += len(word)
	}
	for word := range bytes.FieldsFuncSeq(files.Content(later, maxCompared), between) {
		if left[string(word)] > 0 {
			left[string(word)]--
			kept += len(word)
		}
	}
	return 2*kept < all
}
