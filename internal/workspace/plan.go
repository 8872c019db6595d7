package workspace

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	// ignoredShown is how many ignored paths a note names. Most are the output of builds.
	ignoredShown = 8
	// maxMarked is the size of the largest file in which a pull writes conflict markers.
	maxMarked = 64 << 20
)

// A Plan is what an apply writes. The approval prompt, the dry run and the review page all show the same plan that is
// then carried out. The content of its differences can be read only while its [PendingApply] or [Review] lasts.
type Plan struct {
	Difference          // between the project's present files and those after the apply
	Branches   []Branch // the checked-out one last
	Steering   []string // the changed paths that run or configure programs on the host

	// Marks has "untracked" or "ignored" for each changed path that is so in the project.
	Marks map[string]string
	// Surprises are warnings that whoever approves must see first. Notes say what stays behind in the sandbox.
	Surprises, Notes []string
	Lasting          []string // those of the notes that will hold for the next apply too
	Digest           string   // a hash of all that is written, or "" if nothing is

	from, to, base tree.Hash // the project before and after, and the new base
	baseGits       []string
	landings       []gitrepo.Landing
	writes         bool // it changes a file or a branch of the project
	commitsView    bool // a custom strategy has changes of its own to commit
	thenPull       bool // the sandbox must pull to be on the project's new commit
}

// A Branch is what an apply does to one branch of the project.
type Branch struct {
	Difference // between the branch's files before and after
	Name       string
	Repository string // its folder, or "" for the outermost
	New        bool
	CheckedOut bool
	Replayed   bool             // the commits were made again, on top of the project's newer ones
	Commits    []gitrepo.Commit // that it gains, newest first
	Lost       []gitrepo.Commit
	// InFiles is set if the plan's changes to files include all of this branch's, so that one patch shows both.
	InFiles bool

	inFiles map[string]bool // the paths of which that is true
}

// Title names the branch within a sentence.
func (b Branch) Title() string {
	title := "the branch " + b.Name
	if b.New {
		title = "the new branch " + b.Name
	} else if b.Name == "HEAD" {
		title = "the detached HEAD"
	}
	if b.Repository != "" {
		title += " of " + b.Repository
	}
	return title
}

// moves returns the changes to the project's refs.
func (p *Plan) moves() (moves gitrepo.Moves) {
	for _, l := range p.landings {
		moves = append(moves, l.Move)
	}
	return moves
}

// plan plans an apply to the project's working tree. Git decides first which commits land, and on which states the
// files must then be merged. The merge gives the project's new files and the sandbox's new base.
func (o *outgoing) plan(ctx context.Context, request ApplyRequest) (*Plan, error) {
	if err := o.checkPaths(ctx, request.Paths, o.present, o.head.Base); err != nil {
		return nil, err
	}
	work, err := o.difference(ctx)
	files := o.trees(ctx)
	var changed []string
	for _, c := range work.Changed {
		if !files.File(o.root, c.Path).Same(files.File(o.projectScan.root, c.Path)) {
			changed = append(changed, c.Path)
		}
	}
	if err = errors.Join(err, files.Err); err != nil {
		return nil, err
	}
	withCommits := !request.NoCommits && (len(request.Paths) == 0 || slices.Contains(request.Paths, ""))
	git, err := o.git.Plan(changed, withCommits)
	if err != nil {
		return nil, request.Audience.explainObstacle(err, "written")
	}
	merged, notes, err := o.mergeIntoProject(ctx, git, request.Audience)
	if err != nil {
		return nil, err
	}
	plan := &Plan{from: o.projectScan.root, to: merged.Root, landings: git.Landings, thenPull: git.Pull, Notes: slices.Concat(notes, git.Notes), Lasting: notes}
	if slices.ContainsFunc(request.Paths, tree.InGit) {
		plan.Notes = append(plan.Notes, "No file in .git is ever applied. Commits come with an apply that names no paths.")
	}
	if err := o.refuseDoubtfulEdits(ctx, plan, request.Audience); err != nil {
		return nil, err
	}
	if plan.base, plan.baseGits, err = o.git.NewBase(git, merged.Base); err != nil {
		return nil, err
	}
	if left := o.git.Unapplied(git.Landings); len(left) > 0 {
		note := "These stay in the sandbox: " + listPaths(left) + "."
		if !withCommits {
			note += " To bring the commits over, " + request.Audience.applyAll() + "."
		} else {
			plan.Lasting = append(plan.Lasting, note)
		}
		plan.Notes = append(plan.Notes, note)
	}
	return plan, o.describe(ctx, plan, request.Audience)
}

// mergeIntoProject merges the sandbox's selected changes into the project's files, in the store only. The notes name
// the changes that it leaves out.
func (o *outgoing) mergeIntoProject(ctx context.Context, git *gitrepo.Plan, audience Audience) (merged merge.Result, notes []string, err error) {
	leftBehind := func(path string) bool {
		return slices.ContainsFunc(git.LeftBehind, func(dir string) bool { return tree.Within(path, dir) })
	}
	unwritable := newExclusions(folder.Rules{}, o.projectScan.hidden)
	var ignored, unreachable, kept []string
	merged, err = merge.Trees(ctx, o.batch, git.Base, o.root, git.Project, merge.Options{
		Passes:  o.selected.passes,
		Movable: func(d tree.Delta) bool { return o.selected.movable(d) && !unwritable.match(d) && !leftBehind(d.Path) },
		Include: func(d tree.Delta) bool {
			switch {
			case !o.selected.reaches(d) || leftBehind(d.Path):
			case !o.selected.includes(d):
				ignored = append(ignored, d.Path)
			case unwritable.match(d):
				unreachable = append(unreachable, d.Path)
			default:
				return true
			}
			return false
		},
	})
	if err = errors.Join(err, o.selected.ignored.Err()); err != nil {
		return merged, nil, err
	}
	for _, file := range o.dropped {
		switch {
		case !o.selected.covers(file.path) || leftBehind(file.path):
		case file.conflicts:
			merged.Conflicts = append(merged.Conflicts, file.path)
		default:
			kept = append(kept, file.path)
		}
	}
	slices.Sort(merged.Conflicts)
	if len(merged.Conflicts) > 0 {
		merged.Conflicts = slices.Compact(merged.Conflicts)
		return merged, nil, ConflictInFiles.in(merged.Conflicts,
			"the project's and the sandbox's changes do not go together, so nothing was written; "+o.conflictRemedy(merged, audience)+", and apply again")
	}
	if merged.Root, ignored, err = o.settleCollisions(o.trees(ctx), merged.Root, ignored); err != nil {
		return merged, nil, err
	}
	if len(kept) > 0 {
		notes = append(notes, fmt.Sprintf("The project keeps its uncommitted work in %s, which the sandbox dropped, as by git stash or rm. To drop one there too, %s.",
			listPaths(kept), audience.applyByName()))
	}
	if len(ignored) > 0 {
		notes = append(notes, fmt.Sprintf("Left out because git ignores them: %s. To apply one that is needed, %s.", text.Some(ignored, ignoredShown), audience.applyByName()))
	}
	if len(unreachable) > 0 {
		notes = append(notes, fmt.Sprintf("Left out because in the project they cannot be read, or have a %s: %s. Only the user can change that.", folder.CacheTag, listPaths(unreachable)))
	}
	merged.Root, err = dropPrivileges(o.trees(ctx), o.projectScan.root, merged.Root)
	return merged, notes, err
}

// conflictRemedy says how to settle the conflicts of a merge. A pull leaves one that markers cannot show as it is, so
// for such a one it must choose a side.
func (o *outgoing) conflictRemedy(merged merge.Result, audience Audience) string {
	markers := audience.pullMarkers()
	if slices.ContainsFunc(merged.Conflicts, func(path string) bool { return o.selected.ignored.Ignored(path, false) }) {
		markers = audience.instruction(`call pull with those paths and on_conflict "markers"`, "pull --on-conflict markers PATH") // A pull merges an ignored file only if it is named.
	}
	markers += ", settle them in the sandbox"
	switch len(merged.Unmarked) {
	case 0:
		return markers
	case len(merged.Conflicts):
		return "to choose a side, " + audience.pullOneSide()
	}
	return fmt.Sprintf("to choose a side for %s, %s; for the others, %s", listPaths(merged.Unmarked), audience.pullOneSide(), markers)
}

// dropPrivileges clears the setuid and setgid bits of everything that is to be written. A folder keeps those that it
// had.
func dropPrivileges(files *treeedit.Writer, from, to tree.Hash) (tree.Hash, error) {
	const privileges = 0o6000
	edit := files.EditState(to)
	files.Diff(treeedit.Folder(from), treeedit.Folder(to), func(d tree.Delta) bool {
		drop := uint32(privileges)
		if d.Old.Kind == tree.Dir && d.New.Kind == tree.Dir {
			drop &^= d.Old.Mode
		}
		if !d.Old.Same(d.New) && d.New.Mode&drop != 0 {
			d.New.Mode &^= drop
			edit.Set(d.Path, d.New)
		}
		return true
	})
	return edit.Finish()
}

// writes lists the changes between two states outside .git, and returns a hash of them, which is "" if there are none.
func writes(ctx context.Context, objects tree.Objects, from, to tree.Hash) (Difference, string, error) {
	difference, digest, empty := Difference{objects: objects}, sha256.New(), true
	err := tree.Diff(ctx, objects, from, to, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Old.Same(d.New) {
			return nil
		}
		empty = false
		for _, e := range []tree.Entry{d.Old, d.New} {
			if e.Kind == tree.Dir {
				e.Hash = tree.Empty
			}
			fmt.Fprintf(digest, "%q %d %o %s %q\n", d.Path, e.Kind, e.Mode, e.Hash, e.Target)
		}
		if change := folderChange(d); change != "" {
			difference.Folders = append(difference.Folders, d.Path+" ("+change+")")
		}
		if d.Operation() == "" {
			return nil
		}
		return difference.add(d)
	})
	if err != nil || empty {
		return difference, "", err
	}
	return difference, hex.EncodeToString(digest.Sum(nil)), difference.findRenames(ctx)
}

// folderChange says what happens to a folder, unless the files in it tell that.
func folderChange(d tree.Delta) string {
	const writableByAll = 0o002
	switch was, is := d.Old.Kind == tree.Dir, d.New.Kind == tree.Dir; {
	case was && is && d.Old.Mode != d.New.Mode:
		return fmt.Sprintf("mode %04o to %04o", d.Old.Mode, d.New.Mode)
	case !was && is && d.New.Mode&writableByAll != 0:
		return fmt.Sprintf("new, with mode %04o", d.New.Mode)
	case !was && is && d.New.Hash == tree.Empty:
		return "new and empty"
	case was && !is && d.Old.Hash == tree.Empty:
		return "empty, removed"
	}
	return ""
}

// describe fills in the parts of a plan that people see, and its digest. It refuses a plan that would write conflict
// markers.
func (o *outgoing) describe(ctx context.Context, plan *Plan, audience Audience) (err error) {
	if plan.Difference, plan.Digest, err = writes(ctx, o.batch, plan.from, plan.to); err != nil {
		return err
	}
	marked, err := o.withMarkers(ctx, &plan.Difference)
	if err != nil {
		return err
	}
	plan.Marks = map[string]string{}
	for _, d := range plan.deltas {
		o.mark(plan, d.Path)
	}
	if err := o.noteReplaced(ctx, plan); err != nil {
		return err
	}
	all := slices.Clone(plan.deltas)
	for _, l := range plan.landings {
		if err := o.refuseExcludedDeletions(l); err != nil {
			return err
		}
		branch, err := o.describeBranch(ctx, plan, l)
		if err != nil {
			return err
		}
		inBranch, err := o.withMarkers(ctx, &branch.Difference)
		if err != nil {
			return err
		}
		marked, all = append(marked, inBranch...), append(all, l.Changes...)
		plan.Branches = append(plan.Branches, branch)
		plan.Digest = tree.Sum(fmt.Appendf(nil, "%s %q %q %s", plan.Digest, l.Dir, l.Ref, l.Digest)).String()
	}
	plan.writes = plan.Digest != ""
	slices.Sort(marked)
	if len(marked) > 0 {
		return conflict(slices.Compact(marked), "they still hold the conflict markers that a pull wrote, so nothing was written; settle them in the sandbox, "+
			"in its commits too, or to write one as it is, "+audience.applyByName())
	}
	steering, err := o.steering(ctx, plan.to, all)
	plan.Steering = append(plan.Steering, steering...)
	slices.Sort(plan.Steering)
	plan.Steering = slices.Compact(plan.Steering)
	return cmp.Or(o.git.Err, err)
}

// refuseExcludedDeletions gives a conflict if commits delete files that the sandbox was never given. Git there takes
// them for deleted once its index has lost their skip-worktree bits.
func (o *outgoing) refuseExcludedDeletions(l gitrepo.Landing) error {
	paths := slices.DeleteFunc(slices.Clone(l.Deleted), func(path string) bool { return !o.selected.excluded.exclude.Match(path, false) })
	if len(paths) == 0 {
		return nil
	}
	return conflict(paths, "the commits for the branch "+l.Branch()+" delete files that the sandbox lacks only because they are under workspace.exclude or "+
		"hold a secret, so nothing was written; in the sandbox, run `git reset COMMIT -- PATH` with a commit that has them, then "+
		"`git update-index --skip-worktree PATH`, and commit or amend. If they should go, the user can delete them in the project")
}

// noteReplaced adds a warning if a plan replaces most of an untracked file of the user's, since git has no copy of
// that.
func (o *outgoing) noteReplaced(ctx context.Context, plan *Plan) error {
	var replaced []string
	for _, d := range plan.deltas {
		if plan.Marks[d.Path] != "untracked" || d.Operation() != tree.Modified || d.Old.Size == 0 || o.madeByApply(ctx, d.Path) {
			continue
		}
		alike, err := merge.RenamesAmong(ctx, o.batch, []tree.Delta{{Path: "old", Old: d.Old}, {Path: "new", New: d.New}})
		if err != nil {
			return err
		}
		if len(alike) == 0 && d.New.Size < 2*d.Old.Size {
			replaced = append(replaced, d.Path)
		}
	}
	if len(replaced) > 0 {
		plan.Surprises = append(plan.Surprises, "This replaces most of what is in untracked files of the project: "+listPaths(replaced)+".")
	}
	return nil
}

// madeByApply reports whether an apply is known to have added a file.
func (o *outgoing) madeByApply(ctx context.Context, path string) bool {
	applies, _ := o.applies() // In doubt, the file is the user's.
	files := o.trees(ctx)
	return slices.ContainsFunc(applies, func(e journalEntry) bool {
		return !files.File(e.From, path).Exists() && files.File(e.To, path).Exists()
	})
}

// mark notes in the plan whether a path is ignored or untracked in the project, and reports whether it is either.
func (o *outgoing) mark(plan *Plan, path string) bool {
	switch {
	case o.selected.ignored[1:].Ignored(path, false):
		plan.Marks[path] = "ignored"
	case o.git.Untracked(path):
		plan.Marks[path] = "untracked"
	}
	return plan.Marks[path] != ""
}

// describeBranch returns what people see of one branch's landing, and adds its warnings and notes to the plan.
func (o *outgoing) describeBranch(ctx context.Context, plan *Plan, l gitrepo.Landing) (Branch, error) {
	branch := Branch{
		Difference: Difference{objects: l.Objects}, Name: l.Branch(), Repository: l.Dir,
		New: l.Old == "" && !l.CheckedOut, CheckedOut: l.CheckedOut, Replayed: l.Replayed, Commits: l.Commits, Lost: l.Lost,
	}
	for _, d := range l.Changes {
		_ = branch.add(d) // It never fails.
		if d.New.Kind != tree.Link {
			continue
		}
		// The working tree may not have the link, so it is followed in the commit.
		target, inside, err := resolveLinks(ctx, l.Objects, l.Files, o.projectPath, strings.TrimPrefix(d.Path[len(l.Dir):], "/"))
		if err != nil {
			return branch, err
		}
		if !inside || tree.InGit(target) {
			plan.Steering = append(plan.Steering, d.Path)
		}
	}
	written := make(map[string]tree.Delta, len(plan.deltas))
	for _, d := range plan.deltas {
		written[d.Path] = d
	}
	branch.InFiles, branch.inFiles = l.CheckedOut, map[string]bool{}
	for _, d := range l.Changes {
		branch.inFiles[d.Path] = l.CheckedOut && l.Makes(d, written[d.Path])
		branch.InFiles = branch.InFiles && branch.inFiles[d.Path]
	}
	if len(l.Lost) > 0 {
		plan.Surprises = append(plan.Surprises, fmt.Sprintf("This rewrites the history of %s, which loses %s.", branch.Title(), gitrepo.NameCommits(l.Lost)))
	}
	if l.Replaces {
		plan.Notes = append(plan.Notes, "This replaces the last commit of uncommitted changes on "+branch.Title()+".")
	}
	private := slices.DeleteFunc(slices.Clone(l.Paths), func(path string) bool {
		return !o.mark(plan, path) || plan.Marks[path] == "untracked" && o.madeByApply(ctx, path)
	})
	if len(private) > 0 {
		plan.Surprises = append(plan.Surprises, fmt.Sprintf("The commits for %s hold files that are untracked or ignored in the project: %s.", branch.Title(), listPaths(private)))
	}
	if len(l.NoContent) > 0 {
		plan.Notes = append(plan.Notes, fmt.Sprintf("The sandbox lacks the LFS content of %s, so only the pointers come; `git lfs fetch` gets it from the remote.", listPaths(l.NoContent)))
	}
	return branch, branch.findRenames(ctx)
}

// The labels of the sides between a pull's conflict markers.
const (
	labelProject = "project"
	labelSandbox = "sandbox"
)

// withMarkers lists the files that gain a pull's conflict markers, apart from those that the request names.
func (o *outgoing) withMarkers(ctx context.Context, d *Difference) (marked []string, _ error) {
	files := treeedit.Reader{Ctx: ctx, Objects: d.objects}
	count := func(e tree.Entry) (n int) {
		if e.Size > maxMarked {
			return 0
		}
		for line := range bytes.Lines(files.Content(e, maxMarked+1)) {
			if line := string(bytes.TrimRight(line[:min(len(line), 32)], "\r\n")); line == "<<<<<<< "+labelSandbox || line == ">>>>>>> "+labelProject {
				n++
			}
		}
		return n
	}
	for i := range d.deltas {
		if change := d.shown(i); !slices.Contains(o.selected.paths, change.Path) {
			if now := count(change.New); now > 0 && now > count(change.Old) {
				marked = append(marked, change.Path)
			}
		}
	}
	return marked, files.Err
}
