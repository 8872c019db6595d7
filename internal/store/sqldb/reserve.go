package sqldb

import "os"

// reservedBytes is enough for some dozens of small transactions.
const reservedBytes = 1 << 20

// A reservedSpace is disk space that is set aside past the end of the log, where no other file can take it.
// Nothing runs without an audit entry, so without it a sandbox that filled the disk could neither delete
// its files nor be removed.
type reservedSpace struct {
	log *os.File // SQLite holds no lock on it, so closing it drops none
	end int64    // of the log, when the room was last made
}

// renew makes room again if the log has moved on. Where it cannot, a full disk only needs other help.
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
