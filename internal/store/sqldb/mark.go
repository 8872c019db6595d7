package sqldb

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"sandbox-mcp/internal/support/errs"
)

// SQLite treats damage in its write-ahead log as the end of the log, and drops the later commits without an error. To
// notice that, the database counts its synced commits, and a mark file beside it repeats the count. The mark is written
// after the commit and never synced. So it can be behind, but it is ahead only if commits were lost.
const markSuffix = "-mark"

// countCommit adds one to the count, within the open transaction.
func (db *SQLite) countCommit(ctx context.Context) (commits int32, _ error) {
	if err := db.conn.QueryRowContext(ctx, "PRAGMA user_version").Scan(&commits); err != nil {
		return 0, db.classify(err)
	}
	commits++
	return commits, db.pragma(ctx, fmt.Sprint("user_version=", commits))
}

// writeMark writes the count to the mark file. A failure only leaves the mark behind, which is harmless.
func (db *SQLite) writeMark(commits int32) {
	if db.markFile == nil {
		db.markFile, _ = os.OpenFile(db.path+markSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if db.markFile != nil {
		_, _ = db.markFile.WriteAt(binary.BigEndian.AppendUint32(nil, uint32(commits)), 0)
	}
}

// checkMark refuses a database that has lost commits. It reads the mark before the database, so that another process's
// new commit is not taken for a loss.
func (db *SQLite) checkMark() error {
	path := db.path + markSuffix
	data, _ := os.ReadFile(path) // Without it nothing is known.
	if len(data) != 4 {
		return nil
	}
	if info, err := os.Stat(db.path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		_ = os.Remove(path) // It belongs to a database that is gone, which verify reports.
		return nil
	}
	var commits int32
	// The first statement reports a database that cannot be read.
	readable := db.readers.QueryRowContext(context.Background(), "PRAGMA user_version").Scan(&commits) == nil
	if lost := int32(binary.BigEndian.Uint32(data)) - commits; readable && lost > 0 {
		return errs.Corrupt.Errorf("the database %s has lost its newest commits (%d), so recent checkpoints may be gone: its log was damaged or removed, "+
			"or it is an older copy; put back a backup of the state folder, or remove %s to go on with what is left", db.path, lost, path)
	}
	return nil
}
