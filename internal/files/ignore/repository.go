package ignore

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

const (
	maxTextFile = 1 << 20   // an ignore file, a configuration or a pointer
	maxPatterns = 8 << 20   // all the ignore files of one [Repo]
	maxRules    = 20_000    // that apply in one folder
	maxIndex    = 256 << 20 // enough for a million files
)

// A repository is the top one, a nested one or a submodule.
type repository struct {
	dir             string
	gitDir          string // "" if there is none within reach
	fold            bool
	exclude, global *Patterns
	index           *gitindex.Index
	indexRead       bool
}

// relative returns path as seen from dir, in the form that patterns and the index are matched against.
func (p *repository) relative(dir, path string) string {
	if dir != "" {
		path = path[len(dir)+1:]
	}
	if p.fold {
		return lower(path)
	}
	return path
}

func (r *Repo) openRepository(dir string) *repository {
	repo := &repository{dir: dir, gitDir: tree.Join(dir, ".git")}
	if r.stat(repo.gitDir).Kind != tree.Dir {
		repo.gitDir = r.follow(dir, repo.gitDir)
	}
	if repo.gitDir != "" {
		common := r.follow(repo.gitDir, repo.gitDir+"/commondir")
		if common == "" {
			common = repo.gitDir
		}
		repo.fold = r.load(common+"/config", asConfig, false).ignoreCase
		repo.exclude = r.loadWithinLimit(new(scope), common+"/info/exclude", repo.fold)
	}
	repo.global = compile(r.options.Global, repo.fold)
	return repo
}

// follow returns the path that a file points to from dir, or "" unless that stays inside the root.
func (r *Repo) follow(dir, file string) string {
	pointer := r.load(file, asPointer, false).pointer
	if target := path.Join(dir, pointer); pointer != "" && !path.IsAbs(pointer) && tree.ValidPath(target) {
		return target
	}
	return ""
}

func (r *Repo) index(repo *repository) *gitindex.Index {
	if repo.indexRead {
		return repo.index
	}
	repo.indexRead, repo.index = true, &gitindex.Index{}
	if repo.gitDir == "" || !r.stat(repo.gitDir+"/index").Exists() {
		return repo.index
	}
	repo.index = r.load(repo.gitDir+"/index", asIndex, repo.fold).index
	if shared := repo.index.SharedFile(); shared != "" {
		repo.index = repo.index.Joined(r.load(repo.gitDir+"/"+shared, asIndex, repo.fold).index, folding(repo.fold))
	}
	return repo.index
}

func (r *Repo) stat(path string) tree.Entry {
	e, err := r.files.Stat(path)
	r.note(err)
	return e
}

func (r *Repo) note(err error) {
	if r.err == nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		r.err = err
	}
}

func (r *Repo) exceedLimit(path string) {
	if r.limitErr == nil {
		r.limitErr = errs.LimitExceeded.Errorf("cannot tell which files are ignored: %q is past the limits for ignore files (%d MiB each, %d MiB in all, %d rules for a folder); "+
			"shorten it. If it came from the project, shorten it there and start a new sandbox; `sandbox-mcp cp` copies work out of this one", path, maxTextFile>>20, maxPatterns>>20, maxRules)
	}
}

// load parses a file. One that is missing, too large or unreadable gives the zero value.
func (r *Repo) load(path string, as role, fold bool) parsed {
	e, limit := r.stat(path), int64(maxTextFile)
	switch as {
	case asIndex:
		limit = maxIndex
	case asPatterns:
		limit = min(limit, maxPatterns-r.patterns)
	}
	if e.Kind == tree.File && e.Size > limit && as == asPatterns {
		r.exceedLimit(path)
	}
	if e.Kind != tree.File || e.Size > limit {
		return parsed{}
	}
	if as == asPatterns {
		r.patterns += e.Size
	}
	key := cacheKey{e.Hash, as, fold}
	if p, ok := r.options.Cache.get(key); ok {
		return p
	}
	data, err := r.read(path, e, limit)
	r.note(err)
	if err != nil || int64(len(data)) > limit {
		return parsed{}
	}
	p := parse(data, as, fold)
	// A real file may have changed since its hash was taken.
	if r.options.Cache != nil && e.Hash != (tree.Hash{}) && tree.Sum(data) == e.Hash {
		r.options.Cache.put(key, p, e.Size)
	}
	return p
}

func (r *Repo) read(path string, e tree.Entry, limit int64) ([]byte, error) {
	file, err := r.files.Open(path, e)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit+1))
}

func parse(data []byte, as role, fold bool) parsed {
	switch as {
	case asPatterns:
		return parsed{patterns: compile(Lines(data), fold)}
	case asIndex:
		return parsed{index: gitindex.Parse(data, folding(fold))}
	case asConfig:
		return parsed{ignoreCase: ignoresCase(string(data))}
	default:
		return parsed{pointer: strings.TrimRight(strings.TrimPrefix(string(data), "gitdir: "), "\r\n")}
	}
}

// folding returns what an index must do to its paths, or nil.
func folding(fold bool) func(string) string {
	if fold {
		return lower
	}
	return nil
}

// ignoresCase finds core.ignoreCase in the form that git writes it.
func ignoresCase(config string) (on bool) {
	inCore := false
	for line := range strings.Lines(lower(config)) {
		line = strings.Join(strings.Fields(line), "")
		if strings.HasPrefix(line, "[") {
			inCore = line == "[core]"
		} else if key, value, _ := strings.Cut(line, "="); inCore && key == "ignorecase" {
			on = value == "true" || value == "yes" || value == "on" || value == "1" || line == key
		}
	}
	return on
}

// Files is the folder that a [Repo] reads its rules from.
type Files interface {
	// Stat describes what is at path, and does not follow a link there. Only Kind, Size and Hash
	// count, and Hash is zero if it is unknown. A path that does not exist gives the zero Entry.
	Stat(path string) (tree.Entry, error)

	// Open streams the file for which Stat gave e.
	Open(path string, e tree.Entry) (io.ReadCloser, error)
}

// Stored returns the files of a stored state, for as long as ctx lasts.
func Stored(ctx context.Context, objects tree.Objects, root tree.Hash) Files {
	return stored{ctx, objects, root}
}

type stored struct {
	ctx     context.Context
	objects tree.Objects
	root    tree.Hash
}

func (s stored) Stat(path string) (tree.Entry, error) {
	return tree.Lookup(s.ctx, s.objects, s.root, path)
}

func (s stored) Open(_ string, e tree.Entry) (io.ReadCloser, error) {
	return s.objects.OpenBlob(s.ctx, e.Hash)
}

// Folder returns the files of a real folder. Nothing outside it is read.
func Folder(root *os.Root) Files { return folder{root} }

type folder struct{ root *os.Root }

func (f folder) Stat(path string) (tree.Entry, error) {
	info, err := f.root.Lstat(path)
	switch {
	case errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EMFILE) || errors.Is(err, fs.ErrClosed):
		return tree.Entry{}, err
	case err == nil && info.IsDir():
		return tree.Entry{Kind: tree.Dir}, nil
	case err == nil && info.Mode().IsRegular():
		return tree.Entry{Kind: tree.File, Size: info.Size()}, nil
	default:
		// Git, too, passes over rules that it cannot reach.
		return tree.Entry{}, nil
	}
}

func (f folder) Open(path string, _ tree.Entry) (io.ReadCloser, error) {
	// The file may have become a pipe since Stat, which would block both the open and a read.
	file, err := f.root.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fs.ErrNotExist, file.Close())
	}
	return file, nil
}
