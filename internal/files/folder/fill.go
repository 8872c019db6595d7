package folder

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// A Donor is a folder on this machine that a scan found to be in the state Root. [Fill] copies files from it where
// it can, which is faster than unpacking them, and shares blocks on file systems that allow it.
type Donor struct {
	Path  string
	Root  tree.Hash
	Since int64    // see [Snapshot]
	Held  []uint64 // likewise

	scanned *node // may be nil; a copy shares its listings, and need not decode its own
}

// Donor returns the scanned folder as a donor of root, which is the state that was stored of it.
func (s *Snapshot) Donor(root tree.Hash) Donor {
	return Donor{Path: s.index.path, Root: root, Since: s.Since, Held: s.Held, scanned: s.root}
}

// FillOptions say what to fill a folder with.
type FillOptions struct {
	Root     tree.Hash
	Objects  tree.Objects            // must be safe for parallel use
	Donor    *Donor                  // may be nil
	Caches   []string                // paths that the state lacks, to copy from the donor as they are now
	Spare    Spare                   // is used up; the caller removes what is left of it
	Progress func(done, total int64) // in entries, from several goroutines; may be nil
}

// Fill makes an empty folder, which nothing else uses yet, equal to a state, times included. It returns
// an index of the folder that need not read any of it again. Git's indexes are refreshed as by [Index.RefreshGit].
func Fill(ctx context.Context, path string, options FillOptions) (*Index, error) {
	old := options.Spare.moveTree(path)
	f, err := newFiller(path, options)
	if err != nil {
		return nil, err
	}
	defer f.close()
	x, err := f.run(ctx, old)
	if err != nil {
		return nil, err
	}
	git := refresh{at: cursor{access: f.to}, earlier: func(string) gitIndex { return gitIndex{} }, origin: f.origin}
	if f.from != nil {
		git.root, git.earlier = options.Donor.Path, f.from.readGitFile
	}
	_ = git.run(x.root) // Git mends a stale index by itself.
	distrustRecent(x.root, x.now())
	return x, nil
}

// distrustRecent clears the stamps that are so recent that a write made now might not change them.
func distrustRecent(n *node, now int64) {
	for i := range n.slots {
		if s := &n.slots[i]; s.dir != nil {
			distrustRecent(s.dir, now)
		} else {
			s.stamp = s.trusted(now)
		}
	}
}

// fillWorkers is how many goroutines share a copy. It may exceed the cores, because creating a file can wait for the disk.
const fillWorkers = 8

type filler struct {
	FillOptions
	path        string
	to, from    *access             // from is nil without a donor
	cachesIn    map[string][]string // the names of the caches in each folder
	pool        *workerPool
	done        atomic.Int64
	total       int64
	fail        context.CancelCauseFunc // keeps the first error, and stops the rest
	donorStamps sync.Map                // for each *node, a []stamp: of the donor's file that each entry is a copy of
}

func newFiller(path string, options FillOptions) (*filler, error) {
	to, err := openAccess(path, 0)
	if err != nil {
		return nil, err
	}
	f := &filler{FillOptions: options, path: path, to: to, cachesIn: map[string][]string{}, pool: newWorkerPool(fillWorkers)}
	if options.Donor != nil {
		f.from, _ = openAccess(options.Donor.Path, 0) // The store has the files too.
	}
	for _, cache := range options.Caches {
		if dir, name := tree.Split(cache); f.from != nil && tree.ValidPath(cache) {
			f.cachesIn[dir] = append(f.cachesIn[dir], name)
		}
	}
	return f, nil
}

func (f *filler) close() {
	f.to.close()
	if f.from != nil {
		f.from.close()
	}
}

// run fills the folder. If that came from a spare, old is its listing.
func (f *filler) run(ctx context.Context, old *node) (*Index, error) {
	top, err := tree.Load(ctx, f.Objects, f.Root)
	if err != nil {
		return nil, err
	}
	_, f.total = top.Totals()
	from := donorFolder{fd: -1}
	if f.from != nil {
		from = donorFolder{fd: f.from.root, hash: f.Donor.Root, scanned: f.Donor.scanned}
	}
	x := NewOwnIndex(f.path)
	ctx, f.fail = context.WithCancelCause(ctx)
	defer f.fail(nil)
	x.root, x.unsaved = f.folder(ctx, target{fd: f.to.root, reused: old != nil, old: old}, f.Root, from), true
	return x, context.Cause(ctx)
}

func (f *filler) origin(n *node, i int) stamp {
	donorStamps, _ := f.donorStamps.Load(n)
	return donorStamps.([]stamp)[i] //nolint:forcetypeassert // Every node has one.
}

// A donorFolder is the donor's folder at the same path, or has the descriptor -1.
type donorFolder struct {
	fd      int
	hash    tree.Hash
	scanned *node // may be nil
}

// A target is a folder to fill.
type target struct {
	fd      int
	path    string
	inRepo  bool  // it is in a checkout
	reused  bool  // it came from a spare, and so is not empty
	old     *node // its listing in the spare's index, or nil
	oldTime int64 // its modification time there
}

// folder fills one folder. It reports errors through f.fail.
func (f *filler) folder(ctx context.Context, to target, hash tree.Hash, from donorFolder) *node {
	entries, err := f.load(ctx, hash, to.old, from.scanned)
	donorEntries := entries
	if err == nil && from.fd >= 0 && from.hash != hash {
		donorEntries, err = f.load(ctx, from.hash, to.old, from.scanned)
	}
	f.check(err)
	n := &node{entries: entries, slots: make([]slot, len(entries)), hash: hash, sealed: true}
	kept := make([]bool, len(entries))
	if to.reused {
		kept, err = f.Spare.prune(to, n)
		f.check(pathError("update", to.path, err))
	}
	to.inRepo = to.inRepo || entries.Find(".git").Exists()
	donorStamps := make([]stamp, len(entries))
	f.donorStamps.Store(n, donorStamps)
	var tasks taskGroup
	for i := 0; i < len(entries) && ctx.Err() == nil; i++ {
		e, made := entries[i], &n.slots[i]
		switch {
		case e.Kind == tree.Dir:
			sub := target{path: tree.Join(to.path, e.Name), inRepo: to.inRepo, reused: kept[i], old: to.old.sub(e.Name)}
			if sub.old != nil {
				sub.oldTime = to.old.entries.Find(e.Name).MTime
			}
			f.share(&tasks, func() (err error) {
				made.dir, err = f.subfolder(ctx, to.fd, sub, e, from, donorEntries.Find(e.Name))
				return err
			})
		case kept[i] && to.inRepo:
			donorStamps[i] = f.donorStamp(e, from.fd, donorEntries.Find(e.Name))
		case kept[i]:
		case e.Kind == tree.Link:
			f.check(pathError("link", tree.Join(to.path, e.Name), writeLink(to.fd, e.Name, e)))
		default:
			made.stamp, donorStamps[i], err = f.file(ctx, to.fd, e, from.fd, donorEntries.Find(e.Name))
			f.check(pathError("write", tree.Join(to.path, e.Name), err))
		}
	}
	f.check(f.caches(ctx, to, entries))
	f.pool.wait(&tasks)
	if f.Progress != nil && ctx.Err() == nil {
		f.Progress(f.done.Add(int64(len(entries))), f.total)
	}
	return n
}

// load returns a tree. It need not read the store if one of known, which may be nil, is the same.
func (f *filler) load(ctx context.Context, hash tree.Hash, known ...*node) (tree.Tree, error) {
	for _, n := range known {
		if n != nil && n.hash == hash {
			return n.entries, nil
		}
	}
	return tree.Load(ctx, f.Objects, hash)
}

// share gives work to an idle worker, or else does it.
func (f *filler) share(tasks *taskGroup, work func() error) {
	if f.pool.reserve() {
		f.pool.start(tasks, func() { f.check(work()) })
	} else {
		f.check(work())
	}
}

func (f *filler) check(err error) {
	if err != nil {
		f.fail(err)
	}
}

func (f *filler) subfolder(ctx context.Context, parent int, to target, e tree.Entry, donor donorFolder, donorEntry tree.Entry) (n *node, _ error) {
	from := donorFolder{fd: -1, hash: donorEntry.Hash, scanned: donor.scanned.sub(e.Name)}
	if donor.fd >= 0 && donorEntry.Kind == tree.Dir {
		if sub, err := openAt(donor.fd, e.Name, dirFlags, 0); err == nil {
			defer unix.Close(sub)
			// A folder that changed since the scan may be another one, renamed.
			if _, ok := f.unchanged(sub); ok {
				from.fd = sub
			}
		}
	}
	err := to.make(parent, e, func(to target) { n = f.folder(ctx, to, e.Hash, from) })
	return n, err
}

// make creates and opens the folder, has it filled, and then gives it the time and mode of e.
func (t target) make(parent int, e tree.Entry, fill func(target)) (err error) {
	if !t.reused {
		if err := unix.Mkdirat(parent, e.Name, toWrite); err != nil {
			return pathError("mkdir", t.path, err)
		}
	}
	if t.fd, err = openAt(parent, e.Name, dirFlags, 0); err != nil {
		return pathError("open", t.path, err)
	}
	defer unix.Close(t.fd)
	fill(t)
	if err := setTime(parent, e.Name, e.MTime); err != nil {
		return pathError("touch", t.path, err)
	}
	return pathError("chmod", t.path, unix.Fchmod(t.fd, e.Mode))
}

func (f *filler) unchanged(fd int) (unix.Stat_t, bool) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return st, err == nil && f.Donor.unchanged(&st)
}

func (d *Donor) unchanged(st *unix.Stat_t) bool {
	return stampOf(st).predates(d.Since) && !slices.Contains(d.Held, st.Ino)
}

// holds reports whether the file with the status st is still the one that the scan saw as e.
func (d *Donor) holds(e tree.Entry, st *unix.Stat_t) bool {
	return d.unchanged(st) && kindOf(st) == tree.File && st.Size == e.Size && st.Mtim.Nano() == e.MTime
}

// donorStamp returns the stamp of the donor's file if that has the content of e, and otherwise the zero stamp.
func (f *filler) donorStamp(e tree.Entry, donor int, donorEntry tree.Entry) stamp {
	if donor < 0 || donorEntry.Kind != tree.File || donorEntry.Hash != e.Hash {
		return stamp{}
	}
	st, err := statAt(donor, e.Name)
	if err != nil || !f.Donor.holds(donorEntry, &st) {
		return stamp{}
	}
	return stampOf(&st)
}

func (f *filler) file(ctx context.Context, dir int, e tree.Entry, donor int, donorEntry tree.Entry) (made, copied stamp, err error) {
	if donor >= 0 && donorEntry.Kind == tree.File && donorEntry.Hash == e.Hash {
		if made, copied, ok := f.copyFromDonor(dir, e, donor, donorEntry); ok {
			return made, copied, nil
		}
	}
	blob, err := f.Objects.OpenBlob(ctx, e.Hash)
	if err != nil {
		return stamp{}, stamp{}, err
	}
	defer blob.Close()
	made, err = writeFile(dir, e.Name, e, blob, false)
	return made, stamp{}, err
}

// copyFromDonor copies the donor's file. It keeps the copy only if, after copying, the donor's file is still as the
// scan saw it.
func (f *filler) copyFromDonor(dir int, e tree.Entry, donor int, donorEntry tree.Entry) (made, copied stamp, ok bool) {
	fd, err := openAt(donor, e.Name, fileFlags, 0)
	if err != nil {
		return stamp{}, stamp{}, false
	}
	defer unix.Close(fd)
	from := &source{fd: fd, left: e.Size}
	if e.Size > bufferSize {
		st, _ := f.unchanged(fd)
		from.sparse = sparse(&st)
	}
	made, err = writeFile(dir, e.Name, e, from, false)
	if err != nil {
		return stamp{}, stamp{}, false
	}
	st, ok := f.unchanged(fd)
	if !ok || !f.Donor.holds(donorEntry, &st) {
		_ = unix.Unlinkat(dir, e.Name, 0) // If it stays, writing it afresh fails.
		return stamp{}, stamp{}, false
	}
	return made, stampOf(&st), true
}

// caches copies the donor's caches that lie directly in a folder with these entries.
func (f *filler) caches(ctx context.Context, to target, entries tree.Tree) error {
	names := slices.DeleteFunc(f.cachesIn[to.path], func(name string) bool { return entries.Find(name).Exists() })
	if len(names) == 0 {
		return nil
	}
	from, err := f.from.dir(to.path)
	if err != nil {
		return unlessUnreadable(to.path, err)
	}
	defer unix.Close(from)
	f.copyNames(ctx, from, to, names, 0)
	return nil
}

// copyNames copies entries of the donor's folder as they are now, with all beneath them. It passes over what it cannot
// read, and reports errors through f.fail.
func (f *filler) copyNames(ctx context.Context, from int, to target, names []string, depth int) {
	var tasks taskGroup
	for i := 0; i < len(names) && ctx.Err() == nil && depth < tree.MaxDepth; i++ {
		name := names[i]
		st, err := statAt(from, name)
		switch e := entryOf(name, &st); e.Kind {
		case tree.Dir:
			f.share(&tasks, func() error { return f.copyFolder(ctx, from, to, e, depth) })
		case tree.Link:
			if e.Target, err = readLink(from, name); err == nil {
				err = writeLink(to.fd, name, e)
			}
		case tree.File:
			if !f.Spare.TakeCacheFile(st.Ino, st.Ctim.Nano(), to.fd, name) {
				err = f.copyFile(from, to.fd, name)
			}
		default:
		}
		f.check(unlessUnreadable(tree.Join(to.path, name), err))
	}
	f.pool.wait(&tasks)
}

func (f *filler) copyFolder(ctx context.Context, donor int, parent target, e tree.Entry, depth int) error {
	to := target{path: tree.Join(parent.path, e.Name)}
	from, err := openAt(donor, e.Name, dirFlags, 0)
	if err != nil {
		return unlessUnreadable(to.path, err)
	}
	defer unix.Close(from)
	names, err := readNames(from, 0)
	if err != nil {
		return unlessUnreadable(to.path, err)
	}
	return to.make(parent.fd, e, func(to target) { f.copyNames(ctx, from, to, names, depth+1) })
}

func (f *filler) copyFile(from, to int, name string) error {
	fd, st, err := f.from.file(from, name)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_, err = writeFile(to, name, entryOf(name, &st), newSource(fd, &st), false)
	return err
}

// unlessUnreadable drops an error which says that a cache's file has gone, was cut short or may not be read.
func unlessUnreadable(path string, err error) error {
	if gone(err) || errors.Is(err, fs.ErrPermission) || errors.Is(err, errShrank) {
		return nil
	}
	return pathError("copy", path, err)
}
