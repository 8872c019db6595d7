package gitrepo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/filename"
)

// A Move sets one ref of the project, and the index with it if that ref is checked out. Its JSON form is
// part of the state format.
type Move struct {
	Dir        string        `json:"dir,omitempty"` // of the repository's files
	GitDir     string        `json:"git_dir"`       // of its git folder, in the stored states
	Ref        string        `json:"ref"`
	Old        string        `json:"old,omitempty"` // "" if the ref is new
	New        string        `json:"new,omitempty"`
	CheckedOut bool          `json:"checked_out,omitempty"`
	Reason     string        `json:"reason"` // for the reflog
	Index      []IndexChange `json:"index,omitempty"`
	// Brought lists the commits that the ref gains, and for replayed ones also their ids in the sandbox. Dropped lists
	// those that it loses.
	Brought []string `json:"brought,omitempty"`
	Dropped []string `json:"dropped,omitempty"`
}

// Branch returns the branch's name as one types it, or HEAD.
func (m Move) Branch() string { return branchName(m.Ref) }

// Moves are those of one apply, in the order in which they are made.
type Moves []Move

// Inverse returns the moves that take these back.
func (moves Moves) Inverse() Moves {
	var inverse Moves
	for _, m := range moves {
		m.Old, m.New, m.Brought, m.Dropped, m.Index = m.New, m.Old, m.Dropped, m.Brought, slices.Clone(m.Index)
		for i, c := range m.Index {
			m.Index[i].Old, m.Index[i].New = c.New, c.Old
		}
		inverse = append(inverse, m)
	}
	return inverse
}

func (m Move) git(project string) git {
	g := inProject(filepath.Join(project, m.Dir))
	g.flags = []string{"-c", "core.fsync=all"}
	return g
}

// current returns where the ref is now, or "".
func (m Move) current(ctx context.Context, project string) (string, error) {
	now, err := m.git(project).run(ctx, "rev-parse", "--quiet", "--verify", m.Ref)
	if saidNo(err) {
		return "", nil
	}
	return now, err
}

// WithoutDeleted leaves out the moves of branches that the user has deleted since.
func (moves Moves) WithoutDeleted(ctx context.Context, project string) Moves {
	return slices.DeleteFunc(slices.Clone(moves), func(m Move) bool {
		if m.CheckedOut {
			return false
		}
		now, err := m.current(ctx, project)
		return err == nil && now == ""
	})
}

// Check returns an [Obstacle] unless the project is still as the moves expect it.
func (moves Moves) Check(ctx context.Context, project string) error {
	for _, m := range moves {
		if err := m.checkSpelling(ctx, project); err != nil {
			return err
		}
		why, err := m.whyNot(ctx, project)
		if err != nil {
			return err
		}
		if why != "" {
			return &Obstacle{Why: why}
		}
	}
	return nil
}

// checkSpelling refuses a new branch whose file would also be read as that of another branch, and so move it.
func (m Move) checkSpelling(ctx context.Context, project string) error {
	dir := filepath.Join(project, m.Dir)
	if m.Old != "" || !filename.IgnoresForm(dir) {
		return nil
	}
	refs, err := m.git(project).run(ctx, "for-each-ref", "--format=%(refname)", "refs/heads")
	for ref := range strings.SplitSeq(refs, "\n") {
		if ref != m.Ref && filename.Collide(dir, ref, m.Ref) {
			return &Obstacle{
				Why: fmt.Sprintf("the project's file system cannot tell the new branch %s from its branch %s, since they differ only in letter case or Unicode form",
					m.Branch(), branchName(ref)),
				GitRemedy: "give the new branch another name",
			}
		}
	}
	return err
}

func (m Move) whyNot(ctx context.Context, project string) (string, error) {
	g, name := m.git(project), m.Branch()
	now, err := m.current(ctx, project)
	if err != nil || now != m.Old {
		return "the project's branch " + name + " has moved from " + cmp.Or(short(m.Old), "nowhere"), err
	}
	if !m.CheckedOut {
		if used, err := inUse(ctx, g, m.Ref); err != nil || used {
			return "the project now has the branch " + name + " checked out", err
		}
		return "", nil
	}
	head, err := g.run(ctx, "symbolic-ref", "--quiet", "HEAD")
	if saidNo(err) {
		head, err = detached, nil
	}
	if err != nil || head != m.Ref {
		return "the project is no longer on the branch " + name, err
	}
	gitDir, err := g.run(ctx, "rev-parse", "--absolute-git-dir")
	for _, op := range append(slices.Clone(unfinishedOperations), unfinishedOperation{"command of git's, or one left " + gitDir + "/index.lock behind", "index.lock"}) {
		if _, absent := os.Lstat(filepath.Join(gitDir, op.file)); absent == nil {
			return "the project is in the middle of a " + op.name, err
		}
	}
	return "", err
}

// inUse reports whether any worktree has a branch checked out, or is rebasing or bisecting it and so will return to it.
func inUse(ctx context.Context, g git, ref string) (bool, error) {
	worktrees, errList := g.run(ctx, "worktree", "list", "--porcelain")
	common, errCommon := g.run(ctx, "rev-parse", "--git-common-dir")
	if err := errors.Join(errList, errCommon); err != nil || slices.Contains(strings.Split(worktrees, "\n"), "branch "+ref) {
		return err == nil, err
	}
	common = pathIn(g.dir, common)
	gitDirs := []string{common}
	linked, _ := os.ReadDir(filepath.Join(common, "worktrees")) // There may be none.
	for _, e := range linked {
		gitDirs = append(gitDirs, filepath.Join(common, "worktrees", e.Name()))
	}
	return slices.ContainsFunc(gitDirs, func(gitDir string) bool {
		return slices.ContainsFunc([]string{"rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START"}, func(file string) bool {
			return branchName(strings.TrimSpace(readHostFile(filepath.Join(gitDir, file)))) == branchName(ref)
		})
	}), nil
}

// lockProject locks the project's folder, and returns the descriptor for git to inherit. If this process dies while git
// is setting a ref, the lock lasts until git exits, so the next process does not judge a move that is still being made.
func lockProject(project string) (*os.File, error) {
	dir, err := os.Open(project)
	if err != nil {
		return nil, err
	}
	// The wait is bounded, because a daemon that a filter started inherits the lock too. On a file system without such
	// locks, that race stays possible.
	const longest, pause = 10 * time.Second, 10 * time.Millisecond
	for start := time.Now(); time.Since(start) < longest; time.Sleep(pause) {
		if !errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
			break
		}
	}
	return dir, nil
}

// Make carries the moves out. They count as made once the last ref is set.
func (moves Moves) Make(ctx context.Context, project string) error {
	if len(moves) == 0 {
		return nil
	}
	lock, err := lockProject(project)
	if err != nil {
		return err
	}
	defer lock.Close()
	for _, m := range moves {
		if err := m.make(ctx, project, lock, true); refused(err) {
			return errs.Conflict.Errorf("the branch %s could not be set, so nothing was written; try again: %w", m.Branch(), err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (m Move) make(ctx context.Context, project string, lock *os.File, setRef bool) error {
	g := m.git(project)
	g.inherits = lock
	if err := changeIndex(ctx, g, m.Index); err != nil || !setRef {
		return err
	}
	// With the old value given, git refuses if the ref has changed since it was checked.
	args := []string{"update-ref", "--no-deref", "--create-reflog", "-m", m.Reason, m.Ref, m.New, m.Old}
	if m.New == "" {
		args = []string{"update-ref", "--no-deref", "-d", m.Ref, m.Old}
	}
	_, err := g.run(ctx, args...)
	return err
}

// Refresh updates the file times in each index that the moves changed, for git's commands that trust them. It waits for
// the git of an earlier refresh whose process died.
func (moves Moves) Refresh(ctx context.Context, project string) {
	if len(moves) == 0 {
		return
	}
	lock, err := lockProject(project)
	if err != nil {
		return
	}
	defer lock.Close()
	for _, m := range moves {
		if len(m.Index) > 0 {
			g := m.git(project)
			g.inherits = lock
			_, _ = g.run(ctx, "update-index", "-q", "--ignore-submodules", "--unmerged", "--refresh") // The next git status does it too.
		}
	}
}

// FinishOrRollBack deals with moves that were interrupted, and reports whether they stand. They do if all of them were
// made, since the user may have built on them. Otherwise those that were made are taken back.
func (moves Moves) FinishOrRollBack(ctx context.Context, project string) (stand bool, _ error) {
	lock, err := lockProject(project)
	if err != nil {
		return false, err
	}
	defer lock.Close()
	stand = true
	now := make([]string, len(moves))
	for i, m := range moves {
		g := m.git(project)
		objects, err := g.run(ctx, "rev-parse", "--git-path", "objects")
		if _, absent := os.Lstat(filepath.Join(g.dir, ".git")); errors.Is(absent, fs.ErrNotExist) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		removeUnfinished(pathIn(g.dir, objects))
		if now[i], err = m.current(ctx, project); err != nil {
			return false, err
		}
		leadsToNew := func(tip string) bool {
			_, err := g.run(ctx, "merge-base", "--is-ancestor", m.New, tip)
			return err == nil
		}
		stand = stand && (now[i] == m.New || leadsToNew(now[i]) && !leadsToNew(m.Old))
	}
	for i, back := range moves.Inverse() {
		if stand || now[i] != back.Old && now[i] != back.New {
			continue
		}
		if err := back.make(ctx, project, lock, now[i] == back.Old); err != nil {
			return false, fmt.Errorf("put the branch %s back: %w", back.Branch(), err)
		}
	}
	return stand, nil
}

// MoveBaseRefs makes in a base's git folders the changes to refs between the states from and to. It changes only refs
// that the base has as they are in from. The objects and the index come along.
func MoveBaseRefs(ctx context.Context, batch merge.Batch, base, from, to tree.Hash, gitDirs []string) (tree.Hash, error) {
	w := newWriter(ctx, batch)
	for _, gitDir := range gitDirs {
		like := w.Lookup(to, gitDir)
		base = w.moveRefs(base, gitDir, w.refs(w.Lookup(from, gitDir)), w.refs(like), like)
	}
	return base, w.Err
}

// UndoInBase takes the moves back out of a base that has pulled them. Before is a state with the project's git folders
// as they were before the moves.
func (moves Moves) UndoInBase(ctx context.Context, batch merge.Batch, base, before tree.Hash) (tree.Hash, error) {
	w := newWriter(ctx, batch)
	for _, m := range moves {
		base = w.moveRefs(base, m.GitDir, refs{m.Ref: m.New}, refs{m.Ref: m.Old}, w.Lookup(before, m.GitDir))
	}
	return base, w.Err
}

func (w *writer) moveRefs(base tree.Hash, gitDir string, from, to refs, like tree.Entry) tree.Hash {
	dir := w.Lookup(base, gitDir)
	if !w.isGitDir(dir) {
		return base
	}
	old := w.refs(dir)
	now := maps.Clone(old)
	for _, name := range slices.Concat(slices.Collect(maps.Keys(from)), slices.Collect(maps.Keys(to))) {
		// HEAD changes only if it also led to the same commit.
		if old[name] == from[name] && (name != "HEAD" || old.head() == from.head()) {
			now.set(name, to[name])
		}
	}
	if maps.Equal(old, now) {
		return base
	}
	d := w.Edit(dir)
	d.Set("objects", w.withObjects(w.At(dir, "objects"), w.At(like, "objects")))
	w.writeRefs(d, old, now)
	if now.head() != old.head() {
		d.Set("index", w.At(like, "index"))
	}
	return w.withFolder(base, gitDir, d.Done())
}
