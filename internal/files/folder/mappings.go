package folder

import (
	"slices"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/watch"
)

// A mappingCheck records which files processes had mapped at one moment.
//
// A write through a mapping causes no event, and changes the file's times only if it is the first write to a clean
// page. So an unchanged stamp proves that a file is unchanged only if the file was seen unmapped at some moment
// after its last change.
type mappingCheck struct {
	done bool
	at   int64    // on the file system's clock
	held []uint64 // inodes
}

// checkMappings finds the files that processes have mapped now.
func (x *Index) checkMappings(options ScanOptions) mappingCheck {
	at := x.now()
	if options.Processes != nil {
		x.held = watch.HeldFiles(x.path, options.Processes())
		slices.Sort(x.held.Inodes)
	}
	return mappingCheck{done: true, at: at, held: x.held.Inodes}
}

func (c mappingCheck) isMapped(inode uint64) bool {
	_, found := slices.BinarySearch(c.held, inode)
	return found
}

// stamp returns the stamp for a file that is about to be read.
func (c mappingCheck) stamp(st *unix.Stat_t) stamp {
	if !c.done || c.isMapped(st.Ino) {
		return stamp{}
	}
	return stampOf(st).trusted(c.at)
}
