package gitrepo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A Batch is the part of a checkpoint batch that [Sides] needs.
type Batch interface {
	merge.Batch
	HasBlob(ctx context.Context, hash tree.Hash) (size int64, ok bool, err error)
	PutBlob(ctx context.Context, r io.Reader) (hash tree.Hash, size int64, err error)
}

// Options say what [Open] compares.
type Options struct {
	Path                   string // of the project on the host, or "" if there is none
	Base, Project, Sandbox tree.Hash

	Checkouts []string               // the folders below the top that have a .git in the project
	Covers    func(path string) bool // reports whether scans see a file, as opposed to leaving it out
	// Applied lists the moves of the applies that were not undone, oldest first. It is called only if they matter.
	Applied func() ([]Move, error)
	// Restored returns the files and the base that the latest restore or fork gave the sandbox, or empty states.
	Restored func() (root, base tree.Hash, err error)
	// Owner names the sandbox, so that a branch that was made for another is not replaced.
	Owner func() (string, error)
	// Delivered is the tip of the last branch that an apply put the sandbox's work on, or "".
	Delivered string

	Indexes *IndexCache // may be nil
}

// Sides are the repositories as the base, the project and the sandbox have them. They answer which work is whose. Git
// is started only when a question needs it, and only in the project. Close them.
//
// Most methods return no error. The first failure is kept in Err, which must be checked before their answers are acted
// on.
type Sides struct {
	*writer
	options      Options
	blobs        Batch
	repositories []*repository       // an outer one before those in its folder
	refsByCommit map[string][]string // for each commit, the refs on which an apply put it
}

// A repository is one git repository of the base, in its three versions.
type repository struct {
	*Sides
	dir, gitDir            string // of its files and of its git folder, in the states
	base, project, sandbox side

	store   *objectStore
	failure error // why git cannot be asked, or cannot read the sandbox's commits

	compared int      // entries between commits, so far
	fetched  []string // the tips that the project lacked
	made     []string // objects that the sandbox needs after a pull

	stillDelivered *bool
	placed         *position
	commits        map[string]commit
	mergeBases     map[[2]string]string
	listed         map[string][]string // by the arguments of rev-list
	blobNames      map[tree.Hash]string
}

// A side is one state's version of a repository.
type side struct {
	state tree.Hash
	dir   tree.Entry // the git folder
	refs
}

// Open reads the three states.
func Open(ctx context.Context, batch Batch, options Options) (*Sides, error) {
	if options.Indexes == nil {
		options.Indexes = &IndexCache{}
	}
	s := &Sides{writer: newWriter(ctx, batch), options: options, blobs: batch}
	if options.Path == "" {
		return s, nil
	}
	for _, dir := range append([]string{""}, options.Checkouts...) {
		r := &repository{
			Sides: s, dir: dir, gitDir: s.gitDirOf(options.Base, dir),
			commits: map[string]commit{}, mergeBases: map[[2]string]string{}, listed: map[string][]string{}, blobNames: map[tree.Hash]string{},
		}
		// A linked worktree keeps its branches in the folder of another.
		if r.base = r.side(options.Base); r.base.refs == nil || s.At(r.base.dir, "commondir").Exists() {
			continue
		}
		r.project, r.sandbox = r.side(options.Project), r.side(options.Sandbox)
		if r.sandbox.refs == nil {
			r.sandbox.refs = r.base.refs // It deleted .git, and has only files to show.
		}
		s.repositories = append(s.repositories, r)
	}
	return s, s.Err
}

// HasRepository reports whether there is a repository to compare.
func (s *Sides) HasRepository() bool { return len(s.repositories) > 0 }

// Close ends the git processes, and removes the quarantine.
func (s *Sides) Close() {
	for _, r := range s.repositories {
		if r.store != nil {
			r.store.close()
		}
	}
}

// gitDirOf returns where a state keeps a checkout's git folder, which may be outside of it.
func (s *Sides) gitDirOf(state tree.Hash, checkout string) string {
	own := tree.Join(checkout, ".git")
	pointer := s.Lookup(state, own)
	if pointer.Kind != tree.File || pointer.Size > maxConfig {
		return own
	}
	target := strings.TrimRight(strings.TrimPrefix(s.text(pointer), "gitdir: "), "\r\n")
	if path.IsAbs(target) {
		return strings.TrimPrefix(target, s.options.Path+"/")
	}
	return path.Join(checkout, target)
}

// side returns a state's version of the repository. It has no refs if the state lacks the repository.
func (r *repository) side(state tree.Hash) side {
	dir := r.Lookup(state, r.gitDir)
	if !tree.InGit(r.gitDir) || !r.isGitDir(dir) {
		return side{state: state}
	}
	return side{state, dir, r.refs(dir)}
}

// repositoryOf returns the innermost repository that a path lies in, or nil, and the path within it.
func (s *Sides) repositoryOf(file string) (*repository, string) {
	for _, r := range slices.Backward(s.repositories) {
		if file != r.dir && tree.Within(file, r.dir) {
			return r, strings.TrimPrefix(file[len(r.dir):], "/")
		}
	}
	return nil, ""
}

// canRunGit reports whether the host's git can read the project's repository. Its first call opens the object store,
// and fetches the sandbox's new commits into the quarantine.
func (r *repository) canRunGit() bool {
	if r.store != nil || r.failure != nil || r.project.refs == nil || r.Err != nil {
		return r.store != nil && r.Err == nil
	}
	var err error
	if r.store, err = openObjects(r.Ctx, filepath.Join(r.options.Path, r.dir)); refused(err) || errors.Is(err, errNoGit) {
		r.failure = errs.Unavailable.Errorf("git cannot read the project's repository: %w", err)
		return false
	}
	r.Fail(err)
	if err != nil {
		return false
	}
	// A ref that only mirrors another may well be broken, and is never looked at.
	needed, known := refs{}, r.project.objects()
	for prefix, side := range map[string]side{"base ": r.base, "sandbox ": r.sandbox} {
		for name, value := range side.refs {
			if _, has := slices.BinarySearch(known, value); !has && !isMirror(name) {
				needed[prefix+name] = value
			}
		}
	}
	if err := r.fetch(needed.objects(), false); errors.Is(err, errs.Corrupt) || errors.Is(err, errs.LimitExceeded) {
		r.failure = err
	} else {
		r.Fail(err)
	}
	return r.Err == nil
}

// canReadCommits reports whether git can read the sandbox's commits too. If not, r.failure says why.
func (r *repository) canReadCommits() bool { return r.canRunGit() && r.failure == nil }

// feed runs git in the project, with the quarantine.
func (r *repository) feed(input io.Reader, args ...string) string {
	if r.Err != nil {
		return ""
	}
	out, err := r.store.git.feed(r.Ctx, input, args...)
	r.Fail(err)
	return out
}

// appliedRefs returns, for each commit that an apply brought, the project's refs on which it was put.
func (s *Sides) appliedRefs() map[string][]string {
	if s.refsByCommit != nil {
		return s.refsByCommit
	}
	s.refsByCommit = map[string][]string{}
	moves, err := s.options.Applied()
	s.Fail(err)
	for _, m := range moves {
		for _, id := range m.Dropped {
			s.refsByCommit[id] = slices.DeleteFunc(s.refsByCommit[id], func(ref string) bool { return ref == m.Ref })
		}
		for _, id := range m.Brought {
			s.refsByCommit[id] = append(s.refsByCommit[id], m.Ref)
		}
	}
	return s.refsByCommit
}

// where describes what a side has checked out, for a message.
func (s side) where() string {
	switch head := s.head(); {
	case s.checkedOut() == detached:
		return "the commit " + short(head) + ", with no branch"
	case head == "":
		return "the branch " + branchName(s.checkedOut()) + ", with no commit"
	default:
		return "the branch " + branchName(s.checkedOut()) + " at " + short(head)
	}
}

func branchName(ref string) string { return strings.TrimPrefix(ref, branches) }

// withLocation formats a message. For a nested repository, it starts with that repository's folder.
func (r *repository) withLocation(format string, args ...any) string {
	if r.dir == "" {
		return fmt.Sprintf(format, args...)
	}
	return "(in " + r.dir + ") " + fmt.Sprintf(format, args...)
}

// An Obstacle is the reason why an apply or a pull cannot be done in the present state of the repositories.
type Obstacle struct {
	Why       string   // names both sides
	Paths     []string // where they conflict, if that is why
	GitRemedy string   // a remedy that uses git, or ""
	Remedies  []Remedy // remedies that use sandbox-mcp's own operations
}

func (o *Obstacle) Error() string { return o.Why }

// A Remedy is an operation that gets past an [Obstacle].
type Remedy int

// The remedies.
const (
	RemedyPull Remedy = iota
	RemedyMarkers
	RemedyBranch
	RemedyNoCommits
)

// maxStored bounds a file of git's that is read whole, such as packed-refs or a reflog.
const maxStored = 64 << 20

// A reader reads the git folders of stored states. Like the reader that it extends, it keeps its first error.
type reader struct {
	*treeedit.Reader

	stashes     map[tree.Hash]string // the newest stash of each git folder
	indexes     map[tree.Hash]*index
	skipApplied bool // movedRefs passes over the branches that an apply set
}

func newReader(ctx context.Context, objects tree.Objects) *reader {
	return &reader{Reader: &treeedit.Reader{Ctx: ctx, Objects: objects}}
}

// text returns a file's content, or "" for anything else.
func (r *reader) text(file tree.Entry) string {
	if file.Kind == tree.File && file.Size > maxStored {
		r.Fail(errs.LimitExceeded.Errorf("git's file %q is larger than %d MiB", file.Name, maxStored>>20))
	}
	return string(r.Content(file, maxStored+1))
}

// export writes a stored file to a path on the host.
func (r *reader) export(path string, file tree.Entry) {
	if r.Err != nil {
		return
	}
	content, err := r.Objects.OpenBlob(r.Ctx, file.Hash)
	r.Fail(err)
	if err != nil {
		return
	}
	defer content.Close()
	r.Fail(os.MkdirAll(filepath.Dir(path), 0o700))
	to, err := os.Create(path)
	r.Fail(err)
	if err != nil {
		return
	}
	_, err = io.Copy(to, content)
	// Git distrusts the entries of an index that are as new as the file.
	r.Fail(errors.Join(err, to.Close(), os.Chtimes(path, time.Time{}, time.Unix(0, file.MTime))))
}

// isGitDir tells a repository's folder from one that merely leads to some, as in .git/modules.
func (r *reader) isGitDir(dir tree.Entry) bool { return r.At(dir, "HEAD").IsLeaf() }

// A writer is a reader that also makes new states.
type writer struct {
	*treeedit.Reader // the one that both of the others use
	reader
	*treeedit.Writer
}

func newWriter(ctx context.Context, batch merge.Batch) *writer {
	w := treeedit.NewWriter(ctx, batch)
	return &writer{w.Reader, reader{Reader: w.Reader}, w}
}

// withObjects returns a folder of git's objects with those of another added. Object files are named for their content,
// so they cannot conflict. Caches that describe just one folder are not copied.
func (w *writer) withObjects(store, other tree.Entry) tree.Entry {
	d := w.Edit(store)
	w.Diff(store, other, func(delta tree.Delta) bool {
		e := delta.New
		if delta.Path == "info" || strings.HasPrefix(e.Name, "multi-pack-index") || strings.HasPrefix(e.Name, "tmp") {
			return false
		}
		if e.Kind == tree.File && !delta.Old.Exists() {
			d.Set(delta.Path, e)
		}
		return e.Kind == tree.Dir
	})
	return d.Done()
}

func (w *writer) withFolder(state tree.Hash, path string, dir tree.Entry) tree.Hash {
	if path == "" {
		return dir.Hash
	}
	d := w.EditState(state)
	d.Set(path, dir)
	return d.Done().Hash
}
