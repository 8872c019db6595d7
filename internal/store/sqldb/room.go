package sqldb

import "os"

// spareRoom is enough for some dozens of small transactions.
const spareRoom = 1 << 20

// A room is disk space that is set aside past the end of the log, where no other file can take it.
// Nothing runs without an audit entry, so without it a sandbox that filled the disk could neither delete
// its files nor be removed.
type room struct {
	log *os.File // SQLite holds no lock on it, so closing it drops none
	end int64    // of the log, when the room was last made
}

// keep makes room again if the log has moved on. Where it cannot, a full disk only needs other help.
func (r *room) keep(path string) {
	if r.log == nil {
		if r.log, _ = os.OpenFile(path, os.O_WRONLY, 0); r.log == nil {
			return
		}
		r.end = -spareRoom
	}
	info, err := r.log.Stat()
	if err == nil && (info.Size() < r.end || info.Size() > r.end+spareRoom/4) && setAside(r.log, info.Size(), spareRoom) == nil {
		r.end = info.Size()
	}
}

func (r *room) close() {
	if r.log != nil {
		_ = r.log.Close() // Nothing was written through it.
		r.log = nil
	}
}
