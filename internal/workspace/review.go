package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A ReviewRequest says what to review. The zero value is what an apply of the newest checkpoint would write.
type ReviewRequest struct {
	Checkpoint string   // what this one changed, or for an apply what it wrote
	Against    *History // how the newest checkpoint differs from that of another sandbox
	Audience   Audience
}

// A Review is a set of changes for a person to read. Its content can be read until the function that got it returns.
type Review struct {
	Plan
	Files      []FileChange  // those of the working tree in the order of their paths, and then those of each branch
	Checkpoint string        // the newer state
	Moves      gitrepo.Moves // what a past apply did to branches

	// The rest is for the unapplied changes.
	CanApply     bool   // there is a project to take them
	Branch       string // see [gitrepo.Sides.Branch]
	ProjectMoved bool
	// Refusal says why an apply would be refused. Files then has each change merged with the project by itself.
	Refusal string

	sources []tree.Objects // where the content of each file is
}

// A FileChange is the change to one file or link. A rename is one change.
type FileChange struct {
	Key           string // a hash of all the rest; it names exactly this change
	Path          string
	From          string // its old path, if it was renamed
	Branch        string // whose commits make the change, if it is not the working tree's
	Mark          string // see [Plan.Marks]
	Before, After tree.Entry

	// Conflict is set if the file keeps an apply from being made. Where there is a side to choose, Before is the file
	// if the project wins, and After if the sandbox does.
	Conflict ConflictKind
}

// noPlan is the digest of a review that shows nothing to write.
const noPlan = "none"

// Review calls use with a review. It reads only the store and the project, so it needs no session and holds up no call.
func (w *Workspace) Review(ctx context.Context, request ReviewRequest, use func(*Review) error) error {
	batch, err := w.Store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close() // Nothing refers to the objects that were not committed.
	t := &txn{Workspace: w, rules: w.settings.Load().Rules, batch: batch}
	var review *Review
	switch {
	case request.Checkpoint != "":
		review, err = t.reviewStep(ctx, request.Checkpoint)
	case request.Against != nil:
		review, err = t.reviewAgainst(ctx, *request.Against)
	default:
		return t.reviewUnapplied(ctx, request.Audience, use)
	}
	if err == nil {
		err = review.findRenames(ctx)
	}
	if err != nil {
		return err
	}
	review.list()
	return use(review)
}

// ReviewInputs returns a text that changes whenever a review may have. It costs far less than the review.
func (w *Workspace) ReviewInputs(ctx context.Context, request ReviewRequest) (string, error) {
	if request.Checkpoint != "" {
		return request.Checkpoint, nil
	}
	head, err := w.head(ctx)
	switch {
	case err != nil:
		return "", err
	case request.Against != nil:
		other, err := request.Against.head(ctx)
		if err != nil {
			return "", err
		}
		return head.ID + " " + other.ID, nil
	case w.project == nil:
		return head.ID, nil
	}
	project, errScan := w.project.Scan(ctx, w.settings.Load().Rules)
	writes, errWrites := w.project.lastNumber(ctx)
	if err := errors.Join(errScan, errWrites); err != nil {
		return "", err
	}
	return fmt.Sprint(head.ID, " ", project.Root, " ", writes), nil
}

// reviewStep returns what one checkpoint changed. The first of a history has no parent, and is compared with its base.
func (t *txn) reviewStep(ctx context.Context, name string) (*Review, error) {
	found, err := t.Find(ctx, name)
	if err != nil {
		return nil, err
	}
	before := state{root: found.Base, base: found.Base}
	if found.Parent != "" {
		if before, err = t.resolve(ctx, found.Parent); err != nil {
			return nil, err
		}
	}
	review := &Review{Checkpoint: found.ID}
	if found.Reason != checkpoint.Apply {
		review.Difference, err = t.difference(ctx, before.root, found.Root, before.root, nil)
		return review, err
	}
	// If the project's log lacks the apply, the change of the base comes closest to what it wrote.
	from, to := before.base, found.Base
	if t.project != nil {
		all, err := t.project.readLog(ctx)
		if err != nil {
			return nil, err
		}
		if i := slices.IndexFunc(all, func(e journalEntry) bool { return e.Checkpoint == found.ID }); i >= 0 {
			from, to, review.Moves = all[i].From, all[i].To, all[i].Moves
		}
	}
	review.Difference, _, err = writes(ctx, t.batch, from, to)
	return review, err
}

func (t *txn) reviewAgainst(ctx context.Context, other History) (*Review, error) {
	ours, errOurs := t.History.head(ctx)
	theirs, errTheirs := other.head(ctx)
	if err := errors.Join(errOurs, errTheirs); err != nil {
		return nil, err
	}
	difference, err := t.difference(ctx, theirs.Root, ours.Root, theirs.Root, nil)
	return &Review{Plan: Plan{Difference: difference}, Checkpoint: ours.ID}, err
}

func (t *txn) reviewUnapplied(ctx context.Context, audience Audience, use func(*Review) error) error {
	head, err := t.History.head(ctx)
	if err != nil {
		return err
	}
	t.head, t.present = *head, head.Root
	var project *projectScan
	if t.project != nil {
		scanned, err := t.scanProject(ctx, projectScanOptions{lazy: true})
		if err != nil {
			return err
		}
		project = &scanned
	}
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return err
	}
	defer o.close()
	review, err := o.review(ctx, audience)
	if err == nil && project != nil {
		review.ProjectMoved, err = t.projectMoved(ctx, *project)
	}
	if err != nil {
		return err
	}
	return use(review)
}

// review returns what an apply of all the work would write, or what keeps it from doing so.
func (o *outgoing) review(ctx context.Context, audience Audience) (review *Review, err error) {
	review = &Review{Checkpoint: o.head.ID, CanApply: o.project != nil, Branch: o.git.Branch()}
	var refusal error
	if review.CanApply {
		var plan *Plan
		if plan, refusal = o.plan(ctx, ApplyRequest{Audience: audience}); refusal == nil {
			review.Plan, review.Digest = *plan, cmp.Or(plan.Digest, noPlan)
			review.list()
			return review, nil
		}
		if errs.ClassOf(refusal) != errs.Conflict {
			return nil, refusal
		}
	}
	if review.Difference, err = o.difference(ctx); err == nil {
		err = review.findRenames(ctx)
	}
	if err != nil {
		return nil, err
	}
	if refusal == nil {
		review.list()
		return review, nil
	}
	review.Refusal, review.Digest = refusal.Error(), noPlan
	return review, o.listRefused(ctx, review, refusal)
}

// fileChanges returns a difference with one change for each rename.
func (d *Difference) fileChanges() (files []FileChange) {
	for i, change := range d.Changed {
		if shown := d.shown(i); d.RenamedTo(i) == "" {
			files = append(files, FileChange{Path: change.Path, From: change.From, Before: treeedit.Leaf(shown.Old), After: treeedit.Leaf(shown.New)})
		}
	}
	return files
}

// list lists the changes to the working tree, and then each change of a branch that those do not show already.
func (r *Review) list() {
	for _, file := range r.fileChanges() {
		r.addFile(file, r.objects)
	}
	for _, branch := range r.Branches {
		for _, file := range branch.fileChanges() {
			if !branch.inFiles[file.Path] || !branch.inFiles[cmp.Or(file.From, file.Path)] {
				file.Branch = branch.Name
				r.addFile(file, branch.objects)
			}
		}
	}
}

func (r *Review) addFile(f FileChange, objects tree.Objects) {
	shown := fmt.Appendf(nil, "%q %q %q %s", f.Branch, f.Path, f.From, f.Conflict)
	for _, e := range []tree.Entry{f.Before, f.After} {
		shown = fmt.Appendf(shown, " %d %o %s %q", e.Kind, e.Mode, e.Hash, e.Target)
	}
	const keyLength = 32 // hex digits
	f.Key, f.Mark = tree.Sum(shown).String()[:keyLength], r.Marks[f.Path]
	r.Files, r.sources = append(r.Files, f), append(r.sources, objects)
}

// listRefused lists the work of an apply that would be refused. Each file is merged with the project's by itself, so
// those without a conflict look as they do in a plan, and can be chosen for one.
func (o *outgoing) listRefused(ctx context.Context, review *Review, refusal error) (err error) {
	// With no list of conflicts, something in git is in the way, and only a pull of everything gets past it.
	kind, unlisted := ConflictInCommits, map[string]bool{}
	if conflict, ok := errors.AsType[*ConflictError](refusal); ok {
		kind = conflict.kind
		for _, path := range conflict.Paths {
			unlisted[path] = true
		}
	}
	files := o.trees(ctx)
	otherName := o.projectRenames(files)
	var listed []FileChange
	for _, f := range review.fileChanges() {
		base, ours, old := f.Before, f.After, cmp.Or(f.From, f.Path)
		inProject := cmp.Or(otherName(old), old)
		theirs := files.File(o.projectScan.root, inProject)
		named := false
		for _, path := range []string{f.Path, old, inProject} {
			named = named || unlisted[path]
			delete(unlisted, path)
		}
		merged, clean := files.Merge(base, ours, theirs, merge.KeepTarget)
		f.Before, f.After = theirs, merged
		switch {
		case named && kind == ConflictHeld:
			f.Conflict = kind
		case named, !clean:
			f.Conflict, f.Before, f.After = kind, merged, files.Merged(base, ours, theirs, merge.KeepSource)
			if f.Before.Same(f.After) {
				f.Before, f.After = theirs, ours // The conflict is over its name, or in a commit.
			}
		case f.From != "":
		case merged.Same(theirs):
			continue
		default:
			f.Path = inProject
		}
		listed = append(listed, f)
	}
	for path := range unlisted {
		listed = append(listed, FileChange{Path: path, Conflict: kind, Before: files.File(o.projectScan.root, path), After: files.File(o.present, path)})
	}
	slices.SortFunc(listed, func(a, b FileChange) int {
		return slices.Compare(strings.Split(a.Path, "/"), strings.Split(b.Path, "/"))
	})
	review.Marks = map[string]string{}
	for _, f := range listed {
		o.mark(&review.Plan, f.Path)
		review.addFile(f, o.batch)
	}
	review.Steering, err = o.steering(ctx, o.root, review.deltas)
	return errors.Join(err, files.Err)
}

// projectRenames returns a function that gives the other name of a file that the project renamed, or "".
func (o *outgoing) projectRenames(files *treeedit.Writer) func(path string) string {
	names := sync.OnceValue(func() map[string]string {
		renames, err := merge.Renames(files.Ctx, o.batch, o.start, o.projectScan.root, o.selected.movable)
		files.Fail(err)
		names := map[string]string{}
		for _, r := range renames {
			names[r.From], names[r.To] = r.To, r.From
		}
		return names
	})
	return func(path string) string {
		if files.File(o.start, path).Exists() == files.File(o.projectScan.root, path).Exists() {
			return ""
		}
		return names()[path]
	}
}

// Stat counts the lines that Files[i] adds and deletes.
func (r *Review) Stat(ctx context.Context, i int) (merge.Stat, error) {
	return merge.Count(ctx, r.sources[i], tree.Delta{Old: r.Files[i].Before, New: r.Files[i].After})
}
