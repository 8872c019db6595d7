package gitrepo

import (
	"bytes"
	"encoding/hex"
	"io"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

// Filters and line endings can make a file differ from git's blob of it. The host never runs a filter on a sandbox's
// content. So to turn a blob into a file, the code here looks for a side that has that blob checked out, and takes its
// file.

// An index is the index of one git folder.
type index struct {
	data     []byte
	searches int
	entries  map[string]gitindex.Entry // nil until all is called
	hides    func() func(path string) bool
}

// entry returns the entry at a path. Most operations ask for few, and parsing all costs as much as many searches.
func (x *index) entry(path string) (_ gitindex.Entry, ok bool) {
	const maxSearches = 16
	if x.searches < maxSearches {
		x.searches++
		if found := gitindex.EntriesAt(x.data, []string{path}); len(found) > 0 {
			return found[0], true
		}
		return gitindex.Entry{}, false
	}
	e, ok := x.all()[path]
	return e, ok
}

func (x *index) all() map[string]gitindex.Entry {
	if x.entries == nil {
		x.entries = map[string]gitindex.Entry{}
		for _, e := range gitindex.Entries(x.data) {
			x.entries[e.Name] = e
		}
	}
	return x.entries
}

// index returns the index of a git folder. One that cannot be read is empty.
func (r *reader) index(gitDir tree.Entry) *index {
	file := r.At(gitDir, "index")
	x, known := r.indexes[file.Hash]
	if known {
		return x
	}
	x = &index{}
	if file.Size <= maxStored {
		x.data = r.Content(file, maxStored+1)
	}
	x.hides = sync.OnceValue(func() func(string) bool { return gitindex.SkipsWorktree(x.data) })
	const remembered = 4
	if r.indexes == nil || len(r.indexes) == remembered {
		r.indexes = map[tree.Hash]*index{}
	}
	r.indexes[file.Hash] = x
	return x
}

// An IndexCache remembers single entries of stored indexes from one operation to the next, since reading an index
// costs as much as the project is large. The zero value is ready, and it is safe for parallel use.
type IndexCache struct {
	mu      sync.Mutex
	entries map[indexPath]gitindex.Entry // with no name for one that is absent
}

type indexPath struct {
	index tree.Hash
	path  string
}

// staged returns a path's entry in the index of a git folder.
func (s *Sides) staged(gitDir tree.Entry, path string) (_ gitindex.Entry, ok bool) {
	const remembered = 4096
	cache, key := s.options.Indexes, indexPath{s.At(gitDir, "index").Hash, path}
	cache.mu.Lock()
	e, known := cache.entries[key]
	cache.mu.Unlock()
	if known {
		return e, e.Name != ""
	}
	e, ok = s.index(gitDir).entry(path)
	if s.Err != nil {
		return e, ok
	}
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if cache.entries == nil || len(cache.entries) == remembered {
		cache.entries = map[indexPath]gitindex.Entry{}
	}
	cache.entries[key] = gitindex.Entry{Name: e.Name, Stat: bytes.Clone(e.Stat), Object: bytes.Clone(e.Object)}
	return e, ok
}

// isCheckoutOf reports whether a side's file is what git would check out for a blob: it has the same bytes, is the LFS
// content, or is what the side's index says was checked out.
func (r *repository) isCheckoutOf(s side, path string, file, blob tree.Entry) bool {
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
	if content, ok := r.lfsContent(blob); ok {
		return content == file.Hash
	}
	staged, ok := r.staged(s.dir, path)
	return ok && hex.EncodeToString(staged.Object) == name && staged.Describes(file.Size, file.MTime)
}

// blobName returns the name that git would give a stored file's bytes.
func (r *repository) blobName(file tree.Entry) string {
	name, known := r.blobNames[file.Hash]
	if known || r.Err != nil {
		return name
	}
	content, err := r.Objects.OpenBlob(r.Ctx, file.Hash)
	r.Fail(err)
	if err != nil {
		return ""
	}
	defer content.Close()
	sum := r.store.hasher("blob", file.Size)
	_, err = io.Copy(sum, content)
	r.Fail(err)
	r.blobNames[file.Hash] = hex.EncodeToString(sum.Sum(nil))
	return r.blobNames[file.Hash]
}

// file returns the file or link that a state has at a path within the repository.
func (r *repository) file(state tree.Hash, path string) tree.Entry {
	return r.File(state, tree.Join(r.dir, path))
}

// inCommit returns a commit's file or link at a path.
func (r *repository) inCommit(id, path string) tree.Entry {
	files := r.commit(id).files
	if r.Err != nil {
		return tree.Entry{}
	}
	e, err := tree.Lookup(r.Ctx, r.store, files, path)
	r.Fail(err)
	return treeedit.Leaf(e)
}

// asFile returns a blob as a stored file. It takes the file of the first of the sides that has the blob checked out, or
// else stores the blob's own bytes.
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
		if r.isCheckoutOf(s, path, e, blob) {
			return e
		}
		if e.Kind == tree.File && file.MTime == 0 && executable(e) == executable(blob) {
			file.Mode, file.MTime = e.Mode, e.MTime
		}
	}
	if content, ok := r.lfsContent(blob); ok {
		size, stored, err := r.blobs.HasBlob(r.Ctx, content)
		r.Fail(err)
		if stored {
			file.Hash, file.Size = content, size
			return file
		}
	}
	content, err := r.store.OpenBlob(r.Ctx, blob.Hash)
	r.Fail(err)
	if r.Err != nil {
		return tree.Entry{}
	}
	defer content.Close()
	file.Hash, file.Size, err = r.blobs.PutBlob(r.Ctx, content)
	r.Fail(err)
	return file
}

// Committed returns a file as it is in the commit that the base has checked out. That equals the base's own entry,
// unless the user had uncommitted changes to the file. It reports false outside any repository.
func (s *Sides) Committed(file string) (tree.Entry, bool) {
	r, path := s.repositoryOf(file)
	if r == nil || !r.canRunGit() || r.base.head() != "" && !r.has(r.base.head()) {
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
	r, path := s.repositoryOf(file)
	if r == nil || !r.canRunGit() || !r.has(commit) {
		return tree.Entry{}, false
	}
	return r.asFile(path, r.inCommit(commit, path), r.base, r.sandbox), true
}

// CommittedSince reports whether the project's commit has another version of a file than the base's.
func (s *Sides) CommittedSince(file string) bool {
	r, path := s.repositoryOf(file)
	return r != nil && r.canReadCommits() && !r.inCommit(r.startCommit(), path).Same(r.inCommit(r.project.head(), path))
}

// HasCommits reports whether the sandbox has commits of its own checked out in the repository of a file.
func (s *Sides) HasCommits(file string) bool {
	r, _ := s.repositoryOf(file)
	return r != nil && len(r.position().own) > 0
}

// Clean reports whether a file of the sandbox's has no uncommitted changes.
func (s *Sides) Clean(file string) bool {
	r, path := s.repositoryOf(file)
	return r != nil && r.canReadCommits() && r.isCheckoutOf(r.sandbox, path, r.file(r.sandbox.state, path), r.inCommit(r.sandbox.head(), path))
}

// Untracked reports whether the project has a file that is neither in its repository's index nor in its commit.
func (s *Sides) Untracked(file string) bool {
	r, path := s.repositoryOf(file)
	if r == nil || !r.file(r.project.state, path).Exists() {
		return false
	}
	_, staged := r.staged(r.project.dir, path)
	return !staged && r.canRunGit() && !r.inCommit(r.project.head(), path).Exists()
}

// Sparse reports whether the base or the sandbox may have a sparse checkout.
func (s *Sides) Sparse() bool {
	return slices.ContainsFunc(s.repositories, func(r *repository) bool {
		return s.At(r.base.dir, "info/sparse-checkout").Exists() || s.At(r.sandbox.dir, "info/sparse-checkout").Exists()
	})
}

// Uncommitted returns a function that reports whether the sandbox has work in a file that is in none of its commits.
// Start is the state that [Sides.Start] returned.
func (s *Sides) Uncommitted(start tree.Hash) func(file string) bool {
	committed := sync.OnceValue(func() tree.Hash { return s.AtHead(start) })
	return func(file string) bool {
		return !s.Clean(file) && !s.File(committed(), file).Same(s.File(s.options.Sandbox, file))
	}
}

// Hidden reports whether a state lacks a file because its sparse checkout hides it.
func (s *Sides) Hidden(state tree.Hash, file string) bool {
	r, path := s.repositoryOf(file)
	if r == nil || r.file(state, path).Exists() {
		return false
	}
	gitDir := r.Lookup(state, r.gitDir)
	return r.At(gitDir, "info/sparse-checkout").Exists() && r.index(gitDir).hides()(path)
}

// A Step says what git did to one file between two states of the sandbox.
type Step struct {
	Wrote           bool // git wrote or staged the file
	CheckedOut      bool // git wrote the file's committed version
	Clean           bool // the file has not been edited since git wrote it
	Stashed, Popped bool
}

// Step compares the index and the stash of two states.
func (s *Sides) Step(before, after tree.Hash, file string) (step Step) {
	r, path := s.repositoryOf(file)
	was, now := r.Lookup(before, r.gitDir), r.Lookup(after, r.gitDir)
	if !r.sameContent(was, now, "index") {
		a, inBefore := r.staged(was, path)
		b, inAfter := r.staged(now, path)
		// An index that cannot be read has no entries, and may have had any.
		step.Wrote = !inBefore && !inAfter || !bytes.Equal(a.Stat, b.Stat) || !bytes.Equal(a.Object, b.Object)
		committed := r.inCommit(r.startCommit(), path)
		logged := strings.TrimPrefix(r.text(r.At(now, "logs/HEAD")), r.text(r.At(was, "logs/HEAD")))
		// Staging or committing an edit gives the entry a new object. A checkout gives it one that git had before.
		known := bytes.Equal(a.Object, b.Object) || hex.EncodeToString(b.Object) == r.store.name(committed.Hash)
		step.CheckedOut = step.Wrote && inAfter && (known || strings.Contains(logged, "\treset: "))
		e := r.file(after, path)
		step.Clean = inAfter && e.Kind == tree.File && r.blobName(e) == hex.EncodeToString(b.Object) && (known || !strings.Contains(logged, "\tcommit"))
	}
	if old, newest := r.topStash(was), r.topStash(now); old != newest {
		step.Popped = newest == "" || strings.Contains(r.text(r.At(was, "logs/"+stash)), newest)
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

// usesFilters reports whether a filter other than LFS, or a conversion of line endings or encoding, applies to any of
// the files.
func (r *repository) usesFilters(changes []tree.Delta) bool {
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
