package gitrepo

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/treeedit"
)

// Incoming is git's part of a pull, as decided before any file is merged.
type Incoming struct {
	// Base and Source take the place of the base and the project in the merge of the files.
	Base, Source tree.Hash
	Conflicts    []string // between commits

	pulled map[string]*pulledRefs // by git folder
	notes  []string
}

// pulledRefs are the refs that a pull sets in one repository because of their history.
type pulledRefs struct {
	head string // HEAD's new value
	refs refs   // the new values, where "" deletes; any other ref is merged by comparing its three values
	// stays is set if the sandbox is on another branch of the user's, and takes none of the project's files.
	stays bool
}

// Incoming decides where the sandbox's commits go in a pull. With [merge.Fail], a conflict between commits is listed in
// the result, whose other fields must then not be used. If the pull cannot be done, the error is an [Obstacle].
func (s *Sides) Incoming(onConflict merge.Resolution) (*Incoming, error) {
	in := &Incoming{Base: s.options.Base, Source: s.options.Project, pulled: map[string]*pulledRefs{}}
	var stays []string
	for _, r := range s.repositories {
		if slices.ContainsFunc(stays, func(dir string) bool { return tree.Within(r.dir, dir) }) {
			continue
		}
		obstacle := r.incoming(in, onConflict)
		if obstacle != nil && s.Err == nil {
			obstacle.Why = r.withLocation("%s", obstacle.Why)
			return nil, obstacle
		}
		if a := in.pulled[r.gitDir]; a != nil && a.stays {
			stays = append(stays, r.dir)
		}
	}
	return in, s.Err
}

// incoming decides the pull of one repository. Usually the sandbox ends up on the project's branch, with its own
// commits replayed on top. On a branch that it started itself, it stays there and is rebased.
func (r *repository) incoming(in *Incoming, onConflict merge.Resolution) *Obstacle {
	if op := r.ownOperation(r.base.dir, r.sandbox.dir); op != "" {
		return &Obstacle{Why: "the sandbox is in the middle of a " + op, GitRemedy: "finish or abort the " + op + " there"}
	}
	if maps.Equal(r.sandbox.refs, r.base.refs) || !r.canReadCommits() {
		in.Base = r.start(in.Base)
		return nil
	}
	at, ours, theirs := r.position(), r.sandbox.checkedOut(), r.project.checkedOut()
	if op := r.operation(r.project.dir); op != "" && len(at.own) > 0 {
		return &Obstacle{Why: "the project is in the middle of a " + op + ", and the sandbox has commits", GitRemedy: "wait until it is finished or aborted"}
	}
	a := &pulledRefs{head: r.sandbox.refs["HEAD"], refs: refs{}}
	in.pulled[r.gitDir] = a
	for _, ref := range r.sandbox.branches() {
		if ref != ours || at.place == onOtherCommit {
			r.pullSideBranch(a, ref)
		}
	}
	r.keepFetched(a)

	joined := replayed{tip: r.project.head()}
	switch {
	case at.place == onUsersBranch, at.rewrote && ours != theirs:
		return r.pullOwnCheckout(in, a, onConflict)
	case at.place == onOwnBranch:
		joined = r.join(at.divergence, r.project.head(), onConflict)
		a.refs[ours] = joined.tip
	case r.onNewBranch() && joined.tip != "":
		a.refs[ours] = joined.tip
	default:
		if ours != theirs && theirs != detached && r.sandbox.refs[theirs] != "" && len(r.sideBranch(theirs).own) > 0 {
			return &Obstacle{
				Why:       fmt.Sprintf("the project is on the branch %s, on which the sandbox has commits too, while it is on %s", branchName(theirs), r.sandbox.where()),
				GitRemedy: "switch to that branch in the sandbox",
			}
		}
		if at.place == onProjectBranch && (!at.back || r.undoesApplies(at.divergence) && ours == theirs) {
			joined = r.join(at.divergence, r.project.head(), onConflict)
		}
		if at.place == onProjectBranch && ours != detached {
			a.refs[ours] = r.project.refs[ours] // Its commits go along with HEAD.
		}
		a.head, a.refs[theirs] = r.project.refs["HEAD"], joined.tip
		if ours != theirs || at.back && joined.tip != at.ours {
			in.notes = append(in.notes, r.withLocation("The sandbox was on %s, and is now where the project is.", r.sandbox.where()))
		}
	}
	r.noteJoined(in, at.divergence, joined)
	in.Base = r.start(in.Base)
	return nil
}

// pullSideBranch decides the new value of a branch that the sandbox changed, and does not have checked out.
func (r *repository) pullSideBranch(a *pulledRefs, ref string) {
	was, theirs, ours := r.lastShared(ref), r.projectTip(ref), r.sandbox.at(ref)
	if ours == was || ours == theirs || len(a.refs) >= maxLandings {
		return
	}
	switch d := r.sideBranch(ref); {
	case len(d.own) == 0 && !d.back && theirs != "" && theirs != was, len(d.own) == 0 && d.merged:
		a.refs[ref] = theirs
	case theirs == "" || theirs == was:
	default:
		if joined := r.join(r.diverge(ref, was, ours, theirs), theirs, merge.Fail); len(joined.conflicts) == 0 {
			a.refs[ref] = joined.tip
		}
	}
}

// pullOwnCheckout is the pull for a sandbox that stays on a branch which the project has not checked out. It joins the
// two versions of that branch, and takes none of the files in the project's working tree.
func (r *repository) pullOwnCheckout(in *Incoming, a *pulledRefs, onConflict merge.Resolution) *Obstacle {
	ref, head := r.sandbox.checkedOut(), r.sandbox.head()
	joined := replayed{tip: head}
	if theirs := r.projectTip(ref); ref != detached && theirs != "" {
		d := r.diverge(ref, r.lastShared(ref), head, theirs)
		joined = r.join(d, theirs, onConflict)
		r.noteJoined(in, d, joined)
	}
	a.refs[ref], a.stays = joined.tip, true
	in.notes = append(in.notes, r.withLocation("The sandbox stays on %s, so it took none of the files of the project, which is on %s. "+
		"git merge brings that branch's commits.", r.sandbox.where(), r.project.where()))

	// Give the merge of the files a project that has made only this branch's changes.
	in.Base, _ = r.checkOutChanges(in.Base, r.position().from, head)
	moved, _ := r.checkOutChanges(in.Base, head, joined.tip)
	gitDir := r.Edit(r.project.dir)
	gitDir.Set("modules", r.At(r.base.dir, "modules"))
	in.Source = r.withFolder(in.Source, r.dir, r.Lookup(moved, r.dir))
	in.Source = r.withFolder(in.Source, r.gitDir, gitDir.Done())
	return nil
}

// noteJoined adds to a pull the conflicts of a join, and notes that say what happened to the commits.
func (r *repository) noteJoined(in *Incoming, d divergence, joined replayed) {
	note := func(format string, args ...any) { in.notes = append(in.notes, r.withLocation(format, args...)) }
	in.Conflicts = append(in.Conflicts, joined.conflicts...)
	switch {
	case joined.tip == d.ours:
	case d.rewrote && r.leadsTo(joined.tip, d.ours):
		note("The project's new commits were replayed on the history that the sandbox rewrote.")
	case len(d.own) > 0 && r.commit(joined.tip).parent() == d.ours:
		note("The project's commits were merged in, since a remote has commits of the sandbox's, which a replay would rewrite.")
	case len(d.own) > 0:
		note("The sandbox's %s replayed on the project's; before, it was at %s.", map[bool]string{true: "commit was", false: "commits were"}[len(d.own) == 1], short(d.ours))
	case d.merged:
		note("The project has the changes of the sandbox's commits, so the sandbox is on the project's commit again.")
	}
	if joined.marked {
		note("Commits conflicted in %s. They now have the project's version of those lines, and no rebase is going on: settle the files, and "+
			"commit that, or amend.", text.Some(joined.conflicts, pathsNamed))
	}
	if len(joined.emptied) > 0 {
		note("These commits are dropped, since the other side won in all that they changed: %s.", NameCommits(joined.emptied))
	}
}

// Pulled is the outcome of [Sides.Pull].
type Pulled struct {
	Root, Base tree.Hash
	Notes      []string
}

// Pull is the last step of a pull's merge. It brings what changed in the project's git folders, at any depth, into the
// workspace, and gives the base the project's version of them. Base and workspace are the results of merging all other
// files.
func (s *Sides) Pull(in *Incoming, base, workspace tree.Hash) (Pulled, error) {
	p := &pull{writer: s.writer, pulled: in.pulled, notes: in.notes}
	workspace, base = p.run(base, in.Source, workspace)
	for _, r := range s.repositories {
		dir := s.Lookup(workspace, r.gitDir)
		if !s.isGitDir(dir) || r.project.refs == nil || s.Lookup(in.Source, r.gitDir) == r.base.dir && in.pulled[r.gitDir] == nil {
			continue
		}
		d := s.Edit(dir)
		if a := in.pulled[r.gitDir]; a != nil {
			m := p.refMerge(versions{r.gitDir, r.base.dir, r.project.dir, r.sandbox.dir}, d)
			m.mergeRefs(a)
			if tip := m.merged.head(); tip != r.sandbox.head() && (tip != r.project.head() || a.stays) {
				m.replaceIndex(r.indexAt(tip, !a.stays))
			}
			if a.stays {
				base, _ = r.checkOutChanges(base, m.merged.head(), r.project.head())
			}
			r.made = append(r.made, a.refs.objects()...)
		}
		r.keepSparseCheckout(d, workspace)
		r.storeObjects(d)
		workspace = s.withFolder(workspace, r.gitDir, d.Done())
	}
	if s.Err != nil {
		return Pulled{}, fmt.Errorf("pull the project's commits: %w", s.Err)
	}
	return Pulled{Root: workspace, Base: base, Notes: p.notes}, nil
}

// keepSparseCheckout marks the files that the sandbox's sparse checkout hides, in an index that came from the project.
func (r *repository) keepSparseCheckout(gitDir *treeedit.Draft, workspace tree.Hash) {
	index := r.At(gitDir.Done(), "index")
	if index.Hash == r.At(r.sandbox.dir, "index").Hash || !r.At(r.sandbox.dir, "info/sparse-checkout").Exists() {
		return
	}
	var hidden []byte
	paths := slices.Sorted(maps.Keys(r.index(gitDir.Done()).all()))
	for _, path := range paths {
		if !r.file(workspace, path).Exists() && r.Hidden(r.sandbox.state, tree.Join(r.dir, path)) {
			hidden = append(append(hidden, path...), 0)
		}
	}
	if len(hidden) > 0 && r.canRunGit() {
		gitDir.Set("index", r.editIndex(index, func(g git) error {
			_, err := g.feed(r.Ctx, strings.NewReader(string(hidden)), "update-index", "-z", "--skip-worktree", "--stdin")
			return err
		}))
	}
}

// storeObjects adds to the sandbox's git folder the objects that this pull made, such as replayed commits. If the
// project has repacked, it also removes the object files that the project no longer has, and puts what the sandbox's
// refs, reflogs and index still need of them into a new pack.
func (r *repository) storeObjects(gitDir *treeedit.Draft) {
	var dropped []string
	r.Diff(r.At(r.project.dir, "objects"), r.At(r.base.dir, "objects"), func(d tree.Delta) bool {
		if !d.Old.Exists() && d.New.Kind == tree.File && (isObjectFile(d.Path) || strings.HasPrefix(d.Path, "pack/pack-")) {
			dropped = append(dropped, "objects/"+d.Path)
		}
		return d.New.Kind == tree.Dir
	})
	// An apply puts the sandbox's loose objects in the base, so their absence from the project does not show a repack.
	// A missing pack does.
	repacked := slices.ContainsFunc(dropped, func(path string) bool { return strings.HasSuffix(path, ".pack") }) ||
		len(dropped) > 0 && !r.sameContent(r.base.dir, r.project.dir, "objects/info")
	tips := r.made
	if repacked && r.canReadCommits() {
		needed := slices.Concat(r.refs(gitDir.Done()).objects(), r.reflogCommits(gitDir.Done()))
		for _, staged := range r.index(gitDir.Done()).all() {
			needed = append(needed, fmt.Sprintf("%x", staged.Object))
		}
		lacking, err := r.store.missing(r.Ctx, needed)
		if err == nil {
			err = r.fetch(lacking, true)
		}
		if err == nil {
			still, errMissing := r.store.missing(r.Ctx, lacking)
			r.Fail(errMissing)
			tips = slices.Concat(tips, r.refs(gitDir.Done()).objects(), slices.DeleteFunc(lacking, func(id string) bool { return slices.Contains(still, id) }))
			tips = append(tips, slices.DeleteFunc(r.reflogCommits(gitDir.Done()), func(id string) bool { return !r.has(id) })...)
			// These caches describe the packs that are being removed, so they go too.
			for _, path := range append(dropped, "objects/pack/multi-pack-index", "objects/info/commit-graph", "objects/info/commit-graphs", "objects/info/packs") {
				gitDir.Set(path, tree.Entry{})
			}
		}
	} else {
		known := slices.Concat(r.sandbox.objects(), r.project.objects())
		if tips = slices.DeleteFunc(tips, func(id string) bool { return slices.Contains(known, id) }); len(tips) == 0 {
			return
		}
	}
	for _, file := range r.pack(tips) {
		content, err := os.Open(file)
		r.Fail(err)
		if err != nil {
			return
		}
		e := tree.Entry{Kind: tree.File, Mode: 0o444, MTime: r.project.dir.MTime}
		e.Hash, e.Size, err = r.blobs.PutBlob(r.Ctx, content)
		r.Fail(errors.Join(err, content.Close()))
		gitDir.Set("objects/pack/"+filepath.Base(file), e)
	}
}

// reflogCommits returns the commits that a git folder's reflogs name. Older stashes are kept nowhere else.
func (r *reader) reflogCommits(gitDir tree.Entry) (ids []string) {
	r.Diff(tree.Entry{}, r.At(gitDir, "logs"), func(d tree.Delta) bool {
		for line := range strings.Lines(r.text(d.New)) {
			if fields := strings.SplitN(line, " ", 3); len(fields) == 3 {
				ids = append(ids, fields[0], fields[1])
			}
		}
		return true
	})
	slices.Sort(ids)
	return slices.DeleteFunc(slices.Compact(ids), func(id string) bool { return !isObjectName(id) })
}
