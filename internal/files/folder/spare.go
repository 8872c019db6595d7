package folder

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// A Spare is a private folder with copies that were made ahead of need. "" is none. It serves one [Fill], which checks
// each file before it uses it, so a spare that is out of date or damaged costs only time.
//
// It holds a whole state with its index, and single files of caches. Those have no hashes, so each is named after the
// stamp of its original.
type Spare string

func (s Spare) tree() string  { return filepath.Join(string(s), "tree") }
func (s Spare) index() string { return filepath.Join(string(s), IndexFile) }

func (s Spare) cacheFile(original stamp) string {
	return fmt.Sprintf("%s/caches/%x-%x", s, original.inode, original.ctime)
}

// Make fills an empty spare for a [Fill] with about the same options.
func (s Spare) Make(ctx context.Context, options FillOptions) error {
	if err := errors.Join(os.Mkdir(s.tree(), 0o755), os.Mkdir(filepath.Join(string(s), "caches"), 0o700)); err != nil {
		return err
	}
	if len(options.Caches) > 0 {
		err := NewIndex(options.Donor.Path).Export(ctx, options.Caches, func(_ string, _ tree.Entry, content io.Reader) error {
			if file, ok := content.(*source); ok {
				return s.AddCacheFile(file.fd)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	// Git's indexes stay as the state has them, and every stamp is trusted, since nothing writes here.
	options.Caches = nil
	f, err := newFiller(s.tree(), options)
	if err != nil {
		return err
	}
	defer f.close()
	x, err := f.run(ctx, nil)
	if err != nil {
		return err
	}
	return x.Save(ctx, s.index())
}

// AddCacheFile copies a file that was just opened. It passes over one that could change and keep its stamp.
func (s Spare) AddCacheFile(fd int) error {
	var st unix.Stat_t
	now := fileClock()
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	if kindOf(&st) != tree.File || permissions(&st) > 0o777 || !stampOf(&st).predates(now) || hasWriter(fd) {
		return nil
	}
	// If the file changes during the copy, it gets another stamp, and nobody asks for this one.
	_, err := writeFile(unix.AT_FDCWD, s.cacheFile(stampOf(&st)), entryOf("", &st), newSource(fd, &st), false)
	if errors.Is(err, unix.EEXIST) || errors.Is(err, errShrank) {
		return nil
	}
	return err
}

// TakeCacheFile moves the copy of the file with an inode and a change time to a name in the folder dir. It reports
// whether there was one.
func (s Spare) TakeCacheFile(inode uint64, changed int64, dir int, name string) bool {
	return s != "" && unix.Renameat(unix.AT_FDCWD, s.cacheFile(stamp{changed, inode}), dir, name) == nil
}

// moveTree puts the spare's state in place of an empty folder, and returns its listing. That is nil if the folder was
// left empty.
func (s Spare) moveTree(to string) *node {
	if s == "" {
		return nil
	}
	x := NewOwnIndex(s.tree())
	x.Load(s.index())
	if x.root == nil || unix.Rename(s.tree(), to) != nil {
		return nil
	}
	return x.root
}

// prune takes all that does not match the entries of n out of a folder that came from a spare. It gives n the
// stamps of the files that stay, and reports for each entry whether it is there.
func (s Spare) prune(in target, n *node) (kept []bool, _ error) {
	fd, old := in.fd, in.old
	names, err := in.names()
	if err != nil {
		return nil, err
	}
	kept = make([]bool, len(n.entries))
	for _, name := range names {
		st, err := statAt(fd, name)
		if err != nil {
			return nil, err
		}
		if kindOf(&st) == tree.Dir && permissions(&st)&toWrite != toWrite {
			if err := unix.Fchmodat(fd, name, toWrite, 0); err != nil {
				return nil, err
			}
		}
		i, wanted := n.entries.Search(name)
		if wanted && old.proves(n.entries[i], &st) {
			kept[i] = true
			if n.entries[i].Kind == tree.File {
				n.slots[i].stamp = stampOf(&st)
			}
			continue
		}
		// It is deleted with the rest of the spare.
		if err := unix.Renameat(fd, name, unix.AT_FDCWD, filepath.Join(string(s), rand.Text())); err != nil {
			return nil, err
		}
	}
	return kept, nil
}

// names lists a folder that came from a spare. While its time is as the spare's index has it, so are its names.
func (t target) names() ([]string, error) {
	var st unix.Stat_t
	if t.old == nil || unix.Fstat(t.fd, &st) != nil || st.Mtim.Nano() != t.oldTime {
		return readNames(t.fd, 0)
	}
	names := make([]string, len(t.old.entries))
	for i := range names {
		names[i] = t.old.entries[i].Name
	}
	return names, nil
}

// proves reports whether a listing shows that what has the status st can serve as the entry want. Any folder can.
func (n *node) proves(want tree.Entry, st *unix.Stat_t) bool {
	if n == nil || kindOf(st) != want.Kind {
		return false
	}
	i, known := n.entries.Search(want.Name)
	switch {
	case want.Kind == tree.Dir:
		return true
	case !known || n.entries[i] != want:
		return false
	case want.Kind == tree.Link:
		return st.Mtim.Nano() == want.MTime
	default:
		return n.slots[i].stamp == stampOf(st)
	}
}
