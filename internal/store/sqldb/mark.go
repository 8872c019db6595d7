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

// SQLite takes damage in its log for the log's end, and drops the later commits with no error. So the
// database counts its synced commits, and a file beside it repeats the count. That file is written after
// the commit and never synced: it can be behind, but is ahead only if commits were lost.
const markSuffix = "-mark"

// countCommit adds one to the count, within the open transaction.
func (db *SQLite) countCommit(ctx context.Context) (commits int32, _ error) {
	if err := db.conn.QueryRowContext(ctx, "PRAGMA user_version").Scan(&commits); err != nil {
		return 0, db.classify(err)
	}
	commits++
	return commits, db.pragma(ctx, fmt.Sprint("user_version=", commits))
}

// writeMark may fail, which only leaves the file behind.
func (db *SQLite) writeMark(commits int32) {
	if db.markFile == nil {
		db.markFile, _ = os.OpenFile(db.path+markSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if db.markFile != nil {
		_, _ = db.markFile.WriteAt(binary.BigEndian.AppendUint32(nil, uint32(commits)), 0)
	}
}

// checkMark reads the file before the database, so that another process's commit is not taken for a loss.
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
