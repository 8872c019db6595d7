package folder

import (
	"slices"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/watch"
)

// A write through a mapping causes no event, and moves the file's times only if it is the first to a
// clean page. So a stamp vouches for a file only if no process had it mapped at some moment after its
// last change. A survey is such a moment.
type survey struct {
	done bool
	at   int64    // on the file system's clock
	held []uint64 // inodes
}

// survey looks at what processes hold now.
func (x *Index) survey(options ScanOptions) survey {
	at := x.now()
	if options.Processes != nil {
		x.held = watch.HeldFiles(x.path, options.Processes())
		slices.Sort(x.held.Inodes)
	}
	return survey{done: true, at: at, held: x.held.Inodes}
}

func (v survey) holds(inode uint64) bool {
	_, found := slices.BinarySearch(v.held, inode)
	return found
}

// stamp returns the stamp for a file that is about to be read.
func (v survey) stamp(st *unix.Stat_t) stamp {
	if !v.done || v.holds(st.Ino) {
		return stamp{}
	}
	return stampOf(st).trusted(v.at)
}
