// Package fileid tells a file or folder from any other, whatever it is called. A rename keeps an ID, and so
// does a new mount of the same disk. A copy gets another.
package fileid

import (
	"fmt"
	"time"
)

// An ID is zero for what does not exist.
type ID struct {
	Inode uint64
	// Born tells a file from one that got its inode later. It is in nanoseconds since 1970, and 0 where the
	// file system does not keep it.
	Born int64
}

// String is part of the state format. It is "" for the zero ID.
func (id ID) String() string {
	if id == (ID{}) {
		return ""
	}
	return fmt.Sprint(id.Inode, id.Born/int64(time.Second), id.Born%int64(time.Second))
}
