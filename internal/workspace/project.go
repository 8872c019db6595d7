package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/filename"
	"sandbox-mcp/internal/watch"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A Project is the user's folder. All workspaces that were made from it share one. It is safe for parallel use.
type Project struct {
	path    string
	knownAs string // see [Project.KnownAs]
	cache   string // the folder for saved indexes, or ""
	records record.Store

	ignoresForm func() bool // its file system takes all Unicode forms of a name for one

	mu        sync.Mutex
	sanitizer *gitrepo.Sanitizer
	indexes   map[string]*folder.Index // of the project, and of git folders outside it
	scans     int
	rules     folder.Rules // of the last scan
	server    *scanServer  // nil unless this process answers others
	closed    bool

	sharedEnvFiles atomic.Pointer[[]string]
}

// NewProject returns the project at path. It keeps what speeds up scans in the folder cache, unless that is "".
func NewProject(path, cache string, records record.Store) *Project {
	return &Project{
		path: path, knownAs: path, cache: cache, records: records, sanitizer: gitrepo.NewSanitizer(path), indexes: map[string]*folder.Index{},
		ignoresForm: sync.OnceValue(func() bool { return filename.IgnoresForm(path) }),
	}
}

// KnownAs names the project in the store by an id that stays when its folder moves, instead of by its path.
// Call it before any other method.
func (p *Project) KnownAs(id string) *Project {
	p.knownAs = id
	return p
}

func (p *Project) id() string { return tree.Sum([]byte(p.knownAs)).String()[:32] }

// Close stops watching, and saves the indexes, so that the next process need not read every file again.
func (p *Project) Close() {
	p.stopSharing()
	p.mu.Lock()
	defer p.mu.Unlock()
	for path, index := range p.indexes {
		index.Close()
		p.saveIndex(context.Background(), path)
	}
}

func (p *Project) saveIndex(ctx context.Context, path string) {
	if p.cache != "" && os.MkdirAll(p.cache, 0o700) == nil {
		_ = p.indexes[path].Save(ctx, p.cacheFile(path)) // Only a cache.
	}
}

func (p *Project) cacheFile(path string) string {
	return filepath.Join(p.cache, tree.Sum([]byte(path)).String()[:32])
}

func (p *Project) index(path string) *folder.Index {
	index := p.indexes[path]
	if index == nil {
		index = folder.NewIndex(path)
		if p.cache != "" {
			index.Load(p.cacheFile(path))
		}
		p.indexes[path] = index
	}
	return index
}

// scanFolder scans the project, or a git folder outside it. It starts watching only after a few scans, since a
// short-lived process would gain nothing by it. The caller holds p.mu.
func (p *Project) scanFolder(ctx context.Context, path string, options folder.ScanOptions) (*folder.Snapshot, error) {
	options.Watch, options.Processes = p.scans >= unwatchedScans, watch.AllProcesses
	if path == p.path {
		p.scans, p.rules = p.scans+1, options.Rules
	} else {
		options.Rules.Exclude, options.Rules.Caches = nil, nil
	}
	index := p.index(path)
	readsAll := index.Last() == nil
	snapshot, err := index.Scan(ctx, options)
	if err == nil && readsAll {
		p.saveIndex(ctx, path) // Another process may start long before this one ends.
	}
	return snapshot, err
}

// A projectScan is the project as a sandbox gets it: with its git folder inside it, and without git's credentials.
type projectScan struct {
	root   tree.Hash
	donor  folder.Donor
	hidden []folder.Hidden

	warnings    []string // where git will not work
	tornNotices []string // a notice, if some files kept changing while they were read
}

type projectScanOptions struct {
	rules    folder.Rules
	known    tree.Hash     // a stored state that is likely to be similar, or zero
	written  *journalEntry // a write whose spelling of names the result must have, or nil
	depth    folder.Depth
	reread   []string // see [folder.ScanOptions]
	steady   bool     // look again if files change during the scan
	lazy     bool     // store a file only when it is needed; the batch must be a lazyBatch
	progress func(done, total int64)
}

// scanInto scans the project, and stores its files in the batch.
func (p *Project) scanInto(ctx context.Context, batch checkpoint.Batch, options projectScanOptions) (projectScan, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var changing []string
	store := func(ctx context.Context, path string, known tree.Hash) (projectScan, error) {
		how := folder.ScanOptions{Rules: options.rules, Depth: options.depth, Reread: options.reread, Progress: options.progress}
		if options.steady {
			how.Steady = &folder.Steady{}
		}
		if !options.lazy {
			how.Blobs = p.sink(batch, path)
		}
		// The user's programs cannot be paused, so a steady scan is repeated once if files changed during it.
		for try := 1; ; try++ {
			snapshot, err := p.scanFolder(ctx, path, how)
			if err != nil {
				return projectScan{}, err
			}
			root, changed, err := addScan(ctx, batch, snapshot, known, options)
			if err == nil && options.steady && try == 1 && len(changed) > 0 && len(snapshot.Changing) == 0 {
				continue
			}
			changing = slices.Concat(changing, snapshot.Changing, changed)
			return projectScan{root: root, donor: snapshot.Donor(root), hidden: snapshot.Hidden()}, err
		}
	}
	if options.known == (tree.Hash{}) {
		options.known = tree.Empty
	}
	result, err := store(ctx, p.path, options.known)
	if err != nil {
		return projectScan{}, err
	}
	if p.ignoresForm() {
		known := []tree.Entry{treeedit.Folder(options.known)}
		if options.written != nil {
			known = []tree.Entry{treeedit.Folder(options.written.To), treeedit.Folder(options.written.From)}
		}
		files := treeedit.NewWriter(ctx, batch)
		result.root, result.hidden = p.respell(files, "", treeedit.Folder(result.root), known).Hash, inBothForms(result.hidden)
		if files.Err != nil {
			return projectScan{}, files.Err
		}
	}
	result.root, err = p.sanitizer.Sanitize(ctx, batch, result.root, func(ctx context.Context, path string) (tree.Hash, error) {
		outside, err := store(ctx, path, tree.Empty)
		return outside.root, err
	})
	if err == nil {
		result.root, err = p.sanitizer.MarkExcluded(ctx, batch, result.root, options.rules.Exclude)
	}
	result.warnings = p.sanitizer.Warnings()
	if len(changing) > 0 {
		slices.Sort(changing)
		result.tornNotices = []string{fmt.Sprintf("These files of the project kept changing while they were read, so the sandbox's copies may be torn: %s. "+
			"Pull again once the program that writes them has stopped.", listPaths(slices.Compact(changing)))}
	}
	return result, err
}

// sink returns what stores the files that a scan of path reads. The caller holds p.mu.
func (p *Project) sink(batch checkpoint.Batch, path string) folder.BlobSink {
	if p.index(path).Last() == nil {
		return batch.PutFirst
	}
	// With an index, a scan reads only the files that have changed.
	return func(ctx context.Context, r io.Reader, _ int64) (tree.Hash, int64, error) {
		return batch.PutBlob(ctx, r)
	}
}

// addScan is ingest for a scan of the user's folder.
func addScan(ctx context.Context, batch checkpoint.Batch, snapshot *folder.Snapshot, known tree.Hash, options projectScanOptions) (_ tree.Hash, changed []string, _ error) {
	if lazy, ok := batch.(*lazyBatch); ok && options.lazy {
		// If git is at work just now, ingest takes its files as they come.
		if err := lazy.add(ctx, snapshot, known, options.steady); !errors.Is(err, errProjectChanged) {
			return snapshot.Root, nil, err
		}
	}
	return ingest(ctx, batch, snapshot, snapshot.Root, known, options.rules, nil)
}

// write changes the project's files. If one of them has changed since it was scanned, that is a conflict.
func (p *Project) write(ctx context.Context, change rewrite) error {
	p.mu.Lock()
	index := p.index(p.path)
	p.mu.Unlock()
	to, err := index.Edit(ctx)
	if err != nil {
		return err
	}
	defer to.Close()
	if err = change.stage(ctx, to); err == nil {
		err = to.Commit()
	}
	if changed, ok := errors.AsType[*folder.ChangedError](err); ok {
		return conflict([]string{changed.Path}, "the project changed while it was being written, so nothing was; try again")
	}
	if errors.Is(err, os.ErrPermission) {
		return errs.Unavailable.Errorf("%w; make it writable in the project and try again", err)
	}
	return err
}

// scanProject brings the base up to date, and calls readProject.
func (t *txn) scanProject(ctx context.Context, options projectScanOptions) (projectScan, error) {
	if err := t.updateBase(ctx); err != nil {
		return projectScan{}, err
	}
	return t.readProject(ctx, options)
}

// readProject makes the project readable through the txn's batch. It sets the rules and the known state itself.
func (t *txn) readProject(ctx context.Context, options projectScanOptions) (projectScan, error) {
	options.rules, options.known = t.rules, t.head.Base
	if options.lazy {
		t.batch = makeLazy(t.batch)
	}
	return t.project.scanInto(ctx, t.batch, options)
}

// lockProject locks the project and runs a steady scan of it, so that no other apply is half written in the result.
func (t *txn) lockProject(ctx context.Context, options projectScanOptions) (_ *projectScan, unlock func(), _ error) {
	unlock, err := t.project.lock(ctx, t.Store, t.rules)
	if err != nil {
		return nil, nil, err
	}
	options.steady = true
	project, err := t.scanProject(ctx, options)
	if err != nil {
		unlock()
		return nil, nil, err
	}
	return &project, unlock, nil
}

// maxReread is how many files an apply reads again in the project. For more, a full scan is as quick.
const maxReread = 1000

// lockProjectForApply is lockProject at the cost of what changed. A mapping or a hard link can change a file of the
// user's without an event, so it reads each file that the sandbox has changed or deleted, and trusts events for the rest.
func (t *txn) lockProjectForApply(ctx context.Context) (_ *projectScan, unlock func(), _ error) {
	options := projectScanOptions{depth: folder.Events, lazy: true}
	err := tree.Diff(ctx, t.batch, t.head.Base, t.present, func(d tree.Delta) error {
		switch {
		case !d.Old.Exists() || tree.InGit(d.Path):
			return fs.SkipDir
		case len(options.reread) == maxReread:
			return fs.SkipAll
		case d.Old.Kind == tree.File && !d.Old.Same(d.New):
			options.reread = append(options.reread, d.Path)
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		options.depth, options.reread = folder.Full, nil
	} else if err != nil {
		return nil, nil, err
	}
	return t.lockProject(ctx, options)
}

// NewEnvReader returns a reader of the project's .env files, for [Project.LastScan].
func (p *Project) NewEnvReader() *envfile.Reader {
	return &envfile.Reader{Root: p.path, Open: func(path string) (io.ReadCloser, error) {
		return os.OpenFile(filepath.Join(p.path, path), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	}}
}

// LastScan returns the result of the last scan of the project. It is nil before the first scan, and during any.
func (p *Project) LastScan() *folder.Snapshot {
	if !p.mu.TryLock() {
		return nil
	}
	defer p.mu.Unlock()
	if index := p.indexes[p.path]; index != nil {
		return index.Last()
	}
	return nil
}

// Scan returns what the project holds now.
func (p *Project) Scan(ctx context.Context, rules folder.Rules) (*folder.Snapshot, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.scanFolder(ctx, p.path, folder.ScanOptions{Rules: rules})
}

// storedSecrets returns the secret values in a stored file, if it is an ignored .env file. An old state may hold values
// that are no longer in any present file, and that the caller thus would not know to mask.
func storedSecrets(ctx context.Context, objects tree.Objects, ignored ignore.Sides, path string, e tree.Entry) ([]string, error) {
	if _, name := tree.Split(path); e.Kind != tree.File || !envfile.IsName(name) || !ignored.Ignored(path, false) {
		return nil, nil
	}
	files := treeedit.Reader{Ctx: ctx, Objects: objects}
	content := files.Content(e, envfile.MaxSize)
	return envfile.Secrets(content), files.Err
}

// findSecrets sets Secrets from both versions of each changed .env file.
func (d *Difference) findSecrets(ctx context.Context, ignored ignore.Sides) error {
	for _, delta := range d.deltas {
		for _, e := range []tree.Entry{delta.Old, delta.New} {
			secrets, err := storedSecrets(ctx, d.objects, ignored, delta.Path, e)
			if err != nil {
				return err
			}
			d.Secrets = append(d.Secrets, secrets...)
		}
	}
	return nil
}

// unwatchedScans is how many scans a process makes before it starts to watch, since a short-lived one gains nothing.
const unwatchedScans = 3

// watch starts watching the project now.
func (p *Project) watch(ctx context.Context, rules folder.Rules) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.scans = max(p.scans, unwatchedScans)
	_, _, _ = p.scanForFingerprint(ctx, rules) // The next scan meets the same failure.
}
