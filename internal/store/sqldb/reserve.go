package sqldb

import "os"

// reservedBytes is enough for some dozens of small transactions.
const reservedBytes = 1 << 20

// A reservedSpace is disk space that is allocated past the end of the write-ahead log, where no other file can take it.
// No operation runs without an audit entry. Without this space, a sandbox that filled the disk could neither delete its
// files nor be destroyed.
type reservedSpace struct {
	log *os.File // SQLite holds no lock on it, so closing it drops none
	end int64    // the log's size when the space was last reserved
}

// renew reserves the space again if the log has grown or been truncated. A failure is ignored, since the space matters
// only on a full disk.
func (r *reservedSpace) renew(path string) {
	if r.log == nil {
		if r.log, _ = os.OpenFile(path, os.O_WRONLY, 0); r.log == nil {
			return
		}
		r.end = -reservedBytes
	}
	info, err := r.log.Stat()
	if err == nil && (info.Size() < r.end || info.Size() > r.end+reservedBytes/4) && allocate(r.log, info.Size(), reservedBytes) == nil {
		r.end = info.Size()
	}
}

func (r *reservedSpace) close() {
	if r.log != nil {
		_ = r.log.Close() // Nothing was written through it.
		r.log = nil
	}
}
