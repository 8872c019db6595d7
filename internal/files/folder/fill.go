package folder

import (
	"context"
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
}

// FillOptions say what to fill a folder with.
type FillOptions struct {
	Root     tree.Hash
	Objects  tree.Objects            // must be safe for parallel use
	Donor    *Donor                  // may be nil
	Progress func(done, total int64) // in entries, from several goroutines; may be nil
}

// Fill makes an empty folder, which nothing else uses yet, equal to a state, times included. It returns
// an index of the folder that need not read any of it again. Git's indexes are refreshed as by [Index.RefreshGit].
func Fill(ctx context.Context, path string, options FillOptions) (*Index, error) {
	to, err := openAccess(path, 0)
	if err != nil {
		return nil, err
	}
	defer to.close()
	top, err := tree.Load(ctx, options.Objects, options.Root)
	if err != nil {
		return nil, err
	}
	f := &filler{FillOptions: options, pool: newWorkerPool()}
	_, f.total = top.Totals()
	from := donorFolder{fd: -1}
	git := refresh{at: cursor{access: to}, earlier: func(string) gitIndex { return gitIndex{} }, origin: f.origin}
	if options.Donor != nil {
		if a, err := openAccess(options.Donor.Path, 0); err == nil {
			defer a.close()
			from = donorFolder{fd: a.root, hash: options.Donor.Root}
			git.root, git.earlier = options.Donor.Path, a.readGitFile
		}
	}
	x := NewOwnIndex(path)
	ctx, f.fail = context.WithCancelCause(ctx)
	defer f.fail(nil)
	x.root = f.folder(ctx, to.root, "", options.Root, from)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	_ = git.run(x.root) // Git mends a stale index by itself.
	distrustRecent(x.root, x.now())
	x.unsaved = true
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

type filler struct {
	FillOptions
	pool        *workerPool
	done        atomic.Int64
	total       int64
	fail        context.CancelCauseFunc // keeps the first error, and stops the rest
	donorStamps sync.Map                // for each *node, a []stamp: of the donor's file that each entry is a copy of
}

func (f *filler) origin(n *node, i int) stamp {
	donorStamps, _ := f.donorStamps.Load(n)
	return donorStamps.([]stamp)[i] //nolint:forcetypeassert // Every node has one.
}

// A donorFolder is the donor's folder at the same path, or has the descriptor -1.
type donorFolder struct {
	fd   int
	hash tree.Hash
}

// folder fills one folder. It reports errors through f.fail.
func (f *filler) folder(ctx context.Context, fd int, path string, hash tree.Hash, from donorFolder) *node {
	entries, err := tree.Load(ctx, f.Objects, hash)
	donorEntries := entries
	if err == nil && from.fd >= 0 && from.hash != hash {
		donorEntries, err = tree.Load(ctx, f.Objects, from.hash)
	}
	f.check(err)
	n := &node{entries: entries, slots: make([]slot, len(entries)), hash: hash, sealed: true}
	donorStamps := make([]stamp, len(entries))
	f.donorStamps.Store(n, donorStamps)
	var tasks taskGroup
	for i := 0; i < len(entries) && ctx.Err() == nil; i++ {
		e, at, made := entries[i], tree.Join(path, entries[i].Name), &n.slots[i]
		switch e.Kind {
		case tree.Dir:
			work := func() {
				var err error
				made.dir, err = f.subfolder(ctx, fd, at, e, from.fd, donorEntries.Find(e.Name))
				f.check(err)
			}
			if f.pool.reserve() {
				f.pool.start(&tasks, work)
			} else {
				work()
			}
		case tree.Link:
			f.check(pathError("link", at, writeLink(fd, e.Name, e)))
		default:
			made.stamp, donorStamps[i], err = f.file(ctx, fd, e, from.fd, donorEntries.Find(e.Name))
			f.check(pathError("write", at, err))
		}
	}
	f.pool.wait(&tasks)
	if f.Progress != nil && ctx.Err() == nil {
		f.Progress(f.done.Add(int64(len(entries))), f.total)
	}
	return n
}

func (f *filler) check(err error) {
	if err != nil {
		f.fail(err)
	}
}

func (f *filler) subfolder(ctx context.Context, parent int, path string, e tree.Entry, donor int, donorEntry tree.Entry) (*node, error) {
	if err := unix.Mkdirat(parent, e.Name, toWrite); err != nil {
		return nil, pathError("mkdir", path, err)
	}
	fd, err := openAt(parent, e.Name, dirFlags, 0)
	if err != nil {
		return nil, pathError("open", path, err)
	}
	defer unix.Close(fd)
	from := donorFolder{fd: -1, hash: donorEntry.Hash}
	if donor >= 0 && donorEntry.Kind == tree.Dir {
		if sub, err := openAt(donor, e.Name, dirFlags, 0); err == nil {
			defer unix.Close(sub)
			// A folder that changed since the scan may be another one, renamed.
			if _, ok := f.unchanged(sub); ok {
				from.fd = sub
			}
		}
	}
	n := f.folder(ctx, fd, path, e.Hash, from)
	if err := setTime(parent, e.Name, e.MTime); err != nil {
		return nil, pathError("touch", path, err)
	}
	return n, pathError("chmod", path, unix.Fchmod(fd, e.Mode))
}

func (f *filler) unchanged(fd int) (unix.Stat_t, bool) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return st, err == nil && stampOf(&st).predates(f.Donor.Since) && !slices.Contains(f.Donor.Held, st.Ino)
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
	if !ok || kindOf(&st) != tree.File || st.Size != e.Size || st.Mtim.Nano() != donorEntry.MTime {
		_ = unix.Unlinkat(dir, e.Name, 0) // If it stays, writing it afresh fails.
		return stamp{}, stamp{}, false
	}
	return made, stampOf(&st), true
}
