package gitrepo

import (
	"bytes"
	"encoding/hex"
	"io"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// Filters and line endings make a file differ from git's blob of it. The host runs no filter on a sandbox's
// content, so a blob's form as a file is taken from a side that has it checked out.

// An index is what a side's index remembers of the files.
type index struct {
	entries map[string]ignore.IndexEntry
	hides   func(path string) bool
}

// index reads a git folder's. One that cannot be read is empty.
func (r *reader) index(gitDir tree.Entry) index {
	file := r.at(gitDir, "index")
	x, known := r.indexes[file.Hash]
	if known {
		return x
	}
	var data []byte
	if file.Size <= maxStored {
		data = []byte(r.text(file))
	}
	x = index{entries: map[string]ignore.IndexEntry{}, hides: ignore.SkipsWorktree(data)}
	for _, e := range ignore.IndexEntries(data) {
		x.entries[e.Name] = e
	}
	const remembered = 4
	if r.indexes == nil || len(r.indexes) == remembered {
		r.indexes = map[tree.Hash]index{}
	}
	r.indexes[file.Hash] = x
	return x
}

// holds reports whether a side's file is the blob, as far as git is concerned.
func (r *repository) holds(s side, path string, file, blob tree.Entry) bool {
	if file.Kind != tree.File || blob.Kind != tree.File {
		return file.Kind == blob.Kind && file.Target == blob.Target
	}
	if executable(file) != executable(blob) {
		return false
	}
	name := r.store.name(blob.Hash)
	if file.Size == blob.Size {
		return r.blobName(file) == name
	}
	if content, ok := r.pointee(blob); ok {
		return content == file.Hash
	}
	staged, ok := r.index(s.dir).entries[path]
	return ok && hex.EncodeToString(staged.Object) == name && staged.Describes(file.Size, file.MTime)
}

func (r *repository) blobName(file tree.Entry) string {
	name, known := r.blobNames[file.Hash]
	if known || r.err != nil {
		return name
	}
	content, err := r.objects.OpenBlob(r.ctx, file.Hash)
	r.fail(err)
	if err != nil {
		return ""
	}
	defer content.Close()
	sum := r.store.hasher("blob", file.Size)
	_, err = io.Copy(sum, content)
	r.fail(err)
	r.blobNames[file.Hash] = hex.EncodeToString(sum.Sum(nil))
	return r.blobNames[file.Hash]
}

func (r *repository) file(state tree.Hash, path string) tree.Entry {
	return leaf(r.at(folder(state), tree.Join(r.dir, path)))
}

// inCommit returns a commit's file or link at a path.
func (r *repository) inCommit(id, path string) tree.Entry {
	files := r.commit(id).files
	if r.err != nil {
		return tree.Entry{}
	}
	e, err := tree.Lookup(r.ctx, r.store, files, path)
	r.fail(err)
	return leaf(e)
}

// asFile returns a blob as a stored file: that of the first of the sides to hold it, or else the blob's own bytes.
func (r *repository) asFile(path string, blob tree.Entry, sides ...side) tree.Entry {
	if isSubmodule(blob) {
		return tree.Entry{}
	}
	if blob.Kind != tree.File {
		return blob
	}
	file := blob
	for _, s := range sides {
		e := r.file(s.state, path)
		if r.holds(s, path, e, blob) {
			return e
		}
		if e.Kind == tree.File && file.MTime == 0 && executable(e) == executable(blob) {
			file.Mode, file.MTime = e.Mode, e.MTime
		}
	}
	if content, ok := r.pointee(blob); ok {
		size, stored, err := r.blobs.HasBlob(r.ctx, content)
		r.fail(err)
		if stored {
			file.Hash, file.Size = content, size
			return file
		}
	}
	content, err := r.store.OpenBlob(r.ctx, blob.Hash)
	r.fail(err)
	if r.err != nil {
		return tree.Entry{}
	}
	defer content.Close()
	file.Hash, file.Size, err = r.blobs.PutBlob(r.ctx, content)
	r.fail(err)
	return file
}

// carry makes in a state the changes between two commits, as a checkout does. Where the state has changes of
// its own in the same lines, the commit's win, and the path is listed.
func (r *repository) carry(state tree.Hash, from, to string) (_ tree.Hash, conflicts []string) {
	if from == to {
		return state, nil
	}
	own := side{state: state}
	before, after := r.edit(folder(tree.Empty)), r.edit(folder(tree.Empty))
	for _, d := range r.changes(from, to) {
		path := tree.Join(r.dir, d.Path)
		if !r.options.Covers(path) {
			continue
		}
		if old := r.asFile(d.Path, d.Old, own, r.base, r.project, r.sandbox); old.Exists() {
			before.set(path, old)
		}
		if now := r.asFile(d.Path, d.New, r.sandbox, r.project, r.base); now.Exists() {
			after.set(path, now)
		}
	}
	base, source := before.done().Hash, after.done().Hash
	if r.err != nil {
		return state, nil
	}
	merged, err := merge.Trees(r.ctx, r.batch, base, source, state, merge.Options{OnConflict: merge.KeepSource})
	r.fail(err)
	return merged.Root, merged.Conflicts
}

// Start returns the files from which the sandbox's work starts. That is the base, carried to the commit that the
// sandbox went to, or past those of its commits that the project has merged.
func (s *Sides) Start() tree.Hash {
	state := s.options.Base
	for _, r := range s.repositories {
		state = r.start(state)
	}
	return state
}

func (r *repository) start(state tree.Hash) tree.Hash {
	p := r.position()
	carried, conflicts := r.carry(state, p.from, p.to)
	// Uncommitted lines that the sandbox still has as the base does are not its work, whatever the commits have there.
	d := r.edit(folder(carried))
	for _, file := range conflicts {
		path := strings.TrimPrefix(file, r.dir+"/")
		from, to := r.asFile(path, r.inCommit(p.from, path), r.base, r.project), r.asFile(path, r.inCommit(p.to, path), r.sandbox, r.project)
		kept, _, err := merge.Entries(r.ctx, r.batch, from, to, r.file(state, path), merge.KeepTarget)
		r.fail(err)
		start, err := merge.Shared(r.ctx, r.batch, kept, r.file(carried, path), r.file(r.sandbox.state, path))
		r.fail(err)
		if start.Exists() && r.file(carried, path).Exists() {
			d.set(file, start)
		}
	}
	return r.withoutAborted(r.withDelivered(d.done().Hash, p))
}

// withDelivered adds the uncommitted work that went on a branch which the project has merged, as far as the
// sandbox still has that work.
func (r *repository) withDelivered(state tree.Hash, p position) tree.Hash {
	tip := r.options.Delivered
	if r.dir != "" || tip == "" || r.project.head() == r.base.head() || !r.hasHistory() || !r.has(tip) || !r.isLoose(tip) {
		return state
	}
	parent := r.commit(tip).parent()
	if parent != p.to && !slices.Contains(p.own, parent) || slices.Contains(p.own, tip) {
		return state
	}
	if !r.leadsTo(r.project.head(), tip) && r.firstMerged(p.to, []string{tip}, []string{r.project.head()}) < 0 {
		return state
	}
	all, _ := r.carry(state, p.to, tip)
	d := r.edit(folder(state))
	for _, change := range r.changes(p.to, tip) {
		was := r.file(state, change.Path)
		shared, err := merge.Shared(r.ctx, r.batch, was, r.file(all, change.Path), r.file(r.sandbox.state, change.Path))
		r.fail(err)
		d.change(change.Path, was, shared)
	}
	return d.done().Hash
}

// withoutAborted is for a merge or rebase of the user's that the sandbox finished and the user then aborted.
// What the abort took from the project's files is then no change of the user's.
func (r *repository) withoutAborted(state tree.Hash) tree.Hash {
	ref := r.sandbox.checkedOut()
	if r.operation(r.base.dir) == "" || r.operation(r.project.dir) != "" || r.operation(r.sandbox.dir) != "" ||
		r.project.checkedOut() != ref || r.project.head() != r.base.at(ref) || r.sandbox.head() == r.project.head() || !r.hasHistory() {
		return state
	}
	d := r.edit(folder(state))
	for _, change := range r.changes(r.project.head(), r.sandbox.head()) {
		if path := tree.Join(r.dir, change.Path); r.options.Covers(path) && !isSubmodule(change.Old) && !isSubmodule(change.New) {
			d.set(path, r.asFile(change.Path, change.Old, r.project))
		}
	}
	return d.done().Hash
}

// startCommit returns the commit against which the user's work is uncommitted: the base's, unless a restore has
// taken the sandbox to before the commits that were applied.
func (r *repository) startCommit() string {
	if at := r.position(); r.takesBack(at.divergence) {
		return at.ours
	}
	return r.base.head()
}

// Committed returns a file as the commit that the base has checked out holds it. That is the base's very entry
// unless the user had uncommitted changes to it. It reports false outside of any repository.
func (s *Sides) Committed(file string) (tree.Entry, bool) {
	r, path := s.holding(file)
	if r == nil || !r.hasStore() || r.base.head() != "" && !r.has(r.base.head()) {
		return tree.Entry{}, false
	}
	return r.asFile(path, r.inCommit(r.startCommit(), path), r.base, r.sandbox), true
}

// BaseHead returns the commit that the base's outermost repository has checked out, or "".
func (s *Sides) BaseHead() string {
	if len(s.repositories) == 0 || s.repositories[0].dir != "" {
		return ""
	}
	return s.repositories[0].base.head()
}

// CommittedAt is [Sides.Committed] for another commit. It reports false if the file's repository lacks that.
func (s *Sides) CommittedAt(commit, file string) (tree.Entry, bool) {
	r, path := s.holding(file)
	if r == nil || !r.hasStore() || !r.has(commit) {
		return tree.Entry{}, false
	}
	return r.asFile(path, r.inCommit(commit, path), r.base, r.sandbox), true
}

// CommittedSince reports whether the project's commit has another version of a file than the base's.
func (s *Sides) CommittedSince(file string) bool {
	r, path := s.holding(file)
	return r != nil && r.hasHistory() && !r.inCommit(r.startCommit(), path).Same(r.inCommit(r.project.head(), path))
}

// HasCommits reports whether the sandbox has commits of its own checked out in the repository of a file.
func (s *Sides) HasCommits(file string) bool {
	r, _ := s.holding(file)
	return r != nil && len(r.position().own) > 0
}

// Clean reports whether the sandbox has a file just as its own commit does.
func (s *Sides) Clean(file string) bool {
	r, path := s.holding(file)
	return r != nil && r.hasHistory() && r.holds(r.sandbox, path, r.file(r.sandbox.state, path), r.inCommit(r.sandbox.head(), path))
}

// Untracked reports whether the project has a file in a repository that has never been told of it.
func (s *Sides) Untracked(file string) bool {
	r, path := s.holding(file)
	if r == nil || !r.file(r.project.state, path).Exists() {
		return false
	}
	_, staged := r.index(r.project.dir).entries[path]
	return !staged && r.hasStore() && !r.inCommit(r.project.head(), path).Exists()
}

// Sparse reports whether the base or the sandbox may have a sparse checkout.
func (s *Sides) Sparse() bool {
	return slices.ContainsFunc(s.repositories, func(r *repository) bool {
		return s.at(r.base.dir, "info/sparse-checkout").Exists() || s.at(r.sandbox.dir, "info/sparse-checkout").Exists()
	})
}

// AtHead carries the state that [Sides.Start] gave to the commits that the sandbox has checked out.
func (s *Sides) AtHead(start tree.Hash) tree.Hash {
	for _, r := range s.repositories {
		if at := r.position(); at.to != r.sandbox.head() && r.hasHistory() {
			start, _ = r.carry(start, at.to, r.sandbox.head())
		}
	}
	return start
}

// Uncommitted returns a test for the files in which the sandbox has work that is in none of its commits. Give it
// the state that [Sides.Start] gave.
func (s *Sides) Uncommitted(start tree.Hash) func(file string) bool {
	committed := sync.OnceValue(func() tree.Hash { return s.AtHead(start) })
	return func(file string) bool {
		return !s.Clean(file) && !leaf(s.at(folder(committed()), file)).Same(leaf(s.at(folder(s.options.Sandbox), file)))
	}
}

// Hidden reports whether a state lacks a file because its sparse checkout hides it.
func (s *Sides) Hidden(state tree.Hash, file string) bool {
	r, path := s.holding(file)
	if r == nil || r.file(state, path).Exists() {
		return false
	}
	gitDir := r.at(folder(state), r.gitDir)
	return r.at(gitDir, "info/sparse-checkout").Exists() && r.index(gitDir).hides(path)
}

// A Step says what git did between two states of the sandbox.
type Step struct {
	Wrote           bool // it wrote or staged the file in question
	CheckedOut      bool // it wrote the committed version of that
	Clean           bool // the file is just what git wrote
	Stashed, Popped bool
}

// Step compares the index and the stash of two states.
func (s *Sides) Step(before, after tree.Hash, file string) (step Step) {
	r, path := s.holding(file)
	was, now := r.at(folder(before), r.gitDir), r.at(folder(after), r.gitDir)
	if !r.alike(was, now, "index") {
		a, inBefore := r.index(was).entries[path]
		b, inAfter := r.index(now).entries[path]
		// An index that cannot be read has no entries, and may have had any.
		step.Wrote = !inBefore && !inAfter || !bytes.Equal(a.Stat, b.Stat) || !bytes.Equal(a.Object, b.Object)
		committed := r.inCommit(r.startCommit(), path)
		logged := strings.TrimPrefix(r.text(r.at(now, "logs/HEAD")), r.text(r.at(was, "logs/HEAD")))
		// To stage or commit an edit gives the entry a new object, and a checkout one that git had.
		known := bytes.Equal(a.Object, b.Object) || hex.EncodeToString(b.Object) == r.store.name(committed.Hash)
		step.CheckedOut = step.Wrote && inAfter && (known || strings.Contains(logged, "\treset: "))
		e := r.file(after, path)
		step.Clean = inAfter && e.Kind == tree.File && r.blobName(e) == hex.EncodeToString(b.Object) && (known || !strings.Contains(logged, "\tcommit"))
	}
	if old, newest := r.topStash(was), r.topStash(now); old != newest {
		step.Popped = newest == "" || strings.Contains(r.text(r.at(was, "logs/"+stash)), newest)
		step.Stashed = !step.Popped
	}
	return step
}

func (r *reader) topStash(gitDir tree.Entry) string {
	id, known := r.stashes[gitDir.Hash]
	if !known {
		if r.stashes == nil {
			r.stashes = map[tree.Hash]string{}
		}
		id = r.refs(gitDir)[stash]
		r.stashes[gitDir.Hash] = id
	}
	return id
}

// converts reports whether git may give any of the files another form than their blobs have, other than by LFS.
func (r *repository) converts(changes []tree.Delta) bool {
	var paths []byte
	for _, d := range changes {
		paths = append(append(paths, d.Path...), 0)
	}
	fields := bytes.Split([]byte(r.feed(bytes.NewReader(paths), "check-attr", "--stdin", "-z", "filter", "eol", "ident", "working-tree-encoding")), []byte{0})
	for i := 2; i < len(fields); i += 3 {
		if !slices.Contains([]string{"unspecified", "unset", "lf", "lfs"}, string(fields[i])) {
			return true
		}
	}
	return r.feed(nil, "config", "--type=bool-or-str", "--default=false", "core.autocrlf") == "true"
}
