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
)

// Incoming is git's part of a pull.
type Incoming struct {
	// Base and Source are the states to merge the sandbox's files with.
	Base, Source tree.Hash
	Conflicts    []string // between commits

	arrivals map[string]*arrival // by git folder
	notes    []string
}

// An arrival says what a pull makes of one repository's checkout.
type arrival struct {
	head string // HEAD's new value
	refs refs   // those that are decided, where "" deletes; the others merge by their values
	// stays is set if the sandbox is on another branch of the user's, and takes none of the project's files.
	stays bool
}

// Incoming decides where the sandbox's commits go in a pull. With [merge.Fail], conflicts between commits are
// listed and nothing else counts. What stands in the way is an [Obstacle].
func (s *Sides) Incoming(onConflict merge.Resolution) (*Incoming, error) {
	in := &Incoming{Base: s.options.Base, Source: s.options.Project, arrivals: map[string]*arrival{}}
	var stays []string
	for _, r := range s.repositories {
		if slices.ContainsFunc(stays, func(dir string) bool { return tree.Within(r.dir, dir) }) {
			continue
		}
		obstacle := r.incoming(in, onConflict)
		if obstacle != nil && s.err == nil {
			obstacle.Why = r.sentence("%s", obstacle.Why)
			return nil, obstacle
		}
		if a := in.arrivals[r.gitDir]; a != nil && a.stays {
			stays = append(stays, r.dir)
		}
	}
	return in, s.err
}

func (r *repository) incoming(in *Incoming, onConflict merge.Resolution) *Obstacle {
	if op := r.ownOperation(r.base.dir, r.sandbox.dir); op != "" {
		return &Obstacle{Why: "the sandbox is in the middle of a " + op, Git: "finish or abort the " + op + " there"}
	}
	if maps.Equal(r.sandbox.refs, r.base.refs) || !r.hasHistory() {
		in.Base = r.start(in.Base)
		return nil
	}
	at, ours, theirs := r.position(), r.sandbox.checkedOut(), r.project.checkedOut()
	if op := r.operation(r.project.dir); op != "" && len(at.own) > 0 {
		return &Obstacle{Why: "the project is in the middle of a " + op + ", and the sandbox has commits", Git: "wait until it is finished or aborted"}
	}
	a := &arrival{head: r.sandbox.refs["HEAD"], refs: refs{}}
	in.arrivals[r.gitDir] = a
	for _, ref := range r.sandbox.branches() {
		if ref != ours || at.place == visiting {
			r.arriveOnSideBranch(a, ref)
		}
	}

	joined := replayed{tip: r.project.head()}
	switch {
	case at.place == usersBranch, at.rewrote && ours != theirs:
		return r.stay(in, a, onConflict)
	case at.place == ownBranch:
		joined = r.join(at.divergence, r.project.head(), onConflict)
		a.refs[ours] = joined.tip
	case r.onNewBranch() && joined.tip != "":
		a.refs[ours] = joined.tip
	default:
		if ours != theirs && theirs != detached && r.sandbox.refs[theirs] != "" && len(r.sideBranch(theirs).own) > 0 {
			return &Obstacle{
				Why: fmt.Sprintf("the project is on the branch %s, on which the sandbox has commits too, while it is on %s", branchName(theirs), r.sandbox.where()),
				Git: "switch to that branch in the sandbox",
			}
		}
		if at.place == following && (!at.back || r.takesBack(at.divergence) && ours == theirs) {
			joined = r.join(at.divergence, r.project.head(), onConflict)
		}
		if at.place == following && ours != detached {
			a.refs[ours] = r.project.refs[ours] // Its commits go along with HEAD.
		}
		a.head, a.refs[theirs] = r.project.refs["HEAD"], joined.tip
		if ours != theirs || at.back && joined.tip != at.ours {
			in.notes = append(in.notes, r.sentence("The sandbox was on %s, and is now where the project is.", r.sandbox.where()))
		}
	}
	r.noteJoined(in, at.divergence, joined)
	in.Base = r.start(in.Base)
	return nil
}

// arriveOnSideBranch decides a branch that the sandbox changed and has not checked out.
func (r *repository) arriveOnSideBranch(a *arrival, ref string) {
	was, theirs, ours := r.lastShared(ref), r.theirs(ref), r.sandbox.at(ref)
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

// stay joins the two versions of the branch that the sandbox is on, which the project has not checked out.
func (r *repository) stay(in *Incoming, a *arrival, onConflict merge.Resolution) *Obstacle {
	ref, head := r.sandbox.checkedOut(), r.sandbox.head()
	joined := replayed{tip: head}
	if theirs := r.theirs(ref); ref != detached && theirs != "" {
		d := r.diverge(ref, r.lastShared(ref), head, theirs)
		joined = r.join(d, theirs, onConflict)
		r.noteJoined(in, d, joined)
	}
	a.refs[ref], a.stays = joined.tip, true
	in.notes = append(in.notes, r.sentence("The sandbox stays on %s, so it took none of the files of the project, which is on %s. "+
		"git merge brings that branch's commits.", r.sandbox.where(), r.project.where()))

	// To the merge, the project seems to have made only the branch's changes.
	in.Base, _ = r.carry(in.Base, r.position().from, head)
	moved, _ := r.carry(in.Base, head, joined.tip)
	gitDir := r.edit(r.project.dir)
	gitDir.set("modules", r.at(r.base.dir, "modules"))
	in.Source = r.withFolder(in.Source, r.dir, r.at(folder(moved), r.dir))
	in.Source = r.withFolder(in.Source, r.gitDir, gitDir.done())
	return nil
}

func (w *writer) withFolder(state tree.Hash, path string, dir tree.Entry) tree.Hash {
	if path == "" {
		return dir.Hash
	}
	d := w.edit(folder(state))
	d.set(path, dir)
	return d.done().Hash
}

func (r *repository) noteJoined(in *Incoming, d divergence, joined replayed) {
	note := func(format string, args ...any) { in.notes = append(in.notes, r.sentence(format, args...)) }
	in.Conflicts = append(in.Conflicts, joined.conflicts...)
	switch {
	case joined.tip == d.ours:
	case d.rewrote && r.leadsTo(joined.tip, d.ours):
		note("The project's new commits were replayed on the history that the sandbox rewrote.")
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

// NameCommits lists the first few commits.
func NameCommits(commits []Commit) string {
	names := make([]string, len(commits))
	for i, commit := range commits {
		names[i] = commit.String()
	}
	return text.Some(names, pathsNamed)
}

// Pulled is the outcome of [Sides.Pull].
type Pulled struct {
	Root, Base tree.Hash
	Notes      []string
}

// Pull brings what changed in the project's .git folders, at any depth, into the workspace, and sets their
// base to the project's version. Give it the states that the merge of all other files gave.
func (s *Sides) Pull(in *Incoming, base, workspace tree.Hash) (Pulled, error) {
	p := &pull{writer: s.writer, arrivals: in.arrivals, notes: in.notes}
	workspace, base = p.run(base, in.Source, workspace)
	for _, r := range s.repositories {
		dir := s.at(folder(workspace), r.gitDir)
		if !s.isGitDir(dir) || r.project.refs == nil || s.at(folder(in.Source), r.gitDir) == r.base.dir && in.arrivals[r.gitDir] == nil {
			continue
		}
		d := s.edit(dir)
		if a := in.arrivals[r.gitDir]; a != nil {
			m := p.refMerge(versions{r.gitDir, r.base.dir, r.project.dir, r.sandbox.dir}, d)
			m.arrive(a)
			if tip := m.merged.head(); tip != r.sandbox.head() && (tip != r.project.head() || a.stays) {
				m.replaceIndex(r.indexAt(tip, !a.stays))
			}
			if a.stays {
				base, _ = r.carry(base, m.merged.head(), r.project.head())
			}
			r.made = append(r.made, a.refs.objects()...)
		}
		r.hideAgain(d, workspace)
		r.storeObjects(d)
		workspace = s.withFolder(workspace, r.gitDir, d.done())
	}
	if s.err != nil {
		return Pulled{}, fmt.Errorf("pull the project's commits: %w", s.err)
	}
	return Pulled{Root: workspace, Base: base, Notes: p.notes}, nil
}

// hideAgain gives an index that came from the project the marks of the sandbox's sparse checkout.
func (r *repository) hideAgain(gitDir *draft, workspace tree.Hash) {
	index := r.at(gitDir.done(), "index")
	if index.Hash == r.at(r.sandbox.dir, "index").Hash || !r.at(r.sandbox.dir, "info/sparse-checkout").Exists() {
		return
	}
	var hidden []byte
	paths := slices.Sorted(maps.Keys(r.index(gitDir.done()).entries))
	for _, path := range paths {
		if !r.file(workspace, path).Exists() && r.Hidden(r.sandbox.state, tree.Join(r.dir, path)) {
			hidden = append(append(hidden, path...), 0)
		}
	}
	if len(hidden) > 0 && r.hasStore() {
		gitDir.set("index", r.editIndex(index, func(g git) error {
			_, err := g.feed(r.ctx, strings.NewReader(string(hidden)), "update-index", "-z", "--skip-worktree", "--stdin")
			return err
		}))
	}
}

// storeObjects gives the sandbox the objects that were made here, and takes away the files of objects that the
// project has dropped. What the sandbox's refs and reflogs still need of those goes into a pack of its own.
func (r *repository) storeObjects(gitDir *draft) {
	var dropped []string
	r.diff(r.at(r.project.dir, "objects"), r.at(r.base.dir, "objects"), func(d tree.Delta) bool {
		if !d.Old.Exists() && d.New.Kind == tree.File && (isObjectFile(d.Path) || strings.HasPrefix(d.Path, "pack/pack-")) {
			dropped = append(dropped, "objects/"+d.Path)
		}
		return d.New.Kind == tree.Dir
	})
	// An apply puts the sandbox's own loose objects in the base, so only a pack that went shows a clean-up.
	repacked := slices.ContainsFunc(dropped, func(path string) bool { return strings.HasSuffix(path, ".pack") }) ||
		len(dropped) > 0 && !r.alike(r.base.dir, r.project.dir, "objects/info")
	tips := r.made
	if repacked && r.hasHistory() {
		needed := slices.Concat(r.refs(gitDir.done()).objects(), r.logged(gitDir.done()))
		for _, staged := range r.index(gitDir.done()).entries {
			needed = append(needed, fmt.Sprintf("%x", staged.Object))
		}
		lacking, err := r.store.missing(r.ctx, needed)
		if err == nil {
			err = r.fetch(lacking, true)
		}
		if err == nil {
			still, errMissing := r.store.missing(r.ctx, lacking)
			r.fail(errMissing)
			tips = slices.Concat(tips, r.refs(gitDir.done()).objects(), slices.DeleteFunc(lacking, func(id string) bool { return slices.Contains(still, id) }))
			tips = append(tips, slices.DeleteFunc(r.logged(gitDir.done()), func(id string) bool { return !r.has(id) })...)
			// Both describe packs that are going.
			for _, path := range append(dropped, "objects/pack/multi-pack-index", "objects/info/commit-graph", "objects/info/commit-graphs", "objects/info/packs") {
				gitDir.set(path, tree.Entry{})
			}
		}
	} else if tips = slices.DeleteFunc(tips, r.sandboxHas); len(tips) == 0 {
		return
	}
	for _, file := range r.pack(tips) {
		content, err := os.Open(file)
		r.fail(err)
		if err != nil {
			return
		}
		e := tree.Entry{Kind: tree.File, Mode: 0o444, MTime: r.project.dir.MTime}
		e.Hash, e.Size, err = r.blobs.PutBlob(r.ctx, content)
		r.fail(errors.Join(err, content.Close()))
		gitDir.set("objects/pack/"+filepath.Base(file), e)
	}
}

// sandboxHas reports whether an object is known to be in the sandbox once it has the project's.
func (r *repository) sandboxHas(id string) bool {
	return slices.Contains(r.sandbox.objects(), id) || slices.Contains(r.project.objects(), id)
}

// logged returns the commits that a git folder's reflogs name, which is all that is kept of older stashes.
func (r *reader) logged(gitDir tree.Entry) (ids []string) {
	r.diff(tree.Entry{}, r.at(gitDir, "logs"), func(d tree.Delta) bool {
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
