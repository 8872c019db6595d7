package folder

import (
	"context"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// Objects is where [Fill] finds trees and content. It is safe for parallel use.
type Objects interface {
	tree.Source
	OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error)
}

// A Donor is a folder of this machine that a scan found in the state Root. Copying from it is faster
// than unpacking, and shares blocks where the file system can.
type Donor struct {
	Path  string
	Root  tree.Hash
	Since int64    // see [Snapshot]
	Held  []uint64 // likewise
}

// FillOptions say what to fill a folder with.
type FillOptions struct {
	Root     tree.Hash
	Objects  Objects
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
	f := &filler{FillOptions: options, crew: newCrew()}
	_, f.total = top.Totals()
	from := lender{fd: -1}
	git := refresh{at: cursor{access: to}, earlier: func(string) gitIndex { return gitIndex{} }, origin: f.origin}
	if options.Donor != nil {
		if a, err := openAccess(options.Donor.Path, 0); err == nil {
			defer a.close()
			from = lender{fd: a.root, hash: options.Donor.Root}
			git.root, git.earlier = options.Donor.Path, a.readGitFile
		}
	}
	x := NewOwnIndex(path)
	ctx, f.fail = context.WithCancelCause(ctx)
	defer f.fail(nil)
	if x.root = f.folder(ctx, to.root, "", options.Root, from); ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	_ = git.run(x.root) // Git mends a stale index by itself.
	distrustRecent(x.root, x.now())
	x.unsaved = true
	return x, nil
}

// distrustRecent drops the stamps that a command, starting now, could leave unchanged.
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
	crew  *crew
	done  atomic.Int64
	total int64
	fail  context.CancelCauseFunc // keeps the first error, and stops the rest
	lent  sync.Map                // for each *node, a []stamp: of the donor's file that each entry is a copy of
}

func (f *filler) origin(n *node, i int) stamp {
	lent, _ := f.lent.Load(n)
	return lent.([]stamp)[i] //nolint:forcetypeassert // Every node has one.
}

// A lender is the donor's folder at the same path, or has the descriptor -1.
type lender struct {
	fd   int
	hash tree.Hash
}

// folder reports an error through fail.
func (f *filler) folder(ctx context.Context, fd int, path string, hash tree.Hash, from lender) *node {
	entries, err := tree.Load(ctx, f.Objects, hash)
	offered := entries
	if err == nil && from.fd >= 0 && from.hash != hash {
		offered, err = tree.Load(ctx, f.Objects, from.hash)
	}
	f.check(err)
	n := &node{entries: entries, slots: make([]slot, len(entries)), hash: hash, sealed: true}
	lent := make([]stamp, len(entries))
	f.lent.Store(n, lent)
	var handed shift
	for i := 0; i < len(entries) && ctx.Err() == nil; i++ {
		e, at, made := entries[i], tree.Join(path, entries[i].Name), &n.slots[i]
		switch e.Kind {
		case tree.Dir:
			work := func() {
				var err error
				made.dir, err = f.subfolder(ctx, fd, at, e, from.fd, offered.Find(e.Name))
				f.check(err)
			}
			if f.crew.hire() {
				f.crew.give(&handed, work)
			} else {
				work()
			}
		case tree.Link:
			f.check(pathError("link", at, writeLink(fd, e.Name, e)))
		default:
			made.stamp, lent[i], err = f.file(ctx, fd, e, from.fd, offered.Find(e.Name))
			f.check(pathError("write", at, err))
		}
	}
	f.crew.wait(&handed)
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

func (f *filler) subfolder(ctx context.Context, parent int, path string, e tree.Entry, donor int, offer tree.Entry) (*node, error) {
	if err := unix.Mkdirat(parent, e.Name, toWrite); err != nil {
		return nil, pathError("mkdir", path, err)
	}
	fd, err := openAt(parent, e.Name, dirFlags, 0)
	if err != nil {
		return nil, pathError("open", path, err)
	}
	defer unix.Close(fd)
	from := lender{fd: -1, hash: offer.Hash}
	if donor >= 0 && offer.Kind == tree.Dir {
		if lent, err := openAt(donor, e.Name, dirFlags, 0); err == nil {
			defer unix.Close(lent)
			// A folder that changed since the scan may be another one, renamed.
			if _, ok := f.unchanged(lent); ok {
				from.fd = lent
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
	return st, err == nil && stampOf(&st).settled(f.Donor.Since) && !slices.Contains(f.Donor.Held, st.Ino)
}

func (f *filler) file(ctx context.Context, dir int, e tree.Entry, donor int, offer tree.Entry) (made, lent stamp, err error) {
	if donor >= 0 && offer.Kind == tree.File && offer.Hash == e.Hash {
		if made, lent, ok := f.borrow(dir, e, donor, offer); ok {
			return made, lent, nil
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

// borrow copies the donor's file, and keeps the copy if the file is still as the scan saw it afterwards.
func (f *filler) borrow(dir int, e tree.Entry, donor int, offer tree.Entry) (made, lent stamp, ok bool) {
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
	if !ok || kindOf(&st) != tree.File || st.Size != e.Size || st.Mtim.Nano() != offer.MTime {
		_ = unix.Unlinkat(dir, e.Name, 0) // If it stays, writing it afresh fails.
		return stamp{}, stamp{}, false
	}
	return made, stampOf(&st), true
}
