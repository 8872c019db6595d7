// Package fileid identifies a file or folder independently of its name. An ID survives a rename, and a new mount of
// the same disk. A copy has another ID.
package fileid

import (
	"fmt"
	"time"
)

// An ID is zero for what does not exist.
type ID struct {
	Inode uint64
	// Born is the time of creation, which distinguishes a file from a later one that reuses its inode. It is in
	// nanoseconds since 1970, and 0 if the file system does not record it.
	Born int64
}

// String is part of the state format. It is "" for the zero ID.
func (id ID) String() string {
	if id == (ID{}) {
		return ""
	}
	return fmt.Sprint(id.Inode, id.Born/int64(time.Second), id.Born%int64(time.Second))
}
